/* libtorch_cuda: a library that imports the runtime's functions and NCCL's, and knows the current stream. */
#include <stdint.h>

int ncclAllReduce(void *, void *, uint64_t, int, int, void *, uint64_t), ncclSend(void *, uint64_t, int, int, void *, uint64_t);
int ncclGroupStart(void), ncclGroupEnd(void), ncclCommGetAsyncError(void *, int *);
int cudaStreamSynchronize(uint64_t), cudaStreamWaitEvent(uint64_t, uint64_t, unsigned), cudaGraphLaunch(uint64_t, uint64_t);
extern int double_current_stream;

int aoti_torch_get_current_cuda_stream(int32_t device, uint64_t *stream) { return *stream = double_current_stream, 0; }

/* A non-blocking communicator is asked until it has launched. */
static void until_launched(int state) {
    while (state != 0) ncclCommGetAsyncError(0, &state);
}

void torch_all_reduce(uint64_t stream, uint64_t end) { until_launched(ncclAllReduce((void *)1, (void *)2, end, 3, 4, (void *)5, stream)); }
void torch_send(uint64_t stream, uint64_t end) { until_launched(ncclSend(0, end, 0, 1, 0, stream)); }
void torch_begin_batch(void) { ncclGroupStart(); }
void torch_end_batch(void) { until_launched(ncclGroupEnd()); }
void torch_wait(uint64_t stream, uint64_t until) { cudaStreamWaitEvent(stream, until, 0); }
void torch_replay(uint64_t stream, uint64_t end) { cudaGraphLaunch(end, stream); }
void torch_synchronize(uint32_t stream) { cudaStreamSynchronize(stream); }
