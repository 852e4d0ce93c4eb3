/* Which receive takes which message. */
#include "rig.h"

static void send_pattern(size_t len, uint64_t tag) {
    OK(fi_tsenddata(ep, pattern(len, tag), len, NULL, 100 + tag, peer, tag, ID(1)));
}

static void look(uint64_t tag, size_t context, uint64_t flags) {
    OK(fi_trecvmsg(ep, &(struct fi_msg_tagged){.addr = peer, .tag = tag, .context = ID(context)}, flags));
}

/* Peeks until the message has come. */
static entry find(uint64_t tag, size_t context, uint64_t flags) {
    for (;;) {
        entry found;
        look(tag, context, FI_PEEK | flags);
        if (fi_cq_sread(cq, &found, 1, NULL, -1) == 1) {
            EQUAL(found.op_context, context);
            return found;
        }
        failed(context, FI_ENOMSG);
    }
}

CASE(sources_and_masks) {
    start();
    char from_peer = 0, from_self = 0, masked = 0, untagged = 0;
    OK(fi_recv(ep, &untagged, 1, NULL, FI_ADDR_UNSPEC, ID(4)));
    OK(fi_trecv(ep, &from_peer, 1, NULL, peer, 0x15, 0, ID(1)));
    OK(fi_trecv(ep, &masked, 1, NULL, FI_ADDR_UNSPEC, 0x20, 0xf, ID(2)));
    OK(fi_trecv(ep, &from_self, 1, NULL, self, 0x15, 0, ID(3)));
    RETRY(fi_tinject(ep, "s", 1, self, 0x15));
    done(3);
    meet();
    RETRY(fi_tinject(ep, "m", 1, peer, 0x2c));
    EQUAL(done(2).tag, 0x2c);
    meet();
    RETRY(fi_tinject(ep, "p", 1, peer, 0x15));
    done(1);
    meet();
    RETRY(fi_inject(ep, "u", 1, peer));
    done(4);
    CHECK(from_peer == 'p' && from_self == 's' && masked == 'm' && untagged == 'u');
}

CASE(undirected) {
    hints->caps = FI_TAGGED;
    start();
    char byte = 0;
    OK(fi_trecv(ep, &byte, 1, NULL, self, 0, 0, ID(1)));
    RETRY(fi_tinject(ep, "p", 1, peer, 0));
    done(1);
    EQUAL(byte, 'p');
}

CASE(truncation) {
    start();
    for (unsigned tag = 0; tag < 4; tag++) {
        size_t len = tag & 1 ? LARGE : 100, room = len - 30;
        if (rank == 0) {
            send_pattern(len, tag);
            done(1);
            continue;
        }
        char *bytes = blank(len);
        struct iovec halves[] = {{bytes, 10}, {bytes + 10, room - 10}};
        OK(tag & 2 ? fi_trecvv(ep, halves, NULL, 2, peer, tag, 0, ID(2)) : fi_trecv(ep, bytes, room, NULL, peer, tag, 0, ID(2)));
        failure found = failed(2, FI_ETRUNC);
        CHECK(found.len == room && found.olen == 30 && found.tag == tag && found.data == 100 + tag);
        CHECK(matches(bytes, room, tag) && !bytes[room]);
        CHECK(strstr(fi_cq_strerror(cq, found.prov_errno, found.err_data, NULL, 0), "dropped"));
    }
}

CASE(peek_claim_and_discard) {
    start();
    for (unsigned tag = 0; tag < 20; tag += 10) {
        size_t len = tag ? LARGE : 50;
        if (rank == 0) {
            for (int at = 1; at <= 3; at++) {
                send_pattern(len, tag + at);
            }
            for (int at = 1; at <= 3; at++) {
                done(1);
            }
            continue;
        }
        entry found = find(tag + 1, 2, 0);
        CHECK(found.len == len && found.tag == tag + 1 && found.data == 101 + tag);
        EQUAL(find(tag + 1, 3, FI_CLAIM).len, len);
        EQUAL(find(tag + 2, 4, FI_CLAIM).len, len);
        EQUAL(find(tag + 3, 5, FI_DISCARD).len, len);
        for (int at = 1; at <= 3; at++) {
            look(tag + at, 6, FI_PEEK);
            failed(6, FI_ENOMSG);
        }
        look(0, 4, FI_CLAIM | FI_DISCARD);
        done(4);
        char *bytes = blank(len);
        struct fi_msg_tagged msg = {&(struct iovec){bytes, len}, .iov_count = 1, .context = ID(3)};
        OK(fi_trecvmsg(ep, &msg, FI_CLAIM));
        EQUAL(done(3).len, len);
        CHECK(matches(bytes, len, tag + 1));
        EQUAL(fi_trecvmsg(ep, &msg, FI_CLAIM), -FI_EINVAL);
    }
}

