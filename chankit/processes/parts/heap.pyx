"""Blocks of shared memory, for arrays and for items that are too big for a slot.

- A block's size is a power of two, and so is its alignment. Only the part that is used has pages.
- Segment `n` is the offsets from `2**n` up to `2**(n + 1)`, so no block spans two. A process maps
  a segment when it first meets it.
- A block counts its references: one for each `Block` in any process, and one for each item in the
  ring. The last to go puts it on the free list of its size, where the newest is reused first.
- A fork copies a `Block` without its count. So one that has lived through a fork is never freed.
"""

from cpython.buffer cimport PyBuffer_FillInfo

cdef enum:
    SIZES = 48
    SMALLEST_SIZE = 8
    FIRST_SEGMENT = 20
    MOST_IDLE_BYTES = 256 << 20  # of each size; further free blocks lose their pages


cdef struct Header:
    int64_t references
    int64_t size  # as a power of two
    int64_t backed  # how many of its bytes have pages
    int64_t length  # of its contents, which follow the header
    int64_t next  # in a list
    int64_t ticket  # of an item that was put back
    int64_t padding[2]


cdef struct Stock:
    Mutex mutex
    int64_t top
    int64_t free[SIZES]
    int64_t idle_bytes[SIZES]


cdef enum Loan:
    NO_LOAN
    OFFERED  # `empty` made it
    PROMISED  # a parcel has it
    SPENT


cdef int64_t forks = 0  # rises before a fork, and after it on both sides
cdef int64_t generation = 1  # rises in a forked child


def count_fork():
    add(&forks, 1)


def begin_generation():
    add(&forks, 1)
    add(&generation, 1)


os.register_at_fork(before=count_fork, after_in_parent=count_fork, after_in_child=begin_generation)


