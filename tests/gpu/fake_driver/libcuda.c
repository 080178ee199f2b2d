/* A stand-in for the CUDA driver, with two devices, under the real bindings.
 *
 * It is as lazy as a GPU is allowed to be: work runs only when the host asks about an event that
 * follows it. So a missing wait, or a buffer reused too early, gives wrong values every time.
 * It refuses calls made without a context, and those that a capture forbids, which also ruin it.
 * It writes each call of interest to a log. With `fake_vice` set, it misbehaves in that way.
 */
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { OK = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, INVALID_CONTEXT = 201, INVALID_HANDLE = 400,
       NOT_READY = 600, PEER_ALREADY_ENABLED = 704, NOT_SUPPORTED = 801, CAPTURE_UNSUPPORTED = 900,
       CAPTURE_INVALIDATED = 901, CAPTURE_ISOLATION = 905, CAPTURE_IMPLICIT = 906, DEVICES = 2, PINNED = -1, PAGEABLE = -2 };
enum { GLOBAL, THREAD_LOCAL, RELAXED }; /* Modes of capture. */
enum { NONE, ACTIVE, INVALIDATED };     /* States of capture. */
#define TOTAL_BYTES (1ul << 30)

typedef struct Stream Stream;
typedef struct { Stream *stream; long count; } Point; /* After `count` operations of `stream`. */
typedef struct Op {
    enum { COPY, FILL, KERNEL, FOLLOW, GATE } kind;
    void *target, *source;
    size_t value;
    Point point;
    struct Op *next;
} Op;
struct Stream {
    int device, running, blocking, capture, mode;
    pthread_t capturer;
    long queued, done;
    Op *first, *last;
    Stream *next;
};
typedef struct { int device; unsigned flags; Point point; double time; } Event;
typedef struct Block { char *start; size_t size; int place; struct Block *next; } Block;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Stream *streams, legacy[DEVICES] = {{.device = 0}, {.device = 1}};
static Block *blocks;
static size_t used[DEVICES];
static int contexts[DEVICES];
static __thread int *stack[1024], depth, thread_mode; /* Ctrl-C can leave a context pushed. */

/* What the tests set and read. */
FILE *fake_log;
int fake_fault;            /* Reported for all work, as after a kernel's bad access. */
int fake_failure;          /* Returned by the next call of `fake_failing`. */
char fake_failing[64];
int fake_failures;         /* How many calls after that one fail too. */
char fake_vice[64];
int fake_stalls;           /* Calls that a real driver might have held up until a gate opened. */
int fake_version = 13050, fake_major = 9; /* Of CUDA, and of the compute capability. */
long (*fake_capture)(void *function, void **parameters, unsigned *dimensions);
void (*fake_execute)(long launch);

static int note(const char *call, const char *format, ...) {
    if (fake_log) {
        char line[256];
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(line, sizeof line, format, arguments);
        va_end(arguments);
        fprintf(fake_log, "%s %s\n", call, line);
        fflush(fake_log);
    }
    if (strcmp(call, fake_failing)) return OK;
    if (fake_failures) fake_failures--;
    else fake_failing[0] = 0;
    return fake_failure;
}

void fake_log_to(const char *path) { fake_log = path ? fopen(path, "w") : NULL; }

#define CURRENT ((int)(stack[depth - 1] - contexts))
#define L(value) ((long)(value))
#define ENTER(...) do { \
        if (!depth) return INVALID_CONTEXT; \
        int code = note(__func__, __VA_ARGS__); \
        if (code) return code; \
    } while (0)

#define VICE(name) (!strcmp(fake_vice, name))

/* Captures. Nothing is recorded: only their rules matter here. */

static int ruin(Stream *stream, int code) { stream->capture = INVALIDATED; return code; }

/* For a call that the driver deems unsafe during a capture. */
static int unsafe(void) {
    int code = OK;
    for (Stream *each = streams; each && thread_mode != RELAXED; each = each->next) {
        int own = each->capture && each->mode != RELAXED && pthread_equal(each->capturer, pthread_self());
        if (own || (each->capture && each->mode == GLOBAL && thread_mode == GLOBAL))
            code = ruin(each, CAPTURE_UNSUPPORTED);
    }
    return code;
}
#define ENTER_UNSAFE(...) do { ENTER(__VA_ARGS__); if (unsafe()) return CAPTURE_UNSUPPORTED; } while (0)

