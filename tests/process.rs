//! What only a process of its own can show: allocations, and life after `fork`.
//!
//! It is one test, since a second would run beside it and allocate.

use std::alloc::{GlobalAlloc, Layout, System};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicUsize, Ordering::Relaxed};

use bitmend::{Config, DType, Guard, Policy, Region};

static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);
static LIVE_BYTES: AtomicIsize = AtomicIsize::new(0);
static PEAK_BYTES: AtomicIsize = AtomicIsize::new(0);

struct Counting;

// SAFETY: every call goes on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.fetch_add(1, Relaxed);
        let size = layout.size() as isize;
        PEAK_BYTES.fetch_max(LIVE_BYTES.fetch_add(size, Relaxed) + size, Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size() as isize, Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

fn a_heal_takes_bounded_memory() {
    let extra = [4 << 20, 16 << 20].map(|count: usize| {
        let value = |index: usize| (index % 1000) as f32 / 5000.0 + 0.1;
        let mut weights: Vec<f32> = (0..count).map(value).collect();
        let start = weights.as_mut_ptr();
        let regions = vec![Region::new("w", start.cast(), count, DType::F32)];
        // SAFETY: the weights outlive the guard, and are not borrowed while it lives.
        let guard = unsafe { Guard::new(regions, Config::default().backup(true)) }.unwrap();
        // SAFETY: as above.
        unsafe { start.write_bytes(0xa5, count) };
        let before = LIVE_BYTES.load(Relaxed);
        PEAK_BYTES.store(before, Relaxed);
        assert_eq!(guard.scan(true).unwrap().repaired, count as u64);
        let extra = PEAK_BYTES.load(Relaxed) - before;
        drop(guard);
        assert!(weights.iter().enumerate().all(|(index, &weight)| weight == value(index)));
        extra
    });
    // What grows is the list of lost tiles, by tens of bytes for each 16 KiB.
    assert!(extra[0] < 16 << 20 && extra[1] - extra[0] < 1 << 19, "{extra:?}");
}

#[test]
fn clean_scans_allocate_nothing_repairs_keep_nothing_and_a_forked_child_can_scan() {
    let mut weights: Vec<f32> = (0..400_000).map(|i| (i as f32).sin() / 50.0).collect();
    let regions = vec![Region::new("w", weights.as_mut_ptr().cast(), 400_000, DType::F32)];
    let fault = "flips=20,bits=30".parse().unwrap();
    let damage_is_repaired = |guard: &Guard, seed| {
        // SAFETY: the weights outlive every guard, and are only reached through the regions.
        unsafe { bitmend::inject(&regions, &fault, seed) }.unwrap();
        guard.scan(true).is_ok_and(|report| report.events.len() == 20)
    };
    for policy in [Policy::Exact, Policy::ZScore] {
        // SAFETY: as above.
        let new_guard =
            || unsafe { Guard::new(regions.clone(), Config::default().policy(policy)) }.unwrap();
        let guard = new_guard();
        // Enough to fill the guard's history, and its memory of repaired elements.
        assert!((100..210).all(|seed| damage_is_repaired(&guard, seed)));
        // Rayon's threads may allocate as they go back to sleep after the seal and the repair.
        std::thread::sleep(std::time::Duration::from_millis(200));

        let (allocations, bytes) = (ALLOCATIONS.load(Relaxed), LIVE_BYTES.load(Relaxed));
        for _ in 0..200 {
            assert!(guard.finish(guard.begin(&[]).unwrap()).unwrap().clean);
        }
        assert_eq!(ALLOCATIONS.load(Relaxed), allocations, "{policy}");
        assert!((1..100).all(|seed| damage_is_repaired(&guard, seed)));
        assert!(LIVE_BYTES.load(Relaxed) - bytes < 8192, "{policy}");

        // This one is in the middle of a step at most moments.
        // SAFETY: as above.
        let scrubbed = unsafe { Guard::new(regions.clone(), Config::default().scrub_rate(1e12)) };
        let mut scrubbed = scrubbed.ok();
        // And so is this one, on a thread of the program's own.
        let (busy, stop) =
            (std::sync::Arc::new(new_guard()), std::sync::Arc::new(AtomicBool::new(false)));
        let (scanned, stopped) = (busy.clone(), stop.clone());
        let scanner = std::thread::spawn(move || {
            while !stopped.load(Relaxed) {
                assert!(scanned.scan(true).unwrap().clean);
            }
        });
        #[cfg(unix)]
        for _ in 0..5 {
            // SAFETY: the child only uses the guard, which must work there, and leaves by `_exit`.
            unsafe {
                let child = libc::fork();
                if child == 0 {
                    // A hang ends as a failure.
                    libc::alarm(120);
                    // A panic here would end only this thread, and the child with status 0.
                    let works = catch_unwind(AssertUnwindSafe(|| {
                        scrubbed.take().unwrap().scan(true).unwrap().clean
                            && busy.scan(true).unwrap().clean
                            && damage_is_repaired(&guard, 1)
                            && damage_is_repaired(&new_guard(), 2)
                    }));
                    libc::_exit(i32::from(!works.unwrap_or(false)));
                }
                let mut status = -1;
                libc::waitpid(child, &mut status, 0);
                assert_eq!(status, 0, "{policy}");
            }
        }
        stop.store(true, Relaxed);
        scanner.join().unwrap();
        if policy == Policy::Exact {
            drop(scrubbed);
            a_heal_takes_bounded_memory();
        }
    }
}
