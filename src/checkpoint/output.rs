//! Writes files so that each appears whole or not at all, and never in the place of an input.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use memmap2::{MmapMut, MmapOptions};
use tempfile::{TempDir, TempPath};

use super::{Input, MAX_OPEN_FILES, Progress};
use crate::error::{Error, Result};

/// Patches are applied to a block of this size at a time.
const BLOCK_BYTES: usize = 16 << 10;

/// What a command may overwrite.
pub(crate) struct Overwrite<'a> {
    pub force: bool,
    /// Never these, even by force.
    pub inputs: Vec<&'a Path>,
}

impl Overwrite<'_> {
    /// Starts the file that will be `path`, whose folder must exist.
    pub fn file(&self, path: &Path) -> Result<Output> {
        self.check(path, &self.real_inputs())?;
        Output::open(path, self.force, folder_of(path))
    }

    /// Starts a copy of a checkpoint with files of these names: at `path` if it has one file, and
    /// else in the folder `path`.
    pub fn checkpoint(&self, path: &Path, names: &[&str]) -> Result<Vec<Output>> {
        if names.len() == 1 { Ok(vec![self.file(path)?]) } else { self.folder(path, names) }
    }

    /// Starts files in the folder `path`, which is made when they are whole. The names must have
    /// passed [`check_name`](super::shards::check_name).
    pub fn folder(&self, path: &Path, names: &[&str]) -> Result<Vec<Output>> {
        if path.exists() && !path.is_dir() {
            return Err(Error::file(
                path,
                "not a folder, which a checkpoint of several files needs",
            ));
        }
        let inputs = self.real_inputs();
        for name in names {
            let folders = Path::new(name).ancestors().skip(1).filter(|f| !f.as_os_str().is_empty());
            let in_the_way =
                |folder: &PathBuf| folder.symlink_metadata().is_ok_and(|m| !m.is_dir());
            if let Some(other) = folders.map(|folder| path.join(folder)).find(in_the_way) {
                let reason =
                    "a link or a file where a folder must be; choose a new folder for the copy";
                return Err(Error::file(other, reason));
            }
            self.check(&path.join(name), &inputs)?;
        }
        let staging = if path.is_dir() { path } else { folder_of(path) };
        if names.len() <= MAX_OPEN_FILES {
            return names
                .iter()
                .map(|name| Output::open(&path.join(name), self.force, staging))
                .collect();
        }
        let staging = Arc::new(builder().tempdir_in(staging).map_err(|e| unwritable(path, &e))?);
        names.iter().map(|name| Output::staged(&path.join(name), self.force, &staging)).collect()
    }

    fn real_inputs(&self) -> HashSet<PathBuf> {
        self.inputs.iter().filter_map(|input| input.canonicalize().ok()).collect()
    }

    fn check(&self, path: &Path, real_inputs: &HashSet<PathBuf>) -> Result<()> {
        let reason = match path.canonicalize() {
            Ok(real) if real_inputs.contains(&real) => {
                "is an input, and inputs are never changed; choose another name"
            }
            Ok(real) if !real.is_file() => "exists, and is not a regular file",
            _ if !self.force && path.symlink_metadata().is_ok() => {
                "exists; pass --force to replace it"
            }
            _ => return Ok(()),
        };
        Err(Error::file(path, reason))
    }
}

/// A file being written. Dropped before [`Output::finish`], it leaves nothing behind.
pub(crate) struct Output {
    path: PathBuf,
    force: bool,
    /// `None` while it is released.
    file: Option<File>,
    /// `None` while the file has no name, so that not even a kill leaves it behind.
    name: Option<TempPath>,
    /// The folder of its temporary name, if it is one of too many files to keep open.
    staging: Option<Arc<TempDir>>,
    block: Vec<u8>,
    block_at: usize,
}

impl Output {
    fn new(path: &Path, force: bool, (file, name): (File, Option<TempPath>)) -> Self {
        let (path, file) = (path.to_owned(), Some(file));
        Self { path, force, file, name, staging: None, block: Vec::new(), block_at: 0 }
    }

    fn open(path: &Path, force: bool, staging: &Path) -> Result<Self> {
        let file = unnamed::create(staging).map_or_else(|| named(staging), |file| Ok((file, None)));
        Ok(Self::new(path, force, file.map_err(|error| unwritable(path, &error))?))
    }

    fn staged(path: &Path, force: bool, staging: &Arc<TempDir>) -> Result<Self> {
        let file = named(staging.path()).map_err(|error| unwritable(path, &error))?;
        Ok(Self { file: None, staging: Some(staging.clone()), ..Self::new(path, force, file) })
    }

    fn file(&mut self) -> io::Result<&File> {
        if let (None, Some(name)) = (&self.file, &self.name) {
            let mut file = File::options().read(true).write(true).open(name)?;
            file.seek(SeekFrom::End(0))?;
            self.file = Some(file);
        }
        self.file.as_ref().ok_or(io::ErrorKind::NotFound.into())
    }

    /// Says that the file will not be used for a while, so that one of very many is closed.
    pub(crate) fn release(&mut self) -> Result<()> {
        self.store_block().map_err(|error| unwritable(&self.path, &error))?;
        self.file.take_if(|_| self.staging.is_some());
        Ok(())
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let written = self.file().and_then(|mut file| file.write_all(bytes));
        written.map_err(|error| unwritable(&self.path, &error))
    }

