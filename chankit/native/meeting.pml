/* A model of the meeting place together with the wait queues, for the spin model checker.
 *
 * The channel has no buffer. Five threads run in every possible order:
 *
 *   0  sends item 1, and then item 2 if CALLS is 2
 *   1  sends item 3, and may time out
 *   2  receives CALLS times
 *   3  receives in a select, whose other channel is idle, and may time out
 *   4  may close the channel
 *
 * A call looks at the place any number of times, as guest or as host, and then goes to the queues.
 * A select is never a host. No item may arrive twice, or after a later one of its sender's. No
 * call may meet at the place if it began after the close, or after a call that still waits was
 * seen to park. When no thread can move, exactly the items that were sent have arrived, no sleeper
 * could go on, and the place is vacant, and open unless somebody is parked or it is closed.
 *
 * Memory is sequentially consistent here, and one lock stands for the channel's two.
 *
 * Defining one of these breaks the protocol, and must make the check fail:
 *
 *   NO_CLAIM       a host leaves for the queues without making sure that no guest has come
 *   EARLY_SERVED   a guest says that it has finished before it copies
 *   NO_BAR         a call does not look at `barred` first
 *   LATE_BAR       a select bars the place only as it unlocks this channel
 *   EARLY_UNBAR    a call that leaves a queue opens the place, though others still wait
 *   NO_RECHECK     a call that found the place open parks without a look at the queues
 */

#ifndef CALLS
#define CALLS 1
#endif

#define VACANT 2
#define COPYING 3
#define SERVED 4

#define NONE 4
#define SELECT 3

#define PENDING 0
#define MOVED 1
#define MET_CLOSE 2
#define TIMED_OUT 3

#define sends (me < 2)
#define flag(thread) (1 << thread)
#define must_bar (len(parked[0]) > 0 || len(parked[1]) > 0 || closed)

byte state = VACANT, slot;
bool barred, locked, closed;
chan parked[2] = [2] of { byte };  /* Indexed by whether they send. */

/* Each thread's waiter and its one item. */
byte verdict[4], item[4];
bool done[4];

/* What the check needs. `seen` has a bit for each thread that others can tell is parked, and one
 * for the close. `ahead` is what of that was there already when a thread's call began. */
byte seen, ahead[4];
bool sent[4], received[4];

inline copy() {
    if
    :: sends -> slot = item[me]
    :: else -> item[me] = slot; slot = 0
    fi
}

inline visit() {
#ifdef EARLY_SERVED
    state = SERVED; d_step { copy(); outcome = MOVED }
#else
    d_step { copy() }; d_step { state = SERVED; outcome = MOVED }
#endif
}

inline host() {
    d_step {  /* Nobody else touches the place while it is COPYING. */
        if
        :: sends -> copy()
        :: else
        fi;
        state = sends
    };
    if
#ifdef NO_CLAIM
    :: state == sends -> state = VACANT
#else
    :: d_step { state == sends -> state = VACANT; slot = 0 }
#endif
    :: d_step {
            state == SERVED -> assert(!ahead[me]);
            if
            :: !sends -> copy()
            :: else
            fi;
            state = VACANT; outcome = MOVED
        }
    fi
}

inline meet() {
    do
    :: break
#ifdef NO_BAR
    :: outcome == PENDING ->
#else
    :: outcome == PENDING && !barred ->
#endif
#ifdef NO_RECHECK
        found_open = true;
#endif
        if
        :: skip
        :: d_step { state == VACANT && me != SELECT -> state = COPYING }; host()
        :: d_step { state == 1 - sends -> assert(!ahead[me]); state = COPYING }; visit()
        fi
    od
}

inline decide(thread, how) {
    verdict[thread] = how; seen = seen & ~flag(thread);
    ahead[0] = ahead[0] & seen; ahead[1] = ahead[1] & seen;
    ahead[2] = ahead[2] & seen; ahead[3] = ahead[3] & seen
}

