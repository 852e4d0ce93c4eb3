//! Why the kernel refuses to copy between two processes.
//!
//! Every cause gives the same code. But ptrace rights are never checked for a process's own memory,
//! so a call that fails even there was stopped before that check.
#![allow(unsafe_code, reason = "tries process_vm_readv and process_vm_writev")]

use std::io;

use rustix::process::{DumpableBehavior, dumpable_behavior};
use rustix::thread::{CapabilitySet, capabilities};

use super::report::{Finding, Level};
use super::settings;
use super::system::System;

const READ: &str = "process_vm_readv";
const WRITE: &str = "process_vm_writev";

#[derive(Debug, Default)]
struct Evidence {
    system: System,
    fails_on_itself: bool,
    undumpable: bool,
    may_trace_any: bool,
}

/// Gives each refusal its causes. `carried` says that the rung worked all the same.
pub fn explain(mut refusals: Vec<Finding>, carried: bool) -> Vec<Finding> {
    // Whether the sender helps with a copy is a race, so its call may not have been made.
    if carried
        && refusals.is_empty()
        && settings::value("NEARWIRE_KERNEL_COPY_PUSH").is_none()
        && let Err(error) = copy_within(WRITE)
    {
        let code = error.raw_os_error().map(|code| code as u32);
        let refusal = Finding::new(Level::Warning, "refused", format!("{WRITE} failed: {error}"));
        refusals.push(refusal.with_call(Some(WRITE), code));
    }
    let explain = |refusal: Finding| {
        let Some(call) = refusal.call.as_deref() else { return vec![refusal] };
        let may_trace =
            |it: rustix::thread::CapabilitySets| it.effective.contains(CapabilitySet::SYS_PTRACE);
        let evidence = Evidence {
            system: System::of_this_process(),
            fails_on_itself: copy_within(call).is_err(),
            undumpable: dumpable_behavior().is_ok_and(|it| it != DumpableBehavior::Dumpable),
            may_trace_any: capabilities(None).is_ok_and(may_trace),
        };
        evidence.causes_of(refusal)
    };
    refusals.into_iter().flat_map(explain).collect()
}

