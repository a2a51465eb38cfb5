//! No answer leaves unchecked, and one scan serves many.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Barrier, mpsc};
use std::thread::{scope, sleep};
use std::time::Duration;

use bitmend::adapter::{Answer, Call, Trace};
use bitmend::{Condition, Config, internals};
use rand::Rng;

use crate::engine::Engine;
use crate::support::{integrity, rng};

/// Returns how many answers were wrong, once `is_enough` says so of that and the number of flips.
fn soak(config: Config, threads: usize, is_enough: impl Fn(u64, usize) -> bool) -> u64 {
    let (engine, protected) = Engine::protected(config);
    let (clean, stop) = (engine.answer(), AtomicBool::new(false));
    let (right, wrong) = (AtomicU64::new(0), AtomicU64::new(0));
    let forward = || {
        sleep(Duration::from_micros(500));
        Ok(engine.answer())
    };
    scope(|scope| {
        for _ in 0..threads {
            scope.spawn(|| {
                while !stop.load(SeqCst) {
                    match protected.run_call(Call::new(Trace::None), forward) {
                        Ok(answer) => {
                            _ = [&wrong, &right][usize::from(answer == clean)].fetch_add(1, SeqCst)
                        }
                        Err(error) => assert!(integrity::<()>(Err(error)).retryable),
                    }
                }
            });
        }
        let (rng, mut flips) = (&mut rng(threads as u64), 0);
        while !(is_enough(wrong.load(SeqCst), flips) && right.load(SeqCst) > 0) {
            // No element flips twice, which would look like a stuck cell.
            engine.flip(rng.random_range(0..2), 7919 * flips);
            flips += 1;
            sleep(Duration::from_micros(rng.random_range(0..10_000)));
        }
        stop.store(true, SeqCst);
    });
    wrong.into_inner()
}

#[test]
fn flips_at_random_moments_give_no_wrong_answer_unless_the_check_is_off() {
    for threads in [1, 64] {
        assert_eq!(soak(Config::default(), threads, |_, flips| flips >= 100), 0);
        let unchecked = Config::default().recheck(false);
        assert!(soak(unchecked, threads, |wrong, flips| wrong > 0 || flips >= 5000) > 0);
    }
}

#[test]
fn a_spoilt_forward_runs_again_only_if_it_has_left_no_trace() {
    let table = [
        (None, Trace::None, 2),
        (None, Trace::Possible, 1),
        (Some(true), Trace::Possible, 2),
        (Some(true), Trace::UsedUp, 1),
    ];
    for (recheck, trace, wanted_runs) in table {
        let (engine, protected) =
            Engine::protected(recheck.into_iter().fold(Config::default(), Config::recheck));
        let (clean, mut runs) = (engine.answer(), 0);
        let answer = protected.run_call(Call::new(trace), || {
            runs += 1;
            if runs == 1 {
                engine.flip(0, 5);
                assert_ne!(engine.answer(), clean);
            }
            Ok(engine.answer())
        });
        assert_eq!((runs, engine.answer()), (wanted_runs, clean));
        assert!(if runs == 2 { answer.unwrap() == clean } else { integrity(answer).retryable });
    }

    let ((engine, protected), mut runs) = (Engine::protected(Config::default()), 0);
    let always = protected.run_call(Call::new(Trace::None), || {
        runs += 1;
        engine.flip(0, runs);
        Ok(())
    });
    assert!(integrity(always).retryable && runs == 3);
}

#[test]
fn without_the_check_an_answer_is_still_refused_once_the_guard_knows() {
    let (engine, protected) = Engine::protected(Config::default().recheck(false));
    let answer = protected.run(|| {
        engine.flip(0, 5);
        scope(|scope| scope.spawn(|| protected.scan(true).map(drop)).join().unwrap())
    });
    assert!(integrity(answer).retryable);
}

