"""How a thread waits: it spins, then offers its core to others, then sleeps.

A wake-up is only a hint. It is remembered if it comes before the sleep, and it may be meant for
an earlier wait, so every sleeper looks at its own condition again. `parking.pml` is its model.
"""

from __future__ import annotations

from chankit.native import system
from chankit.native.atomics import load, pause, store, swap, swap_if
from chankit.native.compiler import NULL, inlined, routine, view
from chankit.native.layout import INTERRUPTED, NOT_A_BATCH, PENDING, TIMED_OUT, Thread, Waiter
from chankit.native.system import nanoseconds, new_results, symbol

AWAKE, ASLEEP, NOTIFIED = 0, 1, 2

# Times are in nanoseconds.
NEVER = 2**63 - 1
_LONGEST_SLEEP = 3600 * 10**9
_SIGNAL_PERIOD = 50_000_000
_NAP = 50_000
_LONG_SLEEP = 500_000
_LONG_YIELD = 1_000_000

_PAUSES = 128
_YIELDS = 64

_as_waiter = view(Waiter)
_thread_key = symbol("chankit_thread_key")
_reviewer = symbol("chankit_reviewer")
_test_truth = symbol("PyObject_IsTrue")


@routine
def this_thread() -> Thread:
    """The caller's state. A thread that Python has never shown a channel is given one now."""
    me: Thread = system.thread_specific(_thread_key())
    while not me:
        gil = system.take_gil()
        system.take_gil()  # Never undone, or a foreign thread would lose its state at once.
        if system.test_truth(load(_reviewer())):
            system.report_error(NULL)
        system.give_gil(gil)
        me = system.thread_specific(_thread_key())
    return me


@routine
def let_go_of_gil(me: Thread) -> bool:
    """Release the GIL if the caller holds it, and say whether it did."""
    held: bool = system.attached_state() == me.python_state
    if held:
        system.detach()
    return held


@routine
def deadline_after(duration: int) -> int:
    """The clock's reading after `duration`. The usual two, 0 and NEVER, stay as they are."""
    return duration if duration == 0 or duration == NEVER else nanoseconds() + duration


