// Groups, and their tagged messages.
#include "kit.h"

static nw_endpoint *it;
static unsigned char bytes[LARGE];

static void join(int rank, int ranks) {
    OK(nw_open(CONFIG(.job = job, .rank = rank, .ranks = ranks), &it));
}

static void leave(void) {
    OK(nw_barrier(it, NW_FOREVER));
    OK(nw_close(it));
}

static void members_go_by_their_ranks_in_every_call(int peer) {
    static const int64_t order[] = {2, 3, 0};
    nw_group *group, *whole;
    join(peer, 4);
    if (peer != 1) {
        nw_status status;
        nw_claim claim;
        nw_memory *memory;
        void *start;
        int64_t own;
        int heard;
        OK(nw_group_form(it, order, 3, NW_FOREVER, &group));
        int rank = nw_group_rank(group), up = (rank + 1) % 3, down = (rank + 2) % 3;
        OK(nw_group_peer(group, rank, &own));
        CHECK(own == peer && order[rank] == peer && nw_group_size(group) == 3);
        const nw_options *within = OPTIONS(.group = group);
        for (int tag = 0; tag < 4; tag++) {
            OK(nw_send(it, &rank, sizeof rank, up, tag, within, &status));
            EQUAL(status.peer, up);
        }
        OK(nw_probe(it, NW_ANY_PEER, 3, within, &claim, &status));
        EQUAL(status.peer, down);
        EQUAL(nw_iprobe(it, NW_ANY_PEER, 0, OPTIONS(.ignore = UINT64_MAX), NULL, NULL), NW_AGAIN);
        OK(nw_iprobe(it, down, 0, within, NULL, &status));
        EQUAL(status.peer, down);
        OK(nw_recv(it, &heard, sizeof heard, 99, 0, OPTIONS(.group = group, .claim = &claim),
                   &status));
        CHECK(heard == down && status.peer == down && status.tag == 3);
        OK(nw_recv_alloc(it, &start, &memory, down, 0, within, &status));
        CHECK(*(int *)start == down && status.peer == down);
        OK(nw_free(memory));
        OK(nw_irecv(it, &heard, sizeof heard, NW_ANY_PEER, 1, within, 0, &status));
        EQUAL(status.peer, down);
        EQUAL(nw_recv(it, &heard, 1, down, 2, within, &status), NW_ERROR_TRUNCATED);
        EQUAL(status.peer, down);
        OK(nw_group_free(group));
    }
    OK(nw_group_form(it, NULL, 0, NW_FOREVER, &whole));
    CHECK(nw_group_rank(whole) == peer && nw_group_size(whole) == 4);
    leave();
    OK(nw_group_free(whole));
}

// One rank has formed a group more, so a send's space is that of another group's receive.
static void a_completion_has_the_ranks_of_its_own_group(int peer) {
    nw_group *own, *groups[3] = {NULL};
    join(peer, 2);
    if (peer == 0) {
        OK(nw_group_form(it, (int64_t[]){0}, 1, NW_FOREVER, &own));
    }
    OK(nw_group_form(it, (int64_t[]){1, 0}, 2, NW_FOREVER, &groups[1]));
    OK(nw_group_form(it, NULL, 0, NW_FOREVER, &groups[2]));
    for (int sender = 0; sender < 2; sender++) {
        int others[] = {!peer, peer, !peer};
        for (int at = 0; at < 3 && peer != sender; at++) {
            EQUAL(nw_irecv(it, bytes, 1, NW_ANY_PEER, at, OPTIONS(.group = groups[at]), 7, NULL),
                  NW_PENDING);
        }
        OK(nw_barrier(it, NW_FOREVER));
        for (int at = 0; at < 3; at++) {
            nw_completion done;
            const nw_options *options = OPTIONS(.group = groups[at], .flags = NW_SYNCHRONOUS);
            int code = peer == sender
                           ? nw_isend(it, "x", 1, others[at], at, options, 7, &done.status)
                           : NW_PENDING;
            if (code == NW_PENDING) {
                OK(at == 0 ? nw_poll(it, NW_FOREVER, &done)
                           : nw_wait_any(it, (uint64_t[]){7}, 1, NW_FOREVER, &done));
                code = done.code;
            }
            CHECK(code == NW_OK && done.status.peer == others[done.status.tag]);
        }
    }
    nw_completion done;
    EQUAL(nw_irecv(it, bytes, LARGE, peer, 0, OPTIONS(.group = groups[1]), 1, NULL), NW_PENDING);
    OK(nw_send(it, "x", 1, peer, 0, OPTIONS(.group = groups[1]), NULL));
    OK(nw_wait_all(it, (uint64_t[]){1}, 1, NW_FOREVER, &done));
    EQUAL(done.status.peer, peer);
    leave();
}

