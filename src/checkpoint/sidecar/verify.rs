//! Verifies a checkpoint's files against their seal, and writes them out repaired.
//!
//! The files are never parsed: the seal says what they should hold, so a damaged header is no
//! different from any other damage.

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use serde::Serialize;

use super::check::{Findings, check};
use super::container::Seal;
use crate::checkpoint::format::Format;
use crate::checkpoint::output::{Output, Overwrite};
use crate::checkpoint::{Part, Progress, map};
use crate::error::{Error, Result};

/// The most that a file may have lost or gained at its end for a repair to be tried.
const MAX_LENGTH_CHANGE: usize = 64 << 10;

/// A seal file that is mapped, but not yet read.
pub(crate) struct SealFile {
    path: PathBuf,
    bytes: Mmap,
}

impl SealFile {
    pub fn open(path: &Path) -> Result<Self> {
        if !path.exists() {
            return Err(Error::file(path, "there is no such seal; `bitmend seal` makes one"));
        }
        Ok(Self { path: path.to_owned(), bytes: map(path)? })
    }

    pub(super) fn parse(&self) -> Result<Seal<'_>> {
        Seal::parse(&self.bytes).map_err(|reason| Error::file(&self.path, reason))
    }
}

/// A range of a file that is not as it was sealed.
#[derive(Debug, Serialize)]
pub(crate) struct Difference {
    pub file: String,
    /// `None` for the header and all else that lies outside the tensors.
    pub tensor: Option<String>,
    /// From the start of the file.
    pub offset: usize,
    pub len: usize,
    /// How many of its bytes are wrong; `None` if it is beyond repair.
    pub wrong_bytes: Option<usize>,
}

/// The files that a seal describes.
pub(crate) struct Sealed<'a> {
    seal: Seal<'a>,
    seal_path: &'a Path,
    parts: Vec<Part>,
}

/// How the files differ from their seal.
pub(crate) struct Verdict {
    findings: Vec<Findings>,
    pub differences: Vec<Difference>,
}

impl Verdict {
    /// The size of the ranges that are beyond repair.
    pub fn lost_bytes(&self) -> usize {
        self.differences.iter().filter(|d| d.wrong_bytes.is_none()).map(|d| d.len).sum()
    }
}

impl<'a> Sealed<'a> {
    /// Opens the files at `path`: the one file, the index of the shards, or their folder. A file of
    /// another length is an error, unless it is to be repaired and not far off.
    pub fn open(path: &Path, seal_file: &'a SealFile, repair: bool) -> Result<Self> {
        let seal = seal_file.parse()?;
        let mut parts = Vec::new();
        for file in &seal.index.files {
            let path = match (path.is_dir(), parts.is_empty()) {
                (true, _) => path.join(&file.name),
                (false, true) => path.to_owned(),
                (false, false) => path.with_file_name(&file.name),
            };
            let part = Part::open(path, file.name.clone())?;
            let (len, sealed) = (part.bytes.len(), file.len);
            let near = len.abs_diff(sealed) <= MAX_LENGTH_CHANGE;
            if len != sealed && !(near && repair) {
                let what = if len < sealed { "truncated" } else { "too long" };
                let hint = if near { "; --repair may restore it" } else { "" };
                let reason = Format::of(&part.bytes).err().map_or_else(
                    || format!("{what}, or the seal is of another file"),
                    str::to_owned,
                );
                let reason =
                    format!("{reason} (it has {len} bytes, and had {sealed} when sealed){hint}");
                return Err(Error::file(part.path, reason));
            }
            parts.push(part);
        }
        Ok(Self { seal, seal_path: &seal_file.path, parts })
    }

    /// The sealed size of all files.
    pub fn len(&self) -> usize {
        self.seal.index.files.iter().map(|file| file.len).sum()
    }

    pub fn seal_is_damaged(&self) -> bool {
        self.seal.damaged
    }

    pub fn verify(&self, progress: Progress<'_>) -> Result<Verdict> {
        let index = &self.seal.index;
        let source = |span: usize| {
            let rest = |(file, offset): (usize, usize)| {
                self.parts[file].bytes.get(offset..).unwrap_or(&[])
            };
            Ok(index.spans[span].place.map(rest).map(Cow::Borrowed))
        };
        let findings = check(&self.seal, &source, progress)?;

        let mut names = vec![None; index.spans.len()];
        index.tensors.iter().rev().for_each(|tensor| names[tensor.span] = Some(&tensor.name));
        let mut differences = Vec::new();
        let mut add = |file: usize, tensor: Option<&String>, offset, len, wrong_bytes| {
            let (file, tensor) = (index.files[file].name.clone(), tensor.cloned());
            differences.push(Difference { file, tensor, offset, len, wrong_bytes });
        };
        for ((span, found), name) in index.spans.iter().zip(&findings).zip(names) {
            let Some((file, start)) = span.place else { continue };
            // Bytes that were cut off are listed below.
            let present = self.parts[file].bytes.len().saturating_sub(start);
            let wrong = || found.wrong_bytes().map(|(at, _)| at).filter(|&at| at < present);
            if let Some((first, last)) = wrong().next().zip(wrong().last()) {
                add(file, name, start + first, last + 1 - first, Some(wrong().count()));
            }
            for lost in found.lost_ranges(span) {
                add(file, name, start + lost.start, lost.len(), None);
            }
        }
        for (number, (file, part)) in index.files.iter().zip(&self.parts).enumerate() {
            if let change @ 1.. = file.len.abs_diff(part.bytes.len()) {
                add(number, None, file.len.min(part.bytes.len()), change, Some(change));
            }
        }
        Ok(Verdict { findings, differences })
    }

    /// Starts the repaired copy, so that a bad path is refused before the work.
    pub fn outputs(&self, path: &Path, force: bool) -> Result<Vec<Output>> {
        let inputs = self.parts.iter().map(|part| &*part.path).chain([self.seal_path]).collect();
        let names: Vec<&str> = self.parts.iter().map(|part| &*part.name).collect();
        Overwrite { force, inputs }.checkpoint(path, &names)
    }

    /// Writes the files as they were sealed. Nothing in `verdict` may be beyond repair.
    pub fn restore(
        &self,
        verdict: &Verdict,
        mut outputs: Vec<Output>,
        progress: Progress<'_>,
    ) -> Result<()> {
        for ((output, part), file) in
            outputs.iter_mut().zip(&self.parts).zip(&self.seal.index.files)
        {
            let kept = file.len.min(part.bytes.len());
            output.copy(&part.bytes[..kept], progress)?;
            output.append(&vec![0; file.len - kept])?;
        }
        for (span, findings) in self.seal.index.spans.iter().zip(&verdict.findings) {
            let Some((file, start)) = span.place else { continue };
            findings
                .wrong_bytes()
                .try_for_each(|(at, byte)| outputs[file].patch(start + at, &[byte]))?;
        }
        Output::finish(outputs)
    }
}
