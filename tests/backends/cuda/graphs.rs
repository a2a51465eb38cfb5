//! Scans that are captured in a CUDA graph, and replayed with no host code.

use bitmend::{Config, Guard, Policy, Statistics, internals};

use super::{capture, forward, own_device};
use crate::support::{Memory, Model, TILE, integrity, noise};

#[test]
fn a_replay_repairs_ahead_of_its_forward_and_poll_reports_it() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[9000, 30_000]));
    let output = Memory::new(target, &vec![0; model.kept.len()]);
    for policy in [Policy::Exact, Policy::ZScore] {
        let guard = model.guard(Config::default().policy(policy));
        // A scan in flight must not draw the capture into waiting for it.
        let earlier = guard.begin(&[gpu.stream().stream()]).unwrap();
        let graph = lane.capture(|| {
            let pending = guard.begin(&[lane.stream()]).unwrap();
            lane.copy(output.start(), model.memory.start(), output.len());
            guard.finish(pending).unwrap();
        });
        guard.finish(earlier).unwrap();
        for seed in 0..3 {
            model.inject("flips=4,bits=30", seed).unwrap();
            graph.replay();
            assert_eq!(guard.poll().unwrap().events.len(), 4);
            assert!(output.read() == model.kept && guard.poll().unwrap().clean);
        }
    }
}

#[test]
fn forwards_on_other_streams_do_not_ruin_a_capture() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, other, model) = (gpu.stream(), gpu.stream(), Model::f32(target, &[100]));
    let guard = model.guard(Config::default());
    model.memory.flip(0);
    lane.capture(|| {
        lane.fill(model.memory.start(), 0, 4);
        let report = std::thread::scope(|s| s.spawn(|| forward(&guard, other.stream())).join());
        assert_eq!(report.unwrap().unwrap().repaired, 1);
    });
}

#[test]
fn poll_refuses_a_replay_that_ran_on_damage() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[8 * 4096]));
    let guard = model.guard(Config::default());
    let graph = capture(&guard, lane);
    for scan_first in [false, true] {
        model.memory.write(0, &[0; 20_000]);
        graph.replay();
        if scan_first {
            guard.scan(true).unwrap();
        }
        assert!(integrity(guard.poll()).retryable && model.is_intact());
        graph.replay();
        assert!(guard.poll().unwrap().clean);
    }
    // Damage that no replay met spoils no answer.
    model.memory.write(0, &[0; 20_000]);
    guard.scan(true).unwrap();
    guard.poll().unwrap();

    model.memory.write(0, &noise(7 * TILE, 1));
    graph.replay();
    assert!(!integrity(guard.poll()).retryable && guard.poll().is_err());
}

#[test]
fn a_graph_follows_an_update_in_place() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[5000]));
    let guard = model.guard(Config::default());
    let graph = capture(&guard, lane);
    for value in [1, 2] {
        let update = guard.updating().unwrap();
        model.memory.write(0, &[value; 8]);
        graph.replay();
        let updated = model.memory.read();
        assert_eq!(updated[..8], [value; 8], "a replay during an update repairs nothing");
        // SAFETY: the model outlives the guard.
        unsafe { guard.finish_update(update, model.regions.clone()) }.unwrap();

        model.memory.flip(1000);
        assert!(integrity(guard.poll()).retryable, "that replay was not scanned");
        graph.replay();
        assert!(guard.poll().unwrap().repaired == 1 && model.memory.read() == updated);
    }
}

#[test]
fn a_move_or_a_detach_disables_a_graph_for_good() {
    let Some((target, gpu)) = own_device() else { return };
    let lane = gpu.stream();
    let [model, moved] = [(); 2].map(|()| Model::f32(target, &[5000]));
    // SAFETY: the models outlive the guard.
    let reseal = |guard: &Guard| unsafe { guard.reseal(moved.regions.clone()) }.unwrap();
    for end in [&reseal as &dyn Fn(&Guard), &Guard::detach] {
        let guard = model.guard(Config::default());
        let graph = capture(&guard, lane);
        graph.replay();
        end(&guard);
        // This one gets the graph's control block.
        let _next = model.guard(Config::default());
        for model in [&model, &moved] {
            model.memory.flip(0);
            graph.replay();
            assert!(!model.is_intact());
            model.memory.flip(0);
        }
    }
}

