//! Threads for the work that may allocate: sealing, repair, files.
//!
//! They are a rayon pool of our own. The program's pools may be full of forwards that wait for the
//! very update that needs the threads.

use std::cell::Cell;
use std::sync::OnceLock;

use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

thread_local! {
    /// The most threads that [`map`] may keep busy for this one.
    static LIMIT: Cell<usize> = const { Cell::new(usize::MAX) };
}

/// True in a child forked after this was first called. Such a child has its parent's thread pools
/// but none of their threads, so waiting on one would hang.
pub(crate) fn forked() -> bool {
    static FIRST_PROCESS: OnceLock<u32> = OnceLock::new();
    let process = std::process::id();
    *FIRST_PROCESS.get_or_init(|| process) != process
}

/// The pool, unless this process cannot have one.
fn pool() -> Option<&'static ThreadPool> {
    static POOL: OnceLock<Option<ThreadPool>> = OnceLock::new();
    let start = || ThreadPoolBuilder::new().thread_name(|i| format!("bitmend-{i}")).build().ok();
    if forked() { None } else { POOL.get_or_init(start).as_ref() }
}

/// The size of the pool: `RAYON_NUM_THREADS`, or else the number of processors.
pub(crate) fn threads() -> usize {
    pool().map_or(1, ThreadPool::current_num_threads)
}

/// Calls `work`, whose calls of [`map`] keep at most this many threads busy. With 1 they stay on
/// this thread.
pub(crate) fn at_most<T>(threads: usize, work: impl FnOnce() -> T) -> T {
    struct Restore(usize);

    impl Drop for Restore {
        fn drop(&mut self) {
            LIMIT.set(self.0);
        }
    }

    let _restore = Restore(LIMIT.replace(threads.min(LIMIT.get())));
    work()
}

/// The results of `job(0)` to `job(count - 1)`, computed in parallel where that is safe.
pub(crate) fn map<T: Send>(count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
    let limit = LIMIT.get();
    let alone = || (0..count).map(&job).collect();
    let Some(pool) = (count > 1 && limit > 1).then(pool).flatten() else { return alone() };
    let together = || {
        pool.install(|| {
            if limit >= pool.current_num_threads() {
                return (0..count).into_par_iter().map(&job).collect();
            }
            let share = |n: usize| n * count / limit..(n + 1) * count / limit;
            let work = |n: usize| at_most(1, || Vec::from_iter(share(n).map(&job)));
            (0..limit).into_par_iter().flat_map_iter(work).collect()
        })
    };
    if rayon::current_thread_index().is_none() || pool.current_thread_index().is_some() {
        return together();
    }
    // A worker of another pool runs that pool's jobs while it waits in `install`. One of those could
    // be a forward, which needs the lock that this thread holds. So a plain thread waits instead.
    std::thread::scope(|scope| match std::thread::Builder::new().spawn_scoped(scope, together) {
        Ok(thread) => thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
        Err(_) => alone(),
    })
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
    use std::sync::{Arc, RwLock};
    use std::thread;

    use super::*;

    #[test]
    fn work_is_done_while_the_global_pool_waits_for_it() {
        let update = Arc::new(RwLock::new(()));
        let (_updating, forwards) = (update.write().unwrap(), update.clone());
        rayon::spawn_broadcast(move |_| drop(forwards.read()));
        assert_eq!(map(3, |n| map(2, |m| 2 * n + m)).concat(), [0, 1, 2, 3, 4, 5]);
    }

    #[test]
    fn a_worker_of_the_programs_pool_takes_no_other_job_while_it_waits() {
        let has_run = Arc::new(AtomicBool::new(false));
        let ran_meanwhile =
            ThreadPoolBuilder::new().num_threads(1).build().unwrap().install(|| {
                let forward = has_run.clone();
                rayon::spawn(move || forward.store(true, SeqCst));
                map(8, |_| thread::sleep(std::time::Duration::from_millis(1)));
                has_run.load(SeqCst)
            });
        assert!(!ran_meanwhile);
    }

    #[test]
    fn a_limit_of_one_keeps_nested_work_on_this_thread_until_it_ends() {
        let used = || HashSet::from_iter(map(4, |_| map(4, |_| thread::current().id())).concat());
        let this_thread: HashSet<_> = [thread::current().id()].into();
        assert_eq!(at_most(1, used), this_thread);
        assert!(used().is_disjoint(&this_thread));
    }
}
