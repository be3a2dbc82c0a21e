//! Reads a jail's processes from `/proc`. Any process may exit during a read.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;
use std::time::Duration;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags};

pub(crate) struct ProcessTable {
    proc_directory: OwnedFd,
    /// 1 if `/proc` belongs to the jail's PID namespace. Otherwise only this PID's descendants are
    /// members of the jail.
    init_pid: u32,
    /// Init's bridge processes, which are not members of the jail.
    excluded_pids: Vec<u32>,
}

pub(crate) struct ProcessStatus {
    pub pid: u32,
    pub parent_pid: u32,
    pub group_id: u32,
    pub session_id: u32,
    pub thread_count: u32,
    pub fault_count: u64,
    /// Includes the CPU time of reaped children.
    pub cpu_time: Duration,
    /// Since boot, rounded down to a clock tick.
    pub start_time: Duration,
    pub resident_bytes: u64,
    /// Set if the process is a zombie.
    pub wait_status: Option<i32>,
    /// The directory, relative to `/proc`, of a live thread of the process.
    directory: String,
}

pub(crate) struct ProcessMemory {
    /// `Private_Dirty`: written pages that no other process maps.
    pub private_bytes: u64,
    /// `Pss_Anon`: anonymous pages, each divided by the number of processes that map it.
    pub proportional_bytes: u64,
    /// `Pss_Shmem`: the same for shared memory and tmpfs files.
    pub shared_bytes: u64,
    pub swapped_bytes: u64,
}

impl ProcessTable {
    pub(crate) fn new(proc_directory: OwnedFd, init_pid: u32) -> Self {
        Self {
            proc_directory,
            init_pid,
            excluded_pids: Vec::new(),
        }
    }

    pub(crate) fn excluded_count(&self) -> u32 {
        self.excluded_pids.len() as u32
    }

    pub(crate) fn exclude_pid(&mut self, pid: u32) {
        self.excluded_pids.push(pid);
    }

    fn is_candidate(&self, pid: u32) -> bool {
        pid != self.init_pid && !self.excluded_pids.contains(&pid)
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.proc_directory.as_fd()
    }

    /// Returns the PIDs of the jail's processes, excluding init.
    pub(crate) fn list_pids(&self) -> Vec<u32> {
        match self.init_pid {
            1 => self
                .list_numeric_entries(".")
                .filter(|&pid| self.is_candidate(pid))
                .collect(),
            _ => self
                .list_members()
                .iter()
                .map(|member| member.pid)
                .collect(),
        }
    }

    /// Returns the status of each process of the jail, excluding init.
    pub(crate) fn list_members(&self) -> Vec<ProcessStatus> {
        let candidates = self
            .list_numeric_entries(".")
            .filter(|&pid| self.is_candidate(pid));
        let mut members: Vec<_> = candidates.filter_map(|pid| self.read_status(pid)).collect();
        if self.init_pid != 1 {
            let descendants = find_descendants(&members, self.init_pid);
            members.retain(|member| descendants.contains(&member.pid));
        }
        members
    }

    /// The status of `pid` if it is a process of the jail other than init.
    pub(crate) fn find_member(&self, pid: u32) -> Option<ProcessStatus> {
        let status = self.read_status(pid).filter(|_| self.is_candidate(pid))?;
        let mut ancestor = status.parent_pid;
        while self.init_pid != 1 && ancestor != self.init_pid {
            ancestor = self.read_status(ancestor)?.parent_pid;
        }
        Some(status)
    }

    pub(crate) fn read_status(&self, pid: u32) -> Option<ProcessStatus> {
        let leader = self.parse_stat(pid, pid.to_string())?;
        if leader.wait_status.is_none() || leader.thread_count <= 1 {
            return Some(leader);
        }
        // Only the main thread has exited. Its directory no longer shows memory or descriptors, so
        // use another thread's.
        let thread = self
            .list_numeric_entries(&format!("{pid}/task"))
            .find(|&thread| thread != pid)?;
        let status = self.parse_stat(pid, format!("{pid}/task/{thread}"))?;
        Some(ProcessStatus {
            start_time: leader.start_time,
            wait_status: None,
            ..status
        })
    }

    fn parse_stat(&self, pid: u32, directory: String) -> Option<ProcessStatus> {
        let text = self.read_file(&format!("{directory}/stat"))?;
        // The process controls `comm`, which precedes these fields and may contain `) `.
        let fields: Vec<_> = text.rsplit_once(") ")?.1.split_ascii_whitespace().collect();
        // Numbered as in proc_pid_stat(5).
        let field = |number: usize| {
            fields
                .get(number - 3)
                .and_then(|text| text.parse().ok())
                .unwrap_or(0u64)
        };
        let convert_ticks =
            |count| Duration::from_millis(count * 1000 / rustix::param::clock_ticks_per_second());
        Some(ProcessStatus {
            pid,
            parent_pid: field(4) as u32,
            group_id: field(5) as u32,
            session_id: field(6) as u32,
            thread_count: field(20) as u32,
            fault_count: field(10) + field(12),
            cpu_time: convert_ticks((14..=17).map(field).sum()),
            start_time: convert_ticks(field(22)),
            resident_bytes: field(24) * rustix::param::page_size() as u64,
            wait_status: matches!(*fields.first()?, "Z" | "X").then(|| field(52) as i32),
            directory,
        })
    }

