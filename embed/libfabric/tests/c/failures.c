/* Peers that die or cannot be reached, what is not offered, and wrong calls. */
#include "rig.h"

CASE(dead_peer) {
    start();
    char *bytes = blank(3 * LARGE), word[6] = "";
    if (rank == 1) {
        RETRY(fi_tinject(ep, "hello", 6, peer, 9));
        swap(word, 1);
        swap(word, 1);
        die();
    }
    swap(word, 1);
    OK(fi_tsend(ep, bytes, LARGE, NULL, peer, 1, ID(0)));
    OK(fi_trecv(ep, bytes + LARGE, 8, NULL, peer, 1, 0, ID(1)));
    OK(fi_read(ep, bytes + 2 * LARGE, LARGE, NULL, peer, 0, 0, ID(2)));
    OK(fi_write(ep, bytes, 8, NULL, peer, 0, 0, ID(3)));
    swap(word, 1);
    await_death();
    unsigned ended = 0;
    for (int at = 0; at < 4; at++) {
        char text[200];
        failure found = {.err_data = text, .err_data_size = sizeof text};
        EQUAL(fi_cq_sread(cq, &(entry){0}, 1, NULL, -1), -FI_EAVAIL);
        EQUAL(fi_cq_readerr(cq, &found, 0), 1);
        EQUAL(found.err, FI_ECONNRESET);
        CHECK(found.err_data_size == strlen(text) + 1 && strstr(text, "the peer exited"));
        ended |= 1 << (size_t)found.op_context;
    }
    EQUAL(ended, 0xf);
    /* What it had sent is still there, and what is started now fails. */
    OK(fi_trecv(ep, word, 6, NULL, peer, 9, 0, ID(4)));
    done(4);
    OK(strcmp(word, "hello"));
    OK(fi_tsend(ep, bytes, 8, NULL, peer, 1, ID(5)));
    failed(5, FI_ECONNRESET);
    ssize_t injected;
    while ((injected = fi_tinject(ep, bytes, 8, peer, 1)) == -FI_EAGAIN) {
    }
    EQUAL(injected, -FI_ECONNRESET);
}

CASE(dead_before_first_use) {
    start();
    if (rank == 1) {
        close_endpoint();
        die();
    }
    await_death();
    OK(fi_tsend(ep, "", 1, NULL, peer, 1, ID(1)));
    failed(1, FI_ECONNRESET);
    OK(fi_trecv(ep, &(char){0}, 1, NULL, peer, 1, 0, ID(2)));
    failed(2, FI_ECONNRESET);
}

/* A name ends in eight bytes of its machine's boot id, and eight for its network namespace. */
CASE(other_machine) {
    start();
    char names[3][FI_NAME_MAX];
    for (int at = 0; at < 3; at++) {
        memcpy(names[at], peer_name, FI_NAME_MAX);
    }
    names[0][48] ^= 1;
    names[2][55] ^= 1;
    fi_addr_t addresses[3];
    int errors[3];
    EQUAL(fi_av_insert(av, names, 3, addresses, FI_SYNC_ERR, errors), 1);
    CHECK(errors[0] == FI_EHOSTUNREACH && errors[1] == 0 && errors[2] == FI_EHOSTUNREACH);
    EQUAL(addresses[0], FI_ADDR_NOTAVAIL);
    EQUAL(fi_tinject(ep, "x", 1, addresses[0], 0), -FI_EINVAL);
    char byte = 0;
    RETRY(fi_tinject(ep, "x", 1, addresses[1], 0));
    OK(fi_trecv(ep, &byte, 1, NULL, peer, 0, 0, ID(1)));
    done(1);
    EQUAL(byte, 'x');
}

/* From here, an endpoint in another namespace looks like one that has closed. */
CASE(other_network) {
    start();
    if (rank == 1) {
        close_endpoint();
    }
    meet();
    if (rank == 0) {
        peer_name[56] ^= 1;
        EQUAL(fi_av_insert(av, peer_name, 1, &peer, 0, NULL), 1);
        OK(fi_tsend(ep, "", 1, NULL, peer, 1, ID(1)));
        failed(1, FI_EHOSTUNREACH);
    }
}

static void expect_no_offer(void) {
    struct fi_info *offered;
    EQUAL(fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &offered), -FI_ENODATA);
    fi_freeinfo(hints);
    hints = fi_allocinfo();
}

static void expect_offer(uint64_t asked, uint64_t tx_asked, uint64_t tx, uint64_t rx) {
    struct fi_info *offered;
    hints->caps = asked;
    hints->tx_attr->caps = tx_asked;
    OK(fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &offered));
    EQUAL(offered->caps, asked | tx | rx | FI_LOCAL_COMM | FI_REMOTE_COMM);
    EQUAL(offered->tx_attr->caps, tx);
    EQUAL(offered->rx_attr->caps, rx);
    fi_freeinfo(offered);
}

CASE(capabilities) {
    start();
    expect_offer(FI_TAGGED, 0, FI_TAGGED | FI_SEND, FI_TAGGED | FI_RECV);
    expect_offer(FI_MSG | FI_SEND | FI_HMEM, 0, FI_MSG | FI_SEND | FI_HMEM, FI_MSG | FI_HMEM);
    expect_offer(FI_RMA, 0, FI_RMA | FI_READ | FI_WRITE, FI_RMA | FI_REMOTE_READ | FI_REMOTE_WRITE);
    expect_offer(FI_RMA | FI_READ, 0, FI_RMA | FI_READ, FI_RMA);
    expect_offer(FI_MSG | FI_TAGGED, FI_MSG | FI_SEND, FI_MSG | FI_SEND, FI_MSG | FI_TAGGED | FI_RECV);
}

