/* A model of ring.pyx and waiting.pyx, for the spin model checker.
 *
 * Channel A holds CAPACITY items and channel B none. Five threads run in every possible order:
 *
 *   0  sends item 1 on A, then item 2
 *   1  selects between sending item 3 on A and on B
 *   2  receives from A, twice
 *   3  selects between receiving from A and from B, and may time out
 *   4  may close A
 *
 * No item may arrive twice, or after a later one of its sender's. When no thread can move,
 * every item that was sent is received or buffered, no other is, and no sleeper could go on.
 *
 * Memory is sequentially consistent here. What is done under both locks is one step; the path
 * under one lock is taken an access at a time. A sleeper goes on once its `done` is set, as
 * parking.pml shows that it does.
 *
 * Defining one of these breaks the protocol, and must make the check fail:
 *
 *   NO_RECHECK     join the queues and sleep without looking again under both locks
 *   NO_CLAIM       complete a parked operation without claiming its waiter
 *   EARLY_COUNT    publish the count before the slot is written
 */

#ifndef CAPACITY
#define CAPACITY 1
#endif

/* A side is 2 * channel + sends. A verdict is PENDING, TIMED_OUT or the side that was done. */
#define A_RECV 0
#define A_SEND 1
#define B_RECV 2
#define B_SEND 3
#define NONE 4
#define PENDING 5
#define TIMED_OUT 6

#define sends(side) ((side) % 2)
#define other(side) ((side) ^ 1)
#define lead(side) (side == A_SEND -> CAPACITY : 0)
#define room(side) (count[other(side)] + lead(side) - count[side])
#define is_empty(side) (count[side] == count[other(side)])
#define is_closed(side) (closed && side < B_RECV)
#define slot(side) slots[count[side] % (CAPACITY > 0 -> CAPACITY : 1)]

bool lock[4], closed;
byte count[4], limit[4], slots[2];
chan parked[4] = [2] of { byte };

/* Each thread's waiter and its one item. */
byte verdict[4] = PENDING, item[4];
bool done[4], met_close[4];

/* What the check needs. */
byte first_case[4] = NONE, second_case[4] = NONE;
bool sent[4], received[4];

inline copy(side, owner) {
    if
    :: sends(side) -> slot(side) = item[owner]
    :: else -> item[owner] = slot(side); slot(side) = 0
    fi
}

/* Leaves in `peer` the oldest live waiter on `side`, now claimed, or NONE. */
inline claim_oldest(side) {
    peer = NONE;
    do
    :: peer == NONE && len(parked[side]) > 0 ->
        parked[side] ? peer;
        if
#ifdef NO_CLAIM
        :: true ->
#else
        :: verdict[peer] != PENDING -> peer = NONE
        :: else ->
#endif
            verdict[peer] = side; woken = woken | 1 << peer
        fi
    :: else -> break
    od
}

/* Needs both locks. Sets `outcome` to `side`, unless it would have to wait. */
inline attempt(side) {
    if
    :: side == NONE || outcome != PENDING
    :: else ->
        if
        :: is_empty(side) -> claim_oldest(other(side))
        :: else
        fi;
        if
        :: peer != NONE ->
            if
            :: sends(side) -> item[peer] = item[me]
            :: else -> item[me] = item[peer]
            fi;
            outcome = side
        :: peer == NONE && room(side) > 0 && !(sends(side) && is_closed(side)) ->
            limit[side] = count[other(side)] + lead(side);
            copy(side, me); count[side]++;
            claim_oldest(other(side));
            if
            :: peer != NONE -> copy(other(side), peer); count[other(side)]++
            :: else
            fi;
            outcome = side
        :: else ->
            if
            :: is_closed(side) -> met_close[me] = true; outcome = side
            :: else
            fi
        fi;
        peer = NONE
    fi
}

/* Under this side's lock only, which it gives up on if it is busy. */
inline attempt_alone(side) {
    if
    :: d_step { !lock[side] -> lock[side] = true; item[me] = value };
        if
        :: d_step {
                len(parked[other(side)]) == 0 && !closed &&
                (limit[side] > count[side] || room(side) > 0) ->
                if
                :: limit[side] <= count[side] -> limit[side] = count[other(side)] + lead(side)
                :: else
                fi
            };
#ifdef EARLY_COUNT
            count[side]++;
            d_step { count[side]--; copy(side, me); count[side]++; outcome = side }
#else
            d_step { copy(side, me) };
            d_step { count[side]++; outcome = side }
#endif
        :: else
        fi;
        lock[side] = false
    :: d_step { lock[side] -> item[me] = value }
    fi
}

