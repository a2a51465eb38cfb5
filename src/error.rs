//! The crate's errors. Each is one line that says what is wrong, where, and what to do next.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::report::{Damage, list_damage};
use crate::support::text::printable;

/// The result of a fallible Bitmend call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Anything that can go wrong.
#[derive(Debug, Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The weights are damaged, and no answer computed from them can be trusted.
    #[error(transparent)]
    Integrity(#[from] IntegrityError),
    /// A tensor was updated without telling the guard.
    #[error(transparent)]
    WeightsChanged(#[from] WeightsChanged),
    /// An option, a region, a fault or a call is not valid.
    #[error("{0}")]
    Invalid(String),
    /// A device is absent, or its driver failed.
    #[error("{0}")]
    Device(String),
    /// A file cannot be read, written or understood.
    #[error("{}: {reason}", printable(&path.to_string_lossy()))]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The call cannot be made now, as when it would have to wait for its own thread.
    #[error("{0}")]
    Busy(String),
    /// The model itself failed.
    #[error("{0}")]
    Model(String),
}

impl Error {
    pub(crate) fn file(path: impl AsRef<Path>, reason: impl fmt::Display) -> Self {
        Self::File { path: path.as_ref().to_owned(), reason: printable(&reason.to_string()) }
    }
}

/// Damage that was not repaired before the weights were needed.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub struct IntegrityError {
    /// Where the damage is.
    pub damaged: Vec<Damage>,
    /// True if the damage has been dealt with since, so that only this forward's answer must be
    /// thrown away. Run the forward again.
    pub retryable: bool,
    pub(crate) cause: Cause,
    /// Why the backup was of no help, if there is one.
    pub(crate) backup: Option<String>,
}

/// Why damage became an error.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Cause {
    BeyondRepair,
    ReadOnly,
    /// All three copies of a descriptor or of the seed are gone, so no weight can be checked.
    TablesLost,
    /// A GPU ran the forward before the host could apply tiers 2 and 3.
    Overtaken,
    /// `recheck` found that the weights changed while the forward ran.
    Disturbed,
    /// Bits that were repaired ahead of a forward were wrong again after it.
    Relapsed,
    /// That keeps happening.
    Stuck,
    /// Changes that are neither clearly an update nor clearly a fault.
    Doubtful,
}

impl IntegrityError {
    pub(crate) fn new(cause: Cause, damaged: Vec<Damage>) -> Self {
        let retryable = matches!(cause, Cause::Overtaken | Cause::Disturbed | Cause::Relapsed);
        Self { damaged, retryable, cause, backup: None }
    }
}

impl fmt::Display for IntegrityError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.cause {
            Cause::BeyondRepair => "damage beyond repair in ",
            Cause::ReadOnly => "damage in read-only memory, which cannot be repaired, in ",
            Cause::TablesLost => "the guard's own tables are destroyed, so it cannot vouch for ",
            Cause::Overtaken if self.damaged.is_empty() => "this forward may have run on damage",
            Cause::Overtaken => "this forward ran on damage in ",
            Cause::Disturbed => "recheck found that the weights changed during this forward",
            Cause::Relapsed if self.damaged.is_empty() => "a repair did not hold",
            Cause::Relapsed => "a repair did not hold in ",
            Cause::Doubtful => "changes that may be damage or an update, and were left alone, in ",
            Cause::Stuck => "memory is stuck, so that no repair holds, in ",
        })?;
        f.write_str(&list_damage(&self.damaged))?;
        if let Some(why) = &self.backup {
            write!(f, ", and the backup cannot supply it ({why})")?;
        }
        match self.cause {
            Cause::Relapsed => return f.write_str("; run the forward again"),
            Cause::Stuck => {
                return f.write_str("; set retire=True, or load the model into other memory");
            }
            _ => {}
        }
        f.write_str(if self.retryable {
            "; the guard has since dealt with it, so run the forward again"
        } else {
            "; reload the weights"
        })?;
        f.write_str(". A change made on purpose belongs inside updating()")
    }
}

/// An update that nobody declared to the guard.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error(
    "{} {change} since it was sealed; keep the change with reseal(), or make it inside \
     updating(). To test the guard, use inject or on_update=\"repair\"",
    printable(tensor)
)]
#[non_exhaustive]
pub struct WeightsChanged {
    /// The first tensor found changed.
    pub tensor: String,
    change: String,
}

impl WeightsChanged {
    /// For adapters: `change` completes a sentence about `tensor`, such as "has moved".
    pub fn new(tensor: impl Into<String>, change: impl Into<String>) -> Self {
        Self { tensor: tensor.into(), change: change.into() }
    }
}