@cython.final
cdef class Heap:
    """One process's mappings of a channel's memory. Arrays keep it alive after the channel."""

    cdef int fd  # the ring's, or -1 once that is gone
    cdef char *base  # the memory before the first block
    cdef int64_t base_size
    cdef Stock *stock
    cdef int64_t segments[SIZES + 1]  # their addresses
    cdef bint is_over  # whether the channel is closed and dropped, so nothing will be reused

    def __dealloc__(self):
        for n in range(SIZES + 1):
            unmap_memory(<char *>self.segments[n], <int64_t>1 << n)
        unmap_memory(self.base, self.base_size)

    def block(self, length, bint on_loan=False):
        """Return a new block of `length` bytes."""
        cdef Block block = self.allocate(min(length, <object>(<int64_t>1 << SIZES)))
        block.loan = OFFERED if on_loan else NO_LOAN
        return block

    def trim(self):
        """Give the pages of all free blocks back to the system."""
        cdef int64_t size, offset
        for size in range(SMALLEST_SIZE, SIZES):
            if (<int64_t>1 << size) > PAGE:
                blocks = []
                while system.load(&self.stock.idle_bytes[size]) > 0:
                    if not (offset := self.take_free(size)):
                        break
                    blocks.append(offset)
                for offset in blocks:
                    self.make_free(offset, self.header(offset), True)

    cdef void start(self) noexcept:
        init_mutex(&self.stock.mutex)
        self.stock.top = max(self.base_size, 1 << FIRST_SEGMENT)

    cdef Header *find(self, int64_t offset) noexcept:
        """The block at `offset`, or NULL if its segment cannot be mapped."""
        cdef int n = FIRST_SEGMENT
        while offset >> (n + 1):
            n += 1
        cdef int64_t size = <int64_t>1 << n
        cdef char *start
        if not system.load(&self.segments[n]):
            start = map_memory(self.fd, size, size)
            if start == NULL:
                return NULL
            if not system.swap_if(&self.segments[n], 0, <int64_t>start):
                unmap_memory(start, size)
        return <Header *>(system.load(&self.segments[n]) + offset - size)

    cdef Header *header(self, int64_t offset) except NULL:
        cdef Header *header = self.find(offset)
        if header == NULL:
            raise MemoryError("the system refused to map more of a channel's shared memory")
        return header

    cdef Block allocate(self, int64_t length):
        cdef Block block = Block.__new__(Block)
        cdef int64_t size = SMALLEST_SIZE, needed = length + sizeof(Header)
        while (<int64_t>1 << size) < needed:
            size += 1
        cdef int64_t offset = self.take_free(size) if size < SIZES else 0
        if not offset and size < SIZES and is_affordable(needed):
            offset = self.take_new(size)
        if not offset or not self.back(offset, size, needed):
            raise MemoryError(f"the system refused {length:,} bytes of shared memory")
        cdef Header *header = self.find(offset)
        header.references, header.length = 0, length
        block.hold(self, offset, header)
        return block

    cdef int64_t take_free(self, int64_t size) noexcept:
        lock(&self.stock.mutex)
        cdef int64_t offset = self.stock.free[size]
        cdef Header *header = self.find(offset) if offset else NULL
        if header != NULL:
            system.store(&self.stock.free[size], header.next)
            self.stock.idle_bytes[size] -= spare_bytes(header)
        unlock(&self.stock.mutex)
        return offset if header != NULL else 0

    cdef int64_t take_new(self, int64_t size) noexcept:
        cdef int64_t top, offset, span = <int64_t>1 << size
        while True:
            top = system.load(&self.stock.top)
            offset = (top + span - 1) & -span
            if (offset + span) >> SIZES or self.find(offset) == NULL:
                return 0
            # First, so that a refusal leaves `top` where smaller blocks can still be had.
            if not back_memory(self.fd, offset, sizeof(Header)):
                return 0
            if system.swap_if(&self.stock.top, top, offset + span):
                return offset

    cdef bint back(self, int64_t offset, int64_t size, int64_t needed) noexcept:
        """Give a block's first `needed` bytes their pages, or else free it."""
        cdef Header *header = self.find(offset)
        cdef bint backed = True
        header.size = size
        if header.backed < needed:
            with nogil:
                backed = back_memory(self.fd, offset, needed)
            if backed:
                header.backed = needed
            else:
                self.make_free(offset, header, True)
        return backed

    cdef void release(self, int64_t offset, Header *header) noexcept:
        cdef int64_t idle
        if header != NULL and add(&header.references, -1) == 0:
            idle = system.load(&self.stock.idle_bytes[header.size])
            self.make_free(offset, header, self.is_over or idle >= MOST_IDLE_BYTES)

    cdef void make_free(self, int64_t offset, Header *header, bint without_pages) noexcept:
        if without_pages and header.backed > PAGE:
            header.backed = PAGE
            give_back_memory(<char *>header + PAGE, (<int64_t>1 << header.size) - PAGE)
        lock(&self.stock.mutex)
        header.next = self.stock.free[header.size]
        self.stock.idle_bytes[header.size] += spare_bytes(header)
        system.store(&self.stock.free[header.size], offset)
        unlock(&self.stock.mutex)


cdef inline int64_t spare_bytes(Header *header) noexcept:
    return max(header.backed - PAGE, 0)


cdef inline char *contents_of(Header *header) noexcept nogil:
    return <char *>(header + 1)


@cython.final
@cython.no_gc
cdef class Block:
    """One reference to a block, and a buffer over its contents."""

    cdef Heap heap
    cdef Header *header
    cdef int64_t offset, forks, loan

    cdef void hold(self, Heap heap, int64_t offset, Header *header) noexcept:
        self.heap, self.offset, self.header, self.forks = heap, offset, header, system.load(&forks)
        add(&header.references, 1)

    def __dealloc__(self):
        if self.header != NULL and self.forks == system.load(&forks):
            self.heap.release(self.offset, self.header)

    def __getbuffer__(self, Py_buffer *view, int flags):
        cdef bint is_spent = system.load(&self.loan) == SPENT
        PyBuffer_FillInfo(view, self, contents_of(self.header), self.header.length, is_spent, flags)


cdef Block block_at(Heap heap, int64_t offset):
    cdef Block block = Block.__new__(Block)
    block.hold(heap, offset, heap.header(offset))
    return block