/* For a call that covers the whole context, whatever the modes. */
static int conflict(void) {
    int code = OK;
    for (Stream *each = streams; each; each = each->next)
        if (each->capture && each->device == CURRENT) code = ruin(each, CAPTURE_UNSUPPORTED);
    return code;
}

/* The capturing stream that work on `stream` would join, if any. The legacy stream follows blocking ones. */
static Stream *captor(Stream *stream) {
    if ((uintptr_t)stream > 2) return stream->capture ? stream : NULL;
    for (Stream *each = streams; each && (uintptr_t)stream < 2; each = each->next)
        if (each->capture && each->blocking && each->device == CURRENT) return each;
    return NULL;
}

int cuThreadExchangeStreamCaptureMode(int *mode) {
    int before = thread_mode;
    thread_mode = *mode;
    *mode = before;
    return OK;
}
int cuStreamBeginCapture(Stream *stream, int mode) {
    stream->mode = mode, stream->capturer = pthread_self(), stream->capture = ACTIVE;
    return OK;
}
int cuStreamEndCapture(Stream *stream, void **graph) {
    int code = stream->capture == ACTIVE ? OK : CAPTURE_INVALIDATED;
    stream->capture = NONE, *graph = NULL;
    return code;
}
int cuStreamIsCapturing(Stream *stream, int *status) {
    if (!depth) return INVALID_CONTEXT;
    Stream *found = captor(stream);
    *status = found ? found->capture : NONE;
    return found && found != stream ? CAPTURE_IMPLICIT : OK;
}

/* Streams and their work. */

static Stream *resolve(Stream *stream) { return (uintptr_t)stream <= 2 ? &legacy[CURRENT] : stream; }

static int enqueue(Stream *handle, Op op) {
    Stream *stream = resolve(handle);
    Op *copy = memcpy(malloc(sizeof op), &op, sizeof op);
    pthread_mutex_lock(&lock);
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    stream->queued++;
    pthread_mutex_unlock(&lock);
    return OK;
}

/* Run what `point` needs, if nothing holds it up. The lock is released around each operation. */
static int reach(Point point) {
    Stream *stream = point.stream;
    while (stream && stream->done < point.count) {
        if (VICE("hangs")) return 0;
        Op *op = stream->first;
        if (stream->running) return 0;
        if (op->kind == GATE && *(volatile uint32_t *)op->source < op->value) return 0;
        stream->running = 1;
        if (op->kind == FOLLOW && !reach(op->point)) return stream->running = 0;
        pthread_mutex_unlock(&lock);
        if (op->kind == COPY) memmove(op->target, op->source, op->value);
        if (op->kind == FILL) memset(op->target, (int)L(op->source), op->value);
        if (op->kind == KERNEL) fake_execute(op->value);
        pthread_mutex_lock(&lock);
        stream->first = op->next;
        stream->done++;
        stream->running = 0;
        free(op);
    }
    return 1;
}

static int reached(Point point) {
    pthread_mutex_lock(&lock);
    int done = reach(point);
    pthread_mutex_unlock(&lock);
    return done;
}

static int await(Point point) {
    while (!reached(point)) usleep(200);
    return fake_fault;
}

/* For a call that may wait for the whole device. */
static void may_synchronize(void) {
    pthread_mutex_lock(&lock);
    for (Stream *each = streams; each; each = each->next)
        for (Op *op = each->first; op; op = op->next)
            if (op->kind == GATE && *(volatile uint32_t *)op->source < op->value) fake_stalls++;
    pthread_mutex_unlock(&lock);
}
#define ENTER_SLOW(...) do { ENTER_UNSAFE(__VA_ARGS__); may_synchronize(); } while (0)

static Point end_of(Stream *stream) { return (Point){stream, stream->queued}; }

static Stream *new_stream(void) {
    Stream *stream = calloc(1, sizeof *stream);
    stream->device = CURRENT;
    return stream;
}

/* A point after all work so far in the current context. */
static Point end_of_context(void) {
    Stream *joined = new_stream();
    enqueue(joined, (Op){FOLLOW, .point = end_of(&legacy[CURRENT])});
    for (Stream *each = streams; each; each = each->next)
        if (each->device == CURRENT) enqueue(joined, (Op){FOLLOW, .point = end_of(each)});
    return end_of(joined);
}

