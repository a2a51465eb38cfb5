//! The CUDA back end. The weights never leave the device: the host launches the kernels of
//! `kernels/`, and reads back counters, statistics and events.
//!
//! All calls but those of the [`Queue`] work on a stream of Bitmend's own, and none waits for the
//! user's work. Where that may still be writing the weights, call
//! [`memory::wait`](super::memory::wait) first. So a back end can be opened, used and dropped while
//! a graph is being captured.

pub(super) mod access;
mod control;
mod driver;
mod gpu;
mod graphs;
mod job;
mod library;
mod queue;
mod select;
mod slots;
mod status;
mod survey;

use std::mem::{offset_of, take};
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use self::control::Control;
use self::driver::Context;
use self::gpu::{Buffer, Gpu};
pub(crate) use self::graphs::Graphs;
use self::job::{Job, Kernel, Status};
use self::slots::Slot;
pub(crate) use self::slots::{Receipt, Ticket};
pub use self::survey::{CudaDevice, CudaSummary, cuda_summary};
use super::tables::{Descriptor, Format, Record, vote};
use super::{Backend, Findings, Layout, Lost, Queue};
use crate::choices::Policy;
use crate::error::Result;
use crate::stats::{Bounds, Summary};
use crate::support::text::printable;

pub(crate) struct Cuda {
    context: &'static Context,
    layout: Arc<Layout>,
    policy: Policy,
    format: Format,
    /// Every launch is a variation of this.
    job: Job,
    /// All device memory that a scan or a repair can need. `None` only if it had to be leaked.
    memory: Option<Buffer>,
    bytes: usize,
    control: Control,
    /// The queued scans that are not known to have ended.
    in_flight: Vec<Arc<Slot>>,
    graphs: Graphs,
    /// A call failed midway, so scans may be running that no event stands for.
    untracked: bool,
    /// Graphs may hold kernels that look at `control`.
    captured: bool,
    /// The status up to which everything is accounted for, and whether a scan has changed it since.
    seen: Status,
    news: bool,
    /// The tiles that the device takes for given up, unless that is in doubt.
    known: Option<Lost>,
    /// What was fetched from the device and is not yet handed over. `lost` mirrors the device's.
    fetched: Findings,
    tables_lost: bool,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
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
        for region in &layout.regions {
            let extent = region.extent();
            for address in [extent.start, extent.end - 1] {
                gpu.require_reach(address, || printable(&region.name))?;
            }
        }
        let format = Format::new(&layout, policy);
        let mut job = Job::new(&layout, &format);
        // When a fault comes, torch's cache may hold the rest of the device.
        let look_bytes = 8 * (job.only_looking().end() - job.end()) as usize;
        let scratch_bytes = look_bytes.max(format.parity_bytes).max(select::scratch_bytes(&layout));
        let bytes = 8 * job.end() as usize + scratch_bytes;
        let memory = gpu.buffer(bytes)?;
        job.base = memory.address;
        // So that the first forward finds slots.
        context.slots.take(&gpu)?;
        let records = format.records(&layout, seed, job.base as usize);
        let mut cuda = Self {
            context,
            layout,
            policy,
            format,
            job,
            memory: Some(memory),
            bytes,
            control: Control::new(&gpu)?,
            in_flight: Vec::with_capacity(slots::BANK),
            graphs: Graphs::new(context),
            untracked: false,
            captured: false,
            seen: Status::default(),
            news: false,
            known: Some(Lost::new()),
            fetched: Findings::default(),
            tables_lost: false,
        };
        cuda.set_records(&gpu, &records)?;
        cuda.control.point(&gpu, job.base)?;
        Ok(cuda)
    }

    /// Queues a kernel on the context's own stream.
    fn run(&self, gpu: &Gpu, kernel: Kernel, job: Job) -> Result<()> {
        // SAFETY: kernels touch the layout's spans, which the maker of `self` vouches for, and
        // memory that is freed only after a wait for this stream.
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

    /// The address of so many bytes of the allocation, from this word on.
    fn inside(&self, word: u64, bytes: usize) -> u64 {
        assert!(8 * word as usize + bytes <= self.bytes);
        self.job.address(word)
    }

    fn load<T: bytemuck::Pod>(&self, gpu: &Gpu, word: u64, values: &mut [T]) -> Result<()> {
        // SAFETY: the bytes lie in the allocation.
        unsafe { gpu.read(self.inside(word, size_of_val(values)), values) }
    }

    fn store<T: bytemuck::Pod>(&self, gpu: &Gpu, word: u64, values: &[T]) -> Result<()> {
        // SAFETY: the bytes lie in the allocation.
        unsafe { gpu.write(self.inside(word, size_of_val(values)), values) }
    }

    fn clear(&self, gpu: &Gpu, word: u64, bytes: usize) -> Result<()> {
        // SAFETY: the bytes lie in the allocation.
        unsafe { gpu.zero(self.inside(word, bytes), bytes) }
    }

    fn set_records(&self, gpu: &Gpu, records: &[Record]) -> Result<()> {
        let words = records.iter().flat_map(|record| &record[..self.format.record_words]);
        let words: Vec<u64> = words.copied().collect();
        self.format.records.iter().try_for_each(|&copy| self.store(gpu, copy as u64, &words))
    }

    /// Runs a kernel on each range of tiles, and returns the answer that they leave.
    fn ask(
        &mut self,
        kernel: Kernel,
        job: Job,
        tiles: impl IntoIterator<Item = Range<usize>>,
    ) -> Result<u64> {
        let gpu = self.settled()?;
        self.store(&gpu, job.status + offset_of!(Status, answer) as u64 / 8, &[0u64])?;
        tiles.into_iter().try_for_each(|tiles| self.run(&gpu, kernel, job.on_tiles(tiles)))?;
        self.verify_tables(&gpu).map(|()| self.seen.answer)
    }
}

