//! What a back end found in one scan, in terms of spans and tiles rather than names.

use std::collections::BTreeMap;

use crate::report::{Report, Tier};

/// Damaged tiles, each with the digest that it has now (0 under policy `zscore`).
pub(crate) type Lost = BTreeMap<usize, u64>;

/// One wrong element.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Change {
    pub span: usize,
    /// Bytes from the start of the span.
    pub offset: usize,
    pub old: u64,
    pub new: u64,
    /// `None` if `new` was not written.
    pub tier: Option<Tier>,
}

#[derive(Debug, Default)]
pub(crate) struct Findings {
    /// The first [`Report::MAX_EVENTS`] wrong elements.
    pub changes: Vec<Change>,
    /// Elements written bit for bit.
    pub repaired: u64,
    /// Elements written by the exponent repair.
    pub approximate: u64,
    /// Descriptors, parity tiles and tiles' check data that were found damaged.
    pub check_data: u64,
    pub lost: Lost,
}

impl Findings {
    pub fn record(&mut self, change: Change) {
        match change.tier {
            Some(Tier::Code | Tier::Parity | Tier::Backup) => self.repaired += 1,
            Some(Tier::Exponent) => self.approximate += 1,
            None => {}
        }
        self.note([change]);
    }

    /// Keeps changes that are counted elsewhere, while there is room.
    pub fn note(&mut self, changes: impl IntoIterator<Item = Change>) {
        let room = Report::MAX_EVENTS - self.changes.len();
        self.changes.extend(changes.into_iter().take(room));
    }

    pub fn is_clean(&self) -> bool {
        self.changes.is_empty()
            && self.lost.is_empty()
            && self.repaired | self.approximate | self.check_data == 0
    }
}
