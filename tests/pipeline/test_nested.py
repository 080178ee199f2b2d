"""Users' own containers, in `stack`, `to` and `to_host`."""

import collections
import dataclasses
import functools
import types
from collections.abc import Mapping, MutableMapping

import numpy as np
import pytest

from chankit import Pipeline, nested, spawn, stack
from chankit.gpu import DeviceArray, get_device

pytestmark = pytest.mark.filterwarnings("error:.*holds arrays")


class Plain(dict):
    pass


class Ordered(collections.OrderedDict):
    pass


class Frozen(dict):
    __slots__ = ("tag",)

    def __init__(self, x, name):
        super().__init__(x=x, name=name)
        self.tag = "kept"

    def __setitem__(self, key, value):
        raise TypeError("frozen")


class OwnDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Mirrored(dict):
    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


class Dotted(dict):
    __getattr__ = dict.__getitem__


@nested
class Encoding(collections.UserDict):
    pass


@nested
class Fixed(Mapping):
    def __init__(self, items):
        self._items = items

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


@nested
class Changing(Fixed, MutableMapping):
    def __init__(self, **items):
        super().__init__(items)

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]


@nested
@dataclasses.dataclass(frozen=True, slots=True, kw_only=True)
class Checked:
    x: np.ndarray
    name: str

    def __post_init__(self):
        assert type(self.x) is np.ndarray and self.x.ndim == 1


MAPPINGS = [Plain, Ordered, Frozen, Encoding, Changing]
MAPPINGS += [lambda **items: Fixed(items), lambda **items: nested(types.MappingProxyType)(items)]


@pytest.mark.parametrize("make", [*MAPPINGS, OwnDict, Mirrored, Dotted, Checked])
def test_a_container_is_stacked_and_moved_in_its_own_type(make):
    def get(container, key):
        return container[key] if make in MAPPINGS else getattr(container, key)

    items = [[make(x=np.full(2, i), name=str(i))] for i in range(3)]
    there = Pipeline(items).batch(3, collate=stack).to("cpu")
    ([moved],), ([back],) = there, there.to_host()
    assert type(moved) is type(back) is type(items[0][0])
    assert type(get(moved, "x")) is DeviceArray
    assert (get(back, "x").tolist(), get(back, "name")) == ([[0, 0], [1, 1], [2, 2]], [*"012"])
    assert (get(items[0][0], "x").tolist(), get(items[0][0], "name")) == ([0, 0], "0")
    assert type(get(get_device("cpu").pin_batch(items[0])[0], "x").base) is np.ndarray


def test_keys_are_matched_by_name_and_the_first_items_order_and_state_are_kept():
    class Lists(collections.defaultdict):
        def __init__(self, **items):
            super().__init__(list, items)

    batch = stack([Lists(b=1, a=Plain(c=2)), Lists(a=Plain(c=4), b=3)])
    assert (list(batch), batch["b"].tolist(), batch["a"]["c"].tolist()) == ([*"ba"], [1, 3], [2, 4])
    assert batch["missing"] == []
    assert stack([Frozen(1, "a")]).tag == "kept"


@pytest.mark.parametrize("other", [Plain(b=1), Plain(a=1, b=1), Ordered(a=1), 1])
def test_unlike_containers_are_not_stacked(other):
    with pytest.raises(ValueError, match="nested differently"):
        stack([Plain(a=1), other])


def test_a_container_among_leaves_is_named():
    with pytest.raises(TypeError, match="Encoding, in item 1"):
        stack(["a", Encoding()])


def test_a_dataclass_loses_what_it_has_cached_and_may_have_unset_fields():
    @nested
    @nested
    @dataclasses.dataclass
    class Sample:
        x: np.ndarray
        later: int = dataclasses.field(init=False)

        @functools.cached_property
        def total(self):
            return self.x.sum()

    sample = Sample(np.ones(2))
    assert (sample.total, stack([sample, sample]).total) == (2, 4)


def test_a_registration_follows_its_class_to_another_process():
    local = nested(dataclasses.make_dataclass("Local", ["x"]))
    assert spawn(lambda: stack([local(1), local(2)]).x.tolist()).result() == [1, 2]


@pytest.mark.parametrize(
    ("bad", "words"), [(Plain(), "not an instance of Plain"), (set, "set is neither")]
)
def test_nested_refuses_what_it_cannot_walk(bad, words):
    with pytest.raises(TypeError, match=words):
        nested(bad)


def test_a_mapping_that_cannot_be_rebuilt_says_so():
    @nested
    class Pair(Fixed):
        def __init__(self, a, b):
            super().__init__({"a": a, "b": b})

    with pytest.raises(TypeError, match="cannot rebuild a Pair from a dict"):
        stack([Pair(1, 2)])


@pytest.mark.parametrize(
    "use",
    [
        stack,
        lambda items: list(Pipeline(items).to("cpu")),
        lambda items: list(Pipeline(items).to_host()),
    ],
)
@pytest.mark.parametrize(
    ("define", "remedy"),
    [
        (lambda: dataclasses.make_dataclass("Hidden", ["x"]), r"chankit\.nested\(Hidden\)"),
        (lambda: type("Hidden", (Encoding,), {}), r"chankit\.nested\(Hidden\)"),
        (lambda: type("Hidden", (list,), {}), "use a tuple or a list"),
    ],
)
def test_an_unregistered_type_stays_a_leaf_and_warns_once_if_it_holds_arrays(use, define, remedy):
    hidden = define()

    def holding(value):
        return hidden([("key", {"deep": value})])

    assert len(use([holding(1), holding("text")])) == 2
    items = [holding(None), holding(np.ones(2)), holding(np.ones(2))]
    with pytest.warns(RuntimeWarning, match=f"Hidden holds arrays.*{remedy}") as caught:
        results = use(items) + use(items)
    assert len(caught) == 1
    assert list(map(id, results)) == list(map(id, items * 2))


def test_an_unregistered_value_may_be_circular_or_fail_to_load():
    class Lazy(Fixed):
        def __getitem__(self, key):
            raise OSError("the file is closed")

    node = dataclasses.make_dataclass("Node", ["next"], eq=False)(None)
    node.next = node
    assert stack([node]) == [node]
    assert stack([lazy := Lazy({"a": 1})])[0] is lazy
