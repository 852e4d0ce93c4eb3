/* Messages that must leave with no further call by their sender: injects, and sends at a close. */
#include "rig.h"

#include <dirent.h>

static int threads(void) {
    int count = 0;
    DIR *tasks = opendir("/proc/self/task");
    while (readdir(tasks)) {
        count++;
    }
    closedir(tasks);
    return count;
}

/* Far more than a lane holds, from one buffer. Each rank stays away while the other works. */
CASE(injects) {
    enum { COUNT = 1500 };
    start();
    size_t most = info->tx_attr->inject_size;
    char *bytes = blank(most + 1), *all = pattern(most + COUNT, 0);
    int usual = threads();
    for (int round = 0; round < 2; round++) {
        for (int at = 0; rank == 0 && at < COUNT; at++) {
            memcpy(bytes, all + at, at % (most + 1));
            OK(fi_tinject(ep, bytes, at % (most + 1), peer, at));
            memset(bytes, 0, most);
        }
        swap(&(char){0}, 1);
        for (int at = 0; rank == 1 && at < COUNT; at++) {
            OK(fi_trecv(ep, bytes, most, NULL, peer, 0, ~0ull, ID(1)));
            entry found = done(1);
            EQUAL(found.tag, at);
            EQUAL(found.len, at % (most + 1));
            OK(memcmp(bytes, all + at, found.len));
        }
        swap(&(char){0}, 1);
        /* The thread that saw them off must end. */
        while (threads() != usual) {
            usleep(1000);
        }
    }
    EQUAL(fi_tinject(ep, bytes, most + 1, peer, 0), -FI_EMSGSIZE);
}

/* A sender that never stops is held back in the end, and loses nothing by it. */
CASE(injects_without_end) {
    start();
    int count = 0, word;
    ssize_t injected = 0;
    while (rank == 0 && (injected = fi_tinject(ep, &count, sizeof count, peer, 0)) == 0) {
        CHECK(++count < 300000);
    }
    int sent = count;
    swap(&sent, sizeof sent);
    if (rank == 0) {
        CHECK(injected == -FI_EAGAIN && count > 250000);
        RETRY(fi_tinject(ep, &count, sizeof count, peer, 0));
        return;
    }
    for (int at = 0; at <= sent; at++) {
        OK(fi_trecv(ep, &word, sizeof word, NULL, peer, 0, 0, ID(1)));
        done(1);
        EQUAL(word, at);
    }
}

/* The sender closes at once, and the receiver looks only after it has begun to. */
CASE(sends_outlast_close) {
    start();
    char word[5] = "", *bytes = rank ? blank(LARGE) : pattern(LARGE, 1);
    if (rank == 0) {
        OK(fi_tsend(ep, bytes, LARGE, NULL, peer, 1, ID(1)));
        for (int at = 0; at < 200; at++) {
            OK(fi_tinject(ep, "last", 5, peer, 0));
        }
        OK(fi_send(ep, bytes, LARGE, NULL, peer, ID(1)));
    }
    swap(&(char){0}, 1);
    if (rank == 0) {
        close_endpoint();
        return;
    }
    usleep(50000);
    for (int at = 0; at < 200; at++) {
        OK(fi_trecv(ep, word, 5, NULL, FI_ADDR_UNSPEC, 0, 0, ID(1)));
        done(1);
        OK(strcmp(word, "last"));
    }
    for (int tagged = 0; tagged < 2; tagged++) {
        memset(bytes, 0, LARGE);
        OK(tagged ? fi_trecv(ep, bytes, LARGE, NULL, peer, 1, 0, ID(1)) : fi_recv(ep, bytes, LARGE, NULL, peer, ID(1)));
        done(1);
        CHECK(matches(bytes, LARGE, 1));
    }
}

/* The receiver first wants what another endpoint of the closing one's domain still keeps. */
CASE(neighbour_sends_during_close) {
    enum { COUNT = 500 };
    start();
    char word[5], *bytes = rank ? blank(LARGE) : pattern(LARGE, 1);
    if (rank == 0) {
        struct fid_ep *second;
        OK(fi_endpoint(domain, info, &second, NULL));
        OK(fi_ep_bind(second, &av->fid, 0));
        OK(fi_enable(second));
        OK(fi_tsend(second, bytes, LARGE, NULL, peer, 1, ID(1)));
        for (int at = 0; at < COUNT; at++) {
            OK(fi_tinject(ep, "kept", 5, peer, 0));
        }
        swap(&(char){0}, 1);
        OK(fi_close(&second->fid));
        return;
    }
    swap(&(char){0}, 1);
    usleep(50000);
    for (int at = 0; at < COUNT; at++) {
        OK(fi_trecv(ep, word, 5, NULL, peer, 0, 0, ID(1)));
        done(1);
    }
    OK(fi_trecv(ep, bytes, LARGE, NULL, FI_ADDR_UNSPEC, 1, 0, ID(1)));
    done(1);
    CHECK(matches(bytes, LARGE, 1));
}

static void send_in_vain(fi_addr_t to) {
    OK(fi_tsend(ep, blank(LARGE), LARGE, NULL, to, 0, ID(1)));
    for (int at = 0; at < 200; at++) {
        OK(fi_tinject(ep, "vain", 5, to, 0));
    }
}

/* To the other rank, to itself, and to an endpoint that this thread will close next. */
CASE(both_close_with_sends) {
    start();
    struct fid_ep *second;
    char name[FI_NAME_MAX];
    fi_addr_t neighbour;
    OK(fi_endpoint(domain, info, &second, NULL));
    OK(fi_getname(&second->fid, name, &(size_t){sizeof name}));
    EQUAL(fi_av_insert(av, name, 1, &neighbour, 0, NULL), 1);
    send_in_vain(peer);
    send_in_vain(self);
    send_in_vain(neighbour);
    swap(&(char){0}, 1);
    close_endpoint();
    OK(fi_close(&second->fid));
}

CASE(peer_dies_during_close) {
    start();
    if (rank == 0) {
        send_in_vain(peer);
    }
    swap(&(char){0}, 1);
    if (rank == 1) {
        usleep(50000);
        die();
    }
    close_endpoint();
    await_death();
}
