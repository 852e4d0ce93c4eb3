/* layer KIND CASE...: what the MPI layer promises. Most cases compare a call on memory of that kind
 * with what the MPI itself does on the host, in a call that the layer passes on. */
#include "memory.h"
#include <pthread.h>
#include <signal.h>
#include <unistd.h>
#ifdef OPEN_MPI
#include <mpi-ext.h>
#endif

#define W MPI_COMM_WORLD
#define LEN(array) ((int)(sizeof(array) / sizeof *(array)))
enum { MOST = 64, TYPES = 17 };
static int me, size;

/* A source and a target of the chosen kind, the same on the host, and room to look at a target. */
static size_t room;
static int *source, *target, *host_source, *host_target, *seen;

static void fill(size_t len) {
    static size_t most;
    if (len > most) {
        most = len;
        source = allocate(len), target = allocate(len);
        host_source = malloc(len), host_target = malloc(len), seen = malloc(len);
    }
    room = len;
    for (size_t i = 0; i < len / 4; i++) host_source[i] = i * 7 + me * 1000003, host_target[i] = i % 251 - me;
    store(source, host_source, len), store(target, host_target, len);
}

static bool agrees(void) {
    load(seen, target, room);
    return !memcmp(seen, host_target, room);
}

static int class_of(int code) {
    MPI_Error_class(code, &code);
    return code;
}

/* Each constructor, nested and resized ones too. All lie in their first 1024 bytes. */
static MPI_Datatype datatype(int which) {
    MPI_Datatype made, inner, members[] = {MPI_SHORT_INT, MPI_CHAR, MPI_DOUBLE};
    int lens[] = {2, 1, 3}, places[] = {7, 0, 3}, sizes[] = {4, 5, 6}, parts[] = {2, 3, 2}, starts[] = {1, 2, 3};
    int ways[] = {MPI_DISTRIBUTE_CYCLIC, MPI_DISTRIBUTE_BLOCK, MPI_DISTRIBUTE_NONE}, grid[] = {2, 2, 1};
    int blocks[] = {1, MPI_DISTRIBUTE_DFLT_DARG, MPI_DISTRIBUTE_DFLT_DARG}, swapped[] = {1, 0};
    MPI_Aint offsets[] = {64, 8, 24};
    MPI_Type_vector(3, 2, 4, MPI_INT, &inner);
    switch (which) {
    case 0: MPI_Type_dup(MPI_INT, &made); break;
    case 1: MPI_Type_dup(inner, &made); break;
    case 2: MPI_Type_contiguous(3, inner, &made); break;
    case 3: MPI_Type_create_hvector(2, 2, 100, inner, &made); break;
    case 4: MPI_Type_indexed(3, lens, places, inner, &made); break;
    case 5: MPI_Type_create_hindexed(3, lens, offsets, MPI_INT, &made); break;
    case 6: MPI_Type_create_indexed_block(3, 2, places, MPI_INT, &made); break;
    case 7: MPI_Type_create_hindexed_block(3, 2, offsets, MPI_INT, &made); break;
    case 8: MPI_Type_create_struct(3, lens, offsets, members, &made); break;
    case 9: MPI_Type_create_subarray(3, sizes, parts, starts, MPI_ORDER_C, MPI_INT, &made); break;
    case 10: MPI_Type_create_subarray(3, sizes, parts, starts, MPI_ORDER_FORTRAN, MPI_INT, &made); break;
    case 11: MPI_Type_create_darray(4, 1, 3, sizes, ways, blocks, grid, MPI_ORDER_C, MPI_INT, &made); break;
    case 12: MPI_Type_create_darray(4, 2, 3, sizes, ways, blocks, grid, MPI_ORDER_FORTRAN, MPI_INT, &made); break;
    case 13: MPI_Type_create_resized(inner, 0, 48, &made); break;
    case 14: MPI_Type_create_indexed_block(2, 1, swapped, MPI_INT, &made); break;
    case 15: MPI_Type_create_hindexed(1, lens, offsets, MPI_INT, &made); break;
#if MPI_VERSION >= 4
    default: MPI_Type_create_subarray_c(2, (MPI_Count[]){4, 5}, (MPI_Count[]){2, 3}, (MPI_Count[]){1, 2}, MPI_ORDER_C, MPI_INT, &made);
#else
    default: MPI_Type_contiguous(2, MPI_DOUBLE_INT, &made);
#endif
    }
    MPI_Type_free(&inner), MPI_Type_commit(&made);
    return made;
}

