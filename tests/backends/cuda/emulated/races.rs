//! Scans that run at the same time on several streams, their blocks interleaved by seed.
//!
//! A copy of the weights stands in for each forward, so a test sees what an answer was made from.

use bitmend::{Config, Guard, OnFailure, Policy, Report, Result};

use super::own_double;
use crate::cuda::double::Double;
use crate::cuda::forward;
use crate::cuda::rig::{Gpu, Graph, Lane};
use crate::support::{Memory, Model, TILE, Target, noise};

const SEEDS: u64 = 60;

fn interleaving_double() -> Option<(Target, Gpu, Double)> {
    let (target, gpu, double) = own_double()?;
    let able = double.interleave(gpu.ordinal, 0);
    assert!(able, "under AddressSanitizer the double does not interleave; pass `--skip races`");
    Some((target, gpu, double))
}

/// A stream on which forwards run, eagerly or as a graph.
struct Client<'a> {
    model: &'a Model,
    guard: &'a Guard,
    lane: Lane,
    output: Memory,
    graph: Option<Graph>,
}

impl<'a> Client<'a> {
    fn new(model: &'a Model, guard: &'a Guard, lane: Lane, captured: bool) -> Self {
        let output = Memory::new(model.target, &model.kept);
        let mut client = Self { model, guard, lane, output, graph: None };
        client.graph = captured.then(|| lane.capture(|| drop(client.start()().unwrap())));
        client
    }

    /// Queues a forward, and returns the call that gets its verdict.
    fn start(&self) -> Box<dyn FnOnce() -> Result<Report> + '_> {
        if let Some(graph) = &self.graph {
            graph.replay();
            return Box::new(|| self.guard.poll());
        }
        let pending = self.guard.begin(&[self.lane.stream()]).unwrap();
        self.lane.copy(self.output.start(), self.model.memory.start(), self.output.len());
        Box::new(|| self.guard.finish(pending))
    }
}

/// The seeds with which an answer was accepted though it came from other weights than those that
/// stand at the end: of the eager forward, and of the replay beside it.
fn accepted_on_damage(config: Config, damage: impl Fn(&Model)) -> [Vec<u64>; 2] {
    let mut wrong = [Vec::new(), Vec::new()];
    let Some((target, gpu, double)) = interleaving_double() else { return wrong };
    let model = Model::f32(target, &[1000]);
    let guard = model.guard(config);
    let clients = [false, true].map(|captured| Client::new(&model, &guard, gpu.stream(), captured));
    for seed in 1..=SEEDS {
        damage(&model);
        double.interleave(gpu.ordinal, seed);
        let [eager, replay] = clients.each_ref().map(Client::start);
        let accepted = if seed % 2 == 0 {
            [eager().is_ok(), replay().is_ok()]
        } else {
            let replay = replay().is_ok();
            [eager().is_ok(), replay]
        };
        double.interleave(gpu.ordinal, 0);
        guard.scan(true).unwrap();
        let weights = model.memory.read();
        for ((client, accepted), wrong) in clients.iter().zip(accepted).zip(&mut wrong) {
            wrong.extend((accepted && client.output.read() != weights).then_some(seed));
        }
        model.memory.write(0, &model.kept);
        assert!(guard.scan(true).unwrap().clean && guard.poll().unwrap().clean);
    }
    wrong
}

#[test]
fn no_answer_is_accepted_on_a_tile_that_another_stream_failed_to_mend() {
    let wipe = |model: &Model| model.memory.write(0, &[0; 400]);
    assert_eq!(accepted_on_damage(Config::default(), wipe), [[], []] as [[u64; 0]; 2]);
}

/// A third stream overwrites `len` bytes at any moment. Returns how many wrong answers were accepted,
/// and how many right ones.
fn accepted_under_fire(config: Config, len: usize) -> [usize; 2] {
    let Some((target, gpu, double)) = interleaving_double() else { return [0; 2] };
    let (model, striker) = (Model::f32(target, &[1000]), gpu.stream());
    let guard = model.guard(config);
    let clients =
        [false, true, false].map(|captured| Client::new(&model, &guard, gpu.stream(), captured));
    let mut accepted = [0; 2];
    for seed in 1..=SEEDS {
        double.interleave(gpu.ordinal, seed);
        let verdicts = clients.each_ref().map(Client::start);
        // Each of these takes one turn of the schedule, so they put the fault off.
        (0..seed * seed % 67).for_each(|_| striker.fill(model.memory.start(), 0, 0));
        striker.fill(model.memory.start() + 4 * seed as usize, 0x7e, len);
        let verdicts = verdicts.map(|verdict| verdict().is_ok());
        double.interleave(gpu.ordinal, 0);
        for (client, _) in clients.iter().zip(verdicts).filter(|&(_, is_accepted)| is_accepted) {
            accepted[usize::from(client.output.read() == model.kept)] += 1;
        }
        guard.scan(true).unwrap();
        model.memory.write(0, &model.kept);
        assert!(guard.scan(true).unwrap().clean && guard.poll().unwrap().clean);
    }
    accepted
}

