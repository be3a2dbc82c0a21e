//! Keeps the vDSO's original entry points working in a resumed image.
//!
//! The C library stores the addresses of the vDSO's functions when a process starts. A resumed
//! process has another vDSO, at another address and perhaps from another release of Linux. The
//! original range then gets a copy of the original, in which each function jumps to its successor.

use std::ffi::CStr;
use std::ops::Range;
use std::sync::LazyLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{Elf64_Ehdr, Elf64_Phdr, Elf64_Shdr, Elf64_Sym};
use rustix::io::Errno;
use rustix::mm::{MapFlags, MprotectFlags, ProtFlags, mmap_anonymous, mprotect};

use crate::arch;
use crate::protocol::PAGE_BYTES;

const MAX_BYTES: usize = 8 * PAGE_BYTES;
const SHT_DYNSYM: u32 = 11;
const STT_FUNC: u8 = 2;

pub(crate) struct OriginalVdso {
    pub(crate) range: Range<usize>,
    content: [u8; MAX_BYTES],
}

static CURRENT_ADDRESS: AtomicUsize = AtomicUsize::new(0);

/// Force it before any thread is stopped. The range is empty if the process has no vDSO.
pub(crate) static ORIGINAL: LazyLock<OriginalVdso> = LazyLock::new(|| {
    // SAFETY: the auxiliary vector holds the vDSO's address, or zero.
    let address = unsafe { libc::getauxval(libc::AT_SYSINFO_EHDR) } as usize;
    CURRENT_ADDRESS.store(address, Relaxed);
    let (current, mut content) = (get_current_content(), [0; MAX_BYTES]);
    content[..current.len()].copy_from_slice(current);
    OriginalVdso {
        range: address..address + current.len(),
        content,
    }
});

fn get_current_content() -> &'static [u8] {
    let address = CURRENT_ADDRESS.load(Relaxed);
    if address == 0 {
        return &[];
    }
    // SAFETY: Linux maps the vDSO's whole ELF file, which ends with its section headers.
    unsafe {
        let header = &*(address as *const Elf64_Ehdr);
        let length =
            header.e_shoff as usize + usize::from(header.e_shnum) * size_of::<Elf64_Shdr>();
        std::slice::from_raw_parts(
            address as *const u8,
            length.next_multiple_of(PAGE_BYTES).min(MAX_BYTES),
        )
    }
}

pub(crate) fn contains_address(address: usize) -> bool {
    address.wrapping_sub(CURRENT_ADDRESS.load(Relaxed)) < get_current_content().len()
}

/// Redirects the original entry points to the vDSO at `current_address`.
pub(crate) fn redirect(current_address: usize) -> Result<(), Errno> {
    CURRENT_ADDRESS.store(current_address, Relaxed);
    let (range, current) = (ORIGINAL.range.clone(), get_current_content());
    let original = &ORIGINAL.content[..range.len()];
    if range.is_empty() || (range.start == current_address && original == current) {
        return Ok(());
    }
    if range.start < current_address + current.len() && current_address < range.end {
        return Err(Errno::ADDRINUSE);
    }
    let (protection, flags) = (
        ProtFlags::READ | ProtFlags::WRITE,
        MapFlags::PRIVATE | MapFlags::FIXED,
    );
    // SAFETY: the loader leaves the range free, or it holds an earlier redirection.
    let copy = unsafe {
        let address = mmap_anonymous(range.start as _, range.len(), protection, flags)?;
        std::slice::from_raw_parts_mut(address.cast::<u8>(), range.len())
    };
    copy.copy_from_slice(original);
    for (name, offset) in list_functions(original) {
        let successor = list_functions(current).find(|(other, _)| *other == name);
        let jump = arch::encode_jump(successor.map(|(_, offset)| current_address + offset));
        copy[offset..][..jump.len()].copy_from_slice(&jump);
    }
    // SAFETY: this is the mapping that was just made.
    unsafe {
        mprotect(
            range.start as _,
            range.len(),
            MprotectFlags::READ | MprotectFlags::EXEC,
        )
    }
}

/// The name and file offset of each function that an ELF file exports.
fn list_functions(file: &[u8]) -> impl Iterator<Item = (&CStr, usize)> {
    fn read_entry<T>(file: &[u8], table_offset: u64, index: usize) -> Option<T> {
        let bytes = file
            .get(table_offset as usize + index * size_of::<T>()..)?
            .get(..size_of::<T>())?;
        // SAFETY: the bytes are in bounds, and ELF's structures hold integers only.
        Some(unsafe { bytes.as_ptr().cast::<T>().read_unaligned() })
    }
    let find_tables = || {
        let header: Elf64_Ehdr = read_entry(file, 0, 0)?;
        let get_section = |index| read_entry::<Elf64_Shdr>(file, header.e_shoff, index);
        let symbols = (0..header.e_shnum.into())
            .filter_map(get_section)
            .find(|section| section.sh_type == SHT_DYNSYM)?;
        let first_segment: Elf64_Phdr = read_entry(file, header.e_phoff, 0)?;
        Some((
            symbols,
            get_section(symbols.sh_link as usize)?,
            first_segment.p_vaddr - first_segment.p_offset,
        ))
    };
    find_tables()
        .into_iter()
        .flat_map(move |(symbols, names, link_address)| {
            (0..symbols.sh_size as usize / size_of::<Elf64_Sym>()).filter_map(move |index| {
                let symbol = read_entry::<Elf64_Sym>(file, symbols.sh_offset, index)
                    .filter(|symbol| symbol.st_info & 0xf == STT_FUNC)?;
                let name = CStr::from_bytes_until_nul(
                    file.get(names.sh_offset as usize + symbol.st_name as usize..)?,
                )
                .ok()?;
                Some((name, (symbol.st_value - link_address) as usize))
            })
        })
}