int cuStreamCreate(Stream **made, unsigned flags) {
    ENTER("%u", flags);
    *made = new_stream();
    (*made)->blocking = !(flags & 1);
    pthread_mutex_lock(&lock);
    (*made)->next = streams;
    streams = *made;
    pthread_mutex_unlock(&lock);
    return OK;
}
int cuStreamGetCtx(Stream *stream, int **context) { *context = &contexts[resolve(stream)->device]; return OK; }
int cuStreamSynchronize(Stream *stream) { ENTER_UNSAFE("%ld", L(stream)); return await(end_of(resolve(stream))); }
int cuCtxSynchronize(void) { ENTER("%s", ""); return conflict() ?: await(end_of_context()); }
int cuLaunchHostFunc(void) { return NOT_SUPPORTED; } /* A callback stalls its stream, and can deadlock on the GIL. */
int cuStreamAddCallback(void) { return NOT_SUPPORTED; }
int cuStreamWaitValue32(Stream *stream, void *word, uint32_t value, unsigned flags) {
    return enqueue(stream, (Op){GATE, .source = word, .value = value});
}

/* Events. */

static int record(Event *event, Point point) {
    struct timespec now;
    if (event->device != point.stream->device) return INVALID_HANDLE;
    clock_gettime(CLOCK_MONOTONIC, &now);
    event->point = point;
    event->time = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return OK;
}

int cuEventCreate(Event **made, unsigned flags) {
    ENTER("%u", flags);
    *made = calloc(1, sizeof **made);
    **made = (Event){CURRENT, flags};
    return OK;
}
int cuEventDestroy(Event *event) { ENTER("%ld", L(event)); free(event); return OK; }
int cuEventRecord(Event *event, Stream *stream) {
    ENTER("%ld %ld", L(event), L(stream));
    if (captor(stream) && captor(stream) != stream) return ruin(captor(stream), CAPTURE_IMPLICIT);
    return record(event, end_of(resolve(stream)));
}
int cuCtxRecordEvent(int *context, Event *event) {
    ENTER("%ld", L(event));
    return conflict() ?: record(event, VICE("fences nothing") ? end_of(new_stream()) : end_of_context());
}
int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    ENTER("%ld %ld", L(stream), L(event));
    if (!event->point.stream) return INVALID_HANDLE; /* A real driver would just not wait. */
    if (captor(stream)) return ruin(captor(stream), CAPTURE_ISOLATION);
    return VICE("skips waits") ? OK : enqueue(stream, (Op){FOLLOW, .point = event->point});
}
int cuEventQuery(Event *event) {
    ENTER_UNSAFE("%ld", L(event));
    /* Were a question to run the work, as it otherwise does, that would hide the missing waits. */
    if (VICE("skips waits")) return !event->point.stream || event->point.stream->done >= event->point.count ? OK : NOT_READY;
    return VICE("finishes early") || reached(event->point) ? fake_fault : NOT_READY;
}
int cuEventSynchronize(Event *event) { ENTER_UNSAFE("%ld", L(event)); return await(event->point); }
int cuEventElapsedTime(float *milliseconds, Event *start, Event *end) {
    ENTER_UNSAFE("%ld %ld", L(start), L(end));
    if ((start->flags | end->flags) & 2) return INVALID_HANDLE;
    *milliseconds = end->time - start->time;
    return OK;
}

/* Memory. */

static Block find(void *address, size_t size) {
    Block found = {.place = PAGEABLE};
    pthread_mutex_lock(&lock);
    for (Block *each = blocks; each; each = each->next)
        if (each->start <= (char *)address && (char *)address + size <= each->start + each->size) found = *each;
    pthread_mutex_unlock(&lock);
    return found;
}

static int allocate(void **address, size_t size, int place) {
    if (!size) return INVALID_VALUE;
    if (size > TOTAL_BYTES - (place == PINNED ? 0 : used[place])) return OUT_OF_MEMORY;
    Block *block = malloc(sizeof *block);
    *address = aligned_alloc(512, (size + 511) / 512 * 512);
    pthread_mutex_lock(&lock);
    *block = (Block){*address, size, place, blocks};
    blocks = block;
    if (place != PINNED) used[place] += size;
    pthread_mutex_unlock(&lock);
    return OK;
}

