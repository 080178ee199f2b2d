"""Each of Numba's private names that chankit uses still does what `numba_hooks.py` needs."""

import numba
from numba import extending, njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.experimental import structref

from chankit._core import numba_hooks


def test_numba_reads_an_arguments_numba_type():
    class Argument(numba_hooks.TypedArgument):
        def _make_numba_type(self):
            return types.int8

    assert numba.typeof(Argument()) == types.int8, "Numba no longer reads `_numba_type_`"


def test_empty_nd_impl_and_getvalue_make_an_array():
    kind = types.float32[:, ::1]

    @extending.intrinsic
    def empty(typing_context):
        def emit(context, builder, signature, args):
            shape = [context.get_constant(types.intp, length) for length in (2, 3)]
            return numba_hooks.empty_array(context, builder, kind, shape)

        return kind(), emit

    assert njit(lambda: empty())().shape == (2, 3), "`_empty_nd_impl` has changed"


def test_in_try_block_is_set_on_the_builder():
    @extending.intrinsic
    def in_try(typing_context):
        def emit(context, builder, signature, args):
            return context.get_constant(types.boolean, numba_hooks.in_try_block(builder))

        return types.boolean(), emit

    @njit
    def before_and_inside():
        before, inside = in_try(), False
        try:  # noqa: SIM105
            inside = in_try()
        except Exception:
            pass
        return before, inside

    assert before_and_inside() == (False, True), "Numba no longer sets `_in_try_block`"


def test_a_struct_proxy_stores_through_cast_member_from_value(monkeypatch):
    @structref.register
    class Box(types.StructRef):
        pass

    box, shown = Box([("content", types.uint16)]), []
    model = numba.core.datamodel.default_manager[types.uint16]
    numba_hooks.show_stores_to_models(box.get_data_type())
    monkeypatch.setattr(model, "as_data", lambda builder, value: shown.append(value) or value)

    @njit
    def fill(content):
        structref.new(box).content = content

    fill.compile((types.uint16,))
    hooks = "`_cast_member_from_value`, `_datamodel` or `_builder`"
    assert hasattr(cgutils.ValueStructProxy, "_cast_member_from_value"), f"{hooks} is gone"
    assert shown, f"{hooks} has changed"


def test_can_compile_is_false_once_signatures_are_given():
    free, fixed = njit(lambda: 1), njit("int64()")(lambda: 1)
    assert numba_hooks.may_compile(free) and not numba_hooks.may_compile(fixed), "`_can_compile`"


def test_impl_cache_holds_an_overloads_dispatchers():
    def one():
        return 1

    extending.overload(one)(lambda: one)
    njit(lambda: one())()
    [template] = cpu_target.typing_context.resolve_value_type(one).templates
    found = [dispatcher.py_func for dispatcher, _ in numba_hooks.implementations(template).values()]
    assert found == [one], "`_impl_cache` has changed"
