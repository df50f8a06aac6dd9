/* A CUDA program with no Python, linked against the double. Its arguments are what marks its steps, the count of its
 * steps and that of its ranks. Rank 1 loads its data slowly.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <marey.h>
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

uint32_t double_call(int is_driver, uint32_t id, uint64_t start, uint64_t end);
void double_kernel(uint32_t correlation, uint32_t stream, uint64_t start, uint64_t end, const char *name, uint64_t node);
void double_flood(uint32_t pairs, uint64_t time, const char *name);

enum { LAUNCH_KERNEL = 211, STREAM_SYNCHRONIZE = 131, STREAM = 7, KERNEL_US = 5000, GROUP = 1, COLLECTIVE = 2 };

/* Version 4 of NCCL's interface for profilers. */
static struct {
    const char *name;
    int (*init)(void **, int *, const char *, uint64_t, int, int, int, void *);
    int (*start_event)(void *, void **, void *);
} *plugin;
static void *communicator;
static int wanted_events;

typedef struct {
    uint8_t type;
    void *parent;
    int rank;
    uint64_t sequence;
    const char *function;
    void *from, *to;
    size_t count;
    int root;
    const char *datatype;
    uint8_t channels, warps;
    const char *algorithm, *protocol;
} Descriptor;

static uint64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_REALTIME, &time);
    return time.tv_sec * 1000000000ull + time.tv_nsec;
}

static void start_nccl(int rank, int ranks) {
    const char *name = getenv("NCCL_PROFILER_PLUGIN");
    void *library = name ? dlopen(name, RTLD_NOW) : NULL;
    plugin = library ? dlsym(library, "ncclProfiler_v4") : NULL;
    if (plugin) plugin->init(&communicator, &wanted_events, "world", 0xC0FFEE, 1, ranks, rank, NULL);
}

static uint32_t launch(void) {
    uint64_t start = now();
    return double_call(0, LAUNCH_KERNEL, start, now());
}

static uint32_t launch_all_reduce(int sequence) {
    uint32_t correlation = launch();
    Descriptor group = {.type = GROUP};
    Descriptor call = {.type = COLLECTIVE, .sequence = sequence, .function = "AllReduce", .count = 1000,
                       .datatype = "ncclFloat32", .algorithm = "RING", .protocol = "LL"};
    void *handle;
    if (wanted_events) plugin->start_event(communicator, &handle, &group), plugin->start_event(communicator, &handle, &call);
    return correlation;
}

static void train(int step, int rank, pthread_barrier_t *all_ranks) {
    uint64_t loading = marey_begin("next batch", "data_loading");
    usleep(rank == 1 ? 40000 : 100);
    marey_end(loading);

    nvtxRangePushW(L"forward \u00e9");
    uint32_t product = launch();
    nvtxRangePop();
    uint64_t start = now(), end = start + KERNEL_US * 1000;
    double_kernel(product, STREAM, start, end, "_Z7productPf", 0);
    uint32_t all_reduce = launch_all_reduce(step);

    uint64_t wait_start = now();
    usleep(KERNEL_US + 100);
    pthread_barrier_wait(all_ranks);
    double_kernel(all_reduce, STREAM, end, now(), "ncclDevKernel_AllReduce_Sum_f32_RING_LL", 0);
    double_call(0, STREAM_SYNCHRONIZE, wait_start, now());
}

/* As XLA does: in a domain, by a registered name, and around a range of another domain that outlasts it. */
static void train_in_domain(int step, int rank, pthread_barrier_t *all_ranks) {
    nvtxDomainHandle_t domain = nvtxDomainCreateA("TSL");
    nvtxEventAttributes_t range = {.version = NVTX_VERSION, .size = NVTX_EVENT_ATTRIB_STRUCT_SIZE};
    range.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
    range.message.registered = nvtxDomainRegisterStringA(domain, "XlaModule:#hlo_module=jit_train_step#");
    nvtxDomainRangePushEx(domain, &range);
    train(step, rank, all_ranks);
    nvtxRangePushA("outlasting");
    nvtxDomainRangePop(domain);
    usleep(2000);
    nvtxRangePop();
}

static void *end_range(void *range) { return nvtxRangeEnd(*(nvtxRangeId_t *)range), NULL; }

static void train_and_end_on_another_thread(int step, int rank, pthread_barrier_t *all_ranks) {
    char name[32];
    snprintf(name, sizeof name, "ProfilerStep#%d", step);
    nvtxRangeId_t range = nvtxRangeStartA(name);
    train(step, rank, all_ranks);
    pthread_t thread;
    pthread_create(&thread, NULL, end_range, &range);
    pthread_join(thread, NULL);
}

static pthread_barrier_t *shared_barrier(int ranks) {
    pthread_barrier_t *barrier = mmap(NULL, sizeof *barrier, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(barrier, &attributes, ranks);
    return barrier;
}

int main(int count, char **arguments) {
    const char *marks = arguments[1];
    int steps = atoi(arguments[2]), ranks = atoi(arguments[3]);
    pthread_barrier_t *all_ranks = shared_barrier(ranks);
    int rank = ranks > 1 && fork() == 0;
    setenv("RANK", rank ? "1" : "0", 1), setenv("WORLD_SIZE", arguments[3], 1);
    cuInit(0);
    start_nccl(rank, ranks);
    for (int step = 0; step < steps; step++) {
        if (!strcmp(marks, "domain")) train_in_domain(step, rank, all_ranks);
        if (!strcmp(marks, "threads")) train_and_end_on_another_thread(step, rank, all_ranks);
        if (!strcmp(marks, "header")) train(step, rank, all_ranks), marey_step();
        if (!strcmp(marks, "nothing")) double_flood(200, now(), "serve"), usleep(5000);
    }
    /* A child that is forked now has the library and none of its threads. */
    if (fork() == 0) marey_step(), exit(0);
    int status, has_failed = 0;
    while (wait(&status) > 0) has_failed |= status != 0;
    if (rank == 0) puts("done");
    return rank == 0 && !has_failed ? 3 : has_failed;
}
