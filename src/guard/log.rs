//! What the guard remembers of its repairs, and what it logs about them. All of it is bounded, so
//! that failing memory can fill neither the heap nor the disk.

use std::collections::{BTreeMap, HashSet, VecDeque};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::{Duration, Instant, SystemTime};

use crate::log::Line;
use crate::report::{Damage, Event, Report, Tier, list_damage};
use crate::support::text::{counted, printable};

/// The events in the history.
const HISTORY: usize = 256;
/// At least this many repaired elements are remembered, and at most twice as many. It is what a hash
/// table of 512 slots holds, which keeps ResNet-50's guard within 1.5% of its weights.
const REMEMBERED: usize = 448;
/// Each kind of line may come this many times in a row, and then once in each `LINE_PERIOD`.
const BURST: u32 = 10;
const LINE_PERIOD: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Log {
    pub history: VecDeque<(SystemTime, Event)>,
    /// Hashes of the elements repaired lately, and of those before them.
    repaired: [HashSet<u64>; 2],
    /// The damage that was last logged, which every forward finds again.
    standing: Vec<Damage>,
    /// Each kind has a limit of its own, so that a flood of repairs hides nothing worse.
    limits: BTreeMap<&'static str, Limit>,
}

impl Log {
    /// Takes in the report of a scan that was allowed to repair, marks its recurring events, and
    /// returns what is to be logged.
    pub fn note(&mut self, report: &mut Report, advice: &str) -> Vec<Line> {
        if report.clean {
            return Vec::new();
        }
        // All are looked up first: a large fault would push its own last visit out of memory.
        for event in &mut report.events {
            event.recurring = self.repaired.iter().any(|set| set.contains(&place(event)));
        }
        for event in &report.events {
            if self.repaired[0].len() == REMEMBERED {
                self.repaired.swap(0, 1);
                self.repaired[0].clear();
            }
            self.repaired[0].insert(place(event));
        }
        let latest = &report.events[report.events.len().saturating_sub(HISTORY)..];
        self.history.drain(..(self.history.len() + latest.len()).saturating_sub(HISTORY));
        self.history.extend(latest.iter().map(|event| (SystemTime::now(), event.clone())));

        let mut lines = Vec::new();
        if !report.events.is_empty() || report.check_data > 0 {
            lines.extend(self.pass("repair", || repairs(report)));
        }
        if let Some(event) = report.events.iter().find(|event| event.recurring) {
            lines.extend(self.pass("recurring", || {
                format!(
                    "recurring fault: {} failed again after its repair; this is likely to be a \
                     defect, so retire that memory",
                    element(event)
                )
            }));
        }
        if !report.damaged.is_empty() && report.damaged != self.standing {
            lines.extend(self.pass("unrecoverable", || {
                format!("cannot repair {}; {advice}", list_damage(&report.damaged))
            }));
        }
        self.standing.clone_from(&report.damaged);
        lines
    }

    /// Any other line, unless its kind has come too often.
    pub fn admit(&mut self, Line { kind, text }: Line) -> Option<Line> {
        self.pass(kind, || text)
    }

    fn pass(&mut self, kind: &'static str, text: impl FnOnce() -> String) -> Option<Line> {
        self.limits.entry(kind).or_default().pass(Instant::now(), kind, text)
    }

    /// The weights are new, so any damage is logged again.
    pub fn forget_standing_damage(&mut self) {
        self.standing.clear();
    }
}

fn place(event: &Event) -> u64 {
    let mut hasher = DefaultHasher::new();
    (&event.tensor, event.index).hash(&mut hasher);
    hasher.finish()
}

fn element(event: &Event) -> String {
    format!("{}[{}]", printable(&event.tensor), event.index)
}

fn repairs(report: &Report) -> String {
    let Some(first @ Event { old_bits, new_bits, tier, .. }) = report.events.first() else {
        return format!(
            "repaired the guard's check data in {}",
            counted(report.check_data, "place")
        );
    };
    let how = tier.map_or(String::new(), |tier| format!(" by the {tier} tier"));
    let text = format!("repaired {}{how}, from {old_bits:#x} to {new_bits:#x}", element(first));
    // Under `exact` the report counts every element of a lost tile as approximate.
    let approximate = match report.damaged.is_empty() {
        true => report.approximate,
        false => report.events.iter().filter(|e| e.tier == Some(Tier::Exponent)).count() as u64,
    };
    match report.repaired + approximate {
        ..=1 => text,
        _ => format!(
            "{text}; in all, {} exactly and {approximate} approximately",
            counted(report.repaired, "element")
        ),
    }
}

/// A token bucket that counts what it holds back.
#[derive(Default)]
struct Limit {
    /// When the bucket will be full again.
    full_at: Option<Instant>,
    held_back: u64,
}

impl Limit {
    fn pass(
        &mut self,
        now: Instant,
        kind: &'static str,
        text: impl FnOnce() -> String,
    ) -> Option<Line> {
        let full_at = self.full_at.map_or(now, |at| at.max(now)) + LINE_PERIOD;
        if full_at > now + BURST * LINE_PERIOD {
            self.held_back += 1;
            return None;
        }
        self.full_at = Some(full_at);
        let text = match std::mem::take(&mut self.held_back) {
            0 => text(),
            count => {
                format!("{} ({} of this kind not logged)", text(), counted(count, "earlier line"))
            }
        };
        Some(Line::new(kind, text))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn after_a_burst_one_line_passes_in_each_period_and_counts_the_others() {
        let (mut limit, start) = (Limit::default(), Instant::now());
        let mut at = |seconds| {
            let line = limit.pass(start + Duration::from_secs(seconds), "repair", || "x".into());
            line.map(|line| line.text)
        };
        assert_eq!((0..15).filter_map(|_| at(0)).count(), 10);
        assert_eq!(at(9), None);
        assert_eq!(at(10).unwrap(), "x (6 earlier lines of this kind not logged)");
        assert_eq!(at(10), None);
        assert_eq!((0..15).filter_map(|_| at(1000)).count(), 10);
    }
}
