/* Another profiling tool, which sees a call that the layer serves and one that it passes on. */
#include <mpi.h>
#include <stdio.h>

static int barriers, waits;

int MPI_Barrier(MPI_Comm comm) {
    return barriers++, PMPI_Barrier(comm);
}

int MPI_Wait(MPI_Request *request, MPI_Status *status) {
    return waits++, PMPI_Wait(request, status);
}

int MPI_Finalize(void) {
    printf("the tool saw %d barriers and %d waits\n", barriers, waits);
    return PMPI_Finalize();
}
