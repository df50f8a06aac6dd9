/* A strict stand-in for libcupti and libcuda, built against NVIDIA's headers. It shares nothing with marey's decoder.
 *
 * cupti.c is the library, work.c is the job that gives it records, and rival.c is a second client. streams.c has the
 * driver's events, the runtime and NCCL, which torch.c calls. The `double_*` names are the test's side.
 */
#define _GNU_SOURCE
#include "records.h"

#if __has_include(<valgrind/memcheck.h>)
#include <valgrind/memcheck.h>
#else
#define VALGRIND_MAKE_MEM_UNDEFINED(address, size) ((void)0)
#endif

enum { CALLS, WORK };
/* A kind from a later CUPTI, which this one can step over, and one that it cannot. */
enum { FUTURE_KIND = 200, FUTURE_BYTES = 72, CORRUPT_KIND = 201 };

void require(int holds, const char *rule);
void leave_driver_call(uint32_t id);
int is_enabled(CUpti_ActivityKind kind);
int is_call_enabled(int is_driver, uint32_t id);
uint32_t thread_id(void);
void emit(int which, const void *record, size_t size, int is_unfinished);
