//! What a guard does over a long life: shares of a scan, rechecks, scrubbing, and its log.

use std::sync::{Arc, Mutex, mpsc};
use std::time::Duration;

use bitmend::{Config, Error, Guard, OnFailure, Policy, Report, Result, Statistics, internals};

use crate::support::{Memory, Model, REFERENCE, TILE, integrity, noise, tuned_targets};

const WORDS: usize = TILE / 4;
/// Long enough for any machine; only a broken scrubber waits it out.
const PATIENCE: Duration = Duration::from_secs(120);

/// A guarded forward, during which `meanwhile` happens.
fn forward(model: &Model, guard: &Guard, meanwhile: impl FnOnce()) -> Result<Report> {
    let pending = guard.begin(&model.target.streams())?;
    meanwhile();
    guard.finish(pending)
}

fn flip_top_exponent_bit(model: &Model, element: usize) {
    model.memory.flip(32 * element + 30);
}

#[test]
fn under_scan_fraction_each_tile_is_scanned_exactly_once_in_each_round() {
    for target in tuned_targets() {
        let model = Model::f32(target, &[3 * WORDS, 2 * WORDS]);
        for policy in [Policy::Exact, Policy::ZScore] {
            let guard = model.guard(Config::default().policy(policy).scan_fraction(0.3));
            let clean_forward = || forward(&model, &guard, || {}).unwrap().clean;
            let mut waits = Vec::new();
            for tile in 0..5 {
                reseal(&model, &guard);
                flip_top_exponent_bit(&model, tile * WORDS + 7);
                assert_eq!(guard.scan(false).unwrap().events.len(), 1, "a look sees everything");
                waits.push((1..=4).find(|_| !clean_forward()).expect("the bound is 4 forwards"));
                assert!(model.is_intact());
            }
            // Under `exact`, the 6 tiles of the parity take their turns too.
            let expected = if policy == Policy::Exact { [1, 1, 2, 2, 2] } else { [1, 2, 3, 4, 4] };
            assert_eq!(waits, expected);
            assert_eq!(guard.scan(true).unwrap().detection_delay, 4);
        }
    }
}

/// It also starts the rotation of shares again.
fn reseal(model: &Model, guard: &Guard) {
    // SAFETY: the regions are those that the guard has.
    unsafe { guard.reseal(model.regions.clone()) }.unwrap();
}

#[test]
fn damage_in_one_share_brings_on_a_whole_scan_and_an_update_never_seals_any_in() {
    for target in tuned_targets() {
        let model = Model::f32(target, &[20 * WORDS]);
        let guard = model.guard(Config::default().scan_fraction(0.1));
        // The run begins in the first share, and the flips lie in its places in the parity.
        model.memory.write(TILE, &noise(4 * TILE, 1));
        (0..20).for_each(|tile| flip_top_exponent_bit(&model, tile * WORDS + tile));
        let first = forward(&model, &guard, || {});
        assert!(first.is_ok() || integrity(first).retryable);
        assert!(model.is_intact());

        flip_top_exponent_bit(&model, 10 * WORDS);
        reseal(&model, &guard);
        let flipped = model.memory.read();
        flip_top_exponent_bit(&model, 19 * WORDS);
        let update = guard.updating().unwrap();
        assert!(update.damaged().is_empty() && model.memory.read() == flipped);
    }
}

#[test]
fn damage_beyond_repair_fails_every_forward_whatever_the_share() {
    for target in tuned_targets() {
        let model = Model::f32(target, &[12 * WORDS]);
        let guard = model.guard(Config::default().scan_fraction(0.25));
        model.memory.write(0, &noise(12 * TILE, 1));
        assert!((0..6).all(|_| !integrity(forward(&model, &guard, || {})).damaged.is_empty()));
    }
}

