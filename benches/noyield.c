/* Preloaded into MPICH's ranks when each has a core of its own. conda-forge's build calls
 * sched_yield after every poll that finds nothing, and no setting stops that. */
int sched_yield(void) {
    return 0;
}
