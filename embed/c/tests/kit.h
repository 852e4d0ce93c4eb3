// Checks, byte patterns, and processes. Each case runs in processes of its own, with a deadline.
#ifndef KIT_H
#define KIT_H
#define _GNU_SOURCE
#include <nearwire.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { DEADLINE_SECONDS = 120, MILLISECOND = 1000000, LARGE = 3 << 20 };

#ifndef LAST_ERROR
#define LAST_ERROR nw_last_error()
#endif

#define EQUAL(got, wanted)                                                                         \
    do {                                                                                           \
        long long got_ = (got), wanted_ = (wanted);                                                \
        if (got_ != wanted_) {                                                                     \
            fprintf(stderr, "%s:%d: %s is %lld, not %lld (last error: %s)\n", __FILE__, __LINE__,  \
                    #got, got_, wanted_, LAST_ERROR);                                              \
            _exit(1);                                                                              \
        }                                                                                          \
    } while (0)
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, NW_OK)
#define FAILS(call, code, words)                                                                   \
    do {                                                                                           \
        EQUAL(call, code);                                                                         \
        CHECK(strstr(LAST_ERROR, words));                                                          \
    } while (0)
#define OPTIONS(...) (&(nw_options){.size = sizeof(nw_options), __VA_ARGS__})
#define CONFIG(...) (&(nw_config){.size = sizeof(nw_config), __VA_ARGS__})
#define SETTINGS(...) ((const char *const[]){__VA_ARGS__, NULL})
#define RUN(body, ranks) run(#body, body, ranks)

// The name of the running case's job.
static char job[64];

static inline unsigned char byte_at(size_t at, unsigned seed) {
    return (at * 2654435761u >> 13) + seed * 37 + 1;
}

static inline void *fill(void *bytes, size_t len, unsigned seed) {
    for (size_t at = 0; at < len; at++) {
        ((unsigned char *)bytes)[at] = byte_at(at, seed);
    }
    return bytes;
}

static inline int has_pattern(const void *bytes, size_t len, unsigned seed) {
    size_t at = 0;
    while (at < len && ((const unsigned char *)bytes)[at] == byte_at(at, seed)) {
        at++;
    }
    return at == len;
}

static inline pid_t start_process(void) {
    pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        alarm(DEADLINE_SECONDS);
    }
    return child;
}

static inline int exit_status(pid_t child) {
    int status;
    EQUAL(waitpid(child, &status, 0), child);
    return status;
}

static inline void run(const char *name, void (*body)(int rank), int ranks) {
    pid_t children[ranks];
    int failures = 0;
    snprintf(job, sizeof job, "%s-%d", name, getpid());
    for (int rank = 0; rank < ranks; rank++) {
        if ((children[rank] = start_process()) == 0) {
            body(rank);
            exit(0);
        }
    }
    for (int rank = 0; rank < ranks; rank++) {
        failures += exit_status(children[rank]) != 0;
    }
    fprintf(stderr, "%s ... %s\n", name, failures ? "FAILED" : "ok");
    if (failures) {
        exit(1);
    }
}
#endif
