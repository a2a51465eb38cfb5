//! For tests: the restrictions that a container puts on a process.

use std::ffi::c_long;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// Runs `test` in a forked child, and fails if it panics or the child dies.
fn in_child(test: impl FnOnce()) {
    super::parallel::forked();
    // SAFETY: the child runs only `test`, and leaves by `_exit`.
    unsafe {
        let (child, mut status) = (libc::fork(), -1);
        if child == 0 {
            libc::alarm(120);
            libc::_exit(i32::from(catch_unwind(AssertUnwindSafe(test)).is_err()));
        }
        libc::waitpid(child, &mut status, 0);
        assert_eq!(status, 0, "the child failed");
    }
}

/// Runs `test` in a child whose seccomp filter answers this system call with `EPERM`.
pub(crate) fn refusing(call: c_long, test: impl FnOnce()) {
    let step =
        |code: u32, skip: u8, k: u32| libc::sock_filter { code: code as u16, jt: 0, jf: skip, k };
    let mut steps = [
        step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, call as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        step(libc::BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let filter = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    in_child(|| {
        // SAFETY: the filter outlives the call that copies it, and the refused call does nothing.
        unsafe {
            assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1usize, 0usize, 0usize, 0usize), 0);
            let mode = libc::SECCOMP_MODE_FILTER as usize;
            assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter), 0);
            assert_eq!(libc::syscall(call, -1, 0, 0, 0, 0, 0), -1);
        }
        assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EPERM));
        test();
    });
}

/// Runs `test` in a child that has used up its address space, but for 256 KiB of heap.
pub(crate) fn short_of_memory(test: impl FnOnce()) {
    const BLOCK: usize = 32 << 10;
    // AddressSanitizer cannot work under such a limit.
    // SAFETY: it only looks up a name.
    if unsafe { !libc::dlsym(libc::RTLD_DEFAULT, c"__asan_init".as_ptr()).is_null() } {
        return;
    }
    in_child(|| {
        // SAFETY: each block is freed at most once, and none is used.
        unsafe {
            let spare = [(); 8].map(|()| std::hint::black_box(libc::malloc(BLOCK)));
            let limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
            assert_eq!(libc::setrlimit(libc::RLIMIT_AS, &limit), 0);
            while !std::hint::black_box(libc::malloc(BLOCK)).is_null() {}
            spare.into_iter().for_each(|block| libc::free(block));
        }
        test();
    });
}
