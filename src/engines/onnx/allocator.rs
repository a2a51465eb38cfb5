//! The allocator that a guarded session is given.
//!
//! What the engine asks for while the session is made, and keeps, is its weights: each gets pages
//! of its own. What it asks for later is a run's scratch memory, which comes from the same kind of
//! arena as in a plain session.

use std::ffi::c_void;
use std::mem::transmute;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, LazyLock, Mutex, MutexGuard, OnceLock, PoisonError};

use memmap2::{MmapMut, MmapRaw};
use ort::AsPointer;
use ort::environment::Environment;
use ort::memory::{AllocationDevice, AllocatorType, MemoryInfo, MemoryType};
use ort::session::Session;
use ort::sys::{OrtAllocator, OrtMemoryInfo};

use super::ledger::{Census, Ledger};
use super::optimised::Optimised;
use super::{Options, check, failed};
use crate::error::Result;
use crate::support::forks::Lock;

/// The engine's int8 kernels read a little past the end of a buffer, as its own allocator allows.
const OVERRUN_BYTES: usize = 64;

/// The smallest model, `y = Identity(x)`. The C API lends an arena only through a session.
const IDENTITY: &[u8] = b"\x08\x07\x42\x02\x10\x0d\x3a\x2b\
    \x0a\x10\x0a\x01x\x12\x01y\x22\x08Identity\x12\x01g\
    \x5a\x09\x0a\x01x\x12\x04\x0a\x02\x08\x01\x62\x09\x0a\x01y\x12\x04\x0a\x02\x08\x01";

/// Memory that starts at a page, and shares its pages with nothing.
pub(super) struct Block {
    pages: MmapRaw,
    pub len: usize,
}

impl Block {
    pub fn new(len: usize) -> Option<Self> {
        Some(Self { pages: MmapMut::map_anon(len.checked_add(OVERRUN_BYTES)?).ok()?.into(), len })
    }

    pub fn start(&self) -> *mut u8 {
        self.pages.as_mut_ptr()
    }

    /// # Safety
    ///
    /// Nothing writes to the block while the slice lives.
    pub unsafe fn bytes(&self) -> &[u8] {
        // SAFETY: the pages are mapped, and at least this long.
        unsafe { std::slice::from_raw_parts(self.start(), self.len) }
    }
}

/// It must outlive its session and all of that session's outputs.
#[repr(C)]
pub(super) struct Allocator {
    /// First, so that the engine's pointer to it is a pointer to the whole.
    table: OrtAllocator,
    info: MemoryInfo<'static>,
    arena: ort::memory::Allocator,
    /// There while the session is being made.
    ledger: Mutex<Option<Ledger>>,
    /// From then on, the blocks in the order of their addresses. None is unmapped before all are.
    kept: OnceLock<Vec<Arc<Block>>>,
    /// The engine has given back a weight since.
    let_go: AtomicBool,
}

// SAFETY: the engine's arena takes calls from any thread, and `info` is never changed.
unsafe impl Send for Allocator {}
// SAFETY: as above.
unsafe impl Sync for Allocator {}

// The arena throws a C++ exception when memory runs out, and the engine turns that into an error.
// So it has to pass through here, which `ort`'s types for these functions would not allow.
type Alloc = unsafe extern "system-unwind" fn(*mut OrtAllocator, usize) -> *mut c_void;
type DeclaredAlloc = unsafe extern "system" fn(*mut OrtAllocator, usize) -> *mut c_void;
type DeclaredReserve = unsafe extern "system" fn(*const OrtAllocator, usize) -> *mut c_void;

impl Allocator {
    pub fn new(options: &Options) -> Result<Arc<Self>> {
        let info = |kind| MemoryInfo::new(AllocationDevice::CPU, 0, kind, MemoryType::Default);
        let lender = options.for_arena()?.commit_from_memory(IDENTITY).map_err(failed)?;
        let arena =
            info(AllocatorType::Arena).and_then(|info| ort::memory::Allocator::new(&lender, info));
        // SAFETY: the types differ only in whether they may unwind, and the caller is C++.
        let (alloc, reserve) = unsafe {
            (transmute::<Alloc, DeclaredAlloc>(alloc), transmute::<Alloc, DeclaredReserve>(alloc))
        };
        Ok(Arc::new(Self {
            table: OrtAllocator {
                // The version of the C API that has exactly these functions.
                version: 18,
                Alloc: Some(alloc),
                Free: Some(free),
                Info: Some(memory_info),
                Reserve: Some(reserve),
            },
            info: info(AllocatorType::Device).map_err(failed)?,
            arena: arena.map_err(failed)?,
            ledger: Mutex::default(),
            kept: OnceLock::new(),
            let_go: AtomicBool::new(false),
        }))
    }