/* A's locks are free. B has no buffer, so its own are held only within a step. */
#define unlocked (!lock[A_SEND] && !lock[A_RECV])

inline wake_claimed() {
    do
    :: woken == 0 -> break
    :: d_step {
            woken != 0 ->
            peer = (woken & 1 -> 0 : (woken & 2 -> 1 : (woken & 4 -> 2 : 3)));
            woken = woken ^ 1 << peer; done[peer] = true; peer = NONE
        }
    od
}

inline enqueue(side) {
    if
    :: side != NONE -> parked[side] ! me
    :: else
    fi
}

inline withdraw(side) {
    if
    :: side != NONE && parked[side % NONE] ?? [eval(me)] -> parked[side] ?? eval(me)
    :: else
    fi
}

/* One send, receive or select, on the sides `first` and `second`. A send's item is `value`. */
inline perform() {
    attempt_alone(first);
    if
    :: outcome != PENDING
    :: atomic {
            outcome == PENDING && unlocked ->
#ifndef NO_RECHECK
            if
            :: tried = first
            :: second != NONE -> tried = second
            fi;
            d_step { attempt(tried); tried = first + second - tried; attempt(tried); tried = 0 };
#endif
            if
            :: outcome == PENDING ->
                enqueue(first); enqueue(second);
                first_case[me] = first; second_case[me] = second
            :: else
            fi
        };
        wake_claimed();
        if
        :: outcome != PENDING
        :: d_step { outcome == PENDING && done[me] -> outcome = verdict[me] }
        :: d_step {
                timed && outcome == PENDING && verdict[me] == PENDING ->
                verdict[me] = TIMED_OUT; outcome = TIMED_OUT
            }
        fi
    fi;
    d_step {
        first_case[me] == NONE || (outcome == first && second == NONE) || unlocked ->
        withdraw(first); withdraw(second);
        if
        :: outcome == TIMED_OUT || met_close[me]
        :: outcome != TIMED_OUT && !met_close[me] && sends(outcome) -> sent[value] = true
        :: else ->
            assert(item[me] != 0 && !received[item[me]]);
            assert(!(item[me] == 1 && last == 2));
            received[item[me]] = true; last = item[me]
        fi;
        first_case[me] = NONE; second_case[me] = NONE; verdict[me] = PENDING;
        done[me] = false; met_close[me] = false; item[me] = 0; outcome = PENDING;
        calls--; value = (value > 0 -> value + 1 : 0)
    }
}

proctype thread(byte me, first, second, value, calls; bool timed) {
    byte peer = NONE, outcome = PENDING, woken, last, tried;
    do
    :: calls == 0 -> break
    :: else -> perform()
    od
}

init {
    atomic {
        run thread(0, A_SEND, NONE, 1, 2, false);
        run thread(1, A_SEND, B_SEND, 3, 1, false);
        run thread(2, A_RECV, NONE, 0, 2, false);
        run thread(3, A_RECV, B_RECV, 0, 1, true)
    }
}

active proctype closer() {
    byte peer = NONE, woken, side;
    if
    :: skip
    :: atomic {
            unlocked -> closed = true;
            do
            :: side > A_SEND -> break
            :: else ->
                claim_oldest(side);
                if
                :: peer != NONE -> met_close[peer] = true
                :: else -> side++
                fi
            od
        };
        wake_claimed()
    fi
}

#define could_go(side) \
    (side != NONE && (is_closed(side) || room(side % NONE) > 0 || len(parked[other(side % NONE)]) > 0))
#define buffered(value) (slots[0] == value || slots[1] == value)

active proctype check() {
    byte index;
    atomic {
        timeout ->
        for (index : 0 .. 3) {
            assert(verdict[index] == PENDING);
            assert(!could_go(first_case[index]) && !could_go(second_case[index]))
        };
        for (index : 1 .. 3) {
            assert(sent[index] == received[index] + buffered(index))
        };
        assert(unlocked && count[A_SEND] - count[A_RECV] <= CAPACITY)
    }
}
