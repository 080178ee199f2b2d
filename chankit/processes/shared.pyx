# cython: language_level=3, auto_pickle=False, binding=False, freethreading_compatible=True
# cython: boundscheck=False, wraparound=False, cdivision=True, autotestdict=False
"""The memory that a `ProcessChannel`'s processes share. `protocol.pml` is a model of it.

Each part uses only those above it, and opens with its own invariants. These hold for all:

- A process may die at any instruction. So one store commits each change, and whoever inherits a
  dead process's lock has nothing to repair. The death may leak memory, but it closes the channel.
- Under a shared lock nothing runs Python code, waits, or allocates an object.
- Processes map the memory at different addresses, so it holds offsets and never pointers.
"""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy

cimport chankit._core.parts.system as system

include "parts/linux.pyx"
include "parts/heap.pyx"
include "parts/seats.pyx"
include "parts/parcel.pyx"
include "parts/ring.pyx"
include "parts/courier.pyx"
