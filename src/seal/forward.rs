//! The protocol around a forward: a scan ahead of it, and the verdict on its answer afterwards.
//!
//! On a GPU the forward is queued behind the scan before the host knows what that found. The device
//! repairs inside tiles by itself. Any other damage reaches the forward, whose answer is refused.

use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::Guard;
use super::pass::Request;
use super::scan::{self, Desk, Extent, Mode, Outcome};
use super::state::State;
use crate::backend::{Backend, Exposure, Findings, Lost, Queue, Receipt, Ticket};
use crate::config::{Config, OnFailure};
use crate::device::Stream;
use crate::error::{Cause, Error, IntegrityError, Result};
use crate::report::{Damage, Report};

/// One item for each GPU, with the number of its shard.
pub(super) type PerDevice<T> = SmallVec<[(usize, T); 2]>;

/// A scan that was started ahead of a forward. Hand it to [`Guard::finish`].
///
/// If it is dropped instead, what the scan found goes into a later report.
#[derive(Debug)]
#[must_use = "the forward's answer is not to be trusted until `Guard::finish` accepts this"]
pub struct Pending {
    /// From the devices that have been heard.
    pub(crate) report: Report,
    tickets: PerDevice<Ticket>,
    /// Where the forward runs.
    pub(crate) streams: SmallVec<[Stream; 2]>,
    generation: u64,
    /// The guard's counts before the forward.
    pub(crate) disturbances: u64,
    relapses: u64,
    /// The time that it took to queue the scans.
    spent: Duration,
}

impl Pending {
    pub(super) fn new(
        state: &State,
        streams: &[Stream],
        tickets: PerDevice<Ticket>,
        spent: Duration,
    ) -> Self {
        Self {
            report: Report::CLEAN,
            tickets,
            streams: streams.into(),
            generation: state.generation,
            disturbances: state.disturbances(),
            relapses: state.books.cells.relapses,
            spent,
        }
    }

    pub(crate) fn is_queued(&self) -> bool {
        !self.tickets.is_empty()
    }

    /// Fails unless the weights were the same from this scan to the `second`. A flip in between is
    /// either found by that one or was counted by another, and both move the count.
    pub(crate) fn rechecked(self, second: Self) -> Result<Report> {
        if second.disturbances != self.disturbances {
            return Err(IntegrityError::new(Cause::Disturbed, Vec::new()).into());
        }
        let (mut report, mut second) = (self.report, second.report);
        if !second.damaged.is_empty() {
            // Both scans report the damage that stands.
            (report.damaged, second.approximate) = (Vec::new(), 0);
        }
        report.absorb(second);
        Ok(report)
    }
}

/// True unless this is an error that another try would meet too.
pub(crate) fn is_passing(verdict: &Result<()>) -> bool {
    matches!(verdict, Ok(()) | Err(Error::Integrity(IntegrityError { retryable: true, .. })))
}

impl Guard {
    /// Starts the scan that goes ahead of a forward. Run the forward next, then call
    /// [`Self::finish`], even if the forward failed: damage may be why.
    ///
    /// `streams` names the stream that the forward will use on each GPU. The scan is queued there,
    /// or captured if the stream is being captured, and is not waited for. Host memory, and a GPU
    /// with no stream named or with live statistics, is scanned and repaired before this returns.
    pub fn begin(&self, streams: &[Stream]) -> Result<Pending> {
        self.pass_unasked(&Request { streams, queued: true, ..Request::now(Extent::Share) })
    }

