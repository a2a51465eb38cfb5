//! The scrubber's look at memory that its owner may free at any moment.
//!
//! torch lets any thread resize a storage, whoever holds it, and any process can truncate a mapped
//! file. So the kernel copies each tile, and answers with an error where reading it here would end
//! the process.

use std::io;
use std::ops::Range;

use super::store::Tile;
use super::{Host, Kernels};
use crate::backend::{Findings, Lost};
use crate::choices::Policy;
use crate::code::TILE_BYTES;
use crate::error::{Error, Result};
use crate::support::text::printable;

impl<K: Kernels> Host<K> {
    pub(super) fn peek_at(&self, tiles: Range<usize>, findings: &mut Findings) -> Result<Lost> {
        findings.check_data += self.vouch(self.store.vet(&tiles, false))?;
        let (keys, mut dirty, mut buffer) = (self.keys()?, Lost::new(), [0; TILE_BYTES]);
        let (mut reader, mut failure) = (Reader::default(), None);
        let walked = self.store.walk(tiles, |tile| {
            let bytes = &mut buffer[..tile.len()];
            if let Err(cause) = reader.copy(tile, bytes) {
                failure.get_or_insert_with(|| self.unreadable(tile, &cause));
            } else if self.policy == Policy::Exact {
                let digest = self.digest(&keys, tile, bytes);
                if !self.store.has_digest(&keys, tile.number, digest) {
                    dirty.insert(tile.number, digest);
                }
            } else if tile.descriptor.bounds().is_some_and(|b| !self.kernels.admits(&b, bytes)) {
                dirty.insert(tile.number, 0);
            }
        });
        self.vouch(walked)?;
        failure.map_or(Ok(dirty), Err)
    }

    fn unreadable(&self, tile: &Tile, cause: &io::Error) -> Error {
        if tile.number >= self.layout.tiles {
            return Error::Device(format!("cannot read the check data: {cause}"));
        }
        let tensor = printable(self.layout.element(tile.span, tile.offset).0.name());
        Error::Device(format!(
            "cannot read {tensor}: {cause}; if its memory was freed, or the file that it is mapped \
             from was cut short, load the weights again"
        ))
    }
}

/// Copies tiles through the kernel.
#[derive(Default)]
struct Reader {
    /// Made when there turns out to be no faster way.
    #[cfg(unix)]
    pipe: Option<(io::PipeReader, io::PipeWriter)>,
}

#[cfg(unix)]
impl Reader {
    fn copy(&mut self, tile: &Tile, bytes: &mut [u8]) -> io::Result<()> {
        let address = tile.descriptor.address + tile.offset;
        // Sandboxes such as Podman's refuse the direct way. The pipe also gives the cause of any
        // other failure.
        if self.pipe.is_none() && copy_directly(address, bytes) {
            return Ok(());
        }
        self.copy_through_pipe(address, bytes)
    }

    fn copy_through_pipe(&mut self, address: usize, bytes: &mut [u8]) -> io::Result<()> {
        use std::io::Read;
        use std::os::fd::AsRawFd;

        /// The smallest pipe holds this much, so that a write to an empty one never waits.
        const PIPE_BYTES: usize = 4096;
        let (output, input) = match &mut self.pipe {
            Some(pipe) => pipe,
            none => none.insert(io::pipe()?),
        };
        let mut done = 0;
        while done < bytes.len() {
            let source = std::ptr::without_provenance(address + done);
            let len = PIPE_BYTES.min(bytes.len() - done);
            // SAFETY: the kernel only reads the source, and checks it itself.
            let written = unsafe { libc::write(input.as_raw_fd(), source, len) };
            let written = usize::try_from(written).map_err(|_| io::Error::last_os_error())?;
            output.read_exact(&mut bytes[done..][..written])?;
            done += written;
        }
        Ok(())
    }
}

#[cfg(not(unix))]
impl Reader {
    /// Here the memory is taken on trust.
    fn copy(&mut self, tile: &Tile, bytes: &mut [u8]) -> io::Result<()> {
        bytes.copy_from_slice(tile.bytes());
        Ok(())
    }
}

/// Whether all the bytes were copied.
#[cfg(target_os = "linux")]
fn copy_directly(address: usize, bytes: &mut [u8]) -> bool {
    let iov_len = bytes.len();
    let to = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len };
    let from = libc::iovec { iov_base: std::ptr::without_provenance_mut(address), iov_len };
    // SAFETY: the kernel writes only to `bytes`, and checks the source itself.
    unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) == iov_len as isize }
}

#[cfg(all(unix, not(target_os = "linux")))]
fn copy_directly(_: usize, _: &mut [u8]) -> bool {
    false
}
