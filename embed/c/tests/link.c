// Records, put and get between processes.
#include "kit.h"

#include <poll.h>

static unsigned char table[LARGE], row[LARGE];

static nw_link *join(int rank) {
    nw_link *link;
    OK(nw_link_open(CONFIG(.job = job, .rank = rank, .ranks = 2,
                           .settings = SETTINGS("rungs=-kernel-copy")),
                    &link));
    CHECK(nw_link_rank(link) == rank && nw_link_size(link) == 2);
    return link;
}

static nw_event next(nw_link *link, int kind, uint64_t context) {
    nw_event event;
    int code;
    while ((code = nw_link_poll(link, NW_FOREVER, &event)) == NW_AGAIN) {
    }
    OK(code);
    EQUAL(event.kind, kind);
    EQUAL(event.context, context);
    return event;
}

static size_t length_of(unsigned label) {
    return label % 50 == 49 ? NW_MAX_RECORD : label * label % 3000;
}

static void records_arrive_in_order_through_a_full_lane(int rank) {
    enum { RECORDS = 1000 };
    nw_link *link = join(rank);
    nw_event event;
    void *room;
    for (unsigned label = 0; label < RECORDS; label++) {
        size_t len = length_of(label);
        if (rank == 1) {
            event = next(link, NW_EVENT_RECORD, label);
            CHECK(event.peer == 0 && event.len == len && has_pattern(event.payload, len, label));
            OK(nw_link_release(link));
            continue;
        }
        int in_place = label % 2, code;
        fill(row, len, label);
        while ((code = in_place ? nw_link_reserve(link, len, 1, &room)
                                : nw_link_send(link, row, len, 1, label)) == NW_AGAIN) {
            EQUAL(nw_link_poll(link, MILLISECOND, &event), NW_AGAIN);
        }
        OK(code);
        if (in_place) {
            fill(room, len, label);
            OK(nw_link_commit(link, label));
        }
    }
    nw_counts counts;
    OK(nw_link_get_counts(link, NW_RUNG_NONE, &counts));
    EQUAL(rank ? counts.received : counts.sent, RECORDS);
    if (rank == 0) {
        OK(nw_link_flush(link, 1, 7));
        OK(next(link, NW_EVENT_FLUSHED, 7).code);
    } else {
        event = next(link, NW_EVENT_LOST, 0);
        FAILS(event.code, NW_ERROR_PEER_LOST, "closed");
        EQUAL(event.peer, 0);
    }
    OK(nw_link_close(link));
}

static void get_and_put(int rank, unsigned char *exposed, nw_link *link, int rung) {
    enum { KEY, DONE, EXPOSED, GOT, PUT, FLUSHED, HALF = LARGE / 2 };
    nw_key key;
    if (rank == 0) {
        fill(exposed, HALF, 1);
        OK(nw_link_expose(link, exposed, LARGE, OPTIONS(.flags = NW_WRITABLE), EXPOSED, &key));
        OK(nw_link_send(link, key.bytes, key.len, 1, KEY));
        next(link, NW_EVENT_RECORD, DONE);
        OK(nw_link_withdraw(link, EXPOSED));
        next(link, NW_EVENT_WITHDRAWN, EXPOSED);
        CHECK(has_pattern(exposed, HALF, 1) && has_pattern(exposed + HALF, HALF, 2));
    } else {
        nw_event event = next(link, NW_EVENT_RECORD, KEY);
        memcpy(key.bytes, event.payload, key.len = event.len);
        OK(nw_link_get(link, row, HALF, 0, key.bytes, key.len, 0, NULL, GOT, NULL));
        event = next(link, NW_EVENT_TRANSFERRED, GOT);
        CHECK(event.code == NW_OK && event.rung == rung && has_pattern(row, HALF, 1));
        fill(row, HALF, 2);
        OK(nw_link_put(link, row, HALF, 0, key.bytes, key.len, HALF, NULL, PUT, NULL));
        EQUAL(next(link, NW_EVENT_TRANSFERRED, PUT).rung, rung);
        OK(nw_link_flush(link, 0, FLUSHED));
        OK(next(link, NW_EVENT_FLUSHED, FLUSHED).code);
        OK(nw_link_send(link, NULL, 0, 0, DONE));
        next(link, NW_EVENT_LOST, 0);
    }
    OK(nw_link_close(link));
}

static void plain_memory_is_got_and_put(int rank) {
    get_and_put(rank, table, join(rank), NW_RUNG_STAGED);
}

static void the_shared_heap_is_got_and_put(int rank) {
    nw_link *link = join(rank);
    nw_memory *memory;
    void *start;
    OK(nw_link_alloc(link, LARGE, &start, &memory));
    get_and_put(rank, start, link, NW_RUNG_SHARED_HEAP);
    OK(nw_free(memory));
}

// The owner never polls, so a staged get cannot end until it is cancelled.
static void a_link_connects_by_address_cancels_and_wakes(int rank) {
    (void)rank;
    nw_config *config = CONFIG(.settings = SETTINGS("rungs=staged"));
    nw_link *owner, *link;
    nw_address address;
    nw_transfer transfer;
    nw_event event;
    nw_key key;
    int64_t peer, back, limit;
    OK(nw_link_open(config, &owner));
    OK(nw_link_open(config, &link));
    OK(nw_link_get_address(owner, &address));
    OK(nw_link_connect(link, &address, &peer));
    EQUAL(next(link, NW_EVENT_CONNECTED, 0).peer, peer);
    back = next(owner, NW_EVENT_CONNECTED, 0).peer;

    struct pollfd watched = {.fd = nw_link_descriptor(link), .events = POLLIN};
    do {
        EQUAL(nw_link_poll(link, 0, &event), NW_AGAIN);
        OK(nw_link_arm(link, &limit));
    } while (limit == 0);
    OK(nw_link_send(owner, "up", 2, back, 3));
    EQUAL(poll(&watched, 1, -1), 1);
    EQUAL(next(link, NW_EVENT_RECORD, 3).len, 2);

    OK(nw_link_expose(owner, table, LARGE, NULL, 0, &key));
    FAILS(nw_link_put(link, row, 8, peer, key.bytes, key.len, 0, NULL, 1, NULL), NW_ERROR_INVALID,
          "reading only");
    OK(nw_link_get(link, row, LARGE, peer, key.bytes, key.len, 0, NULL, 1, &transfer));
    FAILS(nw_link_cancel(owner, &transfer), NW_ERROR_INVALID, "this link");
    OK(nw_link_cancel(link, &transfer));
    EQUAL(next(link, NW_EVENT_TRANSFERRED, 1).code, NW_ERROR_CANCELLED);

    OK(nw_link_disconnect(link, peer));
    EQUAL(nw_link_send(link, NULL, 0, peer, 0), NW_ERROR_PEER_LOST);
    OK(nw_link_close(link));
    OK(nw_link_close(owner));
}

int main(void) {
    RUN(records_arrive_in_order_through_a_full_lane, 2);
    RUN(plain_memory_is_got_and_put, 2);
    RUN(the_shared_heap_is_got_and_put, 2);
    RUN(a_link_connects_by_address_cancels_and_wakes, 1);
}
