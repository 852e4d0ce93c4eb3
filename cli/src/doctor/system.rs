//! What the kernel says of this machine and this process.

use std::fs;

use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use super::report::{Finding, Level};

/// A rank takes a descriptor for each peer and each shared piece of GPU memory, and its program
/// needs some too.
const FEW_OPEN_FILES: u64 = 256;

#[derive(Clone, Debug, Default, Serialize)]
pub struct System {
    pub kernel: String,
    /// `None` on a kernel without Yama.
    pub ptrace_scope: Option<u32>,
    pub seccomp: bool,
    /// `None` if there is no limit.
    pub open_files: Option<u64>,
}

impl System {
    pub fn of_this_process() -> Self {
        let read = |path| fs::read_to_string(path).unwrap_or_default();
        let status = read("/proc/self/status");
        let seccomp = status.lines().find_map(|line| line.strip_prefix("Seccomp:"));
        Self {
            kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
            ptrace_scope: read("/proc/sys/kernel/yama/ptrace_scope").trim().parse().ok(),
            seccomp: seccomp.is_some_and(|mode| mode.trim() != "0"),
            open_files: getrlimit(Resource::Nofile).current,
        }
    }

    pub fn findings(&self) -> Option<Finding> {
        let limit = self.open_files.filter(|limit| *limit < FEW_OPEN_FILES)?;
        let cause = format!("a process may open only {limit} files, and each peer takes one");
        let cure = match getrlimit(Resource::Nofile).maximum {
            Some(hard) if hard < FEW_OPEN_FILES => {
                format!("have the hard limit of {hard} raised (`ulimit -Hn`), and then `ulimit -n`")
            }
            hard => format!("ulimit -n {}", hard.unwrap_or(u64::MAX).min(8192)),
        };
        Some(Finding::new(Level::Warning, "open-files", cause).cured_by(cure))
    }
}
