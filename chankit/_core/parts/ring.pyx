"""A channel's buffer, which grows and shrinks with its items.

- The slots are a list, so the cycle collector sees the items. Those not in use hold `None`.
- `size` is 0 or a power of two, and item `i` is in slot `(head + i) % size`.
- Only `make_room` can fail, and nothing here runs Python code: a list that is resized in place
  never starts the collector.
"""

from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE, PyList_SET_ITEM
from cpython.ref cimport Py_DECREF, Py_INCREF

cdef enum:
    FIRST_SLOTS = 4
    KEPT_SLOTS = 1024  # a buffer that keeps filling and draining is not resized below this


@cython.final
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

    cdef inline object oldest(self):
        return self.slots[self.head]

    cdef inline int trim(self) except -1:
        while self.size > KEPT_SLOTS and self.count <= self.size // 4:
            self.rearrange(self.size // 2)
            del self.slots[self.size:]
        return 0

    cdef int grow(self) except -1:
        cdef Py_ssize_t size = max(2 * self.size, FIRST_SLOTS)
        while PyList_GET_SIZE(self.slots) < size:
            self.slots.append(None)
        self.rearrange(size)
        return 0

    cdef void rearrange(self, Py_ssize_t size) noexcept:
        """Move the items to their slots for twice or half the size. Those slots are free."""
        cdef Py_ssize_t place
        for place in range(self.head, self.head + self.count):
            self.exchange(place & (size - 1), self.exchange(place & (self.size - 1), None))
        self.size, self.head = size, self.head & (size - 1)

    cdef inline object exchange(self, Py_ssize_t slot, item):
        earlier = <object>PyList_GET_ITEM(self.slots, slot)
        Py_DECREF(earlier)
        Py_INCREF(item)
        PyList_SET_ITEM(self.slots, slot, item)
        return earlier
