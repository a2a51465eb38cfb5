//! What the guard tells its user: the report of a scan, the running totals, and its coverage.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use serde::Serialize;

use crate::dtype::DType;
use crate::region::Region;
use crate::text::printable;

/// What one scan found and did.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Report {
    /// True if nothing was wrong, in the weights or in the guard's check data.
    pub clean: bool,
    /// Elements restored bit for bit.
    pub repaired: u64,
    /// Elements that may differ from the sealed ones, although the forward goes ahead. Under
    /// `zscore`, those that this scan rewrote; under `exact`, all those in `damaged`.
    pub approximate: u64,
    /// Entries of the guard's own check data that were found damaged.
    pub check_data: u64,
    /// One event for each wrong element, up to [`Report::MAX_EVENTS`]. The counts have no limit.
    pub events: Vec<Event>,
    /// Damage that is still there, and whose wrong elements are not known.
    pub damaged: Vec<Damage>,
}

impl Report {
    /// The most events that one scan keeps for each device.
    pub const MAX_EVENTS: usize = 65_536;

    pub(crate) const CLEAN: Self = Self {
        clean: true,
        repaired: 0,
        approximate: 0,
        check_data: 0,
        events: Vec::new(),
        damaged: Vec::new(),
    };

    /// Adds what another device found.
    pub(crate) fn absorb(&mut self, other: Self) {
        self.clean &= other.clean;
        self.repaired += other.repaired;
        self.approximate += other.approximate;
        self.check_data += other.check_data;
        self.events.extend(other.events);
        self.damaged.extend(other.damaged);
    }
}

/// One wrong element.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Event {
    /// The tensor's name; for tied tensors, the first one given.
    pub tensor: String,
    /// The element's index in the flattened tensor, whatever its layout in memory.
    pub index: usize,
    /// The bits as found.
    pub old_bits: u64,
    /// The bits written, or that a repair would write.
    pub new_bits: u64,
    /// |found − median| / MAD; infinite for NaN and Inf, and `None` for integers.
    pub z: Option<f64>,
    /// The tier that repaired it, or `None` if it was left as found.
    pub tier: Option<Tier>,
}

/// A way to repair.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Tier {
    /// The tile's Reed-Solomon code. Bit-exact.
    Code,
    /// The stripe parity. Bit-exact.
    Parity,
    /// A flip of one exponent bit, or else the median. Approximate.
    Exponent,
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Code => "code",
            Self::Parity => "parity",
            Self::Exponent => "exponent",
        })
    }
}

/// A range of a tensor's memory that holds damage.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Damage {
    /// The tensor's name.
    pub tensor: String,
    /// Bytes from the tensor's first element.
    pub offset: usize,
    /// Length in bytes.
    pub len: usize,
}

impl Damage {
    pub(crate) fn new(region: &Region, bytes: Range<usize>) -> Self {
        Self { tensor: region.name.clone(), offset: bytes.start, len: bytes.len() }
    }

    pub(crate) fn whole(region: &Region) -> Self {
        Self::new(region, 0..region.extent().len())
    }
}

impl fmt::Display for Damage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (bytes {}..{})", printable(&self.tensor), self.offset, self.offset + self.len)
    }
}

/// Totals over the guard's life. Resealing keeps them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Stats {
    /// Scans made.
    pub scans: u64,
    /// Elements restored bit for bit.
    pub repaired: u64,
    /// Elements that became approximate; see [`Report::approximate`].
    pub approximate: u64,
    /// Tiles given up. A tile counts again only when it changes again.
    pub unrecoverable: u64,
}

/// What the guard covers, and at what cost in memory.
#[derive(Debug, Clone, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Coverage {
    /// Bytes guarded; memory that tensors share counts once.
    pub protected_bytes: usize,
    /// Bytes of check data and descriptors.
    pub overhead_bytes: usize,
    /// The guarded tensors.
    pub tensors: Vec<TensorCoverage>,
    /// The tensors not guarded, each with the reason.
    pub skipped: BTreeMap<String, String>,
    /// The tensors that already looked flipped when they were sealed, each with the reason.
    pub suspects: BTreeMap<String, String>,
}

/// One guarded tensor.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct TensorCoverage {
    /// Its name.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// The number of its elements.
    pub count: usize,
    /// The lower median of its finite values when sealed; `None` for integers or if it had none.
    /// Overlapping tensors share the statistics of the memory that they cover together.
    pub median: Option<f64>,
    /// The lower median of their distances from `median`, rounded to `dtype`.
    pub mad: Option<f64>,
}
