//! A file for the engine to write to.
//!
//! On Linux it is in memory and in no folder, so that nothing need be writable and a kill leaves
//! nothing behind. Elsewhere it is in the temporary folder.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::ops::Range;
use std::path::PathBuf;

use tempfile::{NamedTempFile, TempPath};

use crate::error::{Error, Result};

/// All such files have their paths in one folder.
pub(super) struct ScratchFile {
    pub file: File,
    pub path: PathBuf,
    _name: Option<TempPath>,
}

impl ScratchFile {
    pub fn new() -> Result<Self> {
        if let Some(in_memory) = Self::in_memory() {
            return Ok(in_memory);
        }
        let named = NamedTempFile::new().map_err(|e| Error::file(std::env::temp_dir(), e))?;
        let (file, name) = named.into_parts();
        Ok(Self { file, path: name.to_path_buf(), _name: Some(name) })
    }

    #[cfg(target_os = "linux")]
    fn in_memory() -> Option<Self> {
        use std::os::fd::FromRawFd;

        // glibc has wrapped this call only since 2.27.
        // SAFETY: the name ends in a zero.
        let made = unsafe {
            libc::syscall(libc::SYS_memfd_create, c"bitmend".as_ptr(), libc::MFD_CLOEXEC)
        };
        let descriptor = i32::try_from(made).ok().filter(|&descriptor| descriptor >= 0)?;
        // SAFETY: the descriptor is new.
        let file = unsafe { File::from_raw_fd(descriptor) };
        let path = PathBuf::from(format!("/proc/self/fd/{descriptor}"));
        path.exists().then_some(Self { file, path, _name: None })
    }

    #[cfg(not(target_os = "linux"))]
    fn in_memory() -> Option<Self> {
        None
    }

    pub fn read_all(&self) -> Result<Vec<u8>> {
        std::fs::read(&self.path).map_err(|error| Error::file(&self.path, error))
    }

    /// Moves bytes out of the file, so that they are never held twice for long.
    pub fn take(&self, mut offset: usize, bytes: &mut [u8]) -> Result<()> {
        for piece in bytes.chunks_mut(16 << 20) {
            let mut file = &self.file;
            file.seek(SeekFrom::Start(offset as u64))
                .and_then(|_| file.read_exact(piece))
                .map_err(|error| Error::Model(format!("the optimised model is lost: {error}")))?;
            self.discard(offset..offset + piece.len());
            offset += piece.len();
        }
        Ok(())
    }

    fn discard(&self, _range: Range<usize>) {
        #[cfg(target_os = "linux")]
        // SAFETY: it takes no pointer. If it fails, the memory is freed with the file.
        unsafe {
            let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
            let descriptor = std::os::fd::AsRawFd::as_raw_fd(&self.file);
            libc::fallocate(descriptor, mode, _range.start as _, _range.len() as _)
        };
    }
}
