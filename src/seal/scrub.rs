//! The scrubber: a thread that reads the weights at a steady rate, so that an idle model does not
//! collect more damage than can be repaired.
//!
//! It only looks, a few tiles at a time. When it sees new damage it waits a moment and then has
//! the whole model scanned and repaired.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::Guard;
use super::pass::Request;
use super::state::State;
use crate::backend::Findings;
use crate::code::TILE_BYTES;
use crate::error::{Error, Result};
use crate::support::forks;

/// Few enough tiles that no other thread is woken to help, and that a forward hardly waits.
const MAX_STEP_TILES: usize = 48;
/// A slow scrubber takes about this many steps a second.
const STEPS_PER_SECOND: f64 = 20.0;
/// Locks are not fair, so the scrubber always leaves forwards a gap.
const MIN_PAUSE: Duration = Duration::from_micros(100);
/// The wait before a repair. torch records a write only when it is complete, and one that is
/// still under way must not be taken for damage. It is also the wait while scrubbing is barred.
pub const GRACE: Duration = Duration::from_millis(200);

/// What one step of scrubbing saw.
#[derive(Debug, Clone, Copy)]
pub struct Step {
    /// There is damage that no scan has dealt with.
    pub damaged: bool,
    /// How long to wait before the next step, to keep to the rate.
    pub pause: Duration,
}

/// The shard and the tile where the next step starts.
#[derive(Default)]
pub(super) struct Cursor {
    shard: usize,
    tile: usize,
    /// The last step saw damage. A reseal clears this, so that no repair follows from the old seal.
    damaged: bool,
}

impl State {
    /// Looks at the next tiles, and returns their bytes and whether they hold new damage.
    fn look_ahead(&mut self, count: usize) -> Result<(usize, bool)> {
        let Some(seal) = self.seal.as_mut().filter(|_| self.suspended.is_none()) else {
            return Ok((0, false));
        };
        let Cursor { shard: number, tile, .. } = self.scrubbed;
        let shards = seal.shards.len();
        let (shard, ledger) = (&mut seal.shards[number], &self.ledgers[number]);
        let tiles = tile..shard.backend.tiles().min(tile + count);
        let last = tiles.end == shard.backend.tiles();
        (self.scrubbed.shard, self.scrubbed.tile) =
            if last { ((number + 1) % shards, 0) } else { (number, tiles.end) };

        let mut findings = Findings::default();
        let dirty = shard.backend.peek(tiles.clone(), &mut findings)?;
        let is_new = dirty.iter().any(|(tile, digest)| ledger.given_up.get(tile) != Some(digest));
        let layout = &shard.layout;
        let len = |tile| if tile < layout.tiles { layout.tile(tile).1.len() } else { TILE_BYTES };
        Ok((tiles.map(len).sum(), is_new || findings.check_data > 0))
    }
}

impl Guard {
    /// One step of scrubbing. It writes nothing, and touches nothing during an update.
    pub(crate) fn scrub_step(&self) -> Step {
        let Some(rate) = self.config.scrub_rate else {
            return Step { damaged: false, pause: GRACE };
        };
        let start = Instant::now();
        let count = (rate / STEPS_PER_SECOND) as usize / TILE_BYTES;
        // If a look fails, so does the scan that follows, and that is logged.
        let mut state = self.state();
        let (bytes, damaged) =
            state.look_ahead(count.clamp(1, MAX_STEP_TILES)).unwrap_or((0, true));
        state.scrubbed.damaged = damaged;
        let pause = if bytes == 0 { GRACE } else { Duration::from_secs_f64(bytes as f64 / rate) };
        Step { damaged, pause: pause.saturating_sub(start.elapsed()).max(MIN_PAUSE) }
    }

    /// Whether the last step saw damage. It says so only once.
    pub(crate) fn take_scrub_alarm(&self) -> bool {
        std::mem::take(&mut self.state().scrubbed.damaged)
    }

    /// Repairs after a step that saw damage. What cannot be repaired is only logged here; the next
    /// forward fails for it.
    pub(crate) fn scrub_repair(&self) {
        if self.take_scrub_alarm() {
            let _logged = self.repair(&Request::scrubbing());
        }
    }

    /// The scrubber's round. Returns how long to wait for the next.
    pub(super) fn scrub(&self) -> Duration {
        self.scrub_repair();
        let step = self.scrub_step();
        if step.damaged { GRACE } else { step.pause }
    }
}

/// The running thread. Dropping this stops it, and waits for its step to end.
pub(crate) struct Scrubber {
    thread: Option<(Sender<()>, JoinHandle<()>)>,
    forks: u64,
}

impl Scrubber {
    /// Calls `round` over and over, each time after the pause that it has asked for.
    pub fn start(round: impl Fn() -> Duration + Send + 'static) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let scrub = move || {
            let mut pause = MIN_PAUSE;
            while stopped.recv_timeout(pause) == Err(RecvTimeoutError::Timeout) {
                pause = round();
            }
        };
        let thread = thread::Builder::new().name("bitmend-scrub".into()).spawn(scrub);
        let thread =
            thread.map_err(|e| Error::Device(format!("cannot start the scrubber: {e}")))?;
        Ok(Self { thread: Some((stop, thread)), forks: forks::count() })
    }

    /// True in a forked child, which has no such thread.
    pub fn is_left_behind(&self) -> bool {
        self.forks != forks::count()
    }
}

impl Drop for Scrubber {
    fn drop(&mut self) {
        let Some((stop, thread)) = self.thread.take() else { return };
        if self.is_left_behind() {
            // The channel may be locked for good.
            return std::mem::forget((stop, thread));
        }
        drop(stop);
        // An event handler may drop the guard, on that very thread.
        if thread.thread().id() != thread::current().id() {
            // It fails only if the user's handler panicked, which has been printed.
            let _ = thread.join();
        }
    }
}
