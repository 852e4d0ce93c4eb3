/* Rules of MPI that a transport can break. `rules NAME` checks one, on two ranks unless it
 * says otherwise. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "rank %d, line %d: not so: %s\n", rank, __LINE__, #condition);         \
            MPI_Abort(WORLD, 1);                                                                   \
        }                                                                                          \
    } while (0)

static int rank;

/* These two pass a number while both ranks stay outside MPI. */
static void tell(const char *name, int number) {
    char text[16];
    snprintf(text, sizeof text, "%d", number);
    CHECK(symlink(text, name) == 0);
}

static int hear(const char *name) {
    char text[16] = "";
    while (readlink(name, text, sizeof text - 1) < 0) {
        usleep(1000);
    }
    return atoi(text);
}

static char *filled(int len, int byte) { return memset(malloc(len + 1), byte, len + 1); }

static int is_filled(const char *bytes, int len, int byte) {
    return len == 0 || (bytes[0] == (char)byte && !memcmp(bytes, bytes + 1, len - 1));
}

/* `ahead` other receives have ended just before, which the MPI has yet to hear of. */
static void cancel_one(int len, int source, int ahead, int byte) {
    char *bytes = filled(len, rank ? 0 : byte);
    MPI_Request request, others[ahead + 1];
    MPI_Status status;
    for (int at = 0; rank == 0 && at < ahead; at++) {
        MPI_Send(NULL, 0, MPI_BYTE, 1, 1, WORLD);
    }
    if (rank == 0) {
        MPI_Send(bytes, len, MPI_BYTE, 1, 2, WORLD);
    } else {
        MPI_Probe(0, 2, WORLD, &status);
        for (int at = 0; at < ahead; at++) {
            MPI_Irecv(NULL, 0, MPI_BYTE, 0, 1, WORLD, &others[at]);
        }
        int cancelled, waits;
        MPI_Irecv(bytes, len, MPI_BYTE, source, 2, WORLD, &request);
        MPI_Cancel(&request);
        MPI_Wait(&request, &status);
        MPI_Test_cancelled(&status, &cancelled);
        MPI_Iprobe(0, 2, WORLD, &waits, &status);
        CHECK(cancelled ? waits : is_filled(bytes, len, byte));
        if (cancelled) {
            MPI_Recv(bytes, len, MPI_BYTE, 0, 2, WORLD, &status);
        }
        MPI_Waitall(ahead, others, MPI_STATUSES_IGNORE);
    }
    MPI_Barrier(WORLD);
    free(bytes);
}

/* A cancel either leaves the message for a later receive, or fails and delivers it. */
static void cancel_arrived(void) {
    const int lens[] = {4, 5000, 70000, 3000000};
    for (int round = 0; round < 8 * COUNT(lens); round++) {
        cancel_one(lens[round / 8], round & 1 ? 0 : MPI_ANY_SOURCE, round & 2 ? 40 : 0, round + 1);
    }
    MPI_Request request;
    MPI_Status status;
    int cancelled;
    MPI_Irecv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, 3, WORLD, &request);
    MPI_Cancel(&request);
    MPI_Wait(&request, &status);
    MPI_Test_cancelled(&status, &cancelled);
    CHECK(cancelled);
}

/* More sends wait than there are exposures, and a barrier behind them still arrives. */
static void many_isends(void) {
    enum { SENDS = 400000, LEN = 800 };
    static MPI_Request requests[SENDS];
    char *bytes = filled(LEN, rank ? 0 : 7);
    for (int at = 0; rank == 0 && at < SENDS; at++) {
        MPI_Isend(bytes, LEN, MPI_BYTE, 1, at % 1000, WORLD, &requests[at]);
    }
    MPI_Barrier(WORLD);
    for (int at = 0; rank == 1 && at < SENDS; at++) {
        MPI_Status status;
        MPI_Recv(memset(bytes, 0, LEN), LEN, MPI_BYTE, 0, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_TAG == at % 1000 && is_filled(bytes, LEN, 7));
    }
    if (rank == 0) {
        MPI_Waitall(SENDS, requests, MPI_STATUSES_IGNORE);
    }
}

