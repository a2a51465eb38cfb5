//! Scans that a GPU runs on the user's streams, without the host.
//!
//! The forward is queued behind such a scan before the host knows what that found. The device repairs
//! inside tiles by itself. Any other damage reaches the forward, whose answer is then refused.

use smallvec::SmallVec;

use super::device::DeviceSeal;
use super::find::DeviceTiles;
use super::{DirtyTiles, Seal, Tiles};
use crate::backend::{Exposure, Findings, Queue, Receipt, Ticket};
use crate::config::{Config, OnFailure, Statistics};
use crate::device::Stream;
use crate::error::{Cause, Error, IntegrityError, Result};

/// The queued scans of one forward, each with the number of its device.
#[derive(Debug, Default)]
pub(crate) struct Tickets {
    generation: u64,
    tickets: SmallVec<[(usize, Ticket); 2]>,
}

/// What they have said of themselves.
pub(crate) struct Receipts {
    generation: u64,
    receipts: SmallVec<[(usize, Receipt); 2]>,
}

impl Receipts {
    /// The worst that the forward has run on.
    pub fn exposure(&self) -> Exposure {
        self.receipts.iter().map(|(_, receipt)| receipt.exposure).max().unwrap_or(Exposure::None)
    }
}

impl Tickets {
    pub fn is_empty(&self) -> bool {
        self.tickets.is_empty()
    }

    /// True if the scans went into a graph, and have not run.
    pub fn are_captured(&self) -> bool {
        self.tickets.iter().any(|(_, ticket)| ticket.is_captured())
    }

    /// Waits for the scans, and not for what was queued after them.
    pub fn wait(self) -> Result<Receipts> {
        let wait = |(number, ticket): (usize, Ticket)| Ok((number, ticket.wait()?));
        let receipts = self.tickets.into_iter().map(wait).collect::<Result<_>>()?;
        Ok(Receipts { generation: self.generation, receipts })
    }
}

impl DeviceSeal {
    fn stream_in(&self, streams: &[Stream]) -> Option<usize> {
        streams.iter().find(|stream| stream.device == self.layout.device).map(|s| s.handle)
    }

    fn is_capturing(&mut self, streams: &[Stream]) -> Result<bool> {
        let both = self.stream_in(streams).zip(self.backend.queue());
        // SAFETY: whoever made the `Stream` vouched for it.
        both.map_or(Ok(false), |(stream, queue)| unsafe { queue.is_capturing(stream) })
    }

    /// True if a queued scan is all that this device needs.
    pub(super) fn queues(&mut self, streams: &[Stream], config: &Config) -> Result<bool> {
        if config.statistics == Statistics::Live && self.is_capturing(streams)? {
            let why = "statistics `live` cannot be captured in a CUDA graph; use `sealed`";
            return Err(Error::Invalid(why.into()));
        }
        Ok(self.stream_in(streams).is_some()
            && config.statistics == Statistics::Sealed
            && (!self.check_before_repair || self.is_capturing(streams)?))
    }
}

impl Seal {
    /// True if any of these streams is being captured into a graph.
    pub fn is_capturing(&mut self, streams: &[Stream]) -> Result<bool> {
        self.devices.iter_mut().try_fold(false, |any, seal| Ok(any | seal.is_capturing(streams)?))
    }

    /// True if scans can still be queued behind these.
    pub fn can_follow(&self, tickets: &Tickets) -> bool {
        tickets.generation == self.generation && self.suspended.is_none()
    }

    /// Queues a scan on each GPU that has a stream. If `ahead` has the scans ahead of a forward,
    /// these are the ones after it, and their tickets stand for both.
    pub fn enqueue(
        &mut self,
        tiles: Tiles<'_>,
        streams: &[Stream],
        mut ahead: Tickets,
    ) -> Result<Tickets> {
        let mut queued = Tickets { generation: self.generation, tickets: SmallVec::new() };
        let is_sealed = self.config.statistics == Statistics::Sealed;
        for (number, seal) in self.devices.iter_mut().enumerate().filter(|_| is_sealed) {
            let Some(stream) = seal.stream_in(streams) else { continue };
            let earlier = ahead.tickets.iter().position(|(device, _)| *device == number);
            let earlier = earlier.map(|index| ahead.tickets.remove(index).1);
            // A forward that uses none of this device's weights still gets a verdict from it.
            let tiles = seal.choose(tiles, &self.config).pop().unwrap_or(0..1);
            if let Some(queue) = seal.backend.queue() {
                // SAFETY: whoever made the `Stream` vouched for it.
                queued.tickets.push((number, unsafe { queue.enqueue(tiles, stream, earlier)? }));
            }
        }
        Ok(queued)
    }