static int release(void *address, int place) {
    int code = INVALID_VALUE;
    pthread_mutex_lock(&lock);
    for (Block **link = &blocks, *block; (block = *link); link = &block->next)
        if (block->start == address && block->place == place) {
            *link = block->next;
            if (place != PINNED) used[place] -= block->size;
            free(address);
            free(block);
            code = OK;
            break;
        }
    pthread_mutex_unlock(&lock);
    return code;
}

/* A real driver would copy pageable memory too, but might block. */
static int copy(void *target, void *source, size_t size, Stream *stream, int to_host, int from_host) {
    int to = find(target, size).place, from = find(source, size).place;
    if ((to_host ? to != PINNED : to < 0) || (from_host ? from != PINNED : from < 0)) return INVALID_VALUE;
    return enqueue(stream, (Op){COPY, target, source, size - (VICE("drops a byte") && size > 4096)});
}

static int copy_now(void *target, void *source, size_t size) {
    int code = await(end_of(&legacy[CURRENT]));
    memcpy(target, source, size);
    return code;
}

#define ENTER_COPY ENTER("%ld %ld %zu %ld", L(target), L(source), size, L(stream))
int cuMemcpyHtoDAsync(void *target, void *source, size_t size, Stream *stream) { ENTER_COPY; return copy(target, source, size, stream, 0, 1); }
int cuMemcpyDtoHAsync(void *target, void *source, size_t size, Stream *stream) { ENTER_COPY; return copy(target, source, size, stream, 1, 0); }
int cuMemcpyAsync(void *target, void *source, size_t size, Stream *stream) { ENTER_COPY; return copy(target, source, size, stream, 0, 0); }
int cuMemcpyDtoDAsync(void *target, void *source, size_t size, Stream *stream) { ENTER_COPY; return copy(target, source, size, stream, 0, 0); }
int cuMemcpyHtoD(void *target, void *source, size_t size) { ENTER("%zu", size); return copy_now(target, source, size); }
int cuMemcpyDtoH(void *target, void *source, size_t size) { ENTER("%zu", size); return copy_now(target, source, size); }
int cuMemsetD8Async(void *target, unsigned char byte, size_t size, Stream *stream) {
    ENTER("%ld %zu %ld", L(target), size, L(stream));
    if (VICE("skips zeroing")) return OK;
    return find(target, size).place < 0 ? INVALID_VALUE : enqueue(stream, (Op){FILL, target, (void *)L(byte), size});
}
int cuMemAlloc(void **address, size_t size) { ENTER_UNSAFE("%zu", size); return allocate(address, size, CURRENT); }
int cuMemHostAlloc(void **address, size_t size, unsigned flags) { ENTER_SLOW("%zu %u", size, flags); return allocate(address, size, PINNED); }
int cuMemFree(void *address) { ENTER_SLOW("%ld", L(address)); return release(address, CURRENT); }
int cuMemFreeHost(void *address) { ENTER_SLOW("%ld", L(address)); return release(address, PINNED); }
int cuMemGetInfo(size_t *available, size_t *total) { *available = (*total = TOTAL_BYTES) - used[CURRENT]; return OK; }
int cuMemGetAddressRange(char **start, size_t *size, void *address) {
    Block block = find(address, 1);
    *start = block.start, *size = block.size;
    return block.place == PAGEABLE ? INVALID_VALUE : OK;
}
int cuPointerGetAttribute(void *result, int attribute, void *address) {
    int place = find(address, 1).place;
    if (place == PAGEABLE) return INVALID_VALUE;
    if (attribute == 2) *(int *)result = place == PINNED ? 1 : 2; /* The type of memory. */
    if (attribute == 3) *(void **)result = address;               /* Its address on the device. */
    if (attribute == 8) *(char *)result = 0;                      /* Whether it is managed. */
    if (attribute == 9) *(int *)result = place < 0 ? 0 : place;   /* Its device. */
    return OK;
}
int cuPointerGetAttributes(unsigned count, int *attributes, void **results, void *address) {
    while (count--) cuPointerGetAttribute(results[count], attributes[count], address);
    return OK;
}

/* Kernels. A function is its name, and the test's Python gives it meaning. */

