//! Checkpoint files: reading them without running anything in them, auditing them, sealing them.
//!
//! Files are mapped, not read, so memory does not grow with their size. Parsers take a byte slice
//! and fail with a reason, to which this module adds the path.
#![cfg_attr(
    not(feature = "cli"),
    allow(dead_code, unused_imports, reason = "most serves the command")
)]

mod archive;
pub(crate) mod audit;
mod format;
pub mod fuzz;
pub(crate) mod inject;
pub(crate) mod names;
pub(crate) mod output;
mod pickle;
mod safetensors;
mod shards;
pub(crate) mod sidecar;
mod state_dict;
mod tensor;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};

use memmap2::Mmap;

use self::archive::Storage;
use self::format::Format;
use self::output::{Output, Overwrite};
pub(crate) use self::tensor::Tensor;
use self::tensor::brief;
use crate::error::{Error, Result};

/// The limit of the safetensors format, applied to pickles too.
const MAX_HEADER_BYTES: usize = 100_000_000;

/// Told of each further number of bytes that long work has got through.
pub(crate) type Progress<'a> = &'a (dyn Fn(usize) + Sync);

/// One file of a checkpoint.
pub(crate) struct Part {
    pub path: PathBuf,
    /// Its path from the checkpoint's folder.
    pub name: String,
    pub bytes: Mmap,
    /// The entries of a zip archive, in the order of their bytes.
    storages: Vec<Storage>,
}

impl Part {
    fn open(path: PathBuf, name: String) -> Result<Self> {
        Ok(Self { bytes: map(&path)?, path, name, storages: Vec::new() })
    }
}

/// Maps a whole file for reading.
fn map(path: &Path) -> Result<Mmap> {
    let failed = |error| Error::file(path, error);
    // Opening a pipe would wait for ever.
    if !std::fs::metadata(path).map_err(failed)?.is_file() {
        return Err(Error::file(path, "not a regular file"));
    }
    // SAFETY: sound while no other process changes the file, which the manual asks of users.
    unsafe { Mmap::map(&File::open(path).map_err(failed)?) }.map_err(failed)
}

/// The files and tensors of a checkpoint.
pub(crate) struct Checkpoint {
    /// The index of the shards, if there is one, comes first.
    pub parts: Vec<Part>,
    pub tensors: Vec<Tensor>,
}

impl Checkpoint {
    /// Opens a safetensors file, a PyTorch zip file, an index of shards, or a folder with one.
    pub fn open(path: &Path) -> Result<Self> {
        let mut checkpoint = Self { parts: Vec::new(), tensors: Vec::new() };
        let mut listed = BTreeMap::new();
        for file in shards::locate(path)? {
            let name = shards::file_name(&file);
            let part = Part::open(file.clone(), name)?;
            if Format::of(&part.bytes) != Ok(Format::ShardIndex) {
                checkpoint.add(part)?;
                continue;
            }
            listed = shards::read_index(&part.bytes).map_err(|why| Error::file(&file, why))?;
            checkpoint.parts.push(part);
            for shard in listed.values().collect::<BTreeSet<_>>() {
                checkpoint.add(Part::open(file.with_file_name(shard), shard.clone())?)?;
            }
        }
        checkpoint.check_names(&listed).map_err(|reason| Error::file(path, reason))?;
        Ok(checkpoint)
    }

    fn add(&mut self, mut part: Part) -> Result<()> {
        let (tensors, storages) = parse(&part.bytes).map_err(|why| Error::file(&part.path, why))?;
        let number = self.parts.len();
        self.tensors.extend(tensors.into_iter().map(|tensor| Tensor { part: number, ..tensor }));
        part.storages = storages;
        self.parts.push(part);
        Ok(())
    }

    fn check_names(&self, listed: &BTreeMap<String, String>) -> Result<(), String> {
        let mut homes = HashMap::new();
        for tensor in &self.tensors {
            if homes.insert(&tensor.name, &self.parts[tensor.part].name).is_some() {
                return Err(format!("two tensors have the name {}", brief(&tensor.name)));
            }
        }
        if let Some((name, shard)) =
            listed.iter().find(|(name, shard)| homes.get(name) != Some(shard))
        {
            return Err(format!(
                "the index lists tensor {} in {shard}, which lacks it",
                brief(name)
            ));
        }
        if homes.is_empty() { Err("it holds no tensors".to_owned()) } else { Ok(()) }
    }

    /// The size of all its files.
    pub fn len(&self) -> usize {
        self.parts.iter().map(|part| part.bytes.len()).sum()
    }

    /// What may be overwritten by a command that reads this checkpoint.
    pub fn overwrite(&self, force: bool) -> Overwrite<'_> {
        Overwrite { force, inputs: self.parts.iter().map(|part| &*part.path).collect() }
    }

    /// Starts a copy at `path`, with one output for each file.
    pub fn outputs(&self, path: &Path, force: bool) -> Result<Vec<Output>> {
        let names: Vec<&str> = self.parts.iter().map(|part| &*part.name).collect();
        self.overwrite(force).checkpoint(path, &names)
    }

    /// The bytes from a tensor's first element to the end of its last, as the file has them.
    fn extent(&self, tensor: &Tensor) -> &[u8] {
        &self.parts[tensor.part].bytes[tensor.extent()]
    }

    /// A tensor's elements in row-major order.
    pub fn elements(&self, tensor: &Tensor) -> Cow<'_, [u8]> {
        tensor.layout.gather(self.extent(tensor))
    }
}

/// Reads one file of weights.
fn parse(file: &[u8]) -> Result<(Vec<Tensor>, Vec<Storage>), String> {
    match Format::of(file)? {
        Format::Safetensors => Ok((safetensors::read(file)?, Vec::new())),
        Format::TorchZip => archive::read(file),
        Format::ShardIndex => Err("JSON, where a shard of weights should be".to_owned()),
    }
}