CASE(cancel) {
    start();
    char first = 0, second = 0, *many = blank(1 << 16);
    OK(fi_trecv(ep, &first, 1, NULL, peer, 1, 0, ID(1)));
    OK(fi_trecv(ep, &second, 1, NULL, peer, 1, 0, ID(2)));
    OK(fi_cancel(&ep->fid, ID(1)));
    failed(1, FI_ECANCELED);
    for (size_t context = 3; context <= 4; context++) {
        struct fi_msg msg = {&(struct iovec){many, 1 << 16}, NULL, 1, FI_ADDR_UNSPEC, ID(context), 0};
        OK(fi_recvmsg(ep, &msg, FI_MULTI_RECV));
    }
    for (size_t context = 4; context >= 3; context--) {
        OK(fi_cancel(&ep->fid, ID(context)));
        CHECK(failed(context, FI_ECANCELED).flags & FI_MULTI_RECV);
    }
    meet();
    RETRY(fi_tinject(ep, "x", 1, peer, 1));
    done(2);
    CHECK(first == 0 && second == 'x');
    EQUAL(fi_cancel(&ep->fid, ID(2)), -FI_ENOENT);
}

/* The cancel of a matched receive from any source ends it, ahead of all that has ended before. */
CASE(cancel_too_late) {
    start();
    char *bytes = rank ? blank(LARGE) : pattern(LARGE, 1);
    for (size_t room = LARGE; room >= LARGE - 1; room--) {
        if (rank == 0) {
            OK(fi_tinject(ep, "ab", 2, peer, 1));
            OK(fi_tinject(ep, "ab", 2, peer, 1));
            OK(fi_tsend(ep, bytes, LARGE, NULL, peer, 2, ID(1)));
            meet();
            done(1);
            continue;
        }
        meet();
        find(2, 9, 0);
        OK(fi_trecv(ep, bytes, 1, NULL, peer, 1, 0, ID(1)));
        OK(fi_trecv(ep, bytes, 2, NULL, peer, 1, 0, ID(2)));
        OK(fi_trecv(ep, bytes, room, NULL, FI_ADDR_UNSPEC, 2, 0, ID(3)));
        EQUAL(fi_cancel(&ep->fid, ID(3)), -FI_ENOENT);
        CHECK(matches(bytes, room, 1));
        EQUAL(room == LARGE ? done(3).flags : failed(3, FI_ETRUNC).flags, FI_RECV | FI_TAGGED | FI_REMOTE_CQ_DATA);
        EQUAL(failed(1, FI_ETRUNC).olen, 1);
        done(2);
    }
}

/* The receives that stand for ever still work after a long run of tagged messages. */
CASE(after_many_tagged) {
    start();
    char *many = blank(1 << 16), word[4] = "";
    struct fid_mr *mr;
    OK(fi_mr_reg(domain, "abc", 4, FI_REMOTE_READ, 0, 1, 0, &mr, NULL));
    struct fi_msg msg = {&(struct iovec){many, 1 << 16}, NULL, 1, FI_ADDR_UNSPEC, ID(2), 0};
    OK(fi_recvmsg(ep, &msg, FI_MULTI_RECV));
    for (int round = 0; round < 3; round++) {
        for (int at = 0; at < 300; at++) {
            OK(fi_trecv(ep, word, 1, NULL, self, 0, 0, ID(1)));
            RETRY(fi_tinject(ep, "t", 1, self, 0));
            done(1);
        }
        meet();
        if (round == 0) {
            OK(fi_read(ep, word, 4, NULL, peer, 0, 1, ID(3)));
            done(3);
            OK(strcmp(word, "abc"));
        } else if (round == 1) {
            RETRY(fi_inject(ep, "u", 2, peer));
            OK(strcmp(done(2).buf, "u"));
        } else {
            OK(fi_cancel(&ep->fid, ID(2)));
            failed(2, FI_ECANCELED);
        }
        meet();
    }
    OK(fi_close(&mr->fid));
}

