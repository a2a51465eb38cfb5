//! Writes files so that each appears whole or not at all, and never in the place of an input.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};

use tempfile::TempPath;

use super::Progress;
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
        self.start(path, folder_of(path))
    }

    /// Starts a copy of a checkpoint with files of these names: at `path` if it has one file, and
    /// else in the folder `path`, which is made when they are whole.
    pub fn checkpoint(&self, path: &Path, names: &[&str]) -> Result<Vec<Output>> {
        if names.len() == 1 {
            return Ok(vec![self.file(path)?]);
        }
        if path.exists() && !path.is_dir() {
            return Err(Error::file(path, "not a folder, which a sharded checkpoint needs"));
        }
        let staging = if path.is_dir() { path } else { folder_of(path) };
        names.iter().map(|name| self.start(&path.join(name), staging)).collect()
    }

    fn start(&self, path: &Path, staging: &Path) -> Result<Output> {
        if let Ok(real) = path.canonicalize() {
            if self.inputs.iter().any(|input| input.canonicalize().is_ok_and(|input| input == real))
            {
                return Err(Error::file(
                    path,
                    "is an input, and inputs are never changed; choose another name",
                ));
            }
            if !real.is_file() {
                return Err(Error::file(path, "exists, and is not a regular file"));
            }
        }
        if !self.force && path.symlink_metadata().is_ok() {
            return Err(Error::file(path, "exists; pass --force to replace it"));
        }
        let (file, name) = temporary(staging).map_err(|error| unwritable(path, &error))?;
        Ok(Output {
            path: path.to_owned(),
            force: self.force,
            file,
            name,
            block: Vec::new(),
            block_at: 0,
        })
    }
}

/// A file being written. Dropped before [`Output::finish`], it leaves nothing behind.
pub(crate) struct Output {
    path: PathBuf,
    force: bool,
    file: File,
    /// `None` while the file has no name, so that not even a kill leaves it behind.
    name: Option<TempPath>,
    block: Vec<u8>,
    block_at: usize,
}

impl Output {
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        self.file.write_all(bytes).map_err(|error| unwritable(&self.path, &error))
    }

    /// Appends many bytes.
    pub fn copy(&mut self, bytes: &[u8], progress: Progress<'_>) -> Result<()> {
        bytes
            .chunks(8 << 20)
            .try_for_each(|chunk| self.append(chunk).map(|()| progress(chunk.len())))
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
        self.file.seek(SeekFrom::Start(self.block_at as u64))?;
        (&self.file).take(BLOCK_BYTES as u64).read_to_end(&mut self.block)?;
        if at - self.block_at < self.block.len() {
            Ok(())
        } else {
            Err(io::ErrorKind::UnexpectedEof.into())
        }
    }

    fn store_block(&mut self) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(self.block_at as u64))?;
        self.file.write_all(&std::mem::take(&mut self.block))
    }

    /// Gives the files their names once all are on the disk. The first, an index, appears last.
    pub fn finish(mut outputs: Vec<Self>) -> Result<()> {
        for output in &mut outputs {
            let stored = output.store_block().and_then(|()| output.file.sync_all());
            stored.map_err(|error| unwritable(&output.path, &error))?;
        }
        outputs.into_iter().rev().try_for_each(|output| {
            let path = output.path.clone();
            output.rename().map_err(|error| unwritable(&path, &error))
        })
    }

    fn rename(self) -> io::Result<()> {
        let folder = folder_of(&self.path);
        fs::create_dir_all(folder)?;
        let name = match self.name {
            Some(name) => name,
            None => {
                builder().make_in(folder, |name| unnamed::link(&self.file, name))?.into_temp_path()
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

fn temporary(folder: &Path) -> io::Result<(File, Option<TempPath>)> {
    if let Some(file) = unnamed::create(folder) {
        return Ok((file, None));
    }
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
