// Strided arrays and lists of pieces, between processes.
#include "kit.h"

#include <sys/mman.h>

enum { GUARD = 0xee, ROWS = 4096, PITCH = 256, WIDTH = 24, LEN = ROWS * WIDTH };
enum { STRIDED, REVERSED, PIECES, FORMS };

static unsigned char matrix[ROWS * PITCH], wanted[sizeof matrix];

// Where each form puts a byte of the message, in the matrix.
static size_t place(int form, size_t at) {
    switch (form) {
    case STRIDED:
        return at / WIDTH * PITCH + at % WIDTH / 8 * 16 + at % 8;
    case REVERSED:
        return (ROWS - 1 - at / WIDTH) * PITCH + at % WIDTH;
    default:
        return at < 5 ? 900000 + at : at < 50000 ? at + 3 : at + 100;
    }
}

static unsigned char *start_of(int form) { return matrix + place(form, 0); }

static nw_layout *make(int form) {
    nw_layout *layout;
    size_t len;
    if (form == STRIDED) {
        OK(nw_layout_strided(8, 2, (size_t[]){ROWS, 3}, (ptrdiff_t[]){PITCH, 16}, &layout));
    } else if (form == REVERSED) {
        OK(nw_layout_strided(1, 2, (size_t[]){ROWS, WIDTH}, (ptrdiff_t[]){-PITCH, 1}, &layout));
    } else {
        nw_piece pieces[] = {{0, 5}, {8 - 900000, 49995}, {7, 0}, {50100 - 900000, LEN - 50000}};
        OK(nw_layout_pieces(pieces, 4, &layout));
    }
    OK(nw_layout_len(layout, &len));
    EQUAL(len, LEN);
    return layout;
}

// Guards, with the start of a message among them.
static void *lay_out(unsigned char *bytes, int form, size_t len, unsigned seed) {
    memset(bytes, GUARD, sizeof matrix);
    for (size_t at = 0; at < len; at++) {
        bytes[place(form, at)] = byte_at(at, seed);
    }
    return bytes;
}

static int holds(int form, size_t len, unsigned seed) {
    return !memcmp(matrix, lay_out(wanted, form, len, seed), sizeof matrix);
}

static nw_endpoint *join(int rank) {
    nw_endpoint *endpoint;
    OK(nw_open(CONFIG(.job = job, .rank = rank, .ranks = 2), &endpoint));
    return endpoint;
}

static int finish(nw_endpoint *endpoint, int code, nw_status *status) {
    nw_completion completion;
    if (code != NW_PENDING) {
        return code;
    }
    OK(nw_poll(endpoint, NW_FOREVER, &completion));
    *status = completion.status;
    return completion.code;
}

static void every_pair_of_layouts_meets(int rank) {
    nw_endpoint *it = join(rank);
    const size_t lens[] = {0, 13, 5001, LEN};
    nw_status status;
    for (unsigned turn = 0; turn < FORMS * FORMS * 8; turn++) {
        int form = rank ? turn / 8 % FORMS : turn / 8 / FORMS, blocks = turn & 4, code;
        size_t len = lens[turn % 4];
        nw_layout *layout = make(form);
        nw_options *options = OPTIONS(.layout = layout, .flags = turn % 3 ? 0 : NW_HOST);
        lay_out(matrix, form, rank ? 0 : LEN, turn);
        if (rank == 0) {
            code = blocks ? nw_send(it, start_of(form), len, 1, 0, options, &status)
                          : nw_isend(it, start_of(form), len, 1, 0, options, 0, &status);
        } else {
            code = blocks ? nw_recv(it, start_of(form), LEN, 0, 0, options, &status)
                          : nw_irecv(it, start_of(form), LEN, 0, 0, options, 0, &status);
        }
        OK(finish(it, code, &status));
        CHECK(status.len == len && holds(form, rank ? len : LEN, turn));
        OK(nw_layout_free(layout));
    }
    OK(nw_close(it));
}

