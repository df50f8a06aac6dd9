/* libcupti. Like the real one it keeps calls and device work in different buffers, and holds back a buffer with an
 * unfinished kernel. Unlike it, it always delivers calls a flush later than their work.
 */
#include "double.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CALL_IDS = 900 };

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
static CUpti_CallbackFunc on_call;
static uint32_t watched_call;
static __thread int is_at_exit;
/* Every call of one of CUPTI's functions, and whether it sees the job's calls. */
_Atomic int double_cupti_calls;
int double_is_attached;
extern uint32_t double_correlation;
size_t double_dropped;
/* A test may set this to another release with the same records. */
uint32_t double_version = CUPTI_API_VERSION;
/* While this is set, whoever walks a buffer outside a callback waits. */
_Atomic int double_is_stalled, double_stalled_threads;
/* A test may set this to NVIDIA's own function. */
CUptiResult (*double_real_next_record)(uint8_t *, size_t, CUpti_Activity **);
/* While this is set, all records are dropped and counted, as when the device's own buffers are full. */
_Atomic int double_is_dropping;

void require(int holds, const char *rule) {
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

int is_enabled(CUpti_ActivityKind kind) { return enabled[kind]; }
int is_call_enabled(int is_driver, uint32_t id) { return !denied[is_driver][id]; }
uint32_t thread_id(void) { return has_system_thread_ids ? (uint32_t)gettid() : (uint32_t)pthread_self(); }

void emit(int which, const void *record, size_t size, int is_unfinished) {
    struct Buffer *buffer = &buffers[which];
    if (double_is_dropping) {
        __atomic_fetch_add(&double_dropped, 1, __ATOMIC_RELAXED);
        return;
    }
    pthread_mutex_lock(&mutex);
    if (buffer->bytes && buffer->used + size > buffer->size) deliver(buffer);
    if (!buffer->bytes) {
        size_t max_records;
        require(request != NULL, "buffers are registered before a kind is enabled");
        request(&buffer->bytes, &buffer->size, &max_records);
        require(buffer->bytes && (uintptr_t)buffer->bytes % 8 == 0, "a buffer is supplied, and aligned");
        VALGRIND_MAKE_MEM_UNDEFINED(buffer->bytes, buffer->size);
    }
    memcpy(buffer->bytes + buffer->used, record, size);
    buffer->used += size;
    buffer->is_unfinished |= is_unfinished;
    pthread_mutex_unlock(&mutex);
}

/* What a client still holds: kinds, the subscription and buffers. */
int double_held(void) {
    int held = is_subscribed + !!buffers[CALLS].bytes + !!buffers[WORK].bytes;
    for (int kind = 0; kind < 256; kind++) held += enabled[kind];
    return held;
}

CUptiResult cuptiGetVersion(uint32_t *version) {
    double_cupti_calls++;
    return *version = double_version, CUPTI_SUCCESS;
}

CUptiResult cuptiGetResultString(CUptiResult result, const char **text) {
    double_cupti_calls++;
    return *text = "an error", CUPTI_SUCCESS;
}

CUptiResult cuptiUnsubscribe(CUpti_SubscriberHandle handle) {
    double_cupti_calls++;
    return is_subscribed = 0, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityDisable(CUpti_ActivityKind kind) {
    double_cupti_calls++;
    return enabled[kind] = 0, CUPTI_SUCCESS;
}

CUptiResult cuptiEnableCallback(uint32_t on, CUpti_SubscriberHandle handle, CUpti_CallbackDomain domain, CUpti_CallbackId id) {
    double_cupti_calls++;
    require(is_subscribed && domain == CUPTI_CB_DOMAIN_DRIVER_API, "a subscriber watches one of the driver's calls");
    return watched_call = on ? id : 0, CUPTI_SUCCESS;
}

void leave_driver_call(uint32_t id) {
    for (int site = CUPTI_API_ENTER; site <= CUPTI_API_EXIT && is_subscribed && id == watched_call; site++) {
        is_at_exit = site == CUPTI_API_EXIT;
        on_call(NULL, CUPTI_CB_DOMAIN_DRIVER_API, id, &(CUpti_CallbackData){.callbackSite = site});
        is_at_exit = 0;
    }
}

/* Correlation ids begin anew, and the buffer callbacks and the kind of thread ids are forgotten. */
CUptiResult cuptiFinalize(void) {
    double_cupti_calls++;
    require(is_at_exit, "CUPTI is finalized at the exit of a call");
    require(double_held() == 1, "nothing but the subscription is held when CUPTI is finalized");
    request = NULL, complete = NULL, double_correlation = 1;
    return is_subscribed = watched_call = has_system_thread_ids = double_is_attached = 0, CUPTI_SUCCESS;
}

CUptiResult cuptiSubscribe(CUpti_SubscriberHandle *handle, CUpti_CallbackFunc callback, void *data) {
    double_cupti_calls++;
    if (is_subscribed) return CUPTI_ERROR_MULTIPLE_SUBSCRIBERS_NOT_SUPPORTED;
    on_call = callback, watched_call = 0, double_is_attached = 1;
    return *handle = (void *)&is_subscribed, is_subscribed = 1, CUPTI_SUCCESS;
}

CUptiResult cuptiSetThreadIdType(CUpti_ActivityThreadIdType type) {
    double_cupti_calls++;
    return has_system_thread_ids = type == CUPTI_ACTIVITY_THREAD_ID_TYPE_SYSTEM, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityRegisterCallbacks(CUpti_BuffersCallbackRequestFunc ask, CUpti_BuffersCallbackCompleteFunc give) {
    double_cupti_calls++;
    return request = ask, complete = give, CUPTI_SUCCESS;
}

CUptiResult cuptiActivityEnable(CUpti_ActivityKind kind) {
    double_cupti_calls++;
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

CUptiResult cuptiActivityEnableRuntimeApi(CUpti_CallbackId id, uint8_t on) {
    double_cupti_calls++;
    return switch_call(0, id, on);
}

CUptiResult cuptiActivityEnableDriverApi(CUpti_CallbackId id, uint8_t on) {
    double_cupti_calls++;
    return switch_call(1, id, on);
}
#endif

#if CUPTI_API_VERSION >= 26
CUptiResult cuptiActivityEnableAllSyncRecords(uint8_t on) {
    double_cupti_calls++;
    return CUPTI_SUCCESS;
}
#endif

CUptiResult cuptiActivityFlushAll(uint32_t flag) {
    double_cupti_calls++;
    require(!is_in_callback, "no flush inside a buffer callback");
    if (!complete) return CUPTI_ERROR_INVALID_OPERATION;
    int is_forced = flag & CUPTI_ACTIVITY_FLAG_FLUSH_FORCED;
    pthread_mutex_lock(&mutex);
    if (is_forced || !buffers[WORK].is_unfinished) deliver(&buffers[WORK]);
    if (is_forced || (buffers[CALLS].bytes && buffers[CALLS].flushes_seen++)) deliver(&buffers[CALLS]);
    pthread_mutex_unlock(&mutex);
    return CUPTI_SUCCESS;
}

CUptiResult cuptiActivityGetNumDroppedRecords(CUcontext context, uint32_t stream, size_t *count) {
    double_cupti_calls++;
    return *count = __atomic_exchange_n(&double_dropped, 0, __ATOMIC_RELAXED), CUPTI_SUCCESS;
}

/* 0 for a kind that this CUPTI does not know. */
static size_t size_of(const CUpti_Activity *record) {
    switch ((int)record->kind) {
        case CUPTI_ACTIVITY_KIND_RUNTIME:
        case CUPTI_ACTIVITY_KIND_DRIVER: return sizeof(Call);
        case CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL: return sizeof(Kernel);
        case CUPTI_ACTIVITY_KIND_MEMCPY: return sizeof(Memcpy);
        case CUPTI_ACTIVITY_KIND_MEMCPY2: return sizeof(PeerCopy);
        case CUPTI_ACTIVITY_KIND_MEMSET: return sizeof(Memset);
        case CUPTI_ACTIVITY_KIND_CUDA_EVENT: return sizeof(Event);
        case CUPTI_ACTIVITY_KIND_SYNCHRONIZATION: return sizeof(Sync);
        case CUPTI_ACTIVITY_KIND_MARKER: return sizeof(Marker);
        case CUPTI_ACTIVITY_KIND_OVERHEAD: return sizeof(Overhead);
        case CUPTI_ACTIVITY_KIND_EXTERNAL_CORRELATION: return sizeof(CUpti_ActivityExternalCorrelation);
        case FUTURE_KIND: return FUTURE_BYTES;
        default: return 0;
    }
}

CUptiResult cuptiActivityGetNextRecord(uint8_t *buffer, size_t valid, CUpti_Activity **record) {
    double_cupti_calls++;
    if (double_is_stalled && !is_in_callback) {
        double_stalled_threads++;
        while (double_is_stalled) usleep(1000);
        double_stalled_threads--;
    }
    if (double_real_next_record) return double_real_next_record(buffer, valid, record);
    uint8_t *next = *record ? (uint8_t *)*record + size_of(*record) : buffer;
    if (next >= buffer + valid) return CUPTI_ERROR_MAX_LIMIT_REACHED;
    if (!size_of((CUpti_Activity *)next)) return CUPTI_ERROR_INVALID_KIND;
    return *record = (CUpti_Activity *)next, CUPTI_SUCCESS;
}
