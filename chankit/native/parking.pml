/* A model of `park`, `unpark` and `await_verdict` in parking.pyx, for the spin model checker.
 *
 * One thread waits twice. Each wait has its own waker, which sets `done` and then unparks, however
 * late. A third thread unparks for no reason, and any sleep may end early, as a timed one does.
 * The sleeper must get through both waits, and the gate must never be opened twice.
 *
 * Defining one of these breaks the protocol, and must make the check fail:
 *
 *   NO_RECHECK     go to sleep without looking for a wake-up that came first
 *   NO_SHUTTING    leave the gate open when a wake-up crosses the end of a timed sleep
 */

#define AWAKE 0
#define ASLEEP 1
#define NOTIFIED 2

byte parker;
bool gate, done[2], finished;

inline unpark() {
    if
    :: d_step { parker == ASLEEP -> parker = NOTIFIED };
        d_step { assert(!gate); gate = true }
    :: d_step { parker != ASLEEP -> parker = NOTIFIED }
    fi
}

inline park() {
    if
#ifdef NO_RECHECK
    :: parker = ASLEEP;
#else
    :: parker != AWAKE
    :: d_step { parker == AWAKE -> parker = ASLEEP };
#endif
        if
        :: skip; d_step { gate -> gate = false }
        :: d_step { parker == ASLEEP -> parker = AWAKE }
#ifdef NO_SHUTTING
        :: parker != ASLEEP
#else
        :: parker != ASLEEP; d_step { gate -> gate = false }
#endif
        fi
    fi;
    parker = AWAKE
}

active [2] proctype waker() {
    done[_pid] = true;
    unpark()
}

active proctype stray() {
    if
    :: unpark()
    :: skip
    fi
}

active proctype sleeper() {
    byte wait;
    for (wait : 0 .. 1) {
        do
        :: done[wait] -> break
        :: else -> park()
        od
    };
    finished = true
}

active proctype check() {
    timeout -> assert(finished && !gate)
}
