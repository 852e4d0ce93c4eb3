// Tagged messages between processes.
#include "kit.h"

#include <poll.h>

static unsigned char ours[LARGE], theirs[LARGE];

// Without kernel-copy, which a machine may refuse, each size has one right rung.
static nw_endpoint *join(int rank) {
    nw_endpoint *endpoint;
    OK(nw_open(CONFIG(.job = job, .rank = rank, .ranks = 2,
                      .settings = SETTINGS("rungs=-kernel-copy")),
               &endpoint));
    EQUAL(nw_rank(endpoint), rank);
    EQUAL(nw_size(endpoint), 2);
    return endpoint;
}

static void leave(nw_endpoint *endpoint) {
    OK(nw_barrier(endpoint, NW_FOREVER));
    OK(nw_close(endpoint));
}

static nw_completion next(nw_endpoint *endpoint) {
    nw_completion completion;
    OK(nw_poll(endpoint, NW_FOREVER, &completion));
    return completion;
}

static void every_size_arrives_on_its_rung_and_is_counted(int rank) {
    nw_endpoint *endpoint = join(rank);
    const size_t sizes[] = {0, 1, 8, 15000, 70001, LARGE};
    for (unsigned flags = 0; flags <= NW_HOST; flags += NW_HOST) {
        for (unsigned at = 0; at < 6; at++) {
            nw_status status;
            uint64_t tag = UINT64_MAX - at;
            if (rank == 0) {
                OK(nw_send(endpoint, fill(ours, sizes[at], at), sizes[at], 1, tag,
                           OPTIONS(.flags = flags, .data = 99), &status));
            } else {
                OK(nw_recv(endpoint, theirs, LARGE, 0, tag, OPTIONS(.flags = flags), &status));
                CHECK(has_pattern(theirs, sizes[at], at));
            }
            CHECK(status.peer == !rank && status.tag == tag && status.data == 99);
            EQUAL(status.len, sizes[at]);
            EQUAL(status.rung, sizes[at] <= 8 ? NW_RUNG_INLINE : NW_RUNG_STAGED);
        }
    }
    nw_counts counts;
    OK(nw_get_counts(endpoint, NW_RUNG_STAGED, &counts));
    CHECK(counts.sent == (rank ? 0 : 6) && counts.received == (rank ? 6 : 0));
    OK(nw_get_counts(endpoint, NW_RUNG_NONE, &counts));
    EQUAL(counts.sent + counts.received, 12);
    leave(endpoint);
}

static void the_shared_heap_serves_any_part_and_outlives_its_endpoint(int rank) {
    nw_endpoint *endpoint = join(rank);
    nw_status status;
    nw_memory *memory;
    void *start;
    OK(nw_alloc(endpoint, LARGE + 3, &start, &memory));
    char *part = (char *)start + 3;
    if (rank == 0) {
        OK(nw_send(endpoint, fill(part, LARGE, 1), LARGE, 1, 0, NULL, &status));
    } else {
        OK(nw_recv(endpoint, part, LARGE, 0, 0, NULL, &status));
    }
    CHECK(!strcmp(nw_rung_name(status.rung), "shared-heap"));
    leave(endpoint);
    CHECK(has_pattern(part, LARGE, 1));
    OK(nw_free(memory));
}

static void spaces_masks_and_short_buffers(int rank) {
    nw_endpoint *endpoint = join(rank);
    nw_status status;
    if (rank == 0) {
        OK(nw_send(endpoint, "a", 1, 1, 0x105, OPTIONS(.space = 7), NULL));
        OK(nw_send(endpoint, "b", 1, 1, 0x205, NULL, NULL));
        OK(nw_send(endpoint, "c", 1, 1, 0x106, NULL, NULL));
        OK(nw_send(endpoint, fill(ours, LARGE, 2), LARGE, 1, 9, NULL, NULL));
    } else {
        OK(nw_recv(endpoint, theirs, 1, NW_ANY_PEER, 0x100, OPTIONS(.ignore = 0xff), &status));
        CHECK(theirs[0] == 'c' && status.tag == 0x106 && status.peer == 0);
        OK(nw_recv(endpoint, theirs, 1, 0, 0, OPTIONS(.ignore = UINT64_MAX), NULL));
        EQUAL(theirs[0], 'b');
        OK(nw_recv(endpoint, theirs, 1, 0, 0x105, OPTIONS(.space = 7), NULL));
        EQUAL(theirs[0], 'a');
        FAILS(nw_recv(endpoint, theirs, 100, 0, 9, NULL, &status), NW_ERROR_TRUNCATED, "tag 9");
        CHECK(status.len == LARGE && has_pattern(theirs, 100, 2) && theirs[100] == 0);
    }
    leave(endpoint);
}