    /// Fetches what the scans of one forward have found.
    pub fn collect(&mut self, all: &Receipts) -> Result<DirtyTiles> {
        let Receipts { generation, receipts } = all;
        let mut dirty = DirtyTiles { exposure: Some(all.exposure()), ..DirtyTiles::default() };
        // Otherwise the findings were fetched when the seal let go of those weights.
        if *generation == self.generation && self.suspended.is_none() {
            for (number, receipt) in receipts {
                self.fetch(*number, &mut dirty, |queue, findings| {
                    queue.collect(receipt, findings).map(|()| receipt.exposure)
                })?;
            }
        }
        Ok(dirty)
    }

    /// The count of changed elements once `dirty`, which [`Self::collect`] has just
    /// returned, is counted. `None` unless all those repairs came before the receipts' forward.
    pub fn changes_before(&mut self, receipts: &Receipts, dirty: &DirtyTiles) -> Option<u64> {
        let is_unchanged = |(number, receipt): &(usize, Receipt)| {
            self.devices[*number].backend.queue().is_some_and(|q| q.is_unchanged_since(receipt))
        };
        let are_earlier =
            receipts.generation == self.generation && receipts.receipts.iter().all(is_unchanged);
        let findings = dirty.devices.iter().map(|found| &found.findings);
        are_earlier.then(|| {
            self.stats.changes() + findings.map(|f| f.repaired + f.approximate).sum::<u64>()
        })
    }

    /// Waits for the scans in replayed graphs, and fetches what they have found.
    pub fn collect_replays(&mut self) -> Result<DirtyTiles> {
        let mut dirty = DirtyTiles { exposure: Some(Exposure::None), ..DirtyTiles::default() };
        for number in 0..self.devices.len() {
            self.fetch(number, &mut dirty, |queue, findings| queue.poll(findings))?;
        }
        for graphs in &self.left_graphs {
            dirty.exposure = dirty.exposure.max(Some(graphs.poll()?));
        }
        self.left_graphs.retain(|graphs| !graphs.is_empty());
        Ok(dirty)
    }

    fn fetch(
        &mut self,
        number: usize,
        dirty: &mut DirtyTiles,
        ask: impl FnOnce(&mut dyn Queue, &mut Findings) -> Result<Exposure>,
    ) -> Result<()> {
        let (seal, mut findings) = (&mut self.devices[number], Findings::default());
        let Some(queue) = seal.backend.queue() else { return Ok(()) };
        let mut exposure = ask(queue, &mut findings)?;
        if exposure == Exposure::TablesLost {
            return Err(seal.layout.tables_lost());
        }
        // An earlier call may have failed between fetching these tiles and dealing with them.
        if exposure == Exposure::KnownDamage && findings.lost != seal.given_up {
            exposure = Exposure::NewDamage;
        }
        dirty.exposure = dirty.exposure.max(Some(exposure));
        let tiles = findings.lost.clone();
        dirty.devices.push(DeviceTiles {
            number,
            tiles,
            findings,
            is_mended: true,
            ..Default::default()
        });
        Ok(())
    }

    /// The error for a forward that ran on this.
    pub fn exposure_error(&self, exposure: Exposure) -> Option<IntegrityError> {
        let lost = self.devices.iter().flat_map(|s| s.layout.damage(s.last_lost.iter().copied()));
        let (cause, damaged) = match exposure {
            Exposure::None => return None,
            Exposure::KnownDamage if self.config.on_failure == OnFailure::Approximate => {
                return None;
            }
            Exposure::KnownDamage | Exposure::NewDamage => (Cause::RanBeforeRepair, lost.collect()),
            Exposure::Changed => (Cause::ChangedDuringForward, Vec::new()),
            Exposure::Unscanned => (Cause::Unscanned, Vec::new()),
            Exposure::TablesLost => (Cause::RanBeforeRepair, Vec::new()),
        };
        Some(IntegrityError::new(cause, damaged))
    }
}
