/* The job and its driver. Records are filled by field name, over poison that valgrind is told is undefined. */
#include "double.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

enum { CONTEXT = 1 };

uint32_t double_correlation = 1;

#define RECORD(Type, KIND) \
    Type r; \
    memset(&r, 0xAB, sizeof r); \
    VALGRIND_MAKE_MEM_UNDEFINED(&r, sizeof r); \
    r.kind = KIND
#define ON_DEVICE() \
    r.start = start, r.end = end, r.deviceId = 0, r.contextId = CONTEXT, r.streamId = stream, \
    r.correlationId = correlation, r.graphNodeId = 0, r.graphId = 0

uint32_t double_call(int is_driver, uint32_t id, uint64_t start, uint64_t end) {
    RECORD(Call, is_driver ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME);
    r.cbid = id, r.start = start, r.end = end;
    r.threadId = thread_id();
    r.correlationId = __atomic_fetch_add(&double_correlation, 1, __ATOMIC_RELAXED);
    if (is_enabled(r.kind) && is_call_enabled(is_driver, id)) emit(CALLS, &r, sizeof r, 0);
    return r.correlationId;
}

/* `name` must outlive the process. An `end` of 0 is a kernel that never finishes. */
void double_kernel(uint32_t correlation, uint32_t stream, uint64_t start, uint64_t end, const char *name, uint64_t node) {
    RECORD(Kernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    ON_DEVICE(), r.name = name, r.graphNodeId = node, r.graphId = node >> 32, r.registersPerThread = 40;
    r.gridX = 1, r.gridY = 2, r.gridZ = 3, r.blockX = 4, r.blockY = 5, r.blockZ = 6;
    r.staticSharedMemory = 700, r.dynamicSharedMemory = 80;
    if (is_enabled(r.kind)) emit(WORK, &r, sizeof r, end == 0);
}

static uint8_t memory_kind(const char *name) {
    if (!strcmp(name, "Device")) return CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    return strcmp(name, "Pinned") ? CUPTI_ACTIVITY_MEMORY_KIND_PAGEABLE : CUPTI_ACTIVITY_MEMORY_KIND_PINNED;
}

/* `from` and `to` are "Device", "Pinned" or "Pageable", and at least one is the first. */
void double_copy(uint32_t correlation, uint32_t stream, uint64_t start, uint64_t end, uint64_t bytes, const char *from,
                 const char *to) {
    RECORD(Memcpy, CUPTI_ACTIVITY_KIND_MEMCPY);
    ON_DEVICE(), r.bytes = bytes, r.srcKind = memory_kind(from), r.dstKind = memory_kind(to);
    r.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOD;
    if (r.srcKind != CUPTI_ACTIVITY_MEMORY_KIND_DEVICE) r.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
    if (r.dstKind != CUPTI_ACTIVITY_MEMORY_KIND_DEVICE) r.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_DTOH;
    if (is_enabled(r.kind)) emit(WORK, &r, sizeof r, 0);
}

void double_memcpy(uint32_t correlation, uint32_t stream, uint64_t start, uint64_t end, uint64_t bytes) {
    double_copy(correlation, stream, start, end, bytes, "Pinned", "Device");
}

void double_peer_copy(uint32_t correlation, uint32_t stream, uint64_t start, uint64_t end, uint64_t bytes) {
    RECORD(PeerCopy, CUPTI_ACTIVITY_KIND_MEMCPY2);
    ON_DEVICE(), r.bytes = bytes, r.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_PTOP;
    r.srcKind = r.dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    if (is_enabled(r.kind)) emit(WORK, &r, sizeof r, 0);
}

void double_memset(uint32_t correlation, uint32_t stream, uint64_t start, uint64_t end, uint64_t bytes) {
    RECORD(Memset, CUPTI_ACTIVITY_KIND_MEMSET);
    ON_DEVICE(), r.bytes = bytes;
    if (is_enabled(r.kind)) emit(WORK, &r, sizeof r, 0);
}

void double_event(uint32_t correlation, uint32_t stream, uint32_t event, uint64_t use) {
    RECORD(Event, CUPTI_ACTIVITY_KIND_CUDA_EVENT);
    r.correlationId = correlation, r.contextId = CONTEXT, r.streamId = stream, r.eventId = event;
#if CUPTI_API_VERSION >= 26
    r.cudaEventSyncId = use;
#endif
    if (is_enabled(CUPTI_API_VERSION <= 26 ? CUPTI_ACTIVITY_KIND_SYNCHRONIZATION : r.kind)) emit(CALLS, &r, sizeof r, 0);
}

void double_stream_wait(uint32_t correlation, uint32_t stream, uint64_t time, uint32_t event, uint64_t use) {
    RECORD(Sync, CUPTI_ACTIVITY_KIND_SYNCHRONIZATION);
    r.type = CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_WAIT_EVENT, r.start = time, r.end = time + 1;
    r.correlationId = correlation, r.contextId = CONTEXT, r.streamId = stream, r.cudaEventId = event;
#if CUPTI_API_VERSION >= 26
    r.cudaEventSyncId = use;
#endif
    if (is_enabled(r.kind)) emit(WORK, &r, sizeof r, 0);
}

/* The end of an NVTX range goes in the buffer that is delivered first. `name` must outlive the process. */
void double_range(uint32_t id, uint64_t start, uint64_t end, const char *name) {
    RECORD(Marker, CUPTI_ACTIVITY_KIND_MARKER);
    if (!is_enabled(r.kind)) return;
    r.id = id, r.objectKind = CUPTI_ACTIVITY_OBJECT_THREAD, r.domain = NULL;
    r.objectId.pt.processId = getpid(), r.objectId.pt.threadId = thread_id();
    r.flags = CUPTI_ACTIVITY_FLAG_MARKER_START, r.timestamp = start, r.name = name;
    emit(CALLS, &r, sizeof r, 0);
    r.flags = CUPTI_ACTIVITY_FLAG_MARKER_INSTANTANEOUS, r.timestamp = start + 1;
    emit(WORK, &r, sizeof r, 0);
    r.flags = CUPTI_ACTIVITY_FLAG_MARKER_END, r.timestamp = end, r.name = NULL;
    emit(WORK, &r, sizeof r, 0);
}

/* Compiling on this thread, or else instrumenting a context. */
void double_overhead(int is_on_thread, uint64_t start, uint64_t end) {
    RECORD(Overhead, CUPTI_ACTIVITY_KIND_OVERHEAD);
    r.start = start, r.end = end;
    if (is_on_thread) {
        r.overheadKind = CUPTI_ACTIVITY_OVERHEAD_DRIVER_COMPILER, r.objectKind = CUPTI_ACTIVITY_OBJECT_THREAD;
        r.objectId.pt.processId = getpid(), r.objectId.pt.threadId = thread_id();
    } else {
        r.overheadKind = CUPTI_ACTIVITY_OVERHEAD_CUPTI_INSTRUMENTATION, r.objectKind = CUPTI_ACTIVITY_OBJECT_CONTEXT;
        r.objectId.dcs.deviceId = 0, r.objectId.dcs.contextId = CONTEXT;
    }
    if (is_enabled(r.kind)) emit(WORK, &r, sizeof r, 0);
}

void double_unknown(int is_corrupt) {
    typedef struct {
        uint32_t kind;
        uint8_t rest[FUTURE_BYTES - sizeof(uint32_t)];
    } Unknown;
    RECORD(Unknown, is_corrupt ? CORRUPT_KIND : FUTURE_KIND);
    emit(WORK, &r, sizeof r, 0);
}

/* Of a kind that marey never asks for. */
void double_unasked(void) {
    RECORD(CUpti_ActivityExternalCorrelation, CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION);
    emit(WORK, &r, sizeof r, 0);
}

/* Launches and their kernels, as fast as they can be written. */
void double_flood(uint32_t pairs, uint64_t time, const char *name) {
    for (uint32_t pair = 0; pair < pairs; pair++, time += 10) {
        double_kernel(double_call(0, 211, time, time + 4), 7, time + 5, time + 6 + pair % 7, name, 0);
    }
}

/* The counter that torch.profiler makes CUPTI's clock. */
uint64_t double_cycles(void) {
#ifdef __aarch64__
    uint64_t ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#else
    return __builtin_ia32_rdtsc();
#endif
}

static __thread int is_injecting;

static void inject(void) {
    const char *path = getenv("CUDA_INJECTION64_PATH");
    void *library = path ? dlopen(path, RTLD_NOW) : NULL;
    if (!library) return;
    is_injecting = 1;
    require(((int (*)(void))dlsym(library, "InitializeInjection"))() == 1, "an injected library answers 1");
    is_injecting = 0;
}

static CUresult started(void) { return require(!is_injecting, "the driver is not called from inside cuInit"), CUDA_SUCCESS; }

CUresult cuInit(unsigned flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    return started(), pthread_once(&once, inject), CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, started(); }
CUresult cuDeviceGetName(char *name, int length, CUdevice device) { return snprintf(name, length, "Double"), CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int *count) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t time = now.tv_sec * 1000000000ull + now.tv_nsec;
    double_call(1, CUPTI_DRIVER_TRACE_CBID_cuDeviceGetCount, time, time);
    leave_driver_call(CUPTI_DRIVER_TRACE_CBID_cuDeviceGetCount);
    return *count = 1, started();
}
