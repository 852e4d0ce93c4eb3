// Channels, on the simulated GPU driver. channels.cu has streams and graphs, for a real card.
#include "kit.h"

#include <stdbool.h>

void *nearwire_sim_upload(const void *bytes, size_t len);
bool nearwire_sim_read(const void *address, void *bytes, size_t len);

#define CHOICES(...) (&(nw_channel_config){.size = sizeof(nw_channel_config), __VA_ARGS__})
#define PATIENCE (60000LL * MILLISECOND)
enum { LEN = 100000 };

static nw_endpoint *it;
static nw_group *group;
static nw_channel *channel;
static unsigned char bytes[LEN], *source, *target;

// The source has the pattern of the rank.
static void join(int rank, int ranks) {
    CHECK(target = nearwire_sim_upload(bytes, LEN));
    CHECK(source = nearwire_sim_upload(fill(bytes, LEN, rank), LEN));
    OK(nw_open(CONFIG(.job = job, .rank = rank, .ranks = ranks), &it));
    OK(nw_group_form(it, NULL, 0, PATIENCE, &group));
}

static void leave(void) {
    OK(nw_group_free(group));
    OK(nw_barrier(it, NW_FOREVER));
    OK(nw_close(it));
}

static const unsigned char *received(void) {
    OK(nw_channel_synchronize(channel, NULL, PATIENCE));
    CHECK(nearwire_sim_read(target, bytes, LEN));
    return bytes;
}

static void every_rung_carries_every_call(int rank) {
    static const char *const names[] = {"none", "device-slots", "host-slots", "blocking", "none"};
    int up = (rank + 1) % 3, down = (rank + 2) % 3;
    join(rank, 3);
    for (int rung = NW_CHANNEL_DEVICE_SLOTS; rung <= NW_CHANNEL_BLOCKING; rung++) {
        OK(nw_channel_open(
            it, group, CHOICES(.highest = rank == 1 ? rung : 0, .flags = NW_CHANNEL_USE_GPU), &channel));
        EQUAL(nw_channel_rung(channel), rung);
        for (int other = 0; other < 5; other++) {
            const char *why = nw_channel_passed_over(channel, other);
            CHECK(other > 0 && other < rung ? !!strstr(why, "rank 1: it is switched off") : !*why);
            CHECK(!strcmp(nw_channel_rung_name(other), names[other]));
        }

        nw_channel_message sends[100] = {{NULL, 9, NW_NO_PEER, NULL}, {source, LEN, up, NULL}};
        nw_channel_message recvs[100] = {{target, LEN, down, NULL}};
        OK(nw_channel_exchange(channel, sends, 2, recvs, 1, NULL));
        CHECK(has_pattern(received(), LEN, down));

        for (int at = 0; at < 100; at++) {
            sends[at] = (nw_channel_message){source + at * 7, 7, down, NULL};
            recvs[at] = (nw_channel_message){target + at * 7, 7, up, NULL};
        }
        OK(nw_channel_exchange(channel, sends, 100, recvs, 100, NULL));
        CHECK(has_pattern(received(), 700, up));

        // Down a chain, with the first 50 of a column's 60 items.
        nw_layout *column;
        OK(nw_layout_strided(2, 1, (size_t[]){60}, (ptrdiff_t[]){64}, &column));
        OK(nw_channel_recv(channel, target, 100, rank > 0 ? down : NW_NO_PEER, NULL, NULL));
        OK(nw_channel_send(channel, source, 100, rank < 2 ? up : NW_NO_PEER, column, NULL));
        OK(nw_layout_free(column));
        received();
        for (int at = 0; at < 100 && rank > 0; at++) {
            EQUAL(bytes[at], byte_at(at / 2 * 64 + at % 2, down));
        }
        OK(nw_channel_check(channel));
        OK(nw_channel_close(channel));
    }
    leave();
}

static void one_ranks_bad_config_fails_the_opening_on_all(int rank) {
    const struct {
        const nw_channel_config *config;
        const char *words;
    } cases[] = {
        {&(nw_channel_config){0}, "nw_channel_config.size is 0"},
        {CHOICES(.flags = 2), "flags"},
        {CHOICES(.gpu = 1), "NW_CHANNEL_USE_GPU"},
        {CHOICES(.highest = 4), "highest is 4"},
        {CHOICES(.peer_count = 1), "peers` is null"},
        {CHOICES(.peers = (int64_t[]){-1}, .peer_count = 1), "no peer -1"},
        {CHOICES(.peers = (int64_t[]){2}, .peer_count = 1), "no rank 2"},
    };
    join(rank, 2);
    for (size_t at = 0; at < sizeof cases / sizeof *cases; at++) {
        FAILS(nw_channel_open(it, group, rank ? cases[at].config : NULL, &channel),
              NW_ERROR_INVALID, cases[at].words);
        CHECK(!channel && (rank == 1 || strstr(LAST_ERROR, "on rank 1")));
    }
    FAILS(nw_channel_open(it, group, NULL, rank ? NULL : &channel), NW_ERROR_INVALID, "`channel`");
    FAILS(nw_channel_open(it, group, CHOICES(.memory = 1), &channel), NW_ERROR_LIMIT, "leaves 1");
    FAILS(nw_channel_open(it, NULL, NULL, &channel), NW_ERROR_INVALID, "`group` is null");
    CHECK(nw_channel_check(NULL) < 0 && nw_channel_close(NULL) < 0 &&
          !*nw_channel_passed_over(NULL, 1));
    OK(nw_barrier(it, NW_FOREVER));
    if (rank == 0) {
        FAILS(nw_channel_open(it, group, CHOICES(.timeout_ns = MILLISECOND), &channel),
              NW_ERROR_TIMED_OUT, "[1]");
    }
    leave();
}

