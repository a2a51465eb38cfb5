//! One pass over all devices. For the protocol it has two halves: changes are found, and they are
//! repaired only once the protocol has agreed that they are faults.

use std::time::{Duration, Instant, SystemTime};

use smallvec::SmallVec;

use super::Guard;
use super::forward::{Pending, PerDevice};
use super::judge::{self, Verdict};
use super::scan::{Desk, Extent, Look, Mode, Outcome};
use super::state::State;
use crate::backend::memory::{self, Place};
use crate::backend::{Lost, Ticket};
use crate::config::{Config, OnUpdate, Policy, Statistics};
use crate::device::{Device, Stream};
use crate::error::{Error, Result};
use crate::report::{Damage, Event};

/// What a pass is to cover, and when.
#[derive(Clone, Copy)]
pub(crate) struct Request<'a> {
    pub extent: Extent,
    /// The user's stream on each GPU. Without one, all work on that GPU is waited for.
    pub streams: &'a [Stream],
    /// The scans are queued on those streams, and not waited for.
    pub queued: bool,
    /// Tensors that have been updated, and must not be touched. GPUs are then left out altogether.
    pub leave_out: &'a [String],
    /// False for the scrubber, which waits for none of the user's work.
    pub waits: bool,
    /// It is one of the scans in the totals.
    pub is_counted: bool,
}

impl Request<'_> {
    pub fn now(extent: Extent) -> Self {
        Self { extent, streams: &[], queued: false, leave_out: &[], waits: true, is_counted: true }
    }

    pub fn scrubbing() -> Self {
        Self { waits: false, ..Self::now(Extent::Whole) }
    }
}

pub(crate) enum Pass {
    Made(Pending),
    /// There are new changes. Nothing has been written or queued.
    Found(Found),
}

pub(crate) struct Found {
    looks: SmallVec<[(usize, Look); 1]>,
    generation: u64,
    spent: Duration,
}

impl Found {
    /// True if no dirty tile has changed from one to the other.
    pub fn is_same_as(&self, other: &Self) -> bool {
        self.looks.iter().map(|(_, l)| &l.dirty).eq(other.looks.iter().map(|(_, l)| &l.dirty))
    }
}

/// What the changes in a [`Found`] are.
pub(crate) enum Finding {
    Fault,
    /// These tensors were rewritten on purpose.
    Update(Vec<String>),
    /// An update with damage in it, or damage that looks like one.
    Doubt(Vec<Damage>),
}

impl Guard {
    /// Makes a pass, or its first half. Pass what that returns as `found` for the second.
    pub(crate) fn pass(&self, request: &Request<'_>, found: Option<Found>) -> Result<Pass> {
        let (config, state, start) = (&self.config, self.state(), Instant::now());
        let found = found.filter(|found| found.generation == state.generation);
        let is_agreed = found.is_some();
        let look = |state: &mut State| found.map_or_else(|| state.look(config, request), Ok);
        let (state, mut found) = self.attempt(state, look)?;
        if !is_agreed && state.has_news(&found) {
            found.spent = start.elapsed();
            return Ok(Pass::Found(found));
        }
        let earlier = found.spent;
        let (mut state, (mut outcome, tickets)) =
            self.attempt(state, |state| state.act(config, request, found))?;
        let spent = earlier + start.elapsed();
        if tickets.is_empty() && request.is_counted {
            state.books.stats.time_scan(spent);
        }
        let mut pending = Pending::new(&state, request.streams, tickets, spent);
        self.announce(state, &mut outcome.report);
        pending.report = outcome.verdict()?;
        Ok(Pass::Made(pending))
    }

    /// A pass that takes every change for a fault.
    pub(super) fn pass_unasked(&self, request: &Request<'_>) -> Result<Pending> {
        let mut found = None;
        loop {
            match self.pass(request, found)? {
                Pass::Made(pending) => return Ok(pending),
                Pass::Found(news) => found = Some(news),
            }
        }
    }

    /// How long the changes have to stand still before they are judged; see [`judge::patience`].
    pub(crate) fn patience(&self, found: &Found, has_rivals: bool) -> Result<Duration> {
        let mut longest = Duration::ZERO;
        self.each_look(found, |desk, look| {
            if desk.shard.layout.device == Device::Cpu {
                let news = judge::news(desk.shard, &look.dirty, &desk.ledger.given_up);
                let wait = judge::patience(desk.shard, &news, &desk.ledger.given_up, has_rivals)?;
                longest = longest.max(wait);
            }
            Ok(())
        })?;
        Ok(longest)
    }

    /// True if a tensor holds new values that look like weights, in part or in whole.
    pub(crate) fn may_be_a_write(&self, found: &Found) -> Result<bool> {
        let mut may = false;
        self.each_look(found, |Desk { shard, ledger, .. }, look| {
            let news = judge::news(shard, &look.dirty, &ledger.given_up);
            let patterns = judge::patterns(shard, &news, &ledger.given_up, &[])?;
            may |= patterns.iter().any(|(_, pattern)| pattern.has_new_weights());
            Ok(())
        })?;
        Ok(may)
    }

