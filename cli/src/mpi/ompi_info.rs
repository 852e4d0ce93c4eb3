//! What `ompi_info` reports of an Open MPI.

use std::collections::HashMap;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result};

use super::programs;
use super::settings::Filed;

/// Its lines, each a path of words joined by colons.
#[derive(Debug)]
pub struct Info {
    text: String,
    pub version: String,
}

impl Info {
    pub fn ask(ompi_info: &Path) -> Result<Self> {
        let text = programs::output(Command::new(ompi_info).args(["--parsable", "--all"]))?;
        Self::parse(text).with_context(|| format!("{} gave no version", ompi_info.display()))
    }

    pub fn parse(text: String) -> Option<Self> {
        let mut info = Self { text, version: String::new() };
        info.version = info.get("ompi:version:full")?.to_owned();
        Some(info)
    }

    /// The version's three numbers, without a suffix such as `rc1`.
    pub fn release(&self) -> [u32; 3] {
        let mut numbers = self.version.split(|it: char| !it.is_ascii_digit());
        [(); 3].map(|()| numbers.next().and_then(|it| it.parse().ok()).unwrap_or(0))
    }

    pub fn get(&self, path: &str) -> Option<&str> {
        self.text.lines().find_map(|line| line.strip_prefix(path)?.strip_prefix(':')).map(unquote)
    }

    pub fn parameter(&self, framework: &str, name: &str) -> Option<&str> {
        self.get(&format!("mca:{framework}:base:param:{name}:value"))
    }

    pub fn components(&self, framework: &str) -> Vec<&str> {
        let prefix = format!("mca:{framework}:");
        (self.text.lines())
            .filter_map(|line| line.strip_prefix(&prefix)?.split_once(':'))
            .filter_map(|(name, rest)| rest.starts_with("version:\"component:").then_some(name))
            .collect()
    }

    /// The parameters that come from files, by the names of their variables.
    pub fn filed(&self) -> HashMap<String, Filed> {
        let filed = |line: &str| {
            let (path, file) = line.split_once(":source:file (")?;
            let value = self.get(&format!("{path}:value"))?.to_owned();
            let file = file.strip_suffix(')')?.to_owned();
            Some((format!("OMPI_MCA_{}", path.rsplit_once(':')?.1), Filed { value, file }))
        };
        self.text.lines().filter_map(filed).collect()
    }
}

/// A value with a colon in it is printed in quotes.
fn unquote(value: &str) -> &str {
    value.strip_prefix('"').and_then(|it| it.strip_suffix('"')).unwrap_or(value)
}
