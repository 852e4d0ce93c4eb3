/* A stand-in for libamdhip64 with one GPU, compiled against ROCm's own headers so that its types,
 * numbers and signatures are the real ones. Device addresses fault when touched, addresses are
 * reused, handles work between processes, and work finishes only after several queries.
 * Calls must not overlap. */
#include <hip/hip_runtime_api.h>
#include <hip/hip_version.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <unistd.h>

/* What ipc/src/hip/layout.rs assumes. */
_Static_assert(sizeof(hipPointerAttribute_t) == 32 && offsetof(hipPointerAttribute_t, device) == 4 &&
                   offsetof(hipPointerAttribute_t, isManaged) == 24, "attributes");
_Static_assert(sizeof(hipIpcMemHandle_t) == 64 && sizeof(hipUUID) == 16, "handles");

#define NEW_NUMBERING (HIP_VERSION_MAJOR >= 6)
#define CAPACITY (4ul << 30)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define EACH(item, array) for (__typeof__(&*(array)) item = (array); item < (array) + COUNT(array); item++)

enum kind { UNUSED, DEVICE, POOL, IMPORT, PINNED, REGISTERED, MANAGED };
struct region { enum kind kind; char *start, *bytes; size_t len; unsigned id; int segment, blocking; };
struct handle { int segment, process; size_t len; };
struct task { struct task *next; int polls, byte; char *to; const char *from; size_t len; hipStreamCallback_t callback; };
struct ihipStream_t { int live; struct task *first, *last; long queued, finished; };
struct ihipEvent_t { int live; hipStream_t stream; long count; };

static struct region regions[256];
static struct ihipStream_t streams[64]; /* The first is the default stream. */
static struct ihipEvent_t events[1024];
static char *arena;
static unsigned ids;
static __thread hipError_t last_error;

static hipError_t fail(hipError_t error) { return last_error = error; }

/* Ends the test on what could crash the real library. */
static void require(int condition, const char *what) {
    if (!condition) { fprintf(stderr, "HIP stand-in: %s\n", what); abort(); }
}

static struct region *find(const void *address) {
    EACH(r, regions) if (r->kind && (char *)address >= r->start && (char *)address < r->start + r->len) return r;
    return NULL;
}

/* Like HIP, this takes an unknown address for host memory. */
static char *real(const void *address) {
    struct region *r = find(address);
    return r ? r->bytes + ((char *)address - r->start) : (char *)address;
}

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

static hipError_t add(void **address, enum kind kind, char *bytes, size_t len, int segment) {
    EACH(r, regions) if (!r->kind) {
        *r = (struct region){kind, kind <= IMPORT ? first_fit(len) : bytes, bytes, len, ++ids, segment, 0};
        *address = r->start;
        return hipSuccess;
    }
    return fail(hipErrorOutOfMemory);
}

static hipError_t allocate(void **address, enum kind kind, size_t len) {
    int segment = len <= CAPACITY ? shmget(IPC_PRIVATE, len, 0600) : -1;
    if (segment < 0) return fail(hipErrorOutOfMemory);
    char *bytes = shmat(segment, NULL, 0);
    shmctl(segment, IPC_RMID, NULL);
    return add(address, kind, bytes, len, segment);
}

static void drop(struct region *r) {
    if (r->kind && r->kind != REGISTERED) shmdt(r->bytes);
    r->kind = UNUSED;
}

static hipError_t release(void *address, enum kind kind, enum kind other) {
    struct region *r = find(address);
    require(r && r->start == address && (r->kind == kind || r->kind == other), "released what it does not hold");
    drop(r);
    return hipSuccess;
}

static hipStream_t resolve(hipStream_t stream) {
    require(!stream || stream->live, "a dead stream");
    return stream ? stream : streams;
}

static void advance(hipStream_t stream, int hurry) {
    for (struct task *task; (task = stream->first) && (hurry || task->polls-- <= 0); free(task)) {
        if (task->callback) task->callback(stream, hipSuccess, NULL);
        else if (task->from) memmove(real(task->to), real(task->from), task->len);
        else memset(real(task->to), task->byte, task->len);
        stream->first = task->next;
        stream->finished++;
    }
}