// Rank 0 waits for a message, and rank 1 makes a call that fails in its place.
#define FAILS_ON_BOTH(call, code, words)                                                           \
    do {                                                                                           \
        OK(nw_channel_open(it, group, NULL, &channel));                                            \
        OK(nw_channel_recv(channel, target, 8, rank == 0 ? 1 : NW_NO_PEER, NULL, NULL));           \
        OK(nw_barrier(it, NW_FOREVER));                                                            \
        FAILS(rank == 0 ? nw_channel_synchronize(channel, NULL, PATIENCE) : (call), code, words);  \
        FAILS(nw_channel_check(channel), code, words);                                             \
        OK(nw_channel_close(channel));                                                             \
    } while (0)

static int then_wait(int code, int64_t timeout_ns) {
    OK(code);
    return nw_channel_synchronize(channel, NULL, timeout_ns);
}

static void a_bad_call_fails_the_channel_on_all(int rank) {
    nw_layout *layout;
    join(rank, 2);
    OK(nw_layout_strided(1, 1, (size_t[]){4}, (ptrdiff_t[]){2}, &layout));
    FAILS_ON_BOTH(nw_channel_exchange(channel, NULL, 1, NULL, 0, NULL), NW_ERROR_INVALID,
                  "`sends` is null");
    FAILS_ON_BOTH(nw_channel_send(channel, source, 8, NW_ANY_PEER, NULL, NULL), NW_ERROR_INVALID,
                  "no rank -1");
    FAILS_ON_BOTH(nw_channel_send(channel, source, 8, 2, NULL, NULL), NW_ERROR_INVALID,
                  "only 2 ranks");
    FAILS_ON_BOTH(nw_channel_send(channel, source, 8, 0, layout, NULL), NW_ERROR_INVALID,
                  "only 4 bytes");
    FAILS_ON_BOTH(nw_channel_send(channel, NULL, 8, 0, NULL, NULL), NW_ERROR_BAD_BUFFER, "rank 1");
    FAILS_ON_BOTH(nw_channel_send(channel, bytes, 8, 0, NULL, NULL), NW_ERROR_BAD_BUFFER,
                  "host memory");
    FAILS_ON_BOTH(then_wait(nw_channel_abort(channel), PATIENCE), NW_ERROR_CANCELLED, "aborted");
    FAILS_ON_BOTH(then_wait(nw_channel_recv(channel, target, 8, 0, NULL, NULL), MILLISECOND),
                  NW_ERROR_TIMED_OUT, "rank 1 gave up");
    OK(nw_channel_open(it, group, CHOICES(.call_timeout_ns = 50 * MILLISECOND), &channel));
    if (rank == 0) {
        FAILS(then_wait(nw_channel_recv(channel, target, 8, 1, NULL, NULL), NW_FOREVER),
              NW_ERROR_TIMED_OUT, "rank 0");
    }
    OK(nw_barrier(it, NW_FOREVER));
    FAILS(nw_channel_check(channel), NW_ERROR_TIMED_OUT, "rank 0");
    OK(nw_channel_close(channel));
    leave();
}

static void a_channel_outlives_its_group_a_fork_and_its_endpoint(int rank) {
    join(rank, 1);
    OK(nw_channel_open(it, group, NULL, &channel));
    OK(nw_group_free(group));
    pid_t child = start_process();
    if (child == 0) {
        FAILS(nw_channel_send(channel, source, 8, 0, NULL, NULL), NW_ERROR_FORKED, "fork");
        FAILS(nw_channel_send(channel, source, 8, -1, NULL, NULL), NW_ERROR_FORKED, "fork");
        OK(nw_channel_abort(channel));
        OK(nw_channel_close(channel));
        exit(0);
    }
    EQUAL(exit_status(child), 0);
    OK(nw_channel_exchange(channel, &(nw_channel_message){source, LEN, 0, NULL}, 1,
                           &(nw_channel_message){target, LEN, 0, NULL}, 1, NULL));
    CHECK(has_pattern(received(), LEN, 0));
    OK(nw_close(it));
    FAILS(nw_channel_check(channel), NW_ERROR_WITHDRAWN, "closed");
    OK(nw_channel_close(channel));
}

int main(void) {
    RUN(every_rung_carries_every_call, 3);
    RUN(one_ranks_bad_config_fails_the_opening_on_all, 2);
    RUN(a_bad_call_fails_the_channel_on_all, 2);
    RUN(a_channel_outlives_its_group_a_fork_and_its_endpoint, 1);
}
