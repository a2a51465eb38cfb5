//! Loads a model as its seal says it should be.
//!
//! The engine's weights are fused and reordered, so they cannot be compared with the seal of a
//! file. The files are checked instead, and if they are damaged a repaired copy is loaded.

use std::path::Path;

use super::{Engine, Options};
use crate::checkpoint::sidecar::{self, verify::Sealed};
use crate::error::{Cause, Error, IntegrityError, Result};
use crate::report::Damage;
use crate::support::text::{counted, printable};

/// Returns the engine, and lines for the log.
pub(super) fn load(
    model: &Path,
    seal: Option<&Path>,
    options: &Options,
) -> Result<(Engine, Vec<String>)> {
    let Some(seal) = seal else { return Ok((Engine::new(model, options)?, Vec::new())) };
    let absolute = |path: &Path| std::path::absolute(path).map_err(|e| Error::file(path, e));
    let (model, seal) = (absolute(model)?, absolute(seal)?);
    let seal = if seal.is_dir() { sidecar::find(&seal)? } else { seal };
    let (mut engine, notes) = repair_and_load(&model, &seal, options)?;
    engine.sealed = Some((model, seal));
    Ok((engine, notes))
}

fn repair_and_load(model: &Path, seal: &Path, options: &Options) -> Result<(Engine, Vec<String>)> {
    let foreign = || {
        let (seal, model) = (seal.display(), model.display());
        Error::Invalid(printable(&format!("{seal} is a seal of another model than {model}")))
    };
    let whole_folder = seal.parent().filter(|folder| seal == sidecar::path_for_all(folder));
    let folder = whole_folder.or(model.parent()).ok_or_else(foreign)?;
    let name = model.strip_prefix(folder).map_err(|_| foreign())?;
    let sealed = Sealed::open(whole_folder.unwrap_or(model), seal, true)?;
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

    let mut notes = Vec::new();
    if sealed.seal_is_damaged() {
        notes.push(Error::file(seal, "the seal is damaged, but still usable").to_string());
    }
    if verdict.differences.is_empty() {
        return Ok((Engine::new(model, options)?, notes));
    }
    let wrong: usize = verdict.differences.iter().filter_map(|found| found.wrong_bytes).sum();
    let note = format!(
        "{} on disk, so a repaired copy was loaded; `bitmend verify --repair` restores the file",
        counted(wrong, "wrong byte")
    );
    notes.push(Error::file(model, note).to_string());
    let place = tempfile::tempdir().map_err(|error| Error::file(std::env::temp_dir(), error))?;
    let copy = place.path().join(name.file_name().unwrap_or_default());
    sealed.restore(&verdict, sealed.outputs(&copy, false)?, &|_| ())?;
    let copy = if copy.is_dir() { copy.join(name) } else { copy };
    Ok((Engine::new(&copy, options)?, notes))
}
