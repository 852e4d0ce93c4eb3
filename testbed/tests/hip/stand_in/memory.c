/* Device addresses fault when touched, addresses are reused, and handles work between processes. */
#include "stand_in.h"

#define CAPACITY (4ul << 30)

enum kind { UNUSED, DEVICE, POOL, PIECE, IMPORT, PINNED, REGISTERED, MANAGED };
struct region { enum kind kind; char *start, *bytes; size_t len; unsigned id; int segment, device; };
struct handle { int segment, process; size_t len; };

static struct region regions[256];
static char *arena;
static unsigned ids;

static struct region *find(const void *address) {
    EACH(r, regions) if (r->kind && (char *)address >= r->start && (char *)address < r->start + r->len) return r;
    return NULL;
}

/* Like HIP, this takes an unknown address for host memory. */
char *real(const void *address, size_t len) {
    struct region *r = find(address);
    if (!r) return (char *)address;
    size_t offset = (char *)address - r->start;
    return len <= r->len - offset ? r->bytes + offset : NULL;
}

int is_on_device(const void *address) { return find(address) && find(address)->kind <= IMPORT; }

static char *first_fit(size_t len) {
    if (!arena) arena = mmap(NULL, 4 * CAPACITY, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    char *at = arena;
again:
    EACH(r, regions) if (r->kind && at < r->start + r->len && r->start < at + len) {
        at = r->start + (r->len + 4095) / 4096 * 4096;
        goto again;
    }
    return at;
}

/* A piece goes to the address that is given. */
static hipError_t add(void **address, enum kind kind, char *bytes, size_t len, int segment) {
    EACH(r, regions) if (!r->kind) {
        if (kind != PIECE) *address = kind <= IMPORT ? first_fit(len) : bytes;
        *r = (struct region){kind, *address, bytes, len, ++ids, segment, current};
        return hipSuccess;
    }
    return fail(hipErrorOutOfMemory);
}

static hipError_t allocate(void **address, enum kind kind, size_t len) {
    begin();
    if (is_forbidden()) return fail(hipErrorStreamCaptureUnsupported);
    int segment = len <= CAPACITY ? shmget(IPC_PRIVATE, len, 0600) : -1;
    if (segment < 0) return fail(hipErrorOutOfMemory);
    char *bytes = shmat(segment, NULL, 0);
    shmctl(segment, IPC_RMID, NULL);
    active[current] = 1;
    return add(address, kind, bytes, len, segment);
}

static void drop(struct region *r) {
    if (r->kind && r->kind != REGISTERED) shmdt(r->bytes);
    r->kind = UNUSED;
}

static hipError_t release(void *address, enum kind kind, enum kind other) {
    begin();
    if (is_forbidden()) return fail(hipErrorStreamCaptureUnsupported);
    struct region *r = find(address);
    require(r && r->start == address && (r->kind == kind || r->kind == other), "released what it does not hold");
    drop(r);
    return hipSuccess;
}

void reset_memory(void) { EACH(r, regions) if (r->device == current) drop(r); }

hipError_t hipMemGetInfo(size_t *free, size_t *total) {
    begin();
    *free = *total = CAPACITY;
    EACH(r, regions) if (r->kind && r->kind < IMPORT && r->device == current) *free -= r->len;
    return hipSuccess;
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t *out, const void *address) {
    begin();
    struct region *r = find(address);
    memset(out, 0, sizeof *out);
#if MAJOR >= 6
    out->type = !r ? hipMemoryTypeUnregistered : r->kind == MANAGED ? hipMemoryTypeManaged
              : r->kind <= IMPORT ? hipMemoryTypeDevice : hipMemoryTypeHost;
#else
    if (!r) return fail(hipErrorInvalidValue);
    out->memoryType = r->kind <= IMPORT ? hipMemoryTypeDevice : hipMemoryTypeHost;
#endif
    out->isManaged = r && r->kind == MANAGED;
    out->device = r ? r->device : -2;
    return hipSuccess;
}

static hipError_t attribute(void *out, hipPointer_attribute name, struct region *r) {
    if (name == HIP_POINTER_ATTRIBUTE_BUFFER_ID) *(unsigned *)out = r ? r->id : 0;
    else if (MAJOR >= 7 && name == HIP_POINTER_ATTRIBUTE_IS_LEGACY_HIP_IPC_CAPABLE) *(int *)out = r && r->kind <= IMPORT && r->kind != PIECE;
    else return hipErrorNotSupported;
    return r ? hipSuccess : hipErrorInvalidValue;
}

hipError_t hipPointerGetAttribute(void *out, hipPointer_attribute name, hipDeviceptr_t address) {
    begin();
    hipError_t error = attribute(out, name, find(address));
    return error ? fail(error) : hipSuccess;
}

hipError_t hipDrvPointerGetAttributes(unsigned count, hipPointer_attribute *names, void **out, hipDeviceptr_t address) {
    begin();
    for (unsigned i = 0; i < count; i++) attribute(out[i], names[i], find(address));
    return hipSuccess;
}

hipError_t hipMemGetAddressRange(hipDeviceptr_t *start, size_t *len, hipDeviceptr_t address) {
    begin();
    struct region *r = find(address);
    if (!r) return fail(hipErrorNotFound);
    *start = r->start;
    *len = r->len;
    return hipSuccess;
}

/* ROCr knows neither managed memory nor pieces by this call. */
int hsa_amd_pointer_info(const void *address, unsigned *info, void *allocate, void *count, void *agents) {
    struct region *r = find(address);
    info[1] = r && r->kind != MANAGED && r->kind != PIECE;
    return 0;
}

hipError_t hipMalloc(void **address, size_t len) { return allocate(address, DEVICE, len); }
hipError_t hipMallocAsync(void **address, size_t len, hipStream_t stream) { return allocate(address, POOL, len); }
hipError_t hipMallocManaged(void **address, size_t len, unsigned flags) { return allocate(address, MANAGED, len); }
hipError_t hipHostMalloc(void **address, size_t len, unsigned flags) { return allocate(address, PINNED, len); }
hipError_t hipFree(void *address) { return release(address, DEVICE, MANAGED); }
hipError_t hipFreeAsync(void *address, hipStream_t stream) { return release(address, POOL, POOL); }
hipError_t hipHostFree(void *address) { return release(address, PINNED, PINNED); }
hipError_t hipHostUnregister(void *address) { return release(address, REGISTERED, REGISTERED); }
hipError_t hipIpcCloseMemHandle(void *address) { return release(address, IMPORT, IMPORT); }

hipError_t hipHostRegister(void *address, size_t len, unsigned flags) {
    begin();
    require(flags == (hipHostRegisterPortable | hipHostRegisterMapped), "registration flags");
    if (is_forbidden()) return fail(hipErrorStreamCaptureUnsupported);
    return find(address) ? fail(hipErrorHostMemoryAlreadyRegistered) : add(&address, REGISTERED, address, len, -1);
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *out, void *address) {
    begin();
    struct region *r = find(address);
    if (!r || r->kind != DEVICE) return fail(hipErrorInvalidValue);
    memcpy(memset(out, 0, sizeof *out), &(struct handle){r->segment, getpid(), r->len}, sizeof(struct handle));
    return hipSuccess;
}

hipError_t hipIpcOpenMemHandle(void **address, hipIpcMemHandle_t bytes, unsigned flags) {
    begin();
    struct handle handle;
    memcpy(&handle, &bytes, sizeof handle);
    if (flags != hipIpcMemLazyEnablePeerAccess || !handle.len) return fail(hipErrorInvalidValue);
    if (handle.process == getpid()) return fail(hipErrorInvalidContext);
    char *mapped = shmat(handle.segment, NULL, 0);
    return mapped == (char *)-1 ? fail(hipErrorInvalidDevicePointer) : add(address, IMPORT, mapped, handle.len, -1);
}

#if MAJOR < 6
/* This succeeds for any address, and says nothing. */
hipError_t hipMemGetAccess(unsigned long long *flags, const hipMemLocation *location, void *address) { begin(); return hipSuccess; }
#else
static int is_piece(const void *address) { return find(address) && find(address)->kind == PIECE; }

hipError_t hipMemGetAccess(unsigned long long *flags, const hipMemLocation *location, void *address) {
    begin();
    if (location->type != hipMemLocationTypeDevice || !is_piece(address)) return fail(hipErrorInvalidValue);
    *flags = location->id == find(address)->device ? hipMemAccessFlagsProtReadWrite : 0;
    return hipSuccess;
}

/* The address is checked before the agent. */
int hsa_amd_vmem_get_access(void *address, int *access, unsigned long agent) { return is_piece(address) ? 0x1004 : 0x1003; }

/* A piece gets its memory when it is mapped, and a range must be mapped before the next allocation. */
hipError_t hipMemAddressReserve(void **address, size_t len, size_t alignment, void *hint, unsigned long long flags) { begin(); *address = first_fit(len); return hipSuccess; }
hipError_t hipMemAddressFree(void *address, size_t len) { begin(); return hipSuccess; }
hipError_t hipMemRelease(hipMemGenericAllocationHandle_t piece) { begin(); return hipSuccess; }
hipError_t hipMemMap(void *address, size_t len, size_t offset, hipMemGenericAllocationHandle_t piece, unsigned long long flags) { return allocate(&address, PIECE, len); }

hipError_t hipMemCreate(hipMemGenericAllocationHandle_t *piece, size_t len, const hipMemAllocationProp *how, unsigned long long flags) {
    begin();
    require(how->type == hipMemAllocationTypePinned && how->location.type == hipMemLocationTypeDevice && how->location.id == current, "a piece's properties");
    *piece = (void *)&ids;
    return hipSuccess;
}

hipError_t hipMemSetAccess(void *address, size_t len, const hipMemAccessDesc *access, size_t count) {
    begin();
    require(access->location.id == current && access->flags == hipMemAccessFlagsProtReadWrite, "a piece's access");
    return hipSuccess;
}

hipError_t hipMemUnmap(void *address, size_t len) {
    size_t first = find(address)->len;
    return release(address, PIECE, PIECE) ?: first < len ? hipMemUnmap((char *)address + first, len - first) : hipSuccess;
}
#endif
