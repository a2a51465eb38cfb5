//! The threads that share a scan.
//!
//! After a forward, torch's OpenMP workers spin for a while on every core, and a second pool would
//! only fight them. So in a process that has loaded torch the scan borrows that team.

use std::ffi::{c_int, c_uint, c_void};
use std::fmt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::crew::Crew;
use crate::support::parallel::{self, forked};

pub(super) type Work<'a> = &'a (dyn Fn() + Sync);

#[derive(Clone, Copy)]
pub(crate) struct Team {
    open_mp: Option<OpenMp>,
    crew: Option<&'static Crew>,
    /// The most threads to keep busy, the caller's included.
    pub limit: usize,
}

impl Team {
    /// torch's team if it is loaded, and else our own.
    pub fn find(limit: usize) -> Self {
        match (limit > 1 && !forked()).then(OpenMp::of_torch).flatten() {
            None => Self::own(limit),
            open_mp if limit == usize::MAX => Self { open_mp, crew: None, limit },
            open_mp => Self { open_mp, ..Self::own(limit) },
        }
    }

    /// Threads that sleep as soon as a scan is done.
    pub fn own(limit: usize) -> Self {
        Self { open_mp: None, crew: (limit > 1 && !forked()).then(Crew::get).flatten(), limit }
    }

    /// torch's team, unless it is over the limit. Asked for fewer threads than it has, OpenMP ends
    /// the others, and the next forward would have to start them again.
    fn borrowed(&self) -> Option<OpenMp> {
        self.open_mp.filter(|team| team.threads() <= self.limit)
    }

    /// Calls `job(0)` to `job(count - 1)`, on this thread and on any other that is free to help.
    pub fn share(&self, count: usize, job: &(dyn Fn(usize) + Sync)) {
        // Threads are called in for at least this many jobs. torch's are spinning already. To wake
        // ours and put them back to sleep takes the processor time of about one job.
        const WORTH_BORROWING: usize = 4;
        const WORTH_WAKING: usize = 16;
        const LONGEST_RUN: usize = 8;
        const RUNS_LEFT: usize = 16;
        let next = AtomicUsize::new(0);
        // A job prefetches the start of the next, so a thread takes several in a row. It takes fewer
        // towards the end, so that all finish together.
        let end_of_run = |first: usize| first + ((count - first) / RUNS_LEFT).clamp(1, LONGEST_RUN);
        let take = |first: usize| (first < count).then(|| end_of_run(first));
        let work = || {
            while let Ok(first) = next.fetch_update(Relaxed, Relaxed, take) {
                (first..end_of_run(first)).for_each(job);
            }
        };
        match (self.borrowed(), self.crew) {
            (Some(team), _) if count >= WORTH_BORROWING && !forked() => team.run(&work),
            (None, Some(crew)) if count >= WORTH_WAKING && !forked() => {
                crew.run(&work, self.limit - 1)
            }
            _ => (0..count).for_each(job),
        }
    }
}

impl fmt::Display for Team {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.borrowed(), self.crew) {
            (Some(team), _) => write!(f, "{} (torch's OpenMP team)", team.threads()),
            (None, Some(_)) => write!(f, "{} (rayon)", parallel::threads().min(self.limit)),
            (None, None) => f.write_str("1"),
        }
    }
}

type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);
type MaxThreads = unsafe extern "C" fn() -> c_int;

/// Entry points of the OpenMP runtime that torch uses. GNU's, LLVM's and Intel's all have them.
#[derive(Clone, Copy)]
struct OpenMp {
    parallel: Parallel,
    max_threads: MaxThreads,
}

impl OpenMp {
    #[cfg(unix)]
    fn of_torch() -> Option<Self> {
        let name =
            if cfg!(target_os = "macos") { c"libtorch_cpu.dylib" } else { c"libtorch_cpu.so" };
        // SAFETY: RTLD_NOLOAD loads nothing, and the handle is never closed, so the symbols stay.
        // Looking them up through it finds torch's runtime even if the process has several, and
        // their signatures are fixed by the GNU OpenMP ABI.
        unsafe {
            let torch = libc::dlopen(name.as_ptr(), libc::RTLD_NOLOAD | libc::RTLD_LAZY);
            if torch.is_null() {
                return None;
            }
            let parallel = libc::dlsym(torch, c"GOMP_parallel".as_ptr());
            let max_threads = libc::dlsym(torch, c"omp_get_max_threads".as_ptr());
            Some(Self {
                parallel: std::mem::transmute::<*mut c_void, Option<Parallel>>(parallel)?,
                max_threads: std::mem::transmute::<*mut c_void, Option<MaxThreads>>(max_threads)?,
            })
        }
    }

    #[cfg(not(unix))]
    fn of_torch() -> Option<Self> {
        None
    }

    fn threads(&self) -> usize {
        // SAFETY: the function takes nothing and only reads a setting.
        unsafe { (self.max_threads)() as usize }
    }

    /// Calls `work` once on each thread of the team, this one included.
    fn run(&self, mut work: Work) {
        extern "C" fn enter(work: *mut c_void) {
            // SAFETY: `run` passes a pointer to its `work`, and returns only after every thread has.
            unsafe { (*work.cast::<Work>())() }
        }
        // SAFETY: `enter` matches the data passed; 0 threads means the team's own size.
        unsafe { (self.parallel)(enter, (&raw mut work).cast(), 0, 0) }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;
    use std::sync::Mutex;
    use std::thread;

    use super::*;

    #[test]
    fn every_job_is_done_once_and_by_no_more_threads_than_the_limit() {
        let crew = Crew::start(3);
        for limit in 1..=4 {
            let (team, done) = (Team { open_mp: None, crew, limit }, Mutex::new(Vec::new()));
            team.share(40, &|job| {
                done.lock().unwrap().push((job, thread::current().id()));
                thread::sleep(std::time::Duration::from_micros(200));
            });
            let (mut jobs, threads): (Vec<_>, HashSet<_>) =
                done.into_inner().unwrap().into_iter().unzip();
            jobs.sort_unstable();
            assert!(jobs.into_iter().eq(0..40) && threads.len() <= limit);
        }
    }
}
