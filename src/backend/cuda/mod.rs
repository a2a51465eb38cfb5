//! The CUDA back end. The weights never leave the device: the host launches the kernels of
//! `kernels/`, and reads back counters, statistics and events.
//!
//! Sealing and [`Backend::scan`] wait for the whole device first, since the user's work on any
//! stream may still be writing the weights. Only the [`Queue`] is made for the hot path.

mod control;
mod driver;
mod job;
mod queue;
mod select;
mod slots;
mod survey;

use std::mem::{offset_of, take};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::control::Control;
use self::driver::{Context, Gpu, Owned};
use self::job::{Entry, Job, Kernel, Status};
use self::slots::Slots;
pub(crate) use self::slots::{Receipt, Ticket};
pub use self::survey::{CudaDevice, CudaSummary, cuda_summary};
use super::tables::{Descriptor, Format, Record, vote};
use super::{Backend, Findings, Layout, Lost, Queue};
use crate::config::Policy;
use crate::error::{Error, Result};
use crate::stats::{Bounds, Summary};
use crate::text::printable;

pub(crate) struct Cuda {
    context: &'static Context,
    layout: Arc<Layout>,
    policy: Policy,
    format: Format,
    /// Every launch is a variation of this.
    job: Job,
    /// `None` only if it had to be leaked.
    memory: Option<Owned>,
    slots: Arc<Slots>,
    control: Control,
    /// Scans may be running that no event stands for: they were captured, or a call failed midway.
    untracked: bool,
    /// Graphs may hold kernels that look at `control`.
    captured: bool,
    /// The number of scans queued so far, and the last one's event unless it is known to be done.
    issued: u64,
    in_flight: Option<usize>,
    /// The status up to which everything is accounted for, and the last scan that it includes.
    seen: Status,
    seen_through: u64,
    /// The status at the last poll.
    polled: Status,
    /// What was fetched from the device and is not yet handed over. `lost` mirrors the device's.
    fetched: Findings,
    tables_lost: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Copies from a device, after all work that is queued on it.
///
/// # Safety
///
/// As for [`super::memory::read`].
pub(super) unsafe fn read(ordinal: usize, address: usize, bytes: &mut [u8]) -> Result<()> {
    let gpu = Context::of(ordinal)?.enter()?;
    gpu.wait_for_all()?;
    // SAFETY: passed on from the caller.
    unsafe { gpu.read(address as u64, bytes) }
}

/// Copies to a device, after all work that is queued on it and before any that follows.
///
/// # Safety
///
/// As for [`super::memory::write`].
pub(super) unsafe fn write(ordinal: usize, address: usize, bytes: &[u8]) -> Result<()> {
    let gpu = Context::of(ordinal)?.enter()?;
    gpu.wait_for_all()?;
    // SAFETY: passed on from the caller.
    unsafe { gpu.write(address as u64, bytes) }
}

impl Cuda {
    /// # Safety
    ///
    /// As for [`super::open`].
    pub unsafe fn new(
        ordinal: usize,
        layout: Arc<Layout>,
        policy: Policy,
        seed: u64,
    ) -> Result<Self> {
        let context = Context::of(ordinal)?;
        let gpu = context.enter()?;
        // A kernel that met a foreign address would end all use of the device in this process.
        for region in &layout.regions {
            let extent = region.extent();
            if !(gpu.owns(extent.start)? && gpu.owns(extent.end - 1)?) {
                let (name, device) = (printable(&region.name), layout.device);
                return Err(Error::Invalid(format!("{name} is not in the memory of {device}")));
            }
        }
        let format = Format::new(&layout, policy);
        let mut job = Job::new(&layout, &format);
        let memory = gpu.buffer(job.bytes())?;
        job.base = memory.raw;
        let records = format.records(&layout, seed, job.base as usize);
        let cuda = Self {
            context,
            layout,
            policy,
            format,
            job,
            memory: Some(memory),
            slots: Slots::new(&gpu)?,
            control: Control::new(&gpu)?,
            untracked: false,
            captured: false,
            issued: 0,
            in_flight: None,
            seen: Status::default(),
            seen_through: 0,
            polled: Status::default(),
            fetched: Findings::default(),
            tables_lost: false,
        };
        cuda.set_records(&gpu, &records)?;
        cuda.control.point(&gpu, job.base)?;
        Ok(cuda)
    }

