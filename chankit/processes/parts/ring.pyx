"""The buffer that the processes share, and every transition of it.

- The slots from `head` up to `tail` are items. A sender fills a slot and then stores `tail`, under
  the senders' lock. A receiver copies one and then stores `head`, under the receivers' lock.
- A close is a store under the senders' lock too, so no item comes after it.
- An item that was put back is in the `returned` list, in order of ticket, and comes first.
- For a call that is parked, a transition claims its waiter under the lock, before the store. So
  an item never leaves the ring for a receiver that has just timed out.
- Each end remembers the other's count, and reads it again only when that leaves no room or no
  item. Counts only rise, so an old one is safe, and the other end keeps its cache line.
- No lock is taken under another.
"""

from posix.unistd cimport close

from chankit._core import compiled

cdef object blocked = compiled.BLOCKED

MOST_SLOTS = 1 << 24

cdef enum WhenFull:
    BLOCK
    DROP_OLDEST
    DROP_NEWEST

# What has become of one of the ends that `senders(n)` made.
cdef enum:
    SENDS_ON
    LEFT
    LEFT_LAST


cdef struct End:
    Mutex mutex
    int64_t seen  # the other end's count, a while ago
    int64_t own_padding[10]  # to cache lines that the other end never reads
    int64_t count  # `tail` or `head`
    int64_t padding[15]


cdef struct Control:
    End sending, receiving
    int64_t when_full, closed, returned, returned_count, drops
    Slot last_words  # the close's error
    Stock stock
    Table table


cdef int64_t SLOTS_AT = (sizeof(Control) + PAGE - 1) & -PAGE


