/* Preloaded, it lets a thread say what time it is, so that marey stamps a played event with its original time. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <time.h>

static const int64_t SECOND = 1000000000;
static __thread int64_t wall_now, cpu_now;
static int64_t wall_minus_monotonic;

static int real_clock(clockid_t clock, struct timespec *time) {
    static int (*next)(clockid_t, struct timespec *);
    if (!next) next = dlsym(RTLD_NEXT, "clock_gettime");
    return next(clock, time);
}

static int64_t real_ns(clockid_t clock) {
    struct timespec time;
    real_clock(clock, &time);
    return time.tv_sec * SECOND + time.tv_nsec;
}

/* The tightest of many tries, since the thread may be preempted in any one. */
__attribute__((constructor)) static void compare_clocks(void) {
    for (int64_t tries = 100, tightest = INT64_MAX; tries--;) {
        int64_t before = real_ns(CLOCK_MONOTONIC), wall = real_ns(CLOCK_REALTIME), after = real_ns(CLOCK_MONOTONIC);
        if (after - before < tightest) tightest = after - before, wall_minus_monotonic = wall - before - tightest / 2;
    }
}

/* 0 gives the thread the real time back. */
void set_thread_time(int64_t wall_ns) { wall_now = wall_ns; }

void set_thread_cpu_time(int64_t cpu_ns) { cpu_now = cpu_ns; }

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (wall_now && cpu_now && clock == CLOCK_THREAD_CPUTIME_ID) {
        return *time = (struct timespec){cpu_now / SECOND, cpu_now % SECOND}, 0;
    }
    if (!wall_now || (clock != CLOCK_REALTIME && clock != CLOCK_MONOTONIC)) return real_clock(clock, time);
    int64_t now = clock == CLOCK_REALTIME ? wall_now : wall_now - wall_minus_monotonic;
    return *time = (struct timespec){now / SECOND, now % SECOND}, 0;
}
