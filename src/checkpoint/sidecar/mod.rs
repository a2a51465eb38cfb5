//! The seal of a checkpoint, kept in a file beside it. `docs/seal-format.md` is its specification.
//!
//! The files are cut into spans at the edges of their tensors. Spans have the guard's tile code
//! and stripe parity, or are kept verbatim where that is smaller. A tensor in memory can be put
//! back into the order of its span, so one set of check data serves both files and loaded models.

mod check;
mod container;
mod index;
pub(crate) mod load;
mod plan;
pub(crate) mod verify;
mod write;

use std::path::{Path, PathBuf};

pub(super) use self::container::MAGIC;
pub(crate) use self::write::write;
use super::shards;
use crate::error::Result;

const ENDING: &str = ".bitmend";

/// Where the seal of the checkpoint at `path` goes by default: beside its file or its index.
pub(crate) fn path_for(path: &Path) -> Result<PathBuf> {
    let mut name = shards::locate(path)?.swap_remove(0).into_os_string();
    name.push(ENDING);
    Ok(name.into())
}

/// The seal that `path` stands for: [`path_for`] it, or else the only one in that folder.
pub(crate) fn find(path: &Path) -> Result<PathBuf> {
    let usual = path_for(path);
    if path.is_dir()
        && !usual.as_ref().is_ok_and(|seal| seal.exists())
        && let [only] = &shards::list(path, ENDING)?[..]
    {
        return Ok(only.clone());
    }
    usual
}

/// Reads `input` as a seal, and as the index of a seal, and checks itself against what opens.
pub(super) fn fuzz(input: &[u8]) {
    let (tiles, index) = input.split_first().unwrap_or((&0, &[]));
    for bytes in [input, &container::around(usize::from(tiles % 8), index)] {
        if let Ok(seal) = container::Seal::parse(bytes) {
            let _ = check::check(&seal, &|_| Ok(Some(input.into())), &|_| ());
        }
    }
}