@routine
def park(me: Thread, duration: int) -> None:
    """Sleep until `unpark`, a signal or the end of `duration`."""
    if swap_if(me.parker, AWAKE, ASLEEP):
        opened = system.acquire_gate(me.gate, duration // 1000 + 1, 1) == 1
        if not opened and not swap_if(me.parker, ASLEEP, AWAKE):
            # A waker saw us asleep and is about to open the gate. Shut it again.
            system.acquire_gate(me.gate, -1, 0)
    swap(me.parker, AWAKE)  # Not a store: it must acquire from a waker that it overwrites.


@routine
def unpark(thread: Thread) -> None:
    """End the thread's current sleep, or else its next."""
    if swap(thread.parker, NOTIFIED) == ASLEEP:
        system.release_gate(thread.gate)


@routine
def linger(me: Thread, tries: int, pauses: int, deadline: int) -> bool:
    """Pass a moment without sleeping, after `tries` looks in vain. False means: sleep instead."""
    if tries * pauses < _PAUSES:
        for _ in range(pauses):
            pause()
        return True
    # With more threads than cores, the peer may be waiting for this very core, and a yield is
    # much cheaper than a sleep and a wake-up.
    start = nanoseconds()
    if me.idle or tries >= _PAUSES // pauses + _YIELDS or not me.no_yield_until < start < deadline:
        return False
    system.yield_core()
    end = nanoseconds()
    if end - start > _LONG_YIELD:
        # Unrelated work took a whole time slice, as it would at each yield. A sleeper, though,
        # gets the core back as soon as it is woken.
        me.no_yield_until = end + 16 * (end - start)
    return True


@routine
def back_off(me: Thread, tries: int) -> None:
    """Give another thread time for a few instructions, after which it will wake nobody."""
    if not linger(me, tries, 4, NEVER):
        park(me, _NAP)  # It has lost its core.


@routine
def spin_until_done(me: Thread, waiter: Waiter, tries: int, deadline: int) -> None:
    """Linger until a peer has finished with the waiter, or it is time to sleep."""
    while not load(waiter.done) and linger(me, tries, 1, deadline):
        tries += 1
    if load(waiter.done):
        me.idle = 0


@routine
def sleep_until(me: Thread, deadline: int) -> None:
    """Park once. A signal may go to another thread, so the main one wakes up to look."""
    start = nanoseconds()
    longest = _SIGNAL_PERIOD if me.watches_signals else _LONGEST_SLEEP
    park(me, max(0, min(deadline - start, longest)))
    me.idle = nanoseconds() - start > _LONG_SLEEP


@routine
def put_error_aside(me: Thread) -> None:
    """Move the exception that Python has just raised to `me.error`. Needs the GIL."""
    raised = new_results()
    system.fetch_error(raised.first, raised.second, raised.third)
    system.normalize_error(raised.first, raised.second, raised.third)
    me.error, me.sent_before_error = load(raised.second), NOT_A_BATCH
    system.release_object(load(raised.first))
    system.release_object(load(raised.third))


@routine
def raise_when_python_runs() -> None:
    """Have the reviewer raise `error`: compiled code may swallow it, or call no channel again."""
    system.add_pending_call(_test_truth(), load(_reviewer()))


@routine
def consult_python(me: Thread) -> None:
    """Run the signal handlers, putting aside what they raise, and bring `cancelled` up to date."""
    swap(me.alert, 0)  # First, so that a later cancellation raises it again.
    gil = system.take_gil()
    if not me.error and (system.check_signals() or system.test_truth(load(_reviewer()))):
        put_error_aside(me)
        raise_when_python_runs()
    system.give_gil(gil)


@routine
def look_for_signals(me: Thread) -> None:
    """On the main thread, run the signal handlers if they are due."""
    now = nanoseconds()
    # The clock costs more than a send, so a run of quick calls shares one reading.
    me.calls_to_clock = 16 if now - me.clock_read < 20_000 else 0
    me.clock_read = now
    if now >= me.signals_due:
        me.signals_due = now + _SIGNAL_PERIOD
        consult_python(me)


@inlined
def interrupted(me: Thread) -> bool:
    """Whether the thread is cancelled, or a signal handler has raised. Call with no lock held."""
    if me.watches_signals:
        me.calls_to_clock -= 1
        if me.calls_to_clock < 0:
            look_for_signals(me)
    if load(me.alert) or me.cancelled:  # That may have been another coroutine's cancellation.
        consult_python(me)
    return (me.error | me.cancelled) != 0


@routine
def await_verdict(me: Thread, waiter: Waiter, deadline: int) -> int:
    """Sleep until a peer has finished with the waiter, or the thread claims it for itself."""
    while not load(waiter.done):
        me.calls_to_clock = 0
        reason = INTERRUPTED if interrupted(me) else PENDING
        if reason == PENDING and nanoseconds() >= deadline:
            reason = TIMED_OUT
        if reason != PENDING:
            if swap_if(waiter.verdict, PENDING, reason):
                break
            deadline = NEVER  # A peer won, so the call succeeds. It is about to wake us.
        # A signal handler may have slept too, and used up a wake-up.
        if not load(waiter.done) and not load(me.alert):
            sleep_until(me, deadline)
    return load(waiter.verdict)


@routine
def call_back(me: Thread, wake: int) -> None:
    """Call a waiter's `wake`, and again if a signal handler cuts that short. Needs the GIL."""
    for _ in range(2):
        result = system.call_object(wake)
        if result:
            system.release_object(result)
            break
        put_error_aside(me)
    if me.error:
        raise_when_python_runs()


@routine
def wake_claimed(me: Thread) -> None:
    """Wake the waiters that this thread has claimed. Call with no lock held."""
    while me.woken:
        waiter = me.woken
        me.woken = waiter.next
        thread, bell, callback = waiter.thread, waiter.bell, waiter.callback
        if bell:
            top = waiter.next = _as_waiter(NULL)
            while not swap_if(bell.woken, top, waiter):
                top = waiter.next = _as_waiter(load(bell.woken))
            if not top:  # Otherwise a byte is already on its way.
                system.send_bytes(bell.socket, bell, 1, 0)
        elif callback:
            gil = system.take_gil()
            system.keep_object(callback)
        store(waiter.done, 1)  # From here on, the waiter may be gone.
        if thread:
            unpark(thread)
        elif callback:
            call_back(me, callback)
            system.release_object(callback)
            system.give_gil(gil)
