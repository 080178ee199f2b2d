"""A channel's buffer, which grows and shrinks with its items.

- The slots are a list, so the cycle collector sees the items. Those not in use hold `None`.
- `size` is 0 or a power of two, and item `i` is in slot `(head + i) % size`.
- What fails for want of memory has changed nothing, and nothing here runs Python code.
"""

from cpython.list cimport PyList_GET_ITEM, PyList_SET_ITEM
from cpython.ref cimport Py_INCREF
from cpython.sequence cimport PySequence_Fast_ITEMS

cdef enum:
    FIRST_SLOTS = 4
    KEPT_SLOTS = 1024  # a buffer that keeps filling and draining is not resized below this


@cython.final
@cython.internal
cdef class Ring:
    cdef list slots
    cdef Py_ssize_t size, head
    cdef int64_t count  # may be read with no lock

    def __cinit__(self):
        self.slots = []

    cdef inline int make_room(self) except -1:
        """Have a slot for one more item."""
        return 0 if self.count < self.size else self.grow()

    cdef inline void push(self, item) noexcept:
        self.exchange((self.head + self.count) & (self.size - 1), item)
        system.store(&self.count, self.count + 1)

    cdef inline object pop(self):
        item = self.exchange(self.head, None)
        self.head = (self.head + 1) & (self.size - 1)
        system.store(&self.count, self.count - 1)
        return item

    cdef int push_from(self, list items, Py_ssize_t start, Py_ssize_t count) except -1:
        """Move items in, leaving `None` in their places."""
        while self.size - self.count < count:
            self.grow()
        self.trade(self.head + self.count, items, start, count)
        system.store(&self.count, self.count + count)
        return 0

    cdef int pop_into(self, list items, Py_ssize_t count) except -1:
        add_nones(items, count)
        self.trade(self.head, items, len(items) - count, count)
        self.head = (self.head + count) & (self.size - 1)
        system.store(&self.count, self.count - count)
        return 0

    cdef void trade(
        self, Py_ssize_t place, list items, Py_ssize_t start, Py_ssize_t count
    ) noexcept:
        """Swap a run of slots with a run of `items`. No count of references changes."""
        cdef PyObject **ours = PySequence_Fast_ITEMS(self.slots)
        cdef PyObject **theirs = PySequence_Fast_ITEMS(items) + start
        cdef Py_ssize_t index, slot, mask = self.size - 1
        for index in range(count):
            slot = (place + index) & mask
            ours[slot], theirs[index] = theirs[index], ours[slot]

    cdef inline object at(self, Py_ssize_t index):
        return self.slots[(self.head + index) & (self.size - 1)]

    cdef inline bint is_oversized(self) noexcept:
        return self.size > KEPT_SLOTS and self.count <= self.size // 4

    cdef inline int trim(self) except -1:
        while self.is_oversized():
            self.rearrange(self.size // 2)
            del self.slots[self.size:]
        return 0

    cdef int grow(self) except -1:
        cdef Py_ssize_t size = max(2 * self.size, FIRST_SLOTS)
        add_nones(self.slots, size - len(self.slots))
        self.rearrange(size)
        return 0

    cdef void rearrange(self, Py_ssize_t size) noexcept:
        """Move the items to their slots for twice or half the size. Those slots are free."""
        cdef PyObject **slots = PySequence_Fast_ITEMS(self.slots)
        cdef Py_ssize_t place, old, new
        for place in range(self.head, self.head + self.count):
            old, new = place & (self.size - 1), place & (size - 1)
            slots[old], slots[new] = slots[new], slots[old]
        self.size, self.head = size, self.head & (size - 1)

    cdef inline object exchange(self, Py_ssize_t slot, item):
        earlier = system.take_reference(PyList_GET_ITEM(self.slots, slot))
        Py_INCREF(item)
        PyList_SET_ITEM(self.slots, slot, item)
        return earlier


cdef int add_nones(list items, Py_ssize_t count) except -1:
    cdef bint collecting = hold_collector()
    try:
        items.extend([None] * count)
    finally:
        release_collector(collecting)
    return 0
