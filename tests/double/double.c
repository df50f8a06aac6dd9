/* A strict stand-in for libcupti and libcuda, built against NVIDIA's headers.
 *
 * It fills their structs by field name, over poison, and shares nothing with marey's decoder. Like the real one it
 * keeps calls and device work in different buffers, and holds back a buffer with an unfinished kernel. Unlike it, it
 * always delivers calls a flush later than their work. The `double_*` functions are the test's side.
 */
#define _GNU_SOURCE
#include <cupti.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#if CUPTI_API_VERSION >= 130500
typedef CUpti_ActivityKernel13 Kernel;
typedef CUpti_ActivityMemcpy7 Memcpy;
typedef CUpti_ActivityMemset5 Memset;
typedef CUpti_ActivityCudaEvent3 Event;
#else
#if CUPTI_API_VERSION >= 130000
typedef CUpti_ActivityKernel10 Kernel;
#else
typedef CUpti_ActivityKernel9 Kernel;
#endif
typedef CUpti_ActivityMemset4 Memset;
#if CUPTI_API_VERSION >= 26
typedef CUpti_ActivityMemcpy6 Memcpy;
typedef CUpti_ActivityCudaEvent2 Event;
#else
typedef CUpti_ActivityMemcpy5 Memcpy;
typedef CUpti_ActivityCudaEvent Event;
#endif
#endif
#if CUPTI_API_VERSION >= 26
typedef CUpti_ActivitySynchronization2 Sync;
#else
typedef CUpti_ActivitySynchronization Sync;
#endif

enum { CALLS, WORK, CALL_IDS = 900, CONTEXT = 1 };

static struct Buffer {
    uint8_t *bytes;
    size_t size, used;
    int is_unfinished, flushes_seen;
} buffers[2];
static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static CUpti_BuffersCallbackRequestFunc request;
static CUpti_BuffersCallbackCompleteFunc complete;
static uint8_t enabled[256], denied[2][CALL_IDS];
static __thread int is_in_callback;
static int is_subscribed, has_system_thread_ids;
uint32_t double_correlation = 1;
size_t double_dropped;

static void require(int holds, const char *rule) {
    if (!holds) {
        fprintf(stderr, "the double's rule was broken: %s\n", rule);
        abort();
    }
}

static void deliver(struct Buffer *buffer) {
    is_in_callback = 1;
    if (buffer->bytes) complete(NULL, 0, buffer->bytes, buffer->size, buffer->used);
    is_in_callback = 0;
    *buffer = (struct Buffer){0};
}

static void emit(int which, const void *record, size_t size, int is_unfinished) {
    struct Buffer *buffer = &buffers[which];
    pthread_mutex_lock(&mutex);
    if (buffer->bytes && buffer->used + size > buffer->size) deliver(buffer);
    if (!buffer->bytes) {
        size_t max_records;
        require(request != NULL, "buffers are registered before a kind is enabled");
        request(&buffer->bytes, &buffer->size, &max_records);
        require(buffer->bytes && (uintptr_t)buffer->bytes % 8 == 0, "a buffer is supplied, and aligned");
    }
    memcpy(buffer->bytes + buffer->used, record, size);
    buffer->used += size;
    buffer->is_unfinished |= is_unfinished;
    pthread_mutex_unlock(&mutex);
}

#define RECORD(Type, KIND) \
    Type r;                \
    memset(&r, 0xAB, sizeof r), r.kind = KIND
#define ON_DEVICE() \
    r.start = start, r.end = end, r.deviceId = 0, r.contextId = CONTEXT, r.streamId = stream, \
    r.correlationId = correlation, r.graphNodeId = 0, r.graphId = 0