static void a_short_target_gets_what_fits(int rank) {
    nw_endpoint *it = join(rank);
    nw_layout *layout = make(REVERSED);
    nw_status status;
    for (size_t len = 100; len < LEN; len *= 30) {
        if (rank == 0) {
            OK(nw_send(it, fill(matrix, len, 1), len, 1, 0, NULL, NULL));
            continue;
        }
        memset(matrix, GUARD, sizeof matrix);
        EQUAL(nw_recv(it, start_of(REVERSED), len - 31, 0, 0, OPTIONS(.layout = layout), &status),
              NW_ERROR_TRUNCATED);
        CHECK(status.len == len && holds(REVERSED, len - 31, 1));
    }
    OK(nw_layout_free(layout));
    OK(nw_close(it));
}

static nw_event next(nw_link *link, int kind) {
    nw_event event;
    int code;
    while ((code = nw_link_poll(link, NW_FOREVER, &event)) == NW_AGAIN) {
    }
    OK(code);
    EQUAL(event.kind, kind);
    OK(event.code);
    return event;
}

static void a_link_gets_and_puts_at_offsets_of_the_message(int rank) {
    enum { OFFSET = 1001, PART = LEN - OFFSET };
    int form = rank ? REVERSED : STRIDED;
    nw_layout *layout = make(form);
    nw_options *options = OPTIONS(.layout = layout, .flags = rank ? 0 : NW_WRITABLE);
    nw_link *link;
    nw_key key;
    OK(nw_link_open(CONFIG(.job = job, .rank = rank, .ranks = 2), &link));
    lay_out(matrix, form, rank ? 0 : LEN, 1);
    if (rank == 0) {
        OK(nw_link_expose(link, start_of(form), LEN, options, 0, &key));
        OK(nw_link_send(link, key.bytes, key.len, 1, 0));
        next(link, NW_EVENT_RECORD);
        OK(nw_link_withdraw(link, 0));
        next(link, NW_EVENT_WITHDRAWN);
        lay_out(wanted, form, OFFSET, 1);
        for (size_t at = 0; at < PART; at++) {
            wanted[place(form, OFFSET + at)] = byte_at(at, 1);
        }
        OK(memcmp(matrix, wanted, sizeof matrix));
        OK(nw_link_send(link, NULL, 0, 1, 0));
    } else {
        nw_event event = next(link, NW_EVENT_RECORD);
        memcpy(key.bytes, event.payload, key.len = event.len);
        OK(nw_link_get(link, start_of(form), LEN, 0, key.bytes, key.len, 0, options, 0, NULL));
        next(link, NW_EVENT_TRANSFERRED);
        CHECK(holds(form, LEN, 1));
        OK(nw_link_put(link, start_of(form), PART, 0, key.bytes, key.len, OFFSET, options, 0, NULL));
        next(link, NW_EVENT_TRANSFERRED);
        OK(nw_link_flush(link, 0, 0));
        next(link, NW_EVENT_FLUSHED);
        OK(nw_link_send(link, NULL, 0, 0, 0));
        next(link, NW_EVENT_RECORD);
    }
    OK(nw_link_close(link));
    OK(nw_layout_free(layout));
}

#define INVALID(call, words) FAILS(call, NW_ERROR_INVALID, words)

static void senseless_layouts_are_not_made(int rank) {
    (void)rank;
    size_t shape[] = {2, 2, 2, 2, 2, 2, 2, 2, 2}, len;
    ptrdiff_t strides[] = {19683, 6561, 2187, 729, 243, 81, 27, 9, 3};
    nw_layout *layout;
    OK(nw_layout_strided(1, 8, shape, strides, &layout));
    INVALID(nw_layout_len(layout, NULL), "`len`");
    OK(nw_layout_free(layout));
    INVALID(nw_layout_strided(1, 9, shape, strides, &layout), "9 dimensions");
    CHECK(!layout);
    INVALID(nw_layout_strided(8, 1, (size_t[]){SIZE_MAX / 4}, strides, &layout), "overflows");
    INVALID(nw_layout_strided(8, 1, shape, (ptrdiff_t[]){PTRDIFF_MIN}, &layout), "overflows");
    INVALID(nw_layout_pieces((nw_piece[]){{PTRDIFF_MAX, 2}}, 1, &layout), "overflows");
    INVALID(nw_layout_strided(1, 1, NULL, strides, &layout), "`shape`");
    INVALID(nw_layout_strided(1, 1, shape, NULL, &layout), "`strides`");
    INVALID(nw_layout_strided(1, 1, shape, strides, NULL), "`layout`");
    INVALID(nw_layout_pieces(NULL, 1, &layout), "`pieces`");
    EQUAL(nw_layout_strided(1, SIZE_MAX, shape, strides, &layout), NW_ERROR_BAD_BUFFER);
    INVALID(nw_layout_len(NULL, &len), "`layout`");
    INVALID(nw_layout_free(NULL), "`layout`");
}

