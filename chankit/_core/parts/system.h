/* All that the extension needs of the compiler, the processor and the operating system. */

#include <Python.h>
#include <stdint.h>

#ifdef Py_GIL_DISABLED
#define CK_FREE_THREADED 1
#else
#define CK_FREE_THREADED 0
#endif

/* Loads acquire and stores release. The rest are sequentially consistent. */
#ifdef _MSC_VER
#include <windows.h>
#define CK_THREAD_LOCAL __declspec(thread)
#define ck_load(word) ReadAcquire64(word)
#define ck_store(word, value) WriteRelease64(word, value)
#define ck_swap(word, value) InterlockedExchange64(word, value)
#define ck_swap_if(word, old, value) (InterlockedCompareExchange64(word, value, old) == (old))
#define ck_pause() YieldProcessor()
#define ck_yield() ((void)SwitchToThread())
#else
#include <sched.h>
#define CK_THREAD_LOCAL _Thread_local
#define ck_load(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define ck_store(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define ck_swap(word, value) __atomic_exchange_n(word, value, __ATOMIC_SEQ_CST)
#define ck_swap_if(word, old, value) __sync_bool_compare_and_swap(word, old, value)
#define ck_yield() ((void)sched_yield())
#if defined(__x86_64__) || defined(__i386__)
#define ck_pause() __builtin_ia32_pause()
#elif defined(__aarch64__)
#define ck_pause() __asm__ volatile("isb")
#else
#define ck_pause() ((void)0)
#endif
#endif

/* Needs no GIL. */
static inline int64_t ck_nanoseconds(void) {
#if PY_VERSION_HEX >= 0x030D0000
    PyTime_t now;
    PyTime_MonotonicRaw(&now);
    return now;
#else
    return _PyTime_GetMonotonicClock();
#endif
}

/* A pipe would not do, since the parent's forks keep it open. */
#ifdef _WIN32
#include <windows.h>
CYTHON_UNUSED static void ck_follow_parent(void *pid) {
    HANDLE parent = OpenProcess(SYNCHRONIZE, FALSE, (DWORD)(size_t)pid);
    if (parent) WaitForSingleObject(parent, INFINITE);
    TerminateProcess(GetCurrentProcess(), 1);
}
#else
#include <signal.h>
#include <unistd.h>
CYTHON_UNUSED static void ck_follow_parent(void *pid) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    while (getppid() == (pid_t)(size_t)pid) usleep(100000);
    kill(getpid(), SIGKILL);
}
#endif

typedef struct {
    int misses, rests;
} ck_habit;

/* Cython cannot declare a thread-local. system.pxd says what the fields mean. */
typedef struct {
    PyObject *strand;
    uint64_t chance;
    ck_habit pausing, yielding, lingering;
} ck_thread;

CYTHON_UNUSED static CK_THREAD_LOCAL ck_thread ck_this_thread;
