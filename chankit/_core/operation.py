"""The life of one call that may wait: try, enqueue, sleep, clean up."""

from collections.abc import Sequence

from chankit._core.selectable import BLOCKED, Port, Shut
from chankit._core.strand import Strand, current_strand
from chankit._core.wait_queue import Entry
from chankit._core.waiter import ABANDONED, CANCELLED, TIMED_OUT, Verdict, Waiter


class Operation:
    """A wait on one port, or on none, which is a sleep. Select extends it to many.

    `run` and `arun` return the verdict: `TIMED_OUT`, or what a port did. If they raise, no port
    acted, unless Ctrl-C struck outside the sleep or just after a send was taken.
    """

    __slots__ = ("_entries", "ports", "verb")

    cancellable = True

    def __init__(self, verb: str, ports: Sequence[Port]) -> None:
        self.verb = verb
        self.ports = ports
        self._entries: list[tuple[int, Entry]] = []

    def __str__(self) -> str:
        subjects = ", ".join(str(port.monitor) for port in self.ports)
        return f"{self.verb} on {subjects}" if subjects else self.verb

    def run(self, timeout: float | None) -> Verdict:
        """Block the thread until a verdict. `timeout` has been through `checked_timeout`."""
        strand = current_strand()
        if strand.alert:
            if strand.borrowed is not None:
                return self._run_in_locked_block(strand, timeout)
            self._check_in(strand)
        if timeout == 0:
            return self._judge(strand, self.begin(strand, None) or TIMED_OUT)
        waiter = strand.runtime.thread_waiter(strand, self)
        interrupted = strand.waiter  # not None if we are a signal handler
        try:
            if verdict := self.begin(strand, waiter):
                return self._judge(strand, verdict)
            strand.park(waiter)
            waiter.sleep(timeout)
            # A delivery can claim us just after the deadline. It has then happened, and it stands.
            return self._judge(strand, self._close(waiter, TIMED_OUT))
        except BaseException:
            self._abandon(waiter)
            raise
        finally:
            strand.waiter = None
            if interrupted is not None:
                strand.park(interrupted)

    async def arun(self, timeout: float | None) -> Verdict:
        """`run`, suspending the coroutine instead."""
        strand = current_strand()
        if strand.alert:
            if strand.borrowed is not None:
                raise RuntimeError(f"cannot await {self.verb} inside locked()")
            self._check_in(strand)
        if timeout == 0:
            return self._judge(strand, self.begin(strand, None) or TIMED_OUT)
        waiter = strand.loop_waiter(self)
        try:
            if verdict := self.begin(strand, waiter):
                return self._judge(strand, verdict)
            strand.park(waiter)
            await waiter.suspend(timeout)
            return self._judge(strand, self._close(waiter, TIMED_OUT))
        except BaseException as error:
            # A send that was taken cannot be undone, so it returns and the cancellation waits.
            if (verdict := self._abandon(waiter)) and waiter.postpone(error):
                return verdict
            raise
        finally:
            waiter.resume()

    def begin(self, strand: Strand, waiter: Waiter | None) -> Verdict | None:
        """Act now if possible. Else enqueue `waiter`, if there is one, and return `None`."""
        if not self.ports:
            return None
        return self.ports[0].monitor.run(self._attempt_or_enqueue, waiter)

    def _attempt_or_enqueue(self, waiter: Waiter | None) -> Verdict | None:
        port = self.ports[0]
        result = port.attempt()
        if result is not BLOCKED:
            return 0, result, 0
        if waiter is not None:
            self._enqueue(waiter, 0)
            if port.volatile:
                return port.confirm([(0, port)], waiter, False)
        return None

    def _enqueue(self, waiter: Waiter, key: int) -> None:
        port = self.ports[key]
        entry = port.enqueue(waiter, key)
        self._entries.append((key, entry))  # first, so that Ctrl-C cannot orphan it in the queue
        port.queue[entry] = None

    def _check_in(self, strand: Strand) -> None:
        check = strand.checkpoint if self.cancellable else strand.visit
        check(self.verb, [port.monitor for port in self.ports])

    def _judge(self, strand: Strand, verdict: Verdict) -> Verdict:
        # A cancellation reaches its strands one by one, and the first may close a channel on its
        # way out. The others must not take that for the end of the stream, or fail of it.
        result = verdict[1]
        if verdict is CANCELLED or (
            type(result) is Shut and result.error is None and strand.is_cancelled()
        ):
            raise strand.cancellation()
        return verdict

    def _abandon(self, waiter: Waiter) -> Verdict | None:
        """Give up, putting back an item that was handed over. Return the verdict of a send."""
        verdict = key, result, ticket = self._close(waiter, ABANDONED)
        if key < 0 or type(result) is Shut:
            return None
        if self.ports[key].sends:
            return verdict
        self.ports[key].put_back(result, ticket)
        return None

    def _close(self, waiter: Waiter, otherwise: Verdict) -> Verdict:
        verdict = waiter.decide(otherwise)
        for key, entry in self._entries:
            # The winning entry is for its claimant to remove, unless that may be compiled code.
            if key != verdict[0] or self.ports[key].volatile:
                self.ports[key].withdraw(entry)
        self._entries = []
        return verdict

    def _run_in_locked_block(self, strand: Strand, timeout: float | None) -> Verdict:
        if self.verb not in ("send", "recv"):
            raise RuntimeError(f"cannot call {self.verb} inside locked()")
        strand.checkpoint(self.verb, [self.ports[0].monitor])
        verdict = self.begin(strand, None)
        if verdict is None and timeout != 0:
            raise RuntimeError(f"{self} would block inside locked(), where nobody could end it")
        return verdict or TIMED_OUT


class ShieldedOperation(Operation):
    """A wait that only Ctrl-C and asyncio can cut short."""

    __slots__ = ()

    cancellable = False
