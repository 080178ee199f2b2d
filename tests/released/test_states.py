"""The states that users stored with a release resume to the same samples."""

import json

import pytest

from tests.released.states import RECORD, following


@pytest.mark.parametrize("case", json.loads(RECORD.read_text()), ids=lambda case: case["name"])
def test_a_stored_state_is_followed_by_the_same_samples(case):
    assert following(case["state"], case["options"]) == case["following"]
