/* A model of parts/ring.pyx, parts/seats.pyx and watcher.py, for the spin model checker.
 *
 * SENDERS and RECEIVERS processes share a ring of CAPACITY slots. The first sender has items 1 and
 * 2, and each other sender has one. Receivers go on until they meet the close. Any process may be
 * killed between any two of its steps, up to DEATHS of them. Each of these adds to the play:
 *
 *   CLOSES      the last sender may close the ring, when it has sent its items
 *   TIMES_OUT   a parked call may time out, even while it is being served
 *   PUTS_BACK   a receiver may put an item back, and then go on or stop
 *   RETRACTS    the only sender may unsend what is left, when it has sent its items
 *   DROPS       a full ring drops its oldest item
 *   EXITS       a process may also exit in order at any step, as one with daemon threads can
 *
 * No item may be torn, come twice, come after the close, or overtake an older one of its sender's.
 * When nothing can move, every item that was sent is in the ring or was taken, no lock is held, no
 * parked call could go on, and the ring is closed if a process was killed. It closes for no other
 * process's end. Watchers have one tick after a process ends, and none in a run where none does.
 * So one tick is enough, and it hides no lost wake.
 *
 * Memory is sequentially consistent here. A step has one access that others can race with, and a
 * lock is taken or released in the step next to it. A process has one call at a time, which its
 * watcher carries on while it is parked. Left out are the heap, the booking of seats, the ends of
 * `senders(n)`, a bell that is full, and the count that each end remembers of the other.
 *
 * Defining one of these breaks the protocol, and must make the check fail:
 *
 *   NOT_ROBUST     a lock stays with its dead holder
 *   EARLY_TAIL     store `tail` before the slot is filled
 *   EARLY_HEAD     store `head` before the slot is copied
 *   EARLY_LINK     link a put-back item before it points to the rest of the list
 *   LATE_CLAIM     claim a parked call after the store
 *   LATE_CLOSED    read `closed` after `tail`
 *   NO_LOCK        retract without the receivers' lock
 *   EARLY_AWAITED  raise `awaited` before `wants`
 *   NO_RECHECK     ask for a wake, and sleep without looking again
 *   NO_ATTENDING   a tick closes the ring, but trusts the bell to wake its own calls
 *   ONE_LOOK       blame a process by a word that was read before its end was seen
 */

#ifndef SENDERS
#define SENDERS 1
#endif
#ifndef RECEIVERS
#define RECEIVERS 1
#endif
#ifndef CAPACITY
#define CAPACITY 1
#endif
#ifndef DEATHS
#define DEATHS 1
#endif

#define PROCESSES (SENDERS + RECEIVERS)
#define ITEMS (SENDERS + 1)
#define EVERYONE ((1 << PROCESSES) - 1)

#define SENDING 0
#define RECEIVING 1
#define side_of(process) ((process) >= SENDERS)
#define my_side side_of(_pid)
#define only(process) (1 << (process))
#define me only(_pid)

/* The ring. An item that was put back has a note, whose number is its ticket plus 1. */
byte head, tail, slots[CAPACITY], returned, noted[ITEMS + 1], next[ITEMS + 1];
byte holder[2];  /* of each side's lock */
bool closed;

/* The table, and the system. Each byte is a set of processes. */
bool awaited[2];
byte seated = EVERYONE, excused, wants;
byte rung, ticking, ended;

/* A process listens to this at every step. Spin's reduction must be off for that: -DNOREDUCE. */
chan doom = [0] of { byte };

/* Only the checks read these. */
mtype = { UNSENT, INSIDE, TAKEN, GONE };
mtype place[ITEMS + 1] = UNSENT;
byte parked;

#define is_full (tail - head == CAPACITY)
#define was_killed ((ended & ~excused) != 0)
#define can_go(side) (closed || (side == SENDING -> !is_full : head < tail || returned))

inline lock(side) { !holder[side] -> holder[side] = me }

inline unlock(side) { holder[side] = 0 }

/* Only the seats of that side are read, since no other ever wants such a wake. */
inline wake(side) {
    if
    :: !awaited[side]
    :: atomic { awaited[side] -> awaited[side] = false; n = (side == SENDING -> 0 : SENDERS) };
        do
        :: atomic { wants & only(n) -> wants = wants & ~only(n) };
            atomic { rung = rung | only(n) & ~ended; next_seat(side) }
        :: atomic { !(wants & only(n)) -> next_seat(side) }
        od
    fi
}