#[test]
fn no_answer_is_accepted_on_a_fault_that_strikes_at_any_moment() {
    if interleaving_double().is_none() {
        return;
    }
    let [wrong, _] = accepted_under_fire(Config::default().recheck(false), 4);
    assert!(wrong > 0, "one scan lets some through");
    for len in [4, 400] {
        let [wrong, right] = accepted_under_fire(Config::default(), len);
        assert!(wrong == 0 && right > 0, "{wrong} wrong and {right} right, with {len} bytes");
    }
}

#[test]
fn no_answer_is_accepted_ahead_of_the_exponent_repair() {
    let Some((target, gpu, double)) = interleaving_double() else { return };
    // The first and the last tile share their places in the parity.
    let model = Model::f32(target, &[6 * TILE / 4 + 100]);
    let guard = model.guard(Config::default().on_failure(OnFailure::Approximate));
    let clients = [false, true].map(|captured| Client::new(&model, &guard, gpu.stream(), captured));
    for seed in 1..=SEEDS / 6 {
        for start in [0, 6 * TILE] {
            model.memory.write(start, &noise(400, seed + start as u64));
        }
        double.interleave(gpu.ordinal, seed);
        let accepted = clients.each_ref().map(Client::start).map(|verdict| verdict().is_ok());
        double.interleave(gpu.ordinal, 0);
        for (client, accepted) in clients.iter().zip(accepted) {
            assert!(!accepted || client.output.read() == model.memory.read(), "seed {seed}");
            assert_eq!(client.start()().unwrap().approximate, 4096 + 100, "seed {seed}");
        }
    }
}

#[test]
fn scans_that_meet_on_a_flip_repair_it_ahead_of_all_their_forwards_and_report_it_once() {
    let Some((target, gpu, double)) = interleaving_double() else { return };
    let model = Model::f32(target, &[300, 300]);
    for policy in [Policy::Exact, Policy::ZScore] {
        let guard = model.guard(Config::default().policy(policy));
        let clients = [false, true, false]
            .map(|captured| Client::new(&model, &guard, gpu.stream(), captured));
        for seed in 1..=SEEDS / 3 {
            let injection = model.inject("flips=5,bits=30", seed).unwrap();
            double.interleave(gpu.ordinal, seed);
            let reports = clients.each_ref().map(Client::start).map(|verdict| verdict().unwrap());
            double.interleave(gpu.ordinal, 0);
            assert!(clients.iter().all(|client| client.output.read() == model.kept), "{seed}");

            let events = reports.iter().flat_map(|report| &report.events);
            let mut found: Vec<_> = events.map(|e| (&e.tensor, e.index, e.old_bits)).collect();
            found.sort();
            let flipped = injection.changes().iter().map(|c| (&c.tensor, c.index, c.new_bits));
            assert_eq!(found, flipped.collect::<Vec<_>>(), "{policy}, seed {seed}");
            assert_eq!(reports.iter().map(|r| r.repaired + r.approximate).sum::<u64>(), 5);
        }
    }
}

#[test]
fn the_scrubber_hides_no_repair_from_the_scans_beside_it_and_counts_none_twice() {
    let Some((target, gpu, double)) = interleaving_double() else { return };
    let model = Model::f32(target, &[1000]);
    let config = Config::default().scrub_rate(1e9);
    let guard = model.guard(bitmend::internals::scrubbed_by_hand(config));
    let client = Client::new(&model, &guard, gpu.stream(), true);
    for seed in 1..=SEEDS / 3 {
        model.memory.flip(seed as usize);
        double.interleave(gpu.ordinal, seed);
        let verdict = client.start();
        bitmend::internals::scrub(&guard);
        verdict().unwrap();
        double.interleave(gpu.ordinal, 0);
        assert_eq!([guard.stats().repaired, guard.history().len() as u64], [seed; 2]);
        assert!(client.output.read() == model.kept);
    }
}

#[test]
fn sealing_and_the_parity_hold_when_blocks_are_interleaved() {
    let Some((target, gpu, double)) = interleaving_double() else { return };
    let (model, stream) = (Model::f32(target, &[4097, 3, 5000]), gpu.stream().stream());
    let medians = format!("{:?}", model.guard(Config::default()).coverage().tensors);
    for seed in 1..=2 {
        double.interleave(gpu.ordinal, seed);
        let guard = model.guard(Config::default());
        assert_eq!(format!("{:?}", guard.coverage().tensors), medians);
        model.memory.write(16_000, &noise(17_000, seed));
        assert!(forward(&guard, stream).is_err() && model.is_intact());
        assert!(forward(&guard, stream).unwrap().clean);
    }
}