#[test]
fn an_answer_is_refused_if_a_flip_lands_meanwhile_whoever_repairs_it() {
    for target in tuned_targets() {
        let model = Model::f32(target, &[2 * WORDS]);
        for policy in [Policy::Exact, Policy::ZScore] {
            let guard = model.guard(Config::default().policy(policy));
            let flip = || flip_top_exponent_bit(&model, 5);
            let flip_and_repair = || {
                flip();
                assert!(!guard.scan(true).unwrap().clean);
            };
            let update = || reseal(&model, &guard);
            for meanwhile in [&flip as &dyn Fn(), &flip_and_repair, &update] {
                let error = integrity(forward(&model, &guard, meanwhile));
                assert!(error.retryable && error.to_string().starts_with("the weights changed"));
                assert!(model.is_intact() && forward(&model, &guard, || {}).unwrap().clean);
            }
        }
        let guard = model.guard(Config::default().recheck(true));
        let check_data = Memory::check_data(target, &guard);
        assert_eq!(forward(&model, &guard, || check_data.flip(3)).unwrap().check_data, 1);
    }
}

#[test]
fn recheck_accepts_damage_that_the_user_chose_to_live_with() {
    let model = Model::f32(REFERENCE, &[12 * WORDS]);
    let guard = model.guard(Config::default().recheck(true).on_failure(OnFailure::Approximate));
    model.memory.write(0, &noise(12 * TILE, 1));
    let report = forward(&model, &guard, || {}).unwrap();
    assert_eq!((report.approximate, report.damaged.len()), (12 * WORDS as u64, 1));
}

#[test]
fn the_scrubber_repairs_an_idle_model_and_logs_what_it_cannot() {
    for target in tuned_targets() {
        let model = Model::f32(target, &[9 * WORDS, 3 * WORDS]);
        let (sender, lines) = mpsc::channel();
        let config = Config::default().scrub_rate(2e6).on_line(move |line| {
            sender.send(line.kind).unwrap();
        });
        let guard = model.guard(config);
        for element in [3, 12 * WORDS - 1] {
            flip_top_exponent_bit(&model, element);
            assert_eq!(lines.recv_timeout(PATIENCE), Ok("repair"));
            assert!(model.is_intact());
        }

        // It keeps off the memory during an update, and takes the result as it is.
        let update = guard.updating().unwrap();
        model.memory.write(12, &(-1e9f32).to_le_bytes());
        std::thread::sleep(2 * internals::GRACE);
        // SAFETY: the regions are those that the guard had.
        unsafe { guard.finish_update(update, model.regions.clone()) }.unwrap();
        assert!(!model.is_intact() && guard.scan(true).unwrap().clean);
        assert_eq!(lines.try_recv(), Ok("suspect"));

        model.memory.write(0, &noise(12 * TILE, 1));
        assert_eq!(lines.recv_timeout(PATIENCE), Ok("unrecoverable"));
        assert!(!integrity(guard.poll()).retryable);
        let scans = guard.stats().scans;
        std::thread::sleep(3 * internals::GRACE);
        assert_eq!(guard.stats().scans, scans, "damage that was given up is not tried again");

        drop(guard);
        assert_eq!(lines.try_recv(), Err(mpsc::TryRecvError::Disconnected), "the thread is gone");
    }
}

#[test]
fn a_step_of_scrubbing_waits_as_long_as_its_bytes_take_at_the_rate() {
    let model = Model::f32(REFERENCE, &[WORDS + 25]);
    let config = Config::default().policy(Policy::ZScore).scrub_rate(1.0);
    let guard = model.guard(internals::scrubbed_by_hand(config));
    let minutes = [(); 3].map(|()| internals::scrub(&guard).as_secs() / 60);
    assert_eq!(minutes, [TILE as u64 / 60, 100 / 60, TILE as u64 / 60]);
}

#[derive(Clone, Default)]
struct Log(Arc<Mutex<Vec<u8>>>);

impl std::io::Write for Log {
    fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
        self.0.lock().unwrap().write(bytes)
    }

    fn flush(&mut self) -> std::io::Result<()> {
        Ok(())
    }
}

