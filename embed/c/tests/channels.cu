// Channels and collectives on a real card, among any number of ranks: `nearwire run -n N ./channels`.
#include <cuda_runtime.h>
#include <nearwire.h>
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <cstring>
#include <mutex>
#include <thread>

namespace {

constexpr int64_t PATIENCE_NS = 20'000'000'000;
constexpr unsigned DEADLINE_SECONDS = 90, LONGEST = 256 << 20, MARGIN = 64;

int rank = -1, size;
nw_endpoint *endpoint;
nw_group *group;
nw_channel *channel;
// Held to open or close the channel, and to give up.
std::timed_mutex ending;
cudaStream_t stream;
// On the device, so that each replay of a graph has other bytes.
unsigned *step;
// In pinned memory: one more than the place of some wrong byte.
unsigned *wrong;

// Lets the kernels end first, since under MPS an exit in the middle of one can ruin other clients.
[[noreturn]] void give_up(int line, const char *what, const char *why) {
    fprintf(stderr, "rank %d: channels.cu:%d: %s: %s\n", rank, line, what, why);
    if (ending.try_lock_for(std::chrono::seconds(2)) && channel) {
        nw_channel_abort(channel);
        sleep(1);
    }
    _exit(1);
}

#define CHECK(condition) ((condition) ? void() : give_up(__LINE__, #condition, nw_last_error()))
#define OK(call) CHECK((call) == NW_OK)
#define CUDA(call)                                                                                 \
    do {                                                                                           \
        cudaError_t code = (call);                                                                 \
        if (code != cudaSuccess) give_up(__LINE__, #call, cudaGetErrorString(code));               \
    } while (0)

// A message of `len` bytes, in items that start `stride` bytes apart.
struct Shape {
    unsigned len, item = 1, stride = 1;
    nw_layout *layout = nullptr;

    unsigned span() const { return len / item * stride + MARGIN; }
};

// Lays a message among filler. With `wrong`, it compares with that instead.
__global__ void pattern(unsigned char *bytes, unsigned span, Shape shape, unsigned seed,
                        const unsigned *step, unsigned *wrong) {
    for (unsigned at = blockIdx.x * blockDim.x + threadIdx.x; at < span;
         at += gridDim.x * blockDim.x) {
        unsigned within = at % shape.stride, index = at / shape.stride * shape.item + within;
        bool is_message = within < shape.item && index < shape.len;
        unsigned char byte = is_message ? (index * 2654435761u >> 24) + seed * 37 + *step : 0xee;
        if (!wrong) {
            bytes[at] = byte;
        } else if (bytes[at] != byte) {
            *wrong = at + 1;
        }
    }
}

__global__ void advance(unsigned *step) { ++*step; }

void launch(unsigned char *bytes, unsigned span, Shape shape, unsigned seed, unsigned *wrong) {
    unsigned blocks = span < (1 << 20) ? span / 1024 + 1 : 1024;
    pattern<<<blocks, 256, 0, stream>>>(bytes, span, shape, seed, step, wrong);
    CUDA(cudaGetLastError());
}

// By direction: up the ring of ranks, and down it.
struct Buffers {
    unsigned char *sources[2], *targets[2];
};

// Fills, exchanges with both neighbours, and compares.
void enqueue_step(const Buffers &buffers, Shape from, Shape to) {
    int peers[] = {(rank + 1) % size, (rank + size - 1) % size};
    nw_channel_message sends[2], recvs[2];
    advance<<<1, 1, 0, stream>>>(step);
    for (int way : {0, 1}) {
        launch(buffers.sources[way], from.span(), from, 2 * rank + way, nullptr);
        launch(buffers.targets[way], to.span(), Shape{0}, 0, nullptr);
        sends[way] = {buffers.sources[way], from.len, peers[way], from.layout};
        recvs[way] = {buffers.targets[way], to.len, peers[!way], to.layout};
    }
    OK(nw_channel_exchange(channel, sends, 2, recvs, 2, stream));
    for (int way : {0, 1}) {
        launch(buffers.targets[way], to.span(), to, 2 * peers[!way] + way, wrong);
    }
}

void finish(const char *name, unsigned len) {
    OK(nw_channel_synchronize(channel, stream, PATIENCE_NS));
    if (*wrong) {
        char text[80];
        snprintf(text, sizeof text, "byte %u is wrong after a message of %u", *wrong - 1, len);
        give_up(__LINE__, name, text);
    }
}

void every_length(const Buffers &buffers) {
    for (unsigned len : {1u, 7u, 512u, 4099u, 65536u, (1u << 20) + 1, 16u << 20, LONGEST}) {
        enqueue_step(buffers, {len}, {len});
        finish(__func__, len);
    }
}

Shape strided(unsigned item, size_t count, ptrdiff_t stride) {
    Shape shape{unsigned(item * count), item, unsigned(stride)};
    OK(nw_layout_strided(item, 1, &count, &stride, &shape.layout));
    return shape;
}

void layouts(const Buffers &buffers) {
    Shape column = strided(8, 30000, 520), odd = strided(3, 80000, 7), plain{column.len};
    enqueue_step(buffers, column, plain);
    enqueue_step(buffers, plain, column);
    enqueue_step(buffers, odd, column);
    OK(nw_layout_free(column.layout));
    OK(nw_layout_free(odd.layout));
    finish(__func__, plain.len);
}

void pool_memory(const Buffers &) {
    Shape shape{3 << 20};
    Buffers pool;
    unsigned char **all[] = {pool.sources, pool.sources + 1, pool.targets, pool.targets + 1};
    for (auto it : all) CUDA(cudaMallocAsync(it, shape.span(), stream));
    enqueue_step(pool, shape, shape);
    for (auto it : all) CUDA(cudaFreeAsync(*it, stream));
    finish(__func__, shape.len);
}

void replays_between_plain_calls(const Buffers &buffers) {
    Shape captured{4096}, plain{70001};
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    enqueue_step(buffers, captured, captured);
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiate(&replay, graph, 0));
    for (int left = size > 3 ? 1000 : 10000; left > 0; left -= 100) {
        enqueue_step(buffers, plain, plain);
        for (int turn = 0; turn < 100; turn++) CUDA(cudaGraphLaunch(replay, stream));
        enqueue_step(buffers, plain, plain);
        finish(__func__, captured.len);
    }
    CUDA(cudaGraphExecDestroy(replay));
    CUDA(cudaGraphDestroy(graph));
}

// Whole numbers, whose sums are exact: `weight` times one that depends on the place and the step.
// With `wrong`, it compares with those instead.
__global__ void terms(float *values, unsigned count, unsigned weight, const unsigned *step,
                      unsigned *wrong) {
    for (unsigned at = blockIdx.x * blockDim.x + threadIdx.x; at < count;
         at += gridDim.x * blockDim.x) {
        float value = weight * ((at * 7 + *step) % 1021);
        if (!wrong) {
            values[at] = value;
        } else if (values[at] != value) {
            *wrong = at * sizeof(float) + 1;
        }
    }
}

// The three ways to run a collective. Each comes after the stream's work, and before its next.
using Way = void (*)(const nw_collective &);

nw_options after_stream() {
    nw_options options = NW_OPTIONS_INIT;
    options.flags = NW_AFTER_STREAM, options.stream = stream, options.timeout_ns = PATIENCE_NS;
    return options;
}

void blocking(const nw_collective &call) {
    nw_options options = after_stream();
    OK(nw_group_run(endpoint, group, &call, &options));
}

void requested(const nw_collective &call) {
    nw_options options = after_stream();
    nw_request *request;
    OK(nw_group_start(group, &call, &options, &request));
    OK(nw_request_wait(endpoint, request, NW_FOREVER));
    OK(nw_request_free(request));
}

void enqueued(const nw_collective &call) { OK(nw_channel_enqueue(channel, &call, stream)); }

// A scan into another buffer, a sum in place, and an allgather of the scans.
void collective_step(const Buffers &buffers, unsigned count, Way way) {
    float *own = (float *)buffers.sources[0], *scan = (float *)buffers.sources[1];
    float *all = (float *)buffers.targets[0];
    auto terms_at = [&](float *values, unsigned weight, unsigned *wrong) {
        terms<<<64, 256, 0, stream>>>(values, count, weight, step, wrong);
        CUDA(cudaGetLastError());
    };
    auto run = [&](int pattern, float *source, float *target, size_t parts) {
        nw_collective call = NW_COLLECTIVE_INIT(pattern);
        call.op = NW_OP_SUM, call.type = NW_TYPE_F32;
        call.source.buffer = source, call.source.len = source ? count * sizeof(float) : 0;
        call.target.buffer = target, call.target.len = parts * count * sizeof(float);
        way(call);
    };
    advance<<<1, 1, 0, stream>>>(step);
    terms_at(own, rank + 1, nullptr);
    run(NW_PATTERN_SCAN, own, scan, 1);
    run(NW_PATTERN_ALLREDUCE, nullptr, own, 1);
    run(NW_PATTERN_ALLGATHER, scan, all, size);
    terms_at(own, size * (size + 1) / 2, wrong);
    for (int other = 0; other < size; other++) {
        terms_at(all + other * count, (other + 1) * (other + 2) / 2, wrong);
    }
}

void collectives(const Buffers &buffers) {
    for (Way way : {blocking, requested, enqueued}) {
        for (unsigned count : {1u, 1001u, 70001u, LONGEST / 16 / size}) {
            collective_step(buffers, count, way);
            finish(__func__, count * sizeof(float));
        }
    }
}

void captured_collectives(const Buffers &buffers) {
    cudaGraph_t graph;
    cudaGraphExec_t replay;
    CUDA(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    collective_step(buffers, 5000, enqueued);
    CUDA(cudaStreamEndCapture(stream, &graph));
    CUDA(cudaGraphInstantiate(&replay, graph, 0));
    for (int round = 0; round < 10; round++) {
        for (int turn = 0; turn < 20; turn++) CUDA(cudaGraphLaunch(replay, stream));
        collective_step(buffers, 33, enqueued);
        finish(__func__, 5000 * sizeof(float));
    }
    CUDA(cudaGraphExecDestroy(replay));
    CUDA(cudaGraphDestroy(graph));
}

// Only rank 0 sends, so the others' streams wait for what never comes.
void lengths_that_disagree(const Buffers &buffers) {
    nw_channel_message send{buffers.sources[0], 100, rank == 0 ? 1 % size : NW_NO_PEER, nullptr};
    nw_channel_message recv{buffers.targets[0], 200, (rank + size - 1) % size, nullptr};
    OK(nw_barrier(endpoint, PATIENCE_NS));
    // Whether this fails already depends on who is first.
    nw_channel_exchange(channel, &send, 1, &recv, 1, stream);
    CHECK(nw_channel_synchronize(channel, stream, PATIENCE_NS) == NW_ERROR_INVALID);
    CHECK(strstr(nw_last_error(), "rank 0 sent 100"));
    for (int waited = 0; waited < 5000 && cudaStreamQuery(stream) == cudaErrorNotReady; waited++) {
        usleep(1000);
    }
    CUDA(cudaStreamQuery(stream));
    CHECK(nw_channel_check(channel) == NW_ERROR_INVALID);
}

// Allocating, and a kernel's first launch, would wait behind a stream that waits for a peer.
Buffers prepare() {
    Buffers buffers;
    CUDA(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
    CUDA(cudaMalloc(&step, sizeof *step));
    CUDA(cudaMallocHost(&wrong, sizeof *wrong));
    *wrong = 0;
    for (int way : {0, 1}) {
        CUDA(cudaMalloc(&buffers.sources[way], LONGEST + MARGIN));
        CUDA(cudaMalloc(&buffers.targets[way], LONGEST + MARGIN));
    }
    CUDA(cudaMemsetAsync(step, 0, sizeof *step, stream));
    advance<<<1, 1, 0, stream>>>(step);
    launch(buffers.targets[0], 1, Shape{0}, 0, nullptr);
    terms<<<1, 1, 0, stream>>>(nullptr, 0, 0, step, nullptr);
    CUDA(cudaStreamSynchronize(stream));
    return buffers;
}

void run(const char *name, void (*body)(const Buffers &), const Buffers &buffers) {
    auto start = std::chrono::steady_clock::now();
    body(buffers);
    std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    if (rank == 0) fprintf(stderr, "%s, %d ranks ... ok in %.2f s\n", name, size, took.count());
}
#define RUN(body) run(#body, body, buffers)

} // namespace

int main() {
    // It bounds the calls of CUDA that have no timeout.
    std::thread([] {
        sleep(DEADLINE_SECONDS);
        give_up(__LINE__, "the test", "it has passed its deadline");
    }).detach();

    Buffers buffers = prepare();
    nw_channel_config config = NW_CHANNEL_CONFIG_INIT;
    config.timeout_ns = PATIENCE_NS;
    OK(nw_join(&endpoint));
    OK(nw_group_form(endpoint, nullptr, 0, PATIENCE_NS, &group));
    rank = nw_group_rank(group), size = nw_group_size(group);
    ending.lock();
    int opened = nw_channel_open(endpoint, group, &config, &channel);
    ending.unlock();
    OK(opened);
    if (nw_channel_rung(channel) != NW_CHANNEL_DEVICE_SLOTS) {
        give_up(__LINE__, nw_channel_rung_name(nw_channel_rung(channel)),
                nw_channel_passed_over(channel, NW_CHANNEL_DEVICE_SLOTS));
    }

    RUN(every_length);
    RUN(layouts);
    RUN(pool_memory);
    RUN(replays_between_plain_calls);
    RUN(collectives);
    RUN(captured_collectives);
    RUN(lengths_that_disagree);

    OK(nw_barrier(endpoint, PATIENCE_NS));
    ending.lock();
    int closed = nw_channel_close(channel);
    channel = nullptr;
    ending.unlock();
    OK(closed);
    OK(nw_group_free(group));
    OK(nw_close(endpoint));
}