    /// Waits for the scan that [`Self::begin`] started, but not for the forward. On an error, throw
    /// the forward's answer away; if it is [retryable](IntegrityError::retryable), run it again.
    ///
    /// With several forwards in flight, each repair is in one report, not always its own forward's.
    ///
    /// After a repair, and under [`Config::recheck`], it does wait for the streams that `begin` was
    /// given, which must still exist, and then reads weights again.
    pub fn finish(&self, mut pending: Pending) -> Result<Report> {
        self.collect(&mut pending, true)?;
        let held = self.confirm(&pending);
        if !self.config.recheck || !is_passing(&held) || !self.can_recheck(&pending)? {
            return held.map(|()| pending.report);
        }
        let request = Request { streams: &pending.streams, ..Request::now(Extent::Whole) };
        let second = self.pass_unasked(&request)?;
        pending.rechecked(second).and_then(|report| held.map(|()| report))
    }

    /// Hears the scans that were queued. Without `may_write`, no region is touched.
    pub(crate) fn collect(&self, pending: &mut Pending, may_write: bool) -> Result<()> {
        if !pending.is_queued() {
            return Ok(());
        }
        let start = Instant::now();
        let wait = |(shard, ticket): (usize, Ticket)| Ok((shard, ticket.wait()?));
        let receipts = pending.tickets.drain(..).map(wait).collect::<Result<PerDevice<_>>>()?;
        let mode = if may_write { Mode::Repair } else { Mode::Look };
        let hear =
            |state: &mut State| state.hear(&self.config, pending.generation, &receipts, mode);
        let (mut state, mut judgement) = self.attempt(self.state(), hear)?;
        state.books.stats.time_scan(pending.spent + start.elapsed());
        self.announce(state, &mut judgement.outcome.report);
        pending.report.absorb(judgement.verdict()?);
        Ok(())
    }

    /// False if [`Self::confirm`] has nothing to do.
    pub(crate) fn has_to_confirm(&self, pending: &Pending) -> bool {
        self.shared.is_watching_cells.load(SeqCst)
            || self.shared.relapses.load(SeqCst) != pending.relapses
    }

    /// Fails unless the latest repairs have held since the scan.
    pub(crate) fn confirm(&self, pending: &Pending) -> Result<()> {
        if !self.has_to_confirm(pending) {
            return Ok(());
        }
        let confirm = |state: &mut State| state.confirm(&self.config, &pending.streams, false);
        let (state, error) = self.attempt(self.state(), confirm)?;
        // Another thread's scan may have repaired the cell again.
        let missed = state.books.cells.relapses != pending.relapses;
        self.release(state, Vec::new(), &[]);
        let error =
            error.or_else(|| missed.then(|| IntegrityError::new(Cause::Relapsed, Vec::new())));
        error.map_or(Ok(()), |error| Err(error.into()))
    }

    /// Whether there are weights to scan again after a forward. It fails if they are not the same.
    pub(crate) fn can_recheck(&self, pending: &Pending) -> Result<bool> {
        let state = self.state();
        let is_same = state.disturbances() == pending.disturbances;
        match &state.seal {
            None if is_same => Ok(false),
            Some(_) if state.suspended.is_none() => Ok(true),
            _ => Err(IntegrityError::new(Cause::Disturbed, Vec::new()).into()),
        }
    }

    /// Collects what scans found that ran without the host, and fails while known damage remains.
    /// It starts no scan.
    ///
    /// After replaying a CUDA graph, call it before using the output: it waits for the graph's scan,
    /// and fails with a [retryable](IntegrityError::retryable) error if a replay ran on damage.
    pub fn poll(&self) -> Result<Report> {
        let mut state = self.state();
        let mut judgement = state.poll(&self.config)?;
        let relapse = state.confirm(&self.config, &[], true);
        let standing = state.books.cells.error(state.active()?);
        self.announce(state, &mut judgement.outcome.report);
        let report = judgement.verdict()?;
        relapse?.or(standing).map_or(Ok(report), |error| Err(error.into()))
    }
}

/// What queued scans found, and whether the forwards behind them can be trusted.
struct Judgement {
    outcome: Outcome,
    /// The damage, as far as it is still known, that makes an answer worthless.
    spoilt_by: Option<Vec<Damage>>,
}

