/* Sending, and what the receiver is told. */
#include "rig.h"

#include <pthread.h>

static const size_t SIZES[] = {0, 1, 8, 256, 257, 4096, 16384, 16385, 100000, LARGE};

CASE(every_size) {
    start();
    for (unsigned round = 0; round < 4 * sizeof SIZES / sizeof *SIZES; round++) {
        size_t len = SIZES[round / 4];
        int tagged = round & 1, first = round >> 1 & 1;
        uint64_t kind = tagged ? FI_TAGGED : FI_MSG, tag = 0xfedcba9876543200 + round;
        char *bytes = rank ? blank(len) : pattern(len, round);
        if (rank != first) {
            meet();
        }
        if (rank == 0) {
            OK(tagged ? fi_tsend(ep, bytes, len, NULL, peer, tag, ID(1))
                      : fi_send(ep, bytes, len, NULL, peer, ID(1)));
        } else {
            OK(tagged ? fi_trecv(ep, bytes, len + 9, NULL, peer, tag, 0, ID(1))
                      : fi_recv(ep, bytes, len + 9, NULL, peer, ID(1)));
        }
        if (rank == first) {
            meet();
        }
        entry found = done(1);
        EQUAL(found.flags & ~FI_REMOTE_CQ_DATA, kind | (rank ? FI_RECV : FI_SEND));
        if (rank == 1) {
            EQUAL(found.len, len);
            EQUAL(found.tag, tagged ? tag : 0);
            CHECK(matches(bytes, len, round) && bytes[len] == 0);
        }
        free(bytes);
    }
}

CASE(remote_data) {
    start();
    if (rank == 0) {
        OK(fi_tsenddata(ep, "a", 1, NULL, 0xfffffffe, peer, 1, ID(1)));
        done(1);
        RETRY(fi_tinjectdata(ep, "b", 1, 77, peer, 1));
        RETRY(fi_injectdata(ep, "c", 1, 0, peer));
        RETRY(fi_inject(ep, "d", 1, peer));
        return;
    }
    const uint64_t data[] = {0xfffffffe, 77, 0, 0};
    for (int at = 0; at < 4; at++) {
        char byte;
        OK(at < 2 ? fi_trecv(ep, &byte, 1, NULL, peer, 1, 0, ID(2)) : fi_recv(ep, &byte, 1, NULL, peer, ID(2)));
        entry found = done(2);
        EQUAL(byte, 'a' + at);
        EQUAL(found.data, data[at]);
        EQUAL(found.flags & FI_REMOTE_CQ_DATA, at < 3 ? FI_REMOTE_CQ_DATA : 0);
    }
}

/* Each side cuts the message in other places. */
CASE(iovecs) {
    start();
    for (unsigned round = 0; round < 4; round++) {
        size_t len = round & 2 ? LARGE : 100, cut = rank ? 7 : len / 2;
        char *whole = pattern(len, round), *head = rank ? blank(cut) : whole;
        char *tail = blank(len);
        if (rank == 0) {
            memcpy(tail, whole + cut, len - cut);
        }
        struct iovec iov[] = {{head, cut}, {NULL, 0}, {tail, len - cut + 5 * rank}};
        if (rank == 0) {
            OK(round & 1 ? fi_tsendv(ep, iov, NULL, 3, peer, 5, ID(1)) : fi_sendv(ep, iov, NULL, 3, peer, ID(1)));
            done(1);
        } else {
            OK(round & 1 ? fi_trecvv(ep, iov, NULL, 3, peer, 5, 0, ID(1)) : fi_recvv(ep, iov, NULL, 3, peer, ID(1)));
            EQUAL(done(1).len, len);
            CHECK(matches(head, cut, round) && !head[cut]);
            CHECK(!memcmp(tail, whole + cut, len - cut + 5));
        }
    }
}

