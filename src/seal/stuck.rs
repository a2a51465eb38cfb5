//! A repair is not believed until it has held: repaired elements are read again after the forward.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::layout::Seal;
use super::scan::Desk;
use super::shard::Shard;
use super::state::State;
use super::{Guard, judge, retire};
use crate::backend::Findings;
use crate::backend::memory::{self, Place};
use crate::config::{Config, Policy};
use crate::device::{Device, Stream};
use crate::error::{Cause, IntegrityError, Result};
use crate::log::Line;
use crate::report::{Damage, Tier};
use crate::support::text::printable;

/// After a larger repair than this, all tiles are read again instead.
const MOST_FRESH: usize = 1024;
/// A cell may leak slowly, so on the host a few stay watched for a while after they have held.
const MOST_KEPT: usize = 10;
const KEPT_FOR: Duration = Duration::from_secs(10);
/// So many repairs in a row that do not hold are no coincidence.
const STRIKES: u32 = 3;

/// The elements that were repaired lately.
#[derive(Default)]
pub(super) struct Cells {
    watched: BTreeMap<(Device, usize), Cell>,
    /// More were repaired than are watched.
    overflowed: bool,
    /// Grows whenever a watched cell on the host is found wrong again, by whichever thread.
    pub relapses: u64,
}

struct Cell {
    place: Place,
    /// What the repair wrote, and which bits it changed.
    written: u64,
    changed: u64,
    /// That was a guess, so other values may be right too.
    is_guess: bool,
    repaired_at: Instant,
    /// It has not been read since.
    is_fresh: bool,
    /// How many repairs in a row have not held.
    strikes: u32,
}

impl Cell {
    fn is_wrong_again(&self, now: u64) -> bool {
        // Other bits may flip too, but a value that differs in many is a write or a new fault.
        let wrong = now ^ self.written;
        if self.is_guess {
            return wrong == self.changed;
        }
        wrong & self.changed != 0 && (wrong & !self.changed).count_ones() <= 1
    }

    fn read_on_host(&self) -> Result<u64> {
        let mut bytes = [0; 8];
        // SAFETY: cells lie in the regions of the seal, which the caller may touch.
        unsafe {
            memory::read_now(Device::Cpu, self.place.address, &mut bytes[..self.place.width])?
        };
        Ok(u64::from_le_bytes(bytes))
    }
}

impl Cells {
    pub fn is_idle(&self) -> bool {
        self.watched.is_empty() && !self.overflowed
    }

    pub fn clear(&mut self) {
        (self.watched, self.overflowed) = (BTreeMap::new(), false);
    }

    pub fn forget(&mut self, place: &Place) {
        self.watched.remove(&(place.device, place.address));
    }

    /// Keeps the cells that `keep` accepts.
    pub fn retain(&mut self, keep: impl Fn(&Place) -> bool) {
        self.watched.retain(|_, cell| keep(&cell.place));
    }

    /// The cells in which the last repair has not held.
    pub fn failing(&self) -> impl Iterator<Item = Place> {
        self.watched.values().filter(|cell| cell.strikes > 0).map(|cell| cell.place)
    }

    /// Takes in the repairs of one scan.
    pub fn watch(&mut self, shard: &Shard, findings: &Findings, config: &Config) {
        // Under `exact`, a tile that needed the exponent repair stays lost whatever becomes of it.
        let counts = |tier| tier != Tier::Exponent || config.policy == Policy::ZScore;
        let mut repairs = findings.changes.iter().filter(|change| change.tier.is_some_and(counts));
        for change in repairs.by_ref().take(MOST_FRESH) {
            let (place, changed) = (shard.place(change), change.old ^ change.new);
            let old = self.watched.remove(&(place.device, place.address));
            let again = old.filter(|old| old.is_wrong_again(change.old));
            self.relapses += u64::from(again.is_some() && place.device == Device::Cpu);
            let (written, strikes) = (change.new, again.map_or(0, |old| old.strikes));
            let (repaired_at, is_guess) = (Instant::now(), change.tier == Some(Tier::Exponent));
            let cell =
                Cell { place, written, changed, is_guess, repaired_at, is_fresh: true, strikes };
            self.watched.insert((place.device, place.address), cell);
        }
        self.overflowed |= repairs.next().is_some();
    }

