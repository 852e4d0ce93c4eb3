//! A launcher's variables. An empty one counts as unset.

use crate::Error;

#[derive(Clone, Copy)]
pub(super) struct Vars<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Vars<'_> {
    pub fn get(self, name: &str) -> Option<String> {
        self.0(name).filter(|value| !value.is_empty())
    }

    pub fn has(self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The values of those that are set.
    pub fn all(self, names: &[&str]) -> Vec<String> {
        names.iter().filter_map(|name| self.get(name)).collect()
    }

    pub fn text(self, name: &str) -> Result<String, Error> {
        self.get(name).ok_or_else(|| {
            Error::Invalid(format!(
                "{name} is not set, and joining needs it beside the launcher's other variables"
            ))
        })
    }

    pub fn number(self, name: &str) -> Result<usize, Error> {
        let value = self.text(name)?;
        value.trim().parse().map_err(|_| {
            Error::Invalid(format!("{name}={value:?} is not a count; write a whole number"))
        })
    }

    pub fn numbers(self, rank: &str, size: &str) -> Result<(usize, usize), Error> {
        Ok((self.number(rank)?, self.number(size)?))
    }
}