    /// Makes the session, and says where its weights went.
    pub fn load(&self, model: &Arc<Optimised>, options: &Options) -> Result<(Session, Census)> {
        // The process has one place for an allocator, from which a new session takes it for good.
        static REGISTERED: LazyLock<Lock<()>> = LazyLock::new(Lock::default);
        let mut builder = options.for_running()?;
        let environment = Environment::current().map_err(failed)?;
        let (api, environment) = (ort::api(), environment.ptr().cast_mut());
        *self.ledger() = Some(Ledger::new(model.clone()));

        let registered = REGISTERED.lock();
        // SAFETY: the engine only reads the table, and its callbacks take a shared reference.
        unsafe {
            check((api.RegisterAllocator)(environment, (&raw const *self).cast_mut().cast()))?
        };
        let session = builder.commit_from_memory(&model.file);
        // SAFETY: both pointers are alive.
        unsafe { check((api.UnregisterAllocator)(environment, self.info.ptr()))? };
        drop(registered);

        let session = session.map_err(failed)?;
        let census = self.ledger().take().expect("it was put there above").close();
        let mut kept: Vec<_> = census.found.iter().map(|found| found.block.clone()).collect();
        kept.sort_by_key(|block| block.start());
        self.kept.get_or_init(|| kept);
        Ok((session, census))
    }

    /// True if the engine has given back a weight since the session was made, so that it must be
    /// computing from something else.
    pub fn has_let_go(&self) -> bool {
        self.let_go.load(SeqCst)
    }

    pub fn info(&self) -> *const OrtMemoryInfo {
        self.info.ptr()
    }

    fn ledger(&self) -> MutexGuard<'_, Option<Ledger>> {
        self.ledger.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn new_block(&self, len: usize) -> Option<*mut u8> {
        if self.kept.get().is_some() { None } else { self.ledger().as_mut()?.allocate(len) }
    }

    /// Returns false if the memory is no block, and so is the arena's.
    fn free_block(&self, start: *mut u8) -> bool {
        let Some(kept) = self.kept.get() else {
            return self.ledger().as_mut().is_some_and(|ledger| ledger.free(start));
        };
        let is_block = kept.binary_search_by_key(&start, |block| block.start()).is_ok();
        if is_block {
            self.let_go.store(true, SeqCst);
        }
        is_block
    }
}

unsafe extern "system-unwind" fn alloc(table: *mut OrtAllocator, len: usize) -> *mut c_void {
    // SAFETY: the engine passes back the pointer that `load` gave it.
    let this = unsafe { &*table.cast::<Allocator>() };
    if len == 0 {
        return std::ptr::null_mut();
    }
    if let Some(start) = this.new_block(len) {
        return start.cast();
    }
    let arena = this.arena.ptr().cast_mut();
    // SAFETY: the arena is alive, and every allocator has this function.
    unsafe { transmute::<DeclaredAlloc, Alloc>((*arena).Alloc.unwrap_unchecked())(arena, len) }
}

unsafe extern "system" fn free(table: *mut OrtAllocator, start: *mut c_void) {
    // SAFETY: the engine passes back the pointer that `load` gave it.
    let this = unsafe { &*table.cast::<Allocator>() };
    if !start.is_null() && !this.free_block(start.cast()) {
        // SAFETY: all other memory came from the arena.
        unsafe { this.arena.free(start) };
    }
}

unsafe extern "system" fn memory_info(table: *const OrtAllocator) -> *const OrtMemoryInfo {
    // SAFETY: the engine passes back the pointer that `load` gave it.
    unsafe { (*table.cast::<Allocator>()).info() }
}
