"""All that is particular to Linux: unnamed memory, locks that outlive their holder, bells, fates.

- Nothing here has a name in a file system, so the kernel frees it all with its last process.
- A process is known by its *identity*, its start time and its pid, which no later process repeats.
"""

from cpython.exc cimport PyErr_SetFromErrno
from libc.errno cimport EINTR, errno
from libc.stdio cimport snprintf
from posix cimport mman

import os
import socket

cdef extern from * nogil:
    """
    #include <fcntl.h>
    #include <pthread.h>
    #include <sys/socket.h>
    #include <sys/un.h>
    #define ck_add(word, amount) __atomic_add_fetch(word, amount, __ATOMIC_SEQ_CST)
    #define ck_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
    """
    int64_t add "ck_add" (int64_t *word, int64_t amount)  # returns the new value
    void fence "ck_fence" ()

    ctypedef struct Mutex "pthread_mutex_t":
        pass
    ctypedef struct pthread_mutexattr_t:
        pass
    int pthread_mutexattr_init(pthread_mutexattr_t *)
    int pthread_mutexattr_setpshared(pthread_mutexattr_t *, int)
    int pthread_mutexattr_setrobust(pthread_mutexattr_t *, int)
    int pthread_mutex_init(Mutex *, pthread_mutexattr_t *)
    int pthread_mutex_trylock(Mutex *)
    int pthread_mutex_lock(Mutex *)
    int pthread_mutex_consistent(Mutex *)
    int unlock "pthread_mutex_unlock" (Mutex *)
    const int PTHREAD_PROCESS_SHARED, PTHREAD_MUTEX_ROBUST, EOWNERDEAD

    struct sockaddr:
        pass
    struct sockaddr_un:
        unsigned short sun_family
        char sun_path[108]
    ssize_t sendto(int, void *, size_t, int, sockaddr *, unsigned)
    const int AF_UNIX, MSG_DONTWAIT

    int fallocate(int, int, int64_t, int64_t)
    int memfd_create(const char *, unsigned)
    const int MFD_CLOEXEC

cdef int64_t PAGE = os.sysconf("SC_PAGE_SIZE")


# Memory.

cdef int new_memory() except -1:
    cdef int fd = memfd_create("chankit", MFD_CLOEXEC)
    if fd < 0:
        PyErr_SetFromErrno(OSError)
    return fd


cdef char *map_memory(int fd, int64_t offset, int64_t size) noexcept nogil:
    cdef int access = mman.PROT_READ | mman.PROT_WRITE
    cdef void *start = mman.mmap(NULL, size, access, mman.MAP_SHARED, fd, offset)
    return NULL if start == mman.MAP_FAILED else <char *>start


cdef void unmap_memory(char *start, int64_t size) noexcept nogil:
    if start != NULL:
        mman.munmap(start, size)


cdef bint is_affordable(int64_t size) noexcept nogil:
    """Whether `malloc` could have that much. Shared memory would be given until a kill ends it."""
    cdef int access = mman.PROT_READ | mman.PROT_WRITE
    cdef void *trial = mman.mmap(NULL, size, access, mman.MAP_PRIVATE | mman.MAP_ANONYMOUS, -1, 0)
    return trial != mman.MAP_FAILED and mman.munmap(trial, size) == 0


cdef bint back_memory(int fd, int64_t offset, int64_t size) noexcept nogil:
    """Get the pages now, when a refusal can be an error, and not at a write, which is a crash."""
    if not is_affordable(size):
        return False
    while fallocate(fd, 0, offset, size) != 0:
        if errno != EINTR:
            return False
    return True


cdef void give_back_memory(char *start, int64_t size) noexcept nogil:
    mman.madvise(start, size, mman.MADV_REMOVE)


def is_unlinked(size_t address):
    """Whether the file that is mapped at `address` has lost its name, perhaps to another file."""
    with open("/proc/self/maps", "rb") as maps:
        for line in maps:
            if address < int(line.split(None, 1)[0].split(b"-")[1], 16):
                return line.endswith(b" (deleted)\n")
    return False


# Locks.

cdef void init_mutex(Mutex *mutex) noexcept:
    cdef pthread_mutexattr_t options
    pthread_mutexattr_init(&options)
    pthread_mutexattr_setpshared(&options, PTHREAD_PROCESS_SHARED)
    pthread_mutexattr_setrobust(&options, PTHREAD_MUTEX_ROBUST)
    pthread_mutex_init(mutex, &options)


cdef inline bint is_taken(Mutex *mutex, int status) noexcept nogil:
    return status == 0 or (status == EOWNERDEAD and pthread_mutex_consistent(mutex) == 0)


cdef void lock(Mutex *mutex) noexcept:
    """It never waits for the GIL with the lock held: other processes would wait for that too."""
    while True:
        for _ in range(100):
            if is_taken(mutex, pthread_mutex_trylock(mutex)):
                return
            system.pause()
        with nogil:
            if is_taken(mutex, pthread_mutex_lock(mutex)):
                unlock(mutex)


# Fates.

cdef enum:
    PID_BITS = 22


cdef list status_of(pid):
    """The fields that `man proc_pid_stat` numbers from 3."""
    with open(f"/proc/{pid}/stat", "rb", buffering=0) as status:
        return status.read().rpartition(b")")[2].split()


def identity_of(pid):
    return int(status_of(pid)[19]) << PID_BITS | pid


def pid_of(int64_t identity):
    return identity & ((1 << PID_BITS) - 1)


def fate_of(int64_t identity):
    """Return whether that process has ended, and its exit code, if nobody has collected that."""
    pid = pid_of(identity)
    try:
        status = status_of(pid)
    except (FileNotFoundError, ProcessLookupError):
        return True, None
    except OSError:  # as when we are out of descriptors
        return False, None
    if int(status[19]) != identity >> PID_BITS:
        return True, None
    if status[0] not in (b"Z", b"X"):
        return False, None
    return True, os.waitstatus_to_exitcode(int(status[49]))


# Bells. Each process has one: a socket whose name follows from its identity.

cdef const char *BELL_NAME = "chankit-%lld"
cdef int bell_fd = -1


def new_bell(int64_t identity):
    """Return this process's bell. What it reads are the keys of channels, of 8 bytes each."""
    global bell_fd
    bell = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    bell.bind(b"\0chankit-%d" % identity)  # Cython 3.1 misspells a NUL in an f-string
    bell_fd = bell.fileno()
    return bell


cdef bint ring_bell(int64_t identity, int64_t key) noexcept nogil:
    """Return false if that bell is gone, or has as many unread rings as it can hold."""
    cdef sockaddr_un name
    name.sun_family, name.sun_path[0] = AF_UNIX, 0
    cdef int length = snprintf(name.sun_path + 1, 100, BELL_NAME, <long long>identity)
    length += name.sun_path + 1 - <char *>&name
    return sendto(bell_fd, &key, sizeof(key), MSG_DONTWAIT, <sockaddr *>&name, length) > 0
