// Null and senseless arguments are errors that name their cause, and the handle goes on working.
#include "kit.h"

#define INVALID(call, words) FAILS(call, NW_ERROR_INVALID, words)
#define NO_ENDPOINT(call) INVALID(call, "`endpoint` is null")
#define NO_LINK(call) INVALID(call, "`link` is null")

static char byte;
static int64_t number;
static void *start;
static nw_address address;
static nw_completion completion;
static nw_counts counts;
static nw_event event;
static nw_key key;
static nw_memory *memory;
static nw_refusal refusal;
static nw_transfer transfer;

static void null_handles(int rank) {
    (void)rank;
    NO_ENDPOINT(nw_join(NULL));
    NO_ENDPOINT(nw_open(NULL, NULL));
    NO_ENDPOINT(nw_close(NULL));
    NO_ENDPOINT(nw_rank(NULL));
    NO_ENDPOINT(nw_size(NULL));
    NO_ENDPOINT(nw_get_address(NULL, &address));
    NO_ENDPOINT(nw_connect(NULL, &address, &number));
    NO_ENDPOINT(nw_disconnect(NULL, 0));
    NO_ENDPOINT(nw_peers(NULL, NULL, 0));
    NO_ENDPOINT(nw_barrier(NULL, 0));
    NO_ENDPOINT(nw_progress(NULL));
    NO_ENDPOINT(nw_descriptor(NULL));
    NO_ENDPOINT(nw_arm(NULL, &number));
    NO_ENDPOINT(nw_send(NULL, &byte, 1, 0, 0, NULL, NULL));
    NO_ENDPOINT(nw_recv(NULL, &byte, 1, 0, 0, NULL, NULL));
    NO_ENDPOINT(nw_isend(NULL, &byte, 1, 0, 0, NULL, 0, NULL));
    NO_ENDPOINT(nw_irecv(NULL, &byte, 1, 0, 0, NULL, 0, NULL));
    NO_ENDPOINT(nw_poll(NULL, 0, &completion));
    NO_ENDPOINT(nw_cancel(NULL, 0));
    NO_ENDPOINT(nw_cancel_unmatched(NULL, 0));
    NO_ENDPOINT(nw_probe(NULL, 0, 0, NULL, NULL, NULL));
    NO_ENDPOINT(nw_iprobe(NULL, 0, 0, NULL, NULL, NULL));
    NO_ENDPOINT(nw_alloc(NULL, 1, &start, &memory));
    NO_ENDPOINT(nw_alloc_device(NULL, 0, 1, &start, &memory));
    NO_ENDPOINT(nw_make_pool_exportable(NULL, 0));
    NO_ENDPOINT(nw_release_device(NULL, NULL));
    NO_ENDPOINT(nw_get_counts(NULL, 0, &counts));
    NO_ENDPOINT(nw_get_refusal(NULL, 0, &refusal));
    INVALID(nw_free(NULL), "`memory` is null");
    NO_LINK(nw_link_open(NULL, NULL));
    NO_LINK(nw_link_close(NULL));
    NO_LINK(nw_link_rank(NULL));
    NO_LINK(nw_link_size(NULL));
    NO_LINK(nw_link_get_address(NULL, &address));
    NO_LINK(nw_link_connect(NULL, &address, &number));
    NO_LINK(nw_link_disconnect(NULL, 0));
    NO_LINK(nw_link_send(NULL, &byte, 1, 0, 0));
    NO_LINK(nw_link_reserve(NULL, 1, 0, &start));
    NO_LINK(nw_link_commit(NULL, 0));
    NO_LINK(nw_link_abandon(NULL));
    NO_LINK(nw_link_poll(NULL, 0, &event));
    NO_LINK(nw_link_release(NULL));
    NO_LINK(nw_link_descriptor(NULL));
    NO_LINK(nw_link_arm(NULL, &number));
    NO_LINK(nw_link_alloc(NULL, 1, &start, &memory));
    NO_LINK(nw_link_expose(NULL, &byte, 1, NULL, 0, &key));
    NO_LINK(nw_link_withdraw(NULL, 0));
    NO_LINK(nw_link_get(NULL, &byte, 1, 0, key.bytes, 32, 0, NULL, 0, NULL));
    NO_LINK(nw_link_put(NULL, &byte, 1, 0, key.bytes, 32, 0, NULL, 0, NULL));
    NO_LINK(nw_link_cancel(NULL, &transfer));
    NO_LINK(nw_link_flush(NULL, 0, 0));
    NO_LINK(nw_link_get_counts(NULL, 0, &counts));
    NO_LINK(nw_link_get_refusal(NULL, 0, &refusal));
}