static void completions_carry_their_contexts(int rank) {
    enum { PARTS = 6, PART = LARGE / PARTS };
    nw_endpoint *endpoint = join(rank);
    nw_completion completion;
    fill(ours, LARGE, rank);
    for (int at = 0; at < PARTS; at++) {
        EQUAL(nw_irecv(endpoint, theirs + at * PART, PART, !rank, at, NULL, at, NULL), NW_PENDING);
    }
    EQUAL(nw_poll(endpoint, 0, &completion), NW_AGAIN);
    EQUAL(nw_poll(endpoint, MILLISECOND, &completion), NW_AGAIN);
    OK(nw_barrier(endpoint, NW_FOREVER));
    for (int at = PARTS; at-- > 0;) {
        EQUAL(nw_isend(endpoint, ours + at * PART, PART, !rank, at, NULL, PARTS + at, NULL),
              NW_PENDING);
    }
    unsigned seen = 0;
    for (int left = 2 * PARTS; left > 0; left--) {
        completion = next(endpoint);
        OK(completion.code);
        CHECK(completion.status.tag == completion.context % PARTS && completion.status.len == PART);
        EQUAL(completion.status.rung, NW_RUNG_STAGED);
        seen |= 1u << completion.context;
    }
    CHECK(seen == (1u << 2 * PARTS) - 1 && has_pattern(theirs, LARGE, !rank));

    nw_status status;
    OK(nw_isend(endpoint, "now", 3, rank, 5, NULL, 0, &status));
    EQUAL(status.rung, NW_RUNG_INLINE);
    EQUAL(nw_poll(endpoint, 0, &completion), NW_AGAIN);
    leave(endpoint);
}

static void a_claim_hides_its_message(int rank) {
    nw_endpoint *endpoint = join(rank), *other;
    nw_claim claim;
    nw_status status;
    EQUAL(nw_iprobe(endpoint, !rank, 4, NULL, &claim, NULL), NW_AGAIN);
    OK(nw_barrier(endpoint, NW_FOREVER));
    if (rank == 0) {
        OK(nw_send(endpoint, "first", 5, 1, 4, NULL, NULL));
        OK(nw_send(endpoint, fill(ours, LARGE, 3), LARGE, 1, 4, NULL, NULL));
    } else {
        OK(nw_probe(endpoint, 0, 4, NULL, NULL, &status));
        EQUAL(status.len, 5);
        OK(nw_iprobe(endpoint, 0, 4, NULL, NULL, NULL));
        OK(nw_iprobe(endpoint, 0, 4, NULL, &claim, &status));
        EQUAL(status.len, 5);
        nw_claim second;
        OK(nw_probe(endpoint, NW_ANY_PEER, 4, NULL, &second, &status));
        EQUAL(status.len, LARGE);
        EQUAL(nw_iprobe(endpoint, 0, 4, NULL, NULL, NULL), NW_AGAIN);
        OK(nw_recv(endpoint, theirs, LARGE, 0, 0, OPTIONS(.claim = &second), NULL));
        CHECK(has_pattern(theirs, LARGE, 3));

        nw_options *claimed = OPTIONS(.claim = &claim);
        OK(nw_open(NULL, &other));
        FAILS(nw_recv(other, theirs, 5, 0, 0, claimed, NULL), NW_ERROR_INVALID, "this endpoint");
        OK(nw_close(other));
        OK(nw_recv(endpoint, theirs, 5, 0, 0, claimed, NULL));
        CHECK(!memcmp(theirs, "first", 5));
        EQUAL(nw_recv(endpoint, theirs, 5, 0, 0, claimed, NULL), NW_ERROR_INVALID);
    }
    leave(endpoint);
}

