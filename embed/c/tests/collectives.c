// Collectives, on the host and on the simulated GPU driver. channels.cu has those for a real card.
#include "kit.h"

#include <stdbool.h>

void *nearwire_sim_upload(const void *bytes, size_t len);
bool nearwire_sim_read(const void *address, void *bytes, size_t len);

#define CALL(...) (&(nw_collective){.size = sizeof(nw_collective), __VA_ARGS__})
#define WHOLE(array) {.buffer = (array), .len = sizeof(array)}
#define SUM .op = NW_OP_SUM, .type = NW_TYPE_I32
#define PATIENCE (60000LL * MILLISECOND)
enum { RANKS = 3, ROOM = 16, ROOT = 1, UNTOUCHED = -1 };
enum { BLOCKING, REQUEST, ENQUEUED };

static nw_endpoint *it;
static nw_group *group;
static nw_channel *channel;
static nw_request *request;

static void join(int rank, int ranks) {
    CHECK(nearwire_sim_upload(&rank, 1));
    OK(nw_open(CONFIG(.job = job, .rank = rank, .ranks = ranks), &it));
    OK(nw_group_form(it, NULL, 0, PATIENCE, &group));
}

static void leave(void) {
    OK(nw_barrier(it, NW_FOREVER));
    OK(nw_group_free(group));
    OK(nw_close(it));
}

static int perform(int way, const nw_collective *call) {
    if (way == BLOCKING) {
        return nw_group_run(it, group, call, OPTIONS(.timeout_ns = PATIENCE));
    }
    if (way == ENQUEUED) {
        int code = nw_channel_enqueue(channel, call, NULL);
        return code < 0 ? code : nw_channel_synchronize(channel, NULL, PATIENCE);
    }
    OK(nw_group_start(group, call, OPTIONS(.flags = NW_AFTER_STREAM), &request));
    int code = nw_request_wait(it, request, PATIENCE);
    EQUAL(nw_request_wait(NULL, request, 0), code);
    OK(nw_request_free(request));
    return code;
}

// What a rank gives, at a place in its buffer.
static int term(int rank, int at) { return 100 * (rank + 1) + at; }

static int sum(int ranks, int at) { return ranks ? term(ranks - 1, at) + sum(ranks - 1, at) : 0; }

typedef struct {
    int count[RANKS], start[RANKS], all;
    size_t lens[RANKS], offsets[RANKS];
} Parts;

// Equal, uneven, or uneven with gaps and in reverse. An all-to-all's depend on both ranks.
static Parts parts_of(int cut, int shift) {
    Parts parts = {.all = 0};
    for (int step = 0; step < RANKS; step++) {
        int rank = cut == 2 ? RANKS - 1 - step : step;
        parts.count[rank] = cut ? (rank + shift + 1) % 4 : 2;
        parts.start[rank] = parts.all + (cut == 2);
        parts.all = parts.start[rank] + parts.count[rank];
        parts.lens[rank] = parts.count[rank] * sizeof(int);
        parts.offsets[rank] = parts.start[rank] * sizeof(int);
    }
    return parts;
}

static void check_pattern(int rank, int way, bool on_gpu, int pattern, int cut, bool in_place) {
    bool gathers = pattern == NW_PATTERN_GATHER || pattern == NW_PATTERN_ALLGATHER, swaps = pattern == NW_PATTERN_ALLTOALL;
    bool scatters = pattern == NW_PATTERN_SCATTER || pattern == NW_PATTERN_REDUCE_SCATTER;
    bool has_parts = rank == ROOT || (pattern != NW_PATTERN_GATHER && pattern != NW_PATTERN_SCATTER);
    Parts parts = parts_of(cut, swaps ? rank : 0);
    int own = gathers || scatters ? parts.count[rank] : 5;
    int source[ROOM], target[ROOM], wanted[ROOM];
    for (int at = 0; at < ROOM; at++) {
        source[at] = term(rank, at);
        wanted[at] = target[at] = in_place ? source[at] : UNTOUCHED;
    }
    int *result = wanted + (scatters && in_place && has_parts ? parts.start[rank] : 0);
    for (int at = 0; at < own; at++) {
        if (pattern == NW_PATTERN_BROADCAST) result[at] = term(ROOT, at);
        if (pattern == NW_PATTERN_SCATTER) result[at] = term(ROOT, parts.start[rank] + at);
        if (pattern == NW_PATTERN_REDUCE && rank == ROOT) result[at] = sum(RANKS, at);
        if (pattern == NW_PATTERN_ALLREDUCE) result[at] = sum(RANKS, at);
        if (pattern == NW_PATTERN_REDUCE_SCATTER) result[at] = sum(RANKS, parts.start[rank] + at);
        if (pattern == NW_PATTERN_SCAN) result[at] = sum(rank + 1, at);
        if (pattern == NW_PATTERN_EXCLUSIVE_SCAN && rank > 0) result[at] = sum(rank, at);
    }
    for (int giver = 0; giver < RANKS && has_parts && (gathers || swaps); giver++) {
        bool gave_part = in_place && (pattern == NW_PATTERN_ALLGATHER || giver == ROOT);
        int from = swaps ? parts_of(cut, giver).start[rank] : gave_part ? parts.start[giver] : 0;
        for (int at = 0; at < parts.count[giver]; at++) {
            wanted[parts.start[giver] + at] = term(giver, from + at);
        }
    }

    nw_operand plain = {.len = own * sizeof(int)}, split = {.len = parts.all * sizeof(int)};
    split.part_lens = cut ? parts.lens : NULL, split.part_offsets = cut == 2 ? parts.offsets : NULL;
    nw_collective *call = CALL(.pattern = pattern, SUM, .root = ROOT);
    call->target = has_parts && (gathers || swaps || (scatters && in_place)) ? split : plain;
    call->target.buffer = on_gpu ? nearwire_sim_upload(target, sizeof target) : target;
    if (!in_place) {
        call->source = scatters || swaps ? split : plain;
        call->source.buffer = on_gpu ? nearwire_sim_upload(source, sizeof source) : source;
    }
    OK(perform(way, call));
    CHECK(!on_gpu || nearwire_sim_read(call->target.buffer, target, sizeof target));
    for (int at = 0; at < ROOM; at++) {
        EQUAL(target[at], wanted[at]);
    }
}

