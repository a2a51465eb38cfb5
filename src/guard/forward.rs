//! The protocol around a forward: a scan ahead of it, and the verdict on its answer afterwards.
//!
//! On a GPU the forward is queued behind the scan before the host knows what that found. The device
//! repairs inside tiles by itself. Any other damage reaches the forward, whose answer is refused.

use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::scan::{self, Extent, Ledger, Outcome};
use super::{Guard, State, verdict};
use crate::backend::{Backend, Exposure, Findings, Lost, Queue, Receipt, Ticket, memory};
use crate::config::{Config, OnFailure, Statistics};
use crate::device::Stream;
use crate::error::{Cause, Error, IntegrityError, Result};
use crate::report::{Damage, Report, Stats};
use crate::seal::Shard;

/// One item for each GPU, with the number of its shard.
type PerDevice<T> = SmallVec<[(usize, T); 2]>;

/// A scan that was started ahead of a forward. Hand it to [`Guard::finish`].
///
/// If it is dropped instead, what the scan found goes into a later report.
#[derive(Debug)]
#[must_use = "the forward's answer is not to be trusted until `Guard::finish` accepts this"]
pub struct Pending {
    /// From the devices that were scanned at once.
    report: Report,
    tickets: PerDevice<Ticket>,
    /// Where the forward runs.
    streams: SmallVec<[Stream; 2]>,
    generation: u64,
    /// The guard's count of changed weights before the forward.
    changes: u64,
    /// The time that it took to queue the scans.
    spent: Duration,
}

impl Guard {
    /// Starts the scan that goes ahead of a forward. Run the forward next, then call
    /// [`Self::finish`], even if the forward failed: damage may be why.
    ///
    /// `streams` names the stream that the forward will use on each GPU. The scan is queued there,
    /// or captured if the stream is being captured, and is not waited for. Host memory, and a GPU
    /// with no stream named or with live statistics, is scanned and repaired before this returns.
    pub fn begin(&self, streams: &[Stream]) -> Result<Pending> {
        let (state, start) = (self.state(), Instant::now());
        let (mut state, (mut outcome, tickets)) =
            self.attempt(state, |state| state.begin(&self.config, streams))?;
        let (generation, changes, spent) =
            (state.generation, state.stats.changes(), start.elapsed());
        if tickets.is_empty() {
            state.stats.time_scan(spent);
        }
        self.announce(state, &mut outcome.report);
        Ok(Pending {
            report: verdict(outcome)?,
            tickets,
            streams: streams.into(),
            generation,
            changes,
            spent,
        })
    }

    /// Waits for the scan that [`Self::begin`] started, but not for the forward. On an error, throw
    /// the forward's answer away; if it is [retryable](IntegrityError::retryable), run it again.
    ///
    /// With several forwards in flight, each repair is in one report, not always its own forward's.
    ///
    /// Under [`Config::recheck`] it does wait for the streams that `begin` was given, which must
    /// still exist, and then scans again.
    pub fn finish(&self, pending: Pending) -> Result<Report> {
        let Pending { mut report, tickets, streams, generation, changes, spent } = pending;
        if !tickets.is_empty() {
            let start = Instant::now();
            let wait = |(shard, ticket): (usize, Ticket)| Ok((shard, ticket.wait()?));
            let receipts = tickets.into_iter().map(wait).collect::<Result<PerDevice<_>>>()?;
            let finish = |state: &mut State| state.finish(&self.config, generation, &receipts);
            let (mut state, mut judgement) = self.attempt(self.state(), finish)?;
            state.stats.time_scan(spent + start.elapsed());
            self.announce(state, &mut judgement.outcome.report);
            report.absorb(judgement.verdict()?);
        }
        if self.config.recheck {
            let mut second = self.recheck(&streams, generation, changes)?;
            if !second.damaged.is_empty() {
                // Both scans report the damage that stands.
                (report.damaged, second.approximate) = (Vec::new(), 0);
            }
            report.absorb(second);
        }
        Ok(report)
    }

    /// Fails unless the weights have been the same since a forward began. A flip since then is
    /// either found by this scan or was counted by an earlier one, and both move the count.
    fn recheck(&self, streams: &[Stream], generation: u64, changes: u64) -> Result<Report> {
        let disturbed = || IntegrityError::new(Cause::Disturbed, Vec::new()).into();
        let state = self.state();
        if state.seal.is_none() && state.stats.changes() == changes {
            return Ok(Report::CLEAN);
        } else if state.active().is_err() || state.generation != generation {
            return Err(disturbed());
        }
        state.wait(streams)?;
        let scan = |state: &mut State| state.scan(&self.config, Extent::Whole, true);
        let (state, mut outcome) = self.attempt(state, scan)?;
        let moved = state.stats.changes() != changes;
        self.announce(state, &mut outcome.report);
        verdict(outcome).and_then(|report| if moved { Err(disturbed()) } else { Ok(report) })
    }

