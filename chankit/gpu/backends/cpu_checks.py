"""The checks that the CPU compiles into a kernel and its helpers.

Every write is checked, and every read at a place that arrays' values decide. Other reads are not,
since a check keeps a loop from being vectorised. Numba can only check a whole function, so this
turns its checks on and off for each statement. A helper that needs any is compiled once more.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils, compiler, compiler_machinery, lowering, typed_passes
from numba.core.ir import Var

from chankit.gpu.backends.typed_code import Helper, Names, TypedCode, is_store, operation, recompile


class Checks:
    """Those of one program. `overflows`, if given, counts the integers that a store cuts short."""

    def __init__(self, overflows: np.ndarray[Any, np.dtype[np.int64]] | None) -> None:
        self.overflows = overflows
        self._builds: dict[tuple[Any, ...], _Build] = {}

    def pipeline(self) -> Any:
        """The kernel's `pipeline_class`."""
        return partial(_Pipeline, self, _Build(frozenset()))

    def build_of(self, helper: Helper, from_values: Names) -> _Build:
        key = (helper.dispatcher, helper.signature.args, from_values)
        if key not in self._builds:
            build = self._builds[key] = _Build(from_values)
            pipeline = partial(_Pipeline, self, build)
            build.compiled = recompile(*helper[:2], pipeline_class=pipeline)
        return self._builds[key]


@dataclass
class _Build:
    """A function with its checks. A recursive call finds it described, but not yet compiled."""

    from_values: Names  # The parameters that come from arrays' values.
    description: Any = None
    compiled: Any = None


class _Lower(lowering.Lower):  # type: ignore[misc]
    def pre_lower(self) -> None:
        super().pre_lower()
        self._checks, build = self.metadata["checks"]
        build.description = self.fndesc
        self._code = TypedCode(self.blocks, self.fndesc.typemap, self.fndesc.calltypes)
        self._from_values = self._code.from_values(build.from_values)
        self._risky_helper: Helper | None = None
        self._checks_all = self.context.enable_boundscheck  # By a helper's own option.

    def lower_inst(self, statement: Any) -> None:
        risky = self._code.is_risky(statement, self._from_values)
        self._risky_helper = self._code.helper(statement) if risky else None
        self.context.enable_boundscheck = risky or self._checks_all
        if risky and operation(statement) != "call":
            self._check_flat_index(statement if is_store(statement) else statement.value)
        super().lower_inst(statement)
        if is_store(statement) and self._checks.overflows is not None:
            self._count_overflow(statement.target.name, statement.value.name)

    def lower_call(self, wanted: Any, call: Any) -> Any:
        if (helper := self._risky_helper) is None:
            return super().lower_call(wanted, call)
        context, signature = self.context, helper.signature
        build = self._checks.build_of(helper, helper.parameters_among(self._from_values))
        args = self.fold_call_args(None, signature, call.args, call.vararg, call.kws)
        if build.compiled is not None:
            context.add_linking_libs([build.compiled.library])
        if build.compiled is not None or build.description is self.fndesc:
            result = context.call_internal(self.builder, build.description, signature, args)
        else:
            name = build.description.mangled_name
            result = context.call_unresolved(self.builder, name, signature, args)
        return context.cast(self.builder, result, signature.return_type, wanted)

    def _check_flat_index(self, access: Any) -> None:
        """Numba never checks `x.flat[k]`, nor counts a negative `k` from the end."""
        flat = access.target if is_store(access) else access.value
        if not isinstance(kind := self.typeof(flat.name), types.NumpyFlatType):
            return
        context, builder = self.context, self.builder
        array = context.make_helper(builder, kind, self.loadvar(flat.name)).array
        size = context.make_array(kind.array_type)(context, builder, array).nitems
        index = (access.index if isinstance(access.index, Var) else access.index_var).name
        place = context.cast(builder, self.loadvar(index), self.typeof(index), types.intp)
        cgutils.do_boundscheck(context, builder, place, size)

    def _count_overflow(self, array: str, variable: str) -> None:
        element, kind = getattr(self.typeof(array), "dtype", None), self.typeof(variable)
        if not (isinstance(element, types.Integer) and isinstance(kind, types.Integer)):
            return
        builder, value = self.builder, self.loadvar(variable)
        stored = self.context.cast(builder, value, kind, element)
        exact = [
            (builder.sext if each.signed else builder.zext)(number, ir.IntType(65))
            for each, number in ((kind, value), (element, stored))
        ]
        with cgutils.if_unlikely(builder, builder.icmp_signed("!=", *exact)):
            word = ir.IntType(64)
            counter = word(self._checks.overflows.ctypes.data).inttoptr(word.as_pointer())
            builder.atomic_rmw("add", counter, word(1), "monotonic")


@compiler_machinery.register_pass(mutates_CFG=True, analysis_only=False)
class _Lowering(typed_passes.NativeLowering):  # type: ignore[misc]
    _name = "chankit_checked_lowering"
    lowering_class = _Lower


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def __init__(self, checks: Checks, build: _Build, *args: Any) -> None:
        super().__init__(*args)
        self.state.metadata["checks"] = checks, build

    def define_pipelines(self) -> list[Any]:
        manager = compiler.DefaultPassBuilder.define_nopython_pipeline(self.state)
        manager.passes = [
            (_Lowering if step is typed_passes.NativeLowering else step, description)
            for step, description in manager.passes
        ]
        manager.finalize()
        return [manager]