    /// Makes an empty output a copy of `input`, cut or padded with zeros to `len` bytes.
    pub(super) fn copy(&mut self, input: &Input, len: usize, progress: Progress<'_>) -> Result<()> {
        input.pieces(0..len.min(input.len()), |piece| {
            self.append(piece).map(|()| progress(piece.len()))
        })?;
        let padded = self.file().and_then(|file| file.set_len(len as u64));
        padded.map_err(|error| unwritable(&self.path, &error))
    }

    /// What has been written, as memory. Changes to it do not reach the file.
    pub(crate) fn map(&mut self) -> Result<MmapMut> {
        // SAFETY: the file is this process's own until it is finished, and it never shrinks.
        let map = self
            .file()
            .and_then(|file| unsafe { MmapOptions::new().no_reserve_swap().map_copy(file) });
        let map = map.map_err(|error| unwritable(&self.path, &error))?;
        self.release().map(|()| map)
    }

    /// Overwrites bytes at `offset`, once all have been appended. Nearby patches share one write.
    pub fn patch(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        for (at, &byte) in (offset..).zip(bytes) {
            if !(self.block_at..self.block_at + self.block.len()).contains(&at) {
                self.load_block(at).map_err(|error| unwritable(&self.path, &error))?;
            }
            self.block[at - self.block_at] = byte;
        }
        Ok(())
    }

    /// The CRC-32 of bytes that have been written, patches included.
    pub fn crc(&mut self, bytes: Range<usize>) -> Result<u32> {
        let (mut crc, mut at) = (crc32fast::Hasher::new(), bytes.start);
        while at < bytes.end {
            self.load_block(at).map_err(|error| unwritable(&self.path, &error))?;
            let part =
                &self.block[at - self.block_at..self.block.len().min(bytes.end - self.block_at)];
            crc.update(part);
            at += part.len();
        }
        Ok(crc.finalize())
    }

    fn load_block(&mut self, at: usize) -> io::Result<()> {
        self.store_block()?;
        self.block_at = at - at % BLOCK_BYTES;
        let (start, mut block) = (self.block_at as u64, Vec::with_capacity(BLOCK_BYTES));
        let mut file = self.file()?;
        file.seek(SeekFrom::Start(start))?;
        file.take(BLOCK_BYTES as u64).read_to_end(&mut block)?;
        self.block = block;
        if at - self.block_at < self.block.len() {
            Ok(())
        } else {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }

    fn store_block(&mut self) -> io::Result<()> {
        let (start, block) = (self.block_at as u64, std::mem::take(&mut self.block));
        if block.is_empty() {
            return Ok(());
        }
        let mut file = self.file()?;
        file.seek(SeekFrom::Start(start))?;
        file.write_all(&block)
    }

    /// Gives the files their names once all are on the disk. The first, an index, appears last.
    pub fn finish(mut outputs: Vec<Self>) -> Result<()> {
        for output in &mut outputs {
            let stored = output.store_block().and_then(|()| output.file()?.sync_all());
            stored.map_err(|error| unwritable(&output.path, &error))?;
            output.release()?;
        }
        outputs.into_iter().rev().try_for_each(|output| {
            let path = output.path.clone();
            output.rename().map_err(|error| unwritable(&path, &error))
        })
    }

    fn rename(mut self) -> io::Result<()> {
        let folder = folder_of(&self.path).to_owned();
        fs::create_dir_all(&folder)?;
        let name = match self.name.take() {
            Some(name) => name,
            None => {
                let file = self.file()?;
                builder().make_in(folder, |name| unnamed::link(file, name))?.into_temp_path()
            }
        };
        let renamed =
            if self.force { name.persist(&self.path) } else { name.persist_noclobber(&self.path) };
        renamed.map_err(|failure| failure.error)
    }
}

fn unwritable(path: &Path, error: &io::Error) -> Error {
    Error::file(path, format!("cannot be written: {error}"))
}

fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

fn builder() -> tempfile::Builder<'static, 'static> {
    let mut builder = tempfile::Builder::new();
    builder.prefix(".bitmend-").suffix(".tmp");
    builder
}

fn named(folder: &Path) -> io::Result<(File, Option<TempPath>)> {
    // Made here, it gets the user's usual permissions and not those of a private scratch file.
    let (file, name) = builder().make_in(folder, |name| File::create_new(name))?.into_parts();
    Ok((file, Some(name)))
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::ffi::CString;
    use std::os::fd::AsRawFd;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::OpenOptionsExt;

    use super::{File, Path, io};

    fn handle(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    /// `None` if the file system has no such files, or if one could not be named later.
    pub fn create(folder: &Path) -> Option<File> {
        let file =
            File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open(folder);
        file.ok().filter(|file| Path::new(&handle(file)).exists())
    }

    pub fn link(file: &File, name: &Path) -> io::Result<()> {
        let (from, to) = (CString::new(handle(file))?, CString::new(name.as_os_str().as_bytes())?);
        let (here, follow) = (libc::AT_FDCWD, libc::AT_SYMLINK_FOLLOW);
        // SAFETY: both strings end in a zero and outlive the call.
        match unsafe { libc::linkat(here, from.as_ptr(), here, to.as_ptr(), follow) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }
}

#[cfg(not(target_os = "linux"))]
mod unnamed {
    use super::{File, Path, io};

    pub fn create(_: &Path) -> Option<File> {
        None
    }

    pub fn link(_: &File, _: &Path) -> io::Result<()> {
        Err(io::ErrorKind::Unsupported.into())
    }
}
