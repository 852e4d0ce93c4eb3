//! Reads the values of settings. Letter case and spaces never matter.
//!
//! Each error is the end of a sentence that starts with the setting and its value.

use std::time::Duration;

use nearwire_fallback::{Rung, Rungs};

pub(super) type Parsed<T> = Result<T, String>;

fn squeeze(text: &str) -> String {
    text.chars().filter(|c| !c.is_whitespace()).flat_map(char::to_lowercase).collect()
}

/// A number that is not negative, as any language prints one, times the factor of its unit.
fn scaled(text: &str, factor: impl Fn(&str) -> Option<u64>) -> Option<f64> {
    let text = squeeze(text);
    if matches!(text.as_str(), "unlimited" | "inf" | "infinity") {
        return Some(f64::MAX);
    }
    let (number, unit) = text.split_at(text.trim_end_matches(char::is_alphabetic).len());
    let number = number.parse::<f64>().ok().filter(|number| *number >= 0.0)?;
    Some(number * factor(unit)? as f64)
}

/// The nearest whole number. What is too great to count is as good as unlimited.
fn rounded(value: f64) -> u64 {
    value.round() as u64
}

fn size_factor(unit: &str) -> Option<u64> {
    match unit {
        "" | "b" => Some(1),
        "k" | "kb" | "kib" => Some(1 << 10),
        "m" | "mb" | "mib" => Some(1 << 20),
        "g" | "gb" | "gib" => Some(1 << 30),
        "t" | "tb" | "tib" => Some(1 << 40),
        _ => None,
    }
}

/// The bytes in a text such as `4096`, `1.5m` or `16GiB`, or what is wrong with it.
pub fn size(text: &str) -> Parsed<u64> {
    let bytes = scaled(text, size_factor).map(rounded);
    bytes.ok_or_else(|| "is not a size; write 4096, 4k or 4KiB".to_owned())
}

pub(super) fn size_or_auto(text: &str) -> Parsed<Option<u64>> {
    let given = (squeeze(text) != "auto").then(|| size(text));
    given.transpose().map_err(|why| why + ", or auto")
}

pub(super) fn count(text: &str) -> Parsed<u64> {
    let whole = scaled(text, size_factor).filter(|value| value.trunc() == *value);
    whole.map(rounded).ok_or_else(|| "is not a count; write a whole number such as 256".to_owned())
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
    let nanos = scaled(text, factor).map(rounded);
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
    fn computed_numbers_are_rounded() {
        assert_eq!(time("3.3333333333333335"), Ok(Duration::from_nanos(3_333_333_333)));
        assert_eq!(time("1e-05"), Ok(Duration::from_micros(10)));
        assert_eq!(time("2.5E+2 µs"), Ok(Duration::from_micros(250)));
        assert_eq!(size("1.3G"), Ok(1_395_864_371));
        assert_eq!(size("1e+16"), Ok(10_000_000_000_000_000));
        assert_eq!(count("1e3"), Ok(1000));
        for text in ["unlimited", "Infinity", "99999999999t", "18446744073709551615", "1e999"] {
            assert_eq!((size(text), count(text)), (Ok(u64::MAX), Ok(u64::MAX)), "{text}");
        }
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["", "k", "4 kilo", "-1", "-1e-9", "1.2.3k", "0x10", "1e", "e5", "nan"] {
            assert!(size(text).is_err() && time(text).is_err(), "{text}");
        }
        assert!(count("1.5").is_err());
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
