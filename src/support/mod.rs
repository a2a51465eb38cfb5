//! What every layer needs of its process: locks that survive a fork, memory, threads, and safe text.

pub(crate) mod forks;
pub(crate) mod memory;
pub(crate) mod parallel;
// An emulator passes on neither seccomp filters nor limits on memory.
#[cfg(all(test, target_os = "linux", target_arch = "x86_64"))]
pub(crate) mod sandbox;
pub(crate) mod text;