/* Collective number `which`, blocking or not. False once there are no more. */
static bool collective(int which, bool blocks, bool in_place, void *s, void *r, int n, MPI_Datatype t, MPI_Op op, MPI_Comm comm) {
    int root = size - 1, counts[MOST], places[MOST], pairs[MOST], bytes[MOST];
    MPI_Datatype types[MOST];
    MPI_Aint low, extent;
    MPI_Request request;
    MPI_Type_get_extent(t, &low, &extent);
    for (int i = 0; i < size; i++) {
        counts[i] = n - i % 3, pairs[i] = n - (i + me) % 3;
        places[i] = (size - 1 - i) * n, bytes[i] = places[i] * extent, types[i] = t;
    }
    void *all = in_place ? MPI_IN_PLACE : s, *rooted = me == root ? all : s;
    void *kept = in_place && me == root ? MPI_IN_PLACE : r;
#define RUN(blocking, other, ...) \
    NEED(!(blocks ? MPI_##blocking(__VA_ARGS__, comm) : MPI_##other(__VA_ARGS__, comm, &request) || MPI_Wait(&request, MPI_STATUS_IGNORE))); \
    return true
    if (op == MPI_OP_NULL) switch (which) {
        case 0: RUN(Bcast, Ibcast, r, n, t, root);
        case 1: RUN(Gather, Igather, rooted, n, t, r, n, t, root);
        case 2: RUN(Gatherv, Igatherv, rooted, counts[me], t, r, counts, places, t, root);
        case 3: RUN(Scatter, Iscatter, s, n, t, kept, n, t, root);
        case 4: RUN(Scatterv, Iscatterv, s, counts, places, t, kept, counts[me], t, root);
        case 5: RUN(Allgather, Iallgather, all, n, t, r, n, t);
        case 6: RUN(Allgatherv, Iallgatherv, all, counts[me], t, r, counts, places, t);
        case 7: RUN(Alltoall, Ialltoall, s, n, t, r, n, t);
        case 8: RUN(Alltoallv, Ialltoallv, s, pairs, places, t, r, pairs, places, t);
        case 9: RUN(Alltoallw, Ialltoallw, s, pairs, bytes, types, r, pairs, bytes, types);
        /* Open MPI's own non-blocking forms cannot stand as a reference in place. */
        case 10: if (in_place && !blocks) memcpy(s = seen, host_target, room), all = s; RUN(Alltoallv, Ialltoallv, all, pairs, places, t, r, pairs, places, t);
        case 11: RUN(Neighbor_allgather, Ineighbor_allgather, s, n, t, r, n, t);
        default: return false;
    }
    switch (which) {
    case 0: RUN(Reduce, Ireduce, rooted, r, n, t, op, root);
    case 1: RUN(Allreduce, Iallreduce, all, r, n, t, op);
    case 2: RUN(Scan, Iscan, all, r, n, t, op);
    case 3: RUN(Exscan, Iexscan, s, r, n, t, op);
    case 4: RUN(Reduce_scatter_block, Ireduce_scatter_block, all, r, n, t, op);
    case 5: RUN(Reduce_scatter, Ireduce_scatter, all, r, counts, t, op);
    default: return false;
    }
}

static void compare(int n, MPI_Datatype type, MPI_Op op, int ways) {
    static MPI_Comm line = MPI_COMM_NULL;
    MPI_Aint low, extent;
    if (line == MPI_COMM_NULL) MPI_Cart_create(W, 1, &size, (int[]){0}, 0, &line);
    MPI_Type_get_extent(type, &low, &extent);
    /* Blocking, in place, with the first rank on the host, and non-blocking. */
    for (int way = 0; way < ways; way++) {
        for (int which = 0;; which++) {
            bool in_place = way == 1;
            snprintf(context + 20, 100, ", collective %d, way %d, %d elements", which, way, n);
            fill(((size + 1) * n * extent + 1024) / 16 * 16);
            int *own = way == 2 && !me ? memcpy(malloc(room), host_target, room) : NULL;
            if (!collective(which, false, in_place, host_source, host_target, n, type, op, line)) break;
            collective(which, way != 3, in_place, own ? host_source : source, own ? own : target, n, type, op, line);
            if (own) store(target, own, room), free(own);
            /* What lies past a reduce-scatter's result in place is undefined. */
            if (op != MPI_OP_NULL && which >= 4 && in_place) room = (n - me % 3) * extent;
            NEED(agrees());
        }
    }
}

static void add_and_one(void *in, void *inout, int *len, MPI_Datatype *type) {
    for (int i = 0; i < *len; i++) ((int *)inout)[i] += ((int *)in)[i] + 1;
}

static void collectives(void) {
    MPI_Op ops[] = {MPI_SUM, MPI_PROD, MPI_MIN, MPI_MAX, MPI_BAND, MPI_BOR, MPI_BXOR, MPI_LAND, MPI_LOR, MPI_LXOR}, own;
    for (int i = 0; i < 2; i++) {
        sprintf(context, "%20s", "ints");
        compare(i ? 40000 : 5, MPI_INT, MPI_OP_NULL, 4), compare(i ? 40000 : 5, MPI_INT, MPI_SUM, 4);
    }
    for (int i = 0; i < LEN(ops); i++) sprintf(context, "operation %10d", i), compare(9, i % 2 ? MPI_INT64_T : MPI_UNSIGNED, ops[i], 1);
    sprintf(context, "%20s", "pairs"), compare(9, MPI_2INT, MPI_MINLOC, 2);
    MPI_Op_create(add_and_one, 1, &own);
    sprintf(context, "%20s", "user's operation"), compare(9, MPI_INT, own, 4);
    for (int i = 0; i < TYPES; i++) {
        MPI_Datatype type = datatype(i);
        sprintf(context, "datatype %11d", i), compare(3, type, MPI_OP_NULL, i == 1 || i == 8 ? 4 : 1);
        MPI_Type_free(&type);
    }
    struct { double value; int index; } best = {me % 2, me}, *pair = allocate(sizeof best);
    store(pair, &best, sizeof best), MPI_Allreduce(MPI_IN_PLACE, pair, 1, MPI_DOUBLE_INT, MPI_MAXLOC, W);
    load(&best, pair, sizeof best);
    NEED(best.value == (size > 1) && best.index == (size > 1));
    sprintf(context, "%20s", "padded pairs"), compare(9, MPI_LONG_INT, MPI_MINLOC, 3);
    struct { double value; int index, kept; } given = {me, me, me}, taken = {-1, -1, -1};
    store(pair, &taken, sizeof taken), MPI_Allreduce(&given, pair, 1, MPI_DOUBLE_INT, MPI_MINLOC, W);
    load(&taken, pair, sizeof taken);
    NEED(taken.value == 0 && taken.index == 0 && taken.kept == -1);
}

/* More than Intel MPI has room for, if each makes a short allreduce of the MPI's own. */
static void communicators(void) {
    static MPI_Comm copies[600];
    for (int i = 0; i < LEN(copies); i++) {
        int sum = i;
        MPI_Comm_dup(W, copies + i), MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, copies[i]);
        NEED(sum == i * size);
    }
    for (int i = 0; i < LEN(copies); i++) MPI_Comm_free(copies + i);
}

static void killed(void) {
    MPI_Barrier(W);
    if (me == 1) usleep(200000), raise(SIGKILL);
    MPI_Barrier(W);
}

static void intercommunicator(void) {
    MPI_Comm half, both;
    MPI_Comm_split(W, me % 2, 0, &half), MPI_Intercomm_create(half, 0, W, !(me % 2), 0, &both);
    int root = me % 2 ? 0 : me ? MPI_PROC_NULL : MPI_ROOT;
    fill(4096);
    for (int own = 0; own < 2; own++) {
        int *s = own ? source : host_source, *r = own ? target : host_target;
        MPI_Allreduce(s, r, 9, MPI_INT, MPI_SUM, both), MPI_Gather(s, 9, MPI_INT, r + 100, 9, MPI_INT, root, both);
        MPI_Bcast(r + 200, 9, MPI_INT, root, both), MPI_Alltoall(s, 9, MPI_INT, r + 300, 9, MPI_INT, both);
    }
    NEED(agrees());
    MPI_Comm_free(&both), MPI_Comm_free(&half);
}

enum { EXCHANGES = 11 };

/* Sends n elements to the next rank, into room for one more, in one of the ways. */
static void exchange(int way, void *s, void *r, int n, MPI_Datatype t, MPI_Comm comm) {
    int rank, ranks, count, flag = 0, index, indices[2];
    MPI_Comm_rank(comm, &rank), MPI_Comm_size(comm, &ranks);
    int next = (rank + 1) % ranks, last = (rank + ranks - 1) % ranks;
    MPI_Request requests[2];
    MPI_Status statuses[2];
    MPI_Message message;
    if (way >= 5) MPI_Irecv(r, n + 1, t, way == 5 ? MPI_ANY_SOURCE : last, 1, comm, requests);
    switch (way) {
    case 0: MPI_Sendrecv(s, n, t, next, 1, r, n + 1, t, last, 1, comm, statuses); break;
    case 1: MPI_Sendrecv_replace(r, n, t, next, 1, last, 1, comm, statuses); break;
    case 2:
        MPI_Recv_init(r, n + 1, t, last, 1, comm, requests), MPI_Send_init(s, n, t, next, 1, comm, requests + 1);
        for (int round = 0; round < 2; round++) {
            host_source[0] += s == host_source ? 0 : round ? 1 : -1;
            if (s != host_source) store(source, host_source, 4);
            MPI_Startall(2, requests), MPI_Waitall(2, requests, statuses);
        }
        MPI_Request_free(requests), MPI_Request_free(requests + 1);
        break;
    case 3:
    case 4:
        MPI_Issend(s, n, t, next, 1, comm, requests + 1), MPI_Mprobe(last, 1, comm, &message, MPI_STATUS_IGNORE);
        if (way == 3) MPI_Mrecv(r, n + 1, t, &message, statuses);
        else MPI_Imrecv(r, n + 1, t, &message, requests), MPI_Wait(requests, statuses);
        MPI_Wait(requests + 1, MPI_STATUS_IGNORE);
        break;
    case 5: MPI_Send(s, n, t, next, 1, comm), MPI_Waitany(1, requests, &index, statuses); break;
    case 6:
        MPI_Bsend(s, n, t, next, 1, comm);
        while (!flag) MPI_Test(requests, &flag, statuses);
        break;
    case 7:
        MPI_Isend(s, n, t, next, 1, comm, requests + 1), MPI_Request_free(requests + 1);
        while (!flag) MPI_Testsome(2, requests, &flag, indices, statuses);
        MPI_Barrier(comm);
        break;
    case 8:
        MPI_Isend(s, n, t, next, 1, comm, requests + 1);
        while (!flag) MPI_Testall(2, requests, &flag, MPI_STATUSES_IGNORE);
        return;
    case 9:
        MPI_Ssend(s, n, t, next, 1, comm);
        while (!flag) MPI_Request_get_status(requests[0], &flag, statuses);
        NEED(r == host_target || agrees());
        MPI_Wait(requests, MPI_STATUS_IGNORE);
        break;
    default:
        MPI_Cancel(requests), MPI_Wait(requests, statuses), MPI_Test_cancelled(statuses, &flag), MPI_Barrier(comm);
        NEED(flag);
        return;
    }
    MPI_Get_count(statuses, t, &count);
    NEED(count == n && statuses->MPI_SOURCE == last && statuses->MPI_TAG == 1);
}

static void messages(void) {
    MPI_Buffer_attach(malloc(8 << 20), 8 << 20);
    for (int i = 0; i < TYPES + 2; i++) {
        MPI_Datatype type = datatype(i % TYPES);
        int n = i < TYPES ? 3 : 12000;
        for (int way = 0; way < 2 * EXCHANGES; way++) {
            MPI_Comm comm = way % 2 ? MPI_COMM_SELF : W;
            if (i % TYPES > 1 && i != 15 && way > 5) break;
            sprintf(context, "datatype %d, way %d%s", i, way / 2, way % 2 ? ", to itself" : "");
            fill(i < TYPES ? 4096 : 1 << 19);
            /* All but two ways have the result of MPI_Sendrecv, which no MPI gets wrong. */
            exchange(way / 2 == 1 || way / 2 == 10 ? way / 2 : 0, host_source, host_target, n, type, comm);
            exchange(way / 2, source, target, n, type, comm);
            NEED(agrees());
        }
        MPI_Type_free(&type);
    }
}

static void errors(void) {
    MPI_Datatype loose, type = datatype(1);
    MPI_Request request;
    MPI_Comm comm;
    MPI_Comm_set_errhandler(W, MPI_ERRORS_RETURN), MPI_Comm_dup(W, &comm);
    MPI_Type_vector(2, 1, 2, MPI_INT, &loose), fill(4096);
    for (int i = 0; i < size; i++, MPI_Barrier(comm)) {
        if (i != me) continue;
        NEED(class_of(MPI_Bcast(target, -1, MPI_INT, 0, comm)) == MPI_ERR_COUNT);
        NEED(class_of(MPI_Bcast(target, 1, MPI_INT, size, comm)) == MPI_ERR_ROOT);
        NEED(class_of(MPI_Bcast(target, 1, MPI_DATATYPE_NULL, 0, comm)) == MPI_ERR_TYPE);
        NEED(class_of(MPI_Bcast(target, 1, loose, 0, comm)) == MPI_ERR_TYPE);
        NEED(class_of(MPI_Allreduce(source, target, 1, MPI_FLOAT, MPI_BAND, comm)) == MPI_ERR_OP);
        NEED(class_of(MPI_Allreduce(source, target, 1, MPI_INT, MPI_OP_NULL, comm)) == MPI_ERR_OP);
        NEED(class_of(MPI_Allreduce(source, MPI_IN_PLACE, 1, MPI_INT, MPI_SUM, comm)) == MPI_ERR_BUFFER);
        NEED(class_of(MPI_Send(source, 1, type, size, 0, comm)) == MPI_ERR_RANK);
        NEED(class_of(MPI_Isend(source, 1, loose, 0, 0, comm, &request)) == MPI_ERR_TYPE);
    }
    NEED(class_of(MPI_Allreduce(host_target, host_target, 4, MPI_INT, MPI_SUM, comm)) == MPI_ERR_BUFFER);
    if (me == 1) MPI_Send(source, 2, type, 0, 0, comm);
    if (me == 0) NEED(class_of(MPI_Recv(target, 1, type, 1, 0, comm, MPI_STATUS_IGNORE)) == MPI_ERR_TRUNCATE);
    /* Programs get away with this on the stock MPIs, but for Intel's. */
    char name[MPI_MAX_LIBRARY_VERSION_STRING];
    MPI_Get_library_version(name, &(int){0}), fill(4096), MPI_Bcast(host_target, me ? 9 : 4, MPI_INT, 0, comm);
    NEED(host_target[3] == 3 || strstr(name, "Intel"));
    NEED(!MPI_Barrier(comm));
}

static void refused(int code, const char *name) {
    char text[MPI_MAX_ERROR_STRING];
    int len;
    MPI_Error_string(code, text, &len), snprintf(context, sizeof context, "%s: %.150s", name, text);
    NEED(class_of(code) == MPI_ERR_BUFFER && strstr(text, name));
}

static void refusals(void) {
    MPI_Win window;
    MPI_File file;
    int position = 0;
    NEED(((int (*)(void))dlsym(dlopen(NULL, RTLD_NOW), "MPIX_Query_cuda_support"))() == 1);
    fill(4096), MPI_Comm_set_errhandler(W, MPI_ERRORS_RETURN);
    refused(MPI_Pack(source, 1, MPI_INT, host_target, 100, &position, W), "MPI_Pack");
    refused(MPI_Unpack(source, 100, &position, host_target, 1, MPI_INT, W), "MPI_Unpack");
    refused(MPI_Win_create(target, 8, 1, MPI_INFO_NULL, W, &window), "MPI_Win_create");
    // Without kernel copies, Debian's Open MPI has no other kind of window.
    void *base;
    NEED(!MPI_Win_allocate(8, 1, MPI_INFO_NULL, W, &base, &window));
    MPI_Win_set_errhandler(window, MPI_ERRORS_RETURN), MPI_Win_fence(0, window);
    refused(MPI_Get(target, 1, MPI_INT, 0, 0, 1, MPI_INT, window), "MPI_Get");
    MPI_Win_fence(0, window), MPI_Win_free(&window);
    NEED(!MPI_File_open(W, "written", MPI_MODE_CREATE | MPI_MODE_WRONLY | MPI_MODE_DELETE_ON_CLOSE, MPI_INFO_NULL, &file));
    refused(MPI_File_write_at(file, 0, source, 1, MPI_INT, MPI_STATUS_IGNORE), "MPI_File_write_at");
    NEED(!MPI_File_write_at_all(file, 4 * me, host_source, 1, MPI_INT, MPI_STATUS_IGNORE) && !MPI_File_close(&file));
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    MPI_Request request;
    refused(MPI_Bcast_init(target, 1, MPI_INT, 0, W, MPI_INFO_NULL, &request), "MPI_Bcast_init");
#elif defined OMPI_HAVE_MPI_EXT_PCOLLREQ
    MPI_Request request;
    refused(MPIX_Bcast_init(target, 1, MPI_INT, 0, W, MPI_INFO_NULL, &request), "MPIX_Bcast_init");
    NEED(!MPIX_Bcast_init(host_target, 4, MPI_INT, 0, W, MPI_INFO_NULL, &request) && !MPI_Start(&request));
    NEED(!MPI_Wait(&request, MPI_STATUS_IGNORE) && !MPI_Request_free(&request) && host_target[3] == 3);
#endif
#if 10 * MPI_VERSION + MPI_SUBVERSION >= 41
    // The MPI writes to such a buffer, so it gets a stand-in and not a refusal.
    MPI_Session session;
    NEED(!MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_RETURN, &session));
    NEED(!MPI_Session_attach_buffer(session, target, 4096) && !MPI_Session_detach_buffer(session, &base, &position));
    NEED(base == target && position == 4096 && !MPI_Session_finalize(&session));
#endif
    MPI_Comm_set_errhandler(W, MPI_ERRORS_ARE_FATAL);
}