CASE(selective_completion_and_counters) {
    cq_flags = FI_SELECTIVE_COMPLETION;
    start();
    struct fid_cntr *cntr;
    OK(fi_cntr_open(domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &cntr, NULL));
    OK(fi_ep_bind(ep, &cntr->fid, rank ? FI_RECV : FI_SEND));
    char *bytes = rank ? blank(LARGE) : pattern(LARGE, 1), word[4] = "";
    struct fi_msg_tagged msg = {&(struct iovec){word, 4}, NULL, 1, peer, 3, 0, ID(3), 0};
    if (rank == 0) {
        OK(fi_tsend(ep, bytes, LARGE, NULL, peer, 1, ID(1)));
        RETRY(fi_tinject(ep, "too long", 8, peer, 2));
        strcpy(word, "abc");
        OK(fi_tsendmsg(ep, &msg, FI_COMPLETION | FI_INJECT));
        strcpy(word, "xyz");
        done(3);
        OK(fi_cntr_wait(cntr, 3, -1));
    } else {
        OK(fi_trecv(ep, bytes, LARGE, NULL, peer, 1, 0, ID(1)));
        OK(fi_cntr_wait(cntr, 1, -1));
        CHECK(matches(bytes, LARGE, 1));
        OK(fi_trecv(ep, word, 4, NULL, peer, 2, 0, ID(2)));
        failed(2, FI_ETRUNC);
        OK(fi_trecvmsg(ep, &msg, FI_COMPLETION));
        done(3);
        OK(strcmp(word, "abc"));
    }
    EQUAL(fi_cntr_read(cntr), 3 - rank);
    EQUAL(fi_cntr_readerr(cntr), rank);
    EQUAL(fi_cntr_wait(cntr, 4, 5), -FI_ETIMEDOUT);
    OK(fi_cntr_set(cntr, 40));
    OK(fi_cntr_add(cntr, 2));
    EQUAL(fi_cntr_read(cntr), 42);
    EQUAL(fi_close(&cntr->fid), -FI_EBUSY);
    meet();
    close_endpoint();
    OK(fi_close(&cntr->fid));
}

/* The receive is posted, but its rank makes no progress until the sender has looked. */
static void deliver(int is_default) {
    char byte = rank ? 0 : 'm';
    struct fi_msg_tagged msg = {&(struct iovec){&byte, 1}, NULL, 1, peer, 3, 0, ID(3), 0};
    if (rank == 1) {
        OK(fi_trecvmsg(ep, &msg, 0));
    }
    swap(&(char){0}, 1);
    if (rank == 0) {
        OK(is_default ? fi_tsend(ep, &byte, 1, NULL, peer, 3, ID(3)) : fi_tsendmsg(ep, &msg, FI_DELIVERY_COMPLETE));
        expect_nothing();
    }
    swap(&(char){0}, 1);
    done(3);
    EQUAL(byte, 'm');
}

CASE(delivery_complete) {
    hints->tx_attr->op_flags = FI_DELIVERY_COMPLETE;
    start();
    deliver(0);
    deliver(1);
}

CASE(match_complete) {
    start();
    char byte = rank ? 0 : 'm';
    struct fi_msg_tagged msg = {&(struct iovec){&byte, 1}, NULL, 1, peer, 3, 0, ID(3), 0};
    if (rank == 0) {
        OK(fi_tsendmsg(ep, &msg, FI_MATCH_COMPLETE));
    }
    meet();
    expect_nothing();
    meet();
    if (rank == 1) {
        OK(fi_trecvmsg(ep, &msg, 0));
    }
    done(3);
    EQUAL(byte, 'm');
}

/* Any thread may read another's completion, and counts it where its context points. */
static void *converse(void *tag) {
    for (unsigned round = 0; round < 200; round++) {
        size_t len = round % 50 ? round : 300000;
        unsigned seed = round + (size_t)tag, ended = 0;
        char *mine = pattern(len, seed + rank), *theirs = blank(len);
        OK(fi_trecv(ep, theirs, len, NULL, peer, (size_t)tag, 0, &ended));
        OK(fi_tsend(ep, mine, len, NULL, peer, (size_t)tag, &ended));
        while (__atomic_load_n(&ended, __ATOMIC_ACQUIRE) < 2) {
            entry found[4];
            ssize_t count = fi_cq_read(cq, found, 4);
            CHECK(count > 0 || count == -FI_EAGAIN);
            for (int at = 0; at < count; at++) {
                __atomic_fetch_add((unsigned *)found[at].op_context, 1, __ATOMIC_RELEASE);
            }
        }
        CHECK(matches(theirs, len, seed + !rank));
        free(mine);
        free(theirs);
    }
    return NULL;
}

static void *await_signal(void *result) {
    *(ssize_t *)result = fi_cq_sread(cq, &(entry){0}, 1, NULL, -1);
    return NULL;
}

CASE(threads) {
    hints->domain_attr->threading = FI_THREAD_SAFE;
    start();
    pthread_t all[4];
    for (size_t at = 0; at < 4; at++) {
        OK(pthread_create(&all[at], NULL, converse, ID(at)));
    }
    for (size_t at = 0; at < 4; at++) {
        OK(pthread_join(all[at], NULL));
    }
    ssize_t result;
    OK(pthread_create(all, NULL, await_signal, &result));
    OK(fi_cq_signal(cq));
    OK(pthread_join(*all, NULL));
    EQUAL(result, -FI_EAGAIN);
}
