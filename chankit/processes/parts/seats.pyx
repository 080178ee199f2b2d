"""Which processes have the channel, and which of them to wake.

- A seat is one word: 0 if it is free, else its holder's identity. That is negated once the holder
  is *excused*, which means that it has begun to exit in order, and its end is no death.
- One who waits raises its `wants`, then `awaited`, and then looks at the ring again. One who
  changes the ring then looks at `awaited`. With a fence in each, one of them sees the other.
- A process may die owing a wake. The others notice the death, and then look at the ring anyway.
"""

cdef enum:
    SEATS = 4096

ctypedef int Side

cdef enum:
    SENDING
    RECEIVING


cdef struct Seat:
    int64_t holder
    int64_t wants[2]  # by side: whether to ring its bell at the next change
    int64_t waiting[2]  # by side: how many of its calls wait


cdef struct Table:
    int64_t key  # the channel's, in every process
    int64_t awaited[2]  # by side: whether any seat may want a wake
    int64_t used  # no seat from this one on has ever had a holder
    Seat seats[SEATS]


cdef class Seating:
    """This process's place at a channel's table."""

    cdef Table *table
    cdef Seat *seat
    cdef int64_t generation  # in which it took that seat. A forked child needs its own.

    @property
    def key(self):
        return self.table.key

    cpdef bint is_seated(self) noexcept:
        return system.load(&self.generation) == generation

    def book(self, int64_t identity):
        """Give a process a seat, and return its number."""
        cdef int64_t number, used
        for number in range(SEATS):
            # Counted first, so that a death here cannot leave a holder whom nobody would see.
            while (used := system.load(&self.table.used)) <= number:
                system.swap_if(&self.table.used, used, number + 1)
            if system.swap_if(&self.table.seats[number].holder, 0, identity):
                return number
        raise RuntimeError(f"at most {SEATS} processes can have one ProcessChannel at a time")

    def sit(self, int64_t identity, number=None):
        """Take the seat that was booked for this process, or else any."""
        self.seat = &self.table.seats[<int64_t>(self.book(identity) if number is None else number)]
        system.store(&self.generation, generation)

    def excuse(self):
        if self.is_seated():
            system.store(&self.seat.holder, -identity_in(self.seat))

    def holders(self):
        """The number and the word of each seat that is taken."""
        cdef int64_t number, holder
        taken = []
        for number in range(system.load(&self.table.used)):
            if holder := system.load(&self.table.seats[number].holder):
                taken.append((number, holder))
        return taken

    def evict(self, int64_t number, int64_t holder):
        """Free the seat of a process that has ended."""
        if system.load(&self.table.seats[number].holder) == holder:
            vacate(&self.table.seats[number], holder)

    def waiting_elsewhere(self):
        """How many senders and receivers wait in other processes."""
        cdef int64_t senders = 0, receivers = 0
        cdef Seat *seat
        for number in range(system.load(&self.table.used)):
            seat = &self.table.seats[number]
            if seat != self.seat and system.load(&seat.holder):
                senders += system.load(&seat.waiting[SENDING])
                receivers += system.load(&seat.waiting[RECEIVING])
        return senders, receivers

    cdef void stand_up(self) noexcept:
        if self.is_seated():
            vacate(self.seat, system.load(&self.seat.holder))

    cdef void ask_for_wake(self, Side side, int64_t waiting) noexcept:
        if system.load(&self.seat.waiting[side]) != waiting:
            system.store(&self.seat.waiting[side], waiting)
            system.store(&self.seat.wants[side], waiting != 0)
        if waiting:
            system.swap(&self.seat.wants[side], True)
            system.swap(&self.table.awaited[side], True)
            fence()

    cdef inline void wake(self, Side side) noexcept:
        fence()
        if system.load(&self.table.awaited[side]):
            if system.swap(&self.table.awaited[side], False):
                self.ring_bells(side)

    cdef void ring_bells(self, Side side) noexcept:
        cdef Seat *seat
        for number in range(system.load(&self.table.used)):
            seat = &self.table.seats[number]
            if system.load(&seat.wants[side]) and system.swap(&seat.wants[side], False):
                ring_bell(identity_in(seat), self.table.key)


cdef inline int64_t identity_in(Seat *seat) noexcept:
    cdef int64_t holder = system.load(&seat.holder)
    return -holder if holder < 0 else holder  # `abs` would make a Python integer


cdef void vacate(Seat *seat, int64_t holder) noexcept:
    # Not `wants`: two may evict at once, and the slower must not unask a new holder's wake.
    seat.waiting[SENDING] = seat.waiting[RECEIVING] = 0
    system.swap_if(&seat.holder, holder, 0)
