"""`Ragged`: a batch of sequences of different lengths."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from chankit._core.arrays import as_numpy, refuse_mask
from chankit.gpu.array import DeviceArray, engine_of
from chankit.gpu.backends.interface import HostArray
from chankit.gpu.transfer import Download, put


class Ragged:
    """Sequence `k` is `values[offsets[k]:offsets[k + 1]]`.

    Both arrays are on the host, or both on one device. The n + 1 offsets rise from 0 to
    `len(values)`; that is checked on the host only, since on a device it would mean a wait.
    """

    __slots__ = ("offsets", "values")

    values: Any
    offsets: Any

    def __init__(self, values: DeviceArray | ArrayLike, offsets: DeviceArray | ArrayLike) -> None:
        self.values, self.offsets = (
            each if isinstance(each, DeviceArray) else _unmasked(each, role)
            for each, role in ((values, "values"), (offsets, "offsets"))
        )
        if _device_of(self.offsets) is not self.device:
            raise ValueError("values and offsets must both be on the host, or on one device")
        if self.values.ndim == 0:
            raise ValueError("values must have at least one dimension")
        if self.offsets.ndim != 1 or self.offsets.size == 0:
            raise ValueError(f"offsets must be n + 1 integers, not of shape {self.offsets.shape}")
        if self.offsets.dtype.kind not in "iu":
            raise TypeError(f"offsets must be integers, not {self.offsets.dtype}")
        if self.device is None:
            ends, count = self.offsets, len(self.values)
            if ends[0] != 0 or ends[-1] != count or (ends[1:] < ends[:-1]).any():
                raise ValueError(f"offsets must rise from 0 to len(values), {count}; got {ends}")

    @classmethod
    def from_sequences(cls, sequences: Iterable[ArrayLike]) -> Ragged:
        """Join host sequences into one batch. It serves as a pipeline's `collate`."""
        arrays = [_unmasked(sequence, "a sequence") for sequence in sequences]
        offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int64)
        # An empty list would make the whole batch float64.
        filled = [array for array in arrays if len(array)] or arrays or [np.empty(0)]
        return cls(np.concatenate(filled), offsets)

    @property
    def device(self) -> Any:
        """The `Device` that it is on, or `None` for the host."""
        return _device_of(self.values)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> HostArray:
        """A view of one sequence, on the host."""
        if self.device is not None:
            raise TypeError(f"this Ragged is on {self.device.name}; call to_host() to index it")
        position = range(len(self))[index]
        sequence: HostArray = self.values[self.offsets[position] : self.offsets[position + 1]]
        return sequence

    def to(self, device: Any) -> Ragged:
        """This batch if it is on `device`, else a copy there."""
        if device is self.device:
            return self
        engine = engine_of(device)
        return Ragged(put(DeviceArray, engine, self.values), put(DeviceArray, engine, self.offsets))

    def to_host(self, *, timeout: float | None = None) -> Ragged:
        """This batch on the host."""
        return self if self.device is None else self.start_download().result(timeout)

    async def ato_host(self, *, timeout: float | None = None) -> Ragged:
        """`to_host` for asyncio."""
        return self if self.device is None else await self.start_download().aresult(timeout)

    def start_download(self) -> Download[Ragged]:
        """Queue a copy to the host on the current stream, and return without waiting."""
        if self.device is None:
            raise ValueError("this Ragged is already on the host")
        offsets, values = self.offsets.start_download(), self.values.start_download()
        return Download(
            [offsets.ready, values.ready], lambda: Ragged(values._collect(), offsets._collect())
        )

    def __repr__(self) -> str:
        place = "the host" if self.device is None else self.device.name
        values = f"{self.values.dtype}{list(self.values.shape)}"
        return f"<Ragged of {len(self)} sequences, {values} on {place}>"


def _unmasked(value: ArrayLike, role: str) -> HostArray:
    refuse_mask(value, role)
    return as_numpy(value)


def _device_of(array: object) -> Any:
    return array.device if isinstance(array, DeviceArray) else None
