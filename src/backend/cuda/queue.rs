//! The hot path: scans that are queued ahead of a forward, or captured in a graph.
//!
//! No scan waits for another. Each is followed by an event of its own, and those events are all
//! that the host waits for, since a wait for the whole device would ruin any capture on it.

use std::mem::{replace, swap};
use std::ops::Range;

use super::control::Health;
use super::gpu::Gpu;
use super::job::{Job, Kernel};
use super::slots::Slot;
use super::{Cuda, Receipt, Ticket};
use crate::backend::{Exposure, Findings, Lost, Queue};
use crate::choices::Policy;
use crate::error::Result;

impl Cuda {
    /// Waits for all of this back end's scans on the user's streams. The user's work may go on.
    pub(super) fn settle(&mut self, gpu: &Gpu) -> Result<()> {
        if self.untracked {
            gpu.wait_for_all()?;
            (self.untracked, self.news) = (self.captured, true);
        }
        self.wait_for_replays(gpu)?;
        // SAFETY: events are never destroyed.
        self.retire(|slot, _| unsafe { gpu.wait_for(slot.event) }.map(|()| true))
    }

    /// The device, after [`Self::settle`].
    pub(super) fn settled(&mut self) -> Result<Gpu> {
        let gpu = self.context.enter()?;
        self.settle(&gpu).map(|()| gpu)
    }

    fn wait_for_replays(&mut self, gpu: &Gpu) -> Result<()> {
        self.graphs.retain(|slot| !slot.is_abandoned());
        // SAFETY: events are never destroyed.
        self.graphs.iter().try_for_each(|slot| unsafe { gpu.wait_for(slot.event) })
    }

    /// Lets go of the scans that have ended, and notes whether they found anything. Of those that no
    /// ticket has waited for, `has_ended` is asked, and told whether the ticket is gone.
    fn retire(&mut self, has_ended: impl Fn(&Slot, bool) -> Result<bool>) -> Result<()> {
        for number in (0..self.in_flight.len()).rev() {
            let slot = &self.in_flight[number];
            if slot.was_waited_for() || has_ended(slot, slot.is_abandoned())? {
                let verdict = self.in_flight.swap_remove(number).verdict();
                self.news |= verdict.news | verdict.new_damage != 0;
            }
        }
        Ok(())
    }

    /// [`Self::retire`], with no wait.
    fn retire_ended(&mut self) -> Result<()> {
        let (context, tracked) = (self.context, !self.untracked);
        self.retire(|slot, abandoned| {
            // SAFETY: events are never destroyed.
            Ok(abandoned && tracked && unsafe { context.enter()?.has_passed(slot.event)? })
        })
    }

    /// Leaves no scan running, and none that a replay could start.
    pub(super) fn stop(&mut self) -> Result<Gpu> {
        if self.captured {
            // Replays that are queued already still get their scan, if they can be waited for.
            let _ = self.settled();
            self.control.point(&self.context.enter()?, 0)?;
        }
        let gpu = self.settled()?;
        gpu.wait().map(|()| gpu)
    }

    /// Damage that a scan took for new may be some that was given up, if the device's note of that
    /// has been struck. So the note is written again.
    fn doubt_known(&mut self, exposure: Exposure) {
        if exposure == Exposure::NewDamage {
            self.known.take_if(|known| !known.is_empty());
        }
    }
}

impl Queue for Cuda {
    unsafe fn is_capturing(&self, stream: usize) -> Result<bool> {
        // SAFETY: passed on from the caller.
        unsafe { self.context.enter()?.is_capturing(stream) }
    }

    unsafe fn enqueue(&mut self, tiles: Range<usize>, stream: usize) -> Result<Option<Ticket>> {
        self.retire_ended()?;
        let gpu = self.context.enter()?;
        let slot = self.context.slots.take(&gpu)?;
        // SAFETY: the caller vouches for the stream. The rest is this back end's, and `stop` waits
        // for the event, or for the whole device while `untracked` is set.
        unsafe {
            if gpu.is_capturing(stream)? {
                gpu.tie_to_graph(slot.clone(), stream)?;
                self.graphs.retain(|slot| !slot.is_abandoned());
                self.graphs.push(slot.clone());
                self.captured = true;
                let untracked = replace(&mut self.untracked, true);
                let (control, token) = (self.control.address, self.control.token);
                self.launch_scan(&gpu, Job { base: 0, control, token, ..self.job }, stream)?;
                gpu.record_on_replay(slot.event, stream)?;
                self.untracked = untracked;
                return Ok(None);
            }
            self.in_flight.push(slot.clone());
            let untracked = replace(&mut self.untracked, true);
            let job = Job { verdict: slot.memory.on_device, ..self.job.on_tiles(tiles) };
            self.launch_scan(&gpu, job, stream)?;
            gpu.record(slot.event, stream)?;
            self.untracked = untracked;
            Ok(Some(Ticket { context: self.context, slot }))
        }
    }