#[test]
fn only_a_forward_that_can_run_again_reuses_a_scan_and_only_a_fresh_one() {
    let scans_ahead = |trace, meanwhile: &dyn Fn(&bitmend::adapter::Protected)| {
        let (_engine, protected) = Engine::protected(Config::default());
        protected.scan(true).unwrap();
        meanwhile(&protected);
        let (before, _forward) =
            (protected.stats().scans, protected.begin(Call::new(trace)).unwrap());
        protected.stats().scans - before
    };
    // A busy machine may let a scan grow old, and other tests inject faults too.
    assert!((0..1000).any(|_| scans_ahead(Trace::None, &|_| ()) == 0));
    assert_eq!(scans_ahead(Trace::Possible, &|_| ()), 1);
    assert_eq!(scans_ahead(Trace::None, &|_| sleep(Duration::from_millis(60))), 1);
    assert_eq!(scans_ahead(Trace::None, &|p| p.updating(|| ()).unwrap()), 1);
    let fault = "flips=1".parse().unwrap();
    assert_eq!(scans_ahead(Trace::None, &|p| drop(p.inject(&fault, 0).unwrap())), 1);
}

#[test]
fn one_scan_is_the_verdict_for_all_forwards_that_ended_before_it_began() {
    const CALLERS: usize = 8;
    let (_engine, protected) = Engine::protected(Config::default());
    let shared = (0..1000).any(|_| {
        let (ended, before) = (Barrier::new(CALLERS), AtomicU64::new(0));
        scope(|scope| {
            for _ in 0..CALLERS {
                scope.spawn(|| {
                    let forward = protected.begin(Call::new(Trace::Possible)).unwrap().unwrap();
                    ended.wait();
                    before.store(protected.stats().scans, SeqCst);
                    ended.wait();
                    assert!(matches!(
                        protected.finish(forward, Trace::Possible),
                        Ok(Answer::Stands(_))
                    ));
                });
            }
        });
        let scans = protected.stats().scans - before.into_inner();
        assert!(scans >= 1);
        scans < CALLERS as u64
    });
    assert!(shared);
}

#[test]
fn a_call_on_a_part_scans_the_weights_beneath_it() {
    let (engine, protected) = Engine::protected(Config::default());
    let (clean, body) = (engine.answer(), Call::new(Trace::Possible).part("body."));
    engine.flip(1, 5);
    assert_ne!(protected.run_call(body, || Ok(engine.answer())).unwrap(), clean);
    engine.flip(0, 5);
    assert_eq!(protected.run_call(body, || Ok(engine.answer())).unwrap(), clean);
    let struck = protected.run_call(body, || {
        engine.flip(0, 6);
        Ok(())
    });
    assert!(integrity(struck).retryable);
}

#[test]
fn with_no_share_for_forwards_the_scrubber_alone_scans_and_its_failures_stop_them() {
    let config = Config::default().scan_fraction(0.0).scrub_rate(1e9);
    let (engine, protected) = Engine::protected(internals::scrubbed_by_hand(config));
    let (clean, forward) = (engine.answer(), || protected.run(|| Ok(engine.answer())));
    engine.flip(0, 5);
    assert_ne!(forward().unwrap(), clean);
    assert_eq!(protected.stats().scans, 0);
    (0..2).for_each(|_| _ = protected.scrub());
    assert_eq!((forward().unwrap(), protected.stats().scans), (clean, 1));

    engine.tensors.iter().flatten().for_each(|word| word.store(0, SeqCst));
    (0..2).for_each(|_| _ = protected.scrub());
    assert_eq!(protected.health().state, Condition::Failed);
    assert!(!integrity(forward()).retryable);
}

#[test]
fn forwards_on_rayons_global_pool_do_not_hold_up_an_update() {
    let (engine, protected) = Engine::protected(Config::default());
    let (entered, has_entered) = mpsc::channel();
    let served = AtomicU64::new(0);
    let serve = || {
        entered.send(()).unwrap();
        protected.run(|| Ok(served.fetch_add(1, SeqCst))).unwrap();
    };
    rayon::in_place_scope(|pool| {
        let update = || {
            pool.spawn_broadcast(|_, _| serve());
            (0..rayon::current_num_threads()).for_each(|_| has_entered.recv().unwrap());
            (0..1 << 15).for_each(|index| engine.set(0, index, index as f32 / 1e5));
        };
        protected.updating(update).unwrap();
    });
    assert_eq!(served.into_inner(), rayon::current_num_threads() as u64);
    assert!(protected.scan(true).unwrap().clean);
}
