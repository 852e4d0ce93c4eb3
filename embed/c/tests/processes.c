// Forks, deaths, refusals and exit handlers.
#include "kit.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static unsigned char bytes[LARGE];
static nw_endpoint *endpoint;

static void a_child_opens_its_own_endpoint_and_its_death_is_seen(int rank) {
    (void)rank;
    nw_address address;
    nw_status status;
    nw_memory *memory;
    void *start;
    int64_t peer;
    OK(nw_open(CONFIG(.settings = SETTINGS("rungs=-kernel-copy")), &endpoint));
    OK(nw_get_address(endpoint, &address));
    OK(nw_alloc(endpoint, 8, &start, &memory));
    fill(start, 8, 1);
    pid_t child = start_process();
    if (child == 0) {
        FAILS(nw_send(endpoint, "x", 1, 0, 0, NULL, NULL), NW_ERROR_FORKED, "fork");
        CHECK(has_pattern(start, 8, 1));
        fill(start, 8, 2);
        OK(nw_close(endpoint));
        OK(nw_free(memory));
        OK(nw_open(NULL, &endpoint));
        OK(nw_connect(endpoint, &address, &peer));
        OK(nw_send(endpoint, fill(bytes, LARGE, 2), LARGE, peer, 0, NULL, NULL));
        OK(nw_recv(endpoint, NULL, 0, peer, 0, NULL, NULL));
        raise(SIGKILL);
    }
    OK(nw_recv(endpoint, bytes, LARGE, NW_ANY_PEER, 0, NULL, &status));
    CHECK(has_pattern(bytes, LARGE, 2) && status.rung == NW_RUNG_STAGED);
    EQUAL(nw_peers(endpoint, NULL, 0), 1);
    EQUAL(nw_peers(endpoint, &peer, 1), 1);
    EQUAL(peer, status.peer);
    OK(nw_send(endpoint, NULL, 0, peer, 0, NULL, NULL));
    FAILS(nw_recv(endpoint, bytes, 1, peer, 0, NULL, &status), NW_ERROR_PEER_LOST, "exited");
    EQUAL(status.peer, peer);
    EQUAL(WTERMSIG(exit_status(child)), SIGKILL);
    CHECK(has_pattern(start, 8, 1));
    OK(nw_close(endpoint));
}

// As a container's default filter does.
static void forbid_kernel_copies(void) {
    struct sock_filter steps[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    struct sock_fprog filter = {sizeof steps / sizeof *steps, steps};
    EQUAL(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
    EQUAL(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
}

static void a_refusal_costs_a_rung_and_can_be_read(int rank) {
    nw_status status;
    forbid_kernel_copies();
    OK(nw_open(CONFIG(.job = job, .rank = rank, .ranks = 2,
                      .settings = SETTINGS("kernel_copy_min=1m")),
               &endpoint));
    if (rank == 0) {
        OK(nw_send(endpoint, fill(bytes, LARGE, 3), LARGE, 1, 0, NULL, NULL));
    } else {
        nw_refusal refusal;
        nw_counts counts;
        OK(nw_recv(endpoint, bytes, LARGE, 0, 0, NULL, &status));
        CHECK(has_pattern(bytes, LARGE, 3) && status.rung == NW_RUNG_STAGED);
        OK(nw_get_refusal(endpoint, 0, &refusal));
        CHECK(refusal.rung == NW_RUNG_KERNEL_COPY && refusal.peer == 0 && refusal.code == EPERM);
        CHECK(!strcmp(refusal.call, "process_vm_readv") && strstr(refusal.message, "permitted"));
        EQUAL(nw_get_refusal(endpoint, 1, &refusal), NW_AGAIN);
        OK(nw_get_counts(endpoint, NW_RUNG_KERNEL_COPY, &counts));
        CHECK(counts.refused >= 1 && counts.received == 0);
    }
    OK(nw_barrier(endpoint, NW_FOREVER));
    OK(nw_close(endpoint));
}

static void close_at_exit(void) {
    FAILS(nw_disconnect(endpoint, -1), NW_ERROR_INVALID, "no peer");
    OK(nw_close(endpoint));
}

static void an_exit_handler_may_use_the_library(int rank) {
    OK(nw_open(CONFIG(.job = job, .rank = rank, .ranks = 2), &endpoint));
    OK(nw_barrier(endpoint, NW_FOREVER));
    CHECK(nw_close(NULL) < 0);
    atexit(close_at_exit);
}

int main(void) {
    RUN(a_child_opens_its_own_endpoint_and_its_death_is_seen, 1);
    RUN(a_refusal_costs_a_rung_and_can_be_read, 2);
    RUN(an_exit_handler_may_use_the_library, 2);
}
