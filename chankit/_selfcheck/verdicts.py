"""How a check ends, other than by returning."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from chankit.gpu import DeviceArray


class Mismatch(Exception):
    """The device's result is not NumPy's."""


class Skipped(Exception):
    """This machine lacks what the check needs."""


def expect(what: str, got: Any, wanted: ArrayLike, tolerance: float = 0) -> None:
    """Raise `Mismatch` unless the dtypes, shapes and values agree."""
    got = got.to_host() if isinstance(got, DeviceArray) else np.asarray(got)
    wanted = np.asarray(wanted)
    if (got.dtype, got.shape) != (wanted.dtype.newbyteorder("="), wanted.shape):
        raise Mismatch(
            f"{what} is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
        )
    right = np.isclose(got, wanted, tolerance, tolerance) if tolerance else got == wanted
    if not right.all():
        first = int(np.argmin(right))
        raise Mismatch(
            f"{what} is wrong in {right.size - np.count_nonzero(right):,} of {right.size:,} "
            f"elements; element {first:,} is {got.flat[first]}, not {wanted.flat[first]}"
        )
