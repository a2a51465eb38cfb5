//! Rayon for the work that may allocate: sealing, repair, files.

use std::sync::OnceLock;

use rayon::prelude::*;

/// True in a child forked after this was first called. Such a child has its parent's thread pools
/// but none of their threads, so waiting on one would hang.
pub(crate) fn forked() -> bool {
    static FIRST_PROCESS: OnceLock<u32> = OnceLock::new();
    let process = std::process::id();
    *FIRST_PROCESS.get_or_init(|| process) != process
}

/// The results of `job(0)` to `job(count - 1)`, computed in parallel where that is safe.
pub(crate) fn map<T: Send>(count: usize, job: impl Fn(usize) -> T + Sync) -> Vec<T> {
    if count <= 1 || forked() {
        (0..count).map(job).collect()
    } else {
        (0..count).into_par_iter().map(&job).collect()
    }
}
