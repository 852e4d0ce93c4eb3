//! What `nearwire doctor` says of each MPI.

use std::fs;

use rustix::process::Pid;
use serde_json::{Value, json};

use crate::rig::{BTL, OPEN_MPI, Rig};
use crate::support::{is_gone, until};

/// The MPIs of the rig, as their name, version and route, and then the whole report.
fn examine(rig: &Rig, options: &str) -> (Vec<Value>, Value) {
    let ended = rig.shell(&format!("nearwire doctor --simulate --json {options}"), &[]);
    let report: Value = serde_json::from_slice(&ended.stdout).unwrap();
    let launcher = rig.path("mpi/bin/mpirun");
    let mpis = report["mpis"].as_array().unwrap().iter();
    let ours = mpis.filter(|it| it["launcher"].as_str().unwrap().contains("/mpi/bin/"));
    let ours = ours.inspect(|it| assert_eq!(it["launcher"].as_str(), launcher.to_str()));
    (ours.map(|it| json!([it["name"], it["version"], it["route"]])).collect(), report)
}

#[track_caller]
fn assert_finds(report: &Value, id: &str, words: &str) {
    let fits = |it: &Value| it["id"] == id && it["cause"].as_str().unwrap().contains(words);
    assert!(report["findings"].as_array().unwrap().iter().any(fits), "{:#}", report["findings"]);
}

#[test]
fn each_mpi_is_listed_once_with_its_version_and_route() {
    let rig = Rig::open_mpi(OPEN_MPI);
    rig.script("mpiexec.openmpi", "echo mpiexec \\(OpenRTE\\) 4.1.4");
    let (mpis, report) = examine(&rig, "");
    assert_eq!(mpis, [json!(["Open MPI", "4.1.4", "btl"])]);
    let installed = rig.path("lib/nearwire").join(BTL);
    assert_eq!(report["plugins"][0], json!({"route": "btl", "path": installed}));

    fs::remove_file(installed).unwrap();
    let (mpis, report) = examine(&rig, "");
    assert_eq!(mpis, [json!(["Open MPI", "4.1.4", null])]);
    assert_eq!(report["plugins"][0], json!({"route": "btl", "path": null}));
    assert_finds(&report, "no-route", BTL);
}

#[test]
fn an_mpich_has_a_route_only_with_libfabric() {
    let rig = Rig::mpich("ch4:ofi");
    rig.launcher("HYDRA build details:\n    Version:    4.2.3\n");
    assert_eq!(examine(&rig, "").0, [json!(["MPICH", "4.2.3", "ofi"])]);
    let (mpis, report) = examine(&Rig::mpich("ch4:ucx"), "");
    assert_eq!(mpis, [json!(["MPICH", null, null])]);
    assert_finds(&report, "no-route", "built without ch4:ofi");
}

#[test]
fn a_launcher_that_hangs_is_ended_with_its_children() {
    let rig = Rig::open_mpi(OPEN_MPI);
    rig.script("mpiexec", r#"sleep 600 & echo $! >"$HOME/pid"; wait"#);
    let (mpis, report) = examine(&rig, "--timeout 5");
    assert_finds(&report, "hung", "mpi/bin/mpiexec: ");
    assert_eq!(mpis, [json!(["Open MPI", "4.1.4", "btl"])]);
    let pid = fs::read_to_string(rig.home().join("pid")).unwrap();
    until("its child has gone", || is_gone(Pid::from_raw(pid.trim().parse().unwrap()).unwrap()));
}