    /// Collects what scans found that ran without the host, and fails while known damage remains.
    /// It starts no scan.
    ///
    /// After replaying a CUDA graph, call it before using the output: it waits for the graph's scan,
    /// and fails with a [retryable](IntegrityError::retryable) error if a replay ran on damage.
    pub fn poll(&self) -> Result<Report> {
        let mut state = self.state();
        let mut judgement = state.poll(&self.config)?;
        self.announce(state, &mut judgement.outcome.report);
        judgement.verdict()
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
            Exposure::Unscanned | Exposure::TablesLost => {
                self.spoilt_by.get_or_insert_default();
            }
        }
    }

    /// Adds one device's findings, which `ask` gets from its queue.
    fn hear(
        &mut self,
        (shard, ledger, stats): (&mut Shard, &mut Ledger, &mut Stats),
        config: &Config,
        ask: impl FnOnce(&mut dyn Queue, &mut Findings) -> Result<Exposure>,
    ) -> Result<()> {
        let mut exposure = Exposure::None;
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
            if config.scan_fraction < 1.0 && findings.lost != *given_up {
                backend.scan(all, true, given_up, findings)?;
            }
            Ok(())
        };
        self.outcome.absorb(scan::conclude(shard, ledger, config, true, None, stats, find)?);
        if exposure == Exposure::TablesLost {
            return Err(shard.layout.tables_lost());
        }
        self.expose(exposure, config, || shard.layout.damage(ledger.last_lost.iter().copied()));
        Ok(())
    }

    fn verdict(self) -> Result<Report> {
        let report = verdict(self.outcome)?;
        match self.spoilt_by {
            None => Ok(report),
            Some(damage) => Err(IntegrityError::new(Cause::Overtaken, damage).into()),
        }
    }
}

/// Refuses a capture under an option that needs the host on every forward.
fn vet_capture(shard: &mut Shard, stream: &Stream, config: &Config) -> Result<()> {
    let refusal = if config.statistics == Statistics::Live {
        "statistics `live` cannot be captured in a CUDA graph; use `sealed`"
    } else if config.recheck {
        "recheck cannot be captured in a CUDA graph; capture a guard without it"
    } else {
        return Ok(());
    };
    // SAFETY: whoever made the `Stream` vouched for it.
    let capturing = shard.backend.queue().map(|queue| unsafe { queue.is_capturing(stream.handle) });
    if capturing.transpose()? == Some(true) { Err(Error::Invalid(refusal.into())) } else { Ok(()) }
}

impl State {
    fn begin(
        &mut self,
        config: &Config,
        streams: &[Stream],
    ) -> Result<(Outcome, PerDevice<Ticket>)> {
        self.active()?;
        let (mut outcome, mut tickets) = (self.marks(config, true), PerDevice::new());
        let mut scanned = false;
        let begun = self.each_shard(|number, shard, ledger, stats| {
            let stream = streams.iter().find(|stream| stream.device == shard.layout.device);
            if let Some(stream) = stream {
                vet_capture(shard, stream, config)?;
                if config.statistics == Statistics::Sealed {
                    let tiles = ledger.next_share(shard, config);
                    if let Some(queue) = shard.backend.queue() {
                        // SAFETY: whoever made the `Stream` vouched for it.
                        let ticket = unsafe { queue.enqueue(tiles, stream.handle)? };
                        tickets.extend(ticket.map(|ticket| (number, ticket)));
                        return Ok(());
                    }
                }
            }
            scanned = true;
            memory::wait(shard.layout.device, streams)?;
            outcome.absorb(scan::scan(shard, ledger, config, Extent::Share, true, stats)?);
            Ok(())
        });
        self.stats.scans += u64::from(scanned || !tickets.is_empty());
        begun.map(|()| (outcome, tickets))
    }

    fn finish(
        &mut self,
        config: &Config,
        generation: u64,
        receipts: &[(usize, Receipt)],
    ) -> Result<Judgement> {
        let mut judgement = Judgement::new(Outcome::CLEAN);
        if generation != self.generation || self.active().is_err() {
            // The findings were collected when the guard let go of those weights.
            receipts.iter().for_each(|(_, r)| judgement.expose(r.exposure, config, Vec::new));
            return Ok(judgement);
        }
        self.each_shard(|number, shard, ledger, stats| {
            let Some((_, receipt)) = receipts.iter().find(|(shard, _)| *shard == number) else {
                return Ok(());
            };
            judgement.hear((shard, ledger, stats), config, |queue, findings| {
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
        let mut judgement = Judgement::new(self.marks(config, true));
        self.each_shard(|_, shard, ledger, stats| {
            judgement.hear((shard, ledger, stats), config, |queue, findings| queue.poll(findings))
        })?;
        Ok(judgement)
    }
}
