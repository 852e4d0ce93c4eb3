// nearwire moves any host or GPU buffer between processes on one Linux machine.
//
// - A call returns NW_OK or more if it worked, and a negative NW_ERROR_* if it failed.
//   nw_last_error() then has the message.
// - A pointer may be null only where that is said. `options` and `status` always may.
// - One thread at a time may use an endpoint or a link.
// - A buffer is the library's until its operation has been seen to end.
// - Times are in nanoseconds. Fields named `reserved` are written as zero.
//
// cbindgen generates this file from embed/c/src.

#ifndef NEARWIRE_H
#define NEARWIRE_H

#include <stddef.h>
#include <stdint.h>

// Every option at its default: `nw_options options = NW_OPTIONS_INIT;`
#define NW_OPTIONS_INIT {sizeof(nw_options), 0, 0, 0, 0, 0, NULL, NULL, NULL, NULL}

// In no job, and with the settings of the environment: `nw_config config = NW_CONFIG_INIT;`
#define NW_CONFIG_INIT {sizeof(nw_config), 0, NULL, 0, 0, NULL}

// Every choice at its default: `nw_channel_config config = NW_CHANNEL_CONFIG_INIT;`
#define NW_CHANNEL_CONFIG_INIT {sizeof(nw_channel_config), 0, 0, 0, NULL, 0, 0, 0, 0}

// A pattern, and all else at its default: `nw_collective call = NW_COLLECTIVE_INIT(NW_PATTERN_ALLREDUCE);`
#define NW_COLLECTIVE_INIT(pattern) \
    {sizeof(nw_collective), pattern, 0, 0, 0, {NULL, 0, NULL, NULL, NULL}, {NULL, 0, NULL, NULL, NULL}}

// The call has done its work.
#define NW_OK 0

// The operation has started, and nw_poll() will give its end.
#define NW_PENDING 1

// There was nothing to give, or no room. Nothing has happened.
#define NW_AGAIN 2

// An argument, a setting or a variable makes no sense.
#define NW_ERROR_INVALID -1

// A stated limit was reached.
#define NW_ERROR_LIMIT -2

// Another endpoint has this rank of this job.
#define NW_ERROR_RANK_TAKEN -3

// The other side has another size of job, user, machine or version.
#define NW_ERROR_INCOMPATIBLE -4

// The time ran out. No message was lost.
#define NW_ERROR_TIMED_OUT -5

// The caller cancelled it. No message was lost.
#define NW_ERROR_CANCELLED -6

// The receive buffer was too short, and has what fits. The status has the true length.
#define NW_ERROR_TRUNCATED -7

// The peer exited, closed its endpoint, or was cut off.
#define NW_ERROR_PEER_LOST -8

// The peer took its buffer back while it was being read or written.
#define NW_ERROR_WITHDRAWN -9

// A buffer is null, runs past its allocation, or is not the kind of memory that was stated.
#define NW_ERROR_BAD_BUFFER -10

// The GPU driver failed, and no rung was left.
#define NW_ERROR_DRIVER -11

// A system call failed, or memory ran out.
#define NW_ERROR_SYSTEM -12

// The handle was made before a fork, and this is the child.
#define NW_ERROR_FORKED -13

// A bug in the library. The handle can only be closed.
#define NW_ERROR_INTERNAL -14

// A live endpoint has this name.
#define NW_ERROR_NAME_TAKEN -15

// In nw_config.flags: join the ranks that this process's launcher started on this machine.
#define NW_LAUNCH 1

// As the peer of a receive or a probe: any.
#define NW_ANY_PEER -1

// As a timeout: none. So is any negative one.
#define NW_FOREVER -1

// The buffer is host memory, which saves asking the GPU driver.
#define NW_HOST 1

// A GPU driver allocated the buffer. A freed pointer is then an error, and not a crash.
#define NW_GPU 2

// The operation starts after the work that is now queued on nw_options.stream.
#define NW_AFTER_STREAM 4

// The send completes only once a receive has taken the message.
#define NW_SYNCHRONOUS 8

// Peers may put into the exposed buffer, as well as get from it.
#define NW_WRITABLE 16

// No GPU work on the buffer is pending, so the operation waits for none.
#define NW_READY 32

// No rung: nothing was carried. Given to nw_get_counts(), all rungs.
#define NW_RUNG_NONE 0

// In the lane itself.
#define NW_RUNG_INLINE 1

// One copy, between two buffers of one process.
#define NW_RUNG_LOCAL 2

// One copy in user space, to or from memory that nw_alloc() gave.
#define NW_RUNG_SHARED_HEAP 3

// One copy by the kernel.
#define NW_RUNG_KERNEL_COPY 4

// One device copy, through a handle to one of the two buffers.
#define NW_RUNG_GPU_IPC 5

// Two device copies, through a device buffer of the library.
#define NW_RUNG_GPU_BOUNCE 6

