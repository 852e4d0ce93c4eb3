/* What the test programs share: a pattern for each message, and a check that ends the job. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: failed: %s\n", __FILE__, __LINE__, #condition);                \
            _Exit(2);                                                                              \
        }                                                                                          \
    } while (0)

static inline unsigned char pattern(size_t at, size_t seed) {
    return (at * 2654435761u + seed * 40503u) >> 11;
}

static inline unsigned char *filled(size_t len, size_t seed) {
    unsigned char *bytes = malloc(len + 1);
    for (size_t at = 0; at < len; at++) {
        bytes[at] = pattern(at, seed);
    }
    return bytes;
}

static inline int matches(const unsigned char *bytes, size_t len, size_t stride, size_t seed) {
    for (size_t at = 0; at < len; at++) {
        if (bytes[at * stride] != pattern(at, seed)) {
            return 0;
        }
    }
    return 1;
}

/* `len` bytes, each `stride` after the last. */
static inline MPI_Datatype strided(int len, int stride) {
    MPI_Datatype type;
    MPI_Type_vector(len, 1, stride, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    return type;
}
