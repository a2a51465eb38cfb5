//! The scrubber: a thread that reads the weights at a steady rate, so that an idle model does not
//! collect more damage than can be repaired.
//!
//! It only looks, a few tiles at a time. When it sees new damage it waits a moment and then has
//! the whole model scanned and repaired.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::scan::Extent;
use super::{Guard, State};
use crate::backend::Findings;
use crate::code::TILE_BYTES;
use crate::error::{Error, Result};
use crate::report::Report;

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
        let Some(seal) = self.seal.as_mut().filter(|_| !self.updating) else {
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
        shard.backend.scan(tiles.clone(), false, &ledger.given_up, &mut findings)?;
        // A read-only tile stays as it is, and a look lists its wrong elements again.
        let layout = &shard.layout;
        findings.changes.retain(|change| {
            let tile = layout.spans[change.span].first_tile + change.offset / TILE_BYTES;
            !ledger.given_up.contains_key(&tile)
        });
        findings.lost.retain(|tile, digest| ledger.given_up.get(tile) != Some(digest));
        let len = |tile| if tile < layout.tiles { layout.tile(tile).1.len() } else { TILE_BYTES };
        Ok((tiles.map(len).sum(), !findings.is_clean()))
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

    /// Repairs after a step that saw damage, and returns the call that tells the user. What cannot
    /// be repaired is only logged here; the next forward fails for it.
    pub(crate) fn scrub_repair(&self) -> impl FnOnce() {
        let mut state = self.state();
        let (mut report, mut lines) = (Report::CLEAN, Vec::new());
        if state.scrubbed.damaged && state.active().is_ok() {
            match state.scan(&self.config, Extent::Whole, true) {
                Ok(outcome) => {
                    report = outcome.report;
                    lines = state.note(&mut report);
                }
                Err(error) => lines.extend(state.journal.fail(&error)),
            }
        }
        move || self.tell(&report, &lines)
    }
}

/// The running thread. Dropping this stops it, and waits for its step to end.
pub(crate) struct Scrubber {
    thread: Option<(Sender<()>, JoinHandle<()>)>,
    process: u32,
}

impl Scrubber {
    /// Starts scrubbing for `guard`, if its options ask for that. `gate` calls its argument if the
    /// sealed regions are safe to touch, and keeps them so meanwhile; it must not block.
    pub fn start(
        guard: &Guard,
        gate: impl Fn(&mut dyn FnMut()) + Send + 'static,
    ) -> Result<Option<Self>> {
        if guard.config.scrub_rate.is_none() {
            return Ok(None);
        }
        forks::watch();
        let (guard, (stop, stopped)) = (guard.twin(), mpsc::channel());
        let scrub = move || {
            let wait = |time| stopped.recv_timeout(time) == Err(RecvTimeoutError::Timeout);
            let mut pause = MIN_PAUSE;
            while wait(pause) {
                let mut step = Step { damaged: false, pause: GRACE };
                forks::hold_off(|| gate(&mut || step = guard.scrub_step()));
                if step.damaged && wait(GRACE) {
                    let mut tell = None;
                    forks::hold_off(|| gate(&mut || tell = Some(guard.scrub_repair())));
                    // The user's handler runs with nothing held, so it may update or fork.
                    tell.into_iter().for_each(|tell| tell());
                }
                pause = step.pause;
            }
        };
        let thread = thread::Builder::new().name("bitmend-scrub".into()).spawn(scrub);
        let thread =
            thread.map_err(|e| Error::Device(format!("cannot start the scrubber: {e}")))?;
        Ok(Some(Self { thread: Some((stop, thread)), process: std::process::id() }))
    }
}

impl Drop for Scrubber {
    fn drop(&mut self) {
        let Some((stop, thread)) = self.thread.take() else { return };
        if self.process != std::process::id() {
            // A forked child has no such thread, and the channel may be locked for good.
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

/// A child forked in the middle of a step would inherit the guard's lock, and no thread to free it.
mod forks {
    use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

    static STEPS: AtomicUsize = AtomicUsize::new(0);
    static FORKS: AtomicUsize = AtomicUsize::new(0);

    /// Calls `step` unless a fork is under way, and makes any fork wait for it.
    pub fn hold_off(step: impl FnOnce()) {
        struct Counted;
        impl Drop for Counted {
            fn drop(&mut self) {
                STEPS.fetch_sub(1, SeqCst);
            }
        }
        STEPS.fetch_add(1, SeqCst);
        let _counted = Counted;
        if FORKS.load(SeqCst) == 0 {
            step();
        }
    }

    #[cfg(not(unix))]
    pub fn watch() {}

    #[cfg(unix)]
    pub fn watch() {
        extern "C" fn before() {
            FORKS.fetch_add(1, SeqCst);
            while STEPS.load(SeqCst) > 0 {
                std::thread::sleep(super::MIN_PAUSE);
            }
        }
        extern "C" fn in_parent() {
            FORKS.fetch_sub(1, SeqCst);
        }
        extern "C" fn in_child() {
            FORKS.store(0, SeqCst);
            STEPS.store(0, SeqCst);
        }
        static ONCE: std::sync::Once = std::sync::Once::new();
        ONCE.call_once(|| {
            // SAFETY: the handlers only touch atomics and sleep, which is allowed around a fork.
            unsafe { libc::pthread_atfork(Some(before), Some(in_parent), Some(in_child)) };
        });
    }
}