/* Programs pick their GPU by this rank, and share tables through such a window. */
static void same_machine(void) {
    MPI_Comm node;
    MPI_Win window;
    MPI_Aint bytes;
    int ranks, rank, unit, flag, *own, *first, *next, *flavour;
    MPI_Comm_split_type(W, me ? MPI_COMM_TYPE_SHARED : MPI_UNDEFINED, 0, MPI_INFO_NULL, &node);
    NEED(me ? !MPI_Comm_size(node, &ranks) && ranks == size - 1 : node == MPI_COMM_NULL);
    MPI_Comm_split_type(W, MPI_COMM_TYPE_SHARED, -me, MPI_INFO_NULL, &node);
    MPI_Comm_size(node, &ranks), MPI_Comm_rank(node, &rank);
    NEED(ranks == size && rank == size - 1 - me);
    MPI_Win_allocate_shared(8, 4, MPI_INFO_NULL, node, &own, &window);
    MPI_Win_shared_query(window, MPI_PROC_NULL, &bytes, &unit, &first);
    MPI_Win_shared_query(window, (rank + 1) % size, &bytes, &unit, &next);
    MPI_Win_get_attr(window, MPI_WIN_CREATE_FLAVOR, &flavour, &flag);
    NEED(bytes == 8 && unit == 4 && own == first + 2 * rank && *flavour == MPI_WIN_FLAVOR_SHARED);
    own[0] = rank, MPI_Win_fence(0, window);
    MPI_Put(&rank, 1, MPI_INT, (rank + 1) % size, 1, 1, MPI_INT, window), MPI_Win_fence(0, window);
    NEED(next[0] == (rank + 1) % size && next[1] == rank);
    MPI_Win_free(&window), MPI_Comm_free(&node);
}

