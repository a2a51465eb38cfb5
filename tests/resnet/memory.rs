//! What the guard allocates, as counted by the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};

use bitmend::{Config, Guarded, Policy};

use crate::real::Real;

/// Keeps the other tests waiting, so that their allocations are not counted.
pub fn alone() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

struct Counting;

static LIVE_BYTES: AtomicUsize = AtomicUsize::new(0);
static ALLOCATIONS: AtomicUsize = AtomicUsize::new(0);

// SAFETY: every call is passed on to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        LIVE_BYTES.fetch_add(layout.size(), Relaxed);
        ALLOCATIONS.fetch_add(1, Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        LIVE_BYTES.fetch_sub(layout.size(), Relaxed);
        // SAFETY: passed on from the caller.
        unsafe { System.dealloc(address, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

#[test]
fn extra_memory_is_at_most_1_5_percent() {
    let _alone = alone();
    let real = Real::resnet50(Config::default());
    let size = real.size();
    // The first guard has paid for the thread pool and the field's tables, which all guards share.
    real.model.inject(&"ber=1e-6".parse().unwrap(), 0).unwrap();
    real.model.scan(true).unwrap();
    let (net, vs) = real.model.detach();

    let before = LIVE_BYTES.load(Relaxed);
    let model = Guarded::new(net, vs, Config::default()).unwrap();
    for (seed, fault) in (0..).zip(["ber=1e-6", "wipe=65536", "flips=1"]) {
        model.inject(&fault.parse().unwrap(), seed).unwrap();
        model.scan(true).unwrap();
    }
    let counted = LIVE_BYTES.load(Relaxed) - before;

    let coverage = model.coverage();
    let share = |bytes: usize| 100.0 * bytes as f64 / size as f64;
    let (reported, all) = (share(coverage.overhead_bytes), share(counted));
    println!("extra memory: {reported:.3}% reported, {all:.3}% allocated");
    assert_eq!(coverage.protected_bytes, size);
    assert!(reported <= all && all <= 1.5);
}

#[test]
fn a_clean_scan_allocates_nothing() {
    let _alone = alone();
    for policy in [Policy::Exact, Policy::ZScore] {
        let real = Real::resnet50(Config::default().policy(policy));
        real.assert_clean_forward("warming up");
        let before = ALLOCATIONS.load(Relaxed);
        for _ in 0..10 {
            assert!(real.model.scan(true).unwrap().clean);
        }
        assert_eq!(ALLOCATIONS.load(Relaxed) - before, 0, "{policy}");
    }
}
