//! The scrubber's look at memory that its owner may free at any moment.
//!
//! torch lets any thread resize a storage, whoever holds it. So the kernel copies each tile, and
//! answers with an error where reading it here would end the process.

use std::ops::Range;

use super::{Host, Kernels};
use crate::backend::{Findings, Lost};
use crate::choices::Policy;
use crate::code::TILE_BYTES;
use crate::error::Result;

impl<K: Kernels> Host<K> {
    pub(super) fn peek_at(&self, tiles: Range<usize>, findings: &mut Findings) -> Result<Lost> {
        findings.check_data += self.vouch(self.store.vet(&tiles, false))?;
        let (keys, mut dirty, mut buffer) = (self.keys()?, Lost::new(), [0; TILE_BYTES]);
        let walked = self.store.walk(tiles, |tile| {
            let bytes = &mut buffer[..tile.len()];
            match copy(tile.descriptor.address + tile.offset, bytes) {
                Some(true) => {}
                Some(false) => return dirty.extend([(tile.number, 0)]),
                None => bytes.copy_from_slice(tile.bytes()),
            }
            if self.policy == Policy::Exact {
                let (digest, code) =
                    (self.digest(&keys, tile, bytes), self.store.code(tile.number));
                if (code.digest, code.spare) != (digest, keys.spare(digest, &code.check)) {
                    dirty.insert(tile.number, digest);
                }
            } else if tile.descriptor.bounds().is_some_and(|b| !self.kernels.admits(&b, bytes)) {
                dirty.insert(tile.number, 0);
            }
        });
        self.vouch(walked).map(|()| dirty)
    }
}

/// Whether the memory was there to be copied; `None` if this system cannot be asked.
#[cfg(target_os = "linux")]
fn copy(address: usize, bytes: &mut [u8]) -> Option<bool> {
    let iov_len = bytes.len();
    let to = libc::iovec { iov_base: bytes.as_mut_ptr().cast(), iov_len };
    let from = libc::iovec { iov_base: std::ptr::without_provenance_mut(address), iov_len };
    // SAFETY: the kernel writes only to `bytes`, and checks the source itself.
    match unsafe { libc::process_vm_readv(libc::getpid(), &to, 1, &from, 1, 0) } {
        -1 if std::io::Error::last_os_error().raw_os_error() != Some(libc::EFAULT) => None,
        copied => Some(copied == iov_len as isize),
    }
}

#[cfg(not(target_os = "linux"))]
fn copy(_: usize, _: &mut [u8]) -> Option<bool> {
    None
}
