// Two ranks pass a number back and forth, and then a large buffer from the shared heap.
//
//   cc ping_pong.c $(pkg-config --cflags --libs nearwire) -o ping_pong
//   nearwire run -n 2 ./ping_pong
#include <nearwire.h>
#include <stdio.h>
#include <stdlib.h>

enum { BALL, TABLE, VALUES = 1 << 20 };

static void check(int code) {
    if (code < 0) {
        fprintf(stderr, "ping_pong: %s\n", nw_last_error());
        exit(1);
    }
}

int main(void) {
    nw_endpoint *endpoint;
    check(nw_join(&endpoint));
    if (nw_size(endpoint) != 2) {
        fputs("ping_pong: start two ranks\n", stderr);
        return 1;
    }
    int rank = nw_rank(endpoint), peer = 1 - rank, hits = 0;

    for (int turn = 0; turn < 1000; turn++) {
        if (turn % 2 == rank) {
            hits++;
            check(nw_send(endpoint, &hits, sizeof hits, peer, BALL, NULL, NULL));
        } else {
            check(nw_recv(endpoint, &hits, sizeof hits, peer, BALL, NULL, NULL));
        }
    }

    // Any pointer would do here, a GPU's too. This kind takes the fewest copies.
    void *start;
    nw_memory *memory;
    check(nw_alloc(endpoint, VALUES * sizeof(double), &start, &memory));
    double *table = start, sum = 0;
    if (rank == 0) {
        for (int at = 0; at < VALUES; at++) {
            table[at] = 0.5;
        }
        check(nw_send(endpoint, table, VALUES * sizeof *table, peer, TABLE, NULL, NULL));
    } else {
        nw_status status;
        check(nw_recv(endpoint, table, VALUES * sizeof *table, peer, TABLE, NULL, &status));
        for (int at = 0; at < VALUES; at++) {
            sum += table[at];
        }
        printf("%d hits, then a sum of %.0f by %s\n", hits, sum, nw_rung_name(status.rung));
    }
    check(nw_free(memory));
    check(nw_close(endpoint));
}