static void every_pattern_in_every_way(int rank) {
    join(rank, RANKS);
    OK(nw_channel_open(it, group, NULL, &channel));
    for (int way = BLOCKING; way <= ENQUEUED; way++) {
        // A bit for each rank whose buffers are on the GPU.
        for (int gpus = way == ENQUEUED ? 7 : 0; gpus < 8; gpus += gpus ? 5 : 2) {
            for (int pattern = NW_PATTERN_BARRIER; pattern <= NW_PATTERN_EXCLUSIVE_SCAN; pattern++) {
                for (int form = 0; form < 6; form++) {
                    check_pattern(rank, way, gpus >> rank & 1, pattern, form / 2, form % 2);
                }
            }
        }
    }
    OK(nw_channel_close(channel));
    leave();
}

// An error for calls that differ gives the library's name for each constant.
static void every_constant_stands_for_its_name(int rank) {
#define NAMED(prefix, constant, name) [NW_##prefix##_##constant] = name
    static const char *const ops[] = {
        NAMED(OP, SUM, "sum"), NAMED(OP, PRODUCT, "product"), NAMED(OP, MIN, "min"),
        NAMED(OP, MAX, "max"), NAMED(OP, AVERAGE, "average"), NAMED(OP, AND, "and"),
        NAMED(OP, OR, "or"), NAMED(OP, XOR, "xor"), NAMED(OP, LOGICAL_AND, "logical-and"),
        NAMED(OP, LOGICAL_OR, "logical-or"), NAMED(OP, LOGICAL_XOR, "logical-xor"),
        NAMED(OP, MIN_LOCATION, "min-location"), NAMED(OP, MAX_LOCATION, "max-location")};
    static const char *const types[] = {
        NAMED(TYPE, U8, "u8"), NAMED(TYPE, U16, "u16"), NAMED(TYPE, U32, "u32"),
        NAMED(TYPE, U64, "u64"), NAMED(TYPE, I8, "i8"), NAMED(TYPE, I16, "i16"),
        NAMED(TYPE, I32, "i32"), NAMED(TYPE, I64, "i64"), NAMED(TYPE, F16, "f16"),
        NAMED(TYPE, BF16, "bf16"), NAMED(TYPE, F32, "f32"), NAMED(TYPE, F64, "f64"),
        NAMED(TYPE, COMPLEX64, "complex64"), NAMED(TYPE, COMPLEX128, "complex128")};
    char defined[64], undefined[64];
    int count = 0;
    join(rank, 2);
    for (int op = 1; op <= NW_OP_MAX_LOCATION; op++) {
        for (int type = 1; type <= NW_TYPE_COMPLEX128; type++) {
            EQUAL(rank ? nw_group_barrier(it, group, NULL)
                       : nw_group_allreduce(it, group, NULL, 0, op, type, NULL),
                  NW_ERROR_INVALID);
            sprintf(defined, "allreduce (%s of %s)", ops[op], types[type]);
            sprintf(undefined, ": %s is not defined for %s", ops[op], types[type]);
            count += !!strstr(LAST_ERROR, defined);
            CHECK(strstr(LAST_ERROR, defined) || strstr(LAST_ERROR, undefined));
        }
    }
    EQUAL(count, 130);
    leave();
}

