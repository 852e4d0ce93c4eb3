//! The variables that a job needs, merged with those that its user has set.

use std::collections::{BTreeMap, HashMap};
use std::env::{self, VarError};

use anyhow::{Result, bail};

use super::command_line::CommandLine;

/// A value in one of Open MPI's parameter files.
#[derive(Clone, Debug)]
pub struct Filed {
    pub value: String,
    pub file: String,
}

impl Filed {
    /// A site's or a distribution's defaults are replaced without a word.
    fn is_the_users(&self) -> bool {
        self.file.contains("/.openmpi/")
    }

    /// This file wins over variables and options.
    fn is_final(&self) -> bool {
        self.file.contains("-override.conf")
    }
}

/// What becomes of the value that a variable has been given.
#[derive(Debug, PartialEq, Eq)]
pub enum Merged {
    /// This value does what that one asked, and what nearwire needs.
    Agrees(String),
    /// That value rules nearwire out, and this one takes its place.
    Conflicts(String),
}

#[derive(Debug)]
pub struct Settings {
    /// Options on it win over variables, so those that are extended are rewritten.
    pub line: CommandLine,
    /// By the name of the variable that replaces each.
    pub filed: HashMap<String, Filed>,
    /// What the user must be told, such as each of their values that was replaced.
    pub warnings: Vec<String>,
    /// The same of faults that the MPI layer repairs.
    pub warnings_without_layer: Vec<String>,
    variables: BTreeMap<String, String>,
}

impl Settings {
    pub fn new(line: CommandLine) -> Self {
        let (filed, warnings, warnings_without_layer, variables) = Default::default();
        Self { line, filed, warnings, warnings_without_layer, variables }
    }

    pub fn variables(&self) -> impl Iterator<Item = (&str, &str)> {
        self.variables.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    /// Whether anybody has given the variable a value.
    pub fn is_given(&self, name: &str) -> bool {
        !self.line.values_of(name).is_empty()
            || env::var_os(name).is_some_and(|value| !value.is_empty())
            || self.filed.get(name).is_some_and(|filed| !filed.value.is_empty())
    }

    /// Sets a variable that allows no other value.
    pub fn require(&mut self, name: &str, value: &str) -> Result<()> {
        self.merge(name, |given| match given.is_empty() || given == value {
            true => Merged::Agrees(value.to_owned()),
            false => Merged::Conflicts(value.to_owned()),
        })
    }

    /// Sets a variable unless the user has.
    pub fn suggest(&mut self, name: &str, value: &str) {
        if env::var_os(name).is_none() && !self.filed.get(name).is_some_and(Filed::is_the_users) {
            self.variables.insert(name.to_owned(), value.to_owned());
        }
    }

    /// Puts a folder first in a search path, which is `default` if nobody has set it.
    pub fn prepend(&mut self, name: &str, folder: &str, default: &str) -> Result<()> {
        self.merge(name, |given| {
            let rest = if given.is_empty() { default } else { given };
            // For libfabric, a leading @ means that the first provider of a name wins.
            let (mark, rest) = rest.strip_prefix('@').map_or(("", rest), |rest| ("@", rest));
            let others = rest.split(':').filter(|it| !it.is_empty() && *it != folder);
            let folders: Vec<_> = [folder].into_iter().chain(others).collect();
            Merged::Agrees(format!("{mark}{}", folders.join(":")))
        })
    }

    /// Sets a variable to what `merge` makes of its value so far, which is empty if it has none.
    pub fn merge(&mut self, name: &str, merge: impl Fn(&str) -> Merged) -> Result<()> {
        let options = self.line.values_of(name);
        for (place, given) in &options {
            let Merged::Agrees(value) = merge(given) else {
                bail!("the command sets {name} to {given:?}, which rules nearwire out; remove that")
            };
            self.line.replace(*place, &value);
        }

        let filed = self.filed.get(name);
        let (given, origin) = match (env::var(name), filed) {
            (Err(VarError::NotUnicode(_)), _) => bail!("{name} is not valid UTF-8"),
            (Ok(value), _) if !filed.is_some_and(Filed::is_final) => {
                (value, Some("the environment"))
            }
            (_, Some(it)) => (it.value.clone(), it.is_the_users().then_some(&*it.file)),
            (_, None) => (String::new(), None),
        };
        let merged = merge(&given);
        let (Merged::Agrees(value) | Merged::Conflicts(value)) = &merged;
        if let Some(filed) = filed.filter(|it| it.is_final() && it.value != *value) {
            bail!("{} fixes {name} at {given:?}, but nearwire needs {value:?}", filed.file);
        }
        if let (Merged::Conflicts(_), Some(origin), true) = (&merged, origin, options.is_empty()) {
            let conflict = format!("{name} is {given:?} in {origin}; this job uses {value:?}");
            self.warnings.push(conflict);
        }
        self.variables.insert(name.to_owned(), value.clone());
        Ok(())
    }
}
