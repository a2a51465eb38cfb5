//! What becomes of changes that the engine has recorded, and that nobody has declared.

use std::sync::atomic::Ordering::SeqCst;

use super::adapter::{OwnWrites, Weights};
use super::listing::{Change, Kind, Listing, names};
use super::watcher::Watcher;
use crate::config::{OnUpdate, Policy};
use crate::error::{Error, Result, WeightsChanged};
use crate::log::Line;
use crate::seal::{Claim, Occasion};
use crate::support::text::printable;

/// When the records are compared.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Moment {
    /// Ahead of a forward or a scan.
    Before,
    /// The same, where no weight may be written.
    Looking,
    /// After a forward. `alone` says that no other thread can have written during it.
    After { alone: bool },
}

/// Whether the guard may go on to scan.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Settled {
    /// Nothing had changed.
    Same,
    /// The guard has caught up.
    Followed,
    /// The changes may be those of a forward that is running. Ask again once none is.
    NotYet,
}

impl Change {
    pub fn refusal(&self) -> WeightsChanged {
        WeightsChanged::new(&self.name, self.kind.text())
    }
}

impl Watcher {
    /// The weights as they are now and how they have changed, unless the quick test sees no change.
    /// A write that has changed no byte does not count.
    pub fn survey(
        &self,
        listing: &Listing,
        is_after: bool,
    ) -> Result<Option<(Weights, Vec<Change>)>> {
        if listing.is_current() {
            return Ok(None);
        }
        let now = self.adapter.weights()?;
        let mut changes = self.changes(listing, &now);
        let in_place: Vec<_> =
            changes.iter().filter(|c| c.in_place).map(|c| c.name.clone()).collect();
        if !in_place.is_empty() && listing.is_whole() {
            let streams = self.streams(listing, is_after);
            let idle = self.notes.lock().idle.clone();
            let same = self
                .call(|guard| guard.unchanged(&in_place, &streams, &|name| idle.contains(name)))?;
            changes.retain(|change| !(change.in_place && same.contains(&change.name)));
            self.notes.lock().idle.extend(same.into_iter().filter(|name| in_place.contains(name)));
        }
        Ok(Some((now, changes)))
    }

    /// Brings the seal up to date with the records, as far as the rules and `on_update` allow.
    /// `is_quiet` says that no other forward is running, or will start.
    pub fn settle(&self, moment: Moment, is_quiet: bool) -> Result<Settled> {
        let settled = self.follow(moment, is_quiet);
        if let Err(Error::WeightsChanged(change)) = &settled {
            self.notes.lock().refused = Some(change.clone().into());
        }
        settled
    }

    fn follow(&self, moment: Moment, is_quiet: bool) -> Result<Settled> {
        let listing = self.held_listing()?;
        let is_after = matches!(moment, Moment::After { .. });
        let survey = self.survey(&listing, is_after)?;
        if is_after {
            self.confirm_provisional(survey.as_ref().map_or(&[], |(_, changes)| changes));
        }
        if let Some(change) = self.notes.lock().unagreed.clone() {
            return Err(change.into());
        }
        let Some((now, changes)) = survey else { return Ok(Settled::Same) };
        if changes.is_empty() {
            self.relist(now);
            return Ok(Settled::Same);
        }
        let is_running = is_after || !is_quiet && self.running.load(SeqCst) > 0;
        let foreign = changes.iter().find(|change| !is_running || !self.is_own(change, moment));
        match (foreign, self.config().on_update) {
            (None, _) => self.take_own(&listing, now, changes, moment)?,
            (Some(_), _) if is_running && !is_after => return Ok(Settled::NotYet),
            (Some(change), OnUpdate::Error) => return Err(change.refusal().into()),
            (Some(_), OnUpdate::Reseal) => {
                self.take(&listing, now, &changes, moment, Occasion::Update)?
            }
            (Some(_), OnUpdate::Repair) => self.revert(&listing, now, &changes, moment)?,
        }
        Ok(Settled::Followed)
    }