CASE(wrong_calls) {
    hints->caps |= FI_ATOMIC;
    expect_no_offer();
    hints->ep_attr->type = FI_EP_MSG;
    expect_no_offer();
    hints->domain_attr->cq_data_size = 8;
    expect_no_offer();
    hints->domain_attr->data_progress = FI_PROGRESS_AUTO;
    expect_no_offer();
    hints->tx_attr->msg_order = FI_ORDER_WAW;
    expect_no_offer();
    hints->tx_attr->op_flags = FI_COMMIT_COMPLETE;
    expect_no_offer();
    start();

    char name[FI_NAME_MAX] = "not a name";
    size_t len = 4;
    EQUAL(fi_av_insert(av, name, 1, NULL, 0, NULL), 0);
    EQUAL(fi_getname(&ep->fid, name, &len), -FI_ETOOSMALL);
    EQUAL(len, sizeof name);
    OK(fi_av_lookup(av, peer, name, &len));
    OK(memcmp(name, peer_name, len));
    EQUAL(fi_tsend(ep, "", 1, NULL, 12345, 0, ID(1)), -FI_EINVAL);
    EQUAL(fi_tsendv(ep, (struct iovec[9]){{0}}, NULL, 9, peer, 0, ID(1)), -FI_EINVAL);
    EQUAL(fi_tsendmsg(ep, NULL, 0), -FI_EINVAL);
    EQUAL(fi_tsendmsg(ep, &(struct fi_msg_tagged){.addr = peer}, FI_FENCE), -FI_EBADFLAGS);
    EQUAL(fi_tsendmsg(ep, &(struct fi_msg_tagged){.addr = peer}, FI_COMMIT_COMPLETE), -FI_EBADFLAGS);
    OK(fi_tsend(ep, NULL, 8, NULL, peer, 0, ID(1)));
    failed(1, FI_EFAULT);
    EQUAL(fi_tinject(ep, NULL, 8, peer, 0), -FI_EFAULT);
    EQUAL(fi_cq_readerr(cq, &(failure){0}, 0), -FI_EAGAIN);
    EQUAL(fi_cq_sread(cq, &(entry){0}, 1, NULL, 5), -FI_EAGAIN);
    struct fid_cq *other;
    EQUAL(fi_cq_open(domain, &(struct fi_cq_attr){.wait_obj = FI_WAIT_FD}, &other, NULL), -FI_ENOSYS);
    EQUAL(fi_listen((struct fid_pep *)ep), -FI_ENOSYS);
    EQUAL(fi_close(&cq->fid), -FI_EBUSY);
    EQUAL(fi_close(&domain->fid), -FI_EBUSY);
    OK(fi_av_remove(av, &peer, 1, 0));
    EQUAL(fi_tinject(ep, "", 1, peer, 0), -FI_EINVAL);

    struct fid_ep *second;
    setenv("NEARWIRE_EAGER_LIMIT", "4 kilo", 1);
    EQUAL(fi_endpoint(domain, info, &second, NULL), -FI_EINVAL);
}

/* A second endpoint, with a queue for each direction, in the shorter formats. */
CASE(other_formats) {
    start();
    struct fid_ep *second;
    struct fid_cq *sends, *receives;
    OK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_CONTEXT}, &sends, NULL));
    OK(fi_cq_open(domain, &(struct fi_cq_attr){.format = FI_CQ_FORMAT_MSG}, &receives, NULL));
    OK(fi_endpoint(domain, info, &second, NULL));
    EQUAL(fi_enable(second), -FI_ENOAV);
    OK(fi_ep_bind(second, &av->fid, 0));
    OK(fi_ep_bind(second, &sends->fid, FI_SEND));
    OK(fi_ep_bind(second, &receives->fid, FI_RECV));
    EQUAL(fi_send(second, "", 1, NULL, self, ID(1)), -FI_EOPBADSTATE);
    OK(fi_enable(second));
    char name[FI_NAME_MAX], words[2][4];
    fi_addr_t own;
    OK(fi_getname(&second->fid, name, &(size_t){sizeof name}));
    EQUAL(fi_av_insert(av, name, 1, &own, 0, NULL), 1);
    for (size_t at = 0; at < 2; at++) {
        OK(fi_recv(second, words[at], 4, NULL, own, ID(10 + at)));
        OK(fi_send(second, "abc", 3 + at, NULL, own, ID(20 + at)));
    }
    struct fi_cq_entry sent[3] = {{0}};
    struct fi_cq_msg_entry received[3] = {{0}};
    expect_nothing();
    EQUAL(fi_cq_read(sends, sent, 3), 2);
    EQUAL(fi_cq_read(receives, received, 3), 2);
    CHECK(sent[0].op_context == ID(20) && sent[1].op_context == ID(21) && !sent[2].op_context);
    CHECK(received[0].len == 3 && received[1].op_context == ID(11) && !received[2].op_context);
    OK(strcmp(words[1], "abc"));
    OK(fi_close(&second->fid));
    OK(fi_close(&sends->fid));
    OK(fi_close(&receives->fid));
}
