/* The machine's floors for two processes on two cores, with no library in the way.
 *   floor            prints half round trips in microseconds, by route and size
 *   floor flag       only the first of them, at once: it tells near cores from far ones
 * "work" rows rewrite the buffer before each send, as applications do. */
#define _GNU_SOURCE
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum { CAP = 16 << 20, RING = 256 << 10, CHUNK = 8 << 10 };

typedef struct {
    _Alignas(128) atomic_long v;
} Line;

static struct {
    Line flag[2], head[2], tail[2];
    pid_t pid[2];
    char ring[2][RING], heap[2][2][CAP];
} *b;

static int me;
static long sent, seen, head, tail;
static char *src, *dst;

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1e6 + t.tv_nsec / 1e3;
}

static void post(void) {
    atomic_store_explicit(&b->flag[me].v, ++sent, memory_order_release);
}

static void await(void) {
    ++seen;
    while (atomic_load_explicit(&b->flag[!me].v, memory_order_acquire) < seen) {
    }
}

static void cma(int write, size_t at, size_t n) {
    struct iovec l = {(write ? src : dst) + at, n}, r = {(write ? dst : src) + at, n};
    if ((write ? process_vm_writev : process_vm_readv)(b->pid[!me], &l, 1, &r, 1, 0) !=
        (ssize_t)n) {
        perror("cma");
        exit(1);
    }
}

/* The routes, in the order of their names in main. */
enum { FLAG, TWO_COPY_RING, KERNEL_COPY, KERNEL_COPY_HALVES, HEAP_HALVES };

static void one_way(int how, int sending, size_t n) {
    size_t h = n / 2;
    switch (how) {
    case FLAG:
        sending ? post() : await();
        break;
    case TWO_COPY_RING:
        for (size_t at = 0; at < n; at += CHUNK) {
            size_t k = n - at < CHUNK ? n - at : CHUNK;
            if (sending) {
                while (head - b->tail[me].v >= RING / CHUNK) {
                }
                memcpy(b->ring[me] + head * CHUNK % RING, src + at, k);
                atomic_store_explicit(&b->head[me].v, ++head, memory_order_release);
            } else {
                while (b->head[!me].v == tail) {
                }
                memcpy(dst + at, b->ring[!me] + tail * CHUNK % RING, k);
                atomic_store_explicit(&b->tail[!me].v, ++tail, memory_order_release);
            }
        }
        break;
    case KERNEL_COPY:
        if (sending) {
            post();
            await();
        } else {
            await();
            cma(0, 0, n);
            post();
        }
        break;
    case KERNEL_COPY_HALVES:
        if (sending) {
            post();
            await();
            cma(1, h, n - h);
            post();
            await();
        } else {
            await();
            post();
            cma(0, 0, h);
            post();
            await();
        }
        break;
    case HEAP_HALVES:
        if (sending) {
            post();
            await();
            memcpy(b->heap[!me][1] + h, b->heap[me][0] + h, n - h);
            post();
            await();
        } else {
            await();
            post();
            memcpy(b->heap[me][1], b->heap[!me][0], h);
            post();
            await();
        }
        break;
    }
}

static int by_value(const void *x, const void *y) {
    return (*(double *)x > *(double *)y) - (*(double *)x < *(double *)y);
}

int main(int argc, char **argv) {
    int only_flag = argc > 1 && !strcmp(argv[1], "flag");
    int pages = only_flag ? 0 : MAP_POPULATE;
    b = mmap(0, sizeof *b, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | pages, -1, 0);
    src = malloc(CAP);
    dst = malloc(CAP);
    cpu_set_t all, one;
    sched_getaffinity(0, sizeof all, &all);
    me = fork() == 0;
    alarm(55);
    b->pid[me] = getpid();
    for (int c = 0, k = 0; c < CPU_SETSIZE; c++) {
        if (CPU_ISSET(c, &all) && k++ == me) {
            CPU_ZERO(&one);
            CPU_SET(c, &one);
            sched_setaffinity(0, sizeof one, &one);
        }
    }
    if (!only_flag) {
        memset(src, 1, CAP);
        memset(dst, 1, CAP);
    }
    post();
    await();
    const char *name[] = {"flag", "two-copy ring", "kernel copy", "kernel copy, both halves",
                          "shared heap, both halves"};
    size_t sizes[] = {8, 4096, 65536, 1 << 20, CAP};
    for (int work = 0; work < (only_flag ? 1 : 2); work++) {
        for (int how = work; how < (only_flag ? 1 : 5); how++) {
            if (!me) {
                printf("%s%s:", work ? "work " : "", name[how]);
            }
            for (int s = !!how; s < (how ? 5 : 1); s++) {
                size_t n = sizes[s];
                int rounds = only_flag ? 2000 : 2 + 3e7 / (n + 2000);
                double t[5];
                for (int k = 0; k < 5; k++) {
                    double t0 = now();
                    for (int i = 0; i < 2 * rounds; i++) {
                        int sending = i % 2 == me;
                        if (work && sending) {
                            memset(how == HEAP_HALVES ? b->heap[me][0] : src, i, n);
                        }
                        one_way(how, sending, n);
                    }
                    t[k] = (now() - t0) / rounds / 2;
                }
                qsort(t, 5, sizeof *t, by_value);
                if (!me) {
                    printf(" %zu=%.3f", n, t[2]);
                }
            }
            if (!me) {
                puts("");
            }
        }
    }
    if (!me) {
        wait(0);
    }
}
