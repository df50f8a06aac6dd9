/* The driver's events, and the calls of the runtime and of NCCL that marey hooks. A stream is only the time at which it will
 * have run dry, and nothing here ever sleeps.
 */
#include "double.h"

#include <pthread.h>
#include <stdlib.h>
#include <time.h>

enum { STREAMS = 64, NCCL_IN_PROGRESS = 7 };

struct CUevent_st {
    _Atomic uint64_t reached_at;
};

static uint64_t free_at[STREAMS];
static __thread int is_relaxed, is_polling_thread, group_depth;
static __thread struct {
    uintptr_t stream;
    uint64_t end;
} unlaunched;

/* A test sets these. */
_Atomic int double_has_context = 1, double_is_capturing, double_refuses_events, double_is_non_blocking;
int double_current_stream;
/* The driver's calls on the job's threads and on others, its calls that wait, and its live events. */
_Atomic int double_calls_by_job, double_calls_by_poller, double_synchronisations, double_events, double_records;

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static CUresult counted(void) {
    ++*(is_polling_thread ? &double_calls_by_poller : &double_calls_by_job);
    return CUDA_SUCCESS;
}

static CUresult counted_in(_Atomic int *counter, int change) {
    *counter += change;
    return counted();
}

void double_busy_until(uint64_t stream, uint64_t time) {
    if (time > free_at[stream]) free_at[stream] = time;
}

CUresult cuCtxGetCurrent(CUcontext *context) { return *context = double_has_context ? (CUcontext)free_at : NULL, counted(); }
CUresult cuCtxSetCurrent(CUcontext context) { return counted(); }
CUresult cuCtxGetDevice(CUdevice *device) { return *device = 0, counted(); }
CUresult cuCtxSynchronize(void) { return counted_in(&double_synchronisations, 1); }
CUresult cuStreamSynchronize(CUstream stream) { return counted_in(&double_synchronisations, 1); }
CUresult cuEventSynchronize(CUevent event) { return counted_in(&double_synchronisations, 1); }

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    is_polling_thread = 1;
    return is_relaxed = *mode == CU_STREAM_CAPTURE_MODE_RELAXED, counted();
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus *status) {
    return *status = double_is_capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE, counted();
}

CUresult cuEventCreate(CUevent *event, unsigned flags) {
    require(double_has_context, "an event is made only in a context that the job has");
    require(!(flags & CU_EVENT_DISABLE_TIMING), "events keep their times");
    if (double_refuses_events) return CUDA_ERROR_OUT_OF_MEMORY;
    return *event = calloc(1, sizeof **event), counted_in(&double_events, 1);
}

CUresult cuEventDestroy(CUevent event) { return free(event), counted_in(&double_events, -1); }

CUresult cuEventRecord(CUevent event, CUstream stream) {
    require(!double_is_capturing, "no event is recorded under capture");
    require(event->reached_at <= now(), "an event is not recorded again before it was reached");
    double_busy_until((uintptr_t)stream, now());
    event->reached_at = free_at[(uintptr_t)stream];
    return counted_in(&double_records, 1);
}

CUresult cuEventQuery(CUevent event) {
    require(is_relaxed, "events are asked after in the relaxed mode of capture");
    return counted(), event->reached_at <= now() ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

/* Newer headers rename it, and the driver keeps the old name. */
#undef cuEventElapsedTime
CUresult cuEventElapsedTime(float *milliseconds, CUevent from, CUevent to) {
    require(from->reached_at <= now() && to->reached_at <= now(), "only events that were reached are compared");
    int64_t elapsed = to->reached_at - from->reached_at;
    return *milliseconds = elapsed / 1e6, counted();
}

/* The runtime and NCCL. An event, a graph and a count each stand for the time at which their work ends. */

int double_run(uintptr_t stream, uint64_t end) {
    if (!double_is_capturing) double_busy_until(stream, end);
    return 0;
}

static int launch_if_due(void) {
    if (group_depth == 0 && double_is_non_blocking) return NCCL_IN_PROGRESS;
    return group_depth == 0 ? double_run(unlaunched.stream, unlaunched.end) : 0;
}

static int enqueue(void *stream, uint64_t end) { return unlaunched.stream = (uintptr_t)stream, unlaunched.end = end, launch_if_due(); }

int ncclGroupStart(void) { return group_depth++, 0; }
int ncclGroupEnd(void) { return group_depth--, launch_if_due(); }
int ncclCommGetAsyncError(void *comm, int *state) { return *state = double_run(unlaunched.stream, unlaunched.end), 0; }
int ncclSend(void *from, size_t count, int type, int peer, void *comm, void *stream) { return enqueue(stream, count); }

int ncclAllReduce(void *from, void *to, size_t count, int type, int op, void *comm, void *stream) {
    require(from == (void *)1 && to == (void *)2 && type == 3 && op == 4 && comm == (void *)5, "arguments arrive unchanged");
    return enqueue(stream, count);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return cudaSuccess; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return double_run((uintptr_t)stream, (uint64_t)graph); }

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    return double_run((uintptr_t)stream, (uint64_t)event);
}
