//! Lends the engine an initializer in the guard's memory, and sees whether the engine keeps it.
//!
//! `AddInitializer` has the engine compute from memory of ours. But it takes only a value that does
//! not own its memory, and the C API does not tell when the engine lets go of one, as it does after
//! packing. For both, this file relies on one fact that the API does not promise: an `OrtValue` is
//! a `std::shared_ptr` and a type. [`check_layout`] tries that on the engine at hand.

use std::collections::HashSet;
use std::ffi::c_void;
use std::path::Path;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use ort::sys::{OrtAllocator, OrtMemoryInfo, OrtStatusPtr, OrtValue};

use super::api::{Runtime, SessionOptions, c_string, call, make, os_string};
use super::graph::Initializer;
use super::original::Original;
use crate::error::{Error, Result};

/// ONNX's number for `u8`.
const BYTE: i32 = 2;

#[repr(C)]
#[derive(Clone, Copy)]
struct Layout {
    tensor: *const c_void,
    owners: *const ControlBlock,
    kind: *const c_void,
}

/// How the control block of a `shared_ptr` starts, in libstdc++, libc++ and Microsoft's library.
#[repr(C)]
struct ControlBlock {
    _virtual_table: *const c_void,
    count: AtomicUsize,
}

/// Both functions that make a tensor over given memory. `ort` lacks newer types of elements.
type Create<First> = unsafe extern "system" fn(
    First,
    *mut u8,
    usize,
    *const i64,
    usize,
    i32,
    *mut *mut OrtValue,
) -> OrtStatusPtr;

struct Handle {
    runtime: Runtime,
    raw: *mut OrtValue,
}

// SAFETY: the engine counts a value's owners atomically.
unsafe impl Send for Handle {}

impl Handle {
    /// A tensor over `memory`, which `owner` is to free, if there is one.
    ///
    /// # Safety
    ///
    /// The memory is valid for as long as the engine reads the tensor.
    unsafe fn new(
        runtime: Runtime,
        owner: Option<*mut OrtAllocator>,
        (start, len): (*mut u8, usize),
        dims: &[i64],
        kind: i32,
    ) -> Result<Self> {
        let (api, mut raw, shape, axes) = (runtime.api, null_mut(), dims.as_ptr(), dims.len());
        // SAFETY: the types differ only in an enum that is a C `int`. The engine checks the size.
        unsafe {
            runtime.check(match owner {
                Some(owner) => std::mem::transmute::<*const (), Create<*mut OrtAllocator>>(
                    api.CreateTensorWithDataAndDeleterAsOrtValue as _,
                )(owner, start, len, shape, axes, kind, &mut raw),
                None => std::mem::transmute::<*const (), Create<*const OrtMemoryInfo>>(
                    api.CreateTensorWithDataAsOrtValue as _,
                )(runtime.cpu, start, len, shape, axes, kind, &mut raw),
            })?;
        }
        Ok(Self { runtime, raw })
    }

    /// A tensor of one byte, for asking the engine questions.
    fn probe(runtime: Runtime, byte: &'static u8) -> Result<Self> {
        // SAFETY: the byte lives for ever, and nothing writes to it.
        unsafe { Self::new(runtime, None, (std::ptr::from_ref(byte).cast_mut(), 1), &[1], BYTE) }
    }

    fn layout(&self) -> Layout {
        // SAFETY: see the module's documentation.
        unsafe { self.raw.cast::<Layout>().read() }
    }

    /// A number that changes with the count of its owners.
    fn owners(&self) -> usize {
        // SAFETY: as above. The control block lives while this handle does.
        unsafe { (*self.layout().owners).count.load(SeqCst) }
    }

    fn swap(&mut self, other: &mut Self) {
        // SAFETY: as above. A `shared_ptr` does not point into itself, so it can be moved.
        unsafe { std::ptr::swap(self.raw.cast::<Layout>(), other.raw.cast()) }
    }

    /// The options keep the handle's address, and fail if they have this name already.
    fn add_shared(&self, options: &mut SessionOptions, name: &[u8]) -> Result<()> {
        let name = c_string(name)?;
        // SAFETY: the engine copies the name, and reads the handle only while a session is made.
        unsafe { call!(self.runtime, AddInitializer(options.raw, name.as_ptr(), self.raw)) }
    }

