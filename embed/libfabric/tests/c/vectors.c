/* I/O vectors whose pieces lie out of order, with guard bytes around each. */
#include "rig.h"

enum { PIECES = 8, GAP = 13, GUARD = 0x5a };

typedef struct {
    char *block;
    size_t span;
    struct iovec iov[PIECES];
} vector;

/* Room for `len` bytes, cut in other places on each rank, with the first `filled` of a pattern. */
static vector cut(size_t len, size_t filled, unsigned seed) {
    vector it = {.span = len + (PIECES + 1) * GAP};
    it.block = memset(malloc(it.span), GUARD, it.span);
    char *whole = pattern(len, seed), *end = it.block + it.span;
    for (size_t at = 0, from = 0; at < PIECES; from += it.iov[at++].iov_len) {
        size_t piece = at == PIECES - 1 ? len - from : len / PIECES - rank * 3;
        end -= GAP + piece;
        it.iov[at] = (struct iovec){end, piece};
        if (from < filled) {
            memcpy(end, whole + from, filled - from < piece ? filled - from : piece);
        }
    }
    free(whole);
    return it;
}

static void expect(vector found, size_t len, size_t filled, unsigned seed) {
    vector wanted = cut(len, filled, seed);
    OK(memcmp(found.block, wanted.block, found.span));
    free(wanted.block);
    free(found.block);
}

/* Rank 0 moves six messages to rank 1: two that fit, one too short, one too long, a write, and the
 * answer to a read. */
static void move_vectors(size_t len) {
    start();
    for (unsigned turn = 0; turn < 4; turn++) {
        size_t sent = turn == 2 ? len - 31 : turn == 3 ? len + 31 : len;
        vector it = rank ? cut(len, 0, 0) : cut(sent, sent, turn);
        if (rank == 0) {
            OK(turn ? fi_tsendv(ep, it.iov, NULL, PIECES, peer, 5, ID(1)) : fi_sendv(ep, it.iov, NULL, PIECES, peer, ID(1)));
            done(1);
            continue;
        }
        OK(turn ? fi_trecvv(ep, it.iov, NULL, PIECES, peer, 5, 0, ID(1)) : fi_recvv(ep, it.iov, NULL, PIECES, peer, ID(1)));
        if (sent > len) {
            failure found = failed(1, FI_ETRUNC);
            CHECK(found.len == len && found.olen == 31);
        } else {
            entry found = done(1);
            CHECK(found.len == sent && found.buf == it.iov[0].iov_base);
        }
        expect(it, len, sent, turn);
    }
    char *window = rank ? blank(len) : pattern(len, 8);
    vector it = cut(len, rank ? 0 : len, 7);
    struct fid_mr *mr;
    OK(fi_mr_reg(domain, window, len, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
    meet();
    OK((rank ? fi_readv : fi_writev)(ep, it.iov, NULL, PIECES, peer, 0, 1, ID(2)));
    done(2);
    meet();
    expect(it, len, len, rank ? 8 : 7);
    CHECK(matches(window, len, rank ? 7 : 8) && (rank == 0 || !window[len]));
    OK(fi_close(&mr->fid));
}

CASE(short_vectors) { move_vectors(200); }

CASE(long_vectors) { move_vectors(LARGE); }

/* Each is overwritten as soon as its call has returned, and before its peer looks. */
CASE(injected_vectors) {
    enum { LEN = 200 };
    start();
    char *window = blank(LEN), word;
    struct fid_mr *mr;
    OK(fi_mr_reg(domain, window, LEN, FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
    meet();
    vector it = cut(LEN, rank ? 0 : LEN, 1), written = cut(LEN, LEN, 2);
    struct fi_msg_tagged msg = {it.iov, NULL, PIECES, peer, 5, 0, ID(1), 0};
    struct fi_msg_rma write = {written.iov, NULL, PIECES, peer, &(struct fi_rma_iov){0, LEN, 1}, 1, ID(1), 0};
    if (rank == 0) {
        OK(fi_tsendmsg(ep, &msg, FI_INJECT | FI_MATCH_COMPLETE));
        OK(fi_writemsg(ep, &write, FI_INJECT));
        memset(it.block, 0, it.span);
        memset(written.block, 0, written.span);
    }
    swap(&word, 1);
    if (rank == 0) {
        done(1);
    } else {
        OK(fi_trecvmsg(ep, &msg, 0));
    }
    done(1);
    meet();
    if (rank == 1) {
        expect(it, LEN, LEN, 1);
        CHECK(matches(window, LEN, 2));
    }
    OK(fi_close(&mr->fid));
}

CASE(wrong_vectors) {
    start();
    char bytes[] = "abcdefg";
    struct iovec twice[] = {{bytes, 4}, {bytes + 2, 4}};
    struct fid_mr *mr;
    OK(fi_mr_reg(domain, "stuvwxyz", 8, FI_REMOTE_READ, 0, 1, 0, &mr, NULL));
    meet();
    EQUAL(fi_sendv(ep, (struct iovec[]){{bytes, 1}, {bytes, -1}}, NULL, 2, peer, ID(1)), -FI_EINVAL);
    EQUAL(fi_recvmsg(ep, &(struct fi_msg){twice, NULL, 2, peer}, FI_MULTI_RECV), -FI_EINVAL);
    OK(fi_sendv(ep, (struct iovec[]){{bytes, 1}, {NULL, 1}}, NULL, 2, peer, ID(1)));
    failed(1, FI_EFAULT);
    OK(fi_readv(ep, twice, NULL, 2, peer, 0, 1, ID(2)));
    failed(2, FI_EINVAL);
    OK(fi_trecvv(ep, twice, NULL, 2, peer, 5, 0, ID(3)));
    failed(3, FI_EINVAL);
    OK(fi_tsendv(ep, twice, NULL, 2, peer, 5, ID(4)));
    done(4);
    char *found = blank(8);
    OK(fi_trecv(ep, found, 8, NULL, peer, 5, 0, ID(5)));
    done(5);
    CHECK(!strcmp(bytes, "abcdefg") && !strcmp(found, "abcdcdef"));
    meet();
    OK(fi_close(&mr->fid));
}