    /// The device, with all work on it done.
    fn idle(&mut self) -> Result<Gpu> {
        let gpu = self.context.enter()?;
        gpu.wait_for_all()?;
        (self.in_flight, self.untracked) = (None, self.captured);
        Ok(gpu)
    }

    /// Queues a kernel on the context's own stream.
    fn run(&self, gpu: &Gpu, kernel: Kernel, job: Job) -> Result<()> {
        // SAFETY: kernels touch the layout's spans, which the maker of `self` vouches for, and
        // memory whose drop waits for this stream.
        unsafe { gpu.launch(kernel, &job, self.context.stream) }
    }

    /// Queues the launches of one scan.
    ///
    /// # Safety
    ///
    /// `stream` is alive, and is waited for before `self` is dropped.
    unsafe fn launch_scan(&self, gpu: &Gpu, job: Job, stream: usize) -> Result<()> {
        let kernels: &[_] = match self.policy {
            Policy::Exact => &[Kernel::ScanExact, Kernel::Repair],
            Policy::ZScore => &[Kernel::ScanZScore],
        };
        // SAFETY: passed on from the caller; otherwise as for `run`.
        kernels.iter().try_for_each(|&kernel| unsafe { gpu.launch(kernel, &job, stream) })
    }

    /// Reads the allocation from this word on.
    fn load<T: bytemuck::Pod>(&self, gpu: &Gpu, word: u64, values: &mut [T]) -> Result<()> {
        assert!(8 * word as usize + size_of_val(values) <= self.job.bytes());
        // SAFETY: the bytes lie in the allocation.
        unsafe { gpu.read(self.job.address(word), values) }
    }

    fn store(&self, gpu: &Gpu, word: u64, values: &[u64]) -> Result<()> {
        assert!(8 * word as usize + size_of_val(values) <= self.job.bytes());
        // SAFETY: the bytes lie in the allocation.
        unsafe { gpu.write(self.job.address(word), values) }
    }

    fn set_records(&self, gpu: &Gpu, records: &[Record]) -> Result<()> {
        let words = records.iter().flat_map(|record| &record[..self.format.record_words]);
        let words: Vec<u64> = words.copied().collect();
        self.format.records.iter().try_for_each(|&copy| self.store(gpu, copy as u64, &words))
    }

    /// Accounts for all that kernels have done. None of this back end's may be on another stream.
    fn fetch(&mut self, gpu: &Gpu) -> Result<()> {
        let mut status = [Status::default()];
        self.load(gpu, self.job.status, &mut status)?;
        let ([mut status], seen) = (status, self.seen);
        if (status.failures, status.recovered) != (seen.failures, seen.recovered) {
            let mut marks = vec![0u64; self.format.tiles];
            self.load(gpu, self.job.lost, &mut marks)?;
            self.fetched.lost = marks.into_iter().enumerate().filter(|mark| mark.1 != 0).collect();
        }
        if status.logged != status.log_start {
            let logged = status.logged.saturating_sub(seen.logged).min(self.job.log_capacity);
            let mut entries = vec![Entry::default(); logged as usize];
            self.load(gpu, self.job.log, &mut entries)?;
            status.log_start = status.logged;
            let word = self.job.status + offset_of!(Status, log_start) as u64 / 8;
            self.store(gpu, word, &[status.log_start])?;
            // Threads log in any order; the reference goes by address.
            entries.sort_by_key(|entry| entry[0]);
            let changes = entries.into_iter().filter_map(|entry| job::change(&self.layout, entry));
            self.fetched.note(changes);
        }
        self.fetched.repaired += status.repaired.saturating_sub(seen.repaired);
        self.fetched.approximate += status.approximate.saturating_sub(seen.approximate);
        self.fetched.check_data += status.check_data.saturating_sub(seen.check_data);
        self.tables_lost |= status.broken != seen.broken;
        (self.seen, self.seen_through) = (status, self.issued);
        Ok(())
    }