static void bad_configs(int rank) {
    (void)rank;
    nw_endpoint *endpoint = (nw_endpoint *)&byte;
    INVALID(nw_open(&(nw_config){0}, &endpoint), "nw_config.size is 0");
    CHECK(endpoint == NULL);
    INVALID(nw_open(CONFIG(.flags = 64), &endpoint), "unknown bits");
    INVALID(nw_open(CONFIG(.flags = NW_LAUNCH, .job = job), &endpoint), "NW_LAUNCH");
    INVALID(nw_open(CONFIG(.ranks = 2), &endpoint), "no job");
    INVALID(nw_open(CONFIG(.job = "\xff", .ranks = 1), &endpoint), "UTF-8");
    INVALID(nw_open(CONFIG(.job = job, .rank = 2, .ranks = 2), &endpoint), "rank");
    INVALID(nw_open(CONFIG(.settings = SETTINGS("stats")), &endpoint), "name=value");
    INVALID(nw_open(CONFIG(.settings = SETTINGS("colour=red")), &endpoint), "not a setting");
    INVALID(nw_open(CONFIG(.settings = SETTINGS("stats=off", "eager_limit=4 kilo")), &endpoint),
            "NEARWIRE_EAGER_LIMIT");
    EQUAL(nw_open(CONFIG(.job = job, .ranks = 2, .settings = SETTINGS("join_timeout=1ms")),
                  &endpoint),
          NW_ERROR_TIMED_OUT);
    nw_config defaults = NW_CONFIG_INIT;
    OK(nw_open(&defaults, &endpoint));
    OK(nw_close(endpoint));
}

static void bad_arguments_to_an_endpoint(int rank) {
    (void)rank;
    nw_endpoint *it;
    nw_status status = {.len = 5};
    OK(nw_open(NULL, &it));
    INVALID(nw_get_address(it, NULL), "`address`");
    INVALID(nw_connect(it, NULL, &number), "`address`");
    INVALID(nw_connect(it, &address, NULL), "`peer`");
    CHECK(nw_connect(it, &address, &number) < 0);
    INVALID(nw_peers(it, NULL, 1), "`peers`");
    INVALID(nw_arm(it, NULL), "`timeout_ns`");
    INVALID(nw_poll(it, 0, NULL), "`completion`");
    INVALID(nw_alloc(it, 1, NULL, &memory), "`start`");
    INVALID(nw_alloc(it, 1, &start, NULL), "`memory`");
    CHECK(nw_alloc(it, SIZE_MAX, &start, &memory) < 0 && !start && !memory);
    INVALID(nw_get_counts(it, 0, NULL), "`counts`");
    INVALID(nw_get_counts(it, 99, &counts), "no rung 99");
    INVALID(nw_get_refusal(it, 0, NULL), "`refusal`");
    INVALID(nw_disconnect(it, -5), "no peer -5");
    INVALID(nw_send(it, &byte, 1, NW_ANY_PEER, 0, NULL, &status), "no peer -1");
    CHECK(status.len == 0 && status.peer == NW_ANY_PEER && status.rung == NW_RUNG_NONE);
    INVALID(nw_send(it, &byte, 1, INT64_MAX, 0, NULL, NULL), "9223372036854775807");
    INVALID(nw_recv(it, &byte, 1, -2, 0, NULL, NULL), "no peer -2");
    FAILS(nw_send(it, NULL, 1, 0, 0, NULL, NULL), NW_ERROR_BAD_BUFFER, "no buffer");
    FAILS(nw_irecv(it, NULL, 1, 0, 0, NULL, 0, NULL), NW_ERROR_BAD_BUFFER, "no buffer");
    FAILS(nw_send(it, &byte, SIZE_MAX, 0, 0, OPTIONS(.flags = NW_HOST), NULL), NW_ERROR_BAD_BUFFER,
          "no buffer");
    EQUAL(nw_send(it, &byte, 1, 0, 0, OPTIONS(.flags = NW_GPU), NULL), NW_ERROR_BAD_BUFFER);
    FAILS(nw_recv(it, &byte, 1, 0, 0, NULL, NULL), NW_ERROR_BAD_BUFFER, "stated to be GPU memory");
    INVALID(nw_send(it, &byte, 1, 0, 0, OPTIONS(.flags = NW_HOST | NW_GPU), NULL), "both");
    INVALID(nw_send(it, &byte, 1, 0, 0, OPTIONS(.flags = 1u << 31), NULL), "flags");
    INVALID(nw_send(it, &byte, 1, 0, 0, OPTIONS(.stream = &byte), NULL), "NW_AFTER_STREAM");
    INVALID(nw_send(it, &byte, 1, 0, 0, &(nw_options){0}, NULL), "nw_options.size is 0");
    INVALID(nw_recv(it, &byte, 1, 0, 0, OPTIONS(.claim = &(nw_claim){{0}}), NULL), "claim");

    // This process has not initialised a GPU driver, whether or not the machine has one.
    CHECK(nw_alloc_device(it, 0, 8, &start, &memory) < 0 && !start && !memory);
    CHECK(nw_make_pool_exportable(it, 0) < 0);
    OK(nw_release_device(it, NULL));

    struct {
        nw_options known;
        uint64_t later;
    } newer = {.known = {.size = sizeof newer}, .later = 1};
    INVALID(nw_send(it, "x", 1, 0, 0, &newer.known, NULL), "newer nearwire");
    newer.later = 0;
    OK(nw_send(it, "y", 1, 0, 0, &newer.known, NULL));
    OK(nw_recv(it, &byte, 1, 0, 0, OPTIONS(.flags = NW_AFTER_STREAM), NULL));
    EQUAL(byte, 'y');
    OK(nw_close(it));
}

