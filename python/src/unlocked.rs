//! Calls into the core with the GIL released, and keeps `fork` from cutting one short.
//!
//! A child forked during a scan would inherit the guard's lock, held by a thread that it does not
//! have, and perhaps half a repair. So a fork waits for the calls in progress. Python forks with
//! the GIL held and a call is counted before it lets go of the GIL, so no new one can slip in.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use pyo3::prelude::*;

use crate::convert;

static CALLS: AtomicUsize = AtomicUsize::new(0);

struct Call;

impl Drop for Call {
    fn drop(&mut self) {
        CALLS.fetch_sub(1, SeqCst);
    }
}

/// Runs `work`, which must not need the GIL, while other Python threads run.
pub fn run<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> bitmend::Result<T> + Send,
) -> PyResult<T> {
    CALLS.fetch_add(1, SeqCst);
    let call = Call;
    let result = py.detach(move || {
        let _call = call;
        work()
    });
    result.map_err(convert::error)
}

#[cfg(unix)]
pub fn make_forks_wait() -> std::io::Result<()> {
    extern "C" fn wait() {
        while CALLS.load(SeqCst) > 0 {
            std::thread::sleep(std::time::Duration::from_micros(100));
        }
    }
    // A C library may fork without the GIL, and so with a call that started after `wait`.
    extern "C" fn forget() {
        CALLS.store(0, SeqCst);
    }
    // SAFETY: Python never unloads an extension, so the handlers stay.
    match unsafe { libc::pthread_atfork(Some(wait), None, Some(forget)) } {
        0 => Ok(()),
        code => Err(std::io::Error::from_raw_os_error(code)),
    }
}

#[cfg(not(unix))]
pub fn make_forks_wait() -> std::io::Result<()> {
    Ok(())
}