    /// Moves what was fetched into `findings`.
    fn hand_over(&mut self, findings: &mut Findings) -> Result<()> {
        findings.note(take(&mut self.fetched.changes));
        findings.repaired += take(&mut self.fetched.repaired);
        findings.approximate += take(&mut self.fetched.approximate);
        findings.check_data += take(&mut self.fetched.check_data);
        findings.lost.clone_from(&self.fetched.lost);
        if take(&mut self.tables_lost) { Err(self.layout.tables_lost()) } else { Ok(()) }
    }

    /// Fails if the kernels so far met a record that is lost.
    fn vouch(&mut self, gpu: &Gpu) -> Result<()> {
        self.fetch(gpu)?;
        if take(&mut self.tables_lost) { Err(self.layout.tables_lost()) } else { Ok(()) }
    }

    /// Runs a kernel on each range of tiles, and returns the answer that they leave.
    fn ask(
        &mut self,
        kernel: Kernel,
        job: Job,
        tiles: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<u64> {
        let gpu = self.settled()?;
        self.store(&gpu, job.status + offset_of!(Status, answer) as u64 / 8, &[0])?;
        tiles.into_iter().try_for_each(|tiles| self.run(&gpu, kernel, job.on_tiles(tiles)))?;
        self.vouch(&gpu).map(|()| self.seen.answer)
    }

    /// A scan that writes nothing, and leaves no trace in what other scans will report.
    fn look(&mut self, gpu: &Gpu, job: Job, findings: &mut Findings) -> Result<()> {
        self.fetch(gpu)?;
        let mut earlier = Findings { lost: self.fetched.lost.clone(), ..Findings::default() };
        std::mem::swap(&mut earlier, &mut self.fetched);
        // SAFETY: the stream is the context's own.
        let looked = unsafe { self.launch_scan(gpu, Job { repair: 0, ..job }, gpu.context.stream) }
            .and_then(|()| self.fetch(gpu))
            .and_then(|()| self.hand_over(findings));
        let marks_kept = looked.is_ok() && self.fetched.lost == earlier.lost;
        self.fetched = earlier;
        if !marks_kept {
            let mut marks = vec![0; self.format.tiles];
            self.fetched.lost.iter().for_each(|(&tile, &mark)| marks[tile] = mark);
            self.store(gpu, self.job.lost, &marks)?;
        }
        looked
    }
}

impl Backend for Cuda {
    fn summarise(&mut self) -> Result<Vec<Option<Summary>>> {
        self.select()
    }

    fn largest_inside(&mut self, group: usize, bounds: &Bounds) -> Result<u64> {
        let layout = self.layout.clone();
        let tiles = layout.groups[group].spans.iter().map(|&span| {
            let end = layout.spans.get(span + 1).map_or(layout.tiles, |next| next.first_tile);
            layout.spans[span].first_tile..end
        });
        self.ask(Kernel::LargestInside, Job { bounds: bounds.to_words(), ..self.job }, tiles)
    }

