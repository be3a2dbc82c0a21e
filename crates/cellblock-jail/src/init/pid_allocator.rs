//! Selects the ID of the next process or thread in a jail's PID namespace.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

/// Each read and write applies to the caller's PID namespace. A write requires
/// `CAP_CHECKPOINT_RESTORE` in the user namespace that owns it, even through an open descriptor.
const LAST_PID_PATH: &str = "/proc/sys/kernel/ns_last_pid";

#[derive(Default)]
pub(super) struct PidAllocator {
    /// Opened on first use.
    last_pid_file: Option<File>,
}

impl PidAllocator {
    /// Returns the previous next PID, or `None` if Linux lacks `CONFIG_CHECKPOINT_RESTORE`.
    pub(super) fn set_next_pid(&mut self, pid: u32) -> io::Result<Option<u32>> {
        let file = match &mut self.last_pid_file {
            Some(file) => file,
            None => match File::options().read(true).write(true).open(LAST_PID_PATH) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
                result => self.last_pid_file.insert(result?),
            },
        };
        let mut buffer = [0; 16];
        let length = file.read_at(&mut buffer, 0)?;
        let text = String::from_utf8_lossy(&buffer[..length]);
        let last_pid: u32 = text.trim_end().parse().map_err(io::Error::other)?;
        file.write_all_at(pid.saturating_sub(1).to_string().as_bytes(), 0)?;
        Ok(Some(last_pid + 1))
    }
}
