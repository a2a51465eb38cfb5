//! The engine's one place for a shared allocator, from which a new session takes it for good.
//!
//! The guard's allocator stands there only while its session is made. If the program had put one
//! there, that is put back.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use ort::sys::OrtAllocator;

use super::allocator::Allocator;
use super::api::{Runtime, call, make};
use super::arena::{Arena, Kind};
use crate::error::Result;

/// The process whose thread has the place, or 0. It is no mutex, since it is held while Python
/// runs, so a fork cannot wait for it. A child sees that the holder is not its own.
static HOLDER: AtomicU32 = AtomicU32::new(0);

/// The right to look at the place and to change it.
pub(super) struct Turn(());

// SAFETY: an allocator in the place serves any thread.
unsafe impl Send for Registration {}
// SAFETY: shared references do nothing with it.
unsafe impl Sync for Registration {}

impl Turn {
    pub fn wait() -> Self {
        let process = std::process::id();
        while HOLDER.swap(process, SeqCst) == process {
            std::thread::sleep(Duration::from_millis(1));
        }
        Self(())
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        HOLDER.store(0, SeqCst);
    }
}

pub(super) struct Registration {
    runtime: Runtime,
    previous: Option<*mut OrtAllocator>,
    _turn: Turn,
}

impl Registration {
    pub fn new(turn: Turn, runtime: Runtime, allocator: &Allocator) -> Result<Self> {
        let registration = Self { runtime, previous: remove_previous(runtime)?, _turn: turn };
        // SAFETY: an allocator's table is never freed.
        unsafe { call!(runtime, RegisterAllocator(runtime.environment, allocator.as_ptr()))? };
        Ok(registration)
    }
}

/// Empties the place, and returns what can be registered to undo that.
fn remove_previous(runtime: Runtime) -> Result<Option<*mut OrtAllocator>> {
    let environment = runtime.environment;
    // SAFETY: the environment is alive. It gives its default allocator unless the program has
    // registered one that it wrote itself.
    let shared = || unsafe { make!(runtime, GetSharedAllocator(environment, runtime.cpu)) };
    let before = shared()?;
    // An arena that the engine made for the program can be reached only through a session.
    let arena = Arena::new(runtime, Kind { keeps_memory: false, is_shared: true })?;
    // SAFETY: a registered allocator is alive, and every allocator has this function.
    let removed = unsafe {
        let info = before.as_ref().map_or(runtime.cpu, |it| it.Info.unwrap_unchecked()(before));
        call!(runtime, UnregisterAllocator(environment, info))
    };
    if removed.is_err() {
        return Ok(None);
    }
    if before != shared()? {
        return Ok(Some(before));
    }
    let forwarder = Allocator::new(runtime, arena);
    let table = forwarder.as_ptr();
    // It stays registered, and is the program's own from now on.
    std::mem::forget(forwarder);
    Ok(Some(table))
}

impl Drop for Registration {
    fn drop(&mut self) {
        let (runtime, environment) = (self.runtime, self.runtime.environment);
        // SAFETY: the program keeps alive what it has registered. Removing fails only if there is
        // nothing to remove, and the other was registered before.
        unsafe {
            let _ = call!(runtime, UnregisterAllocator(environment, runtime.cpu));
            if let Some(previous) = self.previous {
                let _ = call!(runtime, RegisterAllocator(environment, previous));
            }
        }
    }
}