static void misused_layouts_move_no_byte(int rank) {
    (void)rank;
    nw_endpoint *it;
    nw_link *link;
    nw_key key;
    nw_layout *thrice, *far, *pieces = make(PIECES);
    char bytes[] = "abcdefg";
    OK(nw_open(NULL, &it));
    OK(nw_link_open(NULL, &link));
    OK(nw_layout_strided(2, 1, (size_t[]){3}, (ptrdiff_t[]){0}, &thrice));
    OK(nw_layout_pieces((nw_piece[]){{PTRDIFF_MAX - 8, 8}}, 1, &far));
    nw_options *options = OPTIONS(.layout = thrice);
    INVALID(nw_send(it, "xy", 7, 0, 0, options, NULL), "only 6 bytes");
    FAILS(nw_send(it, NULL, 8, 0, 0, OPTIONS(.layout = pieces), NULL), NW_ERROR_BAD_BUFFER,
          "no buffer");
    FAILS(nw_send(it, bytes, 8, 0, 0, OPTIONS(.layout = far, .flags = NW_HOST), NULL),
          NW_ERROR_BAD_BUFFER, "no buffer");
    OK(nw_send(it, "xy", 6, 0, 0, options, NULL));
    INVALID(nw_recv(it, bytes, 6, 0, 0, options, NULL), "overlaps itself");
    INVALID(nw_link_expose(link, bytes, 6, OPTIONS(.layout = thrice, .flags = NW_WRITABLE), 0, &key),
            "overlaps itself");
    OK(strcmp(bytes, "abcdefg"));
    OK(nw_recv(it, bytes, 6, 0, 0, NULL, NULL));
    OK(strcmp(bytes, "xyxyxyg"));
    OK(nw_link_close(link));
    OK(nw_close(it));
}

// They end at a page that cannot be read, so a look at a later field is a crash.
static void the_options_of_the_first_release_still_work(int rank) {
    struct first {
        uint32_t size, flags, space, data;
        uint64_t ignore;
        int64_t timeout_ns;
        void *stream;
        const nw_claim *claim;
    } *old;
    size_t page = getpagesize();
    char *pages = mmap(NULL, 2 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    OK(mprotect(pages + page, page, PROT_NONE));
    old = (struct first *)(pages + page) - 1;
    *old = (struct first){.size = sizeof *old, .flags = NW_HOST, .space = 3, .data = 77};
    nw_endpoint *it = join(rank);
    nw_status status;
    nw_claim claim;
    if (rank == 0) {
        OK(nw_send(it, fill(matrix, LEN, 1), LEN, 1, 5, (nw_options *)old, NULL));
    } else {
        OK(nw_probe(it, 0, 5, (nw_options *)old, &claim, NULL));
        old->claim = &claim;
        OK(nw_recv(it, matrix, LEN, 0, 6, (nw_options *)old, &status));
        CHECK(status.data == 77 && has_pattern(matrix, LEN, 1));
    }
    old->size = sizeof *old + 4;
    INVALID(nw_send(it, matrix, 1, 0, 0, (nw_options *)old, NULL), "nw_options.size is 52");
    OK(nw_close(it));
}

int main(void) {
    RUN(every_pair_of_layouts_meets, 2);
    RUN(a_short_target_gets_what_fits, 2);
    RUN(a_link_gets_and_puts_at_offsets_of_the_message, 2);
    RUN(senseless_layouts_are_not_made, 1);
    RUN(misused_layouts_move_no_byte, 1);
    RUN(the_options_of_the_first_release_still_work, 2);
}
