//! The pages behind shared memory, as the kernel counts them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::Result;

/// The bytes that have pages, touched or only reserved, in each memfd that this process has open,
/// by inode.
pub fn held() -> Result<BTreeMap<u64, u64>> {
    let mut files = BTreeMap::new();
    for entry in fs::read_dir("/proc/self/fd")? {
        let path = entry?.path();
        // The service thread may close a descriptor meanwhile.
        if fs::read_link(&path).is_ok_and(|name| name.to_string_lossy().starts_with("/memfd:"))
            && let Ok(file) = fs::metadata(&path)
        {
            files.insert(file.ino(), file.blocks() * 512);
        }
    }
    Ok(files)
}

/// The inodes of this process's shared mappings.
pub fn mapped() -> Result<BTreeSet<u64>> {
    let inode = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, rights, _, _, inode, ..] if rights.ends_with('s') => inode.parse().ok(),
        _ => None,
    };
    Ok(fs::read_to_string("/proc/self/maps")?.lines().filter_map(inode).collect())
}