#[test]
fn poll_refuses_each_replay_of_a_graph_whose_weights_have_moved() {
    let Some((target, gpu)) = own_device() else { return };
    let lane = gpu.stream();
    let [model, moved] = [(); 2].map(|()| Model::f32(target, &[5000]));
    let guard = model.guard(Config::default());
    let old = capture(&guard, lane);
    for _ in 0..3 {
        // SAFETY: the models outlive the guard.
        unsafe { guard.reseal(moved.regions.clone()) }.unwrap();
        let new = capture(&guard, lane);
        for _ in 0..2 {
            new.replay();
            assert!(guard.poll().unwrap().clean);
            old.replay();
            assert!(integrity(guard.poll()).retryable);
        }
    }
    old.replay();
    drop(old);
    assert!(model.is_intact() && guard.poll().is_err() && guard.poll().is_ok());
}

#[test]
fn damage_to_the_control_block_is_outvoted_or_reported() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[100]));
    let guard = model.guard(Config::default());
    let graph = capture(&guard, lane);
    let control = Memory::borrowed(target, internals::control_block(&guard).unwrap());
    for word in 0..control.len() / 8 {
        control.flip(64 * word + 20);
        model.memory.flip(word);
        graph.replay();
        let report = guard.poll().unwrap();
        assert_eq!((report.repaired, report.check_data), (1, 1));
    }
    control.write(0, &noise(control.len(), 1));
    model.memory.flip(0);
    graph.replay();
    assert!(integrity(guard.poll()).retryable && !model.is_intact());
    graph.replay();
    assert_eq!(guard.poll().unwrap().repaired, 1);
}

#[test]
fn live_statistics_refuse_a_capture_without_ruining_it() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[100]));
    let guard = model.guard(Config::default().policy(Policy::ZScore).statistics(Statistics::Live));
    lane.capture(|| {
        lane.fill(model.memory.start(), 0, 4);
        let error = guard.begin(&[lane.stream()]).unwrap_err();
        assert!(error.to_string().contains("cannot be captured"), "{error}");
    });
    model.memory.flip(30);
    assert_eq!(forward(&guard, lane.stream()).unwrap().approximate, 1);
}

#[test]
fn a_graph_scans_every_tile_whatever_the_fraction() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[30_000]));
    let guard = model.guard(Config::default().scan_fraction(0.1));
    let graph = capture(&guard, lane);
    let flipped = model.inject("flips=20", 1).unwrap().changes().len();
    graph.replay();
    assert!(guard.poll().unwrap().events.len() == flipped && model.is_intact());
}

#[test]
fn an_update_does_not_make_good_a_replay_that_ran_on_damage() {
    let Some((target, gpu)) = own_device() else { return };
    let model = Model::f32(target, &[1000]);
    let guard = model.guard(Config::default());
    let graph = capture(&guard, gpu.stream());
    model.memory.write(0, &[0; 400]);
    graph.replay();
    // SAFETY: the model outlives the guard.
    unsafe { guard.finish_update(guard.updating().unwrap(), model.regions.clone()) }.unwrap();
    assert!(integrity(guard.poll()).retryable && guard.poll().unwrap().clean);
}

#[test]
fn forwards_go_on_once_a_replay_has_seen_the_weights_reloaded() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[8 * 4096]));
    let guard = model.guard(Config::default());
    let graph = capture(&guard, lane);
    model.memory.write(0, &noise(7 * TILE, 1));
    assert!(!integrity(forward(&guard, lane.stream())).retryable);
    model.memory.write(0, &model.kept);
    graph.replay();
    assert!(forward(&guard, lane.stream()).unwrap().clean);
}