#[test]
fn a_flood_of_repairs_fills_neither_log_nor_history_and_hides_no_recurring_fault() {
    let (model, log) = (Model::f32(REFERENCE, &[400]), Log::default());
    let guard = model.guard(Config::default().policy(Policy::ZScore));
    let writer = log.clone();
    // For all threads: a subscriber for one can miss a call site that another reaches first.
    tracing_subscriber::fmt().with_writer(move || writer.clone()).init();
    let span = tracing::error_span!("flood").entered();
    for element in (0..300).chain([17]) {
        flip_top_exponent_bit(&model, element);
        assert_eq!(guard.scan(true).unwrap().events[0].recurring, guard.stats().scans == 301);
    }
    drop(span);

    let log = String::from_utf8(log.0.lock().unwrap().clone()).unwrap();
    let lines: Vec<_> = log.lines().filter(|line| line.contains(" flood: ")).collect();
    assert!((11..30).contains(&lines.len()), "{log}");
    assert!(lines[0].contains("WARN") && lines[0].contains("repaired t0[0] by the exponent tier"));
    let last = lines[lines.len() - 1];
    assert!(
        last.contains("ERROR") && last.contains("t0[17] failed again") && last.contains("retire")
    );
    let history: Vec<_> = guard.history().iter().map(|(_, event)| event.index).collect();
    assert_eq!(history, Vec::from_iter((45..300).chain([17])));

    let stats = guard.stats();
    assert_eq!(stats.recurring, 1);
    assert!(
        Duration::ZERO < stats.last_scan_time && stats.last_scan_time <= stats.longest_scan_time
    );
    assert!(stats.longest_scan_time < stats.scan_time);
}

#[test]
fn options_that_make_no_sense_are_refused() {
    let model = Model::f32(REFERENCE, &[10]);
    let live = || Config::default().policy(Policy::ZScore).statistics(Statistics::Live);
    let shares = [0.0, -1.0, 1.5, f64::NAN].map(|share| Config::default().scan_fraction(share));
    let rates = [0.0, f64::INFINITY, f64::NAN].map(|rate| Config::default().scrub_rate(rate));
    for config in
        shares.into_iter().chain(rates).chain([live().scan_fraction(0.5), live().scrub_rate(1e6)])
    {
        assert!(matches!(model.try_guard(config), Err(Error::Invalid(_))));
    }
    let guard = model.guard(Config::default().scan_fraction(1e-300));
    assert_eq!(guard.scan(true).unwrap().detection_delay, 7, "one tile and the parity's six");
}

#[test]
fn a_row_that_fails_again_is_recurring_however_long_it_is() {
    let model = Model::f32(REFERENCE, &[2 * WORDS]);
    let guard = model.guard(Config::default());
    let recurring = [(); 2].map(|()| {
        model.memory.write(0, &[0; TILE]);
        guard.scan(true).unwrap().events.iter().any(|event| event.recurring)
    });
    assert_eq!(recurring, [false, true]);
}

#[test]
fn lost_tables_are_logged_and_fail_a_poll_until_the_next_seal() {
    for target in tuned_targets() {
        let (model, (sender, lines)) = (Model::f32(target, &[100]), mpsc::channel());
        let log = move |line: &bitmend::adapter::Line| sender.send(line.kind).unwrap();
        let guard = model.guard(Config::default().on_line(log));
        let tables = Memory::check_data(target, &guard);
        tables.write(0, &vec![0; tables.len()]);
        integrity(forward(&model, &guard, || {}));
        assert!(!integrity(guard.poll()).retryable && lines.try_recv() == Ok("unrecoverable"));
        reseal(&model, &guard);
        assert!(guard.poll().unwrap().clean);
    }
}

#[test]
fn the_scrubber_leaves_what_was_resealed_and_no_answer_comes_from_a_detached_check() {
    let model = Model::f32(REFERENCE, &[100]);
    let config = Config::default().scrub_rate(1e9).recheck(true);
    let guard = model.guard(internals::scrubbed_by_hand(config));
    flip_top_exponent_bit(&model, 1);
    assert_eq!(internals::scrub(&guard), internals::GRACE);
    reseal(&model, &guard);
    internals::scrub(&guard);
    assert_eq!(guard.stats().repaired, 0);

    let meanwhile = || {
        flip_top_exponent_bit(&model, 3);
        guard.scan(true).unwrap();
        guard.detach();
    };
    assert!(integrity(forward(&model, &guard, meanwhile)).retryable);
}
