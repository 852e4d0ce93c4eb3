/* Usage: job PART...   Runs each part on every rank, and checks every byte. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdint.h>

#include "check.h"

static int rank, ranks, next, previous;
static char *program;

static const int SIZES[] = {0, 1, 34, 35, 257, 1100, 4096, 16384, 16500, 65536, 300000, 1 << 20};

/* One message each way, from and into buffers with these strides. */
static void swap(MPI_Comm comm, int to, int from, int tag, int len, const int stride[2], int sync) {
    int own;
    MPI_Comm_rank(comm, &own);
    unsigned char *out = calloc(len + 1, stride[0]), *in = calloc(len + 1, stride[1]);
    for (int at = 0; at < len; at++) {
        out[at * stride[0]] = pattern(at, own + tag + len);
    }
    MPI_Datatype types[] = {strided(len, stride[0]), strided(len, stride[1])};
    MPI_Request receive;
    MPI_Irecv(in, 1, types[1], from, tag, comm, &receive);
    (sync ? MPI_Ssend : MPI_Send)(out, 1, types[0], to, tag, comm);
    MPI_Wait(&receive, MPI_STATUS_IGNORE);
    CHECK(matches(in, len, stride[1], from + tag + len) && in[len * stride[1]] == 0);
    MPI_Type_free(types);
    MPI_Type_free(types + 1);
    free(out);
    free(in);
}

static void every_size(MPI_Comm comm, int to, int from, int tag) {
    static const int STRIDES[][2] = {{1, 1}, {2, 1}, {1, 3}};
    for (size_t size = 0; size < COUNT(SIZES); size++) {
        for (size_t way = 0; way < 2 * COUNT(STRIDES); way++) {
            swap(comm, to, from, tag, SIZES[size], STRIDES[way / 2], way % 2);
        }
    }
}

static void messages(void) {
    every_size(MPI_COMM_WORLD, next, previous, 1);
}

/* Far more than a lane holds, all sent before any is received. */
static void flood(void) {
    enum { MESSAGES = 2000, LONGEST = 40000 };
    static MPI_Request sends[MESSAGES];
    unsigned char *out = filled(LONGEST, rank), *in = malloc(LONGEST);
    for (int i = 0; i < MESSAGES; i++) {
        int len = i % 5 ? i % 200 : i * 20;
        MPI_Isend(out, len, MPI_BYTE, next, i, MPI_COMM_WORLD, sends + i);
    }
    for (int i = 0; i < MESSAGES; i++) {
        int len;
        MPI_Status status;
        memset(in, 0, LONGEST);
        MPI_Recv(in, LONGEST, MPI_BYTE, previous, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
        MPI_Get_count(&status, MPI_BYTE, &len);
        CHECK(status.MPI_TAG == i && len == (i % 5 ? i % 200 : i * 20));
        CHECK(matches(in, len, 1, previous));
    }
    MPI_Waitall(MESSAGES, sends, MPI_STATUSES_IGNORE);
    MPI_Barrier(MPI_COMM_WORLD);
}

static void halves(void) {
    MPI_Comm half;
    int own, size;
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
    MPI_Comm_rank(half, &own);
    MPI_Comm_size(half, &size);
    every_size(half, (own + 1) % size, (own + size - 1) % size, 2);
    MPI_Comm_free(&half);
}

static void windows(void) {
    enum { LEN = 1 << 20, ROUNDS = 50 };
    unsigned char *exposed = calloc(LEN, 1), *in = malloc(LEN);
    MPI_Win window;
    MPI_Win_create(exposed, LEN, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window);
    for (size_t size = 0; size < COUNT(SIZES); size++) {
        int len = SIZES[size], at = (LEN - len) / 3;
        unsigned char *out = filled(len, rank + size);
        MPI_Win_fence(0, window);
        MPI_Put(out, len, MPI_BYTE, next, at, len, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(matches(exposed + at, len, 1, previous + size));
        MPI_Get(in, len, MPI_BYTE, next, at, len, MPI_BYTE, window);
        MPI_Win_fence(0, window);
        CHECK(matches(in, len, 1, rank + size));
        free(out);
    }
    MPI_Win_free(&window);

    /* Started without the command, Open MPI uses the BTL's atomics for these sums. */
    static struct { int64_t wide, swapped; int32_t narrow, beside; } counters;
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "acc_single_intrinsic", "true");
    MPI_Win_create(&counters, sizeof counters, 1, info, MPI_COMM_WORLD, &window);
    MPI_Win_lock_all(0, window);
    int64_t step = 1L << 33, sum = 0, old, guess = 0;
    int32_t down = -1, narrow;
    for (int i = 0; i < ROUNDS; i++) {
        MPI_Fetch_and_op(&step, &old, MPI_INT64_T, 0, 0, MPI_SUM, window);
        MPI_Fetch_and_op(&down, &narrow, MPI_INT32_T, 0, 16, MPI_SUM, window);
        MPI_Win_flush(0, window);
        sum += old / step + narrow * 2;
        for (int won = 0; !won; guess = old + won) {
            int64_t more = guess + 1;
            MPI_Compare_and_swap(&more, &guess, &old, MPI_INT64_T, 0, 8, window);
            MPI_Win_flush(0, window);
            won = old == guess;
        }
    }
    MPI_Win_unlock_all(window);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT64_T, MPI_SUM, MPI_COMM_WORLD);
    MPI_Win_free(&window);
    int64_t total = ROUNDS * ranks;
    CHECK(sum == -total * (total - 1) / 2);
    CHECK(rank != 0 || (counters.wide == total * step && counters.swapped == total));
    CHECK(rank != 0 || (counters.narrow == -total && counters.beside == 0));
}

