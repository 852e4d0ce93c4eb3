/* Streams, events and captures. Work finishes only after several queries. */
#include "stand_in.h"

/* A copy, a fill, a callback, or a wait until `count` tasks of another stream have finished. */
struct task { struct task *next; int polls, byte; char *to; const char *from; size_t len; hipStreamCallback_t callback; hipStream_t after; long count; };
struct ihipStream_t { int live, device, blocking; hipStreamCaptureStatus capture; struct task *first, *last; long queued, finished; };
struct ihipEvent_t { int live, device; hipStream_t stream; long count; };

/* Each GPU's default stream, and then its per-thread stream, which all threads share here. */
#define BUILT_IN (2 * GPUS)
static struct ihipStream_t streams[64] = {{1, 0}, {1, 1}, {1, 0, 1}, {1, 1, 1}};
static struct ihipEvent_t events[1024];
static __thread hipStreamCaptureMode mode = hipStreamCaptureModeGlobal;

static int is_default(hipStream_t stream) { return stream < streams + GPUS; }

static hipStream_t resolve(hipStream_t stream) {
    if (!stream) return streams + current;
    if (stream == hipStreamPerThread) return streams + GPUS + current;
    require(stream >= streams && stream < streams + COUNT(streams) && stream->live, "a dead stream");
    return stream;
}

static hipError_t spoil(hipStream_t stream, hipError_t error) {
    stream->capture = hipStreamCaptureStatusInvalidated;
    return fail(error);
}

static hipStream_t captured(int blocking) {
    EACH(stream, streams) if (stream->capture && stream->blocking >= blocking) return stream;
    return NULL;
}

int is_forbidden(void) { return mode != hipStreamCaptureModeRelaxed && captured(0) && spoil(captured(0), hipErrorStreamCaptureUnsupported); }

/* The default stream is guarded as CUDA guards it, which is more than HIP does so far. */
static hipError_t check_use(hipStream_t stream) {
    if (stream->capture) return spoil(stream, hipErrorStreamCaptureUnsupported);
    return is_default(stream) && captured(1) ? spoil(captured(1), hipErrorStreamCaptureImplicit) : hipSuccess;
}

/* ROCm 5 refuses these during any capture, whatever the thread's mode. */
static hipError_t check_wait(hipStream_t stream) {
    int refused = !is_default(stream) && (MAJOR < 6 ? captured(0) != NULL : is_forbidden());
    return check_use(stream) ?: refused ? fail(hipErrorStreamCaptureUnsupported) : hipSuccess;
}

static void advance(hipStream_t stream, long count, int hurry) {
    for (struct task *task; stream->finished < count && (task = stream->first); free(task)) {
        if (task->after && hurry) advance(task->after, task->count, 1);
        if (task->after ? task->after->finished < task->count : !hurry && task->polls-- > 0) return;
        if (task->callback) task->callback(stream, hipSuccess, NULL);
        else if (task->from) memmove(real(task->to, 0), real(task->from, 0), task->len);
        else if (task->to) memset(real(task->to, 0), task->byte, task->len);
        stream->first = task->next;
        stream->finished++;
    }
}

static void finish(hipStream_t stream) { advance(stream, stream->queued, 1); }

static void push(hipStream_t stream, struct task task) {
    struct task *copy = memcpy(malloc(sizeof task), &task, sizeof task);
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    stream->queued++;
    active[stream->device] = 1;
}

/* The default stream and the blocking streams come after each other's earlier work. */
static void take_turn(hipStream_t stream) {
    EACH(other, streams) if (other->first && other->device == stream->device)
        if (is_default(stream) ? other->blocking : stream->blocking && is_default(other))
            push(stream, (struct task){.after = other, .count = other->queued});
}

static hipError_t enqueue(hipStream_t stream, struct task task) {
    begin();
    hipError_t error = check_use(stream = resolve(stream));
    if (!error) take_turn(stream), push(stream, task);
    return error;
}

static hipError_t poll(hipStream_t stream, long count) {
    EACH(each, streams) advance(each, each->queued, 0);
    return stream->finished >= count ? hipSuccess : fail(hipErrorNotReady);
}

void reset_streams(void) {
    EACH(stream, streams) if (stream->device == current) finish(stream), stream->live = stream < streams + BUILT_IN;
    EACH(event, events) if (event->device == current) event->live = 0;
}

/* Unlike the other calls, this starts nothing and leaves the last error alone. */
int hipGetStreamDeviceId(hipStream_t stream) {
    require(stream != hipStreamPerThread || current >= 0, "a per-thread stream without a device");
    EACH(each, streams) if (each == stream && each->live) return each->device;
    return stream ? -1 : current;
}

hipError_t hipStreamCreateWithFlags(hipStream_t *out, unsigned flags) {
    begin();
    require(flags == hipStreamDefault || flags == hipStreamNonBlocking, "stream flags");
    EACH(stream, streams) if (!stream->live) {
        *(*out = stream) = (struct ihipStream_t){1, current, flags == hipStreamDefault, .queued = stream->queued, .finished = stream->queued};
        return hipSuccess;
    }
    return fail(hipErrorOutOfMemory);
}

/* Unlike CUDA's, this waits for the stream's work. */
hipError_t hipStreamDestroy(hipStream_t stream) { begin(); finish(resolve(stream)); stream->live = 0; return hipSuccess; }

