//! The driver's test double in `tests/emulator`, and its hooks.

use std::ffi::{CStr, c_char};

use super::rig::library;

/// Loads the double under the driver's name, so that it stands in for it; and before that a stub
/// like the toolkit's, which must be passed over.
pub fn load(folder: &str) {
    for name in ["libcuda.so", library::NAME] {
        // SAFETY: the libraries are this project's own.
        std::mem::forget(unsafe { libloading::Library::new(format!("{folder}/{name}")) }.unwrap());
    }
}

#[derive(Clone, Copy)]
pub struct Double(());

/// Calls a function of `hooks.cpp`.
macro_rules! hook {
    ($name:ident($($argument:ident: $type:ty),*) -> $result:ty) => {
        // SAFETY: that is its signature, and a `Double` proves that the library has it.
        unsafe {
            type Hook = unsafe extern "C" fn($($type),*) -> $result;
            library::driver().unwrap().get::<Hook>(stringify!($name)).unwrap()($($argument),*)
        }
    };
}

impl Double {
    pub fn find() -> Option<Self> {
        // SAFETY: the symbol is only looked up.
        unsafe { library::driver()?.get::<*const ()>("emulator_add_device") }.ok().map(|_| Self(()))
    }

    pub fn add_device(self) -> usize {
        hook!(emulator_add_device() -> usize)
    }

    /// The driver calls that `work` makes on this thread, except those that set its context.
    pub fn trace<T>(self, work: impl FnOnce() -> T) -> (T, Vec<String>) {
        hook!(emulator_start_trace() -> ());
        let result = work();
        let text = hook!(emulator_stop_trace() -> *const c_char);
        // SAFETY: the string lasts until this thread's next trace.
        let calls = unsafe { CStr::from_ptr(text) }.to_str().unwrap().split_whitespace();
        (result, calls.filter(|&call| call != "cuCtxPushCurrent_v2").map(Into::into).collect())
    }

    /// Fails the nth driver call of `work`, counting from 1, and says whether there was one.
    pub fn failing<T>(self, n: usize, work: impl FnOnce() -> T) -> (T, bool) {
        let fail_call = |n: usize| hook!(emulator_fail_call(n: usize) -> usize);
        fail_call(n);
        (work(), fail_call(0) == 0)
    }

    /// While a device is held, waits for it block. Returns how many are blocked.
    pub fn hold(self, ordinal: usize, held: bool) -> usize {
        hook!(emulator_hold(ordinal: usize, held: bool) -> usize)
    }

    /// Runs what is queued. From then on the seed picks among the blocks of all streams' kernels;
    /// 0 ends that. Returns false if this build of the double cannot interleave.
    pub fn interleave(self, ordinal: usize, seed: u64) -> bool {
        hook!(emulator_interleave(ordinal: usize, seed: u64) -> bool)
    }

    /// While a device is full, allocations of its memory fail.
    pub fn fill(self, ordinal: usize, full: bool) {
        hook!(emulator_fill(ordinal: usize, full: bool) -> ());
    }

    /// Makes an allocation that of another context on the same device.
    pub fn disown(self, ordinal: usize, address: usize) {
        hook!(emulator_disown(ordinal: usize, address: usize) -> ());
    }

    /// The number of allocations and events that are alive on a device.
    pub fn resources(self, ordinal: usize) -> usize {
        hook!(emulator_resources(ordinal: usize) -> usize)
    }
}
