//! Scans that are queued on the user's streams. A copy of the weights stands in for the forward.

use bitmend::{
    Config, DType, Device, Guard, OnFailure, Policy, Region, Report, Statistics, Tier, internals,
};

use super::rig::library;
use super::{forward, own_device};
use crate::support::{Memory, Model, REFERENCE, TILE, Tensor, integrity, noise};

#[test]
fn the_forward_reads_repaired_weights_with_no_help_from_the_host() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[9000, 5, 30_000]));
    let output = Memory::new(target, &vec![0; model.kept.len()]);
    for (policy, fault) in [(Policy::Exact, "flips=20"), (Policy::ZScore, "flips=20,bits=30")] {
        let guard = model.guard(Config::default().policy(policy));
        model.inject(fault, 1).unwrap();
        let pending = guard.begin(&[lane.stream()]).unwrap();
        lane.copy(output.start(), model.memory.start(), output.len());
        assert!(output.read() == model.kept);
        let report = guard.finish(pending).unwrap();
        assert_eq!((report.repaired + report.approximate, report.events.len()), (20, 20));
    }
}

#[test]
fn forwards_that_ran_ahead_of_the_parity_are_refused_as_retryable() {
    let Some((target, gpu)) = own_device() else { return };
    let (streams, model) = ([gpu.stream().stream()], Model::f32(target, &[100, 40_000]));
    let guard = model.guard(Config::default());
    let before = guard.begin(&streams).unwrap();
    model.memory.write(1000, &[0; 30_000]);
    let during = [(); 2].map(|()| guard.begin(&streams).unwrap());
    for pending in during {
        let error = integrity(guard.finish(pending));
        assert!(error.retryable && error.damaged[0].tensor == "t1", "{error}");
        assert!(error.to_string().contains("run the forward again") && model.is_intact());
    }
    assert!(integrity(guard.finish(before)).retryable, "it may have overlapped the damage");
    assert!(forward(&guard, streams[0]).unwrap().clean);
    assert_eq!(guard.stats().repaired, 7500);
}

#[test]
fn damage_beyond_repair_fails_every_forward_until_it_is_gone() {
    let Some((target, gpu)) = own_device() else { return };
    let (stream, model) = (gpu.stream().stream(), Model::f32(target, &[8 * 4096]));
    let guard = model.guard(Config::default());
    model.memory.write(0, &noise(7 * TILE, 1));
    for _ in 0..3 {
        assert!(!integrity(forward(&guard, stream)).retryable);
        assert!(!guard.scan(false).unwrap().clean && guard.poll().is_err());
    }
    assert_eq!(guard.stats().unrecoverable, 2);
    model.memory.write(0, &model.kept);
    assert!(forward(&guard, stream).unwrap().clean && guard.poll().unwrap().clean);
}

#[test]
fn an_approximate_answer_is_given_only_once_the_exponents_are_repaired() {
    let Some((target, gpu)) = own_device() else { return };
    let (stream, model) = (gpu.stream().stream(), Model::f32(target, &[8 * 4096]));
    let guard = model.guard(Config::default().on_failure(OnFailure::Approximate));
    model.memory.write(0, &noise(7 * TILE, 1));
    assert!(integrity(forward(&guard, stream)).retryable);
    assert_eq!(forward(&guard, stream).unwrap().approximate, 2 * 4096);
}

#[test]
fn lost_tables_fail_each_forward_in_flight() {
    let Some((target, gpu)) = own_device() else { return };
    let (streams, model) = ([gpu.stream().stream()], Model::f32(target, &[100]));
    for policy in [Policy::Exact, Policy::ZScore] {
        let guard = model.guard(Config::default().policy(policy));
        let tables = Memory::check_data(target, &guard);
        tables.write(0, &noise(tables.len(), 1));
        for pending in [(); 2].map(|()| guard.begin(&streams).unwrap()) {
            let error = integrity(guard.finish(pending));
            assert!(!error.retryable && error.to_string().contains("tables are destroyed"));
        }
        assert!(model.is_intact());
    }
}

#[test]
fn what_an_abandoned_scan_found_is_reported_later_and_once() {
    let Some((target, gpu)) = own_device() else { return };
    let (streams, model) = ([gpu.stream().stream()], Model::f32(target, &[100]));
    let guard = model.guard(Config::default());
    let later: [&dyn Fn() -> Report; 3] =
        [&|| guard.poll().unwrap(), &|| guard.scan(true).unwrap(), &|| {
            forward(&guard, streams[0]).unwrap()
        }];
    for report in later {
        model.memory.flip(70);
        drop(guard.begin(&streams).unwrap());
        assert!(guard.scan(false).unwrap().clean);
        assert_eq!(report().events.iter().map(|event| event.index).collect::<Vec<_>>(), [2]);
        assert!(report().clean);
    }
    model.memory.flip(70);
    drop(guard.begin(&streams).unwrap());
    guard.detach();
    assert_eq!(guard.stats().repaired, 4);
}

