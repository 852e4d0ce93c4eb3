/* A stand-in for libamdhip64, compiled against ROCm's own headers so that its types, numbers and
 * signatures are the real ones. MAJOR says which version's habits it has: those of 5.7, of 6.4, or
 * of 7. Calls must not overlap. */
#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

#define GPUS 2
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define EACH(item, array) for (__typeof__(&*(array)) item = (array); item < (array) + COUNT(array); item++)

#pragma GCC visibility push(hidden)

/* The thread's device, or -1 before its first call. */
extern __thread int current;
/* Whether anything was allocated or queued on a device. */
extern int active[GPUS];

/* Opens each call, and starts the runtime at the first. */
void begin(void);
hipError_t fail(hipError_t error);
/* Ends the test on what could crash the real library. */
void require(int condition, const char *what);

/* Where the bytes of a range are, or NULL if it runs past its allocation or piece. */
char *real(const void *address, size_t len);
int is_on_device(const void *address);
void reset_memory(void);

/* Whether a capture forbids this thread to allocate, free or query. If so it is spoilt. */
int is_forbidden(void);
void reset_streams(void);

#pragma GCC visibility pop
