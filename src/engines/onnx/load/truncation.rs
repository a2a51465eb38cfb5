//! Survives a file that is cut short while the engine has it mapped.
//!
//! The engine maps a model's external data, and touching a mapped page beyond the end of its file
//! raises SIGBUS. While a thread optimises a model, such a page of its own becomes zeros instead.

/// Runs `work`. Returns `None` if it has read zeros in the place of a file.
#[cfg(not(target_os = "linux"))]
pub(super) fn survive<T>(work: impl FnOnce() -> T) -> Option<T> {
    Some(work())
}

#[cfg(target_os = "linux")]
pub(super) use linux::survive;

#[cfg(target_os = "linux")]
mod linux {
    use std::cell::Cell;
    use std::ffi::{c_int, c_void};
    use std::ptr::{null, null_mut};
    use std::sync::LazyLock;
    use std::sync::atomic::{AtomicPtr, Ordering::SeqCst};

    use libc::{SIGBUS, sigaction, siginfo_t};

    use crate::support::forks::Lock;

    /// How many threads are in [`survive`]. The handler is installed only while there are any.
    static USERS: LazyLock<Lock<usize>> = LazyLock::new(Lock::default);
    /// The program's own action. It is allocated once, since a handler may be reading it.
    static PREVIOUS: AtomicPtr<sigaction> = AtomicPtr::new(null_mut());

    #[derive(Clone, Copy, PartialEq)]
    enum State {
        Outside,
        Working,
        CutShort,
    }

    thread_local! {
        static STATE: Cell<State> = const { Cell::new(State::Outside) };
    }

    /// Runs `work`. Returns `None` if it has read zeros in the place of a file.
    pub fn survive<T>(work: impl FnOnce() -> T) -> Option<T> {
        let _handler = Handler::install();
        let result = work();
        (STATE.get() == State::Working).then_some(result)
    }

    struct Handler;

    impl Handler {
        fn install() -> Self {
            let mut users = USERS.lock();
            if *users == 0 {
                // SAFETY: zeros are a valid action, and both pointers are to whole ones.
                unsafe {
                    if PREVIOUS.load(SeqCst).is_null() {
                        PREVIOUS.store(Box::into_raw(Box::new(std::mem::zeroed())), SeqCst);
                    }
                    let mut action: sigaction = std::mem::zeroed();
                    action.sa_sigaction = on_signal as *const () as usize;
                    action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK;
                    sigaction(SIGBUS, &action, PREVIOUS.load(SeqCst));
                }
            }
            *users += 1;
            STATE.set(State::Working);
            Self
        }
    }

    impl Drop for Handler {
        fn drop(&mut self) {
            STATE.set(State::Outside);
            let mut users = USERS.lock();
            *users -= 1;
            // SAFETY: as above.
            unsafe {
                let mut current: sigaction = std::mem::zeroed();
                sigaction(SIGBUS, null(), &mut current);
                // A handler that the program has installed meanwhile stays.
                if *users == 0 && current.sa_sigaction == on_signal as *const () as usize {
                    sigaction(SIGBUS, PREVIOUS.load(SeqCst), null_mut());
                }
            }
        }
    }

    extern "C" fn on_signal(_: c_int, info: *mut siginfo_t, _: *mut c_void) {
        // SAFETY: the kernel passes a whole `siginfo_t`. The page that is replaced holds nothing.
        unsafe {
            let code = (*info).si_code;
            if code == libc::BUS_ADRERR && STATE.get() != State::Outside {
                let len = libc::sysconf(libc::_SC_PAGESIZE) as usize;
                let page = (*info).si_addr().map_addr(|address| address / len * len);
                let access = libc::PROT_READ | libc::PROT_WRITE;
                let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
                if libc::mmap(page, len, access, flags, -1, 0) == page {
                    return STATE.set(State::CutShort);
                }
            }
            // It is the program's. A fault happens again on return, and one that was sent does not.
            sigaction(SIGBUS, PREVIOUS.load(SeqCst), null_mut());
            if code <= 0 || code == libc::BUS_MCEERR_AO {
                libc::raise(SIGBUS);
            }
        }
    }
}