// Two copies, through shared host buffers. It serves everything, always.
#define NW_RUNG_STAGED 7

// A peer outside the job has connected, whichever side began it.
#define NW_PEER_JOINED 1

// A peer or a rank has gone, and nw_last_error() says how. What it had sent can still be received.
#define NW_PEER_LEFT 2

// Events were dropped here, because only the newest 16,384 are kept. Ask nw_peers() who is there.
#define NW_PEER_MISSED 3

// A channel's best rung: kernels copy through rings in GPU memory.
#define NW_CHANNEL_DEVICE_SLOTS 1

// The same, with rings in pinned host memory.
#define NW_CHANNEL_HOST_SLOTS 2

// A call waits for its stream and its peers, and cannot be captured.
#define NW_CHANNEL_BLOCKING 3

// In nw_channel_config.flags: use the primary context of `gpu`, and not the thread's context.
#define NW_CHANNEL_USE_GPU 1

// As the peer of a channel's send or receive: no message, as at a boundary.
#define NW_NO_PEER -2

// No rank goes on until all have come.
#define NW_PATTERN_BARRIER 1

// Every rank gets the root's bytes.
#define NW_PATTERN_BROADCAST 2

// The root gets each rank's bytes, in that rank's part.
#define NW_PATTERN_GATHER 3

// Each rank gets its part of the root's bytes.
#define NW_PATTERN_SCATTER 4

// Every rank gets each rank's bytes, in that rank's part.
#define NW_PATTERN_ALLGATHER 5

// Each rank gets its part of every rank's bytes, in the part for that rank.
#define NW_PATTERN_ALLTOALL 6

// The root gets the reduction of all ranks' elements.
#define NW_PATTERN_REDUCE 7

// Every rank gets that.
#define NW_PATTERN_ALLREDUCE 8

// Each rank gets its part of that.
#define NW_PATTERN_REDUCE_SCATTER 9

// Each rank gets the reduction over the ranks up to itself.
#define NW_PATTERN_SCAN 10

// The same without itself. The first rank's target is left as it is.
#define NW_PATTERN_EXCLUSIVE_SCAN 11

// For any type. Terms are combined in the order of the ranks, and integers wrap.
#define NW_OP_SUM 1

// Likewise.
#define NW_OP_PRODUCT 2

// For integers and floats. A NaN wins.
#define NW_OP_MIN 3

// Likewise.
#define NW_OP_MAX 4

// The sum over the number of its terms, for floats and complex numbers.
#define NW_OP_AVERAGE 5

// Bitwise, for integers.
#define NW_OP_AND 6

// Likewise.
#define NW_OP_OR 7

// Likewise.
#define NW_OP_XOR 8

// Zero or one, for integers.
#define NW_OP_LOGICAL_AND 9

// Likewise.
#define NW_OP_LOGICAL_OR 10

// Likewise.
#define NW_OP_LOGICAL_XOR 11

// For `struct { T value; int32_t index; }` of an integer or a float. Of equal values the lowest
// index wins.
#define NW_OP_MIN_LOCATION 12

// Likewise.
#define NW_OP_MAX_LOCATION 13

// uint8_t
#define NW_TYPE_U8 1

// uint16_t
#define NW_TYPE_U16 2

// uint32_t
#define NW_TYPE_U32 3

// uint64_t
#define NW_TYPE_U64 4

// int8_t
#define NW_TYPE_I8 5

// int16_t
#define NW_TYPE_I16 6

// int32_t
#define NW_TYPE_I32 7

// int64_t
#define NW_TYPE_I64 8

// IEEE's 16-bit float, which is summed in 32 bits.
#define NW_TYPE_F16 9

// bfloat16, likewise.
#define NW_TYPE_BF16 10

// float
#define NW_TYPE_F32 11

// double
#define NW_TYPE_F64 12

// float _Complex
#define NW_TYPE_COMPLEX64 13

// double _Complex
#define NW_TYPE_COMPLEX128 14

// The most bytes in one record.
#define NW_MAX_RECORD 65536

// A record has come from `peer`, with the label `context`.
#define NW_EVENT_RECORD 1

// A put or a get has finished with the caller's buffer.
#define NW_EVENT_TRANSFERRED 2

// A flush has ended. `code` is the first failure among the puts that had not yet landed.
#define NW_EVENT_FLUSHED 3

// A buffer that was withdrawn is the caller's again.
#define NW_EVENT_WITHDRAWN 4

// `peer`, which is outside the job, has connected, whichever side began it.
#define NW_EVENT_CONNECTED 5

// `peer` has exited, closed or been cut off. All of its records came before this.
#define NW_EVENT_LOST 6

// The most bytes in a key. That of a host buffer is far shorter.
#define NW_MAX_KEY 1024

// Sends and receives that take their place in a GPU's stream, and can be captured in a graph. Any
// error fails it for good, on every rank, and frees every stream. Threads may share it.
typedef struct nw_channel nw_channel;