/* A rank that waits in a group still answers a synchronous send. */
static void progress(void) {
    MPI_Request request = MPI_REQUEST_NULL;
    fill(4 << 20), MPI_Barrier(W);
    if (me == 0) MPI_Irecv(host_target, 1 << 20, MPI_INT, 1, 0, W, &request);
    if (me == 1) MPI_Ssend(host_source, 1 << 20, MPI_INT, 0, 0, W);
    MPI_Barrier(W), MPI_Wait(&request, MPI_STATUS_IGNORE);
}

/* The same beside a collective's kernel: for the first message, and once its mapping has grown old. */
static void beside_kernel(void) {
    enum { N = 1 << 18 };
    fill(8 * N);
    for (int round = 0; round < 4; round++) {
        MPI_Request request = MPI_REQUEST_NULL;
        if (round >= 2 && me == 0) MPI_Irecv(target + N, N, MPI_INT, 1, 0, W, &request);
        if (round >= 2 && me == 1) usleep(round == 2 ? 100000 : 2500000), MPI_Ssend(source, N, MPI_INT, 0, 0, W);
        MPI_Allreduce(source, target, N, MPI_INT, MPI_MAX, W), MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    load(seen, target, room);
    NEED(seen[1] == 7 + (size - 1) * 1000003 && (me || seen[N + 1] == 7 + 1000003));
}

static void *sum_on(void *comms) {
    for (MPI_Comm *comm = comms, *end = comm + 20; comm < end; comm++) {
        int term, sum;
        char name[MPI_MAX_OBJECT_NAME];
        MPI_Comm_get_name(*comm, name, &sum), term = atoi(name);
        MPI_Allreduce(&term, &sum, 1, MPI_INT, MPI_SUM, *comm), MPI_Comm_free(comm);
        NEED(sum == size * term);
    }
    return NULL;
}

/* Threads form groups of the same ranks at once, and freed handles come back. */
static void threads(void) {
    MPI_Comm comms[60];
    pthread_t started[3];
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < 60; i++) sprintf(context, "%d", i), MPI_Comm_dup(W, comms + i), MPI_Comm_set_name(comms[i], context);
        for (int i = 0; i < 3; i++) pthread_create(started + i, NULL, sum_on, comms + 20 * i);
        for (int i = 0; i < 3; i++) pthread_join(started[i], NULL);
    }
}