    /// Whether a change that was made during a forward counts as that forward's.
    fn is_own(&self, change: &Change, moment: Moment) -> bool {
        match change.own_writes {
            _ if change.kind == Kind::Stepped => false,
            OwnWrites::Never => false,
            OwnWrites::Expected => true,
            OwnWrites::Possible => {
                self.notes.lock().own.contains(&change.name)
                    || moment == Moment::After { alone: true }
                    // If the next forward does not do it again, it is refused then.
                    || moment == Moment::After { alone: false }
                        && self.config().on_update == OnUpdate::Error
                        && change.kind == Kind::Written
                        && self.notes.lock().unagreed.is_none()
            }
        }
    }

    fn confirm_provisional(&self, changes: &[Change]) {
        let mut notes = self.notes.lock();
        for earlier in std::mem::take(&mut notes.provisional) {
            if changes.iter().any(|change| change.name == earlier.name)
                || notes.idle.contains(&earlier.name)
            {
                notes.own.insert(earlier.name);
            } else {
                notes.refused = Some(earlier.refusal().into());
                notes.unagreed = Some(earlier.refusal());
            }
        }
    }

    fn take_own(
        &self,
        listing: &Listing,
        now: Weights,
        changes: Vec<Change>,
        moment: Moment,
    ) -> Result<()> {
        self.take(listing, now, &changes, moment, Occasion::OwnWrite)?;
        let mut notes = self.notes.lock();
        let mut news = Vec::new();
        for change in changes {
            if notes.own.contains(&change.name) {
                continue;
            }
            news.push(printable(&change.name));
            if change.own_writes == OwnWrites::Possible
                && moment == (Moment::After { alone: false })
            {
                notes.provisional.push(change);
            } else {
                notes.own.insert(change.name);
            }
        }
        drop(notes);
        if let Some(first) = news.first() {
            let more = if news.len() > 1 {
                format!(" and {} more", news.len() - 1)
            } else {
                String::new()
            };
            let text =
                format!("the model writes to {first}{more} in its forward; the guard follows that");
            self.log(Line::new("own-write", text));
        }
        Ok(())
    }

    /// Seals the tensors that have changed, and goes on guarding the others.
    fn take(
        &self,
        listing: &Listing,
        now: Weights,
        changes: &[Change],
        moment: Moment,
        occasion: Occasion,
    ) -> Result<()> {
        // The parity can rebuild a tile only until it is computed again. After a forward, the
        // other tensors have just been scanned.
        let mut also = Vec::new();
        if moment == Moment::Before && listing.is_whole() {
            also = self.repair_others(names(changes))?;
            let moved =
                changes.iter().filter(|change| !change.in_place && change.kind != Kind::Joined);
            let moved: Vec<_> = moved.map(|change| change.name.clone()).collect();
            if occasion == Occasion::Update
                && self.config().policy == Policy::Exact
                && !moved.is_empty()
            {
                self.call(|guard| guard.give_up_faults(&moved))?;
            }
            also.retain(|_| self.config().on_update == OnUpdate::Reseal);
        }
        self.adopt(now, &also, Claim::Untouched, occasion).map(drop)
    }

    /// Leaves the changes for the scan to undo, and points tensors back at their sealed memory.
    fn revert(
        &self,
        listing: &Listing,
        now: Weights,
        changes: &[Change],
        moment: Moment,
    ) -> Result<()> {
        let moved: Vec<_> = changes.iter().filter(|change| !change.in_place).collect();
        let Some((first, hold)) = moved.first().zip(listing.hold.as_ref()) else {
            self.relist(now);
            return Ok(());
        };
        let freed = hold.freed();
        let is_hopeless = |change: &&&Change| {
            moment == Moment::Looking
                || matches!(change.kind, Kind::Removed | Kind::Joined)
                || freed.contains(&change.name)
        };
        if let Some(change) = moved.iter().find(is_hopeless) {
            return Err(change.refusal().into());
        }
        for change in &moved {
            if !hold.restore(&change.name)? {
                return Err(change.refusal().into());
            }
        }
        let now = self.adapter.weights()?;
        if let Some(change) = self.changes(listing, &now).iter().find(|change| !change.in_place) {
            return Err(change.refusal().into());
        }
        self.relist(now);
        self.epoch.fetch_add(1, SeqCst);
        let (name, what) = (printable(&first.name), first.kind.text());
        let text = format!("'{name}' {what}; on_update='repair' put the sealed values back");
        self.log(Line::new("restored", text));
        Ok(())
    }
}
