#include "rig.h"

#include <poll.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>

int rank;
uint64_t cq_flags;
struct fi_info *hints, *info;
struct fid_domain *domain;
struct fid_av *av;
struct fid_cq *cq;
struct fid_ep *ep;
fi_addr_t self, peer;
char peer_name[FI_NAME_MAX];

static struct fid_fabric *fabric;
static int line_to_peer, case_count;
static struct {
    const char *name;
    void (*run)(void);
} cases[64];

void offer(const char *name, void (*run)(void)) {
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

void equal(long long found, long long wanted, const char *what, const char *file, int line) {
    if (found != wanted) {
        fprintf(stderr, "%s:%d: rank %d: %s is %lld, not %lld\n", file, line, rank, what, found, wanted);
        _exit(1);
    }
}

void open_domain(void) {
    OK(fi_getinfo(FI_VERSION(1, 9), NULL, NULL, 0, hints, &info));
    OK(strcmp(info->fabric_attr->prov_name, "nearwire"));
    OK(fi_fabric(info->fabric_attr, &fabric, NULL));
    OK(fi_domain(fabric, info, &domain, NULL));
}

void start(void) {
    if (!domain) {
        open_domain();
    }
    struct fi_cq_attr cq_attr = {.format = FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    OK(fi_av_open(domain, &(struct fi_av_attr){.type = FI_AV_MAP}, &av, NULL));
    OK(fi_cq_open(domain, &cq_attr, &cq, NULL));
    OK(fi_endpoint(domain, info, &ep, NULL));
    OK(fi_ep_bind(ep, &av->fid, 0));
    OK(fi_ep_bind(ep, &cq->fid, FI_SEND | FI_RECV | cq_flags));
    OK(fi_enable(ep));
    size_t len = sizeof peer_name;
    OK(fi_getname(&ep->fid, peer_name, &len));
    EQUAL(fi_av_insert(av, peer_name, 1, &self, 0, NULL), 1);
    swap(peer_name, sizeof peer_name);
    EQUAL(fi_av_insert(av, peer_name, 1, &peer, 0, NULL), 1);
}

void close_endpoint(void) {
    OK(fi_close(&ep->fid));
    ep = NULL;
}

void progress(void) { fi_cq_read(cq, NULL, 0); }

void meet(void) {
    char byte = 0;
    EQUAL(write(line_to_peer, &byte, 1), 1);
    while (poll(&(struct pollfd){line_to_peer, POLLIN, 0}, 1, 0) == 0) {
        progress();
    }
    EQUAL(read(line_to_peer, &byte, 1), 1);
}

void swap(void *bytes, size_t len) {
    EQUAL(write(line_to_peer, bytes, len), len);
    EQUAL(recv(line_to_peer, bytes, len, MSG_WAITALL), len);
}

void die(void) { raise(SIGKILL); }

void await_death(void) {
    CHECK(read(line_to_peer, &(char){0}, 1) <= 0);
    line_to_peer = -1;
}

entry any_done(void) {
    entry found;
    ssize_t count = fi_cq_sread(cq, &found, 1, NULL, -1);
    failure why = {0};
    if (count == -FI_EAVAIL && fi_cq_readerr(cq, &why, 0) == 1) {
        fprintf(stderr, "%s\n", fi_cq_strerror(cq, why.prov_errno, why.err_data, NULL, 0));
    }
    EQUAL(count, 1);
    return found;
}

entry done(size_t context) {
    entry found = any_done();
    EQUAL(found.op_context, context);
    return found;
}

failure failed(size_t context, int error) {
    failure found = {0};
    EQUAL(fi_cq_sread(cq, &(entry){0}, 1, NULL, -1), -FI_EAVAIL);
    EQUAL(fi_cq_readerr(cq, &found, 0), 1);
    EQUAL(found.err, error);
    EQUAL(found.op_context, context);
    return found;
}

void expect_nothing(void) {
    for (int turn = 0; turn < 50; turn++) {
        EQUAL(fi_cq_read(cq, &(entry){0}, 1), -FI_EAGAIN);
    }
}

static char byte_at(size_t at, unsigned seed) { return 1 + (at + at / 251 + seed * 7) % 251; }

char *blank(size_t len) { return calloc(1, len + 64); }

char *pattern(size_t len, unsigned seed) {
    char *bytes = blank(len);
    for (size_t at = 0; at < len; at++) {
        bytes[at] = byte_at(at, seed);
    }
    return bytes;
}

int matches(const void *bytes, size_t len, unsigned seed) {
    size_t at = 0;
    while (at < len && ((const char *)bytes)[at] == byte_at(at, seed)) {
        at++;
    }
    return at == len;
}

static void be_rank(void (*run)(void)) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    alarm(120);
    setenv("PMI_RANK", rank ? "11" : "10", 1);
    hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_MULTI_RECV | FI_DIRECTED_RECV | FI_HMEM;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->threading = FI_THREAD_DOMAIN;
    run();
    if (line_to_peer >= 0) {
        meet();
    }
    expect_nothing();
    if (ep) {
        close_endpoint();
    }
    OK(fi_close(&cq->fid));
    OK(fi_close(&av->fid));
    OK(fi_close(&domain->fid));
    OK(fi_close(&fabric->fid));
    fi_freeinfo(info);
    fi_freeinfo(hints);
    exit(0);
}

/* Prints how each rank ended. */
int main(int argc, char **argv) {
    EQUAL(argc, 2);
    int chosen = 0, lines[2];
    while (strcmp(cases[chosen].name, argv[1])) {
        CHECK(++chosen < case_count);
    }
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, lines));
    pid_t ranks[2];
    for (rank = 0; rank < 2; rank++) {
        if ((ranks[rank] = fork()) == 0) {
            line_to_peer = lines[rank];
            close(lines[!rank]);
            be_rank(cases[chosen].run);
        }
    }
    close(lines[0]);
    close(lines[1]);
    int ends[2] = {0};
    for (int left = 2; left; left--) {
        int status, which = wait(&status) == ranks[1];
        ends[which] = status;
        if (left == 2 && status != 0 && status != SIGKILL) {
            kill(ranks[!which], SIGTERM);
        }
    }
    printf("%d %d\n", ends[0], ends[1]);
}
