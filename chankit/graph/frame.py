"""`Frame`: the values of one run, and what each kind of step does to them."""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

from chankit.gpu import Device, DeviceArray, Event, Kernel, Stream
from chankit.gpu.for_graphs import failure_of, mend, settle
from chankit.graph import places
from chankit.graph.dependencies import Step, StepKind, Value
from chankit.graph.graph import Operation, Role, Variable
from chankit.graph.places import Arriving
from chankit.graph.plan import Plan
from chankit.graph.scope import Cell
from chankit.graph.stream_analyzer import DOWNLOADS, UPLOADS

TRACKED_EVENTS = 128


class DeviceFailed(Exception):
    """A host function's input was never made. `Frame.settle` tells which kernel is to blame."""


class Frame:
    """Steps that the plan leaves unordered may be performed at once, on any threads.

    `cells` holds the persistent variables and the constants.
    """

    def __init__(
        self,
        plan: Plan,
        device: Device | None,
        streams: Mapping[str, Stream],
        cells: Mapping[Variable, Cell],
    ) -> None:
        self._plan = plan
        self._device = device
        self._streams = streams
        self._cells = cells
        self._slots: list[Any] = [None] * len(plan._lifetimes.holders)
        self._launched: deque[tuple[Step, Event]] = deque()
        self._lock = threading.Lock()  # Guards the two below.
        self._holders = plan._lifetimes.holders.copy()
        self._versions = dict.fromkeys(plan._stored, 0)  # Of what the cells hold.

    def load_kept(self, shared: bool) -> None:
        """Pick up the cells' values. If `shared`, other runs may be reading their arrays."""
        for value in self._plan._inputs:
            if (cell := self._cells.get(value.variable)) is None:
                continue
            if value.path:
                self._slots[value.slot] = places.attribute(cell.anywhere(), value.path)
                continue
            place = self._device if value.on_device else None
            with self._on(UPLOADS if place else DOWNLOADS):
                if shared and value.variable in self._plan._stored:
                    cell.unshare(place)
                loaded = cell.as_target(place) if place and value.overwritten else cell.at(place)
            self._slots[value.slot] = loaded
        for variable in self._plan._mutable_on_host:
            # A function that changes it in place and then fails would leave the others stale.
            cell = self._cells[variable]
            cell.copies = {None: cell.at(None)}

    def load_feeds(self, feeds: Mapping[str, Any]) -> None:
        for value in self._plan._inputs:
            if value.variable._role is not Role.FEED:
                continue
            feed = feeds[value.variable.name]
            if value.path:
                feed = places.attribute(feed, value.path)
            elif places.is_on_device(feed) and self._is_wanted_on_host(value):
                with self._on(DOWNLOADS):
                    feed = Arriving(feed.start_download(), feed)
            self._slots[value.slot] = feed

    def perform(self, step: Step) -> None:
        """Run or launch `step`, keep its results, and let go of what it was the last to need."""
        slots = self._slots
        if step.kind is StepKind.HOST:
            results = self._call(step)
        else:
            with self._on(self._plan.analyzer._streams[step._index]):
                results = self._launch(step)
        for at, value in enumerate(step._writes):
            slots[value.slot] = results[at]
            if value.variable in self._versions and step.operation is not None:
                self._store(value, results[at])
        for shape in step._shapes:
            (whole,) = (each for each in step._writes if each.variable is shape.variable)
            slots[shape.slot] = places.attribute(slots[whole.slot], shape.path)
        for slot, shared in self._plan._lifetimes.releases[step._index].items():
            if shared:
                with self._lock:
                    self._holders[slot] -= 1
                    if self._holders[slot]:
                        continue
            slots[slot] = None

    def settle(self) -> list[tuple[Step, Exception]]:
        """Wait for all that was launched. Return each error, with the step in which it began."""
        for _, event in reversed(self._launched):  # After a stream's last, the rest are done.
            settle(event)
        errors: dict[int, tuple[Step, Exception]] = {}
        for step, event in self._launched:
            if (failure := failure_of(event)) is not None and id(failure) not in errors:
                errors[id(failure)] = step, failure.report()
        if errors:
            with contextlib.suppress(RuntimeError):  # A GPU that has failed takes no more work.
                self._mend()
        return list(errors.values())

    def fetch(self) -> tuple[Any, ...]:
        """The fetches, as host values that nobody else will change."""
        results = []
        for value in self._plan._fetches:
            result = self._slots[value.slot]
            if type(result) is Arriving:
                result = result.download.result()
            elif value.variable in self._cells:
                result = places.host_copy(result)
            else:
                result = places.with_own_arrays(result)  # They may be a feed's, or a variable's.
            results.append(result)
        return tuple(results)

    def clear(self) -> None:
        """Let go of everything. A step that is still running can no longer change the cells."""
        with self._lock:
            self._versions, self._cells = {}, {}
        self._slots[:] = [None] * len(self._slots)
        self._launched.clear()

    def _call(self, step: Step) -> Sequence[Any]:
        operation = step.operation
        assert operation is not None
        values = self._arguments(step, operation)
        if isinstance(operation.function, Kernel):
            args, targets = operation._arguments.fill(values), self._targets(step, operation)
            result = places.call_on_host(operation.function, args, targets, operation._specs)
        else:
            result = operation._arguments.call(operation.function, values)
        return _split(operation, result)

    def _launch(self, step: Step) -> Sequence[Any]:
        assert self._device is not None
        if (operation := step.operation) is not None:
            made = _split(operation, self._launch_kernel(step, operation))
            self._track(step, made[0].ready)
            return made
        source = self._slots[step._reads[0]]
        if step.kind is StepKind.DOWNLOAD:
            download = source.start_download()
            self._track(step, download.ready)
            return (Arriving(download),)
        move = places.to_target if step._writes[0].overwritten else places.to_device
        return (move(self._device, source.source if type(source) is Arriving else source),)

    def _track(self, step: Step, event: Event) -> None:
        """Keep `event` for `settle`. Old ones that ended well go back to the device's pool."""
        self._launched.append((step, event))
        while len(self._launched) > TRACKED_EVENTS:
            oldest = self._launched[0][1]
            if not oldest.done() or failure_of(oldest) is not None:
                return
            self._launched.popleft()

    def _launch_kernel(self, step: Step, operation: Operation) -> Any:
        kernel = operation.function
        assert isinstance(kernel, Kernel)
        args = operation._arguments.fill(self._arguments(step, operation))
        spares = [self._slots[value.slot] for value in self._plan._lifetimes.spares.get(step, ())]
        spares = [spare for spare in spares if type(spare) is DeviceArray and spare.writeable]
        if len(spares) > 1:
            spec = kernel.output_specs(*args)
            spares = [] if isinstance(spec, tuple) else list(filter(spec.matches, spares))
        if spares:
            return kernel.reusing(spares[0], *args)
        out = self._targets(step, operation) if operation._overwrites else operation._specs
        return kernel(*args, out=out)

    def _arguments(self, step: Step, operation: Operation) -> list[Any]:
        slots = self._slots
        values: list[Any] = []
        for slot in step._reads:
            argument = slots[slot]
            if type(argument) is Arriving:
                argument = _received(argument)
            if (path := operation.inputs[len(values)].path) and "shape" not in path:
                argument = places.attribute(argument, path)
            values.append(argument)
        return values

    def _targets(self, step: Step, operation: Operation) -> Any:
        targets = [self._slots[slot] for slot in step._targets]
        targets = [_received(each) if type(each) is Arriving else each for each in targets]
        return (tuple(targets) if operation._several else targets[0]) if targets else None

    def _store(self, value: Value, result: Any) -> None:
        # A host function may have returned a feed, or an array that the caller will fetch.
        place = self._device if value.on_device else None
        copies = {place: result if place else places.host_copy(result)}
        with self._lock:
            # A kernel and a host function write different arrays, so they may end in either order.
            if self._versions.get(value.variable, value.version) < value.version:
                self._versions[value.variable] = value.version
                cell = self._cells[value.variable]
                cell.copies, copies = copies, cell.copies  # The old ones go outside the lock.

    def _mend(self) -> None:
        """Let later runs read the variables that failed kernels should have written."""
        for variable in self._plan._stored:
            array = self._cells[variable].copies.get(self._device)
            if isinstance(array, DeviceArray):
                mend(array, self._streams[UPLOADS])

    def _is_wanted_on_host(self, value: Value) -> bool:
        kinds = (self._plan.steps[user].kind for user in value.users)
        return value in self._plan._fetches or StepKind.HOST in kinds

    def _on(self, stream: str | None) -> contextlib.AbstractContextManager[object]:
        return self._streams[stream] if stream and self._streams else contextlib.nullcontext()


def _received(value: Arriving) -> Any:
    try:
        return value.download.result()
    except Exception as error:
        if value.source is None and failure_of(value.download.ready) is not None:
            raise DeviceFailed from error
        raise


def _split(operation: Operation, result: Any) -> Sequence[Any]:
    """One result for each output."""
    count = len(operation.outputs)
    if not operation._several:
        if type(result) is tuple and isinstance(operation.function, Kernel):
            raise TypeError(f"the kernel makes a tuple; add it with outputs={len(result)}")
        return (result,)
    if not isinstance(result, tuple | list):
        raise TypeError(f"expected a tuple of {count} results, not a {type(result).__name__}")
    if len(result) != count:
        raise ValueError(f"expected {count} results, not {len(result)}")
    return result
