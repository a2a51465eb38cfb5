//! The scan after a forward. A copy of the weights stands in for the forward, between two faults.

use bitmend::{Config, Guard, Policy, Report, Result, internals};

use super::own_device;
use super::rig::{Gpu, Graph, Lane};
use crate::support::{Memory, Model, Target, integrity};

/// A forward whose first `len` bytes of weights are overwritten just before it reads them.
struct Struck {
    model: Model,
    output: Memory,
    lane: Lane,
    len: usize,
}

impl Struck {
    fn new((target, gpu): (Target, Gpu), len: usize) -> Self {
        let model = Model::f32(target, &[1000, 5000]);
        Self { output: Memory::new(target, &model.kept), model, lane: gpu.stream(), len }
    }

    /// `meanwhile` runs on the host once the forward is queued.
    fn run(&self, guard: &Guard, meanwhile: impl FnOnce()) -> Result<Report> {
        let pending = guard.begin(&[self.lane.stream()])?;
        self.lane.fill(self.model.memory.start(), 0x7e, self.len);
        self.lane.copy(self.output.start(), self.model.memory.start(), self.output.len());
        meanwhile();
        guard.finish(pending)
    }

    fn capture(&self, guard: &Guard) -> Graph {
        self.lane.capture(|| drop(self.run(guard, || ()).unwrap()))
    }

    fn was_wrong(&self) -> bool {
        self.output.read() != self.model.kept
    }
}

#[test]
fn a_fault_during_the_forward_is_repaired_and_its_answer_refused() {
    let Some(device) = own_device() else { return };
    for (policy, len) in [(Policy::Exact, 4), (Policy::Exact, 400), (Policy::ZScore, 4)] {
        let (struck, config) = (Struck::new(device, len), Config::default().policy(policy));
        let guard = struck.model.guard(config.clone().recheck(false));
        assert!(struck.run(&guard, || ()).unwrap().clean && struck.was_wrong());

        struck.model.memory.write(0, &struck.model.kept);
        let guard = struck.model.guard(config);
        assert!(integrity(struck.run(&guard, || ())).retryable);
        assert!(guard.scan(false).unwrap().clean && guard.poll().unwrap().clean);
        let graph = struck.capture(&guard);
        for _ in 0..2 {
            graph.replay();
            assert!(integrity(guard.poll()).retryable && struck.was_wrong());
            assert!(guard.scan(false).unwrap().clean && guard.poll().unwrap().clean);
        }
    }
}

#[test]
fn an_answer_is_refused_though_another_scan_has_repaired_the_fault_first() {
    let Some((target, gpu)) = own_device() else { return };
    for len in [4, 400] {
        let struck = Struck::new((target, gpu), len);
        let (guard, other) = (struck.model.guard(Config::default()), gpu.stream());
        let graph = super::capture(&guard, other);
        let repairs: [&dyn Fn(); 3] =
            [&|| drop(guard.scan(true)), &|| drop(super::forward(&guard, other.stream())), &|| {
                graph.replay();
                drop(guard.poll());
            }];
        for repair in repairs {
            let meanwhile = || {
                assert!(struck.was_wrong());
                repair();
                assert!(struck.model.is_intact());
            };
            assert!(integrity(struck.run(&guard, meanwhile)).retryable);
        }
    }
}

#[test]
fn a_repair_ahead_of_the_forward_or_of_check_data_spoils_no_answer() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[1000]));
    let guard = model.guard(Config::default());
    let tables = Memory::check_data(target, &guard);
    // A digest, and a word of the parity.
    for byte in [0, tables.len() / 2] {
        model.memory.flip(5);
        let pending = guard.begin(&[lane.stream()]).unwrap();
        tables.flip(8 * byte);
        let report = guard.finish(pending).unwrap();
        assert_eq!((report.repaired, report.check_data), (1, 1));
    }
}

#[test]
fn a_flip_in_a_counter_of_repairs_refuses_at_most_two_answers() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[100]));
    let guard = model.guard(Config::default());
    let graph = super::capture(&guard, lane);
    // The status follows the check data.
    let start = internals::addresses(&internals::check_data(&guard)[0]).end;
    let status = Memory::borrowed(target, start..start + 8 * 13);
    let runs: [&dyn Fn() -> Result<Report>; 2] =
        [&|| super::forward(&guard, lane.stream()), &|| {
            graph.replay();
            guard.poll()
        }];
    for run in runs {
        // `logged`, `written` and `never_written`.
        for word in [3, 4, 11] {
            status.flip(64 * word + 2);
            assert!(integrity(run()).retryable, "word {word}");
            assert!(run().is_ok() || run().is_ok(), "word {word}");
        }
    }
}

#[test]
fn a_capture_of_half_a_forward_is_refused() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[100]));
    let (guard, mut pending) = (model.guard(Config::default()), None);
    lane.capture(|| pending = guard.begin(&[lane.stream()]).ok());
    let error = guard.finish(pending.unwrap()).unwrap_err().to_string();
    assert!(error.contains("capture the whole forward"), "{error}");
}