/* An all-to-all whose counts differ for each pair, and some of which are zero. */
static void uneven(void) {
    for (int scale = 1; scale <= 400; scale *= 400) {
        int gives[MOST], takes[MOST], places[MOST], most = 11 * scale;
        for (int i = 0; i < size; i++) gives[i] = (me * 3 + i) % 11 * scale, takes[i] = (i * 3 + me) % 11 * scale, places[i] = i * most;
        fill(4 * size * most);
        for (int i = 0; i < size; i++)
            for (int at = 0; at < takes[i]; at++) host_target[i * most + at] = (me * most + at) * 7 + i * 1000003;
        for (int round = 0; round < 2; round++) MPI_Alltoallv(source, gives, places, MPI_INT, target, takes, places, MPI_INT, W);
        NEED(agrees());
    }
}

/* Two ranks on each of two hosts. */
static void two_hosts(void) {
    MPI_Comm node;
    int one = 1, sum;
    MPI_Comm_split_type(W, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, node);
    NEED(sum == 2);
    sprintf(context, "%20s", "two hosts");
    for (int i = 0; i < 2; i++) compare(5, i ? datatype(1) : MPI_INT, MPI_OP_NULL, 4);
    compare(5, MPI_INT, MPI_SUM, 4);
    for (int way = 0; way < 6; way++) {
        fill(4096), exchange(way, host_source, host_target, 3, MPI_INT, W), exchange(way, source, target, 3, MPI_INT, W);
        NEED(agrees());
    }
}