uint32_t double_call(int is_driver, uint32_t id, uint64_t start, uint64_t end) {
    RECORD(CUpti_ActivityAPI, is_driver ? CUPTI_ACTIVITY_KIND_DRIVER : CUPTI_ACTIVITY_KIND_RUNTIME);
    r.cbid = id, r.start = start, r.end = end;
    r.threadId = has_system_thread_ids ? (uint32_t)gettid() : (uint32_t)pthread_self();
    r.correlationId = __atomic_fetch_add(&double_correlation, 1, __ATOMIC_RELAXED);
    if (enabled[r.kind] && !denied[is_driver][id]) emit(CALLS, &r, sizeof r, 0);
    return r.correlationId;
}

/* `name` must outlive the process. An `end` of 0 is a kernel that never finishes. */
void double_kernel(uint32_t correlation, uint32_t stream, uint64_t start, uint64_t end, const char *name, uint64_t node) {
    RECORD(Kernel, CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
    ON_DEVICE(), r.name = name, r.graphNodeId = node, r.graphId = node >> 32, r.registersPerThread = 40;
    r.gridX = 1, r.gridY = 2, r.gridZ = 3, r.blockX = 4, r.blockY = 5, r.blockZ = 6;
    r.staticSharedMemory = 700, r.dynamicSharedMemory = 80;
    if (enabled[r.kind]) emit(WORK, &r, sizeof r, end == 0);
}

void double_memcpy(uint32_t correlation, uint32_t stream, uint64_t start, uint64_t end, uint64_t bytes) {
    RECORD(Memcpy, CUPTI_ACTIVITY_KIND_MEMCPY);
    ON_DEVICE(), r.bytes = bytes, r.copyKind = CUPTI_ACTIVITY_MEMCPY_KIND_HTOD;
    r.srcKind = CUPTI_ACTIVITY_MEMORY_KIND_PINNED, r.dstKind = CUPTI_ACTIVITY_MEMORY_KIND_DEVICE;
    if (enabled[r.kind]) emit(WORK, &r, sizeof r, 0);
}

void double_memset(uint32_t correlation, uint32_t stream, uint64_t start, uint64_t end, uint64_t bytes) {
    RECORD(Memset, CUPTI_ACTIVITY_KIND_MEMSET);
    ON_DEVICE(), r.bytes = bytes;
    if (enabled[r.kind]) emit(WORK, &r, sizeof r, 0);
}

void double_event(uint32_t correlation, uint32_t stream, uint32_t event, uint64_t use) {
    RECORD(Event, CUPTI_ACTIVITY_KIND_CUDA_EVENT);
    r.correlationId = correlation, r.contextId = CONTEXT, r.streamId = stream, r.eventId = event;
#if CUPTI_API_VERSION >= 26
    r.cudaEventSyncId = use;
#endif
    if (enabled[CUPTI_API_VERSION <= 26 ? CUPTI_ACTIVITY_KIND_SYNCHRONIZATION : r.kind]) emit(CALLS, &r, sizeof r, 0);
}

void double_stream_wait(uint32_t correlation, uint32_t stream, uint64_t time, uint32_t event, uint64_t use) {
    RECORD(Sync, CUPTI_ACTIVITY_KIND_SYNCHRONIZATION);
    r.type = CUPTI_ACTIVITY_SYNCHRONIZATION_TYPE_STREAM_WAIT_EVENT, r.start = time, r.end = time + 1;
    r.correlationId = correlation, r.contextId = CONTEXT, r.streamId = stream, r.cudaEventId = event;
#if CUPTI_API_VERSION >= 26
    r.cudaEventSyncId = use;
#endif
    if (enabled[r.kind]) emit(WORK, &r, sizeof r, 0);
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

/* What a client still holds: kinds, the subscription and buffers. */
int double_held(void) {
    int held = is_subscribed + !!buffers[CALLS].bytes + !!buffers[WORK].bytes;
    for (int kind = 0; kind < 256; kind++) held += enabled[kind];
    return held;
}

CUptiResult cuptiGetVersion(uint32_t *version) { return *version = CUPTI_API_VERSION, CUPTI_SUCCESS; }
CUptiResult cuptiGetResultString(CUptiResult result, const char **text) { return *text = "an error", CUPTI_SUCCESS; }
CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) { return is_subscribed = 0, CUPTI_SUCCESS; }
CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) { return enabled[kind] = 0, CUPTI_SUCCESS; }

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *data) {
    if (is_subscribed) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    return *handle = (void *)&is_subscribed, is_subscribed = 1, CUPTI_SUCCESS;
}

CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) {
    return has_system_thread_ids = type == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc ask, CUpti_BuffersCallbackCompleteFunc give) {
    return request = ask, complete = give, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    require(kind != CUPTI_ACTIVITY_KIND_KERNEL && kind != CUPTI_ACTIVITY_KIND_GRAPH_TRACE, "no harmful kind is enabled");
#if CUPTI_API_VERSION <= 26
    if (kind == CUPTI_ACTIVITY_KIND_CUDA_EVENT) return CUPTI_ERROR_INVALID_KIND;
#endif
    if (kind == CUPTI_ACTIVITY_KIND_RUNTIME || kind == CUPTI_ACTIVITY_KIND_DRIVER) {
        memset(denied[kind == CUPTI_ACTIVITY_KIND_DRIVER], 0, CALL_IDS);
    }
    return enabled[kind] = 1, CUPTI_SUCCESS;
}

#if CUPTI_API_VERSION >= 23
static CUptiResult switch_call(int is_driver, CUpti_CallbackId id, uint8_t on) {
    return id < CALL_IDS ? (denied[is_driver][id] = !on, CUPTI_SUCCESS) : CUPTI_ERROR_INVALID_PARAMETER;
}
CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t on) { return switch_call(0, id, on); }
CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t on) { return switch_call(1, id, on); }
#endif

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    require(!is_in_callback, "no flush inside a buffer callback");
    int is_forced = flag & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED;
    pthread_mutex_lock(&mutex);
    if (is_forced || !buffers[WORK].is_unfinished) deliver(&buffers[WORK]);
    if (is_forced || (buffers[CALLS].bytes && buffers[CALLS].flushes_seen++)) deliver(&buffers[CALLS]);
    pthread_mutex_unlock(&mutex);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count) {
    return *count = __atomic_exchange_n(&double_dropped, 0, __ATOMIC_RELAXED), CUPTI_SUCCESS;
}

static size_t size_of(const CUpti_Activity *record) {
    switch (record->kind) {
        case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: return sizeof(Kernel);
        case CUPTI_ACTIVITY_KIND_MEMCPY: return sizeof(Memcpy);
        case CUPTI_ACTIVITY_KIND_MEMSET: return sizeof(Memset);
        case CUPTI_ACTIVITY_KIND_CUDA_EVENT: return sizeof(Event);
        case CUPTI_ACTIVITY_KIND_SYNCHRONIZATION: return sizeof(Sync);
        case CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION: return sizeof(CUpti_ActivityExternalCorrelation);
        default: return sizeof(CUpti_ActivityAPI);
    }
}

/* A test may set this to NVIDIA's own function. */
CUptiResult (*double_real_next_record)(uint8_t *, size_t, CUpti_Activity **);

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t valid, CUpti_Activity **record) {
    if (double_real_next_record) return double_real_next_record(buffer, valid, record);
    uint8_t *next = *record ? (uint8_t *)*record + size_of(*record) : buffer;
    return next < buffer + valid ? (*record = (CUpti_Activity *)next, CUPTI_SUCCESS) : CUPTI_ERROR_MAX_LIMIT_REACHED;
}

CUresult cuInit(unsigned flags) { return CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { return *device = ordinal, CUDA_SUCCESS; }
CUresult cuDeviceGetName(char *name, int length, CUdevice device) { return snprintf(name, length, "Double"), CUDA_SUCCESS; }

CUresult cuDeviceGetCount(int *count) {
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    uint64_t time = now.tv_sec * 1000000000ull + now.tv_nsec;
    double_call(1, CUPTI_DRIVER_TRACE_CBID_cuDeviceGetCount, time, time);
    return *count = 1, CUDA_SUCCESS;
}
