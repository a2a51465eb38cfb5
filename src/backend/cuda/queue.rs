//! The hot path: scans that are queued ahead of a forward, or captured in a graph.

use std::ops::Range;

use super::control::Health;
use super::driver::Gpu;
use super::job::{Job, Kernel, Status};
use super::slots::exposure;
use super::{Cuda, Receipt, Ticket};
use crate::backend::{Exposure, Findings, Queue};
use crate::config::Policy;
use crate::error::Result;

impl Cuda {
    /// The device, with this back end's scans done. The user's work may go on.
    pub(super) fn settled(&mut self) -> Result<Gpu> {
        if self.untracked {
            return self.idle();
        }
        let gpu = self.context.enter()?;
        if let Some(event) = self.in_flight {
            // SAFETY: the event is one of this back end's slots.
            unsafe { gpu.wait_for(event)? };
            self.in_flight = None;
        }
        Ok(gpu)
    }

    /// Leaves no scan running, and none that a replay could start.
    pub(super) fn stop(&mut self) -> Result<Gpu> {
        if self.captured {
            // Replays that are queued already still get their scan, if they can be waited for.
            let _ = self.idle();
            self.control.point(&self.context.enter()?, 0)?;
        }
        let gpu = self.settled()?;
        gpu.wait().map(|()| gpu)
    }
}

impl Queue for Cuda {
    unsafe fn is_capturing(&self, stream: usize) -> Result<bool> {
        // SAFETY: passed on from the caller.
        unsafe { self.context.enter()?.is_capturing(stream) }
    }

    unsafe fn enqueue(&mut self, tiles: Range<usize>, stream: usize) -> Result<Option<Ticket>> {
        let gpu = self.context.enter()?;
        // SAFETY: the caller vouches for the stream. The rest is this back end's, and `stop` waits
        // for the event, or for the whole device while `untracked` is set.
        unsafe {
            if gpu.is_capturing(stream)? {
                (self.captured, self.untracked) = (true, true);
                let (control, token) = (self.control.address, self.control.token);
                self.launch_scan(&gpu, Job { base: 0, control, token, ..self.job }, stream)?;
                return Ok(None);
            }
            if self.untracked && !self.captured {
                self.idle()?;
            }
            let ticket = self.slots.ticket(&gpu, self.issued + 1, self.seen)?;
            if let Some(event) = self.in_flight {
                gpu.queue_after(event, stream)?;
            }
            self.issued += 1;
            self.untracked = true;
            self.launch_scan(&gpu, self.job.on_tiles(tiles), stream)?;
            let status = self.job.address(self.job.status);
            gpu.read_later(status, ticket.slot.status, size_of::<Status>(), stream)?;
            gpu.record(ticket.slot.event, stream)?;
            (self.in_flight, self.untracked) = (Some(ticket.slot.event), self.captured);
            Ok(Some(ticket))
        }
    }

    fn collect(&mut self, receipt: &Receipt, findings: &mut Findings) -> Result<()> {
        if receipt.number == self.issued {
            self.in_flight = None;
        }
        if receipt.number > self.seen_through {
            // Damage that was given up exposes every forward, and is no news.
            let Status { exposed, replays_exposed, .. } = receipt.status;
            if receipt.status == (Status { exposed, replays_exposed, ..self.seen }) {
                (self.seen, self.seen_through) = (receipt.status, receipt.number);
            } else {
                let gpu = self.settled()?;
                self.fetch(&gpu)?;
            }
        }
        self.hand_over(findings)
    }

    fn poll(&mut self, findings: &mut Findings) -> Result<Exposure> {
        if !self.captured && self.seen_through == self.issued {
            return self.hand_over(findings).map(|()| Exposure::None);
        }
        let gpu = self.settled()?;
        self.fetch(&gpu)?;
        let mut met = Exposure::None;
        if self.captured {
            let health = self.control.vet(&gpu, self.job.base)?;
            self.fetched.check_data += u64::from(health != Health::Whole);
            let (before, now) = (std::mem::replace(&mut self.polled, self.seen), self.seen);
            met = exposure(&before, &now, now.replays_exposed != before.replays_exposed);
            if health == Health::Destroyed {
                met = met.max(Exposure::Unscanned);
            }
        }
        self.hand_over(findings).map(|()| met)
    }

    fn suspend(&mut self, findings: &mut Findings) -> Result<()> {
        let gpu = self.stop()?;
        self.fetch(&gpu)?;
        self.hand_over(findings)
    }

    fn succeed(&mut self, old: &mut dyn Queue) -> Result<()> {
        let Some(old) = (old as &mut dyn std::any::Any).downcast_mut::<Self>() else {
            return Ok(());
        };
        if !old.captured {
            return Ok(());
        }
        let (spans, old_spans) = (self.layout.spans.iter(), old.layout.spans.iter());
        let in_place = Job { base: old.job.base, ..self.job } == old.job
            && spans.map(|span| &span.addresses).eq(old_spans.map(|span| &span.addresses));
        if !in_place {
            let device = self.layout.device;
            tracing::warn!("weights on {device} have moved: capture your CUDA graphs again");
            return Ok(());
        }
        old.control.point(&self.context.enter()?, self.job.base)?;
        std::mem::swap(&mut self.control, &mut old.control);
        (self.captured, self.untracked, old.captured) = (true, true, false);
        Ok(())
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