@cython.final
@cython.no_gc
cdef class Ring(Seating):
    """It owns `fd`, which is another ring's in some process, or else new memory."""

    cdef readonly int fd
    cdef readonly Heap heap
    cdef Control *control
    cdef Slot *slots
    cdef readonly int64_t capacity
    cdef int64_t forks
    cdef object __weakref__

    def __cinit__(self, int fd=-1, int64_t capacity=0, str overflow="block"):
        self.fd, self.forks = fd, system.load(&forks)
        self.heap = Heap.__new__(Heap)
        if fd < 0:
            self.fd = new_memory()
        self.map(capacity)
        if fd < 0:
            if not back_memory(self.fd, 0, SLOTS_AT + capacity * sizeof(Slot)):
                raise MemoryError(f"the system refused the memory for a capacity of {capacity:,}")
            self.start(("block", "drop_oldest", "drop_newest").index(overflow))

    def __dealloc__(self):
        if self.is_seated():
            self.stand_up()
            if self.is_closed():
                self.heap.is_over = True
                self.heap.trim()
        if self.fd >= 0:
            close(self.fd)
        if self.heap is not None:
            self.heap.fd = -1

    cdef int map(self, int64_t capacity) except -1:
        cdef Heap heap = self.heap
        heap.fd, heap.base_size = self.fd, SLOTS_AT + capacity * sizeof(Slot)
        heap.base = map_memory(self.fd, 0, heap.base_size)
        if heap.base == NULL:
            raise MemoryError("the system refused to map a channel's shared memory")
        self.control, self.slots = <Control *>heap.base, <Slot *>(heap.base + SLOTS_AT)
        self.capacity, self.table, heap.stock = capacity, &self.control.table, &self.control.stock
        return 0

    cdef int start(self, int64_t when_full) except -1:
        self.table.key = int.from_bytes(os.urandom(8), signed=True)
        self.control.when_full = when_full
        init_mutex(&self.control.sending.mutex)
        init_mutex(&self.control.receiving.mutex)
        self.heap.start()
        return 0

    # The questions. Their answers were true a moment ago.

    cpdef bint is_closed(self) noexcept:
        return system.load(&self.control.closed)

    cdef inline int64_t used(self) noexcept nogil:
        cdef int64_t head = system.load(&self.control.receiving.count)
        return min(system.load(&self.control.sending.count) - head, self.capacity)

    cdef inline bint saw_room(self) noexcept nogil:
        cdef int64_t head = system.load(&self.control.sending.seen)
        return system.load(&self.control.sending.count) - head < self.capacity

    cdef inline bint saw_item(self) noexcept nogil:
        cdef int64_t tail = system.load(&self.control.receiving.seen)
        return system.load(&self.control.receiving.count) < tail

    cdef inline bint is_ready(self, Side side) noexcept nogil:
        if system.load(&self.control.closed):
            return True
        if side == SENDING:
            return self.saw_room() or self.control.when_full != BLOCK or self.used() < self.capacity
        return self.saw_item() or self.used() > 0 or system.load(&self.control.returned) != 0

    def was_forked(self):
        return self.forks != system.load(&forks)

    def can_send(self):
        return self.is_ready(SENDING) and not self.is_closed()

    def size(self):
        return self.used() + system.load(&self.control.returned_count)

    @property
    def dropped(self):
        return system.load(&self.control.drops)

    def error(self):
        """What it was closed with. Each call unpickles it anew."""
        return unpickle(self.heap, &self.control.last_words)

    def expect(self, int64_t senders, int64_t receivers):
        """Ask for a wake on behalf of so many calls. Return whether some need not wait for it."""
        self.ask_for_wake(SENDING, senders)
        self.ask_for_wake(RECEIVING, receivers)
        return (senders and self.is_ready(SENDING)) or (receivers and self.is_ready(RECEIVING))

    # The changes. `accept(result)` claims a parked call, if there is one, and may decline.

    cpdef object put(self, Parcel parcel, accept=None):
        """Return `None` if `parcel` went or `accept` declined, `CLOSED`, or `BLOCKED`."""
        cdef Control *control = self.control
        cdef bint is_full, accepted = False
        while True:
            lock(&control.sending.mutex)
            try:
                if control.closed:
                    return closed
                if not self.saw_room():
                    system.store(&control.sending.seen, system.load(&control.receiving.count))
                is_full = not self.saw_room()
                if is_full and control.when_full == BLOCK:
                    return blocked
                if not (is_full and control.when_full == DROP_OLDEST):
                    accepted = accept is None or accept(None)
                    if accepted:
                        self.commit(parcel, is_full)
                    break
            finally:
                unlock(&control.sending.mutex)
            self.drop_oldest()
        if accepted:
            self.wake(RECEIVING)
            parcel.see_off()
        return None

    cdef inline void commit(self, Parcel parcel, bint is_dropped) noexcept:
        cdef int64_t tail = self.control.sending.count
        if is_dropped:
            add(&self.control.drops, 1)
        else:
            parcel.copy_to(&self.slots[tail % self.capacity])
            system.store(&self.control.sending.count, tail + 1)

    cdef void drop_oldest(self) noexcept:
        cdef Slot slot
        cdef End *end = &self.control.receiving
        lock(&end.mutex)
        cdef bint is_full = self.used() == self.capacity
        if is_full:
            slot = self.slots[end.count % self.capacity]
            system.store(&end.count, end.count + 1)
        unlock(&end.mutex)
        if is_full:
            add(&self.control.drops, 1)
            release_blocks(self.heap, &slot)

    cpdef object take(self, accept=None):
        """Return a `Delivery`, `None` if `accept` declined it, `CLOSED`, or `BLOCKED`."""
        cdef Control *control = self.control
        cdef Delivery delivery = Delivery.__new__(Delivery)
        cdef Header *note = NULL
        lock(&control.receiving.mutex)
        cdef int64_t head = control.receiving.count, returned = control.returned
        cdef bint was_closed = self.is_closed()  # first: if so, `tail` is final
        if not self.saw_item():
            system.store(&control.receiving.seen, system.load(&control.sending.count))
        try:
            if returned:
                note = self.heap.find(returned)
                if note != NULL:
                    delivery.slot, delivery.ticket = (<Slot *>contents_of(note))[0], note.ticket
            elif self.saw_item():
                delivery.slot, delivery.ticket = self.slots[head % self.capacity], head
            else:
                return closed if was_closed else blocked
            if returned and note == NULL:
                pass
            elif accept is not None and not accept(delivery):
                return None
            elif returned:
                system.store(&control.returned, note.next)
                add(&control.returned_count, -1)
            else:
                system.store(&control.receiving.count, head + 1)
        finally:
            unlock(&control.receiving.mutex)
        if returned and note == NULL:
            raise MemoryError("the system refused to map more of a channel's shared memory")
        delivery.ring, delivery.generation = self, generation
        self.heap.release(returned, note)
        self.wake(SENDING)
        return delivery

    cdef int restore(self, Slot *slot, int64_t ticket) except -1:
        cdef Block note = self.heap.allocate(sizeof(Slot))
        cdef int64_t *link = &self.control.returned
        cdef Header *later
        (<Slot *>contents_of(note.header))[0], note.header.ticket = slot[0], ticket
        add(&note.header.references, 1)
        lock(&self.control.receiving.mutex)
        while link[0]:
            later = self.heap.find(link[0])
            if later == NULL or later.ticket > ticket:
                break
            link = &later.next
        note.header.next = link[0]
        system.store(link, note.offset)
        add(&self.control.returned_count, 1)
        unlock(&self.control.receiving.mutex)
        self.wake(RECEIVING)
        return 0

    def retract(self):
        """For the only sender: unsend all that no receiver has taken, and return how many."""
        cdef End *end = &self.control.receiving
        lock(&end.mutex)
        cdef int64_t head = end.count, count = self.used()
        system.store(&end.count, head + count)
        unlock(&end.mutex)
        for ticket in range(head, head + count):
            release_blocks(self.heap, &self.slots[ticket % self.capacity])
        return count

    def close(self, Parcel error not None, int64_t crew=0, int64_t member=0, bint for_all=True):
        """Return whether this call closed it.

        With a `crew`, its `member` leaves. That closes it only `for_all`, or if nobody is left.
        """
        cdef int64_t *flags = <int64_t *>contents_of(self.heap.header(crew)) if crew else NULL
        lock(&self.control.sending.mutex)
        cdef bint closes = not self.control.closed
        if flags != NULL:
            if flags[1 + member] != SENDS_ON:
                closes = False
            else:
                flags[0] -= 1
                for_all = for_all or flags[0] == 0
                closes = closes and for_all
                system.store(&flags[1 + member], LEFT_LAST if for_all else LEFT)
        if closes:
            error.copy_to(&self.control.last_words)
            system.store(&self.control.closed, True)
        unlock(&self.control.sending.mutex)
        self.wake(SENDING)
        self.wake(RECEIVING)
        return closes

    def new_crew(self, int64_t size):
        """Return a block's offset: the count of members still sending, then a flag for each."""
        cdef Block block = self.heap.block((1 + <object>size) * sizeof(int64_t))
        cdef int64_t *flags = <int64_t *>contents_of(block.header)
        flags[0] = size
        for member in range(size):
            flags[1 + member] = SENDS_ON
        add(&block.header.references, 1)  # for good: its ends may be on their way to any process
        return block.offset

    def has_left(self, int64_t crew, int64_t member):
        """Whether that member has closed its end, and left the channel open for the others."""
        return system.load(<int64_t *>contents_of(self.heap.header(crew)) + 1 + member) == LEFT


cdef object closed = object()

CLOSED = closed


@cython.final
@cython.no_gc
cdef class Delivery:
    """An item that has left the ring. Unless it is opened, it goes back, so Ctrl-C loses none."""

    cdef Ring ring  # until it is opened or put back
    cdef Slot slot
    cdef int64_t ticket, generation

    def __dealloc__(self):
        if self.ring is not None and self.generation == generation:
            self.ring.restore(&self.slot, self.ticket)

    cpdef object open(self):
        """Return the item. One that cannot be unpickled is used up too."""
        try:
            item = unpickle(self.ring.heap, &self.slot)
        except Exception:
            self.use_up()
            raise
        self.use_up()
        return item

    cpdef put_back(self):
        ring, self.ring = self.ring, None
        if ring is not None:
            (<Ring>ring).restore(&self.slot, self.ticket)

    cpdef void use_up(self) noexcept:
        if self.ring is not None:
            release_blocks(self.ring.heap, &self.slot)
            self.ring = None