static void short_forms_layouts_and_located_values(int rank) {
    double grid[4][3] = {{0}}, row[4] = {1, 2, 3, 4};
    nw_layout *column;
    join(rank, RANKS);
    OK(nw_layout_strided(8, 1, (size_t[]){4}, (ptrdiff_t[]){sizeof grid[0]}, &column));
    OK(nw_group_run(NULL, group,
                    CALL(.pattern = NW_PATTERN_SCAN, .op = NW_OP_SUM, .type = NW_TYPE_F64,
                         .source = WHOLE(row),
                         .target = {.buffer = &grid[0][1], .len = sizeof row, .layout = column}),
                    NULL));
    CHECK(grid[3][1] == 4 * (rank + 1) && grid[3][0] == 0 && grid[2][2] == 0);
    OK(nw_group_allreduce(it, group, &grid[0][1], sizeof row, NW_OP_AVERAGE, NW_TYPE_F64,
                          OPTIONS(.layout = column, .flags = NW_HOST)));
    CHECK(grid[3][1] == 8 && grid[0][1] == 2 && grid[0][2] == 0);
    OK(nw_layout_free(column));

    struct {
        double value;
        int32_t index;
    } best = {rank > 0, 10 - rank};
    OK(nw_group_allreduce(it, group, &best, sizeof best, NW_OP_MAX_LOCATION, NW_TYPE_F64, NULL));
    CHECK(best.value == 1 && best.index == 8);

    // As in MPI, only the root needs a target.
    int one[] = {1}, total = 0;
    OK(perform(BLOCKING, CALL(.pattern = NW_PATTERN_REDUCE, SUM, .source = WHOLE(one),
                              .target = {.buffer = rank ? NULL : &total, .len = sizeof total})));
    EQUAL(total, rank ? 0 : RANKS);

    static unsigned char bytes[LARGE];
    OK(nw_group_broadcast(it, group, fill(bytes, LARGE, rank), LARGE, 2, NULL));
    CHECK(has_pattern(bytes, LARGE, 2));
    void *device = nearwire_sim_upload(fill(bytes, LARGE, rank), LARGE);
    OK(nw_group_broadcast(it, group, device, LARGE, 1, OPTIONS(.flags = NW_GPU | NW_READY)));
    CHECK(nearwire_sim_read(device, bytes, LARGE) && has_pattern(bytes, LARGE, 1));
    leave();
}

static void one_ranks_bad_argument_fails_the_call_on_all(int rank) {
    join(rank, 2);
    void *buffer = nearwire_sim_upload((int[4]){0}, 16);
    const size_t lens[] = {8, 8}, far[] = {0, SIZE_MAX}, near[] = {0, 4};
#define ON(...) .target = {.buffer = buffer, .len = 16, __VA_ARGS__}
    const nw_collective *good = CALL(.pattern = NW_PATTERN_ALLREDUCE, SUM, ON());
    const struct {
        const nw_collective *call;
        const char *words;
        int code;
    } cases[] = {
#define BAD(call, words) {call, words, NW_ERROR_INVALID}
        BAD(NULL, "`collective` is null"),
        BAD(&(nw_collective){0}, "nw_collective.size is 0"),
        BAD(CALL(), "pattern is not set"),
        BAD(CALL(.pattern = 12), "pattern 12"),
        BAD(CALL(.pattern = NW_PATTERN_ALLREDUCE, .op = -1), "op -1"),
        BAD(CALL(.pattern = NW_PATTERN_ALLREDUCE, .type = 15), "type 15"),
        BAD(CALL(.pattern = NW_PATTERN_ALLREDUCE, ON()), "needs an operation"),
        BAD(CALL(.pattern = NW_PATTERN_BROADCAST, .root = -1), "no rank -1"),
        BAD(CALL(.pattern = NW_PATTERN_BROADCAST, .root = 2), "no rank 2"),
        BAD(CALL(.pattern = NW_PATTERN_ALLGATHER, ON(.part_offsets = near)), "`part_lens` is null"),
        BAD(CALL(.pattern = NW_PATTERN_ALLGATHER, ON(.part_lens = lens, .part_offsets = far)), "within"),
        BAD(CALL(.pattern = NW_PATTERN_ALLGATHER, ON(.part_lens = lens, .part_offsets = near)), "overlap"),
        BAD(CALL(.pattern = NW_PATTERN_ALLREDUCE, SUM, ON(.part_lens = lens)), "no use for the parts"),
        BAD(CALL(.pattern = NW_PATTERN_SCAN, SUM, ON()), "has called"),
        {CALL(.pattern = NW_PATTERN_ALLREDUCE, SUM, .source = {.len = 16}, ON()), "no buffer of 16",
         NW_ERROR_BAD_BUFFER},
        {CALL(.pattern = NW_PATTERN_ALLREDUCE, SUM, .target = {.buffer = buffer, .len = SIZE_MAX - 3}),
         "no buffer of", NW_ERROR_BAD_BUFFER},
    };
    for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {
        OK(nw_channel_open(it, group, NULL, &channel));
        for (int way = BLOCKING; way <= ENQUEUED; way++) {
            FAILS(perform(way, rank ? cases[at].call : good), cases[at].code, cases[at].words);
        }
        OK(nw_channel_close(channel));
    }
    FAILS(nw_group_run(it, group, good, OPTIONS(.flags = rank << 9)), NW_ERROR_INVALID, "flags");
    FAILS(rank ? nw_group_start(group, good, NULL, NULL) : perform(BLOCKING, good),
          NW_ERROR_INVALID, "`request` is null");
    FAILS(nw_group_barrier(it, NULL, NULL), NW_ERROR_INVALID, "`group` is null");
    CHECK(nw_request_wait(it, NULL, 0) < 0 && nw_request_free(NULL) < 0);
    CHECK(nw_group_abort(NULL) < 0 && nw_channel_enqueue(NULL, good, NULL) < 0);
    OK(perform(BLOCKING, good));
    leave();
}

