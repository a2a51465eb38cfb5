//! Takes a page of host memory out of use, without changing the address of what it holds.

use std::ops::Range;

/// Writes a cache line back and drops it, so that the next read comes from the memory itself.
/// It does nothing but on x86-64, and on 64-bit Arm under Linux.
///
/// # Safety
///
/// The address is valid for reads.
pub(super) unsafe fn evict(address: usize) {
    let line = std::ptr::with_exposed_provenance::<u8>(address);
    #[cfg(all(target_arch = "x86_64", not(miri)))]
    // SAFETY: passed on from the caller.
    unsafe {
        std::arch::x86_64::_mm_clflush(line);
        std::arch::x86_64::_mm_mfence();
    }
    #[cfg(all(target_arch = "aarch64", target_os = "linux", not(miri)))]
    // SAFETY: passed on from the caller, and Linux lets programs use this instruction.
    unsafe {
        std::arch::asm!("dc civac, {}", "dsb sy", in(reg) line, options(nostack, preserves_flags));
    }
    let _ = line;
}

#[cfg(target_os = "linux")]
pub(super) use linux::{page_of, physical, swap};

#[cfg(not(target_os = "linux"))]
pub(super) fn page_of(address: usize) -> Range<usize> {
    address..address + 1
}

#[cfg(not(target_os = "linux"))]
pub(super) fn physical(_address: usize) -> Option<u64> {
    None
}

#[cfg(not(target_os = "linux"))]
pub(super) unsafe fn swap(_page: Range<usize>) -> bool {
    false
}

#[cfg(target_os = "linux")]
mod linux {
    use std::fs::{self, File};
    use std::io::{PipeReader, PipeWriter};
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::FileExt;
    use std::ptr::{self, with_exposed_provenance_mut};
    use std::sync::Mutex;

    use super::Range;

    const MOST_PAGES: usize = 256;
    /// A pipe holds at least this many pages.
    const PAGES_PER_PIPE: usize = 16;

    /// The pipes that hold retired pages, and the number of those. Nobody reads them.
    static HELD: Mutex<(Vec<(PipeReader, PipeWriter)>, usize)> = Mutex::new((Vec::new(), 0));

    pub fn page_of(address: usize) -> Range<usize> {
        // SAFETY: it only reads a constant.
        let size = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
        address / size * size..(address / size + 1) * size
    }

    /// Where a byte lies in physical memory. Linux tells only a process with `CAP_SYS_ADMIN`.
    pub fn physical(address: usize) -> Option<u64> {
        let (page, mut entry) = (page_of(address), [0; 8]);
        let map = File::open("/proc/self/pagemap").ok()?;
        map.read_exact_at(&mut entry, (page.start / page.len() * 8) as u64).ok()?;
        let entry = u64::from_ne_bytes(entry);
        let frame = entry & ((1 << 55) - 1);
        (entry >> 63 == 1 && frame != 0)
            .then(|| frame * page.len() as u64 + (address - page.start) as u64)
    }

    fn is_private(address: usize) -> bool {
        let covers = |line: &str| {
            let (range, rest) = line.split_once(' ')?;
            let (start, end) = range.split_once('-')?;
            let [start, end] = [start, end].map(|bound| usize::from_str_radix(bound, 16).ok());
            (start?..end?).contains(&address).then(|| rest.starts_with("rw-p"))
        };
        let maps = fs::read("/proc/self/maps").unwrap_or_default();
        String::from_utf8_lossy(&maps).lines().find_map(covers) == Some(true)
    }

    /// Puts a copy of the page at its address, and holds the old page until the process ends.
    /// Returns false if that cannot be done.
    ///
    /// # Safety
    ///
    /// The page is valid for reads and writes, and nothing writes to it meanwhile.
    pub unsafe fn swap(page: Range<usize>) -> bool {
        let Ok(mut held) = HELD.lock() else { return false };
        let (pipes, count) = &mut *held;
        if *count == MOST_PAGES || !is_private(page.start) {
            return false;
        }
        if *count == pipes.len() * PAGES_PER_PIPE {
            pipes.extend(std::io::pipe());
        }
        let Some((_, pipe)) = pipes.get(*count / PAGES_PER_PIPE) else { return false };
        let (old, len) = (with_exposed_provenance_mut::<libc::c_void>(page.start), page.len());
        let (access, kind) =
            (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
        // SAFETY: the caller vouches for the old page, and the new one is this function's own.
        unsafe {
            // The pipe takes a reference to the physical page, which keeps it from being reused.
            let whole = libc::iovec { iov_base: old, iov_len: len };
            if libc::vmsplice(pipe.as_raw_fd(), &whole, 1, libc::SPLICE_F_NONBLOCK) != len as isize
            {
                return false;
            }
            *count += 1;
            let new = libc::mmap(ptr::null_mut(), len, access, kind, -1, 0);
            if new == libc::MAP_FAILED {
                return false;
            }
            ptr::copy_nonoverlapping(old.cast::<u8>(), new.cast(), len);
            let moved = libc::mremap(new, len, len, libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED, old);
            if moved != old {
                libc::munmap(new, len);
            }
            moved == old
        }
    }
}
