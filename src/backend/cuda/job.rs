//! What the host and the kernels tell each other. `kernels/job.cuh` declares the same structs, and
//! explains their fields.
//!
//! One allocation holds a device's check data and, after it, the kernels' working memory:
//!
//! ```text
//! tables | status | lost | dirty | turns | known | hints | event log | scratch
//! ```
//!
//! The five arrays have an item for each tile. The scratch serves one call of the host at a time:
//! the stripe of a rebuild, a radix select, or the status, notes and log of a scan that only looks.

use std::ffi::CStr;

use bytemuck::{Pod, Zeroable};

use crate::backend::findings::Change;
use crate::backend::tables::{COPIES, Format};
use crate::backend::{Exposure, Layout};
use crate::report::{Report, Tier};
use crate::stats::Bounds;

pub(super) const THREADS: u32 = 256;
/// The size of a `Selection`, which only kernels read.
pub(super) const SELECTION_BYTES: usize = 8 * (3 + 256);
/// Even a tiny model's log has room for the events of several scans.
const MIN_LOG: usize = 1024;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Kernel {
    ScanExact,
    ScanZScore,
    BareRead,
    Repair,
    Seal,
    Stripes,
    Rebuild,
    Approximate,
    Tally,
    CountDigits,
    PickDigits,
    LargestInside,
    Gather,
    Scatter,
    BeforeForward,
    AfterForward,
}

impl Kernel {
    pub const NAMES: [&CStr; 16] = [
        c"scan_exact",
        c"scan_zscore",
        c"bare_read",
        c"repair",
        c"seal",
        c"stripes",
        c"rebuild",
        c"approximate",
        c"tally",
        c"count_digits",
        c"pick_digits",
        c"largest_inside",
        c"gather",
        c"scatter",
        c"before_forward",
        c"after_forward",
    ];
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Job {
    pub base: u64,
    pub control: u64,
    pub token: u64,
    pub spans: u64,
    pub weight_tiles: u64,
    pub parity_bytes: u64,
    pub record_words: u64,
    pub digests: u64,
    pub records: [u64; COPIES],
    pub codes: u64,
    pub status: u64,
    pub lost: u64,
    pub dirty: u64,
    pub turns: u64,
    pub known: u64,
    pub hints: u64,
    pub log: u64,
    pub log_capacity: u64,
    pub verdict: u64,
    pub first_tile: u64,
    pub end_tile: u64,
    pub repair: u64,
    pub scratch: u64,
    pub groups: u64,
    pub step: u64,
    pub bounds: [u64; Bounds::WORDS],
}

impl Job {
    /// A scan of all tiles that repairs, less its addresses.
    pub fn new(layout: &Layout, format: &Format) -> Self {
        let (status, tiles) = (format.words as u64, format.tiles as u64);
        let lost = status + size_of::<Status>() as u64 / 8;
        let dirty = lost + tiles;
        let turns = dirty + tiles.div_ceil(2);
        let known = turns + tiles.div_ceil(2);
        let hints = known + tiles;
        let elements = (layout.spans.iter())
            .map(|span| span.addresses.len() / layout.groups[span.group].dtype.size());
        Self {
            spans: format.spans as u64,
            weight_tiles: layout.tiles as u64,
            parity_bytes: format.parity_bytes as u64,
            record_words: format.record_words as u64,
            digests: format.digests as u64,
            records: format.records.map(|word| word as u64),
            codes: format.codes as u64,
            status,
            lost,
            dirty,
            turns,
            known,
            hints,
            log: hints + tiles.div_ceil(2),
            log_capacity: elements
                .sum::<usize>()
                .clamp(MIN_LOG, Report::MAX_EVENTS)
                .next_power_of_two() as u64,
            end_tile: tiles,
            repair: 1,
            ..Self::default()
        }
    }

    /// The word after the log, where the scratch starts.
    pub fn end(&self) -> u64 {
        self.log + self.log_capacity * size_of::<Entry>() as u64 / 8
    }

    /// The same scan, made to write nothing but the scratch. Its status and its notes on tiles end
    /// where its log starts.
    pub fn only_looking(self) -> Self {
        let moved = |word| word - self.status + self.end();
        let [status, lost, dirty, log] =
            [self.status, self.lost, self.dirty, self.turns].map(moved);
        Self { status, lost, dirty, log, repair: 0, ..self }
    }

    /// The address of a word of the allocation.
    pub fn address(&self, word: u64) -> u64 {
        self.base + 8 * word
    }

    pub fn on_tiles(self, tiles: std::ops::Range<usize>) -> Self {
        Self { first_tile: tiles.start as u64, end_tile: tiles.end as u64, ..self }
    }
}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Status {
    pub repaired: u64,
    pub approximate: u64,
    pub check_data: u64,
    pub logged: u64,
    pub written: u64,
    pub failures: u64,
    pub recovered: u64,
    pub broken: u64,
    pub weights_lost_or_recovered: u64,
    pub marks: u64,
    pub log_start: u64,
    pub never_written: u64,
    pub answer: u64,
}

// SAFETY: it is nothing but integers of one size.
unsafe impl Zeroable for Status {}
// SAFETY: as above.
unsafe impl Pod for Status {}

#[repr(C)]
#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Verdict {
    pub news: u64,
    pub known_damage: u64,
    pub new_damage: u64,
    pub broken: u64,
    pub changed: u64,
    pub unscanned: u64,
    pub note: u64,
}

impl Verdict {
    pub fn exposure(&self) -> Exposure {
        if self.broken != 0 {
            Exposure::TablesLost
        } else if self.unscanned != 0 {
            Exposure::Unscanned
        } else if self.new_damage != 0 {
            Exposure::NewDamage
        } else if self.changed != 0 {
            Exposure::Changed
        } else if self.known_damage != 0 {
            Exposure::KnownDamage
        } else {
            Exposure::None
        }
    }
}

#[repr(C)]
#[derive(Debug, Clone, Copy)]
pub(super) struct Element {
    pub address: u64,
    pub width: u64,
    pub bits: u64,
}

/// The tile, offset and tier of a wrong element, its old bits, and its new ones.
pub(super) type Entry = [u64; 3];

/// The change that a log entry stands for. The log is not guarded, so an entry may be nonsense.
pub(super) fn change(layout: &Layout, [place, old, new]: Entry) -> Option<Change> {
    let (tile, offset) = ((place >> 32) as usize, (place as u32 >> 8) as usize);
    let tiers = [None, Some(Tier::Code), Some(Tier::Parity), Some(Tier::Exponent)];
    let tier = *tiers.get(usize::from(place as u8))?;
    let (span, addresses) = (tile < layout.tiles).then(|| layout.tile(tile))?;
    (offset < addresses.len()).then(|| Change {
        span: layout.spans.partition_point(|span| span.first_tile <= tile) - 1,
        offset: addresses.start - span.addresses.start + offset,
        old,
        new,
        tier,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_ptx_has_each_kernel_and_each_takes_one_job() {
        let ptx = include_str!("../../../kernels/bitmend.ptx");
        assert_eq!(ptx.matches(".entry ").count(), Kernel::NAMES.len());
        for name in Kernel::NAMES.map(|name| name.to_str().unwrap()) {
            let size = size_of::<Job>();
            let head = format!(".entry {name}(\n\t.param .align 8 .b8 {name}_param_0[{size}]\n)");
            assert!(ptx.contains(&head), "{head}");
        }
    }
}
