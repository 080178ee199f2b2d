/* What compiled channels need of the platform, beyond `system.h`, which must come first. */

#ifdef _MSC_VER
#pragma comment(lib, "ws2_32.lib")
#define ck_fence() MemoryBarrier()
#define ck_prefetch(address) PrefetchForWrite(address)
#define ck_prefetch_to_read(address) PreFetchCacheLine(PF_TEMPORAL_LEVEL_1, address)
#define ck_send_byte(socket) ((void)send((SOCKET)(socket), "", 1, 0))
#else
#include <sys/socket.h>
#define ck_fence() __atomic_thread_fence(__ATOMIC_SEQ_CST)
#ifdef __x86_64__ /* Unless told the processor's model, the builtin would fetch only to read. */
#define ck_prefetch(address) __asm__ volatile("prefetchw (%0)" : : "r"(address))
#else
#define ck_prefetch(address) __builtin_prefetch(address, 1)
#endif
#define ck_prefetch_to_read(address) __builtin_prefetch(address, 0)
#define ck_send_byte(socket) ((void)send((int)(socket), "", 1, 0))
#endif

#if PY_VERSION_HEX >= 0x030D0000
#define ck_attached_state() PyThreadState_GetUnchecked()
#else
#define ck_attached_state() _PyThreadState_UncheckedGet()
#endif

/* Cython cannot declare a thread-local. */
static CK_THREAD_LOCAL void *ck_own_state;