static hipError_t enqueue(hipStream_t stream, struct task task) {
    stream = resolve(stream);
    struct task *copy = memcpy(malloc(sizeof task), &task, sizeof task);
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    stream->queued++;
    return hipSuccess;
}

static hipError_t poll(hipStream_t stream, long count) {
    EACH(each, streams) advance(each, 0);
    return stream->finished >= count ? hipSuccess : fail(hipErrorNotReady);
}

hipError_t hipInit(unsigned flags) { return hipSuccess; }
hipError_t hipRuntimeGetVersion(int *version) { *version = HIP_VERSION; return hipSuccess; }
hipError_t hipPeekAtLastError(void) { return last_error; }
hipError_t hipGetLastError(void) { hipError_t error = last_error; last_error = hipSuccess; return error; }
hipError_t hipGetDeviceCount(int *count) { *count = 1; return hipSuccess; }
hipError_t hipGetDevice(int *device) { *device = 0; return hipSuccess; }
hipError_t hipDeviceGetUuid(hipUUID *uuid, hipDevice_t device) { memset(uuid, 'a', sizeof *uuid); return hipSuccess; }
hipError_t hipDeviceGetPCIBusId(char *text, int len, int device) { snprintf(text, len, "0000:03:00.0"); return hipSuccess; }
hipError_t hipDeviceGetName(char *name, int len, hipDevice_t device) { snprintf(name, len, "stand-in"); return hipSuccess; }

/* The application calls this before everything, so it is where a stray error would surface. */
hipError_t hipSetDevice(int device) {
    require(last_error == hipSuccess, "an error was left for the application to find");
    return device ? fail(hipErrorInvalidDevice) : hipSuccess;
}

hipError_t hipDeviceReset(void) {
    EACH(stream, streams) advance(stream, 1), stream->live = 0;
    EACH(event, events) event->live = 0;
    EACH(r, regions) drop(r);
    return hipSuccess;
}

hipError_t hipMemGetInfo(size_t *free, size_t *total) {
    *free = *total = CAPACITY;
    EACH(r, regions) if (r->kind == DEVICE || r->kind == POOL) *free -= r->len;
    return hipSuccess;
}

hipError_t hipPointerGetAttributes(hipPointerAttribute_t *out, const void *address) {
    struct region *r = find(address);
    memset(out, 0, sizeof *out);
#if NEW_NUMBERING
    out->type = !r ? hipMemoryTypeUnregistered : r->kind == MANAGED ? hipMemoryTypeManaged
              : r->kind <= IMPORT ? hipMemoryTypeDevice : hipMemoryTypeHost;
#else
    if (!r) return fail(hipErrorInvalidValue);
    out->memoryType = r->kind <= IMPORT ? hipMemoryTypeDevice : hipMemoryTypeHost;
#endif
    out->isManaged = r && r->kind == MANAGED;
    return hipSuccess;
}

hipError_t hipPointerGetAttribute(void *out, hipPointer_attribute name, hipDeviceptr_t address) {
    struct region *r = find(address);
    if (!r) return fail(hipErrorInvalidValue);
    if (name == HIP_POINTER_ATTRIBUTE_BUFFER_ID) *(unsigned *)out = r->id;
    else if (NEW_NUMBERING && name == HIP_POINTER_ATTRIBUTE_MEMPOOL_HANDLE) *(void **)out = r->kind == POOL ? &ids : NULL;
    else if (NEW_NUMBERING && name == HIP_POINTER_ATTRIBUTE_IS_LEGACY_HIP_IPC_CAPABLE) *(int *)out = r->kind == DEVICE;
    else return fail(hipErrorNotSupported);
    return hipSuccess;
}

#if NEW_NUMBERING
hipError_t hipPointerSetAttribute(const void *value, hipPointer_attribute name, hipDeviceptr_t address) {
    if (name != HIP_POINTER_ATTRIBUTE_SYNC_MEMOPS || !find(address)) return fail(hipErrorInvalidValue);
    find(address)->blocking = *(const int *)value;
    return hipSuccess;
}
#endif

