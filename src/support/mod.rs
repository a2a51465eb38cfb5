//! What every layer needs of its process: locks that survive a fork, threads, and safe text.

pub(crate) mod forks;
pub(crate) mod parallel;
pub(crate) mod text;
