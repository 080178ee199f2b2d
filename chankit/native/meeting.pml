/* A model of meeting.py, for the spin model checker.
 *
 * Two senders and two receivers each come once, as guest or as host, and may give up at any look.
 * Another thread may bar the place. An item must arrive once if its send says that it went, and
 * else never. No call that starts after the bar may meet, and the place must end up vacant.
 *
 * Defining one of these breaks the protocol, and must make the check fail:
 *
 *   NO_CLAIM       a host leaves without making sure that no guest has come
 *   EARLY_SERVED   a guest says that it has finished before it copies
 *   NO_BAR         a call does not look at `barred` first
 */

#define VACANT 2
#define COPYING 3
#define SERVED 4

byte state = VACANT, slot, sent[3], received[3];
bool barred;

#define sends (_pid % 2)

inline copy() {
    if
    :: sends -> slot = item
    :: else -> item = slot
    fi
}

inline host() {
    if
    :: sends -> copy()
    :: else
    fi;
    state = sends;
    if
#ifdef NO_CLAIM
    :: state == sends -> state = VACANT
#else
    :: d_step { state == sends -> state = VACANT }
#endif
    :: state == SERVED ->
        if
        :: !sends -> copy()
        :: else
        fi;
        state = VACANT; met = true
    fi
}

active [4] proctype call() {
    byte item = (sends -> 1 + _pid / 2 : 0);
    bool met, late;
    late = barred;
    if
    :: skip
#ifdef NO_BAR
    :: true ->
#else
    :: !barred ->
#endif
        if
        :: skip
        :: d_step { state == VACANT -> state = COPYING }; host()
        :: d_step { state == 1 - sends -> state = COPYING };
#ifdef EARLY_SERVED
            state = SERVED; copy();
#else
            copy(); state = SERVED;
#endif
            met = true
        fi
    fi;
    assert(!(met && late));
    if
    :: met && sends -> sent[item]++
    :: met && !sends -> received[item]++
    :: else
    fi
}

active proctype check() {
    if
    :: barred = true
    :: skip
    fi;
    timeout -> assert(state == VACANT && !received[0]);
    assert(sent[1] == received[1] && sent[2] == received[2])
}