// Sends and receives tagged messages, by MPI's point-to-point rules.
typedef struct nw_endpoint nw_endpoint;

// An ordered set of endpoints, whose messages no receive outside it can match; see
// nw_options.group. Its members make the calls that involve them all in the same order.
typedef struct nw_group nw_group;

// Where the bytes of a message lie, counted from a buffer's pointer; see nw_options.layout. The
// two sides' layouts are independent. One that overlaps itself can only be read from. It never
// changes, so any number of operations and threads may share it.
typedef struct nw_layout nw_layout;

// Records, put and get, for embedders who do their own matching. Its peers must be links too.
typedef struct nw_link nw_link;

// Owns memory that the library has allocated. It may outlive its endpoint or link.
typedef struct nw_memory nw_memory;

// A collective that has been started. Threads may share it.
typedef struct nw_request nw_request;

// How to open an endpoint or a link. Zero is the default of every field but `size`.
typedef struct nw_config {
    // sizeof(nw_config).
    uint32_t size;
    // NW_LAUNCH, or zero.
    uint32_t flags;
    // The name of a job to join, in UTF-8, or null.
    const char *job;
    // Its number in `job`. With no job, the rank that NEARWIRE_STATS and NEARWIRE_TRACE print.
    uint32_t rank;
    // The number of ranks in `job`.
    uint32_t ranks;
    // Null, or strings such as "eager_limit=4k" and then a null. They win over the environment.
    const char *const *settings;
} nw_config;

// What another process needs to connect. Pass its bytes on in any way.
typedef struct nw_address {
    // They are opaque.
    uint8_t bytes[64];
} nw_address;

// A change among an endpoint's peers.
typedef struct nw_peer_event {
    // An NW_PEER_*. Skip one that you do not know.
    int kind;
    // With NW_PEER_LEFT, the error that operations with the peer give. Otherwise NW_OK.
    int code;
    // Its number, or NW_ANY_PEER with NW_PEER_MISSED.
    int64_t peer;
    // For later releases.
    uint64_t reserved[2];
} nw_peer_event;

// A message that a probe has claimed. It may be copied, and needs no freeing.
typedef struct nw_claim {
    // Not to be read or changed.
    uint64_t opaque[16];
} nw_claim;

// The options of one operation, which reads those that apply to it, during the call. Zero is the
// default of every field but `size`.
typedef struct nw_options {
    // sizeof(nw_options).
    uint32_t size;
    // Any of NW_HOST or NW_GPU, NW_AFTER_STREAM or NW_READY, NW_SYNCHRONOUS and NW_WRITABLE.
    uint32_t flags;
    // The matching space. No wildcard reaches from one to another.
    uint32_t space;
    // Bits that ride along with a send, to the receiver's status.
    uint32_t data;
    // The bits of the tag that a receive or a probe does not compare. UINT64_MAX takes any tag.
    uint64_t ignore;
    // If above zero, a send, a receive or a probe gives up after this time.
    int64_t timeout_ns;
    // With NW_AFTER_STREAM, a CUstream or hipStream_t. Null is the default stream.
    void *stream;
    // If not null, a receive takes this message, whatever its peer, tag and space say.
    const struct nw_claim *claim;
    // If not null, where the buffer's bytes lie. A call's `len` and `offset` then count bytes of
    // the message, and `len` is at most nw_layout_len(). It is in use for as long as the buffer.
    const struct nw_layout *layout;
    // If not null, a send, a receive or a probe is within this group: its `peer` and that of its
    // status are ranks of the group, and `space` is zero. A claim's receive names its probe's
    // group. It is in use until the operation has been seen to end.
    const struct nw_group *group;
} nw_options;

// A message that was sent, received or found. After a failure it has what is known, if anything.
typedef struct nw_status {
    // The other end, or NW_ANY_PEER if none is known.
    int64_t peer;
    // Its tag.
    uint64_t tag;
    // Its length in bytes, as it was sent.
    size_t len;
    // The sender's nw_options.data.
    uint32_t data;
    // The NW_RUNG_* that carried it.
    int rung;
    // For later releases.
    uint64_t reserved[2];
} nw_status;

// The end of an operation that was NW_PENDING. Its buffer is the caller's again.
typedef struct nw_completion {
    // What the call was given.
    uint64_t context;
    // NW_OK, or the operation's error.
    int code;
    // For later releases.
    uint32_t reserved;
    // Its message.
    struct nw_status status;
} nw_completion;

// Part of a buffer.
typedef struct nw_piece {
    // The bytes from the buffer's pointer to its start.
    ptrdiff_t offset;
    // Its bytes.
    size_t len;
} nw_piece;

