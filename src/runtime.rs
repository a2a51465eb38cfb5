//! What the guard needs to know of the threads of the language that calls it.

use crate::error::Result;

/// A language with a lock of its own, such as Python.
pub trait Runtime: Send + Sync {
    /// Runs `work`, which calls no code in the language, while the language's other threads run.
    fn unlocked(&self, work: &mut (dyn FnMut() + Send));

    /// Fails if the user wants to break off a wait.
    fn check_interrupt(&self) -> Result<()>;

    /// A number for the task that this thread is running, or 0 outside an event loop.
    fn task(&self) -> u64;

    /// True if there is no other thread that could write to the weights.
    fn is_alone(&self) -> bool;
}

/// Rust's own threads.
pub(crate) struct Native;

impl Runtime for Native {
    fn unlocked(&self, work: &mut (dyn FnMut() + Send)) {
        work();
    }

    fn check_interrupt(&self) -> Result<()> {
        Ok(())
    }

    fn task(&self) -> u64 {
        0
    }

    fn is_alone(&self) -> bool {
        false
    }
}

impl dyn Runtime {
    /// [`Runtime::unlocked`] for work that has a result.
    pub(crate) fn block_on<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let (mut work, mut result) = (Some(work), None);
        self.unlocked(&mut || result = work.take().map(|work| work()));
        result.expect("a runtime runs the work once")
    }
}
