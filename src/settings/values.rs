//! Reads the values of settings. Letter case and spaces never matter.
//!
//! Each error is the end of a sentence that starts with the setting and its value.

use std::time::Duration;

use nearwire_fallback::{Rung, Rungs};

pub(super) type Parsed<T> = Result<T, String>;

fn squeeze(text: &str) -> String {
    text.chars().filter(|c| !c.is_whitespace()).flat_map(char::to_lowercase).collect()
}

/// A decimal number times the factor of the unit behind it, if that is whole and fits.
fn scaled(text: &str, factor: impl Fn(&str) -> Option<u64>) -> Option<u64> {
    let text = squeeze(text);
    if matches!(text.as_str(), "unlimited" | "inf") {
        return Some(u64::MAX);
    }
    let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let scale = 10_u128.checked_pow(fraction.len().try_into().ok()?)?;
    let value =
        [whole, fraction].concat().parse::<u128>().ok()?.checked_mul(factor(unit)?.into())?;
    value.is_multiple_of(scale).then(|| (value / scale).try_into().ok())?
}

pub(super) fn size(text: &str) -> Parsed<u64> {
    let factor = |unit: &str| match unit {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        "t" | "tb" | "tib" => Some(1 << 40),
        _ => None,
    };
    scaled(text, factor).ok_or_else(|| "is not a size; write 4096, 4k or 4KiB".to_owned())
}

pub(super) fn size_or_auto(text: &str) -> Parsed<Option<u64>> {
    let given = (squeeze(text) != "auto").then(|| size(text));
    given.transpose().map_err(|why| why + ", or auto")
}

pub(super) fn count(text: &str) -> Parsed<u64> {
    size(text).map_err(|_| "is not a count; write a whole number such as 256".to_owned())
}

pub(super) fn time(text: &str) -> Parsed<Duration> {
    let factor = |unit: &str| match unit {
        "ns" => Some(1),
        "us" | "µs" => Some(1_000),
        "ms" => Some(1_000_000),
        "" | "s" => Some(1_000_000_000),
        "m" | "min" => Some(60_000_000_000),
        "h" => Some(3_600_000_000_000),
        _ => None,
    };
    let nanos = scaled(text, factor);
    nanos
        .map(Duration::from_nanos)
        .ok_or_else(|| "is not a time; write 30, 30s or 500ms".to_owned())
}

pub(super) fn switch(text: &str) -> Parsed<bool> {
    match squeeze(text).as_str() {
        "on" | "1" | "true" | "yes" => Ok(true),
        "off" | "0" | "false" | "no" => Ok(false),
        _ => Err("is neither on nor off; write on, off, 1, 0, true, false, yes or no".to_owned()),
    }
}

/// Names with a minus are taken from all rungs; plain names are the only ones kept.
pub(super) fn rungs(text: &str) -> Parsed<Rungs> {
    let text = squeeze(text).replace('_', "-");
    let items = || text.split(',').filter(|item| !item.is_empty());
    let only_named =
        items().any(|item| !item.starts_with(['-', '+'])) && !items().any(|it| it == "all");
    let mut rungs = if only_named { Rungs(0).with(Rung::Staged, true) } else { Rungs::ALL };
    for item in items().filter(|item| *item != "all") {
        let (name, on) = match item.strip_prefix('-') {
            Some(name) => (name, false),
            None => (item.strip_prefix('+').unwrap_or(item), true),
        };
        rungs = match Rung::ALL.iter().find(|rung| rung.name() == name) {
            Some(Rung::Staged) if !on => {
                return Err("switches off staged, the rung that every buffer falls back on".into());
            }
            Some(&rung) => rungs.with(rung, on),
            None => {
                let names: Vec<_> = Rung::ALL.iter().map(|rung| rung.name()).collect();
                return Err(format!("names no rung {name:?}; the rungs are {}", names.join(", ")));
            }
        };
    }
    Ok(rungs)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_value_are_equal() {
        for text in ["65536", "64k", "64KiB", " 64 kib ", "64 KB", "0.0625M", "65536b"] {
            assert_eq!(size(text), Ok(65536), "{text}");
        }
        for text in ["1.5", "1500ms", "1.5 S", "1500000us"] {
            assert_eq!(time(text), Ok(Duration::from_millis(1500)), "{text}");
        }
        for text in ["on", "1", "TRUE", " Yes"] {
            assert_eq!(switch(text), Ok(true), "{text}");
        }
    }

    #[test]
    fn nonsense_and_overflow_are_refused() {
        for text in ["", "k", "4 kilo", "-1", "1.5", "1.2.3k", "99999999999t", "0x10"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn rungs_are_taken_away_or_listed() {
        let without = Rungs::ALL.with(Rung::KernelCopy, false).with(Rung::GpuIpc, false);
        assert_eq!(rungs("-kernel-copy, -GPU_IPC"), Ok(without));
        assert_eq!(rungs("inline"), Ok(Rungs(0).with(Rung::Inline, true).with(Rung::Staged, true)));
        assert!(rungs("-staged").unwrap_err().contains("falls back"));
        assert!(rungs("-cma").unwrap_err().contains("kernel-copy"));
    }
}
