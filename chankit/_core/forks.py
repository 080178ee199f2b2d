"""The warning for a channel that a fork has copied."""

import sys
import warnings

from chankit._core.frames import depth_of_user


def warn_of_copy(channel: object) -> None:
    warnings.warn(
        f"{channel} was copied by a fork, so its items stay in this process. To reach another "
        "process, use a ProcessChannel",
        RuntimeWarning,
        stacklevel=1 + depth_of_user(sys._getframe()),
    )