static void bad_arguments_are_refused(int peer) {
    nw_group *group = (nw_group *)bytes, *second;
    nw_endpoint *other;
    nw_claim claim;
    int64_t found;
    join(peer, 2);
#define INVALID(call, words) FAILS(call, NW_ERROR_INVALID, words)
    INVALID(nw_group_form(NULL, NULL, 0, 0, &group), "`endpoint` is null");
    CHECK(!group);
    INVALID(nw_group_form(it, NULL, 0, 0, NULL), "`group` is null");
    INVALID(nw_group_form(it, NULL, 2, 0, &group), "`peers` is null");
    INVALID(nw_group_form(it, &found, 0, 0, &group), "not named");
    INVALID(nw_group_form(it, (int64_t[]){peer, peer}, 2, 0, &group), "twice");
    INVALID(nw_group_form(it, (int64_t[]){peer, -1}, 2, 0, &group), "no peer -1");
    if (peer == 0) {
        FAILS(nw_group_form(it, NULL, 0, 20 * MILLISECOND, &group), NW_ERROR_TIMED_OUT, "[1]");
    }
    OK(nw_barrier(it, NW_FOREVER));
    OK(nw_group_form(it, NULL, 0, NW_FOREVER, &group));
    OK(nw_group_form(it, NULL, 0, NW_FOREVER, &second));
    CHECK(nw_group_rank(NULL) < 0 && nw_group_size(NULL) < 0 && nw_group_free(NULL) < 0);
    INVALID(nw_group_peer(group, 2, &found), "no rank 2 in a group of 2");
    INVALID(nw_send(it, "x", 1, 2, 0, OPTIONS(.group = group), NULL), "no rank 2");
    INVALID(nw_recv(it, bytes, 1, 2, 0, OPTIONS(.group = group), NULL), "no rank 2");
    INVALID(nw_send(it, "x", 1, NW_ANY_PEER, 0, OPTIONS(.group = group), NULL), "no peer -1");
    INVALID(nw_send(it, "x", 1, 0, 0, OPTIONS(.group = group, .space = 1), NULL), "both");
    OK(nw_send(it, "x", 1, peer, 0, OPTIONS(.group = group), NULL));
    OK(nw_probe(it, peer, 0, OPTIONS(.group = group), &claim, NULL));
    INVALID(nw_recv(it, bytes, 1, 0, 0, OPTIONS(.group = second, .claim = &claim), NULL), "claim");
    OK(nw_open(NULL, &other));
    INVALID(nw_send(other, "x", 1, 0, 0, OPTIONS(.group = group), NULL), "another endpoint");
    OK(nw_close(other));

    // Options from before there were groups end where that field begins.
    nw_options older = {.size = offsetof(nw_options, group), .group = (nw_group *)1};
    OK(nw_send(it, "x", 1, peer, 0, &older, NULL));
    older.size += 4;
    INVALID(nw_send(it, "x", 1, peer, 0, &older, NULL), "nw_options.size");
    leave();
}

int main(void) {
    RUN(members_go_by_their_ranks_in_every_call, 4);
    RUN(a_completion_has_the_ranks_of_its_own_group, 2);
    RUN(bad_arguments_are_refused, 2);
}
