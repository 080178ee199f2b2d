"""First-come, first-served queues of those who wait.

- A queue and its entries' links change only in steps of the queue's monitor.
- An entry is in at most one queue, once. `next` is a strong reference, and `previous` is not.
- An entry whose waiter was claimed elsewhere lingers until that waiter removes it, or a hand-off
  passes over it. It never counts as waiting.
"""


@cython.trashcan(True)
cdef class Entry:
    """A place in a queue. A sender's holds its `item`."""

    cdef Entry next
    cdef PyObject *previous
    cdef int64_t queued  # nothing puts an entry back, so its absence can be read with no lock
    cdef readonly Waiter waiter  # until whoever takes the entry out of its queue has woken it
    cdef public object item

    cpdef bint is_live(self) except -1:
        return False

    cpdef bint give(self, result, int64_t ticket) except -1:
        """Offer an item, or the news of a close. Return whether it was accepted."""
        return False

    cpdef bint take(self) except -1:
        """Ask a sender for its item. Return whether it is now ours."""
        return False


@cython.final
cdef class WaitQueue:
    """Entries, oldest first, each removable in constant time."""

    cdef Entry first
    cdef PyObject *last
    cdef int64_t length  # may be read with no lock

    cdef inline void append(self, Entry entry) noexcept:
        if self.first is None:
            self.first = entry
        else:
            (<Entry>self.last).next = entry
        entry.previous, self.last = self.last, <PyObject *>entry
        system.store(&entry.queued, True)
        system.store(&self.length, self.length + 1)

    cdef inline void remove(self, Entry entry) noexcept:
        """The caller has a reference of its own to `entry`."""
        if entry.next is None:
            self.last = entry.previous
        else:
            entry.next.previous = entry.previous
        if entry.previous == NULL:
            self.first = entry.next
        else:
            (<Entry>entry.previous).next = entry.next
        entry.next = None
        system.store(&entry.queued, False)
        system.store(&self.length, self.length - 1)

    cdef Py_ssize_t count_live(self, Py_ssize_t at_most) except -1:
        cdef Py_ssize_t count = 0
        cdef Entry entry = self.first
        while entry is not None and count < at_most:
            count += entry.is_live()
            entry = entry.next
        return count

    def __len__(self):
        """How many entries it has, live or not."""
        return system.load(&self.length)

    def __iter__(self):
        cdef Entry entry = self.first
        while entry is not None:
            yield entry
            entry = entry.next
