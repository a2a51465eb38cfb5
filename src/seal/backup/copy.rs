//! The guard's own backup: a file with no name, which the system frees when the process ends,
//! however that happens.

use std::collections::{BTreeMap, BTreeSet};
use std::env;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::PathBuf;

use super::{addresses, batches, buffer};
use crate::backend::memory;
use crate::code::TILE_BYTES;
use crate::error::{Error, Result};
use crate::log::Line;
use crate::seal::device::DeviceSeal;
use crate::support::forks;

/// No more than this waits in the page cache to be written.
const FLUSH_BYTES: usize = 64 << 20;
const SMALL_BYTES: usize = 1 << 20;

pub(super) struct OwnCopy {
    pub folder: PathBuf,
    stored: Option<Stored>,
    /// The count of forks when the file was last written. After another, two processes read it.
    forks: Option<u64>,
}

struct Stored {
    file: File,
    /// Where each span starts in the file, by its id.
    places: BTreeMap<u64, usize>,
    end: usize,
}

impl Stored {
    /// Where a batch of tiles starts in the file.
    fn place(&self, seal: &DeviceSeal, tiles: &Range<usize>) -> usize {
        let (span, first) = seal.layout.tile(tiles.start);
        let number = seal.layout.spans.partition_point(|other| other.first_tile < span.first_tile);
        self.places[&seal.span_ids[number]] + first.start - span.addresses.start
    }
}

impl OwnCopy {
    pub fn new() -> Self {
        let chosen = ["BITMEND_BACKUP_DIR", "TMPDIR"].into_iter().filter_map(env::var_os);
        let folder = chosen.map(PathBuf::from).find(|folder| !folder.as_os_str().is_empty());
        // `/tmp` is often in memory.
        let usual = || if cfg!(unix) { "/var/tmp".into() } else { env::temp_dir() };
        Self { folder: folder.unwrap_or_else(usual), stored: None, forks: None }
    }

    pub fn follow(
        &mut self,
        seals: &[DeviceSeal],
        changed: Option<&[Vec<usize>]>,
        lines: &mut Vec<Line>,
    ) -> Result<()> {
        let is_first = self.forks.is_none();
        let is_kept = |stored: &Stored| {
            let mut ids = seals.iter().flat_map(|seal| &seal.span_ids);
            changed.is_some_and(|tiles| tiles.iter().all(Vec::is_empty))
                && ids.all(|id| stored.places.contains_key(id))
        };
        if self.stored.as_ref().is_some_and(is_kept) {
            return Ok(());
        }
        let is_own = self.forks.replace(forks::total()) == Some(forks::total());
        let bytes: usize = seals.iter().map(|seal| seal.layout.bytes).sum();
        // A tensor that is gone leaves its place in the file unused, until there are too many.
        let is_usable = |stored: &Stored| is_own && changed.is_some() && stored.end <= 2 * bytes;
        let mut stored = match self.stored.take().filter(is_usable) {
            Some(stored) => stored,
            None => {
                let file = tempfile::tempfile_in(&self.folder).map_err(|e| self.failure(e))?;
                Stored { file, places: BTreeMap::new(), end: 0 }
            }
        };
        let (old, mut waiting) = (std::mem::take(&mut stored.places), 0);
        for (number, seal @ DeviceSeal { layout, .. }) in seals.iter().enumerate() {
            let mut tiles =
                BTreeSet::from_iter(changed.into_iter().flat_map(|all| all[number].clone()));
            for (span, &id) in layout.spans.iter().zip(&seal.span_ids) {
                let len = span.addresses.len();
                let place = old.get(&id).copied().unwrap_or_else(|| {
                    tiles.extend(span.first_tile..span.first_tile + len.div_ceil(TILE_BYTES));
                    stored.end += len;
                    stored.end - len
                });
                stored.places.insert(id, place);
            }
            for tiles in batches(layout, tiles.into_iter()) {
                let mut bytes = buffer(layout, &tiles);
                // SAFETY: the batch lies in a span, and whoever calls the seal vouches for those.
                unsafe {
                    memory::read_now(layout.device, addresses(layout, &tiles).start, &mut bytes)?
                };
                waiting += bytes.len();
                let mut written = write_at(&stored.file, stored.place(seal, &tiles), &bytes);
                if waiting >= FLUSH_BYTES {
                    (written, waiting) = (written.and_then(|()| flush(&stored.file)), 0);
                }
                written.map_err(|error| self.failure(error))?;
            }
        }
        // A forward that writes to a small cache must not wait for the disk each time.
        if old.is_empty() || waiting >= SMALL_BYTES {
            flush(&stored.file).map_err(|error| self.failure(error))?;
        }
        if is_first && is_in_memory(&stored.file) {
            let why = "this folder is in memory, so the backup doubles the weights' RAM and shares \
                       their faults; set BITMEND_BACKUP_DIR to a folder on a disk";
            lines.push(Line::new("backup", Error::file(&self.folder, why).to_string()));
        }
        self.stored = Some(stored);
        Ok(())
    }

    pub fn read(&self, seal: &DeviceSeal, tiles: Range<usize>, bytes: &mut [u8]) -> Result<()> {
        let gone = || Error::file(&self.folder, "the copy could not be written there");
        let stored = self.stored.as_ref().ok_or_else(gone)?;
        read_at(&stored.file, stored.place(seal, &tiles), bytes)
            .map_err(|error| Error::file(&self.folder, error))
    }

    pub fn drop_from_memory(&self) {
        self.stored.iter().for_each(|stored| uncache(&stored.file));
    }

    fn failure(&self, error: io::Error) -> Error {
        let advice = "set BITMEND_BACKUP_DIR to a folder with room for the weights";
        Error::file(&self.folder, format!("cannot write the backup: {error}; {advice}"))
    }
}

// Forked workers share the file's position, so on Unix it is not used.
#[cfg(unix)]
fn read_at(file: &File, place: usize, bytes: &mut [u8]) -> io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, bytes, place as u64)
}

#[cfg(not(unix))]
fn read_at(mut file: &File, place: usize, bytes: &mut [u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(place as u64))?;
    io::Read::read_exact(&mut file, bytes)
}

fn write_at(mut file: &File, place: usize, bytes: &[u8]) -> io::Result<()> {
    file.seek(SeekFrom::Start(place as u64))?;
    file.write_all(bytes)
}

fn flush(file: &File) -> io::Result<()> {
    file.sync_data().map(|()| uncache(file))
}

fn uncache(_file: &File) {
    #[cfg(target_os = "linux")]
    // SAFETY: it is advice about a file that is open.
    unsafe {
        libc::posix_fadvise(
            std::os::fd::AsRawFd::as_raw_fd(_file),
            0,
            0,
            libc::POSIX_FADV_DONTNEED,
        );
    }
}

#[cfg(target_os = "linux")]
fn is_in_memory(file: &File) -> bool {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    // SAFETY: zeros are a valid `statfs`, and the file is open.
    unsafe {
        let mut system: libc::statfs = std::mem::zeroed();
        libc::fstatfs(std::os::fd::AsRawFd::as_raw_fd(file), &mut system) == 0
            && matches!(system.f_type as u32, TMPFS | RAMFS)
    }
}

#[cfg(not(target_os = "linux"))]
fn is_in_memory(_file: &File) -> bool {
    false
}
