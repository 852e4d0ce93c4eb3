//! The BTL under a real Open MPI. `cargo test` builds no cdylib, so the library comes first:
//!
//! ```sh
//! cargo build -p nearwire-openmpi --features sim --lib --test openmpi
//! cargo test -p nearwire-openmpi --features sim --test openmpi -- --ignored
//! ```
//!
//! `NEARWIRE_TEST_OPENMPI` gives that Open MPI's prefix, if it is not `/usr`. The tests in
//! `only_5` need Open MPI 5 built with CUDA; under any other add `--skip only_5`.

mod rig;

use rig::{NO_NETWORKS, Rig};

/// How many of the messages in `every_size` are long, and contiguous at both ends.
const LONG: u64 = 4;

#[test]
#[ignore = "needs Open MPI"]
fn every_size_and_stride_arrives_in_the_world_and_in_its_halves() {
    let job = Rig::new("job").run("-n 4 ./job messages flood halves");
    for (rank, counters) in job.counters(4).iter().enumerate() {
        assert!(counters.0.starts_with(&format!("nearwire: rank {rank} sent ")));
        assert!(counters.sent("inline") > 1600 && counters.sent("staged") > 300);
        assert!(counters.has_kernel_copies(counters.received("kernel-copy"), 2 * LONG));
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn long_messages_can_be_put() {
    let rig = Rig::new("job").set("OMPI_MCA_btl_nearwire_flags", "send,put");
    for counters in rig.run("-n 2 ./job messages").counters(2) {
        assert!(counters.has_kernel_copies(counters.sent("kernel-copy"), LONG));
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn staging_alone_delivers_with_limits_that_no_record_could_meet() {
    let rig = Rig::new("job")
        .set("NEARWIRE_RUNGS", "staged")
        .set("OMPI_MCA_btl_nearwire_eager_limit", 1 << 20)
        .set("OMPI_MCA_btl_nearwire_max_send_size", 1 << 20);
    for counters in rig.run("-n 3 ./job messages windows").counters(3) {
        assert!(counters.sent("staged") > 100);
        assert_eq!(counters.sent("inline") + counters.received("kernel-copy"), 0);
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn windows_put_get_and_count() {
    let rig = Rig::new("job");
    for counters in rig.run("-n 3 ./job windows").counters(3) {
        // Each rank makes 100 atomic sums, or answers them.
        assert!(counters.sent("inline") > 100);
        // 5.0 cuts its puts and gets into fragments.
        assert!(match rig.is_5 {
            true => counters.sent("staged") > 40,
            false => counters.has_kernel_copies(counters.sent("kernel-copy"), 2),
        });
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn threads_send_and_receive_at_once() {
    for counters in Rig::new("job").run("-n 2 ./job threads").counters(2) {
        assert!(counters.has_kernel_copies(counters.received("kernel-copy"), 3 * LONG));
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn a_spawned_job_is_reached() {
    for counters in Rig::new("job").run("-n 1 ./job spawn").counters(2) {
        assert!(counters.has_kernel_copies(counters.received("kernel-copy"), LONG));
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn a_rank_that_sends_nothing_counts_nothing() {
    let job = Rig::new("job").run("-n 3 ./job pair");
    let counters = job.counters(3);
    assert!(counters[0].sent("inline") > 0);
    assert!(counters[2].0.contains("sent 0 messages"));
}

#[test]
#[ignore = "needs Open MPI"]
fn a_death_that_the_launcher_misses_ends_the_job() {
    let hide_death = "./job death; [ $OMPI_COMM_WORLD_RANK = 0 ] || exec sleep 300; exit 1";
    let job = Rig::new("job").run_with("-n 2 sh -c", &[hide_death]);
    job.failed_with("rank 1: the peer exited");
}

#[test]
#[ignore = "needs Open MPI"]
fn an_unknown_layout_is_declined() {
    let rig = Rig::new("job");
    rig.run("-n 2 ./job odd-layout pair").failed_with("opal_convertor_t has 400 bytes");
    let job = rig.set("NEARWIRE_REQUIRED", "0").run("-n 2 ./job odd-layout pair");
    assert!(job.is_ok && !job.text.contains("; refusals "));
    assert!(matches!(job.complaints()[..], [line] if line.contains("unknown layout")));
}

#[test]
#[ignore = "needs Open MPI"]
fn a_receive_whose_length_cannot_be_read_gets_fragments() {
    for counters in Rig::new("job").run("-n 2 ./job odd-receives messages").counters(2) {
        assert!(counters.received("staged") > 100 && counters.received("kernel-copy") == 0);
    }
}

#[test]
#[ignore = "needs Open MPI"]
fn a_bad_setting_ends_the_job_only_if_nearwire_is_required() {
    let rig = Rig::new("job").set("NEARWIRE_SPIN", "a while");
    rig.run("-n 2 ./job pair").failed_with("could not start: NEARWIRE_SPIN");
    let job = rig.set("NEARWIRE_REQUIRED", "").run("-n 2 ./job pair");
    assert!(job.is_ok);
    assert_eq!(job.complaints().len(), 2);
}

#[test]
#[ignore = "needs Open MPI"]
fn a_neighbour_without_the_btl_ends_the_job() {
    let without = format!("env OMPI_MCA_btl={NO_NETWORKS},nearwire");
    let job = Rig::new("job").run(&format!("-n 1 ./job pair : -n 1 {without} ./job pair"));
    job.failed_with("rank 0 cannot reach rank 1 on its machine");
}

#[cfg(feature = "sim")]
mod only_5 {
    use super::rig::{Job, Rig, library};

    #[test]
    #[ignore = "needs Open MPI 5"]
    fn each_session_starts_the_btl_anew() {
        for counters in Rig::new("sessions").run("-n 3 ./sessions").counters(3 * 4) {
            assert!(counters.sent("inline") > 2);
        }
    }

    fn run(rig: &Rig, kinds: &[&str]) -> Job {
        assert!(rig.is_5, "only Open MPI 5 gives device buffers to a BTL");
        rig.run_with("-n 2 ./device", &[&[library().to_str().unwrap()], kinds].concat())
    }

    #[test]
    #[ignore = "needs Open MPI 5"]
    fn simulated_device_buffers_take_the_ladder() {
        let rig = Rig::new("device");
        for (kinds, rung, count) in [
            (["device", "device"], "gpu-ipc", 4),
            (["managed", "vmm"], "gpu-ipc", 4),
            (["pool", "pool"], "gpu-bounce", 1),
            (["device", "host"], "staged", 4),
        ] {
            let job = run(&rig, &kinds);
            // ob1's longer headers are staged records. Their sender counts those, and no gets.
            let counters = job.counters(2);
            assert_eq!(counters[1].received(rung), count + counters[0].sent(rung));
            assert_eq!(job.text.matches("Open MPI copied 0 bytes").count(), 2);
        }
        // The two short messages are eager, so Open MPI unpacks them.
        let job = run(&rig, &["host", "device"]);
        job.counters(2);
        assert!(job.text.contains("rank 1: Open MPI copied 4104 bytes"));
    }

    #[test]
    #[ignore = "needs Open MPI 5"]
    fn a_failed_transfer_names_the_drivers_error() {
        let job = run(&Rig::new("device"), &["device", "device", "ruin"]);
        job.failed_with("rank 1 could not get from rank 0");
        job.failed_with("code 700");
    }
}