#[test]
fn the_log_is_bounded_and_the_counts_are_exact() {
    let Some((target, gpu)) = own_device() else { return };
    let count = Report::MAX_EVENTS + 500;
    let model = Model::new(target, &[Tensor::weights(DType::BF16, count, 1)]);
    let guard = model.guard(Config::default().policy(Policy::ZScore));
    model.memory.xor(0, &[0, 0x40].repeat(count));
    let report = forward(&guard, gpu.stream().stream()).unwrap();
    assert_eq!((report.approximate, report.events.len()), (count as u64, Report::MAX_EVENTS));
    assert!(report.events.iter().all(|event| event.tier == Some(Tier::Exponent)));
    model.memory.flip(14);
    assert_eq!(guard.scan(true).unwrap().events.len(), 1);
}

#[test]
fn a_block_repairs_more_tiles_than_it_has_threads() {
    // The double runs three blocks of 256 threads.
    const TILES: usize = 800;
    let Some((target, gpu)) = own_device() else { return };
    let model = Model::new(target, &[Tensor::noise(DType::U8, TILES * TILE, 1)]);
    let guard = model.guard(Config::default());
    [0, 767, 768, TILES - 1].into_iter().for_each(|tile| model.memory.flip(8 * tile * TILE + 3));
    assert_eq!(forward(&guard, gpu.stream().stream()).unwrap().repaired, 4);
    assert!(model.is_intact());
}

#[test]
fn calls_that_wait_come_after_the_users_work_on_any_stream() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[100]));
    let start = model.memory.start();
    lane.fill(start, 7, 400);
    let guard = model.guard(Config::default());
    assert!(guard.scan(true).unwrap().clean);

    lane.fill(start, 0, 4);
    assert_eq!(guard.scan(true).unwrap().repaired, 1);
    lane.fill(start, 0, 4);
    assert_eq!(guard.finish(guard.begin(&[]).unwrap()).unwrap().repaired, 1);
    lane.fill(start, 0, 4);
    let update = guard.updating().unwrap();
    assert_eq!(guard.stats().repaired, 3);
    lane.fill(start, 9, 400);
    // SAFETY: the model outlives the guard.
    unsafe { guard.finish_update(update, model.regions.clone()) }.unwrap();
    assert!(guard.scan(true).unwrap().clean && model.memory.read() == [9; 400]);

    lane.fill(start, 1, 400);
    assert_eq!(model.inject("at=t0[3]", 0).unwrap().changes()[0].old_bits, 0x0101_0101);
}

#[test]
fn tables_outlive_the_scans_in_flight() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[5000]));
    // SAFETY: the model outlives the guard.
    let reseal = |guard: &Guard| unsafe { guard.reseal(model.regions.clone()) }.unwrap();
    for (end, stands) in [(&reseal as &dyn Fn(&Guard), false), (&Guard::detach, true)] {
        let guard = model.guard(Config::default());
        model.memory.flip(3);
        let pending = guard.begin(&[lane.stream()]).unwrap();
        end(&guard);
        assert_eq!(guard.finish(pending).is_ok(), stands);
        assert!(model.is_intact() && guard.stats().repaired == 1);
    }
    let guard = model.guard(Config::default());
    model.memory.flip(3);
    let pending = guard.begin(&[lane.stream()]).unwrap();
    drop(guard);
    drop(pending);
    assert!(model.is_intact());

    let guard = model.guard(Config::default());
    model.memory.write(0, &[0; 4000]);
    let pending = guard.begin(&[lane.stream()]).unwrap();
    drop(guard.updating().unwrap());
    assert!(integrity(guard.finish(pending)).retryable);
}

