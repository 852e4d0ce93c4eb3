//! `join` under each launcher's variables. Python's `test_launchers.py` runs real launchers.

use nearwire::{Endpoint, ErrorKind, from_any};

use crate::common::*;

fn cast_with(size: usize, vars: &str) -> Cast {
    let vars = vars.split_whitespace().map(|var| var.split_once('=').unwrap());
    vars.fold(Cast::new(size), |cast, (name, value)| cast.env(name, value))
        .env("NEARWIRE_JOIN_TIMEOUT", "20")
}

/// Starts each rank through a shell script, in which `"$@"` is the rank, `$ME` its number, `$OWN`
/// a path of its own and `$JOB` a name that no other cast has.
fn scripted(size: usize, vars: &str, script: &str) -> Cast {
    let cast = cast_with(size, vars).env("ME", "{rank}").env("JOB", "{job}");
    cast.env("OWN", "{board}/own-{rank}").under(&["sh", "-ec", script, "sh"])
}

/// Expects the cast to be jobs of two side by side, each of which can join twice.
fn join_in_pairs(me: &Rank) {
    let [mut first, mut second] = [(); 2].map(|()| Endpoint::join().unwrap());
    assert_eq!((first.rank(), first.size()), (me.rank % 2, 2));
    me.meet("joined");
    let (own, partner) = (me.rank as u64, me.rank as u64 ^ 1);
    give(&mut second, 1 - me.rank % 2, 10 + own, 10);
    give(&mut first, 1 - me.rank % 2, own, 10);
    expect(&mut first, from_any(), partner, 10);
    expect(&mut second, from_any(), 10 + partner, 10);
}

/// Two launches that differ only where `vars` has `$LAUNCH`. `$LOCAL` is the local rank.
fn two_launches(vars: &str) {
    let script = format!(r#"LAUNCH=$((ME / 2)) LOCAL=$((ME % 2)); exec env {vars} "$@""#);
    scripted(4, "", &script).run(join_in_pairs);
}

#[test]
fn our_own_variables() {
    two_launches("NEARWIRE_RANK=$LOCAL NEARWIRE_SIZE=2 NEARWIRE_JOB=$JOB-$LAUNCH");
}

#[test]
fn open_mpi_with_one_pid_in_two_containers() {
    two_launches(
        "OMPI_COMM_WORLD_LOCAL_RANK=$LOCAL OMPI_COMM_WORLD_LOCAL_SIZE=2 OMPI_COMM_WORLD_SIZE=16 \
         OMPI_COMM_WORLD_RANK=1$LOCAL PMIX_NAMESPACE=$JOB PMIX_SERVER_URI2=port-$LAUNCH",
    );
}

#[test]
fn hydra_out_of_sight_with_a_name_from_the_user() {
    two_launches(
        "MPI_LOCALRANKID=$LOCAL MPI_LOCALNRANKS=2 PMI_RANK=1$LOCAL NEARWIRE_JOB=$JOB-$LAUNCH",
    );
}

const TORCHRUN: &str = "LOCAL_WORLD_SIZE=2 WORLD_SIZE=5 TORCHELASTIC_RUN_ID=none MASTER_PORT=29500";
const ERROR_FILE: &str = "TORCHELASTIC_ERROR_FILE=/$JOB/none_$LAUNCH/attempt_0/$LOCAL/error.json";

#[test]
fn torchrun_twice_on_its_default_port() {
    two_launches(&format!("{TORCHRUN} {ERROR_FILE} LOCAL_RANK=$LOCAL"));
}

#[test]
fn torchrun_with_a_virtual_local_rank() {
    two_launches(&format!("{TORCHRUN} {ERROR_FILE} LOCAL_RANK=0 GROUP_RANK=1 RANK=$((3 + LOCAL))"));
    let with_no_logs = "TORCHELASTIC_ERROR_FILE= MASTER_ADDR=$JOB-$LAUNCH";
    two_launches(&format!("{TORCHRUN} {with_no_logs} LOCAL_RANK=0 GROUP_RANK=0 RANK=$LOCAL"));
}

#[test]
fn two_slurm_nodes_on_one_machine() {
    two_launches(
        "SLURM_JOB_ID=$JOB SLURM_STEP_ID=0 SLURM_LOCALID=$LOCAL SLURM_NODEID=$LAUNCH \
         SLURM_GTIDS=$((LAUNCH * 2)),$((LAUNCH * 2 + 1)) SLURM_STEP_TASKS_PER_NODE=2,2",
    );
}

#[test]
fn a_heterogeneous_slurm_step() {
    let vars = "SLURM_JOB_ID={job} SLURM_STEP_ID=0 SLURM_LOCALID={rank} SLURM_NODEID=0 \
                SLURM_GTIDS=0,1 SLURM_STEP_TASKS_PER_NODE=3,2";
    cast_with(2, vars).run(join_in_pairs);
}

#[test]
fn cray_pals() {
    two_launches(
        "PALS_LOCAL_RANKID=$LOCAL PALS_LOCAL_SIZE=2 PALS_APID=$JOB-$LAUNCH PMIX_RANK=1$ME",
    );
}

#[test]
fn two_instances_of_flux_on_one_machine() {
    two_launches(
        "FLUX_TASK_LOCAL_ID=$LOCAL FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 FLUX_JOB_ID=f2 \
         FLUX_URI=local:///$JOB/$LAUNCH",
    );
}

#[test]
fn flux_over_several_machines_is_asked_for_the_count() {
    let stand_in = r#"#!/bin/sh
        case "$*" in
            "job taskmap --nodeid="1[01]" -- a job; $FLUX_URI") echo 1 ;;
            "job taskmap --ntasks=1 -- a job; $FLUX_URI") echo 2 ;;
            *) echo "no such job" >&2; exit 1 ;;
        esac"#;
    let script = r#"mkdir "$OWN"; echo "$STAND_IN" >"$OWN/flux"; chmod +x "$OWN/flux"
                    PATH=$OWN exec "$@""#;
    let vars = "FLUX_TASK_LOCAL_ID={rank} FLUX_TASK_RANK=1{rank} FLUX_JOB_SIZE=12 \
                FLUX_JOB_NNODES=2 FLUX_URI={job}";
    let cast =
        |size, job| scripted(size, vars, script).env("STAND_IN", stand_in).env("FLUX_JOB_ID", job);
    cast(2, "a job; {job}").run(join_in_pairs);
    cast(1, "another").run(|_| {
        fails(Endpoint::join(), ErrorKind::InvalidInput, &["flux job taskmap", "no such job"]);
    });
}

