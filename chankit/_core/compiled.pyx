# cython: language_level=3, auto_pickle=False, binding=False, freethreading_compatible=True
# cython: boundscheck=False, wraparound=False, cdivision=True, autotestdict=False
"""What every operation runs, as one extension. `docs/architecture.md` gives the tour.

Each part uses only those above it, and opens with its own invariants. These hold for all:

- A transition of a channel runs no Python code. So neither a signal handler, a finalizer nor,
  with the GIL, another thread can come in the middle of it. Allocate before a step, and drop
  references after it.
- Where a step must run Python, as for a callback, the state is whole and the monitor stays locked.
- Python may raise wherever it runs. Then no lock stays held, whoever was claimed is still woken,
  and an item that was received but not returned is put back.
- With no GIL, an attribute that holds an object is written before others can see its owner, or
  else says what guards it.
"""

cimport cython
from cpython.exc cimport PyErr_CheckSignals
from cpython.object cimport PyObject
from libc.math cimport INFINITY
from libc.stdint cimport int64_t, uint64_t

cimport chankit._core.parts.system as system

include "parts/lineage.pyx"
include "parts/strand.pyx"
include "parts/parking.pyx"
include "parts/lock.pyx"
include "parts/waiter.pyx"
include "parts/wait_queue.pyx"
include "parts/monitor.pyx"
include "parts/port.pyx"
include "parts/suspension.pyx"
include "parts/operation.pyx"
include "parts/selection.pyx"
include "parts/latch.pyx"
include "parts/ring.pyx"
include "parts/channel.pyx"
include "parts/broadcast.pyx"
include "parts/transfers.pyx"
include "parts/awaited.pyx"
include "parts/ends.pyx"
include "parts/busy_select.pyx"