    fn set_bounds(&mut self, bounds: &[Option<Bounds>]) -> Result<()> {
        let gpu = self.idle()?;
        // Addresses come from the guarded descriptors, not from the host's unguarded layout.
        let mut words = vec![0u64; self.format.words];
        self.load(&gpu, 0, &mut words)?;
        let Format { records: copies, record_words, .. } = self.format;
        for (number, span) in self.layout.spans.iter().enumerate() {
            let Some(bounds) = bounds[span.group] else { continue };
            let places = copies.map(|copy| copy + (1 + number) * record_words);
            let found = places.map(|place| std::array::from_fn(|i| words[place + i]));
            let descriptor = vote(1 + number, found).and_then(Descriptor::from_record);
            let descriptor = descriptor.ok_or_else(|| self.layout.tables_lost())?;
            let record = Descriptor { bounds: bounds.to_words(), ..descriptor }.to_record(number);
            for place in places {
                words[place..][..record_words].copy_from_slice(&record);
            }
        }
        self.store(&gpu, 0, &words)
    }

    fn seal(&mut self) -> Result<()> {
        let gpu = self.idle()?;
        let scratch = self.job.address(self.format.parity as u64);
        // SAFETY: the parity lies in the allocation.
        unsafe { gpu.zero(scratch, self.format.parity_bytes)? };
        let weights = Job { scratch, ..self.job }.on_tiles(0..self.layout.tiles);
        self.run(&gpu, Kernel::Stripes, weights)?;
        self.run(&gpu, Kernel::Seal, self.job)?;
        self.vouch(&gpu)
    }

    fn tiles(&self) -> usize {
        self.format.tiles
    }

    /// The device keeps its own note of the tiles given up.
    fn scan(
        &mut self,
        tiles: Range<usize>,
        repair: bool,
        _: &Lost,
        findings: &mut Findings,
    ) -> Result<()> {
        let (gpu, job) = (self.idle()?, self.job.on_tiles(tiles));
        if !repair {
            return self.look(&gpu, job, findings);
        }
        // SAFETY: the stream is the context's own.
        unsafe { self.launch_scan(&gpu, job, self.context.stream)? };
        self.fetch(&gpu)?;
        self.hand_over(findings)
    }

    fn rebuild(&mut self, findings: &mut Findings) -> Result<()> {
        let gpu = self.settled()?;
        let errors = gpu.buffer(self.format.parity_bytes)?;
        let job = Job { scratch: errors.raw, ..self.job };
        self.run(&gpu, Kernel::Stripes, job)?;
        // A tile's repair changes what the next one is tried with, so they go one at a time, in
        // rounds, as the reference takes them.
        let weight_tiles = self.layout.tiles;
        loop {
            let before = findings.lost.len();
            for part in [0..weight_tiles, weight_tiles..self.format.tiles] {
                let only_parity = findings.lost.range(..weight_tiles).next().is_none();
                let job = Job { step: only_parity.into(), ..job };
                for (&tile, _) in findings.lost.range(part) {
                    self.run(&gpu, Kernel::Rebuild, job.on_tiles(tile..tile + 1))?;
                }
                self.fetch(&gpu)?;
                self.hand_over(findings)?;
            }
            if findings.lost.len() >= before || findings.lost.is_empty() {
                return Ok(());
            }
        }
    }

    fn approximate(&mut self, tile: usize, bounds: &Bounds, findings: &mut Findings) -> Result<()> {
        let job = Job { bounds: bounds.to_words(), ..self.job };
        let mark = self.ask(Kernel::Approximate, job, std::iter::once(tile..tile + 1))?;
        self.fetched.lost.insert(tile, mark);
        self.hand_over(findings)
    }

    fn check_data(&self) -> Range<usize> {
        let address = |word: usize| self.job.address(word as u64) as usize;
        address(self.format.digests)..address(self.format.words)
    }

    fn bare_read(&mut self) -> Result<u64> {
        self.idle()?;
        self.ask(Kernel::BareRead, self.job, std::iter::once(0..self.layout.tiles))
    }

    fn queue(&mut self) -> Option<&mut dyn Queue> {
        Some(self)
    }
}

impl Drop for Cuda {
    fn drop(&mut self) {
        if self.stop().is_err() {
            // Scans may still be running, and a leak is better than a write to freed memory.
            std::mem::forget((self.memory.take(), self.slots.clone()));
        }
    }
}