/* What fortran.F90 does, so that the two can be one job. */
static void beside_fortran(void) {
    MPI_Comm node;
    MPI_Win window;
    int sum = me + 1, *own;
    MPI_Comm_split_type(W, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &node);
    MPI_Allreduce(MPI_IN_PLACE, &sum, 1, MPI_INT, MPI_SUM, node);
    NEED(sum == size * (size + 1) / 2);
    MPI_Bcast(&sum, 1, MPI_INT, 0, W), MPI_Barrier(W);
    MPI_Win_allocate_shared(4, 4, MPI_INFO_NULL, node, &own, &window);
    *own = me, MPI_Win_fence(0, window), MPI_Win_free(&window), MPI_Comm_free(&node);
}

int main(int argc, char **argv) {
    int level;
    choose_memory(argv[1]);
    MPI_Init_thread(&argc, &argv, strcmp(argv[2], "threads") ? MPI_THREAD_SINGLE : MPI_THREAD_MULTIPLE, &level);
    MPI_Comm_rank(W, &me), MPI_Comm_size(W, &size);
    NEED(size <= MOST);
    for (char **name = argv + 2; *name; name++) {
#define CASE(it) if (!strcmp(*name, #it)) it(); else
        CASE(collectives) CASE(intercommunicator) CASE(messages) CASE(errors) CASE(refusals) CASE(same_machine)
        CASE(progress) CASE(beside_kernel) CASE(threads) CASE(uneven) CASE(two_hosts) CASE(beside_fortran)
        CASE(communicators) CASE(killed)
        NEED(!"a case");
    }
    MPI_Finalize();
}