inline next_seat(side) {
    if
    :: n + 1 < (side == SENDING -> SENDERS : PROCESSES) -> n++
    :: else -> n = 0; break
    fi
}

/* The claim of a parked call. One that has timed out declines, and is over. */
inline accept(side) {
    if
#ifdef TIMES_OUT
    :: parked & me -> unlock(side); give_up()
#endif
    :: true
    fi
}

inline unpark() { parked = parked & ~me; wants = wants & ~me }

inline forget() { item = 0; copy = 0; note = 0; n = 0; suspects = 0; was_closed = false }

inline give_up() { assert(place[item] == UNSENT); unpark(); forget(); goto sleep }

inline put() {
    atomic {
        lock(SENDING);
        if
        :: closed -> unlock(SENDING); give_up()
        :: !closed && is_full -> unlock(SENDING); goto no_room
        :: else
        fi
    };
#ifdef EARLY_TAIL
    atomic { tail++; place[item] = INSIDE };
    atomic { slots[(tail - 1) % CAPACITY] = item; unlock(SENDING) };
#elif defined(LATE_CLAIM)
    atomic { slots[tail % CAPACITY] = item; tail++; place[item] = INSIDE };
    atomic { accept(SENDING); unlock(SENDING) };
#else
    atomic { accept(SENDING); slots[tail % CAPACITY] = item };
    atomic { tail++; place[item] = INSIDE; unlock(SENDING) };
#endif
    wake(RECEIVING)
}

inline take() {
    atomic { lock(RECEIVING); was_closed = closed };
    atomic {
        if
        :: returned -> note = returned
        :: !returned && head < tail -> note = head + 1
        :: else -> goto no_item
        fi;
        was_closed = false;
#ifdef EARLY_HEAD
        head = note
#endif
    };
    atomic { copy = (returned -> noted[note] : slots[(note - 1) % CAPACITY]); accept(RECEIVING) };
    atomic {
        if
        :: returned -> returned = next[note]; noted[note] = 0; next[note] = 0
        :: else -> head = note
        fi;
        assert(place[copy] == INSIDE && !(copy == 2 && place[1] == INSIDE));
        place[copy] = TAKEN; item = copy; copy = 0;
        unlock(RECEIVING)
    };
    wake(SENDING)
}

/* It goes after note `n`, or first if that is 0, and before note `copy`. */
inline restore() {
    atomic {
        lock(RECEIVING);
        noted[note] = item; copy = returned;
        do
        :: copy && copy < note -> n = copy; copy = next[n]
        :: else -> break
        od;
#ifndef EARLY_LINK
        next[note] = copy
#endif
    };
    atomic {
        if
        :: n -> next[n] = note
        :: else -> returned = note
        fi;
        place[item] = INSIDE; item = 0;
#ifdef EARLY_LINK
    };
    atomic {
        next[note] = copy;
#endif
        forget(); unlock(RECEIVING)
    };
    wake(RECEIVING)
}

/* `drop_oldest` and `retract`. */
inline discard(count) {
#ifdef NO_LOCK
    n = count;
#else
    atomic { lock(RECEIVING); n = count };
#endif
    atomic {
        do
        :: n -> assert(place[slots[head % CAPACITY]] == INSIDE);
            place[slots[head % CAPACITY]] = GONE; head++; n--
        :: else -> break
        od;
#ifndef NO_LOCK
        unlock(RECEIVING)
#endif
    }
}

inline close() {
    atomic { lock(SENDING) };
    atomic { closed = true; unlock(SENDING) };
    wake(SENDING);
    wake(RECEIVING)
}

#ifdef ONE_LOOK
#define first_look (seated & ~excused)
#define is_death (suspects != 0)
#else
#define first_look seated
#define is_death (suspects & seated & ~excused)
#endif

/* At a tick. It reads the seats, then their holders' fates, and then the seats again. */
inline review() {
    atomic { ticking & me -> ticking = ticking & ~me; suspects = first_look };
    suspects = suspects & ended;
    if
    :: atomic { is_death -> assert(was_killed) }; close()
    :: !is_death
    fi;
    seated = seated & ~suspects
}

