// through host lat|bw SIZE..., as two ranks: the work and the line of `nearwire bench`, in C.
#include <nearwire.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { SAMPLES = 5, WINDOW = 64 };
static const double SECONDS_PER_SAMPLE = 0.02;

static nw_endpoint *endpoint;
static int rank, is_bw;
static char *there, *back;

static int check(int code) {
    if (code < 0) {
        fprintf(stderr, "%s\n", nw_last_error());
        exit(1);
    }
    return code;
}

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec * 1e-9;
}

static void pass(int sender, void *buffer, size_t len) {
    check(rank == sender ? nw_send(endpoint, buffer, len, !rank, 0, NULL, NULL)
                         : nw_recv(endpoint, buffer, len, !rank, 0, NULL, NULL));
}

static void window(size_t len) {
    int pending = 0;
    for (char *at = there; at < there + WINDOW * len; at += len) {
        pending += NW_PENDING == check(rank ? nw_irecv(endpoint, at, len, 0, 0, NULL, 0, NULL)
                                            : nw_isend(endpoint, at, len, 1, 0, NULL, 0, NULL));
    }
    for (nw_completion completion; pending--;) {
        check(nw_poll(endpoint, NW_FOREVER, &completion));
        check(completion.code);
    }
}

// The seconds for each round.
static double rounds(long count, size_t len) {
    double start = now();
    for (long round = 0; round < count; round++) {
        is_bw ? window(len) : pass(0, there, len);
        pass(1, back, is_bw ? 1 : len);
    }
    return (now() - start) / count;
}

static int by_value(const void *a, const void *b) {
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static double microseconds_per_message(size_t len) {
    size_t all = is_bw ? WINDOW * len : len;
    there = malloc(all), back = malloc(len);
    for (size_t at = 0; at < all; at++) {
        there[at] = rank ? 0 : at % 127 + 1;
    }
    memset(back, rank, len);
    rounds(3, len);
    long count = SECONDS_PER_SAMPLE / rounds(5, len) + 2;
    pass(0, &count, sizeof count);
    double samples[SAMPLES];
    for (int sample = 0; sample < SAMPLES; sample++) {
        samples[sample] = rounds(count, len) / (is_bw ? WINDOW : 2);
    }
    for (size_t at = 0; at < all; at++) {
        if (there[at] != (char)(at % 127 + 1) || back[is_bw ? 0 : at] != 1) {
            fprintf(stderr, "wrong data at %zu bytes\n", len);
            exit(1);
        }
    }
    free(there), free(back);
    qsort(samples, SAMPLES, sizeof *samples, by_value);
    return samples[SAMPLES / 2] * 1e6;
}

int main(int argc, char **argv) {
    check(nw_join(&endpoint));
    rank = nw_rank(endpoint), is_bw = argc > 2 && !strcmp(argv[2], "bw");
    if (!rank) {
        printf("host %s:", is_bw ? "bw (MB/s)" : "lat (us)");
    }
    for (int arg = 3; arg < argc; arg++) {
        size_t len = strtoull(argv[arg], NULL, 10);
        double time = microseconds_per_message(len);
        if (!rank) {
            printf(" %zu=%.3f%s", len, is_bw ? len / time : time, arg + 1 < argc ? "" : "\n");
        }
    }
    return check(nw_close(endpoint));
}
