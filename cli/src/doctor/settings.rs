//! The `NEARWIRE_*` variables: which are set, and whether an endpoint opens with them.

use std::collections::BTreeMap;
use std::env;

use nearwire::{Endpoint, Setting};

use super::errands::Errand;
use super::probe::Prober;
use super::report::{Finding, Level};

/// The variables that launchers set.
const NOT_SETTINGS: [&str; 4] =
    ["NEARWIRE_JOB", "NEARWIRE_RANK", "NEARWIRE_SIZE", "NEARWIRE_REQUIRED"];

pub fn given() -> BTreeMap<String, String> {
    let text = |it: std::ffi::OsString| it.to_string_lossy().into_owned();
    (env::vars_os().map(|(name, value)| (text(name), text(value))))
        .filter(|(name, value)| name.starts_with("NEARWIRE_") && !value.is_empty())
        .collect()
}

/// The value of a variable that is set and not empty.
pub fn value(name: &str) -> Option<String> {
    given().remove(name)
}

/// Tries each variable alone, and returns a prober that leaves the bad ones out, so that the rest
/// of the machine can still be examined.
pub fn check(prober: Prober, given: &BTreeMap<String, String>) -> (Prober, Vec<Finding>) {
    let is_setting = |name: &&str| Setting::all().iter().any(|it| it.name() == *name);
    let (known, unknown): (Vec<_>, Vec<_>) = given.keys().map(String::as_str).partition(is_setting);
    let ignored = |name| {
        let cause = format!("{name} is no setting of this release, and is ignored");
        Finding::new(Level::Note, "unknown-setting", cause).cured_by("check its spelling")
    };
    let mut findings: Vec<_> =
        unknown.into_iter().filter(|name| !NOT_SETTINGS.contains(name)).map(ignored).collect();

    let failure_with = |kept: Option<&str>| {
        let others = known.iter().copied().filter(|name| Some(*name) != kept);
        prober.without(others).once::<()>(&Errand::OpenEndpoint).err()
    };
    // What fails with no variable at all is no variable's fault, and the trials will report it.
    let anyway = if known.is_empty() { None } else { failure_with(None) };
    let mut bad = Vec::new();
    for &name in &known {
        let Some(failure) = failure_with(Some(name)) else { continue };
        if anyway.is_none() || failure.cause.contains(name) {
            let cure = match name {
                "NEARWIRE_DIR" => "name a folder that you may write to, or unset it",
                _ => "correct it, or unset it",
            };
            let reason =
                format!("no endpoint opens with this {name}, so the trials ran without it");
            findings.push(failure.because("bad-setting", reason).cured_by(cure));
            bad.push(name);
        }
    }
    (prober.without(bad), findings)
}

/// A probe's errand.
pub fn open_endpoint() -> Result<(), Finding> {
    Endpoint::open().map(drop).map_err(|it| Finding::of_error(Level::Error, "failed", &it.into()))
}