    pub(crate) fn judge(&self, found: &Found) -> Result<Finding> {
        let (mut updated, mut doubted) = (Vec::new(), Vec::new());
        self.each_look(found, |Desk { shard, ledger, config, .. }, look| {
            let news = judge::news(shard, &look.dirty, &ledger.given_up);
            match judge::judge(shard, &news, &ledger.given_up, &[], config)? {
                Verdict::Fault => {}
                Verdict::Update(groups) => updated.extend(shard.layout.names(groups)),
                Verdict::Doubt(_) => {
                    let tiles = look.dirty.range(..shard.layout.tiles).map(|(&tile, _)| tile);
                    doubted.extend(shard.layout.damage(tiles));
                }
            }
            Ok(())
        })?;
        Ok(match (updated.is_empty(), doubted.is_empty()) {
            (true, true) => Finding::Fault,
            (false, true) => Finding::Update(updated),
            (_, false) => Finding::Doubt(doubted),
        })
    }

    /// Counts all that was found as lost, so that it goes into an update as damage.
    pub(crate) fn give_up(&self, found: &Found) -> Result<()> {
        self.each_look(found, |desk, look| {
            desk.ledger.given_up.extend(&look.dirty);
            Ok(())
        })
    }

    fn each_look(
        &self,
        found: &Found,
        mut visit: impl FnMut(Desk<'_>, &Look) -> Result<()>,
    ) -> Result<()> {
        let mut state = self.state();
        state.active()?;
        let is_current = state.generation == found.generation;
        state.each_shard(&self.config, |number, desk| {
            let look = found.looks.iter().find(|(shard, _)| is_current && *shard == number);
            look.map_or(Ok(()), |(_, look)| visit(desk, look))
        })
    }

    /// True if a GPU has found changes that the next pass will hand over unrepaired.
    pub(crate) fn is_wary(&self) -> bool {
        self.state().ledgers.iter().any(|ledger| ledger.wary)
    }

    /// Which of these tensors hold the very bytes that they held at the last scan. Those that
    /// `may_have_flipped` also count if they differ only by what is certain to be flips.
    pub(crate) fn unchanged(
        &self,
        names: &[String],
        streams: &[Stream],
        may_have_flipped: &dyn Fn(&str) -> bool,
    ) -> Result<Vec<String>> {
        let (mut state, mut same) = (self.state(), Vec::new());
        state.active()?;
        state.each_shard(&self.config, |_, Desk { shard, ledger, config, .. }| {
            let layout = shard.layout.clone();
            let groups = layout.groups_of(|name| names.iter().any(|named| named == name));
            if !groups.is_empty() {
                memory::wait(layout.device, streams)?;
            }
            let dirty = match config.policy {
                Policy::Exact => shard.find_in(groups.iter().copied())?,
                Policy::ZScore => Lost::new(),
            };
            let news = judge::news(shard, &dirty, &ledger.given_up);
            for group in groups {
                let is_same = match news.get(&group) {
                    _ if config.policy == Policy::ZScore => shard.has_its_checksum(group)?,
                    None => true,
                    Some(dirty) => {
                        layout.regions_of(group).any(|region| may_have_flipped(region.name()))
                            && judge::are_flips(shard, dirty)?
                    }
                };
                same.extend(layout.names(is_same.then_some(group)));
            }
            Ok(())
        })?;
        Ok(same)
    }

    /// Undoes repairs that turn out to have met a deliberate write, unless they were of certain flips.
    pub(crate) fn put_back<'a>(&self, events: impl Iterator<Item = &'a Event>) -> Result<()> {
        let mut state = self.state();
        let seal = state.active()?;
        let repair = |event: &Event| {
            let region = seal.regions().find(|region| region.name == event.tensor)?;
            let (address, width) = (region.address_of(event.index), region.dtype.size());
            let Event { old_bits, new_bits, .. } = *event;
            (event.tier.is_some()
                && !super::sample::is_certain_flip(region.dtype, new_bits, old_bits))
            .then_some((Place { device: region.device, address, width }, old_bits, new_bits))
        };
        let repairs: Vec<_> = events.filter_map(repair).collect();
        repairs.iter().for_each(|(place, ..)| state.books.cells.forget(place));
        // SAFETY: the places lie in regions that are sealed, and that were just written.
        unsafe { judge::put_back(repairs) }.map(drop)
    }
}

/// Refuses a capture under an option that needs the host on every forward.
fn vet_capture(desk: &mut Desk<'_>, stream: &Stream) -> Result<()> {
    let refusal = if desk.config.statistics == Statistics::Live {
        "statistics `live` cannot be captured in a CUDA graph; use `sealed`"
    } else if desk.config.recheck {
        "recheck cannot be captured in a CUDA graph; capture a guard without it"
    } else {
        return Ok(());
    };
    if is_capturing(desk, stream)? { Err(Error::Invalid(refusal.into())) } else { Ok(()) }
}