inline call() {
    if
    :: my_side == SENDING -> goto send
    :: my_side == RECEIVING -> goto receive
    fi
}

inline attend() {
    if
    :: parked & me -> call()
    :: else
    fi
}

/* The look is `is_ready`, which has no lock. So the ring may change between its loads. */
inline expect() {
#ifdef EARLY_AWAITED
    atomic { parked = parked | me; awaited[my_side] = true };
    wants = wants | me;
#else
    atomic { parked = parked | me; wants = wants | me };
    awaited[my_side] = true;
#endif
#ifndef NO_RECHECK
    atomic { try_again_if(closed) };
    n = head;
    atomic { try_again_if((my_side == SENDING -> tail - n < CAPACITY : n < tail)) };
#ifdef PUTS_BACK
    atomic { try_again_if(my_side == RECEIVING && returned) }
#endif
#endif
}

inline try_again_if(is_ready) {
    if
    :: is_ready -> n = 0; call()
    :: else -> n = 0
    fi
}

active [PROCESSES] proctype process() {
    byte item, copy, note, n, suspects;
    bool was_closed;
    {
        atomic { item = (my_side == RECEIVING -> 0 : (_pid == 0 -> 1 : _pid + 2)); call() };
send:
        put();
        atomic {
            unpark();
            if
            :: item == 1 -> item = 2; goto send
            :: else -> item = 0
            fi;
            if
            :: goto sleep
#ifdef CLOSES
            :: _pid == SENDERS - 1 -> goto closing
#endif
#ifdef RETRACTS
            :: goto retract
#endif
            fi
        };
#ifdef CLOSES
closing:
        close(); goto sleep;
#endif
#ifdef RETRACTS
retract:
        discard(tail - head); goto sleep;
#endif
receive:
        take();
        atomic {
            unpark();
            if
            :: place[item] = GONE; forget(); goto receive
#ifdef PUTS_BACK
            :: goto put_back
#endif
            fi
        };
#ifdef PUTS_BACK
put_back:
        restore();
        if
        :: goto receive
        :: goto sleep
        fi;
#endif
no_item:
        atomic {
#ifdef LATE_CLOSED
            was_closed = closed;
#endif
            unlock(RECEIVING);
            if
            :: was_closed -> assert(head == tail); give_up()
            :: else -> goto park
            fi
        };
no_room:
#ifdef DROPS
        discard(is_full); goto send;
#endif
park:
        expect();
sleep:
        do
        :: atomic { rung & me -> rung = rung & ~me; attend() }
        :: review();
#ifdef NO_ATTENDING
            suspects = 0
#else
            atomic { suspects = 0; attend() }
#endif
#ifdef TIMES_OUT
        :: atomic { parked & me -> give_up() }
#endif
        od
    } unless atomic {
        doom ? eval(_pid);
#ifndef NOT_ROBUST
        holder[SENDING] = holder[SENDING] & ~me; holder[RECEIVING] = holder[RECEIVING] & ~me;
#endif
        place[item] = (my_side == RECEIVING && item -> GONE : place[item]);  /* it dies too */
        ended = ended | me; ticking = EVERYONE & ~ended; parked = parked & ~me; rung = rung & ~me;
        forget()
    }
}

active [DEATHS] proctype fate() {
    byte victim;
    atomic {
        select(victim : 0 .. PROCESSES - 1);
        if
        :: !(ended & only(victim)) -> doom ! victim
#ifdef EXITS
        :: !(ended & only(victim)) -> ticking = EVERYONE & ~ended; goto exit
#endif
        :: true
        fi
    };
#ifdef EXITS
    goto over;
exit:  /* with ticks under way */
    excused = excused | only(victim) & ~ended;
    doom ! victim;
over:
#endif
    victim = 0
}

active proctype check() {
    byte n, inside;
    timeout -> atomic {
        assert(!holder[SENDING] && !holder[RECEIVING]);
        assert(!was_killed || closed || ended == EVERYONE);
        for (n : 0 .. PROCESSES - 1) { assert(!(parked & only(n) && can_go(side_of(n)))) };

        inside = tail - head; n = returned;
        do
        :: n -> inside++; n = next[n]
        :: else -> break
        od;
        for (n : 1 .. ITEMS) { assert(place[n] != TAKEN); inside = inside - (place[n] == INSIDE) };
        assert(inside == 0)
    }
}