// One rank's choices for a channel. Zero is the default of every field but `size`.
typedef struct nw_channel_config {
    // sizeof(nw_channel_config).
    uint32_t size;
    // NW_CHANNEL_USE_GPU, or zero.
    uint32_t flags;
    // With NW_CHANNEL_USE_GPU, its ordinal.
    uint32_t gpu;
    // An NW_CHANNEL_*. The rungs above it are passed over.
    int highest;
    // The memory is spent on these ranks, on those that name this one, and on itself. Null names all.
    const int64_t *peers;
    // How many those are.
    size_t peer_count;
    // The most bytes for this rank's rings and collectives: 60 MiB by default. On the host it
    // takes a quarter.
    size_t memory;
    // If above zero, opening gives up after this time.
    int64_t timeout_ns;
    // If above zero, the channel fails when a call outside a graph has not ended this long after
    // it was enqueued.
    int64_t call_timeout_ns;
} nw_channel_config;

// A send or a receive of a channel.
typedef struct nw_channel_message {
    // Any memory that the channel's GPU can reach. A receive writes to it.
    const void *buffer;
    // The bytes of the message, on which both sides must agree.
    size_t len;
    // A rank of the group, which may be this one, or NW_NO_PEER.
    int64_t peer;
    // Null, or as nw_options.layout. It is needed only during the call.
    const struct nw_layout *layout;
} nw_channel_message;

// A buffer of a collective. One that the rank does not use may be null.
typedef struct nw_operand {
    // Any memory; on a channel, any that its GPU can reach. A target is written to.
    const void *buffer;
    // Its bytes, from which all parts are cut.
    size_t len;
    // Null for nw_options.layout, or as that. A channel needs it only during the call.
    const struct nw_layout *layout;
    // If it has a part for each rank, the bytes of each. With null they are equal.
    const size_t *part_lens;
    // With those, the byte at which each starts. With null they follow each other.
    const size_t *part_offsets;
} nw_operand;

// One rank's part in a collective. It and its lists of parts are read during the call. Zero is the
// default of every field but `size` and `pattern`.
typedef struct nw_collective {
    // sizeof(nw_collective).
    uint32_t size;
    // From NW_PATTERN_BARRIER to NW_PATTERN_EXCLUSIVE_SCAN.
    int pattern;
    // For a reduction, an NW_OP_*.
    int op;
    // An NW_TYPE_*. A reduction needs it. Otherwise the ranks that give one must agree.
    int type;
    // For a broadcast, a gather, a scatter or a reduce, a rank of the group.
    int64_t root;
    // What the rank gives. If it is all zero the call is in place: `target` is the one buffer, and
    // the rank's own part stays where it is.
    struct nw_operand source;
    // What the rank gets.
    struct nw_operand target;
} nw_collective;

// What a link has found. Skip a kind that you do not know.
typedef struct nw_event {
    // One of NW_EVENT_*.
    int kind;
    // NW_OK, or what went wrong.
    int code;
    // The peer of a record, a connection or a failure; otherwise NW_ANY_PEER.
    int64_t peer;
    // What the call was given, or a record's label.
    uint64_t context;
    // A record's bytes, in shared memory. They last, across sends too, until the link's next
    // poll, release, arm, disconnect or close.
    const void *payload;
    // How many those are.
    size_t len;
    // The NW_RUNG_* that carried a put or a get.
    int rung;
    // For later releases.
    uint32_t reserved[5];
} nw_event;

// What peers need to reach an exposed buffer.
typedef struct nw_key {
    // How many of the bytes count. Only those need be sent.
    size_t len;
    // They are opaque.
    uint8_t bytes[NW_MAX_KEY];
} nw_key;

// A put or a get, for nw_link_cancel(). It may be copied, and needs no freeing.
typedef struct nw_transfer {
    // Not to be read or changed.
    uint64_t opaque[4];
} nw_transfer;

// What one rung has done, or all of them.
typedef struct nw_counts {
    // Messages sent.
    uint64_t sent;
    // Messages received.
    uint64_t received;
    // How often the system or the driver would not allow it.
    uint64_t refused;
    // For later releases.
    uint64_t reserved[5];
} nw_counts;

// A rung that was not allowed. The message went by a lower one.
typedef struct nw_refusal {
    // The NW_RUNG_*.
    int rung;
    // What `call` returned.
    uint32_t code;
    // The peer that it was refused for, or NW_ANY_PEER if it was for all.
    int64_t peer;
    // How often it has happened.
    uint64_t count;
    // For later releases.
    uint64_t reserved[2];
    // The driver call or system call that failed, or "" if none did.
    char call[64];
    // Why, cut short if need be.
    char message[512];
} nw_refusal;