static void giving_up_loses_nothing(int rank) {
    nw_endpoint *endpoint = join(rank);
    nw_options *soon = OPTIONS(.timeout_ns = MILLISECOND, .flags = NW_SYNCHRONOUS);
    if (rank == 0) {
        EQUAL(nw_recv(endpoint, theirs, 8, 1, 1, soon, NULL), NW_ERROR_TIMED_OUT);
        EQUAL(nw_probe(endpoint, 1, 1, soon, NULL, NULL), NW_ERROR_TIMED_OUT);
        EQUAL(nw_send(endpoint, ours, 8, 1, 2, soon, NULL), NW_ERROR_TIMED_OUT);
        EQUAL(nw_barrier(endpoint, MILLISECOND), NW_ERROR_TIMED_OUT);
        EQUAL(nw_irecv(endpoint, theirs, 8, 1, 1, soon, 10, NULL), NW_PENDING);
        EQUAL(next(endpoint).code, NW_ERROR_TIMED_OUT);

        EQUAL(nw_irecv(endpoint, theirs, 8, 1, 1, NULL, 11, NULL), NW_PENDING);
        OK(nw_cancel_unmatched(endpoint, 11));
        nw_completion completion = next(endpoint);
        FAILS(completion.code, NW_ERROR_CANCELLED, "cancelled");
        EQUAL(completion.context, 11);
        EQUAL(nw_cancel(endpoint, 11), NW_AGAIN);

        EQUAL(nw_isend(endpoint, ours, LARGE, 1, 2, NULL, 12, NULL), NW_PENDING);
        EQUAL(nw_cancel_unmatched(endpoint, 12), NW_AGAIN);
        OK(nw_cancel(endpoint, 12));
        EQUAL(next(endpoint).code, NW_ERROR_CANCELLED);

        OK(nw_send(endpoint, NULL, 0, 1, 3, NULL, NULL));
        OK(nw_recv(endpoint, theirs, 8, 1, 1, NULL, NULL));
        CHECK(has_pattern(theirs, 8, 4));
    } else {
        OK(nw_recv(endpoint, NULL, 0, 0, 3, NULL, NULL));
        OK(nw_send(endpoint, fill(ours, 8, 4), 8, 0, 1, NULL, NULL));
    }
    leave(endpoint);
}

static void the_descriptor_wakes_an_event_loop(int rank) {
    nw_endpoint *endpoint = join(rank);
    if (rank == 0) {
        struct pollfd watched = {.fd = nw_descriptor(endpoint), .events = POLLIN};
        nw_completion completion;
        int64_t limit;
        CHECK(watched.fd >= 0);
        EQUAL(nw_irecv(endpoint, theirs, 8, 1, 0, NULL, 0, NULL), NW_PENDING);
        do {
            OK(nw_progress(endpoint));
            OK(nw_arm(endpoint, &limit));
        } while (limit != NW_FOREVER);
        OK(nw_send(endpoint, NULL, 0, 1, 0, NULL, NULL));
        EQUAL(poll(&watched, 1, -1), 1);
        OK(nw_poll(endpoint, NW_FOREVER, &completion));
        CHECK(has_pattern(theirs, 8, 5));
    } else {
        OK(nw_recv(endpoint, NULL, 0, 0, 0, NULL, NULL));
        OK(nw_send(endpoint, fill(ours, 8, 5), 8, 0, 0, NULL, NULL));
    }
    leave(endpoint);
}

int main(void) {
    RUN(every_size_arrives_on_its_rung_and_is_counted, 2);
    RUN(the_shared_heap_serves_any_part_and_outlives_its_endpoint, 2);
    RUN(spaces_masks_and_short_buffers, 2);
    RUN(completions_carry_their_contexts, 2);
    RUN(a_claim_hides_its_message, 2);
    RUN(giving_up_loses_nothing, 2);
    RUN(the_descriptor_wakes_an_event_loop, 2);
}
