/* Memory of the kind that a test is given: host, sim (the layer's simulated GPU), device or pool. */
#include <dlfcn.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static char context[200];
#define NEED(x) \
    do { \
        if (!(x)) { \
            fprintf(stderr, "line %d: %s (%s)\n", __LINE__, #x, context); \
            exit(1); \
        } \
    } while (0)

static const char *kind;
static void *driver;
#define IS(name) (!strcmp(kind, name))
#define CALL(result, name, ...) ((result (*)(size_t, ...))dlsym(driver, name))((size_t)__VA_ARGS__)

static void *allocate(size_t len) {
    void *memory = NULL;
    if (IS("host")) memory = malloc(len);
    if (IS("sim")) memory = CALL(void *, "nearwire_mpi_sim_alloc", (size_t)2 /* Allocator::Device */, len);
    if (IS("device")) NEED(!CALL(int, "cuMemAlloc_v2", &memory, len));
    if (IS("pool")) NEED(!CALL(int, "cuMemAllocAsync", &memory, len, NULL) && !CALL(int, "cuStreamSynchronize", NULL));
    NEED(memory);
    return memory;
}

static void store(void *memory, const void *bytes, size_t len) {
    if (IS("host")) memcpy(memory, bytes, len);
    else if (IS("sim")) NEED(CALL(bool, "nearwire_mpi_sim_write", memory, bytes, len));
    else NEED(!CALL(int, "cuMemcpyHtoD_v2", memory, bytes, len));
}

static void load(void *bytes, const void *memory, size_t len) {
    if (IS("host")) memcpy(bytes, memory, len);
    else if (IS("sim")) NEED(CALL(bool, "nearwire_mpi_sim_read", memory, bytes, len));
    else NEED(!CALL(int, "cuMemcpyDtoH_v2", bytes, memory, len));
}

/* Precedes MPI_Init. */
static void choose_memory(const char *name) {
    void *gpu;
    kind = name;
    if (IS("sim")) {
        driver = dlopen(NULL, RTLD_NOW);
        if (!dlsym(driver, "nearwire_mpi_sim_alloc")) puts("the layer has no simulated GPU"), exit(1);
        allocate(1);
    } else if (!IS("host")) {
        NEED(driver = dlopen("libcuda.so.1", RTLD_NOW));
        NEED(!CALL(int, "cuInit", 0) && !CALL(int, "cuDevicePrimaryCtxRetain", &gpu, 0));
        NEED(!CALL(int, "cuCtxSetCurrent", gpu));
    }
}