#ifdef __cplusplus
extern "C" {
#endif // __cplusplus

// The message of the last failure that this thread was given, by a call or in a completion or an
// event. It stays until the next one, and is empty before the first.
const char *nw_last_error(void);

// The library's version, such as "0.1.0".
const char *nw_version(void);

// The name of a rung in settings and messages, such as "kernel-copy". "none" for any other number.
const char *nw_rung_name(int rung);

// Joins the ranks that its launcher started on this machine. With none, it is a job of one.
int nw_join(struct nw_endpoint **endpoint);

// Opens an endpoint; in a job, once every rank is connected. `config` may be null.
int nw_open(const struct nw_config *config, struct nw_endpoint **endpoint);

// The same for one that holds a name while it is open: any UTF-8 text but the empty one. It is
// NW_ERROR_NAME_TAKEN while a live endpoint of this user has that name.
int nw_open_named(const char *name, const struct nw_config *config, struct nw_endpoint **endpoint);

// Gives the address that leads to whichever endpoint holds a name. Each connect to it asks who
// does, and waits up to NEARWIRE_JOIN_TIMEOUT for somebody to.
int nw_named_address(const char *name, struct nw_address *address);

// Frees the endpoint, whatever it returns. It first waits for pending sends whose peers may still
// receive them, up to NEARWIRE_LINGER, and fails if one was not delivered. Its channels end too, but
// their handles and its groups must still be freed.
int nw_close(struct nw_endpoint *endpoint);

// Returns its number in its job, which is also the peer that reaches itself.
int nw_rank(struct nw_endpoint *endpoint);

// Returns the number of ranks in its job; 1 if it is in none.
int nw_size(struct nw_endpoint *endpoint);

// Gives what another endpoint needs to connect to this one.
int nw_get_address(struct nw_endpoint *endpoint, struct nw_address *address);

// Connects, unless that is done already, and gives the peer's number. The other side need not be
// in the library, and need not connect in turn to receive or to answer.
int nw_connect(struct nw_endpoint *endpoint, const struct nw_address *address, int64_t *peer);

// Ends a connection. Pending operations with that peer fail on both sides.
int nw_disconnect(struct nw_endpoint *endpoint, int64_t peer);

// Returns how many peers are connected, itself aside, and writes the first `capacity` of them.
// `peers` may be null if that is zero.
int nw_peers(struct nw_endpoint *endpoint, int64_t *peers, size_t capacity);

// Gives the oldest news of a peer that has joined or left, or NW_AGAIN if none has come in time.
int nw_poll_peers(struct nw_endpoint *endpoint, int64_t timeout_ns, struct nw_peer_event *event);

// Waits until every rank of the job has called this. After NW_ERROR_TIMED_OUT, the next call goes
// on with the same barrier.
int nw_barrier(struct nw_endpoint *endpoint, int64_t timeout_ns);

// Moves pending operations on, without waiting and without taking a completion.
int nw_progress(struct nw_endpoint *endpoint);

// Returns a file descriptor for poll() and its like. It stays the endpoint's. See nw_arm().
int nw_descriptor(struct nw_endpoint *endpoint);

// Has the descriptor become readable when a call could make progress. Call it last before each
// wait. Gives the longest that the wait may be: zero if there is work already, or NW_FOREVER.
int nw_arm(struct nw_endpoint *endpoint, int64_t *timeout_ns);

// Sends `len` bytes of any memory, and returns once the receiver can get them without this
// process: at once for a short host message, and otherwise when a receive has taken it.
int nw_send(struct nw_endpoint *endpoint,
            const void *buffer,
            size_t len,
            int64_t peer,
            uint64_t tag,
            const struct nw_options *options,
            struct nw_status *status);

// Receives a message of at most `len` bytes into any memory.
int nw_recv(struct nw_endpoint *endpoint,
            void *buffer,
            size_t len,
            int64_t peer,
            uint64_t tag,
            const struct nw_options *options,
            struct nw_status *status);

// Receives a message of any length into new host memory, which nw_free() frees. `status` has the
// length. After a failure both pointers are null.
int nw_recv_alloc(struct nw_endpoint *endpoint,
                  void **start,
                  struct nw_memory **memory,
                  int64_t peer,
                  uint64_t tag,
                  const struct nw_options *options,
                  struct nw_status *status);

// Starts a send. After NW_PENDING, nw_poll() gives its end, with `context`. Any other code is its
// end: `status` is then filled, and no completion follows.
int nw_isend(struct nw_endpoint *endpoint,
             const void *buffer,
             size_t len,
             int64_t peer,
             uint64_t tag,
             const struct nw_options *options,
             uint64_t context,
             struct nw_status *status);

// Starts a receive, likewise.
int nw_irecv(struct nw_endpoint *endpoint,
             void *buffer,
             size_t len,
             int64_t peer,
             uint64_t tag,
             const struct nw_options *options,
             uint64_t context,
             struct nw_status *status);

// Makes progress and gives the oldest completion, or NW_AGAIN if none has come in time. With a
// timeout of zero it never blocks. A failed operation is NW_OK here: see the completion's `code`.
int nw_poll(struct nw_endpoint *endpoint, int64_t timeout_ns, struct nw_completion *completion);

// The same for a completion that has one of these contexts; the others go on waiting. It is also
// NW_AGAIN, at once, if no such operation is left.
int nw_wait_any(struct nw_endpoint *endpoint,
                const uint64_t *contexts,
                size_t count,
                int64_t timeout_ns,
                struct nw_completion *completion);

// Waits until no operation with one of these contexts is pending, takes their completions, and
// returns the code of the first to have failed, or NW_OK. After NW_AGAIN the time is up, and none
// has been taken. Unless `completions` is null, each is written at the index of its context; the
// entry of an operation that was never NW_PENDING is left as it is.
int nw_wait_all(struct nw_endpoint *endpoint,
                const uint64_t *contexts,
                size_t count,
                int64_t timeout_ns,
                struct nw_completion *completions);

// Cancels the pending operations that have this context; NW_AGAIN if there are none. Their
// completions come as usual, with NW_ERROR_CANCELLED unless it was too late.
int nw_cancel(struct nw_endpoint *endpoint, uint64_t context);

// The same by MPI's rule: only a receive that no message has matched, or a send of which the peer
// has seen nothing.
int nw_cancel_unmatched(struct nw_endpoint *endpoint, uint64_t context);

// Waits for a message without receiving it. If `claim` is null any receive may take it. Otherwise
// only one with that claim in its options can.
int nw_probe(struct nw_endpoint *endpoint,
             int64_t peer,
             uint64_t tag,
             const struct nw_options *options,
             struct nw_claim *claim,
             struct nw_status *status);

// The same without waiting: NW_AGAIN if no message has come.
int nw_iprobe(struct nw_endpoint *endpoint,
              int64_t peer,
              uint64_t tag,
              const struct nw_options *options,
              struct nw_claim *claim,
              struct nw_status *status);

// Allocates zeroed host memory in the shared heap, in whole pages. A long message from or into
// any part of it takes one copy, on any endpoint or link of the process. Allocating is slow, so
// keep it for many messages. A forked child can read it, and its own writes stay with it. In a page
// that it has not written it sees what its parent writes or frees later.
int nw_alloc(struct nw_endpoint *endpoint, size_t len, void **start, struct nw_memory **memory);

// As nw_alloc().
int nw_link_alloc(struct nw_link *link, size_t len, void **start, struct nw_memory **memory);

// Allocates memory on the GPU with this ordinal, of the kind that takes the best rung. The
// application must have initialised its driver.
int nw_alloc_device(struct nw_endpoint *endpoint,
                    uint32_t gpu,
                    size_t len,
                    void **start,
                    struct nw_memory **memory);

// Frees memory that no operation is using. Any thread may call it.
int nw_free(struct nw_memory *memory);

// Makes what cudaMallocAsync() allocates on this GPU from now on exportable, so that it goes by
// NW_RUNG_GPU_IPC. It replaces the device's current pool, for the whole process.
int nw_make_pool_exportable(struct nw_endpoint *endpoint, uint32_t gpu);

// Has peers close, at once, what they keep open of the GPU allocation at `start`, which may be
// null, and of those that have been freed. Without this they do so shortly after each free.
int nw_release_device(struct nw_endpoint *endpoint, const void *start);

// Describes an array of elements of `item` bytes, whose first lies at the buffer's pointer. The
// last dimension is the innermost, and `strides` count bytes, with any sign. At most 8 dimensions
// may be left once those that are contiguous have been merged.
int nw_layout_strided(size_t item,
                      size_t dimensions,
                      const size_t *shape,
                      const ptrdiff_t *strides,
                      struct nw_layout **layout);

// Describes a list of pieces, in the message's order. They may lie in different allocations, and
// in both host and GPU memory.
int nw_layout_pieces(const struct nw_piece *pieces, size_t count, struct nw_layout **layout);

// Gives the bytes of its whole message.
int nw_layout_len(const struct nw_layout *layout, size_t *len);

// Frees a layout. It must outlive every operation and exposure that it was given to, as their
// buffers must.
int nw_layout_free(struct nw_layout *layout);

// Forms a group of these peers in this order, among them the endpoint's own rank; with null and
// zero, of the whole job. Each of them must call it with the same endpoints in the same order, by
// its own numbers for them. An endpoint with groups keeps nw_options.space below 2^31.
int nw_group_form(struct nw_endpoint *endpoint,
                  const int64_t *peers,
                  size_t count,
                  int64_t timeout_ns,
                  struct nw_group **group);

// Returns this member's place in it.
int nw_group_rank(const struct nw_group *group);

// Returns the number of its members.
int nw_group_size(const struct nw_group *group);

// Gives the endpoint's number for a member.
int nw_group_peer(const struct nw_group *group, int64_t rank, int64_t *peer);

// Breaks the group for all its members, whose collectives then fail with NW_ERROR_CANCELLED. Any
// thread may call it. Messages within the group, and its channels, go on.
int nw_group_abort(const struct nw_group *group);

// Frees a group that no operation is using. Its requests and channels go on. The other members
// play no part, but a collective that waits for this one fails.
int nw_group_free(struct nw_group *group);

// Opens a channel among a group's members, which must all call this. If one cannot, it fails on
// all. `config` may be null. The application must have initialised its GPU driver.
int nw_channel_open(struct nw_endpoint *endpoint,
                    const struct nw_group *group,
                    const struct nw_channel_config *config,
                    struct nw_channel **channel);

// Frees the channel, whatever it returns. The other ranks go on, and fail only if they need this
// one. It waits for its plain calls, up to NEARWIRE_LINGER, and fails with what no call has reported
// about them. It cannot see a graph's replays, so synchronize those first.
int nw_channel_close(struct nw_channel *channel);

// Returns the NW_CHANNEL_* that all its ranks use.
int nw_channel_rung(const struct nw_channel *channel);

// The name of an NW_CHANNEL_*, such as "device-slots". "none" for any other number.
const char *nw_channel_rung_name(int rung);

// Why a higher NW_CHANNEL_* is not used. It lasts as long as the channel, and is empty for a rung
// that was not passed over.
const char *nw_channel_passed_over(const struct nw_channel *channel, int rung);

// Fails if the channel has, on any rank. It does not wait. Work that was queued behind a failed call
// runs on a target that was not filled, so results count only after this or the next.
int nw_channel_check(const struct nw_channel *channel);

// Waits for its plain calls on any stream, and for all that is queued on `stream`, such as a graph's
// replays. Then it checks. A timeout fails the channel.
int nw_channel_synchronize(const struct nw_channel *channel,
                           void *stream,
                           int64_t timeout_ns);

// Fails the channel on every rank with NW_ERROR_CANCELLED, which ends other threads' waits for it.
int nw_channel_abort(const struct nw_channel *channel);

// Enqueues sends and receives that move side by side, on a CUstream or hipStream_t; null is the
// default stream. There are no tags: each pair's messages match in order. Any order of calls works
// that would complete with no buffering. The buffers are in use until the stream has passed the
// call, also after an error. A bad argument fails the channel, since peers would wait for the call.
// A list may be null if it is empty.
int nw_channel_exchange(const struct nw_channel *channel,
                        const struct nw_channel_message *sends,
                        size_t send_count,
                        const struct nw_channel_message *recvs,
                        size_t recv_count,
                        void *stream);

// The same for one send. `layout` may be null.
int nw_channel_send(const struct nw_channel *channel,
                    const void *buffer,
                    size_t len,
                    int64_t peer,
                    const struct nw_layout *layout,
                    void *stream);

// The same for one receive.
int nw_channel_recv(const struct nw_channel *channel,
                    void *buffer,
                    size_t len,
                    int64_t peer,
                    const struct nw_layout *layout,
                    void *stream);

// Runs a collective, and moves the endpoint's other work on while it waits. With a null `endpoint`
// it does not, and so any thread may call it. Of the options it reads the flags, the stream, the
// layout and the timeout. If the ranks disagree, or one has a bad argument, it fails on all and
// leaves the group as it was. A timeout or a lost member breaks the group, for all and for good.
int nw_group_run(struct nw_endpoint *endpoint,
                 const struct nw_group *group,
                 const struct nw_collective *collective,
                 const struct nw_options *options);

// The same for NW_PATTERN_BARRIER.
int nw_group_barrier(struct nw_endpoint *endpoint,
                     const struct nw_group *group,
                     const struct nw_options *options);

// The same for NW_PATTERN_BROADCAST of `len` bytes, in place.
int nw_group_broadcast(struct nw_endpoint *endpoint,
                       const struct nw_group *group,
                       void *buffer,
                       size_t len,
                       int64_t root,
                       const struct nw_options *options);

// The same for NW_PATTERN_ALLREDUCE of `len` bytes, in place.
int nw_group_allreduce(struct nw_endpoint *endpoint,
                       const struct nw_group *group,
                       void *buffer,
                       size_t len,
                       int op,
                       int type,
                       const struct nw_options *options);

// Starts a collective on a thread of the group's, before the group's later ones. Its buffers and
// layouts are in use until the request has been seen to end. A bad argument is its result.
int nw_group_start(const struct nw_group *group,
                   const struct nw_collective *collective,
                   const struct nw_options *options,
                   struct nw_request **request);

// Returns a request's result, as often as it is asked, or NW_AGAIN if it has none in time. That ends
// only this wait, so a timeout of zero tests it. `endpoint` is as for nw_group_run().
int nw_request_wait(struct nw_endpoint *endpoint,
                    const struct nw_request *request,
                    int64_t timeout_ns);

// Frees a request, whose buffers are then the caller's. One that has not ended is cancelled and
// waited for, which breaks the group.
int nw_request_free(struct nw_request *request);

// Enqueues a collective, as nw_channel_exchange() does messages. All ranks must name each other in
// nw_channel_config.peers, as they do by default. Any error fails the channel.
int nw_channel_enqueue(const struct nw_channel *channel,
                       const struct nw_collective *collective,
                       void *stream);

// As nw_open().
int nw_link_open(const struct nw_config *config, struct nw_link **link);

// Withdraws what is unclaimed, waits for claimed copies to end, and frees the link.
int nw_link_close(struct nw_link *link);

// As nw_rank().
int nw_link_rank(struct nw_link *link);

// As nw_size().
int nw_link_size(struct nw_link *link);

// As nw_get_address().
int nw_link_get_address(struct nw_link *link, struct nw_address *address);

// As nw_connect().
int nw_link_connect(struct nw_link *link, const struct nw_address *address, int64_t *peer);

// As nw_disconnect().
int nw_link_disconnect(struct nw_link *link, int64_t peer);

// Sends a record from host memory. Records arrive in order. NW_AGAIN means that the peer has yet
// to read earlier ones: poll, and try again.
int nw_link_send(struct nw_link *link,
                 const void *buffer,
                 size_t len,
                 int64_t peer,
                 uint64_t label);

// Gives room for a record, aligned to eight, to be filled in place; or NW_AGAIN likewise. The
// link's next call must be a commit, an abandon or a close.
int nw_link_reserve(struct nw_link *link, size_t len, int64_t peer, void **room);

// Sends the reserved record.
int nw_link_commit(struct nw_link *link, uint64_t label);

// Gives the reserved room back, and sends nothing.
int nw_link_abandon(struct nw_link *link);

// Releases the last record, makes progress, and gives the next event. With a timeout of zero it
// never blocks. NW_AGAIN if the time is up, or a record that found no room could be tried again.
int nw_link_poll(struct nw_link *link, int64_t timeout_ns, struct nw_event *event);

// Gives the last record's room back to its sender, without waiting for the next poll.
int nw_link_release(struct nw_link *link);

// As nw_descriptor().
int nw_link_descriptor(struct nw_link *link);

// As nw_arm().
int nw_link_arm(struct nw_link *link, int64_t *timeout_ns);

// Lets every peer that is given the key reach a buffer in any memory. `context` names it, and
// must differ from that of the link's other exposed buffers.
int nw_link_expose(struct nw_link *link,
                   void *buffer,
                   size_t len,
                   const struct nw_options *options,
                   uint64_t context,
                   struct nw_key *key);

// Takes an exposed buffer back, without any peer's help. Transfers that are under way fail. The
// buffer is in use until NW_EVENT_WITHDRAWN comes.
int nw_link_withdraw(struct nw_link *link, uint64_t context);

// Starts filling `buffer` from `offset` in a peer's exposed buffer. `key` is the `key_len` bytes
// of its nw_key, unaltered. After NW_OK, NW_EVENT_TRANSFERRED comes with `context`. `transfer` may
// be null.
int nw_link_get(struct nw_link *link,
                void *buffer,
                size_t len,
                int64_t peer,
                const void *key,
                size_t key_len,
                uint64_t offset,
                const struct nw_options *options,
                uint64_t context,
                struct nw_transfer *transfer);

// Starts copying `buffer` into a peer's exposed buffer, likewise. The event says only that
// `buffer` is free; a flush says that the bytes have landed.
int nw_link_put(struct nw_link *link,
                const void *buffer,
                size_t len,
                int64_t peer,
                const void *key,
                size_t key_len,
                uint64_t offset,
                const struct nw_options *options,
                uint64_t context,
                struct nw_transfer *transfer);

// Withdraws the unclaimed part of a put or a get, if it has not ended. Its event comes as usual.
int nw_link_cancel(struct nw_link *link, const struct nw_transfer *transfer);

// Has NW_EVENT_FLUSHED come once every earlier put to this peer has landed, and every earlier
// record can be read there even if this process exits.
int nw_link_flush(struct nw_link *link, int64_t peer, uint64_t context);

// Gives the counts of one rung, or with NW_RUNG_NONE of all.
int nw_get_counts(struct nw_endpoint *endpoint, int rung, struct nw_counts *counts);

// Gives a refusal by its index, from zero; NW_AGAIN past the last. There is one for each rung,
// peer and failed call, up to 256.
int nw_get_refusal(struct nw_endpoint *endpoint, size_t index, struct nw_refusal *refusal);

// As nw_get_counts().
int nw_link_get_counts(struct nw_link *link, int rung, struct nw_counts *counts);

// As nw_get_refusal().
int nw_link_get_refusal(struct nw_link *link, size_t index, struct nw_refusal *refusal);

#ifdef __cplusplus
}  // extern "C"
#endif  // __cplusplus

#endif  /* NEARWIRE_H */