// Rank 1 comes only after its send, which needs rank 0's endpoint to move.
static void testing_a_request_moves_the_endpoint_on(int rank) {
    static unsigned char bytes[LARGE];
    int code;
    join(rank, 2);
    if (rank == 0) {
        EQUAL(nw_irecv(it, bytes, LARGE, 1, 0, NULL, 0, NULL), NW_PENDING);
        OK(nw_group_start(group, CALL(.pattern = NW_PATTERN_BARRIER), NULL, &request));
        EQUAL(nw_request_wait(it, request, MILLISECOND), NW_AGAIN);
        OK(nw_send(it, NULL, 0, 1, 0, NULL, NULL));
        while ((code = nw_request_wait(it, request, 0)) == NW_AGAIN) {
        }
        OK(code);
        OK(nw_request_free(request));
    } else {
        OK(nw_recv(it, NULL, 0, 0, 0, NULL, NULL));
        OK(nw_send(it, bytes, LARGE, 0, 0, OPTIONS(.timeout_ns = PATIENCE), NULL));
        OK(nw_group_barrier(it, group, NULL));
    }
    leave();
}

static void expect_broken(int code, const char *words) {
    OK(nw_barrier(it, NW_FOREVER));
    FAILS(nw_group_barrier(it, group, NULL), code, words);
    FAILS(nw_group_start(group, CALL(.pattern = NW_PATTERN_BARRIER), NULL, &request), code, words);
    CHECK(!request);
    OK(nw_group_free(group));
    OK(nw_group_form(it, NULL, 0, PATIENCE, &group));
}

static void what_breaks_a_group_does_so_for_all(int rank) {
    const nw_options *hasty = OPTIONS(.timeout_ns = MILLISECOND);
    join(rank, 2);
    if (rank == 0) FAILS(nw_group_barrier(it, group, hasty), NW_ERROR_TIMED_OUT, "ranks [1]");
    expect_broken(NW_ERROR_TIMED_OUT, "ranks [1]");
    if (rank == 0) {
        OK(nw_group_start(group, CALL(.pattern = NW_PATTERN_BARRIER), hasty, &request));
        FAILS(nw_request_wait(it, request, NW_FOREVER), NW_ERROR_TIMED_OUT, "ranks [1]");
        OK(nw_request_free(request));
    }
    expect_broken(NW_ERROR_TIMED_OUT, "ranks [1]");
    if (rank == 0) {
        OK(nw_group_start(group, CALL(.pattern = NW_PATTERN_BARRIER), NULL, &request));
        OK(nw_request_free(request));
    }
    expect_broken(NW_ERROR_CANCELLED, "cancelled");
    EQUAL(rank ? nw_group_abort(group) : nw_group_barrier(it, group, NULL),
          rank ? NW_OK : NW_ERROR_CANCELLED);
    expect_broken(NW_ERROR_CANCELLED, "on rank 1: the group was aborted");
    if (rank == 1) _exit(0);
    FAILS(nw_group_barrier(it, group, NULL), NW_ERROR_PEER_LOST, "rank 1 has exited");
}

int main(void) {
    RUN(every_pattern_in_every_way, RANKS);
    RUN(every_constant_stands_for_its_name, 2);
    RUN(short_forms_layouts_and_located_values, RANKS);
    RUN(one_ranks_bad_argument_fails_the_call_on_all, 2);
    RUN(testing_a_request_moves_the_endpoint_on, 2);
    RUN(what_breaks_a_group_does_so_for_all, 2);
}
