//! A model as its seal says it should be.
//!
//! The engine's weights are fused and reordered, so they cannot be compared with the seal of a
//! file. The files are checked instead, and if they are damaged a repaired copy is loaded.

use std::borrow::Cow;
use std::collections::HashMap;
use std::io::Write;
use std::path::{Path, PathBuf};

use super::optimised::read_original;
use super::scratch::ScratchFile;
use crate::checkpoint::sidecar::{self, verify::Sealed};
use crate::error::{Cause, Error, IntegrityError, Result};
use crate::report::Damage;
use crate::support::text::{counted, printable};

/// What a session is made from.
#[derive(Default)]
pub struct Model<'a> {
    /// Absolute. `None` if it was given as bytes.
    pub(super) path: Option<PathBuf>,
    /// What is loaded in the place of the file.
    pub(super) bytes: Option<Cow<'a, [u8]>>,
    /// What is loaded in the place of the files of its external data, by their names.
    pub(super) files: HashMap<String, Vec<u8>>,
    /// Absolute.
    pub(super) seal: Option<PathBuf>,
    /// What the seal has found, for the log.
    pub(super) notes: Vec<String>,
}

fn absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).map_err(|error| Error::file(path, error))
}

impl<'a> Model<'a> {
    /// A model's file, which is checked against a seal if there is one.
    pub fn file(path: &Path, seal: Option<&Path>) -> Result<Self> {
        let path = absolute(path)?;
        let model = Self { path: Some(path.clone()), ..Self::default() };
        match seal {
            Some(seal) => model.repaired(&path, seal),
            None => Ok(model),
        }
    }

    /// The same for the bytes of such a file.
    pub fn bytes(bytes: &'a [u8], seal: Option<&Path>) -> Result<Self> {
        let model = Self { bytes: Some(bytes.into()), ..Self::default() };
        let Some(seal) = seal else { return Ok(model) };
        let copy = ScratchFile::new()?;
        (&copy.file).write_all(bytes).map_err(|error| Error::file(&copy.path, error))?;
        model.repaired(&copy.path, seal)
    }

    /// False if the engine must not be given the original, since a seal has found damage in it.
    pub fn is_intact(&self) -> bool {
        !matches!(self.bytes, Some(Cow::Owned(_)))
    }

    fn repaired(mut self, model: &Path, seal: &Path) -> Result<Self> {
        let seal = absolute(seal)?;
        let seal = if seal.is_dir() { sidecar::find(&seal)? } else { seal };
        let shown = self.path.clone().unwrap_or_else(|| "the given bytes".into());
        let foreign = || {
            let (seal, model) = (seal.display(), shown.display());
            Error::Invalid(printable(&format!("{seal} is a seal of another model than {model}")))
        };
        let whole_folder = seal.parent().filter(|folder| seal == sidecar::path_for_all(folder));
        let folder = model.parent().ok_or_else(foreign)?;
        let name = model.strip_prefix(whole_folder.unwrap_or(folder)).map_err(|_| foreign())?;
        let sealed = Sealed::open(whole_folder.unwrap_or(model), &seal, true)?;
        let verdict = sealed.verify(&|_| ())?;
        if sealed.new.iter().any(|new| name == Path::new(new))
            || verdict.lost_bytes() > sealed.len() / 2
        {
            return Err(foreign());
        }
        let lost = verdict.differences.iter().filter(|found| found.wrong_bytes.is_none());
        let lost: Vec<_> =
            lost.map(|d| Damage { tensor: d.file.clone(), offset: d.offset, len: d.len }).collect();
        if !lost.is_empty() {
            return Err(IntegrityError::new(Cause::BeyondRepair, lost).into());
        }

        if sealed.seal_is_damaged() {
            self.notes
                .push(Error::file(&seal, "the seal is damaged, but still usable").to_string());
        }
        if !verdict.differences.is_empty() {
            let wrong: usize =
                verdict.differences.iter().filter_map(|found| found.wrong_bytes).sum();
            let note = format!(
                "{} on disk, so a repaired copy was loaded; `bitmend verify --repair` restores the \
                 file",
                counted(wrong, "wrong byte")
            );
            self.notes.push(Error::file(&shown, note).to_string());
            let restore = |path: &Path| sealed.restored(&verdict, path)?.ok_or_else(foreign);
            let bytes = restore(model)?;
            for file in read_original(&bytes).files {
                self.files.insert(file.clone(), restore(&folder.join(file))?);
            }
            self.bytes = Some(bytes.into());
        }
        self.seal = Some(seal);
        Ok(self)
    }
}
