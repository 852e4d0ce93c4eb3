/* A libcuda that starts as DRIVER says, and has just enough to be asked for its name. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int cuInit(unsigned flags) {
    const char *how = getenv("DRIVER");
    if (!strcmp(how, "crash")) {
        fputs("the driver gives up", stderr);
        abort();
    }
    if (!strcmp(how, "hang")) {
        FILE *pids = fopen(getenv("PIDS"), "a");
        fprintf(pids, "%d\n", getpid());
        fclose(pids);
        for (;;) pause();
    }
    return getenv("CUDA_VISIBLE_DEVICES") ? 100 : atoi(how);
}

int cuDeviceGetCount(int *count) { return *count = 1, 0; }
int cuDeviceGetName(char *name, int len, int device) { return strcpy(name, "Stand-in"), 0; }

#define SUCCEEDS(call) int call(void) { return 0; }
SUCCEEDS(cuDevicePrimaryCtxRetain)
SUCCEEDS(cuCtxSetCurrent)
SUCCEEDS(cuModuleLoadData)
SUCCEEDS(cuModuleGetFunction)
SUCCEEDS(cuStreamCreate)
SUCCEEDS(cuMemHostAlloc)
SUCCEEDS(cuMemGetInfo)
