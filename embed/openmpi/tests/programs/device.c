/* Usage: device LIBRARY FROM TO [ruin]   For Open MPI 5, on two ranks.
 *
 * Sends from one kind of memory to another on the simulated GPU of LIBRARY, which is the BTL built
 * with the feature `sim`. That memory faults if the CPU touches it. Open MPI's accelerator is its
 * `null` one, with the two calls replaced that ob1 needs. */
#include <dlfcn.h>
#include <stdbool.h>
#include <stdint.h>

#include "check.h"

enum { ROOM = 16 << 20, STRIDED = 300 };
/* In the order of the simulated driver's allocators. */
static const char *KINDS[] = {"pinned", "managed", "device", "pool", "exportable-pool", "vmm"};

static unsigned char *(*sim_alloc)(size_t, size_t);
static bool (*sim_write)(void *, const void *, size_t), (*sim_read)(const void *, void *, size_t);
static unsigned char *device;
static long packed;

static bool is_device(const void *address) {
    return device && (uintptr_t)address - (uintptr_t)device < ROOM;
}

static int check_address(const void *address, int *id, uint64_t *flags) {
    *id = 0;
    *flags = 0;
    return is_device(address);
}

static void copy(void *to, const void *from, size_t len) {
    if (is_device(to)) {
        CHECK(sim_write(to, from, len));
    } else if (is_device(from)) {
        CHECK(sim_read(from, to, len));
    } else {
        memcpy(to, from, len);
    }
}

static int accelerator_copy(int to_id, int from_id, void *to, const void *from, size_t len, int way) {
    (void)to_id, (void)from_id, (void)way;
    packed += len;
    copy(to, from, len);
    return 0;
}

int main(int argc, char **argv) {
    CHECK(argc >= 4);
    int rank = atoi(getenv("OMPI_COMM_WORLD_RANK"));
    void *library = dlopen(argv[1], RTLD_NOW);
    CHECK(library && (sim_alloc = dlsym(library, "nearwire_sim_alloc")));
    sim_write = dlsym(library, "nearwire_sim_write");
    sim_read = dlsym(library, "nearwire_sim_read");
    for (size_t kind = 0; kind < COUNT(KINDS); kind++) {
        if (!strcmp(KINDS[kind], argv[2 + rank])) {
            CHECK(device = sim_alloc(kind, ROOM));
        }
    }
    CHECK(device || !strcmp(argv[2 + rank], "host"));
    unsigned char *buffer = device ? device : malloc(ROOM), *got = malloc(ROOM);

    MPI_Init(NULL, NULL);
    void **accelerator = dlsym(dlopen(NULL, RTLD_LAZY), "opal_accelerator");
    CHECK(accelerator != NULL);
    accelerator[0] = check_address;
    accelerator[6] = accelerator_copy;
    if (argc > 4 && rank == 1) {
        ((void (*)(uint32_t))dlsym(library, "nearwire_sim_ruin"))(700);
    }

    static const int SIZES[] = {8 << 20, 100000, 4096, 8};
    for (size_t size = 0; size < COUNT(SIZES); size++) {
        int len = SIZES[size];
        if (rank == 0) {
            copy(buffer + 64, filled(len, size), len);
            MPI_Send(buffer + 64, len, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        } else {
            MPI_Recv(buffer + 8, len, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            copy(got, buffer + 8, len);
            CHECK(matches(got, len, 1, size));
        }
    }
    printf("rank %d: Open MPI copied %ld bytes\n", rank, packed);

    /* Open MPI packs a strided buffer itself. */
    if (rank == 0) {
        for (int at = 0; at < STRIDED; at++) {
            got[2 * at] = pattern(at, 9);
        }
        copy(buffer, got, 2 * STRIDED);
        MPI_Send(buffer, 1, strided(STRIDED, 2), 1, 0, MPI_COMM_WORLD);
    } else {
        MPI_Recv(buffer, 1, strided(STRIDED, 3), 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        copy(got, buffer, 3 * STRIDED);
        CHECK(matches(got, STRIDED, 3, 9));
    }
    MPI_Finalize();
    printf("rank %d is done\n", rank);
}