/* Leaves in `peer` the oldest live waiter of `queue`, now claimed, or NONE. */
inline claim_oldest(queue, how) {
    peer = NONE;
    do
    :: peer == NONE && len(parked[queue]) > 0 ->
        parked[queue] ? peer;
        if
        :: verdict[peer] != PENDING -> peer = NONE
        :: else -> decide(peer, how)
        fi
    :: else -> break
    od
}

inline unlock() {
    barred = must_bar; locked = false
}

inline attempt_or_enqueue() {
    d_step {
        !locked -> locked = true; ahead[me] = 0;
        if
        :: !found_open -> claim_oldest(1 - sends, MOVED)
        :: else
        fi;
        if
        :: peer != NONE && sends -> item[peer] = item[me]; outcome = MOVED
        :: peer != NONE && !sends -> item[me] = item[peer]; outcome = MOVED
        :: peer == NONE && closed -> outcome = MET_CLOSE
        :: else -> parked[sends] ! me
        fi
    };
    if
    :: outcome == PENDING && me == SELECT ->
#ifndef LATE_BAR
        barred = true;
#endif
        seen = seen | flag(me)  /* It unlocks its other channel. */
    :: else
    fi;
    d_step { unlock(); seen = seen | (outcome == PENDING -> flag(me) : 0) };
    d_step {
        if
        :: peer != NONE -> done[peer] = true; peer = NONE
        :: else
        fi
    }
}

inline await_verdict() {
    if
    :: d_step { done[me] -> outcome = verdict[me] }
    :: d_step { timed && verdict[me] == PENDING -> decide(me, TIMED_OUT) };
        d_step {
            !locked ->
            if
            :: parked[sends] ?? [eval(me)] -> parked[sends] ?? eval(me)
            :: else
            fi;
#ifdef EARLY_UNBAR
            barred = closed;
#else
            barred = must_bar;
#endif
            outcome = TIMED_OUT
        }
    fi
}

proctype thread(byte me, value, calls; bool timed) {
    byte peer = NONE, outcome, last;
    bool found_open;
    do
    :: calls == 0 -> break
    :: d_step { calls > 0 -> item[me] = value; ahead[me] = seen };
        meet();
        if
        :: outcome != PENDING
        :: else ->
            attempt_or_enqueue();
            if
            :: outcome != PENDING
            :: else -> await_verdict()
            fi
        fi;
        d_step {
            if
            :: outcome == MOVED && sends -> sent[value] = true
            :: outcome == MOVED && !sends ->
                assert(item[me] != 0 && !received[item[me]]);
                assert(!(item[me] == 1 && last == 2));
                received[item[me]] = true; last = item[me]
            :: else
            fi;
            verdict[me] = PENDING; done[me] = false; item[me] = 0; ahead[me] = 0;
            outcome = PENDING; found_open = false;
            calls--; value = (value > 0 -> value + 1 : 0)
        }
    od
}

init {
    atomic {
        run thread(0, 1, CALLS, false);
        run thread(1, 3, 1, true);
        run thread(2, 0, CALLS, false);
        run thread(SELECT, 0, 1, true)
    }
}

active proctype closer() {
    byte peer = NONE, queue, woken;
    if
    :: skip
    :: d_step {
            !locked -> locked = true; closed = true;
            do
            :: queue > 1 -> break
            :: else ->
                claim_oldest(queue, MET_CLOSE);
                if
                :: peer != NONE -> woken = woken | flag(peer)
                :: else -> queue++
                fi
            od;
            skip
        };
        d_step { unlock(); seen = seen | flag(4) };
        d_step {
            for (peer : 0 .. 3) { done[peer] = done[peer] || (woken & flag(peer)) };
            woken = 0
        }
    fi
}

active proctype check() {
    byte index;
    atomic {
        timeout ->
        assert(state == VACANT && !locked && barred == must_bar);
        assert(len(parked[0]) == 0 || len(parked[1]) == 0);
        assert(!closed || len(parked[0]) + len(parked[1]) == 0);
        for (index : 0 .. 3) {
            assert(verdict[index] == PENDING && sent[index] == received[index])
        }
    }
}