hipError_t hipMemGetAddressRange(hipDeviceptr_t *start, size_t *len, hipDeviceptr_t address) {
    struct region *r = find(address);
    if (!r) return fail(hipErrorNotFound);
    *start = r->start;
    *len = r->len;
    return hipSuccess;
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
    require(flags == (hipHostRegisterPortable | hipHostRegisterMapped), "registration flags");
    return find(address) ? fail(hipErrorHostMemoryAlreadyRegistered) : add(&address, REGISTERED, address, len, -1);
}

hipError_t hipIpcGetMemHandle(hipIpcMemHandle_t *out, void *address) {
    struct region *r = find(address);
    if (!r || r->kind != DEVICE) return fail(hipErrorInvalidValue);
    memcpy(memset(out, 0, sizeof *out), &(struct handle){r->segment, getpid(), r->len}, sizeof(struct handle));
    return hipSuccess;
}

hipError_t hipIpcOpenMemHandle(void **address, hipIpcMemHandle_t bytes, unsigned flags) {
    struct handle handle;
    memcpy(&handle, &bytes, sizeof handle);
    if (flags != hipIpcMemLazyEnablePeerAccess || !handle.len) return fail(hipErrorInvalidValue);
    if (handle.process == getpid()) return fail(hipErrorInvalidContext);
    char *mapped = shmat(handle.segment, NULL, 0);
    return mapped == (char *)-1 ? fail(hipErrorInvalidDevicePointer) : add(address, IMPORT, mapped, handle.len, -1);
}

hipError_t hipStreamCreateWithFlags(hipStream_t *out, unsigned flags) {
    require(flags == hipStreamNonBlocking, "a blocking stream");
    EACH(stream, streams) if (stream != streams && !stream->live) return (*out = stream)->live = 1, hipSuccess;
    return fail(hipErrorOutOfMemory);
}

hipError_t hipStreamDestroy(hipStream_t stream) { advance(resolve(stream), 1); stream->live = 0; return hipSuccess; }
hipError_t hipStreamQuery(hipStream_t stream) { return poll(resolve(stream), resolve(stream)->queued); }
hipError_t hipStreamSynchronize(hipStream_t stream) { advance(resolve(stream), 1); return hipSuccess; }

hipError_t hipStreamAddCallback(hipStream_t stream, hipStreamCallback_t callback, void *data, unsigned flags) {
    return enqueue(stream, (struct task){.polls = 40, .callback = callback});
}

hipError_t hipEventCreateWithFlags(hipEvent_t *out, unsigned flags) {
    require(flags == hipEventDisableTiming, "event flags");
    EACH(event, events) if (!event->live) return *(*out = event) = (struct ihipEvent_t){1, streams, 0}, hipSuccess;
    return fail(hipErrorOutOfMemory);
}

hipError_t hipEventDestroy(hipEvent_t event) { require(event->live, "a dead event"); event->live = 0; return hipSuccess; }
hipError_t hipEventQuery(hipEvent_t event) { require(event->live, "a dead event"); return poll(event->stream, event->count); }

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    require(event->live, "a dead event");
    *event = (struct ihipEvent_t){1, resolve(stream), resolve(stream)->queued};
    return hipSuccess;
}

hipError_t hipMemsetAsync(void *to, int byte, size_t len, hipStream_t stream) {
    return enqueue(stream, (struct task){.polls = 3, .to = to, .byte = byte, .len = len});
}

hipError_t hipMemcpyAsync(void *to, const void *from, size_t len, hipMemcpyKind kind, hipStream_t stream) {
    require(kind == hipMemcpyDefault, "a copy's direction");
    return enqueue(stream, (struct task){.polls = 3, .to = to, .from = from, .len = len});
}

/* A copy between allocations returns at once, unless the destination was marked. */
hipError_t hipMemcpy(void *to, const void *from, size_t len, hipMemcpyKind kind) {
    struct region *sink = find(to);
    hipMemcpyAsync(to, from, len, kind, NULL);
    return sink && find(from) && sink->kind != PINNED && !sink->blocking ? hipSuccess : hipStreamSynchronize(NULL);
}
