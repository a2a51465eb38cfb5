//! Puts the weights of any ONNX Runtime session where a guard can reach them, whoever makes the
//! session: this crate, Python's module, or another program.
//!
//! 1. [`Prepared::new`] has the engine optimise the model with the program's options, and moves
//!    the optimised weights into blocks of their own.
//! 2. [`Prepared::start`] lends these to the engine through a copy of the options, and puts the guard's allocator in place.
//! 3. The caller makes a session from [`Loading::model`] and that copy, on that thread.
//! 4. [`Loading::finish`] accounts for every weight, and gives the [`Memory`] to guard.
//!
//! An [`Error::Model`] from any of these means that the session cannot be made in this way. A
//! plain one may still work.

mod allocator;
pub(super) mod api;
mod arena;
mod graph;
mod inventory;
mod ledger;
mod lend;
mod memory;
mod optimised;
mod original;
mod proto;
mod registration;
mod scratch;
mod sealed;
mod truncation;

use std::ffi::c_void;
use std::mem::ManuallyDrop;
use std::sync::Arc;

use ort::sys::GraphOptimizationLevel;

use self::allocator::Allocator;
use self::api::{RawSession, call};
pub use self::api::{Runtime, SessionOptions};
use self::arena::Arena;
use self::graph::Contents;
use self::inventory::Inventory;
use self::ledger::Ledger;
use self::lend::{Given, Loan};
use self::memory::Origin;
pub(super) use self::memory::in_file;
pub use self::memory::{Memory, check, unreached};
use self::optimised::{Optimised, refused};
use self::registration::{Registration, Turn};
pub use self::sealed::Model;
#[cfg(doc)]
use crate::error::Error;
use crate::error::Result;

/// A program's options for a session, and those of them that the C API cannot read back.
pub struct Request {
    /// They are never changed.
    pub options: SessionOptions,
    /// Whether a run's memory is kept for the next.
    pub has_arena: bool,
    /// The threads within an operator; 0 is one for each core.
    pub threads: usize,
}

/// A model that has been optimised.
pub struct Prepared {
    model: Vec<u8>,
    contents: Contents,
    given: Given,
    origin: Origin,
}

impl Prepared {
    /// Takes about as long as making a plain session.
    pub fn new(model: &Model, request: Arc<Request>) -> Result<Self> {
        lend::check_layout(request.options.runtime)?;
        let optimised = Optimised::new(model, &request.options)?;
        release_free_memory();
        let (bytes, contents) = graph::split(&optimised)?;
        let origin = Origin {
            request,
            path: model.path.clone(),
            seal: model.seal.clone(),
            notes: model.notes.clone(),
            can_reload: optimised.given.is_empty(),
        };
        Ok(Self { model: bytes, contents, given: optimised.given, origin })
    }

    /// Changes `options` to those of the guarded session, and waits until no other is [`Loading`].
    ///
    /// # Safety
    ///
    /// `options` is an `OrtSessionOptions` like the request's. No session is made from it after the
    /// loading has ended.
    pub unsafe fn start(self, options: *mut c_void) -> Result<Loading> {
        let request = &*self.origin.request;
        let runtime = request.options.runtime;
        let mut options = ManuallyDrop::new(SessionOptions { runtime, raw: options.cast() });
        set_for_running(&mut options)?;
        let is_shared = request.options.get("session.use_env_allocators")?.as_deref() == Some("1");
        let turn = Turn::wait();
        let arena =
            Arena::new(runtime, arena::Kind { keeps_memory: request.has_arena, is_shared })?;
        let allocator = Allocator::new(runtime, arena);
        let mut loans = Vec::new();
        for initializer in &self.contents.initializers {
            let hand_over = || allocator.hand_over(initializer.block.clone());
            // SAFETY: the loans last until the loading ends.
            let lend =
                || unsafe { Loan::new(&mut options, initializer, allocator.as_ptr(), hand_over) };
            let loan = (!self.given.shared.contains(&initializer.key)).then(lend);
            loans.push((initializer.block.clone(), loan.transpose().map_err(refused)?));
        }
        let _registration = Registration::new(turn, runtime, &allocator)?;
        allocator.open(Ledger::new(loans));
        Ok(Loading { prepared: self, allocator, _registration })
    }

    /// Makes the session through the C API.
    pub(super) fn load(self) -> Result<(RawSession, Memory)> {
        let options = self.origin.request.options.copy()?;
        // SAFETY: the copy serves only this session.
        let loading = unsafe { self.start(options.raw.cast()) }?;
        let session = RawSession::from_bytes(loading.model(), &options).map_err(refused)?;
        Ok((session, loading.finish()?))
    }
}

/// The time in which one session is to be made.
pub struct Loading {
    prepared: Prepared,
    allocator: Arc<Allocator>,
    _registration: Registration,
}

impl Loading {
    /// An ONNX model.
    pub fn model(&self) -> &[u8] {
        &self.prepared.model
    }

    /// To be called once the session is ready to run.
    pub fn finish(self) -> Result<Memory> {
        let balance = self.allocator.close().expect("only this closes it").close()?;
        let Prepared { contents, given, origin, .. } = &self.prepared;
        let has_cache =
            inventory::caches_convolutions(origin.request.options.runtime.minor_version);
        let inventory = Inventory::new(contents, balance, given, has_cache);
        let is_repeatable = !contents.has_custom_operators;
        Ok(Memory::new(inventory, self.allocator.clone(), origin.clone(), is_repeatable))
    }
}

impl Drop for Loading {
    fn drop(&mut self) {
        drop(self.allocator.close());
    }
}

/// For the session that runs the optimised model.
fn set_for_running(options: &mut SessionOptions) -> Result<()> {
    let level = GraphOptimizationLevel::ORT_DISABLE_ALL;
    // SAFETY: the options are alive.
    unsafe { call!(options.runtime, SetSessionGraphOptimizationLevel(options.raw, level))? };
    options.save_to("".as_ref())?;
    options.set("session.use_env_allocators", "1")?;
    // The model's placeholders name this folder, and the current one may be gone.
    options.set("session.model_external_initializers_file_folder_path", "/")?;
    options.reset("session.load_model_format", "ONNX")?;
    options.reset("session.prepack.enable_parallel", "0")?;
    options.reset("ep.context_enable", "0")?;
    // The engine's threads would otherwise spin after a run, on the cores that the scan needs.
    // Within a run they spin as ever.
    if options.get("session.force_spinning_stop")?.is_none() {
        options.set("session.force_spinning_stop", "1")?;
    }
    Ok(())
}

/// Optimising leaves copies of the weights behind as free memory, which glibc would keep.
fn release_free_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: it takes no pointer, and touches no memory that is in use.
    unsafe {
        libc::malloc_trim(0)
    };
}