    pub fn has_wrong_on_host(&self) -> Result<bool> {
        for cell in self.watched.values().filter(|cell| cell.place.device == Device::Cpu) {
            if cell.is_wrong_again(cell.read_on_host()?) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Reads the cells, or only the fresh ones, and returns those that are wrong again.
    fn read(&mut self, streams: &[Stream], only_fresh: bool) -> Result<Vec<Place>> {
        let is_due = |cell: &Cell| cell.is_fresh || !only_fresh;
        let on_gpus = self.watched.values().filter(|c| is_due(c) && c.place.device != Device::Cpu);
        let on_gpus: Vec<Place> = on_gpus.map(|cell| cell.place).collect();
        for places in on_gpus.chunk_by(|a, b| a.device == b.device) {
            wait_for_forward(places[0].device, streams)?;
        }
        let mut from_gpus = match on_gpus.is_empty() {
            true => Vec::new(),
            // SAFETY: as for `Cell::read_on_host`.
            false => unsafe { memory::gather_now(on_gpus)? },
        }
        .into_iter();
        let mut wrong = Vec::new();
        for cell in self.watched.values_mut().filter(|cell| is_due(cell)) {
            let now = if cell.place.device == Device::Cpu {
                if cell.is_fresh {
                    // SAFETY: as for `Cell::read_on_host`.
                    unsafe { retire::evict(cell.place.address) };
                }
                cell.read_on_host()?
            } else {
                from_gpus.next().unwrap_or(cell.written)
            };
            if cell.is_wrong_again(now) {
                // Forwards that overlap see one failure of one repair.
                cell.strikes += u32::from(cell.is_fresh || cell.strikes == 0);
                self.relapses += u64::from(cell.place.device == Device::Cpu);
                wrong.push(cell.place);
            } else {
                cell.strikes = 0;
            }
            cell.is_fresh = false;
        }
        let mut room = MOST_KEPT;
        self.watched.retain(|_, cell| {
            let is_recent =
                cell.place.device == Device::Cpu && cell.repaired_at.elapsed() < KEPT_FOR;
            let keep = cell.strikes > 0 || is_recent && room > 0;
            room = room.saturating_sub(keep.into());
            keep
        });
        Ok(wrong)
    }

    /// The error for the cells that are failing, if any are.
    pub fn error(&self, seal: &Seal) -> Option<IntegrityError> {
        let strikes =
            self.watched.values().map(|cell| cell.strikes).max().filter(|&most| most > 0)?;
        let cause = if strikes >= STRIKES { Cause::Stuck } else { Cause::Relapsed };
        Some(IntegrityError::new(cause, self.failing().filter_map(|at| locate(seal, at)).collect()))
    }
}

/// Without its stream, the cells are read at once: a wait for the whole device would ruin captures.
fn wait_for_forward(device: Device, streams: &[Stream]) -> Result<()> {
    let is_known = streams.iter().any(|stream| stream.device == device);
    if is_known { memory::wait(device, streams) } else { Ok(()) }
}

fn locate(seal: &Seal, Place { device, address, width }: Place) -> Option<Damage> {
    let mut regions = seal.regions().filter(|region| region.device == device);
    let region = regions.find(|region| region.index_at(address).is_some())?;
    Some(Damage::new(region, address - region.address..address - region.address + width))
}

impl State {
    /// Reads the latest repairs again, after the work on `streams`, and leaves the memory in which
    /// they have not held if it may. Returns the error for a forward that has run on them.
    pub(super) fn confirm(
        &mut self,
        config: &Config,
        streams: &[Stream],
        only_fresh: bool,
    ) -> Result<Option<IntegrityError>> {
        if self.active().is_err() || self.books.cells.is_idle() {
            return Ok(None);
        }
        let wrong = self.books.cells.read(streams, only_fresh)?;
        let mut unwatched = Vec::new();
        if std::mem::take(&mut self.books.cells.overflowed) {
            self.each_shard(config, |_, Desk { shard, ledger, books, .. }| {
                wait_for_forward(shard.layout.device, streams)?;
                let dirty =
                    shard.backend.find(0..shard.layout.tiles, false, &mut Findings::default())?;
                let news = judge::news(shard, &dirty, &ledger.given_up);
                let mut tiles: Vec<usize> = news.values().flat_map(|t| t.keys().copied()).collect();
                tiles.sort_unstable();
                books.cells.relapses += u64::from(!tiles.is_empty());
                unwatched.extend(shard.layout.damage(tiles.into_iter()));
                Ok(())
            })?;
        }
        let Some(seal) = self.seal.as_ref().filter(|_| !wrong.is_empty()) else {
            return Ok(
                (!unwatched.is_empty()).then(|| IntegrityError::new(Cause::Relapsed, unwatched))
            );
        };
        let (error, books) = (self.books.cells.error(seal), &mut self.books);
        let mut left = Vec::new();
        for (number, place) in wrong.into_iter().enumerate() {
            let page = retire::page_of(place.address);
            if left.contains(&(place.device, page.start)) {
                books.cells.forget(&place);
                continue;
            }
            let is_logged = number < 8;
            let physical =
                (is_logged && place.device == Device::Cpu).then(|| retire::physical(place.address));
            let at = physical
                .flatten()
                .map_or(String::new(), |at| format!(", at physical address {at:#x}"));
            let mut spans = (seal.shards.iter().filter(|shard| shard.layout.device == Device::Cpu))
                .flat_map(|shard| &shard.layout.spans);
            let has_left = config.retire
                && place.device == Device::Cpu
                && (config.owns_pages
                    || spans.any(|span| span.addresses.start <= page.start && page.end <= span.addresses.end))
                // SAFETY: the page holds nothing but guarded weights.
                && unsafe { retire::swap(page.clone()) };
            if has_left {
                left.push((place.device, page.start));
                books.stats.retired += 1;
                books.cells.forget(&place);
            }
            if let Some(Damage { tensor, offset, .. }) = locate(seal, place).filter(|_| is_logged) {
                let then = if has_left { "; that page is retired" } else { "" };
                let tensor = printable(&tensor);
                let text = format!(
                    "stuck memory: a repair did not hold in {tensor} (byte {offset}){at}{then}"
                );
                books.lines.push(Line::new("stuck", text));
            }
        }
        let is_over = books.cells.failing().next().is_none();
        Ok(error.map(|error| {
            if is_over { IntegrityError::new(Cause::Relapsed, error.damaged) } else { error }
        }))
    }
}

impl Guard {
    /// The tensors that hold a failing cell, each list with all that share its memory, and its bytes.
    pub(crate) fn failing_tensors(&self) -> Vec<(Vec<String>, usize)> {
        let (state, mut failing) = (self.state(), Vec::new());
        for shard in state.seal.iter().flat_map(|seal| &seal.shards) {
            let layout = &shard.layout;
            let places = state.books.cells.failing().filter(|place| place.device == layout.device);
            let tiles = places.filter_map(|place| layout.tile_holding(place.address));
            let groups = tiles.map(|tile| layout.tile(tile).0.group);
            failing.extend(groups.map(|group| (layout.names([group]), layout.bytes_of(group))));
        }
        failing.dedup();
        failing
    }
}
