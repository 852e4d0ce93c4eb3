/* Buffers on the simulated GPU, whose memory faults when the CPU or the kernel touches it. They
 * are passed as an MPI that knows nothing of GPUs would: unregistered, with no descriptor. */
#include "rig.h"

enum { PINNED, MANAGED, DEVICE, POOL, EXPORTABLE_POOL, VMM, PRIVATE_VMM, KINDS };

static struct {
    char *(*alloc)(size_t kind, uint64_t len);
    int (*write)(char *address, const char *from, size_t len);
    int (*read)(const char *address, char *to, size_t len);
} *gpu;

static void start_on_gpu(void) {
    hints->caps &= ~FI_HMEM;
    open_domain();
    OK(fi_open_ops(&domain->fid, "nearwire-sim", 0, (void **)&gpu, NULL));
    start();
}

static char *on_gpu(size_t kind, size_t len, unsigned seed) {
    char *address = gpu->alloc(kind, len);
    CHECK(address);
    OK(gpu->write(address, pattern(len, seed), len));
    return address;
}

static int gpu_matches(const char *address, size_t len, unsigned seed) {
    char *bytes = blank(len);
    OK(gpu->read(address, bytes, len));
    return matches(bytes, len, seed);
}

static void send_every_size(size_t kind) {
    for (size_t len = 8; len < LARGE; len *= 64) {
        char *address = on_gpu(kind, len, rank ? 0 : len);
        OK(rank ? fi_trecv(ep, address, len, NULL, peer, 1, 0, ID(1)) : fi_tsend(ep, address, len, NULL, peer, 1, ID(1)));
        done(1);
        CHECK(gpu_matches(address, len, len));
    }
}

CASE(gpu_device) {
    start_on_gpu();
    send_every_size(DEVICE);
}

CASE(gpu_every_kind) {
    start_on_gpu();
    for (size_t kind = 0; kind < KINDS; kind++) {
        send_every_size(kind);
    }
}

CASE(gpu_inject) {
    start_on_gpu();
    char *address = on_gpu(DEVICE, 100, 0);
    for (unsigned round = 1; round < 200; round++) {
        if (rank == 0) {
            OK(gpu->write(address, pattern(100, round), 100));
            RETRY(fi_tinject(ep, address, 100, peer, 1));
        } else {
            OK(fi_trecv(ep, address, 100, NULL, peer, 1, 0, ID(1)));
            done(1);
            CHECK(gpu_matches(address, 100, round));
        }
    }
}

/* A header on the host and a body on the GPU, as in MPICH's active messages. */
CASE(gpu_iovecs) {
    start_on_gpu();
    char *head = pattern(24, rank ? 0 : 1), *body = on_gpu(DEVICE, 50000, rank ? 0 : 2);
    struct iovec iov[] = {{head, 24}, {body, 50000}};
    OK(rank ? fi_recvv(ep, iov, NULL, 2, peer, ID(1)) : fi_sendv(ep, iov, NULL, 2, peer, ID(1)));
    done(1);
    CHECK(matches(head, 24, 1) && gpu_matches(body, 50000, 2));
}

CASE(gpu_injected_iovecs) {
    start_on_gpu();
    char *head = pattern(24, rank ? 0 : 1), *body = on_gpu(DEVICE, 200, rank ? 0 : 2);
    struct fi_msg msg = {(struct iovec[]){{head, 24}, {body, 200}}, NULL, 2, peer, ID(1), 0};
    if (rank == 0) {
        OK(fi_sendmsg(ep, &msg, FI_INJECT | FI_MATCH_COMPLETE));
        memset(head, 0, 24);
        OK(gpu->write(body, blank(200), 200));
    }
    meet();
    OK(rank ? fi_recvmsg(ep, &msg, 0) : 0);
    done(1);
    CHECK(rank == 0 || (matches(head, 24, 1) && gpu_matches(body, 200, 2)));
}

CASE(gpu_iovecs_in_one_allocation) {
    enum { LEN = 300000, PIECE = 100000 };
    start_on_gpu();
    char *bytes = on_gpu(DEVICE, LEN, rank), *wanted = pattern(LEN, rank), *found = blank(LEN);
    struct iovec iov[] = {{bytes + 2 * PIECE - 1, PIECE}, {bytes + 3, PIECE}};
    OK(rank ? fi_recvv(ep, iov, NULL, 2, peer, ID(1)) : fi_sendv(ep, iov, NULL, 2, peer, ID(1)));
    done(1);
    for (int at = 0; at < 2; at++) {
        size_t offset = (char *)iov[at].iov_base - bytes;
        memcpy(wanted + offset, pattern(LEN, 0) + offset, PIECE);
    }
    OK(gpu->read(bytes, found, LEN));
    OK(memcmp(found, wanted, LEN));
}

CASE(gpu_rma) {
    start_on_gpu();
    char *first = on_gpu(DEVICE, LARGE, rank), *second = on_gpu(DEVICE, LARGE, 9);
    struct fid_mr *mr;
    OK(fi_mr_reg(domain, first, LARGE, FI_REMOTE_READ | FI_REMOTE_WRITE, 0, 1, 0, &mr, NULL));
    meet();
    if (rank == 0) {
        OK(fi_read(ep, second, LARGE, NULL, peer, 0, 1, ID(1)));
        done(1);
        CHECK(gpu_matches(second, LARGE, 1));
        OK(fi_write(ep, first, LARGE, NULL, peer, 0, 1, ID(2)));
        done(2);
    }
    meet();
    CHECK(gpu_matches(first, LARGE, 0));
    OK(fi_close(&mr->fid));
}