const SLURM_PAIRS: &str = "SLURM_JOB_ID=$JOB SLURM_STEP_ID=$((ME / 2)) SLURM_LOCALID=$((ME % 2)) \
                           SLURM_GTIDS=0,1 SLURM_STEP_TASKS_PER_NODE=2 SLURM_NODEID=0";

/// Runs four ranks with `vars`, each below a `slurmstepd` that has none of them.
fn below_slurm_daemon(vars: &str) {
    let script = format!(
        r#"mkdir "$OWN"; ln -s /bin/sh "$OWN/slurmstepd"
           exec "$OWN/slurmstepd" -c 'env {vars} "$@"; exit' sh "$@""#
    );
    scripted(4, "", &script).run(join_in_pairs);
}

#[test]
fn a_daemon_wins_over_the_variables_that_it_brings_along() {
    let outer = "NEARWIRE_JOB=nearwire-run-$JOB NEARWIRE_RANK=0 NEARWIRE_SIZE=1 LOCAL_RANK=0 \
                 LOCAL_WORLD_SIZE=1 MPI_LOCALRANKID=0 MPI_LOCALNRANKS=1";
    below_slurm_daemon(&format!("{outer} {SLURM_PAIRS}"));
}

#[test]
fn variables_that_a_wrapper_sets_by_hand_win_over_its_daemon() {
    below_slurm_daemon(
        "SLURM_JOB_ID=$JOB SLURM_STEP_ID=0 SLURM_LOCALID=$ME SLURM_GTIDS=0,1,2,3 \
         NEARWIRE_JOB=$JOB-$((ME / 2)) NEARWIRE_RANK=$((ME % 2)) NEARWIRE_SIZE=2",
    );
}

#[test]
fn a_script_that_imitates_torchrun_keeps_its_launches_apart() {
    let inner = r#"LOCAL_RANK=$SLURM_LOCALID LOCAL_WORLD_SIZE=2 MASTER_PORT=29500 "$@"; exit"#;
    let script = format!(r#"exec env {SLURM_PAIRS} sh -c '{inner}' sh "$@""#);
    scripted(4, "", &script).run(join_in_pairs);
}

#[test]
fn with_no_launcher_each_process_is_a_job_of_one() {
    let batch_script = "SLURM_JOB_ID={job} SLURM_LOCALID=0 SLURM_GTIDS=0 SLURM_NTASKS=4";
    for vars in ["", "PMI_RANK=", batch_script] {
        cast_with(2, vars).run(|me| {
            let mut endpoint = Endpoint::join().unwrap();
            assert_eq!((endpoint.rank(), endpoint.size()), (0, 1));
            me.meet("joined");
            endpoint.barrier().unwrap();
            give(&mut endpoint, 0, 1, 10);
            expect(&mut endpoint, from_any(), 1, 10);
        });
    }
}

#[test]
fn a_launcher_that_cannot_be_read_is_named_with_advice_for_any_language() {
    let advice = "give each NEARWIRE_RANK, NEARWIRE_SIZE and a NEARWIRE_JOB";
    for (vars, words) in [
        ("PMI_RANK=0", &["PMI_RANK is set", advice][..]),
        ("PMIX_RANK=3", &["PMIX_RANK is set", advice]),
        ("RANK=1 WORLD_SIZE=2", &["WORLD_SIZE is set", advice]),
        ("LOCAL_RANK=1", &["LOCAL_RANK is set, but LOCAL_WORLD_SIZE is not", advice]),
        ("LOCAL_RANK=1 LOCAL_WORLD_SIZE=2", &["nothing names the launch", advice]),
        ("MPI_LOCALRANKID=0 MPI_LOCALNRANKS=2", &["hydra_pmi_proxy", "NEARWIRE_JOB"]),
        ("SLURM_LOCALID=0 SLURM_STEP_ID=0", &["SLURM_GTIDS is not set"]),
        ("NEARWIRE_RANK=1", &["NEARWIRE_SIZE is not set"]),
        ("NEARWIRE_RANK=1 NEARWIRE_SIZE=2", &["NEARWIRE_JOB is not set"]),
        ("NEARWIRE_RANK=one NEARWIRE_SIZE=2", &["NEARWIRE_RANK=\"one\""]),
        ("NEARWIRE_RANK=2 NEARWIRE_SIZE=2 NEARWIRE_JOB=a", &["rank 2 is out of range"]),
    ] {
        cast_with(1, vars).run(|_| _ = fails(Endpoint::join(), ErrorKind::InvalidInput, words));
    }
}
