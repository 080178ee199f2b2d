import sys

import numpy as np
import pytest
import video_frames


@pytest.mark.skipif(sys.platform != "linux", reason="a ProcessChannel needs Linux")
def test_every_frame_comes_once_and_grey_and_the_timer_is_heard():
    shown, reports = [], []
    # They are kept until the end, so a frame whose memory was reused too soon would be wrong.
    video_frames.play(24, lambda *frame: shown.append(frame), lambda: reports.append(1), 0.001)
    assert sorted(number for number, _ in shown) == list(range(24))
    assert reports
    for number, grey in shown:
        expected = np.zeros((720, 1280), "uint8")
        expected[:40, 4 * number : 4 * number + 40] = 151
        assert np.array_equal(grey, expected)