int cuModuleLoadData(void **module, const char *image) {
    ENTER_SLOW("%s", "");
    *module = malloc(1);
    return memcmp(image, "\177ELF", 4) ? INVALID_VALUE : OK;
}
int cuLibraryLoadData(void **library) { *library = malloc(1); return OK; }
int cuModuleGetFunction(char **function, void *module, const char *name) { *function = strdup(name); return OK; }
int cuLibraryGetKernel(char **function, void *library, const char *name) { *function = strdup(name); return OK; }
int cuKernelGetAttribute(int *value) { *value = 1024; return OK; }

static int launch(char *function, unsigned *size, Stream *stream, void **parameters) {
    if (!depth) return INVALID_CONTEXT;
    int code = note("cuLaunchKernel", "%u %u %u %u %u %u %u %ld", size[0], size[1], size[2], size[3],
                    size[4], size[5], size[6], L(stream));
    if (code || !fake_capture) return code;
    if (resolve(stream)->device != CURRENT) return INVALID_HANDLE;
    if (VICE("skips launches")) return OK;
    long captured = size[0] && size[3] ? fake_capture(function, parameters, size) : 0;
    return captured ? enqueue(stream, (Op){KERNEL, .value = captured}) : INVALID_VALUE;
}
int cuLaunchKernel(char *function, unsigned gx, unsigned gy, unsigned gz, unsigned bx, unsigned by,
                   unsigned bz, unsigned shared, Stream *stream, void **parameters) {
    return launch(function, (unsigned[]){gx, gy, gz, bx, by, bz, shared}, stream, parameters);
}
typedef struct { unsigned size[7]; Stream *stream; } Config;
int cuLaunchKernelEx(Config *config, char *function, void **parameters) {
    return launch(function, config->size, config->stream, parameters);
}

/* Devices and contexts. */

int cuInit(unsigned flags) { return getenv("FAKE_CUDA_INIT") ? atoi(getenv("FAKE_CUDA_INIT")) : OK; }
int cuDriverGetVersion(int *version) { *version = fake_version; return OK; }
int cuGetErrorName(int code, const char **name) { *name = "CUDA_ERROR_OF_THE_FAKE"; return OK; }
int cuGetErrorString(int code, const char **text) { return cuGetErrorName(code, text); }
int cuDeviceGetCount(int *count) { *count = DEVICES; return OK; }
int cuDeviceGet(int *device, int number) { *device = number; return OK; }
int cuDeviceGetName(char *name) { strcpy(name, "Fake GPU"); return OK; }
int cuDeviceTotalMem(size_t *total) { *total = TOTAL_BYTES; return OK; }
int cuDeviceGetAttribute(int *value, int attribute) {
    *value = attribute == 75 ? fake_major : attribute == 76 ? 0 : attribute == 16 ? 132 : 1; /* sm_90, 132 SMs */
    return OK;
}
int cuDeviceCanAccessPeer(int *can, int device, int peer) { *can = device != peer; return OK; }
int cuCtxEnablePeerAccess(int *peer, unsigned flags) {
    static int enabled[DEVICES][DEVICES];
    ENTER_UNSAFE("%d %d", CURRENT, (int)(peer - contexts));
    return enabled[CURRENT][peer - contexts]++ ? PEER_ALREADY_ENABLED : OK;
}
int cuDevicePrimaryCtxRetain(int **context, int device) { *context = &contexts[device]; return OK; }
int cuCtxPushCurrent(int *context) { return depth == 1024 ? OUT_OF_MEMORY : (stack[depth++] = context, OK); }
int cuCtxGetCurrent(int **context) { *context = depth ? stack[depth - 1] : NULL; return OK; }
int cuCtxPopCurrent(int **context) {
    if (context) cuCtxGetCurrent(context);
    return depth ? (depth--, OK) : INVALID_CONTEXT;
}
int cuCtxSetCurrent(int *context) { depth -= depth > 0; return context ? cuCtxPushCurrent(context) : OK; }
int cuCtxGetDevice(int *device) { return depth ? (*device = CURRENT, OK) : INVALID_CONTEXT; }

static int succeed(void) { return OK; }

int cuGetProcAddress_v2(const char *name, void **function, int version, uint64_t flags, int *status) {
    extern void *dlsym(void *, const char *), *dlopen(const char *, int);
    static void *self;
    if (!self) self = dlopen("libcuda.so.1", 1);
    *function = dlsym(self, strcmp(name, "cuGetProcAddress") ? name : "cuGetProcAddress_v2");
    if (!*function) *function = succeed;
    if (status) *status = 0;
    return OK;
}
