"""A kernel compiled for the CPU: nested loops, free of the GIL, that threads share by slabs."""

from __future__ import annotations

import contextvars
import copy
import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numba import njit, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload

from chankit.gpu.atomic import atomic_add, refusal
from chankit.gpu.backends import host_threads, numba_philox  # noqa: F401
from chankit.gpu.backends.cpu_checks import Checks
from chankit.gpu.backends.cpu_loops import sweeper
from chankit.gpu.backends.interface import Program, Shape, Signature
from chankit.gpu.backends.numba_types import argument_types, index_type, shape_type

THREAD_SECONDS = 100e-6  # The least work for which it pays to wake a thread.
SLABS_PER_THREAD = 16  # So that a thread that starts late, or loses its core, delays little.


class CpuProgram(Program):
    def __init__(
        self,
        function: Callable[..., None],
        signature: Signature,
        aligned: bool = True,
        count_overflows: bool = False,
    ) -> None:
        arguments = argument_types(signature, aligned)
        self._function = function
        self._overflows = np.zeros(1, np.int64) if count_overflows else None
        self._warns = False
        # As on a GPU, dividing by zero does not raise.
        body = njit(
            function,
            error_model="numpy",
            forceinline=True,
            no_cpython_wrapper=True,
            no_cfunc_wrapper=True,
            pipeline_class=Checks(self._overflows).pipeline(),
        )
        body.compile((index_type(signature.ndim), *arguments))
        (self.typed,) = body.overloads.values()
        sweep = sweeper(self.typed, signature)

        def take_slabs(cursor, length, step, axis, shape, args):  # type: ignore[no-untyped-def]
            while True:
                low = _atomic_add(cursor, 0, step)
                if low >= length:
                    return
                sweep(low, low + step if low + step < length else length, axis, shape, args)

        parameters = (types.int64[::1], *[types.int64] * 3, shape_type(signature.ndim))
        self._dispatcher = njit(take_slabs, nogil=True, no_cfunc_wrapper=True)
        self._take_slabs = self._dispatcher.compile((*parameters, types.Tuple(arguments)))
        self.name = function.__name__
        self._seconds_each = THREAD_SECONDS  # Per element, in the last run.

    def for_unchosen_out(self) -> Program:
        if self._overflows is None:
            return self
        wary = copy.copy(self)
        wary._warns = True
        return wary

    def bind(self, shape: Shape, args: tuple[Any, ...]) -> Callable[[], None]:
        if self._warns:  # Without the GIL, the filters of warnings belong to the caller's context.
            return partial(contextvars.copy_context().run, self._run_and_warn, shape, args)
        return partial(self._run, shape, args)

    def _run_and_warn(self, shape: Shape, args: tuple[Any, ...]) -> None:
        assert self._overflows is not None
        before = self._overflows[0]
        self._run(shape, args)
        if self._overflows[0] != before:
            code, names = self._function.__code__, self._function.__globals__
            warnings.warn_explicit(
                f"overflow in kernel {self.name!r}: a value does not fit an output that is "
                f"{args[0].dtype} only because its first array is; choose the dtype with out=",
                RuntimeWarning,
                code.co_filename,
                code.co_firstlineno,
                names.get("__name__", self.name),
                names.setdefault("__warningregistry__", {}),
            )

    def _run(self, shape: Shape, args: tuple[Any, ...]) -> None:
        size = math.prod(shape)
        threads = max(
            1, min(host_threads.CORES, size, int(size * self._seconds_each / THREAD_SECONDS))
        )
        slabs = 1 if threads == 1 else threads * SLABS_PER_THREAD
        # Cut the outermost axis that is long enough, or else the longest.
        lengths = [min(length, slabs) for length in shape] or [1]
        axis = lengths.index(max(lengths))
        length = shape[axis] if shape else 1
        step = -(-length // slabs)
        work = partial(self._take_slabs, np.zeros(1, np.int64), length, step, axis, shape, args)
        start = time.perf_counter()
        try:
            host_threads.share(work, threads)
        except Exception as error:
            error.add_note(f"in kernel {self.name!r}, over shape {shape}")
            raise
        self._seconds_each = (time.perf_counter() - start) * threads / size


@intrinsic  # type: ignore[untyped-decorator]
def _atomic_add(typing: Any, array: Any, index: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        target = context.make_array(array)(context, builder, values[0])
        if isinstance(index, types.BaseTuple):
            parts = [*zip(cgutils.unpack_tuple(builder, values[1], len(index)), index, strict=True)]
        else:
            parts = [(values[1], index)]
        indices = [context.cast(builder, part, kind, types.intp) for part, kind in parts]
        for place, (_, kind) in zip(indices, parts, strict=True):
            if not getattr(kind, "signed", False):  # A large one must not count from the end.
                cgutils.do_boundscheck(context, builder, place, place.type(types.intp.maxval))
        pointer = cgutils.get_item_pointer(
            context, builder, array, target, indices, wraparound=True, boundscheck=True
        )
        amount = context.cast(builder, values[2], value, array.dtype)
        operation = "fadd" if isinstance(array.dtype, types.Float) else "add"
        return builder.atomic_rmw(operation, pointer, amount, "monotonic")

    return array.dtype(array, index, value), emit


@overload(atomic_add, target="cpu")
def _atomic_add_on_cpu(array, index, value):  # type: ignore[no-untyped-def]
    if reason := refusal(array, index):
        raise TypingError(reason)
    return lambda array, index, value: _atomic_add(array, index, value)