/* If each cancel looked at every receive, this many would outlast the job's time. */
static void many_cancels(void) {
    enum { RECEIVES = 200000 };
    static MPI_Request requests[RECEIVES];
    int unused, cancelled;
    for (int at = 0; at < RECEIVES; at++) {
        MPI_Irecv(&unused, 1, MPI_INT, !rank, 0, WORLD, &requests[at]);
    }
    for (int at = 0; at < RECEIVES; at++) {
        MPI_Status status;
        MPI_Cancel(&requests[at]);
        MPI_Wait(&requests[at], &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(cancelled);
    }
    MPI_Barrier(WORLD);
}

/* MPI_Isend returns while the receiver is outside MPI. Those that have then completed arrive while
 * the sender is outside. */
static void isend_is_local(void) {
    enum { SENDS = 3000, LONGEST = 256 };
    static MPI_Request requests[SENDS];
    static char bytes[SENDS][LONGEST];
    if (rank == 0) {
        for (int at = 0; at < SENDS; at++) {
            memset(bytes[at], at, LONGEST);
            MPI_Isend(bytes[at], at % (LONGEST + 1), MPI_BYTE, 1, at, WORLD, &requests[at]);
        }
        int completed = 0, has = 1;
        while (has && completed < SENDS) {
            MPI_Test(&requests[completed], &has, MPI_STATUS_IGNORE);
            completed += has;
        }
        memset(bytes, 0, completed * LONGEST);
        tell("completed", completed);
        hear("received");
        MPI_Waitall(SENDS, requests, MPI_STATUSES_IGNORE);
        return;
    }
    int completed = hear("completed"), len;
    for (int at = 0; at < SENDS; at++) {
        MPI_Status status;
        MPI_Recv(bytes[0], LONGEST, MPI_BYTE, 0, MPI_ANY_TAG, WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &len);
        CHECK(status.MPI_TAG == at && len == at % (LONGEST + 1) && is_filled(bytes[0], len, at));
        if (at == completed - 1) {
            tell("received", 0);
        }
    }
}

/* No rule promises it, but programs count on a short MPI_Send returning before its receive. */
static void send_is_eager(void) {
    char *bytes = filled(1000, rank);
    MPI_Send(bytes, 1000, MPI_BYTE, !rank, 0, WORLD);
    MPI_Recv(bytes, 1000, MPI_BYTE, !rank, 0, WORLD, MPI_STATUS_IGNORE);
    CHECK(is_filled(bytes, 1000, !rank));
}

/* The sender frees its requests, and is in MPI_Finalize before the first receive. */
static void freed_send(void) {
    const int lens[] = {1000000, 8, 5000, 70000};
    if (rank == 1) {
        hear("finalizing");
        usleep(200000);
    }
    for (int at = 0; at < 10 * COUNT(lens); at++) {
        int len = lens[at % COUNT(lens)];
        if (rank == 0) {
            MPI_Request request;
            MPI_Isend(filled(len, at + 1), len, MPI_BYTE, 1, 0, WORLD, &request);
            MPI_Request_free(&request);
        } else {
            char *bytes = filled(len, 0);
            MPI_Recv(bytes, len, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
            CHECK(is_filled(bytes, len, at + 1));
        }
    }
    if (rank == 0) {
        tell("finalizing", 0);
    }
}

/* The receive has `room` bytes, `stride` apart. */
static void truncate_one(int len, int room, int stride, int is_posted_first) {
    char *bytes = filled(2 * len, rank ? 0 : 7);
    MPI_Request request;
    MPI_Datatype type;
    MPI_Type_vector(room, 1, stride, MPI_BYTE, &type);
    MPI_Type_commit(&type);
    if (rank == 1 && is_posted_first) {
        MPI_Irecv(bytes, 1, type, 0, 0, WORLD, &request);
    }
    MPI_Barrier(WORLD);
    if (rank == 0) {
        CHECK(MPI_Send(bytes, len, MPI_BYTE, 1, 0, WORLD) == MPI_SUCCESS);
    } else {
        if (!is_posted_first) {
            MPI_Probe(0, 0, WORLD, MPI_STATUS_IGNORE);
            MPI_Irecv(bytes, 1, type, 0, 0, WORLD, &request);
        }
        int class;
        MPI_Error_class(MPI_Wait(&request, MPI_STATUS_IGNORE), &class);
        CHECK(class == MPI_ERR_TRUNCATE);
        CHECK(is_filled(bytes + room * stride, 2 * len - room * stride, 0));
    }
    MPI_Type_free(&type);
    free(bytes);
}

/* A message that is too long is an error, and writes nothing past its buffer. */
static void truncated(void) {
    const int lens[] = {200, 20000, 200000, 3000000};
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    for (int round = 0; round < 4 * COUNT(lens); round++) {
        int len = lens[round / 4];
        const int rooms[] = {0, 96, len / 2, len - 1};
        for (int at = 0; at < COUNT(rooms); at++) {
            truncate_one(len, rooms[at], round & 1 ? 2 : 1, round & 2);
        }
    }
}

/* Rank 1 works on a window of one element, which lies at the end of an aligned word. */
static void accumulate_on(MPI_Datatype type, MPI_Op op) {
    const uint64_t high = 0xc1c2c3c4c5c6c7c8, low = 7;
    uint64_t word = high, expected = high, fetched = 0;
    int size;
    MPI_Type_size(type, &size);
    int offset = sizeof word - size;
    MPI_Win window;
    MPI_Win_create((char *)&word + offset, size, 1, MPI_INFO_NULL, WORLD, &window);
    for (int fetches = 0; fetches < 2; fetches++) {
        word = expected = high;
        MPI_Win_fence(0, window);
        if (rank == 1 && fetches) {
            MPI_Fetch_and_op(&low, &fetched, type, 0, 0, op, window);
        } else if (rank == 1) {
            MPI_Accumulate(&low, 1, type, 0, 0, 1, type, op, window);
        }
        MPI_Win_fence(0, window);
        int is_signed = type == MPI_INT32_T || type == MPI_INT64_T || type == MPI_DOUBLE;
        if (op == MPI_SUM) {
            MPI_Reduce_local(&low, (char *)&expected + offset, 1, type, op);
        } else if (op == MPI_REPLACE || (op == MPI_MAX) == is_signed) {
            memcpy((char *)&expected + offset, &low, size);
        }
        CHECK(word == (rank ? high : expected));
    }
    CHECK(rank == 0 || !memcmp(&fetched, (const char *)&high + offset, size));
    MPI_Win_free(&window);
}

/* The same on an element of two 4-byte halves, which at offset 4 lies in two aligned words. */
static void accumulate_pair(MPI_Datatype type, MPI_Op op, int offset, const void *before,
                            const void *operand, const void *after) {
    _Alignas(8) char words[16], expected[16], fetched[8];
    MPI_Win window;
    MPI_Win_create(words, sizeof words, 1, MPI_INFO_NULL, WORLD, &window);
    for (int fetches = 0; fetches < 2; fetches++) {
        memcpy((char *)memset(words, 9, sizeof words) + offset, before, 8);
        memcpy((char *)memset(expected, 9, sizeof words) + offset, rank ? before : after, 8);
        MPI_Win_fence(0, window);
        if (rank == 1 && fetches) {
            MPI_Fetch_and_op(operand, fetched, type, 0, offset, op, window);
        } else if (rank == 1) {
            MPI_Accumulate(operand, 1, type, 0, offset, 1, type, op, window);
        }
        MPI_Win_fence(0, window);
        CHECK(!memcmp(words, expected, sizeof words));
    }
    CHECK(rank == 0 || !memcmp(fetched, before, 8));
    MPI_Win_free(&window);
}

/* The old values go to a buffer with gaps. */
static void fetch_apart(void) {
    double numbers[] = {1, 2}, added[] = {10, 20}, fetched[] = {0, 0, 0};
    MPI_Datatype apart;
    MPI_Type_vector(2, 1, 2, MPI_DOUBLE, &apart);
    MPI_Type_commit(&apart);
    MPI_Win window;
    MPI_Win_create(numbers, sizeof numbers, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    MPI_Get_accumulate(added, 2, MPI_DOUBLE, fetched, 1, apart, !rank, 0, 2, MPI_DOUBLE, MPI_SUM,
                       window);
    MPI_Win_fence(0, window);
    CHECK(numbers[0] == 11 && numbers[1] == 22);
    CHECK(fetched[0] == 1 && fetched[1] == 0 && fetched[2] == 2);
    MPI_Win_free(&window);
    MPI_Type_free(&apart);
}

/* One-sided operations heed their type, and lose no update. */
static void accumulates(void) {
    const MPI_Datatype types[] = {MPI_UINT64_T, MPI_UINT32_T, MPI_UINT16_T, MPI_UINT8_T,
                                  MPI_INT64_T,  MPI_INT32_T,  MPI_DOUBLE};
    const MPI_Op ops[] = {MPI_MIN, MPI_MAX, MPI_SUM, MPI_REPLACE};
    for (int at = 0; at < COUNT(types) * COUNT(ops); at++) {
        accumulate_on(types[at / COUNT(ops)], ops[at % COUNT(ops)]);
    }
    const float numbers[] = {3, 4}, added[] = {1, 2}, sums[] = {4, 6};
    const int lesser[] = {3, 4}, greater[] = {5, 6};
    for (int offset = 0; offset <= 4; offset += 4) {
        accumulate_pair(MPI_C_FLOAT_COMPLEX, MPI_SUM, offset, numbers, added, sums);
        accumulate_pair(MPI_C_FLOAT_COMPLEX, MPI_REPLACE, offset, numbers, added, added);
        accumulate_pair(MPI_2INT, MPI_MAXLOC, offset, lesser, greater, greater);
        accumulate_pair(MPI_2INT, MPI_MINLOC, offset, lesser, greater, lesser);
        accumulate_pair(MPI_2INT, MPI_REPLACE, offset, lesser, greater, greater);
    }
    fetch_apart();

    MPI_Win window;
    int count = 0, one = 1, before;
    MPI_Win_create(&count, sizeof count, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_fence(0, window);
    for (int at = 0; at < 100; at++) {
        MPI_Fetch_and_op(&one, &before, MPI_INT, 0, 0, MPI_SUM, window);
    }
    MPI_Win_fence(0, window);
    CHECK(count == (rank ? 0 : 200));
    MPI_Win_free(&window);
}

/* Three ranks raise one count: rank 1 by accumulates, and the others by swaps. */
static void swaps(void) {
    enum { STEPS = 500 };
    int64_t count = 0, one = 1, seen = 0;
    MPI_Win window;
    MPI_Win_create(&count, sizeof count, 1, MPI_INFO_NULL, WORLD, &window);
    MPI_Win_lock_all(0, window);
    MPI_Barrier(WORLD);
    for (int steps = 0; steps < STEPS;) {
        int64_t guess = seen, more = seen + 1;
        if (rank == 1) {
            MPI_Accumulate(&one, 1, MPI_INT64_T, 0, 0, 1, MPI_INT64_T, MPI_SUM, window);
        } else {
            MPI_Compare_and_swap(&more, &guess, &seen, MPI_INT64_T, 0, 0, window);
        }
        MPI_Win_flush(0, window);
        steps += seen == guess;
    }
    MPI_Win_unlock_all(window);
    MPI_Barrier(WORLD);
    MPI_Win_free(&window);
    CHECK(count == (rank ? 0 : 3 * STEPS));
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Barrier(WORLD);
#define RULE(name) {#name, name}
    const struct {
        const char *name;
        void (*check)(void);
    } rules[] = {RULE(cancel_arrived), RULE(isend_is_local), RULE(freed_send),
                 RULE(send_is_eager),  RULE(truncated),      RULE(accumulates),
                 RULE(swaps),          RULE(many_isends),    RULE(many_cancels)};
    int at = 0;
    while (strcmp(rules[at].name, argv[1])) {
        CHECK(++at < COUNT(rules));
    }
    rules[at].check();
    MPI_Finalize();
}