#[test]
fn one_guard_scans_all_its_devices_together() {
    let Some(((first, gpu), (second, other))) = own_device().zip(own_device()) else { return };
    let models = [REFERENCE, first, second].map(|target| Model::f32(target, &[1000]));
    let region = |(model, n): (&Model, u8)| {
        model.memory.region(&format!("w{n}"), 0, &[(1000, 1)], DType::F32)
    };
    // SAFETY: the models outlive the guard.
    let guard =
        unsafe { Guard::new(models.iter().zip(0..).map(region).collect(), Config::default()) };
    let guard = guard.unwrap();
    models.iter().for_each(|model| model.memory.flip(40));
    let pending = guard.begin(&[gpu.stream().stream(), other.stream().stream()]).unwrap();
    assert_eq!((guard.finish(pending).unwrap().repaired, guard.stats().scans), (3, 2));
    assert!(models.iter().all(Model::is_intact));

    let mut current = std::ptr::dangling_mut();
    // SAFETY: the driver writes one handle.
    assert_eq!(unsafe { library::invoke!(cuCtxGetCurrent(&mut current)) }, 0);
    assert!(current.is_null(), "the thread's context is restored");
}

#[test]
fn memory_that_is_not_the_devices_is_refused() {
    let Some((target, _)) = own_device() else { return };
    let mut weights = vec![0f32; 100];
    let region = Region::new("w", weights.as_mut_ptr().cast(), 100, DType::F32);
    // SAFETY: no region is accepted.
    let refusal =
        |device| unsafe { Guard::new(vec![region.clone().on(device)], Config::default()) };
    let error = refusal(target.device).unwrap_err().to_string();
    assert_eq!(error, format!("w is not in the memory of {}", target.device));
    let error = refusal(Device::Cuda(9999)).unwrap_err().to_string();
    assert!(error.starts_with("cuda:9999 cannot be used: the driver knows only"), "{error}");
}

#[test]
fn a_flip_in_the_working_memory_changes_no_weight() {
    let Some((target, gpu)) = own_device() else { return };
    let (stream, model) = (gpu.stream().stream(), Model::f32(target, &[5, 4100]));
    let guard = model.guard(Config::default());
    // The status, and five notes on each of 9 tiles, follow the check data.
    let start = internals::addresses(&internals::check_data(&guard)[0]).end;
    let memory = Memory::borrowed(target, start..start + 8 * (13 + 2 * 9 + 3 * 5));
    for (word, bit) in (0..memory.len() / 8).flat_map(|word| [(word, 0), (word, 35)]) {
        memory.flip(64 * word + bit);
        // It may spoil one report, or raise one false alarm.
        model.memory.flip(word);
        let _ = forward(&guard, stream);
        assert!(model.is_intact(), "word {word}");
        model.memory.flip(word);
        assert_eq!(forward(&guard, stream).unwrap().events.len(), 1, "word {word}");
        assert!(model.is_intact());
    }
}

/// With the first tests of this file, it launches every kernel: `scripts/gpu-check` relies on that.
#[test]
fn the_remaining_kernels_find_a_suspect_and_read_all_bytes() {
    let Some((target, _)) = own_device() else { return };
    let seen = [REFERENCE, target].map(|target| {
        let model = Model::f32(target, &[9001]);
        model.memory.flip(30);
        let guard = model.guard(Config::default());
        (guard.coverage().suspects, internals::bare_read(&guard))
    });
    assert!(seen[0].0.contains_key("t0"));
    assert_eq!(seen[0], seen[1]);
}

#[test]
fn the_log_goes_round_and_loses_no_event() {
    let Some((target, gpu)) = own_device() else { return };
    // Its log has 1,024 entries.
    let model = Model::f32(target, &[1000]);
    let guard = model.guard(Config::default().policy(Policy::ZScore));
    for seed in 0..4 {
        let injection = model.inject("flips=700,bits=30", seed).unwrap();
        let report = forward(&guard, gpu.stream().stream()).unwrap();
        let flipped = injection.changes().iter().map(|change| (change.index, change.new_bits));
        assert!(report.events.iter().map(|event| (event.index, event.old_bits)).eq(flipped));
    }
}

#[test]
fn the_second_scan_and_live_statistics_come_after_the_work_on_the_forwards_stream() {
    let Some((target, gpu)) = own_device() else { return };
    let (lane, model) = (gpu.stream(), Model::f32(target, &[100]));
    let guard = model.guard(Config::default());
    let pending = guard.begin(&[lane.stream()]).unwrap();
    lane.fill(model.memory.start(), 0, 4);
    assert!(integrity(guard.finish(pending)).retryable && model.is_intact());

    let guard = model.guard(Config::default().policy(Policy::ZScore).statistics(Statistics::Live));
    lane.fill(model.memory.start(), 0x7e, 4);
    assert_eq!(forward(&guard, lane.stream()).unwrap().approximate, 1);
}
