/* Reads and writes. Rank 1 is the target, and only makes progress. */
#include "rig.h"

static struct fid_mr *region(void *bytes, size_t len, uint64_t access, uint64_t key) {
    struct fid_mr *mr;
    OK(fi_mr_reg(domain, bytes, len, access, 0, key, 0, &mr, NULL));
    return mr;
}

static void read_and_write(int by_address) {
    start();
    char *window = blank(LARGE + 10), *source = pattern(LARGE, 3);
    struct fid_mr *mr = region(window, LARGE + 10, FI_REMOTE_READ | FI_REMOTE_WRITE, 7);
    uint64_t far[] = {10 + (by_address ? (size_t)window : 0), fi_mr_key(mr)};
    swap(far, sizeof far);
    for (size_t len = 0; len <= LARGE; len = len ? len * 50 : 1) {
        if (rank == 0) {
            char *back = blank(len);
            OK(fi_write(ep, source, len, NULL, peer, far[0], far[1], ID(1)));
            EQUAL(done(1).flags, FI_RMA | FI_WRITE);
            OK(fi_read(ep, back, len, NULL, peer, far[0], far[1], ID(2)));
            EQUAL(done(2).flags, FI_RMA | FI_READ);
            CHECK(matches(back, len, 3) && !back[len]);
        }
        meet();
        CHECK(rank == 0 || (!window[9] && matches(window + 10, len, 3) && !window[10 + len]));
        meet();
    }
    if (rank == 0) {
        char head[3] = "", tail[5] = "";
        OK(fi_writev(ep, (struct iovec[]){{"abcd", 4}, {"ef", 3}}, NULL, 2, peer, far[0], far[1], ID(3)));
        done(3);
        struct fi_msg_rma msg = {(struct iovec[]){{head, 2}, {tail, 5}}, NULL, 2, peer, &(struct fi_rma_iov){far[0], 7, far[1]}, 1, ID(4), 0};
        OK(fi_readmsg(ep, &msg, 0));
        done(4);
        CHECK(!strcmp(head, "ab") && !strcmp(tail, "cdef"));
        OK(fi_writedata(ep, "data", 5, NULL, 99, peer, far[0], far[1], ID(5)));
        done(5);
    } else {
        entry found = done(0);
        EQUAL(found.flags, FI_RMA | FI_REMOTE_WRITE | FI_REMOTE_CQ_DATA);
        CHECK(found.data == 99 && !strcmp(window + 10, "data"));
    }
    meet();
    OK(fi_close(&mr->fid));
}

CASE(rma_by_offset) { read_and_write(0); }

CASE(rma_by_address) {
    hints->domain_attr->mr_mode = FI_MR_BASIC;
    read_and_write(1);
}

/* More writes than may be pending, with only a counter to say that they have landed. */
CASE(rma_counted) {
    enum { COUNT = 10000 };
    start();
    struct fid_cntr *cntr;
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &cntr, NULL));
    OK(fi_ep_bind(ep, &cntr->fid, FI_READ | FI_WRITE));
    static int window[COUNT];
    struct fid_mr *mr = region(window, sizeof window, FI_REMOTE_WRITE, 1);
    meet();
    for (int at = 0; rank == 0 && at < COUNT; at++) {
        RETRY(fi_inject_write(ep, &at, sizeof at, peer, at * sizeof at, 1));
    }
    OK(fi_cntr_wait(cntr, rank ? 0 : COUNT, -1));
    meet();
    for (int at = 0; rank == 1 && at < COUNT; at++) {
        EQUAL(window[at], at);
    }
    close_endpoint();
    OK(fi_close(&mr->fid));
    OK(fi_close(&cntr->fid));
}

CASE(rma_refused) {
    start();
    char *window = pattern(LARGE, 1), *bytes = blank(LARGE);
    struct fid_mr *twin, *readable = region(window, LARGE, FI_REMOTE_READ, 1);
    struct fid_mr *writable = region(window, LARGE, FI_REMOTE_WRITE, 2);
    EQUAL(fi_mr_reg(domain, window, 1, FI_REMOTE_READ, 0, 1, 0, &twin, NULL), -FI_ENOKEY);
    OK(fi_close(&region(window, LARGE, FI_REMOTE_READ | FI_REMOTE_WRITE, 3)->fid));
    meet();
    for (size_t len = 8; rank == 0 && len <= LARGE; len += LARGE - 8) {
        const uint64_t tries[][4] = {
            /* offset, key to read with, key to write with, error */
            {0, 3, 3, FI_EKEYREJECTED},
            {0, 2, 1, FI_EACCES},
            {LARGE - len + 1, 1, 2, FI_EACCES},
            {~0ull, 1, 2, FI_EACCES},
        };
        for (int at = 0; at < 4; at++) {
            OK(fi_read(ep, bytes, len, NULL, peer, tries[at][0], tries[at][1], ID(1)));
            failed(1, tries[at][3]);
            OK(fi_write(ep, bytes, len, NULL, peer, tries[at][0], tries[at][2], ID(2)));
            failed(2, tries[at][3]);
        }
    }
    meet();
    CHECK(matches(window, LARGE, 1) && !bytes[0]);
    OK(fi_close(&readable->fid));
    OK(fi_close(&writable->fid));
}

/* The target has begun to serve each when it closes the region. The origin is not looking, so by
 * `staged` neither can have ended. */
CASE(rma_closed_midway) {
    enum { LEN = 32 << 20 };
    start();
    for (int writes = 0; writes < 2; writes++) {
        char *bytes = blank(LEN), word;
        struct fid_mr *mr = region(bytes, LEN, FI_REMOTE_READ | FI_REMOTE_WRITE, 1);
        meet();
        if (rank == 0) {
            OK(writes ? fi_write(ep, bytes, LEN, NULL, peer, 0, 1, ID(1)) : fi_read(ep, bytes, LEN, NULL, peer, 0, 1, ID(1)));
            OK(fi_tinject(ep, "", 1, peer, 0));
            swap(&word, 1);
            failed(1, FI_ECANCELED);
            OK(fi_close(&mr->fid));
        } else {
            OK(fi_trecv(ep, &word, 1, NULL, peer, 0, 0, ID(2)));
            done(2);
            OK(fi_close(&mr->fid));
            swap(&word, 1);
        }
        /* This unmaps it, so any later copy is a crash. */
        free(bytes);
    }
}
