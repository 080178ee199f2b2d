"""What every package must know about host arrays. Importing this loads no array library."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes
    import numpy as np

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__name__ == "bfloat16"


def as_numpy(value: Any) -> NDArray[Any]:
    """`np.asarray`, but it also takes a PyTorch tensor of bfloat16."""
    import numpy as np

    torch: Any = sys.modules.get("torch")
    tensor: Any = getattr(torch, "Tensor", ())
    if isinstance(value, tensor) and value.dtype is torch.bfloat16:
        return np.asarray(value.view(torch.int16)).view(bfloat16())
    return np.asarray(value)


def refuse_mask(value: object, role: str) -> None:
    """Raise if `value`, whose elements are about to go on alone, is a masked array."""
    plain: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    if type(value) is not plain and isinstance(value, plain) and hasattr(value, "mask"):
        raise TypeError(f"{role} is a masked array, whose mask would be lost; use its filled()")
