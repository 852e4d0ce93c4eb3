/* Starting, devices and the last error. Like HIP, this reads HIP_VISIBLE_DEVICES once, at the first
 * call of any kind. Without that variable it shows one GPU. */
#include "stand_in.h"

/* What ipc/src/hip/layout.rs assumes. */
_Static_assert(sizeof(hipPointerAttribute_t) == 32 && offsetof(hipPointerAttribute_t, device) == 4 &&
                   offsetof(hipPointerAttribute_t, isManaged) == 24, "attributes");
_Static_assert(sizeof(hipIpcMemHandle_t) == 64 && sizeof(hipUUID) == 16, "handles");

__thread int current = -1;
int active[GPUS];
static int count, visible[GPUS], rocr_is_open;
static __thread hipError_t last_error;

void require(int condition, const char *what) {
    if (!condition) { fprintf(stderr, "HIP stand-in: %s\n", what); abort(); }
}

static void start(void) {
    if (!count) count = sscanf(getenv("HIP_VISIBLE_DEVICES") ?: "0", "%d,%d", visible, visible + 1);
    if (current < 0) current = 0;
    rocr_is_open = 1;
}

/* Before ROCm 7 the last error is the outcome of the last call. */
void begin(void) {
    start();
    if (MAJOR < 7) last_error = hipSuccess;
}

hipError_t fail(hipError_t error) {
    if (MAJOR < 7 || error != hipErrorNotReady) last_error = error;
    return error;
}

/* ROCr, which HIP's library links, and which another library may start without HIP. */
int hsa_init(void) { rocr_is_open = 1; return 0; }
int hsa_system_get_info(int attribute, void *value) { return rocr_is_open ? 0 : 0x100b; }

hipError_t hipInit(unsigned flags) { begin(); return hipSuccess; }
hipError_t hipRuntimeGetVersion(int *version) { begin(); *version = MAJOR * 10000000; return hipSuccess; }
hipError_t hipPeekAtLastError(void) { start(); return last_error; }
hipError_t hipGetLastError(void) { hipError_t error = hipPeekAtLastError(); last_error = hipSuccess; return error; }
hipError_t hipGetDeviceCount(int *out) { begin(); *out = count; return hipSuccess; }
hipError_t hipGetDevice(int *device) { begin(); *device = current; return hipSuccess; }
hipError_t hipDeviceGetUuid(hipUUID *uuid, hipDevice_t device) { begin(); memset(uuid, 'a', sizeof *uuid); return hipSuccess; }
hipError_t hipDeviceGetPCIBusId(char *text, int len, int device) { begin(); snprintf(text, len, "0000:%02x:00.0", visible[device]); return hipSuccess; }
hipError_t hipDeviceGetName(char *name, int len, hipDevice_t device) { begin(); snprintf(name, len, "stand-in %d", visible[device]); return hipSuccess; }
hipError_t hipDeviceCanAccessPeer(int *can, int device, int peer) { begin(); *can = device != peer; return hipSuccess; }
hipError_t hipDeviceEnablePeerAccess(int peer, unsigned flags) { begin(); return hipSuccess; }
hipError_t hipDeviceReset(void) { begin(); reset_streams(); reset_memory(); return hipSuccess; }

/* The application calls this before everything, so it is where a stray error would surface. The
 * tests provoke one on purpose by naming a device that is not there. */
hipError_t hipSetDevice(int device) {
    require(last_error == hipSuccess || last_error == hipErrorInvalidDevice, "an error was left for the application to find");
    begin();
    if (device < 0 || device >= count) return fail(hipErrorInvalidDevice);
    current = device;
    return hipSuccess;
}

hipError_t hipDevicePrimaryCtxGetState(hipDevice_t device, unsigned *flags, int *is_active) {
    begin();
    *flags = 0;
    *is_active = active[device];
    return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int *value, hipDeviceAttribute_t name, int device) {
    begin();
    require(name == hipDeviceAttributePageableMemoryAccess, "a device attribute");
    *value = getenv("HSA_XNACK") != NULL;
    return hipSuccess;
}