/* MPI_Win_test after a barrier counts on this. Each order of posting and arriving is tried, at
 * first and after long runs of tagged messages. */
CASE(untagged_are_not_overtaken) {
    start();
    char word;
    if (rank == 1) {
        /* A peek is sure to find what was sent only once the two are connected. */
        look(9, 3, FI_PEEK);
        failed(3, FI_ENOMSG);
    }
    struct fi_msg msg = {&(struct iovec){blank(1 << 16), 1 << 16}, NULL, 1, FI_ADDR_UNSPEC, ID(2), 0};
    OK(fi_recvmsg(ep, &msg, FI_MULTI_RECV));
    for (int round = 0; round < 4; round++) {
        for (int at = 0; at < (round & 2 ? 300 : 0); at++) {
            OK(fi_trecv(ep, &word, 1, NULL, self, 0, 0, ID(1)));
            RETRY(fi_tinject(ep, "t", 1, self, 0));
            done(1);
        }
        if (rank == 1 && round & 1) {
            OK(fi_trecv(ep, &word, 1, NULL, peer, 0, 0, ID(1)));
        }
        swap(&(char){0}, 1);
        if (rank == 0) {
            RETRY(fi_inject(ep, "a", 2, peer));
            RETRY(fi_inject(ep, "b", 2, peer));
            RETRY(fi_tinject(ep, "t", 1, peer, 0));
        }
        swap(&(char){0}, 1);
        if (rank == 1 && !(round & 1)) {
            /* This takes the messages in, and reads no completion. */
            look(0, 3, FI_PEEK);
            OK(fi_trecv(ep, &word, 1, NULL, peer, 0, 0, ID(1)));
        }
        if (rank == 1) {
            OK(strcmp(done(2).buf, "a"));
            OK(strcmp(done(2).buf, "b"));
            if (!(round & 1)) {
                done(3);
            }
            done(1);
        }
    }
}

/* Two buffers are posted again as they fill, as MPICH's are. */
CASE(multi_receive) {
    enum { COUNT = 500, LONGEST = 20000, ROOM = 100000 };
    start();
    if (rank == 0) {
        for (unsigned at = 0; at < COUNT; at++) {
            size_t len = at * 997 % LONGEST;
            OK(fi_send(ep, pattern(len, at), len, NULL, peer, ID(1)));
        }
        for (unsigned at = 0; at < COUNT; at++) {
            done(1);
        }
        return;
    }
    OK(fi_setopt(&ep->fid, FI_OPT_ENDPOINT, FI_OPT_MIN_MULTI_RECV, &(size_t){LONGEST}, sizeof(size_t)));
    struct iovec buffers[] = {{blank(ROOM), ROOM}, {blank(ROOM), ROOM}};
    struct fi_msg msgs[2];
    for (size_t at = 0; at < 2; at++) {
        msgs[at] = (struct fi_msg){&buffers[at], NULL, 1, FI_ADDR_UNSPEC, ID(at), 0};
        OK(fi_recvmsg(ep, &msgs[at], FI_MULTI_RECV));
    }
    size_t current = 0, used = 0;
    for (unsigned at = 0; at < COUNT; at++) {
        entry found = done(current);
        EQUAL(found.len, at * 997 % LONGEST);
        EQUAL(found.buf, (char *)buffers[current].iov_base + used);
        CHECK(matches(found.buf, found.len, at));
        used += found.len;
        EQUAL(found.flags, FI_MSG | FI_RECV | (ROOM - used < LONGEST ? FI_MULTI_RECV : 0));
        if (found.flags & FI_MULTI_RECV) {
            OK(fi_recvmsg(ep, &msgs[current], FI_MULTI_RECV));
            current = !current;
            used = 0;
        }
    }
}