impl Judgement {
    fn new(outcome: Outcome) -> Self {
        Self { outcome, spoilt_by: None }
    }

    fn expose(&mut self, exposure: Exposure, config: &Config, damage: impl Fn() -> Vec<Damage>) {
        match exposure {
            Exposure::None => {}
            Exposure::KnownDamage if config.on_failure == OnFailure::Approximate => {}
            Exposure::KnownDamage | Exposure::NewDamage => {
                self.spoilt_by.get_or_insert_default().extend(damage());
            }
            Exposure::Changed | Exposure::Unscanned | Exposure::TablesLost => {
                self.spoilt_by.get_or_insert_default();
            }
        }
    }

    /// Adds one device's findings, which `ask` gets from its queue.
    fn hear(
        &mut self,
        mut desk: Desk<'_>,
        mode: Mode,
        ask: impl FnOnce(&mut dyn Queue, &mut Findings) -> Result<Exposure>,
    ) -> Result<()> {
        let (config, mut exposure) = (desk.config, Exposure::None);
        let find = |backend: &mut dyn Backend, given_up: &Lost, findings: &mut Findings| {
            let all = 0..backend.tiles();
            let Some(queue) = backend.queue() else {
                findings.lost.clone_from(given_up);
                return Ok(());
            };
            exposure = ask(queue, findings)?;
            // An earlier call may have failed between fetching these tiles and dealing with them.
            if exposure == Exposure::KnownDamage && findings.lost != *given_up {
                exposure = Exposure::NewDamage;
            }
            // The parity rebuilds a tile from all others, so those have to be repaired first.
            if mode != Mode::Look && config.scan_fraction < 1.0 && findings.lost != *given_up {
                backend.scan(all, true, given_up, findings)?;
            }
            Ok(())
        };
        self.outcome.absorb(desk.conclude(mode, None, find)?);
        let Desk { shard, ledger, .. } = desk;
        if exposure == Exposure::TablesLost {
            return Err(shard.layout.tables_lost());
        }
        self.expose(exposure, config, || shard.layout.damage(ledger.last_lost.iter().copied()));
        Ok(())
    }

    fn verdict(self) -> Result<Report> {
        let report = self.outcome.verdict()?;
        match self.spoilt_by {
            None => Ok(report),
            Some(damage) => Err(IntegrityError::new(Cause::Overtaken, damage).into()),
        }
    }
}

impl State {
    fn hear(
        &mut self,
        config: &Config,
        generation: u64,
        receipts: &[(usize, Receipt)],
        mode: Mode,
    ) -> Result<Judgement> {
        let mut judgement = Judgement::new(Outcome::CLEAN);
        if generation != self.generation || self.active().is_err() {
            // The findings were collected when the guard let go of those weights.
            receipts.iter().for_each(|(_, r)| judgement.expose(r.exposure, config, Vec::new));
            return Ok(judgement);
        }
        self.each_shard(config, |number, desk| {
            let Some((_, receipt)) = receipts.iter().find(|(shard, _)| *shard == number) else {
                return Ok(());
            };
            judgement.hear(desk, mode, |queue, findings| {
                queue.collect(receipt, findings).map(|()| receipt.exposure)
            })
        })?;
        Ok(judgement)
    }

    fn poll(&mut self, config: &Config) -> Result<Judgement> {
        self.active()?;
        if let Some(error) = &self.tables_lost {
            return Err(error.clone().into());
        }
        let mut judgement = Judgement::new(self.taints(config));
        self.each_shard(config, |_, desk| {
            if desk.shard.backend.queue().is_some() {
                return judgement.hear(desk, Mode::Repair, |queue, findings| queue.poll(findings));
            }
            let mut standing =
                scan::standing(desk.shard, desk.ledger.lost_weights(desk.shard), config);
            standing.explain(desk.books);
            judgement.outcome.absorb(standing);
            Ok(())
        })?;
        Ok(judgement)
    }
}
