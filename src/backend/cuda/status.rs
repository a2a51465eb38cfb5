//! Reads what the kernels have counted and logged. Scans on the user's streams may be running
//! meanwhile; the counters only grow, so what one fetch misses the next one gets.

use std::mem::{offset_of, replace, take};
use std::ops::Range;

use super::Cuda;
use super::gpu::Gpu;
use super::job::{self, Entry, Job, Status};
use crate::backend::{Findings, Lost};
use crate::error::Result;

/// How often a fetch waits for scans that are in the middle of a repair. Other threads may replay
/// graphs all the while, so it cannot wait for as long as there are any.
const MAX_WAITS: usize = 3;

impl Status {
    fn lost_tiles_differ(&self, before: &Self) -> bool {
        (self.failures, self.recovered) != (before.failures, before.recovered)
    }

    /// The entries of the log that were begun since, and those that were completed.
    fn entries_since(&self, before: &Self) -> [u64; 2] {
        [self.logged.wrapping_sub(before.logged), self.written.wrapping_sub(before.written)]
    }

    /// What `never_written` has to be if no repair is under way.
    fn unwritten(&self) -> u64 {
        self.logged.wrapping_sub(self.written)
    }
}

impl Cuda {
    /// Accounts for all that kernels have done so far, those on the context's own stream included.
    pub(super) fn fetch(&mut self, gpu: &Gpu) -> Result<()> {
        self.news = true;
        let (mut status, seen) = (self.read_status(gpu, &self.job)?, self.seen);
        for waits in 0..MAX_WAITS {
            let [begun, complete] = status.entries_since(&seen);
            // The parity needs all lost tiles, and not those that a scan has come to so far.
            let more_may_follow = waits == 0 && status.lost_tiles_differ(&seen);
            if begun == complete && status.unwritten() == status.never_written && !more_may_follow {
                break;
            }
            self.settle(gpu)?;
            let before = replace(&mut status, self.read_status(gpu, &self.job)?);
            // Then a counter was struck, and every forward would seem to run beside a repair.
            if status == before && status.unwritten() != status.never_written {
                let word = self.job.status + offset_of!(Status, never_written) as u64 / 8;
                self.store(gpu, word, &[status.unwritten()])?;
                break;
            }
        }
        if status.lost_tiles_differ(&seen) {
            self.fetched.lost = self.read_lost(gpu, &self.job, 0..self.format.tiles)?;
        }
        let entries = self.read_log(gpu, &self.job, &seen, &status)?;
        if status.logged != status.log_start {
            let word = self.job.status + offset_of!(Status, log_start) as u64 / 8;
            self.store(gpu, word, &[status.logged])?;
        }
        // Nothing fails from here on, so nothing is counted twice.
        let mut fetched = take(&mut self.fetched);
        self.add(&mut fetched, entries, &seen, &status);
        self.tables_lost |= status.broken != seen.broken;
        (self.fetched, self.seen, self.news) = (fetched, status, false);
        Ok(())
    }

    /// Moves what was fetched into `findings`.
    pub(super) fn hand_over(&mut self, findings: &mut Findings) -> Result<()> {
        findings.note(take(&mut self.fetched.changes));
        findings.repaired += take(&mut self.fetched.repaired);
        findings.approximate += take(&mut self.fetched.approximate);
        findings.check_data += take(&mut self.fetched.check_data);
        findings.lost.clone_from(&self.fetched.lost);
        if take(&mut self.tables_lost) { Err(self.layout.tables_lost()) } else { Ok(()) }
    }

    /// Fails if the kernels so far met a record that is lost.
    pub(super) fn verify_tables(&mut self, gpu: &Gpu) -> Result<()> {
        self.fetch(gpu)?;
        if take(&mut self.tables_lost) { Err(self.layout.tables_lost()) } else { Ok(()) }
    }

    /// A scan that writes nothing. It has a status and a log of its own, so it waits for no other
    /// scan, and takes nothing from their reports.
    pub(super) fn look(
        &self,
        gpu: &Gpu,
        tiles: Range<usize>,
        given_up: &Lost,
        findings: &mut Findings,
    ) -> Result<()> {
        let (job, start) = (self.job.only_looking().on_tiles(tiles.clone()), Status::default());
        self.clear(gpu, job.status, 8 * (job.log - job.status) as usize)?;
        // SAFETY: the stream is the context's own.
        unsafe { self.launch_scan(gpu, job, self.context.stream)? };
        let status = self.read_status(gpu, &job)?;
        findings.lost.clone_from(given_up);
        findings.lost.retain(|tile, _| !tiles.contains(tile));
        if status.lost_tiles_differ(&start) {
            findings.lost.extend(self.read_lost(gpu, &job, tiles)?);
        }
        self.add(findings, self.read_log(gpu, &job, &start, &status)?, &start, &status);
        if status.broken == 0 { Ok(()) } else { Err(self.layout.tables_lost()) }
    }

    fn read_status(&self, gpu: &Gpu, job: &Job) -> Result<Status> {
        let mut status = [Status::default()];
        self.load(gpu, job.status, &mut status).map(|()| status[0])
    }

    fn read_lost(&self, gpu: &Gpu, job: &Job, tiles: Range<usize>) -> Result<Lost> {
        let mut digests = vec![0u64; tiles.len()];
        self.load(gpu, job.lost + tiles.start as u64, &mut digests)?;
        // No kernel would ever take back a flip in the note on a tile that is skipped.
        let is_skipped = |tile| tile < self.layout.tiles && self.layout.tile(tile).0.skipped;
        Ok(tiles.zip(digests).filter(|&(tile, digest)| digest != 0 && !is_skipped(tile)).collect())
    }

    fn read_log(&self, gpu: &Gpu, job: &Job, before: &Status, now: &Status) -> Result<Vec<Entry>> {
        let [begun, complete] = now.entries_since(before);
        let (count, first) = (begun.min(complete), before.logged % job.log_capacity);
        let mut entries = vec![Entry::default(); count.min(job.log_capacity) as usize];
        let (straight, wrapped) =
            entries.split_at_mut(count.min(job.log_capacity - first) as usize);
        for (first, part) in [(first, straight), (0, wrapped)] {
            if !part.is_empty() {
                self.load(gpu, job.log + first * size_of::<Entry>() as u64 / 8, part)?;
            }
        }
        Ok(entries)
    }

    fn add(&self, findings: &mut Findings, mut entries: Vec<Entry>, before: &Status, now: &Status) {
        // Threads log in any order; the reference goes by address.
        entries.sort_by_key(|entry| entry[0]);
        findings.note(entries.into_iter().filter_map(|entry| job::change(&self.layout, entry)));
        findings.repaired += now.repaired.saturating_sub(before.repaired);
        findings.approximate += now.approximate.saturating_sub(before.approximate);
        findings.check_data += now.check_data.saturating_sub(before.check_data);
    }
}