    fn collect(&mut self, receipt: &Receipt, findings: &mut Findings) -> Result<()> {
        if self.untracked {
            self.settled()?;
        }
        self.retire_ended()?;
        self.doubt_known(receipt.exposure);
        // A replay may have been the one to see that lost tiles are whole again.
        let healed = receipt.exposure == Exposure::None && !self.fetched.lost.is_empty();
        if self.news || healed {
            self.fetch(&self.context.enter()?)?;
        }
        self.hand_over(findings)
    }

    fn poll(&mut self, findings: &mut Findings) -> Result<Exposure> {
        if self.untracked {
            self.settled()?;
        }
        let context = self.context;
        self.retire(|slot, abandoned| match abandoned {
            // SAFETY: events are never destroyed.
            true => unsafe { context.enter()?.wait_for(slot.event) }.map(|()| true),
            false => Ok(false),
        })?;
        if self.captured {
            let gpu = context.enter()?;
            self.wait_for_replays(&gpu)?;
            self.fetch(&gpu)?;
            let health = self.control.verify(&gpu, self.job.base)?;
            self.fetched.check_data += u64::from(health != Health::Whole);
            if health == Health::Destroyed {
                self.replayed_on = self.replayed_on.max(Exposure::Unscanned);
            }
        } else if self.news {
            self.fetch(&context.enter()?)?;
        }
        let exposure = replace(&mut self.replayed_on, Exposure::None);
        self.doubt_known(exposure);
        self.hand_over(findings).map(|()| exposure)
    }

    fn give_up(&mut self, tiles: &Lost) -> Result<()> {
        if self.known.as_ref() != Some(tiles) {
            self.known = None;
            let mut digests = vec![0; self.format.tiles];
            tiles.iter().for_each(|(&tile, &digest)| digests[tile] = digest);
            self.store(&self.context.enter()?, self.job.known, &digests)?;
            self.known = Some(tiles.clone());
        }
        Ok(())
    }

    fn suspend(&mut self, findings: &mut Findings) -> Result<()> {
        let gpu = self.stop()?;
        self.fetch(&gpu)?;
        self.hand_over(findings)
    }

    fn succeed(&mut self, old: &mut dyn Queue) -> Result<bool> {
        let Some(old) = (old as &mut dyn std::any::Any).downcast_mut::<Self>() else {
            return Ok(true);
        };
        // An update does not make good the answers of replays that nobody has polled for.
        self.replayed_on = old.replayed_on.min(Exposure::Unscanned);
        if !old.captured {
            return Ok(true);
        }
        let (spans, old_spans) = (self.layout.spans.iter(), old.layout.spans.iter());
        let in_place = Job { base: old.job.base, ..self.job } == old.job
            && spans.map(|span| &span.addresses).eq(old_spans.map(|span| &span.addresses));
        if !in_place {
            return Ok(false);
        }
        old.control.point(&self.context.enter()?, self.job.base)?;
        swap(&mut self.control, &mut old.control);
        swap(&mut self.graphs, &mut old.graphs);
        (self.captured, self.untracked, old.captured) = (true, old.untracked, false);
        Ok(true)
    }

    fn control_block(&self) -> Range<usize> {
        self.control.addresses()
    }

    unsafe fn enqueue_pass(&mut self, stream: usize, bare: bool) -> Result<()> {
        let (kernel, job) = match self.policy {
            _ if bare => (Kernel::BareRead, self.job.on_tiles(0..self.layout.tiles)),
            Policy::Exact => (Kernel::ScanExact, self.job),
            Policy::ZScore => (Kernel::ScanZScore, self.job),
        };
        self.untracked = true;
        // SAFETY: as for `enqueue`.
        unsafe { self.context.enter()?.launch(kernel, &job, stream) }
    }
}