    /// The options become an owner of the value, and fail if they have this name already.
    fn add_external(&self, options: &mut SessionOptions, name: &[u8]) -> Result<()> {
        let (name, value) = (c_string(name)?, self.raw.cast_const());
        // SAFETY: each list has one entry, which the engine copies.
        unsafe {
            call!(self.runtime, AddExternalInitializers(options.raw, &name.as_ptr(), &value, 1))
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: it is released once.
        unsafe { (self.runtime.api.ReleaseValue)(self.raw) }
    }
}

/// Fails unless this engine's values are as [`Layout`] has them.
pub(super) fn check_layout(runtime: Runtime) -> Result<()> {
    static BYTES: [u8; 2] = [0, 1];
    let mut first = Handle::probe(runtime, &BYTES[0])?;
    let mut second = Handle::probe(runtime, &BYTES[1])?;
    let (one, other) = (first.layout(), second.layout());
    let mut is_known = one.kind == other.kind
        && one.tensor != other.tensor
        && one.owners != other.owners
        && [one, other].iter().all(|layout| layout.owners.is_aligned() && !layout.owners.is_null());
    if is_known {
        first.swap(&mut second);
        // SAFETY: the value is alive.
        let start = unsafe { make!(runtime, GetTensorMutableData(first.raw)) }?;
        let (alone, mut options) = (first.owners(), SessionOptions::new(runtime)?);
        first.add_external(&mut options, b"probe")?;
        let shared = first.owners();
        drop(options);
        is_known =
            std::ptr::addr_eq(start, &BYTES[1]) && shared != alone && first.owners() == alone;
    }
    let unknown = "this ONNX Runtime keeps its tensors in a way that Bitmend does not know";
    is_known.then_some(()).ok_or_else(|| Error::Model(unknown.into()))
}

/// An initializer that the engine may take. Its memory is freed once the engine and this are done.
pub(super) struct Loan {
    handle: Handle,
    alone: usize,
}

impl Loan {
    /// `hand_over` is called once the engine is sure to free the block through `owner`.
    ///
    /// # Safety
    ///
    /// No session is made from `options` after the loan is dropped.
    pub unsafe fn new(
        options: &mut SessionOptions,
        Initializer { key, kind, dims, block, .. }: &Initializer,
        owner: *mut OrtAllocator,
        hand_over: impl FnOnce(),
    ) -> Result<Self> {
        let (runtime, memory) = (options.runtime, (block.start(), block.len));
        // SAFETY: the first is not read, and the second keeps the block alive.
        let (mut handle, mut owning) = unsafe {
            let handle = Handle::new(runtime, None, memory, dims, *kind)?;
            (handle, Handle::new(runtime, Some(owner), memory, dims, *kind)?)
        };
        hand_over();
        handle.add_shared(options, key)?;
        handle.swap(&mut owning);
        Ok(Self { alone: handle.owners(), handle })
    }

    /// Whether the engine holds it now.
    pub fn is_taken(&self) -> bool {
        self.handle.owners() != self.alone
    }
}

/// The weights that a program has put in its options. No call lists them, but a name that is
/// added twice is an error.
pub(super) struct Given {
    /// By `AddInitializer`. The engine reads them in the program's memory.
    pub shared: HashSet<Vec<u8>>,
    /// By `AddExternalInitializers`. The engine copies them.
    pub external: HashSet<Vec<u8>>,
    /// By `AddExternalInitializersFromFilesInMemory`.
    pub has_files: bool,
}

impl Given {
    pub fn find(options: &SessionOptions, original: &Original) -> Result<Self> {
        let (runtime, probe) = (options.runtime, Handle::probe(options.runtime, &0)?);
        let mut options = options.copy()?;
        let names: HashSet<_> = original.initializers.iter().collect();
        let mut taken = |add: fn(&Handle, &mut SessionOptions, &[u8]) -> Result<()>| {
            let taken = names.iter().filter(|name| add(&probe, &mut options, name).is_err());
            taken.map(|&name| name.clone()).collect()
        };
        let (shared, external) = (taken(Handle::add_shared), taken(Handle::add_external));
        let has_files = original.files.iter().any(|file| {
            let (name, start) = (os_string(Path::new(file)), c"".as_ptr().cast_mut());
            let (options, name) = (options.raw, name.as_ptr());
            // SAFETY: each list has one entry, and no session is made from these options.
            unsafe {
                call!(runtime, AddExternalInitializersFromMemory(options, &name, &start, &1, 1))
            }
            .is_err()
        });
        Ok(Self { shared, external, has_files })
    }

    pub fn is_empty(&self) -> bool {
        self.shared.is_empty() && self.external.is_empty() && !self.has_files
    }
}
