//! Finds programs and their libraries, and looks inside them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use memchr::memmem;
use rustix::fs::{Access, access};

/// The executable that a shell would start for this word.
pub fn find(word: &OsStr) -> Option<PathBuf> {
    candidates(word).into_iter().find(|path| is_executable(path))
}

/// Whether the word names any file that a shell would try to start.
pub fn exists(word: &OsStr) -> bool {
    candidates(word).iter().any(|path| path.is_file())
}

pub fn is_executable(path: &Path) -> bool {
    path.is_file() && access(path, Access::EXEC_OK).is_ok()
}

fn candidates(word: &OsStr) -> Vec<PathBuf> {
    if word.as_bytes().contains(&b'/') {
        return vec![word.into()];
    }
    let path = env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    env::split_paths(&path).map(|folder| Path::new(".").join(folder).join(word)).collect()
}

/// What a program prints when it succeeds.
pub fn output(command: &mut Command) -> Result<String> {
    let name = Path::new(command.get_program()).display().to_string();
    let ended =
        command.stdin(Stdio::null()).output().with_context(|| format!("cannot run {name}"))?;
    let complaint = String::from_utf8_lossy(&ended.stderr);
    ensure!(ended.status.success(), "{name} failed ({}): {}", ended.status, complaint.trim());
    Ok(String::from_utf8_lossy(&ended.stdout).into_owned())
}

/// The libraries that the loader would give this file, of those whose names start with `stem`.
/// A script or a static program has none.
pub fn libraries(file: &Path, stem: &str) -> Vec<PathBuf> {
    let listing = output(Command::new("ldd").arg(Path::new(".").join(file))).unwrap_or_default();
    let path = |line: &str| {
        let (name, rest) = line.trim_start().split_once(" => ")?;
        let (path, _address) = rest.rsplit_once(" (")?;
        fs::canonicalize(path).ok().filter(|_| name.starts_with(stem))
    };
    listing.lines().filter_map(path).collect()
}

/// The bytes of a library, whose strings tell how it was built.
pub struct Contents(Vec<u8>);

impl Contents {
    pub fn of(library: &Path) -> Result<Self> {
        fs::read(library).map(Self).with_context(|| format!("cannot read {}", library.display()))
    }

    pub fn has(&self, text: &str) -> bool {
        memmem::find(&self.0, text.as_bytes()).is_some()
    }

    /// What follows each `text`, up to the end of its line or string.
    pub fn after<'a>(&'a self, text: &'a str) -> impl Iterator<Item = &'a str> {
        memmem::find_iter(&self.0, text.as_bytes()).filter_map(move |start| {
            let rest = &self.0[start + text.len()..];
            str::from_utf8(&rest[..memchr::memchr2(0, b'\n', rest)?]).ok()
        })
    }
}
