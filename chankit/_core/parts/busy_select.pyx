"""The select of a busy loop: every case receives from a plain channel, and some have items.

- It does a receive or nothing. A `Selection` then decides whatever is left.
- It looks without the locks, and locks only the channel that it draws.
- It draws uniformly from a set that holds every ready case. If that one turns out not to be ready,
  the `Selection` draws uniformly too. So the choice is fair whichever of the two makes it.
"""


def areceive_at_once(tuple positional not None, dict named not None, timeout, biased):
    """In trio, even a ready select has to await."""
    return None if in_trio() else receive_at_once(positional, named, timeout, biased)


cpdef object receive_at_once(tuple positional, dict named, timeout, biased):
    """Return the `Received`, or `None`."""
    cdef Py_ssize_t index, ready = 0
    cdef ChannelState state, drawn = None
    seconds_of(timeout)
    if biased is not False or (positional and named) or is_alert():
        return None
    cdef tuple cases = tuple(named.values()) if named else positional
    cdef Py_ssize_t drawn_index = 0
    for index in range(len(cases)):
        if cases[index] is None:
            continue
        if not isinstance(cases[index], ReceivingCalls):
            return None
        state = state_of(cases[index])
        if type(state) is not ChannelState or system.load(&state.closed):
            return None
        if state.seems_to_have_items():
            ready += 1
            if random_below(ready) == 0:
                drawn, drawn_index = state, index
    if drawn is None:
        return None
    key = list(named)[drawn_index] if named else drawn_index
    received = new_received(key, cases[drawn_index])
    item = drawn.take_one()
    if item is blocked:
        return None
    received.value = item
    return received