static hipError_t look(hipStream_t stream, int hurry) {
    begin();
    hipError_t error = check_wait(stream = resolve(stream));
    if (error) return error;
    if (is_default(stream)) take_turn(stream);
    return hurry ? (finish(stream), hipSuccess) : poll(stream, stream->queued);
}

hipError_t hipStreamQuery(hipStream_t stream) { return look(stream, 0); }
hipError_t hipStreamSynchronize(hipStream_t stream) { return look(stream, 1); }

hipError_t hipStreamAddCallback(hipStream_t stream, hipStreamCallback_t callback, void *data, unsigned flags) {
    return enqueue(stream, (struct task){.polls = 40, .callback = callback});
}

hipError_t hipThreadExchangeStreamCaptureMode(hipStreamCaptureMode *other) {
    begin();
    hipStreamCaptureMode previous = mode;
    mode = *other;
    *other = previous;
    return hipSuccess;
}

hipError_t hipStreamIsCapturing(hipStream_t stream, hipStreamCaptureStatus *status) {
    begin();
    if (!stream && captured(1)) return fail(hipErrorStreamCaptureImplicit);
    *status = resolve(stream)->capture;
    return hipSuccess;
}

hipError_t hipStreamBeginCapture(hipStream_t stream, hipStreamCaptureMode how) {
    begin();
    require(stream && how == hipStreamCaptureModeGlobal, "a kind of capture");
    resolve(stream)->capture = hipStreamCaptureStatusActive;
    return hipSuccess;
}

hipError_t hipStreamEndCapture(hipStream_t stream, hipGraph_t *graph) {
    begin();
    int is_whole = resolve(stream)->capture == hipStreamCaptureStatusActive;
    stream->capture = hipStreamCaptureStatusNone;
    return is_whole ? hipSuccess : fail(hipErrorStreamCaptureInvalidated);
}

hipError_t hipGraphDestroy(hipGraph_t graph) { begin(); return hipSuccess; }

hipError_t hipEventCreateWithFlags(hipEvent_t *out, unsigned flags) {
    begin();
    require(flags == hipEventDisableTiming, "event flags");
    EACH(event, events) if (!event->live) return *(*out = event) = (struct ihipEvent_t){1, current, streams, 0}, hipSuccess;
    return fail(hipErrorOutOfMemory);
}

hipError_t hipEventDestroy(hipEvent_t event) { begin(); require(event->live, "a dead event"); event->live = 0; return hipSuccess; }

/* From ROCm 6 this looks at the stream that the event was recorded on, as it is now. */
hipError_t hipEventQuery(hipEvent_t event) {
    begin();
    require(event->live, "a dead event");
    require(MAJOR < 6 || event->stream->live, "an event of a dead stream");
    if (MAJOR == 6 && event->stream->capture) return spoil(event->stream, hipErrorCapturedEvent);
    return MAJOR >= 7 && is_forbidden() ? hipErrorStreamCaptureUnsupported : poll(event->stream, event->count);
}

hipError_t hipEventRecord(hipEvent_t event, hipStream_t stream) {
    begin();
    require(event->live, "a dead event");
    hipError_t error = check_use(stream = resolve(stream));
    if (error || stream->device != event->device) return error ?: fail(hipErrorInvalidHandle);
    take_turn(stream);
    event->stream = stream;
    event->count = stream->queued;
    return hipSuccess;
}

hipError_t hipStreamWaitEvent(hipStream_t stream, hipEvent_t event, unsigned flags) {
    require(event->live, "a dead event");
    return enqueue(stream, (struct task){.after = event->stream, .count = event->count});
}

hipError_t hipMemsetAsync(void *to, int byte, size_t len, hipStream_t stream) {
    require(real(to, len) != NULL, "a fill past its allocation");
    return enqueue(stream, (struct task){.polls = 3, .to = to, .byte = byte, .len = len});
}

/* Only some versions let a copy cross from one piece to the next. */
hipError_t hipMemcpyAsync(void *to, const void *from, size_t len, hipMemcpyKind kind, hipStream_t stream) {
    require(kind == hipMemcpyDefault, "a copy's direction");
    if (!real(to, len) || !real(from, len)) return fail(hipErrorInvalidValue);
    return enqueue(stream, (struct task){.polls = 3, .to = to, .from = from, .len = len});
}

hipError_t hipMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch, size_t width, size_t height,
                            hipMemcpyKind kind, hipStream_t stream) {
    require(width <= to_pitch && width <= from_pitch && height > 0, "a 2D copy's pitches");
    require(real(to, (height - 1) * to_pitch + width) && real(from, (height - 1) * from_pitch + width), "a 2D copy across pieces");
    hipError_t code = hipSuccess;
    for (size_t row = 0; row < height && !code; row++)
        code = hipMemcpyAsync((char *)to + row * to_pitch, (const char *)from + row * from_pitch, width, kind, stream);
    return code;
}

/* A copy within the device returns at once. */
hipError_t hipMemcpy(void *to, const void *from, size_t len, hipMemcpyKind kind) {
    return hipMemcpyAsync(to, from, len, kind, NULL) ?: is_on_device(to) && is_on_device(from) ? hipSuccess : hipStreamSynchronize(NULL);
}
