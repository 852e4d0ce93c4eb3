// Names, news of peers, waiting for several operations, and receives that allocate.
#include "kit.h"

static unsigned char bytes[LARGE];
static nw_endpoint *endpoint;

static void a_client_finds_its_server_again_and_hears_of_both(int rank) {
    (void)rank;
    nw_address address;
    nw_peer_event event;
    nw_endpoint *rival;
    int64_t peer, again, earlier = -1;
    FAILS(nw_named_address(NULL, &address), NW_ERROR_INVALID, "`name` is null");
    FAILS(nw_open_named("\xff", NULL, &rival), NW_ERROR_INVALID, "UTF-8");
    OK(nw_named_address(job, &address));
    OK(nw_open(NULL, &endpoint));
    for (int life = 0; life < 2; life++) {
        EQUAL(nw_poll_peers(endpoint, 0, &event), NW_AGAIN);
        pid_t server = start_process();
        if (server == 0) {
            OK(nw_open_named(job, NULL, &endpoint));
            pause();
        }
        OK(nw_connect(endpoint, &address, &peer));
        OK(nw_connect(endpoint, &address, &again));
        CHECK(peer == again && peer != earlier);
        earlier = peer;
        FAILS(nw_open_named(job, NULL, &rival), NW_ERROR_NAME_TAKEN, "live endpoint");
        OK(nw_poll_peers(endpoint, NW_FOREVER, &event));
        CHECK(event.kind == NW_PEER_JOINED && event.peer == peer && event.code == NW_OK);
        kill(server, SIGKILL);
        exit_status(server);
        OK(nw_poll_peers(endpoint, NW_FOREVER, &event));
        CHECK(event.kind == NW_PEER_LEFT && event.peer == peer);
        FAILS(event.code, NW_ERROR_PEER_LOST, "exited");
    }
    OK(nw_close(endpoint));
}

static void waits_take_only_their_own_completions(int rank) {
    OK(nw_open(CONFIG(.job = job, .rank = rank, .ranks = 2), &endpoint));
    if (rank == 1) {
        for (int tag = 0; tag < 5; tag++) {
            if (tag == 0 || tag == 3) {
                OK(nw_barrier(endpoint, NW_FOREVER));
            }
            OK(nw_send(endpoint, "abcde", tag + 1, 0, tag, NULL, NULL));
        }
    } else {
        char words[5][4];
        const uint64_t contexts[] = {1, 4, 3, 2, 99};
        nw_completion one, all[4] = {[3].context = 77};
        for (int tag = 0; tag < 5; tag++) {
            EQUAL(nw_irecv(endpoint, words[tag], 4, 1, tag, NULL, tag, NULL), NW_PENDING);
        }
        EQUAL(nw_wait_any(endpoint, contexts, 2, MILLISECOND, &one), NW_AGAIN);
        OK(nw_barrier(endpoint, NW_FOREVER));
        OK(nw_wait_any(endpoint, contexts, 2, NW_FOREVER, &one));
        CHECK(one.context == 1 && one.status.len == 2);
        EQUAL(nw_wait_any(endpoint, contexts, 1, NW_FOREVER, &one), NW_AGAIN);
        EQUAL(nw_wait_all(endpoint, contexts + 1, 4, MILLISECOND, all), NW_AGAIN);
        OK(nw_barrier(endpoint, NW_FOREVER));
        EQUAL(nw_wait_all(endpoint, contexts + 1, 4, NW_FOREVER, all), NW_ERROR_TRUNCATED);
        CHECK(all[0].code == NW_ERROR_TRUNCATED && all[1].code == NW_OK && all[1].status.len == 4);
        CHECK(all[2].context == 2 && all[3].context == 77);
        OK(nw_wait_all(endpoint, NULL, 0, NW_FOREVER, NULL));
        FAILS(nw_wait_all(endpoint, NULL, 1, 0, NULL), NW_ERROR_INVALID, "`contexts` is null");
        OK(nw_poll(endpoint, 0, &one));
        EQUAL(one.context, 0);
        EQUAL(nw_poll(endpoint, 0, &one), NW_AGAIN);
    }
    OK(nw_close(endpoint));
}

static void a_receive_allocates_its_bytes(int rank) {
    const size_t lengths[] = {0, 9, LARGE};
    nw_status status;
    nw_memory *memory;
    void *start;
    OK(nw_open(CONFIG(.job = job, .rank = rank, .ranks = 2), &endpoint));
    for (int at = 0; at < 3; at++) {
        if (rank == 1) {
            OK(nw_send(endpoint, fill(bytes, lengths[at], at), lengths[at], 0, 0, NULL, NULL));
            continue;
        }
        FAILS(nw_recv_alloc(endpoint, &start, NULL, 1, 0, NULL, NULL), NW_ERROR_INVALID, "null");
        OK(nw_recv_alloc(endpoint, &start, &memory, NW_ANY_PEER, 0, NULL, &status));
        CHECK(status.len == lengths[at] && has_pattern(start, status.len, at));
        OK(nw_free(memory));
    }
    if (rank == 0) {
        EQUAL(nw_recv_alloc(endpoint, &start, &memory, 1, 0, NULL, NULL), NW_ERROR_PEER_LOST);
        CHECK(!start && !memory);
    }
    OK(nw_close(endpoint));
}

int main(void) {
    RUN(a_client_finds_its_server_again_and_hears_of_both, 1);
    RUN(waits_take_only_their_own_completions, 2);
    RUN(a_receive_allocates_its_bytes, 2);
}
