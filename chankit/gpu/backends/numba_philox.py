"""Importing this lets compiled code, on both of Numba's targets, call `uniform` and `normal`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import types
from numba.core.errors import TypingError
from numba.extending import overload, register_jitable

from chankit.gpu import philox


def _register(public: Callable[..., Any], of_bits: Callable[..., Any]) -> None:
    register_jitable(of_bits)

    @overload(public)
    def choose(seed, n):  # type: ignore[no-untyped-def]
        if not (isinstance(seed, types.Integer) and isinstance(n, types.Integer)):
            raise TypingError(f"{public.__name__} takes two integers, not {seed} and {n}")
        return lambda seed, n: of_bits(np.uint64(seed), np.uint64(n))


for _function in (philox.philox, philox.fraction, philox.box_muller):
    register_jitable(_function)
_register(philox.uniform, philox.uniform_of)
_register(philox.normal, philox.normal_of)
