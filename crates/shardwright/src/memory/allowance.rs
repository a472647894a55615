//! How much memory this process may still take. Linux kills a process rather than refuse it a
//! page, so the only way to fail cleanly is to ask first.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use twox_hash::XxHash3_64;

/// Replaces what the system reports, in bytes for the whole host.
const VARIABLE: &str = "SHARDWRIGHT_FREE_MEMORY";

/// One limit on memory, or on disk space.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Allowance {
    /// The same for all processes that draw on it.
    pub id: u64,
    pub name: &'static str,
    pub free_bytes: usize,
}

/// A version of the cgroup file system.
struct Hierarchy {
    controller: &'static str,
    mount: &'static str,
    limit: &'static str,
    usage: &'static str,
    /// Entries of `memory.stat` for page cache, which the kernel drops before it kills.
    cache: [&'static str; 2],
}

const HIERARCHIES: [Hierarchy; 2] = [
    Hierarchy {
        controller: "memory",
        mount: "sys/fs/cgroup/memory",
        limit: "memory.limit_in_bytes",
        usage: "memory.usage_in_bytes",
        cache: ["total_active_file", "total_inactive_file"],
    },
    Hierarchy {
        controller: "",
        mount: "sys/fs/cgroup",
        limit: "memory.max",
        usage: "memory.current",
        cache: ["active_file", "inactive_file"],
    },
];

/// The host's, and that of each cgroup around this process. None where the system does not say.
pub fn allowances() -> Vec<Allowance> {
    let forced = std::env::var(VARIABLE).ok().and_then(|bytes| bytes.parse().ok());
    allowances_under(Path::new("/"), forced)
}

pub(super) fn host_id(root: &Path) -> u64 {
    XxHash3_64::oneshot(&fs::read(root.join("proc/sys/kernel/random/boot_id")).unwrap_or_default())
}

fn allowances_under(root: &Path, forced: Option<usize>) -> Vec<Allowance> {
    let read = |path: &str| fs::read_to_string(root.join(path)).unwrap_or_default();
    let host = host_id(root);
    let free = forced.or_else(|| Some(entry(&read("proc/meminfo"), "MemAvailable:")? << 10));
    let mut found =
        Vec::from_iter(free.map(|free_bytes| Allowance { id: host, name: "host", free_bytes }));
    if forced.is_some() {
        return found;
    }
    for line in read("proc/self/cgroup").lines() {
        let [_, controllers, group] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
        let listed = |h: &&Hierarchy| controllers.split(',').any(|name| name == h.controller);
        for hierarchy in HIERARCHIES.iter().filter(listed) {
            // In a container the mount may start at any ancestor, so try them all.
            for ancestor in Path::new(group.trim_start_matches('/')).ancestors() {
                found.extend(hierarchy.allowance(&root.join(hierarchy.mount).join(ancestor), host));
            }
        }
    }
    found
}

impl Hierarchy {
    fn allowance(&self, folder: &Path, host: u64) -> Option<Allowance> {
        let read = |name| fs::read_to_string(folder.join(name)).ok();
        let number = |name| read(name)?.trim().parse::<usize>().ok();
        // No limit reads as "max" in version 2, and as nearly 2^63 in version 1.
        let limit = number(self.limit).filter(|limit| *limit < 1 << 62)?;
        let statistics = read("memory.stat")?;
        let cache: usize = self.cache.iter().filter_map(|name| entry(&statistics, name)).sum();
        Some(Allowance {
            id: XxHash3_64::oneshot_with_seed(
                host,
                &fs::metadata(folder).ok()?.ino().to_le_bytes(),
            ),
            name: "cgroup",
            free_bytes: limit.saturating_sub(number(self.usage)?.saturating_sub(cache)),
        })
    }
}

/// The number after `name` in a file of `name number` lines.
fn entry(text: &str, name: &str) -> Option<usize> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        (words.next()? == name).then(|| words.next()?.parse().ok())?
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn free_bytes(files: &[(&str, &str)], forced: Option<usize>) -> Vec<(&'static str, usize)> {
        let root = tempfile::tempdir().unwrap();
        let host = [("proc/meminfo", "MemFree: 1 kB\nMemAvailable:   8 kB\n")];
        for (path, text) in host.iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        allowances_under(root.path(), forced).iter().map(|a| (a.name, a.free_bytes)).collect()
    }

    #[test]
    fn version_1_counts_page_cache_as_free_and_skips_groups_with_no_limit() {
        let files = [
            ("proc/self/cgroup", "5:cpu:/other\n4:memory:/job\n0::/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n"),
            ("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "700\n"),
            (
                "sys/fs/cgroup/memory/job/memory.stat",
                "total_active_file 30\ntotal_inactive_file 20",
            ),
        ];
        assert_eq!(free_bytes(&files, None), [("host", 8192), ("cgroup", 350)]);
        assert_eq!(free_bytes(&files, Some(5)), [("host", 5)]);
    }

    #[test]
    fn version_2_finds_a_limit_on_an_ancestor() {
        let files = [
            ("proc/self/cgroup", "0::/pod/job\n"),
            ("sys/fs/cgroup/pod/job/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "1000\n"),
            ("sys/fs/cgroup/pod/memory.current", "900\n"),
            ("sys/fs/cgroup/pod/memory.stat", "anon 800\ninactive_file 60\n"),
        ];
        assert_eq!(free_bytes(&files, None), [("host", 8192), ("cgroup", 160)]);
    }
}