fn copy_within(call: &str) -> io::Result<()> {
    let mut bytes = [0_u8; 2];
    let [local, remote] = bytes
        .each_mut()
        .map(|byte| libc::iovec { iov_base: std::ptr::from_mut(byte).cast(), iov_len: 1 });
    let copy = if call == WRITE { libc::process_vm_writev } else { libc::process_vm_readv };
    // SAFETY: either call copies one of the two bytes above to the other.
    let copied = unsafe { copy(std::process::id() as _, &local, 1, &remote, 1, 0) };
    if copied < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

impl Evidence {
    fn causes_of(&self, refusal: Finding) -> Vec<Finding> {
        let is = |errno: i32| refusal.code == Some(errno as u32);
        let because =
            |id, reason: &str, cure: &str| refusal.clone().because(id, reason).cured_by(cure);
        let mut causes = Vec::new();
        if self.fails_on_itself && self.system.seccomp {
            let or = if is(libc::ENOSYS) { ", unless the kernel lacks the call" } else { "" };
            causes.push(because(
                "seccomp",
                &format!("a seccomp filter forbids it, even within one process{or}"),
                &format!(
                    "allow {READ} and {WRITE} in the filter; Docker's own does \
                     with --cap-add SYS_PTRACE"
                ),
            ));
        } else if self.fails_on_itself && is(libc::ENOSYS) {
            let cure = "use a kernel that was built with CONFIG_CROSS_MEMORY_ATTACH";
            causes.push(because("no-kernel-copy", "this kernel lacks the call", cure));
        } else if !self.fails_on_itself && is(libc::EPERM) {
            causes.extend(self.yama().map(|(reason, cure)| because("ptrace-scope", &reason, cure)));
            if self.undumpable && !self.may_trace_any {
                causes.push(because(
                    "not-dumpable",
                    "the process is not dumpable, as when its program is set-id, has file \
                     capabilities or cannot be read",
                    "make the program an ordinary readable file, or have it call \
                     prctl(PR_SET_DUMPABLE, 1)",
                ));
            }
        }
        if causes.is_empty() {
            causes.push(refusal.because("refused", "the doctor found no cause"));
        }
        causes
    }

    /// How Yama forbids it, if it does, and the cure.
    fn yama(&self) -> Option<(String, &'static str)> {
        let scope = self.system.ptrace_scope?;
        let (rule, cure) = match (scope, self.may_trace_any) {
            (1, false) => (
                "a process may reach only its descendants",
                "`sysctl kernel.yama.ptrace_scope=0` as root, which lets each user's processes \
                 read each other; or take buffers from `alloc`, which needs no such right",
            ),
            (2, false) => (
                "only a process with CAP_SYS_PTRACE may reach another",
                "`sysctl kernel.yama.ptrace_scope=0` as root, or give the ranks CAP_SYS_PTRACE; or \
                 take buffers from `alloc`, which needs no such right",
            ),
            (3, _) => (
                "no process may reach another",
                "boot with kernel.yama.ptrace_scope=0, since 3 cannot be lowered; or take buffers \
                 from `alloc`, which needs no such right",
            ),
            _ => return None,
        };
        Some((format!("Yama's ptrace scope is {scope}, so {rule}"), cure))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn causes(evidence: &Evidence, errno: i32) -> Vec<Finding> {
        let refusal = Finding::new(Level::Warning, "refused", "it failed");
        evidence.causes_of(refusal.with_call(Some(READ), Some(errno as u32)))
    }

    fn under_yama(scope: u32) -> Evidence {
        // A container's filter is in force, and allows the call.
        let system = System { ptrace_scope: Some(scope), seccomp: true, ..System::default() };
        Evidence { system, ..Evidence::default() }
    }

    #[test]
    fn each_ptrace_scope_has_its_rule_and_its_cure() {
        for (scope, rule, cure) in [
            (1, "only its descendants", "sysctl kernel.yama.ptrace_scope=0"),
            (2, "only a process with CAP_SYS_PTRACE", "give the ranks CAP_SYS_PTRACE"),
            (3, "no process", "cannot be lowered"),
        ] {
            let [cause] = &causes(&under_yama(scope), libc::EPERM)[..] else { panic!("{scope}") };
            assert_eq!((&*cause.id, cause.call.as_deref()), ("ptrace-scope", Some(READ)));
            assert!(cause.cause.contains(&format!("scope is {scope}")), "{cause:?}");
            assert!(cause.cause.contains(rule) && cause.cure.as_ref().unwrap().contains(cure));
        }
    }

    #[test]
    fn only_what_the_evidence_shows_is_blamed() {
        let cases: [(_, _, &[&str]); 8] = [
            (under_yama(0), libc::EPERM, &["refused"]),
            (under_yama(1), libc::ENOMEM, &["refused"]),
            (
                Evidence { may_trace_any: true, undumpable: true, ..under_yama(2) },
                libc::EPERM,
                &["refused"],
            ),
            (Evidence { may_trace_any: true, ..under_yama(3) }, libc::EPERM, &["ptrace-scope"]),
            (
                Evidence { undumpable: true, ..under_yama(1) },
                libc::EPERM,
                &["ptrace-scope", "not-dumpable"],
            ),
            (Evidence { fails_on_itself: true, ..under_yama(1) }, libc::EPERM, &["seccomp"]),
            (
                Evidence { fails_on_itself: true, ..Evidence::default() },
                libc::ENOSYS,
                &["no-kernel-copy"],
            ),
            (Evidence { fails_on_itself: true, ..Evidence::default() }, libc::EPERM, &["refused"]),
        ];
        for (evidence, errno, ids) in cases {
            let causes = causes(&evidence, errno);
            assert_eq!(causes.iter().map(|it| &*it.id).collect::<Vec<_>>(), ids, "{evidence:?}");
            assert!(causes.iter().all(|it| it.cure.is_some() == (it.id != "refused")));
        }
    }
}
