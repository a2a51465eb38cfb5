//! What may happen while the user captures a graph, on that thread or on another.

use bitmend::{Config, Guard, Policy, Statistics, internals};
use cudarc::driver::sys::CUstreamCaptureMode::*;

use super::rig::Gpu;
use super::{capture, forward, own_device};
use crate::support::{Memory, Model, Target, integrity};

/// Calls `prepare`, and then `work` in the middle of a capture, which panics if it is ruined: on
/// the capturing thread and on another, in each mode that torch uses.
fn during_captures<T: Send>(
    (target, gpu): (Target, Gpu),
    prepare: impl Fn() -> T,
    work: impl Fn(T) + Sync,
) {
    let (lane, scratch) = (gpu.stream(), Memory::new(target, &[0; 4]));
    for mode in [CU_STREAM_CAPTURE_MODE_GLOBAL, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL] {
        for elsewhere in [false, true] {
            let prepared = prepare();
            lane.capture_in(mode, || {
                lane.fill(scratch.start(), 1, 4);
                if elsewhere {
                    std::thread::scope(|scope| drop(scope.spawn(|| work(prepared))));
                } else {
                    work(prepared);
                }
            });
        }
    }
}

#[test]
fn the_scrubber_finds_and_repairs() {
    let Some((target, gpu)) = own_device() else { return };
    let (model, config) = (Model::f32(target, &[1000]), Config::default().scrub_rate(1e9));
    let guard = model.guard(internals::scrubbed_by_hand(config));
    let _graph = capture(&guard, gpu.stream());
    let scrub = |()| {
        assert_eq!(internals::scrub(&guard), internals::GRACE);
        internals::scrub(&guard);
        assert_ne!(internals::scrub(&guard), internals::GRACE);
    };
    during_captures((target, gpu), || model.memory.write(0, &[0; 400]), scrub);
    assert!(model.is_intact() && guard.stats().repaired == 400);
}

#[test]
fn poll_waits_for_a_replay_and_applies_the_parity() {
    let Some((target, gpu)) = own_device() else { return };
    let model = Model::f32(target, &[1000]);
    let guard = model.guard(Config::default());
    let graph = capture(&guard, gpu.stream());
    let replay = || {
        model.memory.write(0, &[0; 400]);
        graph.replay();
    };
    during_captures((target, gpu), replay, |()| assert!(integrity(guard.poll()).retryable));
    assert!(model.is_intact());
}

#[test]
fn a_captured_guard_is_dropped_or_detached() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[1000]));
    let prepare = || {
        assert!(model.is_intact(), "the replay that was queued got its scan");
        let guard = model.guard(Config::default());
        let graph = capture(&guard, lane);
        model.memory.flip(3);
        graph.replay();
        guard
    };
    for end in [drop, |guard: Guard| guard.detach()] {
        during_captures((target, gpu), prepare, end);
    }
}

#[test]
fn a_forward_runs_on_another_stream_under_any_option() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[1000]));
    let live = Config::default().policy(Policy::ZScore).statistics(Statistics::Live);
    for config in [Config::default().recheck(true), Config::default().scan_fraction(0.99), live] {
        let guard = model.guard(config);
        let run = |()| {
            let reports = [(); 2].map(|()| forward(&guard, lane.stream()));
            let mut events = reports.iter().flatten().flat_map(|report| &report.events);
            // Under `recheck` a forward that follows a repair on the device is refused.
            assert!(reports[0].is_err() || events.next().is_some());
            assert!(reports[1].is_ok());
        };
        during_captures((target, gpu), || model.memory.flip(30), run);
        assert!(model.is_intact());
    }
}
