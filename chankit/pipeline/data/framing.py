"""Cutting a stream of arrays into frames, along their first axis and across their borders."""

from collections.abc import Iterator
from typing import Any

from chankit._core.arrays import as_numpy
from chankit.pipeline.data.stacking import is_on_device


class Cutter:
    """It joins the arrays only once they make a frame, so short ones cost no more than long."""

    def __init__(self, size: int, hop: int) -> None:
        self._size, self._hop = size, hop
        self._parts: list[Any] = []  # from the first row of the next frame
        self._rows = 0  # in them; or, if negative, how many rows come before that frame
        self._sample: Any = None  # no rows, but their shape and dtype

    def add(self, item: object) -> bool:
        """Return whether any of its rows can be in a frame. If it raises, nothing has changed."""
        import numpy as np

        if is_on_device(item):
            raise TypeError("cannot cut an array that is on a device: use frames before to(device)")
        array = item if isinstance(item, np.ndarray) else as_numpy(item)
        if array.ndim == 0:
            raise TypeError(f"frames takes arrays with rows, not a {type(item).__name__}")
        sample = array[:0].copy() if self._sample is None else self._sample
        if array.shape[1:] != sample.shape[1:]:
            raise ValueError(
                f"cannot join rows of shape {array.shape[1:]} to those of shape {sample.shape[1:]}"
            )
        np.promote_types(array.dtype, sample.dtype)  # so that joining them cannot fail
        used = array[max(0, -self._rows) :]
        self._sample, self._rows = sample, self._rows + len(array)
        if len(used):
            self._parts.append(used)
        return len(used) > 0

    def frames(self) -> Iterator[Any]:
        """Yield those that are complete, each in memory of its own."""
        import numpy as np

        if self._rows < self._size:
            return
        is_masked = any(hasattr(part, "mask") for part in self._parts)
        join = np.ma.concatenate if is_masked else np.concatenate
        rows = self._parts[0] if len(self._parts) == 1 else join(self._parts)
        starts = range(0, self._rows - self._size + 1, self._hop)
        done = len(starts) * self._hop
        self._parts, self._rows = [rows[done:].copy()] * (done < self._rows), self._rows - done
        for start in starts:
            yield rows[start : start + self._size].copy()
