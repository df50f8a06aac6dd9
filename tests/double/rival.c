/* A second client that registers its buffers without subscribing, as torch.profiler does. */
#include "double.h"

#include <stdlib.h>

enum { BUFFER_BYTES = 4 << 20 };

size_t double_rival_received_bytes;

static void request(uint8_t **buffer, size_t *size, size_t *max_records) {
    *buffer = malloc(BUFFER_BYTES), *size = BUFFER_BYTES, *max_records = 0;
}

static void complete(CUcontext context, uint32_t stream, uint8_t *buffer, size_t size, size_t valid) {
    double_rival_received_bytes += valid;
    if (size == BUFFER_BYTES) free(buffer);
}

void double_rival_takes_over(void) {
    cuptiActivityRegisterCallbacks(request, complete);
    cuptiActivityEnable(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL);
}

void double_rival_stops(void) {
    for (int kind = 0; kind < CUPTI_ACTIVITY_KIND_COUNT; kind++) cuptiActivityDisable(kind);
    cuptiActivityFlushAll(CUPTI_ACTIVITY_FLAG_FLUSH_FORCED);
}

int double_rival_is_recording(void) { return is_enabled(CUPTI_ACTIVITY_KIND_CONCURRENT_KERNEL); }
