/* Two processes with an endpoint each, on the real libfabric. */
#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define EQUAL(found, wanted) equal((long long)(found), (long long)(wanted), #found, __FILE__, __LINE__)
#define OK(call) EQUAL(call, 0)
#define CHECK(condition) EQUAL(!!(condition), 1)
/* Repeats a call for as long as the provider has no room. */
#define RETRY(call)                                                                                \
    do {                                                                                           \
        ssize_t result_;                                                                           \
        while ((result_ = (call)) == -FI_EAGAIN) {                                                 \
            progress();                                                                            \
        }                                                                                          \
        equal(result_, 0, #call, __FILE__, __LINE__);                                              \
    } while (0)
/* Defines what both ranks run when the command line has this name. */
#define CASE(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void offer_##name(void) { offer(#name, name); }            \
    static void name(void)
#define ID(number) ((void *)(size_t)(number))
#define LARGE ((3 << 20) + 5)

typedef struct fi_cq_tagged_entry entry;
typedef struct fi_cq_err_entry failure;

extern int rank;
/* A case may change these two before it calls `open_domain` or `start`. */
extern struct fi_info *hints;
extern uint64_t cq_flags;

extern struct fi_info *info;
extern struct fid_domain *domain;
extern struct fid_av *av;
extern struct fid_cq *cq;
extern struct fid_ep *ep;
extern fi_addr_t self, peer;
extern char peer_name[FI_NAME_MAX];

void offer(const char *name, void (*run)(void));
void equal(long long found, long long wanted, const char *what, const char *file, int line);
void open_domain(void);
/* Opens what is not open yet, and inserts both ranks' names. */
void start(void);
/* Closes the endpoint before the case ends. */
void close_endpoint(void);

void progress(void);
/* Waits for the other rank, making progress. */
void meet(void);
/* Swaps bytes with the other rank, making no progress. */
void swap(void *bytes, size_t len);
/* Has this rank killed, which is then no failure. */
void die(void);
/* Returns once the other rank has died. */
void await_death(void);

/* The next completion, which must be a success with this context. */
entry done(size_t context);
/* The same for a failure with this number. */
failure failed(size_t context, int error);
entry any_done(void);
void expect_nothing(void);

/* Bytes that depend on their place and on the seed. */
char *pattern(size_t len, unsigned seed);
int matches(const void *bytes, size_t len, unsigned seed);
/* Zeroes, with some to spare. */
char *blank(size_t len);
