//! Telling the user why nearwire is not carrying a job, or has failed it.

use std::io::Write;

/// Whether `NEARWIRE_REQUIRED` forbids leaving this machine's traffic to another BTL.
pub fn is_required() -> bool {
    std::env::var_os("NEARWIRE_REQUIRED").is_some_and(|value| {
        let value = value.to_string_lossy().trim().to_ascii_lowercase();
        !["", "0", "off", "false", "no"].contains(&value.as_str())
    })
}

/// One write, so that the lines of several ranks do not mix.
pub fn say(text: &str) {
    // There is nowhere to report a failure.
    let _ = std::io::stderr().write_all(format!("nearwire: {text}\n").as_bytes());
}

/// Says what nearwire cannot do, and ends the process if it is required. The launcher then ends
/// the job.
pub fn decline(text: &str) {
    if !is_required() {
        return say(&format!("{text}; Open MPI goes on without nearwire"));
    }
    say(&format!("{text}; the job ends, because NEARWIRE_REQUIRED is set"));
    exit();
}

/// The same for a cause that every rank meets, which one rank of each machine reports.
pub fn decline_everywhere(text: &str) {
    let is_first = std::env::var_os("OMPI_COMM_WORLD_LOCAL_RANK").is_none_or(|rank| rank == "0");
    // Whichever rank exits first may have the others killed before they speak.
    if is_first || is_required() {
        decline(text);
    }
}

/// Runs no exit handlers, since a program's may call `MPI_Finalize`.
pub fn exit() -> ! {
    // SAFETY: it has no conditions.
    unsafe { libc::_exit(1) }
}