fn is_capturing(desk: &mut Desk<'_>, stream: &Stream) -> Result<bool> {
    // SAFETY: whoever made the `Stream` vouched for it.
    desk.shard.backend.queue().map_or(Ok(false), |q| unsafe { q.is_capturing(stream.handle) })
}

impl Request<'_> {
    fn wait(&self, device: Device) -> Result<()> {
        if self.waits { memory::wait(device, self.streams) } else { Ok(()) }
    }

    /// The stream on which a device's scan is to be queued.
    fn queue_on(&self, device: Device) -> Option<&Stream> {
        self.streams.iter().find(|stream| self.queued && stream.device == device)
    }
}

impl State {
    /// The first half, on the devices that look before they repair.
    fn look(&mut self, config: &Config, request: &Request<'_>) -> Result<Found> {
        self.active()?;
        // A cell that fails again must not wait for its share's turn.
        if config.scan_fraction < 1.0 && self.books.cells.has_wrong_on_host()? {
            self.ledgers.iter_mut().for_each(|ledger| ledger.alarmed = true);
        }
        let mut looks = SmallVec::new();
        self.each_shard(config, |number, mut desk| {
            let layout = desk.shard.layout.clone();
            let is_host = layout.device == Device::Cpu;
            let is_wary = desk.ledger.wary && config.on_update != OnUpdate::Repair;
            if !config.sees_updates || !(is_host || is_wary && request.leave_out.is_empty()) {
                return Ok(());
            } else if let Some(stream) = request.queue_on(layout.device)
                && is_capturing(&mut desk, stream)?
            {
                return Ok(());
            }
            request.wait(layout.device)?;
            let mut look = desk.look(request.extent)?;
            if !request.leave_out.is_empty() {
                let groups = layout.groups_of(|name| request.leave_out.iter().any(|n| n == name));
                for tile in groups.into_iter().flat_map(|group| layout.tiles_of(group)) {
                    look.dirty.remove(&tile);
                    look.left_out.extend(desk.ledger.given_up.get_key_value(&tile));
                }
            }
            looks.push((number, look));
            Ok(())
        })?;
        Ok(Found { looks, generation: self.generation, spent: Duration::ZERO })
    }

    fn has_news(&self, found: &Found) -> bool {
        let shards = self.seal.as_ref().map_or(&[][..], |seal| &seal.shards);
        found.looks.iter().any(|(number, look)| {
            let mut dirty = look.dirty.range(..shards[*number].layout.tiles);
            dirty.any(|(tile, digest)| self.ledgers[*number].given_up.get(tile) != Some(digest))
        })
    }

    /// The second half, or on the other devices the whole.
    fn act(
        &mut self,
        config: &Config,
        request: &Request<'_>,
        Found { mut looks, .. }: Found,
    ) -> Result<(Outcome, PerDevice<Ticket>)> {
        self.active()?;
        let (mut outcome, mut tickets) = (self.taints(config), PerDevice::new());
        let (mut scanned, mut queued, mut refreshed) = (false, false, false);
        let done = self.each_shard(config, |number, mut desk| {
            let device = desk.shard.layout.device;
            if let Some(index) = looks.iter().position(|(shard, _)| *shard == number) {
                outcome.absorb(desk.mend(looks.remove(index).1)?);
            } else if !request.leave_out.is_empty() {
                return Ok(());
            } else {
                if let Some(stream) = request.queue_on(device) {
                    vet_capture(&mut desk, stream)?;
                    if config.statistics == Statistics::Sealed {
                        let tiles = desk.ledger.next(request.extent, desk.shard, config);
                        if let Some(queue) = desk.shard.backend.queue() {
                            // SAFETY: whoever made the `Stream` vouched for it.
                            let ticket = unsafe { queue.enqueue(tiles, stream.handle, None)? };
                            tickets.extend((!ticket.is_captured()).then_some((number, ticket)));
                            queued = true;
                            return Ok(());
                        }
                    }
                }
                request.wait(device)?;
                outcome.absorb(desk.scan(request.extent, Mode::Repair)?);
            }
            scanned = true;
            let is_sound = desk.ledger.given_up.is_empty() && !desk.ledger.wary;
            if desk.shard.stale_parity && is_sound && request.leave_out.is_empty() {
                desk.shard.backend.seal(&[])?;
                (desk.shard.stale_parity, refreshed) = (false, true);
            }
            Ok(())
        });
        if scanned || !tickets.is_empty() {
            self.books.stats.scans += u64::from(request.is_counted);
            self.last_scan = Some(SystemTime::now());
        }
        done?;
        if refreshed {
            self.back_up_or_log(config, None);
        }
        let is_whole = request.extent == Extent::Whole || config.scan_fraction == 1.0;
        self.tables_lost.take_if(|_| is_whole && !queued && request.leave_out.is_empty());
        Ok((outcome, tickets))
    }
}
