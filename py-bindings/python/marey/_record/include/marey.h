/* Steps and spans for a C or C++ program that runs under `marey record`.
 *
 * There is nothing to link, except -ldl with a glibc before 2.34. Without marey, each call only tests a pointer. Any
 * thread may call these.
 */
#ifndef MAREY_H
#define MAREY_H

#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/auxv.h>

/* Not for programs. It looks a function up once, and keeps it in `*known`, which holds its own address if there is none. */
static inline int marey_find_(void **known, const char *name, void *function) {
    void *found = __atomic_load_n(known, __ATOMIC_ACQUIRE);
    if (!found) {
        /* A program with more rights than its caller must not load what the caller names. */
        const char *path = getauxval(AT_SECURE) ? NULL : getenv("MAREY_INJECTED_LIBRARY");
        void *library = path ? dlopen(path, RTLD_NOW) : NULL;
        found = library ? dlsym(library, name) : NULL;
        if (!found) found = (void *)known;
        __atomic_store_n(known, found, __ATOMIC_RELEASE);
    }
    memcpy(function, &found, sizeof found);
    return found != (void *)known;
}

/* Ends the current step, and begins the next. */
static inline void marey_step(void) {
    static void *known;
    void (*step)(void);
    if (marey_find_(&known, "marey_injected_step", &step)) step();
}

/* Begins a span, and returns the key that ends it. The kind is "data_loading", "checkpoint", "evaluation" or
 * "compilation", or NULL for an annotation. */
static inline uint64_t marey_begin(const char *name, const char *kind) {
    static void *known;
    uint64_t (*begin)(const char *, const char *);
    return marey_find_(&known, "marey_injected_begin", &begin) ? begin(name, kind) : 0;
}

static inline void marey_end(uint64_t key) {
    static void *known;
    void (*end)(uint64_t);
    if (marey_find_(&known, "marey_injected_end", &end)) end(key);
}

#endif
