//! Settings and launchers' variables. A bad setting is named, and any good ones still deliver.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use nearwire::sim::{Machine, SimDriver};
use nearwire::{Builder, ErrorKind, Setting, from, to};
use nearwire_shm::Launch;

use crate::input::Input;

const LAUNCH: [&str; 17] = [
    "NEARWIRE_RANK",
    "NEARWIRE_SIZE",
    "NEARWIRE_JOB",
    "LOCAL_RANK",
    "LOCAL_WORLD_SIZE",
    "MASTER_PORT",
    "OMPI_COMM_WORLD_LOCAL_RANK",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "PMIX_NAMESPACE",
    "MPI_LOCALRANKID",
    "MPI_LOCALNRANKS",
    "SLURM_LOCALID",
    "SLURM_GTIDS",
    "SLURM_STEP_ID",
    "SLURM_JOB_ID",
    "TORCHELASTIC_RUN_ID",
    "TORCHELASTIC_ERROR_FILE",
];

/// After the first byte, each line is one byte that picks a variable, and then its value.
pub fn settings(bytes: &[u8]) {
    let mut input = Input(bytes);
    let is_launch = input.flag();
    let lines = input.0.split(|byte| *byte == b'\n').filter_map(<[u8]>::split_first);
    let lines: Vec<_> = lines.map(|(pick, value)| (usize::from(*pick), value)).collect();
    if is_launch { launch(&lines) } else { open(&lines) }
}

fn launch(lines: &[(usize, &[u8])]) {
    let var = |name: &str| {
        let line = lines.iter().find(|(pick, _)| LAUNCH[pick % LAUNCH.len()] == name)?;
        Some(String::from_utf8_lossy(line.1).into_owned())
    };
    if let Ok(job) = Launch::from_vars(&var) {
        assert!(job.rank() < job.size() && job.size() <= nearwire::MAX_RANKS);
    }
}

fn open(lines: &[(usize, &[u8])]) {
    let (mut builder, mut named) = (Builder::new(), Vec::new());
    for &(pick, value) in lines {
        let name = match Setting::all().get(pick % (Setting::all().len() + 1)) {
            Some(setting) => setting.name().into(),
            None => String::from_utf8_lossy(value),
        };
        builder = builder.set(&name, OsStr::from_bytes(value));
        named.push(name);
    }
    // These two are still parsed, but would print, and stop the connection.
    let builder = builder.set("stats", "off").set("join_timeout", "1s");
    let machine = Machine::new();
    let open = || {
        let builder = builder.clone().simulated_gpu(SimDriver::builder().build());
        builder.simulated_process(machine.process()).open()
    };
    let (mut sender, mut receiver) = match open() {
        Ok(sender) => (sender, open().unwrap()),
        Err(error) => {
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            let text = error.to_string();
            return assert!(text.contains("NEARWIRE_") || text.contains("not a setting"), "{text}");
        }
    };
    let there = sender.connect(&receiver.address()).unwrap();
    let here = receiver.connect(&sender.address()).unwrap();
    for len in [0, 9, 2000, 70_000] {
        let mut send = sender.isend(vec![7_u8; len], to(there));
        sender.progress().unwrap();
        receiver.progress().unwrap();
        let mut receive = receiver.irecv(vec![0_u8; len], from(here));
        let ended = (0..10_000).find_map(|_| {
            let (sent, received) = (sender.test(&mut send), receiver.test(&mut receive));
            sent.zip(received)
        });
        assert!(matches!(ended, Some((Ok(_), Ok(_)))), "{ended:?} with {named:?}");
        assert!(receive.into_buffer().unwrap() == vec![7; len]);
    }
}