static void *thread(void *tag) {
    every_size(MPI_COMM_WORLD, next, previous, (intptr_t)tag);
    return NULL;
}

static void threads(void) {
    pthread_t all[3];
    for (size_t i = 0; i < COUNT(all); i++) {
        CHECK(pthread_create(all + i, NULL, thread, (void *)(10 + i)) == 0);
    }
    for (size_t i = 0; i < COUNT(all); i++) {
        pthread_join(all[i], NULL);
    }
}

/* A parent and its child, each alone in its world. Either may end first. */
static void spawn(void) {
    MPI_Comm other;
    MPI_Comm_get_parent(&other);
    if (other == MPI_COMM_NULL) {
        char *parts[] = {"spawn", NULL};
        MPI_Comm_spawn(program, parts, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF, &other,
                       MPI_ERRCODES_IGNORE);
    }
    every_size(other, 0, 0, 3);
    MPI_Comm_disconnect(&other);
}

/* Rank 1 is killed while rank 0 waits for its second message. */
static void death(void) {
    for (int i = 0; i < 2; i++) {
        swap(MPI_COMM_WORLD, next, previous, 4, 8, (int[]){1, 1}, 0);
        if (rank == 1) {
            raise(SIGKILL);
        }
    }
}

/* Ranks 0 and 1 talk, and the others never do. */
static void pair(void) {
    if (rank < 2) {
        every_size(MPI_COMM_WORLD, !rank, !rank, 5);
    }
}

/* Each rank talks only to the one that is half the job away. */
static void across(void) {
    int other = (rank + ranks / 2) % ranks;
    every_size(MPI_COMM_WORLD, other, other, 6);
}

/* Has Open MPI claim the larger convertor of some other build. It is harmless to Open MPI itself. */
static void odd_layout(void) {
    size_t *class = dlsym(dlopen(NULL, RTLD_LAZY), "opal_convertor_t_class");
    CHECK(class != NULL);
    class[7] = 400;
}

/* Has ob1's receives claim to be of some other class. */
static void odd_receives(void) {
    MPI_Request request;
    MPI_Recv_init(NULL, 0, MPI_BYTE, previous, 0, MPI_COMM_WORLD, &request);
    **(const char ***)request = "odd";
    MPI_Request_free(&request);
}

int main(int argc, char **argv) {
    static const struct { const char *name; void (*run)(void); } PARTS[] = {
        {"messages", messages}, {"flood", flood}, {"halves", halves}, {"windows", windows},
        {"threads", threads},   {"spawn", spawn}, {"death", death},   {"pair", pair},
        {"across", across},     {"odd-receives", odd_receives},
    };
    CHECK(argc > 1);
    program = argv[0];
    int first = 1, level = strcmp(argv[1], "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE;
    if (!strcmp(argv[1], "odd-layout")) {
        odd_layout();
        first++;
    }
    int provided;
    MPI_Init_thread(NULL, NULL, level, &provided);
    CHECK(provided >= level);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    for (int i = first; i < argc; i++) {
        size_t part = 0;
        while (strcmp(PARTS[part].name, argv[i])) {
            CHECK(++part < COUNT(PARTS));
        }
        PARTS[part].run();
    }
    MPI_Finalize();
    printf("rank %d is done\n", rank);
}
