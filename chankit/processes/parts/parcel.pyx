"""An item on its way into the ring: its pickle, and the blocks that the pickle refers to.

- A slot holds the blocks' offsets and then the pickle, or else the offset of a block that does.
- A parcel is sent at most once. Until then it changes nothing that others can see, so dropping it
  undoes it all.
"""

from cpython.buffer cimport PyBUF_READ
from cpython.memoryview cimport PyMemoryView_FromMemory

import pickle

cdef object dumps = pickle.dumps, loads = pickle.loads

cdef enum:
    SLOT_BYTES = 112
    LONG_COPY = 1 << 16  # is worth letting go of the GIL for


cdef struct Slot:
    int64_t length  # of the pickle
    int64_t block_count
    char contents[SLOT_BYTES]


cdef inline bint spills(Slot *slot) noexcept:
    return slot.block_count * <int64_t>sizeof(int64_t) + slot.length > SLOT_BYTES


cdef inline int64_t spill_of(Slot *slot) noexcept:
    return (<int64_t *>slot.contents)[0]


@cython.final
@cython.no_gc
cdef class Parcel:
    cdef readonly Heap heap
    cdef Slot slot
    cdef list blocks  # those that the pickle refers to, and then the spill
    cdef list loans  # of (array, block)

    def __cinit__(self, Heap heap not None):
        self.heap = heap

    def __dealloc__(self):
        self.return_loans()

    def borrow(self, array):
        """If `array` is from this channel's `empty`, and not yet sent, return its block."""
        block = array.base  # a view's is the array itself
        if type(block) is not Block or (<Block>block).heap is not self.heap:
            return None
        if self.loans is None:
            self.loans = []
        loan = array, block
        if not system.swap_if(&(<Block>block).loan, OFFERED, PROMISED):
            return None
        self.loans.append(loan)
        return block

    cpdef Parcel fill(self, bytes pickled, list blocks):
        """Return itself. `blocks` are the pickle's out-of-band buffers, and become the parcel's."""
        cdef int64_t index, length = len(pickled), count = 0 if blocks is None else len(blocks)
        cdef const char *source = pickled
        cdef int64_t *offsets = <int64_t *>self.slot.contents
        cdef Block spill
        self.slot.length, self.slot.block_count, self.blocks = length, count, blocks
        if spills(&self.slot):
            spill = self.heap.allocate(count * sizeof(int64_t) + length)
            self.blocks = [spill] if blocks is None else [*blocks, spill]
            offsets[0] = spill.offset
            offsets = <int64_t *>contents_of(spill.header)
        for index in range(count):
            offsets[index] = (<Block?>blocks[index]).offset
        if length < LONG_COPY:
            memcpy(offsets + count, source, length)
        else:
            with nogil:
                memcpy(offsets + count, source, length)
        return self

    cdef void copy_to(self, Slot *slot) noexcept:
        """Fill `slot`, which gets its own reference to each block."""
        if self.blocks is not None:
            for block in self.blocks:
                add(&(<Block>block).header.references, 1)
        slot[0] = self.slot

    cdef int return_loans(self) except -1:
        """It will not be sent, so another parcel may borrow them."""
        loans, self.loans = self.loans, None
        if loans is not None:
            for _, block in loans:
                system.store(&(<Block>block).loan, OFFERED)
        return 0

    cdef int see_off(self) except -1:
        """It was sent."""
        loans, self.loans, self.blocks = self.loans, None, None
        if loans is not None:
            for array, block in loans:
                system.store(&(<Block>block).loan, SPENT)
                array.setflags(False)
        return 0


cdef int64_t *contents_in(Heap heap, Slot *slot) except NULL:
    if spills(slot):
        return <int64_t *>contents_of(heap.header(spill_of(slot)))
    return <int64_t *>slot.contents


cdef object unpickle(Heap heap, Slot *slot):
    cdef int64_t *offsets = contents_in(heap, slot)
    cdef char *start = <char *>(offsets + slot.block_count)
    pickled = PyMemoryView_FromMemory(start, slot.length, PyBUF_READ)
    if not slot.block_count:
        return loads(pickled)
    return loads(pickled, buffers=[block_at(heap, offsets[n]) for n in range(slot.block_count)])


cdef void release_blocks(Heap heap, Slot *slot) noexcept:
    """Drop a slot's references."""
    cdef Header *spill = NULL
    cdef int64_t *offsets = <int64_t *>slot.contents
    if spills(slot):
        spill = heap.find(spill_of(slot))
        if spill == NULL:
            return
        offsets = <int64_t *>contents_of(spill)
    for n in range(slot.block_count):
        heap.release(offsets[n], heap.find(offsets[n]))
    heap.release(spill_of(slot), spill)
