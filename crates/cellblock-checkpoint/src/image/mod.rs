//! A frozen process's part in writing and resuming an image.
//!
//! An image is nothing but the process's memory and an address to jump to. So the process first copies
//! into its memory whatever else it needs, and restores that by itself when it has been resumed.

mod attributes;
mod loader;
mod memory;
mod memory_files;

use std::os::fd::{AsFd, FromRawFd, OwnedFd};

use rustix::io::Errno;

use self::attributes::ProcessAttributes;
pub(crate) use self::loader::run_loader;
use self::memory_files::MemoryFiles;
use crate::arch::{self, ResumeArguments};
use crate::connection::Connection;
use crate::descriptors::DescriptorTable;
use crate::error::{Context, Result};
use crate::procfs::SharedMapping;
use crate::protocol::{LOADER_BYTES, LOADER_SOCKET};
use crate::report::{Difference, Report};
use crate::syscall::exit_process;
use crate::threads::Registration;
use crate::vdso;

/// What a resumed process has in place of the original's.
pub(crate) struct Resumed {
    pub(crate) socket: OwnedFd,
    pub(crate) report: Report,
}

struct SavedState {
    attributes: ProcessAttributes,
    shared_mappings: Vec<SharedMapping>,
    memory_files: MemoryFiles,
}

/// Serves the requests from `BeginImage` to `EndImage`. Returns None in the original process, and
/// returns a second time, with a value, in each process that resumes the image.
pub(crate) fn serve_image(
    connection: Connection,
    main_thread: &Registration,
    descriptors: &DescriptorTable,
    save_dev_shm: bool,
) -> Option<Resumed> {
    let state = SavedState::capture(descriptors, save_dev_shm)
        .inspect_err(|error| connection.send_error(error))
        .ok()?;
    let mut response = vec![
        arch::resume as *const () as usize,
        vdso::ORIGINAL.range.start,
        vdso::ORIGINAL.range.end,
    ];
    response.extend(
        state
            .shared_mappings
            .iter()
            .flat_map(|mapping| [mapping.range.start, mapping.range.end]),
    );

    let ResumeArguments(loader_address, vdso_address) = arch::run_resumable(|| {
        connection.send_chunk(&response);
        connection.end_response();
        memory::serve_requests(connection);
        connection.end_response();
    })?;

    // SAFETY: this thread continues the main thread, and the loader's mapping is no longer in use.
    let socket = unsafe {
        arch::set_thread_pointer(main_thread.thread_pointer);
        let _ = rustix::mm::munmap(loader_address as _, LOADER_BYTES);
        OwnedFd::from_raw_fd(LOADER_SOCKET)
    };
    main_thread.restore();
    // The loader's limit on open files applies until the attributes are restored.
    let socket = descriptors
        .reserve_numbers(socket)
        .unwrap_or_else(|errno| exit_process(errno.raw_os_error()));
    match state.restore(descriptors, vdso_address) {
        Ok(report) => Some(Resumed { socket, report }),
        Err(error) => {
            Connection(socket.as_fd()).send_error(&error);
            exit_process(1)
        }
    }
}

impl SavedState {
    fn capture(descriptors: &DescriptorTable, save_dev_shm: bool) -> Result<Self> {
        if let Some(path) = descriptors.find_inherited() {
            return Err(Errno::NOTSUP)
                .context(format_args!("read the state of {}", path.to_string_lossy()));
        }
        Ok(Self {
            attributes: ProcessAttributes::capture()?,
            // Before the memory files, whose mappings the image must hold by content.
            shared_mappings: SharedMapping::list()?,
            memory_files: MemoryFiles::capture(descriptors, save_dev_shm)?,
        })
    }

    fn restore(&self, descriptors: &DescriptorTable, vdso_address: usize) -> Result<Report> {
        let mut report = Report::default();
        vdso::redirect(vdso_address).context("redirect the vDSO")?;
        self.memory_files.restore(descriptors)?;
        for file in descriptors
            .list_files()
            .filter(|file| file.get_status().st_nlink > 0)
        {
            // A thaw reports the files that are missing.
            let _ = file.pin(file.get_path());
        }
        for mapping in &self.shared_mappings {
            // The image holds zeros in its range.
            if mapping.map_again().is_err() {
                report.add(Difference::PathMissing, -1, mapping.path.to_bytes());
            }
        }
        self.attributes.restore(&mut report)?;
        Ok(report)
    }
}