static void bad_arguments_to_a_link(int rank) {
    (void)rank;
    nw_link *it;
    OK(nw_link_open(NULL, &it));
    INVALID(nw_link_poll(it, 0, NULL), "`event`");
    INVALID(nw_link_reserve(it, 1, 0, NULL), "`room`");
    INVALID(nw_link_commit(it, 0), "no record is reserved");
    FAILS(nw_link_send(it, NULL, 1, 0, 0), NW_ERROR_BAD_BUFFER, "no buffer");
    FAILS(nw_link_reserve(it, NW_MAX_RECORD + 1, 0, &start), NW_ERROR_LIMIT, "65537");
    EQUAL(nw_link_reserve(it, SIZE_MAX, 0, &start), NW_ERROR_LIMIT);
    INVALID(nw_link_expose(it, &byte, 1, NULL, 0, NULL), "`key`");
    INVALID(nw_link_withdraw(it, 3), "context 3");
    OK(nw_link_expose(it, &byte, 1, NULL, 3, &key));
    INVALID(nw_link_expose(it, &byte, 1, NULL, 3, &key), "already exposed");
    INVALID(nw_link_get(it, &number, 1, 0, key.bytes, 3, 0, NULL, 0, NULL), "not the key");
    INVALID(nw_link_get(it, &number, 2, 0, key.bytes, key.len, 0, NULL, 0, NULL), "run past");
    CHECK(nw_link_get(it, &number, 1, 0, NULL, key.len, 0, NULL, 0, NULL) < 0);
    INVALID(nw_link_cancel(it, NULL), "`transfer`");
    INVALID(nw_link_cancel(it, &transfer), "this link");
    EQUAL(nw_link_get_refusal(it, SIZE_MAX, &refusal), NW_AGAIN);

    OK(nw_link_reserve(it, 1, 0, &start));
    INVALID(nw_link_poll(it, 0, &event), "commit or abandon");
    OK(nw_link_abandon(it));
    EQUAL(nw_link_poll(it, 0, &event), NW_AGAIN);
    OK(nw_link_reserve(it, 1, 0, &start));
    OK(nw_link_close(it));
}

int main(void) {
    RUN(null_handles, 1);
    RUN(bad_configs, 1);
    RUN(bad_arguments_to_an_endpoint, 1);
    RUN(bad_arguments_to_a_link, 1);
}
