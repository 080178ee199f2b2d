"""How one wait of an asyncio task sleeps and is woken. `aio.py` has the rest of such a task.

- The task awaits a future, so that asyncio can cancel it. Only its loop finishes that future.
- A wait that is claimed from elsewhere is posted to the loop's mailbox, which calls it.
"""


@cython.final
cdef class Suspension:
    cdef StrandBase strand
    cdef object future
    cdef TaskTimer timer
    cdef Py_ssize_t requests_before  # the task's cancellations by others, as the wait began
    # Each says whether nobody is left to take a delivery. A step calls them.
    cdef readonly tuple orphan_signs

    def __cinit__(self, StrandBase strand not None, future, Py_ssize_t requests_before):
        self.strand, self.future, self.requests_before = strand, future, requests_before
        self.orphan_signs = future.done, strand.mailbox.is_closed

    def wake(self):
        # Only a running task proves that the loop is awake. A signal handler also runs on the
        # loop's thread, but perhaps in the middle of its sleep.
        loop = running_loop()
        if loop is self.strand.loop and modules["asyncio"].current_task(loop) is not None:
            self.resolve()
        elif not self.future.done():
            self.strand.call_soon(self.resolve if self.strand.simulated else self)

    def __call__(self):
        """Resolve, and run the task's next step now. Queueing that would cost as much again."""
        future = self.future
        if future.done():
            return
        callbacks = getattr(future, "_callbacks", None)
        if not callbacks or len(callbacks) > 1:
            return self.resolve()
        step, context = callbacks[0]
        future.remove_done_callback(step)
        future.set_result(None)
        context.run(step, future)

    cpdef resolve(self):
        if not self.future.done():
            self.future.set_result(None)

    def suspend(self, Waiter waiter not None, double timeout):
        if timeout != INFINITY:
            self.timer, self.strand.spare_timer = self.strand.spare_timer, None
            if self.timer is None:
                self.timer = self.strand.new_timer()
            self.timer.start(self, waiter, timeout)
        return self.future

    cdef resume(self):
        """Tidy up after `suspend`, however it ended."""
        if self.timer is not None:
            self.timer.stop()
            self.strand.spare_timer, self.timer = self.timer, None
        if self.strand.is_alert():  # a cancellation that lost the claim still ends the next await
            self.strand.rescoped()

    def postpone(self, error):
        return self.strand.postpone(error, self.requests_before)


@cython.final
cdef class TaskTimer:
    """Times one task's waits, one after another.

    Setting a loop's timer costs more than the rest of a wait, and few waits time out. So if it is
    `kept`, it stays set between waits. When it rings early for the present one, it is set again.
    """

    cdef object loop, runtime, handle
    cdef bint kept
    cdef double rings_at, deadline
    cdef Suspension suspension
    cdef Waiter waiter

    def __cinit__(self, loop, runtime, bint kept):
        self.loop, self.runtime, self.kept = loop, runtime, kept

    def retire(self, task):
        """Its task is done."""
        self.kept = False
        if self.waiter is None:
            self.unset()

    def ring(self):
        self.handle = None
        if self.waiter is None:
            return
        cdef double early = self.deadline - <double>self.runtime.now()
        if early > 1e-6:
            self.set(max(early, 1e-3))  # uvloop's clock has whole milliseconds
        else:
            self.waiter.claim(KEY_TIMED_OUT, None, 0)
            self.suspension.resolve()

    cdef int start(self, Suspension suspension, Waiter waiter, double timeout) except -1:
        self.suspension, self.waiter = suspension, waiter
        self.deadline = <double>self.runtime.now() + timeout
        if self.handle is None or self.rings_at > self.deadline:
            self.unset()
            self.set(timeout)
        return 0

    cdef int stop(self) except -1:
        self.suspension = self.waiter = None
        return 0 if self.kept else self.unset()

    cdef int set(self, double delay) except -1:
        self.handle, self.rings_at = self.loop.call_later(delay, self.ring), self.deadline
        return 0

    cdef int unset(self) except -1:
        handle, self.handle = self.handle, None
        if handle is not None:
            handle.cancel()
        return 0