    /// Walks the process's page tables, which takes a few milliseconds per gigabyte.
    pub(crate) fn read_memory(&self, process: &ProcessStatus) -> Option<ProcessMemory> {
        let text = self.read_file(&format!("{}/smaps_rollup", process.directory))?;
        let bytes = |name| Some(parse_field(&text, name)? * 1024);
        Some(ProcessMemory {
            private_bytes: bytes("Private_Dirty:")?,
            proportional_bytes: bytes("Pss_Anon:")?,
            shared_bytes: bytes("Pss_Shmem:")?,
            swapped_bytes: bytes("SwapPss:")?,
        })
    }

    /// Returns `RssAnon + RssShmem`. Unlike [`Self::read_memory`], it works for a non-dumpable
    /// process.
    pub(crate) fn read_anonymous_bytes(&self, process: &ProcessStatus) -> Option<u64> {
        let text = self.read_file(&format!("{}/status", process.directory))?;
        Some((parse_field(&text, "RssAnon:")? + parse_field(&text, "RssShmem:")?) * 1024)
    }

    /// Sums the disk usage of unlinked files that are open or mapped, on `device` or on the file
    /// system that is mounted at `overlay` in the jail.
    pub(crate) fn sum_unlinked_bytes(&self, device: u64, overlay: &Path) -> u64 {
        let mut devices = HashSet::from([device]);
        let mut files = HashMap::new();
        for member in self.list_members() {
            let overlay = format!("{}/root{}", member.directory, overlay.display());
            devices.extend(
                rustix::fs::statat(&self.proc_directory, overlay, AtFlags::empty())
                    .map(|root| root.st_dev),
            );
            self.collect_unlinked_mappings(&member, &mut files);
            let directory = format!("{}/fd", member.directory);
            for descriptor in self.list_numeric_entries(&directory) {
                let path = format!("{directory}/{descriptor}");
                if let Ok(file) = rustix::fs::statat(&self.proc_directory, path, AtFlags::empty())
                    && file.st_nlink == 0
                    && FileType::from_raw_mode(file.st_mode).is_file()
                {
                    files.insert((file.st_dev, file.st_ino), file.st_blocks as u64 * 512);
                }
            }
        }
        files.retain(|(device, _), _| devices.contains(device));
        files.into_values().fold(0, u64::saturating_add)
    }

    /// `stat` on `map_files` requires a capability on the host, so a mapped file's size is taken to
    /// be the end offset of its last mapping.
    fn collect_unlinked_mappings(
        &self,
        process: &ProcessStatus,
        files: &mut HashMap<(u64, u64), u64>,
    ) {
        let Ok(maps) = self.open_file(&format!("{}/maps", process.directory)) else {
            return;
        };
        for line in BufReader::new(maps).split(b'\n').map_while(io::Result::ok) {
            if line.ends_with(b" (deleted)")
                && let Some((file, extent)) = parse_mapping(&String::from_utf8_lossy(&line))
            {
                let size = files.entry(file).or_default();
                *size = extent.max(*size);
            }
        }
    }

    pub(crate) fn read_file(&self, path: &str) -> Option<String> {
        let mut bytes = Vec::with_capacity(1024);
        self.open_file(path).ok()?.read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    pub(crate) fn open_file(&self, path: &str) -> io::Result<File> {
        Ok(rustix::fs::openat(&self.proc_directory, path, OFlags::CLOEXEC, Mode::empty())?.into())
    }

    fn list_numeric_entries(&self, directory: &str) -> impl Iterator<Item = u32> + use<> {
        let entries = self
            .open_file(directory)
            .ok()
            .and_then(|directory| Dir::new(directory).ok());
        let entries = entries.into_iter().flatten().map_while(Result::ok);
        let numbers = entries.filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok());
        // gVisor repeats an entry at the boundary between two `getdents` calls.
        numbers.collect::<BTreeSet<_>>().into_iter()
    }
}

/// Parses a line of `maps` into the file's device and inode, and the mapping's end offset.
fn parse_mapping(line: &str) -> Option<((u64, u64), u64)> {
    let parse_hex = |digits| u64::from_str_radix(digits, 16).ok();
    let mut fields = line.split_ascii_whitespace();
    let (start, end) = fields.next()?.split_once('-')?;
    let offset = parse_hex(fields.nth(1)?)?;
    let (major, minor) = fields.next()?.split_once(':')?;
    let device = rustix::fs::makedev(parse_hex(major)? as u32, parse_hex(minor)? as u32);
    let inode = fields.next()?.parse().ok()?;
    Some((
        (device, inode),
        offset.saturating_add(parse_hex(end)? - parse_hex(start)?),
    ))
}

/// Returns the number that follows `name` in a text of `name number` lines.
pub(crate) fn parse_field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_ascii_whitespace();
        words
            .next()
            .filter(|&word| word == name)
            .and(words.next())?
            .parse()
            .ok()
    })
}

pub(crate) fn find_descendants(processes: &[ProcessStatus], ancestor: u32) -> HashSet<u32> {
    let mut children: HashMap<u32, Vec<u32>> = HashMap::new();
    for process in processes {
        children
            .entry(process.parent_pid)
            .or_default()
            .push(process.pid);
    }
    let (mut found, mut pending) = (HashSet::new(), vec![ancestor]);
    while let Some(parent) = pending.pop() {
        let children = children.remove(&parent).unwrap_or_default();
        found.extend(&children);
        pending.extend(children);
    }
    found
}