impl Backend for Cuda {
    fn summarise(&mut self, groups: &[usize]) -> Result<Vec<Option<Summary>>> {
        let tiles = || groups.iter().flat_map(|&group| self.layout.tiles_of(group));
        let Some((first, last)) = tiles().min().zip(tiles().max()) else { return Ok(Vec::new()) };
        let all = self.select(first..last + 1)?;
        Ok(groups.iter().map(|&group| all[group]).collect())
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
        let gpu = self.settled()?;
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

    fn seal(&mut self, tiles: &[Range<usize>]) -> Result<()> {
        let (gpu, parity) = (self.settled()?, self.format.parity as u64);
        self.clear(&gpu, parity, self.format.parity_bytes)?;
        let weights = Job { scratch: self.job.address(parity), ..self.job };
        self.run(&gpu, Kernel::Stripes, weights.on_tiles(0..self.layout.tiles))?;
        let parity = self.layout.tiles..self.format.tiles;
        for tiles in super::ranges(tiles.iter().cloned().chain([parity]).flatten()) {
            self.run(&gpu, Kernel::Seal, self.job.on_tiles(tiles))?;
        }
        self.verify_tables(&gpu)
    }

    fn tiles(&self) -> usize {
        self.format.tiles
    }

    /// The device has its note of the tiles given up from [`Queue::give_up`].
    fn scan(
        &mut self,
        tiles: Range<usize>,
        repair: bool,
        given_up: &Lost,
        findings: &mut Findings,
    ) -> Result<()> {
        let gpu = self.context.enter()?;
        if !repair {
            return self.look(&gpu, tiles, given_up, findings);
        }
        self.news = true;
        // SAFETY: the stream is the context's own.
        unsafe { self.launch_scan(&gpu, self.job.on_tiles(tiles), self.context.stream)? };
        self.fetch(&gpu)?;
        self.hand_over(findings)
    }

    /// The kernels tell what they would repair, from which the tiles follow.
    fn find(&mut self, tiles: Range<usize>, _: bool, findings: &mut Findings) -> Result<Lost> {
        let mut seen = Findings::default();
        self.scan(tiles.clone(), false, &Lost::new(), &mut seen)?;
        if seen.changes.len() as u64 >= self.job.log_capacity && tiles.len() > 1 {
            let middle = tiles.start.midpoint(tiles.end);
            let mut dirty = self.find(tiles.start..middle, false, findings)?;
            dirty.append(&mut self.find(middle..tiles.end, false, findings)?);
            return Ok(dirty);
        }
        findings.check_data += seen.check_data;
        let mut dirty: Lost = seen.lost.range(tiles).map(|(&tile, &mark)| (tile, mark)).collect();
        for change in &seen.changes {
            let mark = dirty.entry(self.layout.tile_at(change.span, change.offset)).or_default();
            // Under `zscore` a tile that is given up has the mark 0, or 1 on a GPU, whatever it holds.
            if self.policy == Policy::Exact {
                *mark = crate::code::mix(*mark ^ change.old);
            }
        }
        Ok(dirty)
    }

    fn rebuild(&mut self, findings: &mut Findings) -> Result<()> {
        // A repair on another stream would make the stripe of errors out of date.
        let gpu = self.settled()?;
        self.news = true;
        self.clear(&gpu, self.job.end(), self.format.parity_bytes)?;
        let job = Job { scratch: self.job.address(self.job.end()), ..self.job };
        self.run(&gpu, Kernel::Stripes, job)?;
        // A tile's repair can bring another within reach, so there are rounds, as in the reference.
        let weight_tiles = self.layout.tiles;
        loop {
            let before = findings.lost.len();
            for part in [0..weight_tiles, weight_tiles..self.format.tiles] {
                if findings.lost.range(part.clone()).next().is_some() {
                    let only_parity = findings.lost.range(..weight_tiles).next().is_none();
                    let job = Job { step: only_parity.into(), ..job };
                    self.run(&gpu, Kernel::Rebuild, job.on_tiles(part))?;
                    self.fetch(&gpu)?;
                    self.hand_over(findings)?;
                }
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
            std::mem::forget((self.memory.take(), take(&mut self.in_flight)));
        }
    }
}
