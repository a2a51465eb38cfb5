//! Every call that Bitmend makes to the CUDA driver, which is loaded when a GPU is first needed.
//!
//! Work happens in the device's primary context, which torch uses too. cudarc's safe layer is not
//! used: it makes a context current for good, and the caller's must be current again afterwards.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::ptr::{null, null_mut, with_exposed_provenance_mut as handle};
use std::sync::{Mutex, OnceLock};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use super::job::{Job, Kernel, THREADS};
use super::lock;
use crate::error::{Error, Result};

const PTX: &str = concat!(include_str!("../../../kernels/bitmend.ptx"), "\0");
/// What the PTX was built by, and for: CUDA 12.1 and compute capability 6.0.
const OLDEST_DRIVER: c_int = 12_010;
const OLDEST_MAJOR: c_int = 6;

/// Calls the driver, and names the call if it fails.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        checked(stringify!($function), sys::$function($($argument),*))
    };
}

fn checked(function: &str, result: CUresult) -> Result<()> {
    if result == CUresult::CUDA_SUCCESS {
        return Ok(());
    }
    let mut text = null();
    // SAFETY: the driver answers with a static string, or with null for a code that it lacks.
    let text = unsafe {
        sys::cuGetErrorString(result, &mut text);
        if text.is_null() { c"unknown error" } else { CStr::from_ptr(text) }
    };
    let (text, code) = (text.to_string_lossy(), result as u32);
    Err(Error::Device(format!("the CUDA driver failed in {function}: {text} (error {code})")))
}

/// Loads and starts the driver, and returns the CUDA version that it supports, such as `12.4`.
pub(super) fn start() -> Result<&'static str> {
    static VERSION: OnceLock<Result<String, String>> = OnceLock::new();
    // SAFETY: NVIDIA's library is safe to load. cudarc panics if it is absent, hence the probe.
    let version = VERSION.get_or_init(|| unsafe {
        if !sys::is_culib_present() {
            return Err("no NVIDIA driver is installed (libcuda cannot be loaded)".into());
        }
        let mut number = 0;
        call!(cuInit(0))
            .and_then(|()| call!(cuDriverGetVersion(&mut number)))
            .map_err(|error| error.to_string())?;
        let version = format!("{}.{}", number / 1000, number % 1000 / 10);
        if number < OLDEST_DRIVER {
            return Err(format!("the NVIDIA driver supports CUDA {version}; update it to 12.1"));
        }
        Ok(version)
    });
    version.as_deref().map_err(|reason| Error::Device(reason.clone()))
}

pub(super) fn device_count() -> Result<usize> {
    start()?;
    let mut count = 0;
    // SAFETY: the driver writes one integer.
    unsafe { call!(cuDeviceGetCount(&mut count))? };
    Ok(count as usize)
}

/// What the driver says about a device.
pub(super) struct Properties {
    device: sys::CUdevice,
    pub name: String,
    pub capability: (c_int, c_int),
    multiprocessors: c_int,
}

impl Properties {
    pub fn of(ordinal: usize) -> Result<Self> {
        let count = device_count()?;
        if ordinal >= count {
            return Err(Error::Device(format!("the driver knows only {count} devices")));
        }
        let (mut device, mut name) = (0, [0u8; 256]);
        // SAFETY: each call writes one integer, or a string that leaves the last byte zero.
        unsafe {
            call!(cuDeviceGet(&mut device, ordinal as c_int))?;
            call!(cuDeviceGetName(name.as_mut_ptr().cast(), name.len() as c_int - 1, device))?;
            let attribute = |attribute| {
                let mut value = 0;
                call!(cuDeviceGetAttribute(&mut value, attribute, device)).map(|()| value)
            };
            Ok(Self {
                device,
                name: CStr::from_ptr(name.as_ptr().cast()).to_string_lossy().into_owned(),
                capability: (
                    attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                    attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
                ),
                multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            })
        }
    }
}

/// A device with the kernels loaded. It lasts as long as the process, since a captured graph may
/// launch them at any time.
pub(super) struct Context {
    pub ordinal: usize,
    context: usize,
    /// For all work off the hot path. Other streams do not wait for it, nor it for them.
    pub stream: usize,
    /// Each kernel, and how many of its blocks the device runs at once.
    kernels: Vec<(usize, u64)>,
    /// Control blocks that no guard is using.
    pub spare_controls: Mutex<Vec<u64>>,
}

impl Context {
    pub fn of(ordinal: usize) -> Result<&'static Self> {
        static CONTEXTS: Mutex<BTreeMap<usize, &Context>> = Mutex::new(BTreeMap::new());
        let mut contexts = lock(&CONTEXTS);
        if let Some(context) = contexts.get(&ordinal) {
            return Ok(context);
        }
        let context = Self::open(ordinal).map_err(|reason| {
            Error::Device(format!("cuda:{ordinal} cannot be used: {reason}; see `bitmend doctor`"))
        })?;
        Ok(contexts.entry(ordinal).or_insert(Box::leak(Box::new(context))))
    }

    fn open(ordinal: usize) -> Result<Self> {
        let Properties { device, capability: (major, minor), multiprocessors, .. } =
            Properties::of(ordinal)?;
        if major < OLDEST_MAJOR {
            let reason = format!("its compute capability is {major}.{minor}, and 6.0 is needed");
            return Err(Error::Device(reason));
        }
        let (mut context, mut module, mut stream) = (null_mut(), null_mut(), null_mut());
        let mut kernels = Vec::new();
        // SAFETY: each call writes one value, and gets handles that earlier ones made and strings
        // that end in NUL.
        unsafe {
            call!(cuDevicePrimaryCtxRetain(&mut context, device))?;
            let _entered = Entered::new(context)?;
            call!(cuModuleLoadData(&mut module, PTX.as_ptr().cast()))?;
            // Looking a kernel up loads it, which must not be left to a forward or to a capture.
            for name in Kernel::NAMES {
                let (mut function, mut resident) = (null_mut(), 0);
                call!(cuModuleGetFunction(&mut function, module, name.as_ptr()))?;
                call!(cuOccupancyMaxActiveBlocksPerMultiprocessor(
                    &mut resident,
                    function,
                    THREADS as c_int,
                    0
                ))?;
                kernels.push((function.expose_provenance(), (resident * multiprocessors) as u64));
            }
            call!(cuStreamCreate(&mut stream, sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32))?;
        }
        let (context, stream) = (context.expose_provenance(), stream.expose_provenance());
        Ok(Self { ordinal, context, stream, kernels, spare_controls: Mutex::default() })
    }

    /// Makes this the thread's context until the result is dropped.
    pub fn enter(&'static self) -> Result<Gpu> {
        // SAFETY: the context is retained for good.
        Ok(Gpu { context: self, _entered: unsafe { Entered::new(handle(self.context))? } })
    }
}

/// Restores the thread's context and capture mode.
struct Entered {
    mode: sys::CUstreamCaptureMode,
    _this_thread: PhantomData<*const ()>,
}

impl Entered {
    /// # Safety
    ///
    /// `context` is alive.
    unsafe fn new(context: sys::CUcontext) -> Result<Self> {
        // In any other mode, a wait or a free here would ruin a capture on another thread.
        let mut mode = sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        // SAFETY: passed on from the caller.
        unsafe {
            call!(cuCtxPushCurrent_v2(context))?;
            call!(cuThreadExchangeStreamCaptureMode(&mut mode)).inspect_err(|_| {
                sys::cuCtxPopCurrent_v2(&mut null_mut());
            })?;
        }
        Ok(Self { mode, _this_thread: PhantomData })
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        // SAFETY: this undoes `new`, on the same thread.
        unsafe {
            sys::cuThreadExchangeStreamCaptureMode(&mut self.mode);
            sys::cuCtxPopCurrent_v2(&mut null_mut());
        }
    }
}

/// A context while it is current.
///
/// Streams, events and device addresses are plain numbers here. The unsafe methods need those that
/// they are given to be this context's, and to stay alive until the work on them is done.
pub(super) struct Gpu {
    pub context: &'static Context,
    _entered: Entered,
}

impl Gpu {
    /// Waits for all work on the device, the user's included.
    pub fn wait_for_all(&self) -> Result<()> {
        // SAFETY: it takes no argument.
        unsafe { call!(cuCtxSynchronize()) }
    }

    /// Waits for the context's own stream.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        unsafe { call!(cuStreamSynchronize(handle(self.context.stream))) }
    }

    /// True if `address` lies in memory that the driver gave out for this device.
    pub fn owns(&self, address: usize) -> Result<bool> {
        let mut ordinal: c_int = -1;
        let attribute = sys::CUpointer_attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL;
        // SAFETY: this attribute is one integer, and the address is only looked up.
        match unsafe {
            sys::cuPointerGetAttribute((&raw mut ordinal).cast(), attribute, address as u64)
        } {
            CUresult::CUDA_ERROR_INVALID_VALUE => Ok(false),
            result => checked("cuPointerGetAttribute", result)
                .map(|()| ordinal as usize == self.context.ordinal),
        }
    }

    /// Allocates memory that nothing frees.
    pub fn allocate(&self, bytes: usize) -> Result<u64> {
        let mut address = 0;
        // SAFETY: the driver writes one address.
        unsafe { call!(cuMemAlloc_v2(&mut address, bytes))? };
        Ok(address)
    }

    /// Sets memory to zero, on the context's own stream.
    pub unsafe fn zero(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { call!(cuMemsetD8Async(address, 0, bytes, handle(self.context.stream))) }
    }

    /// Copies from the device after the work on the context's own stream, and waits.
    pub unsafe fn read<T: bytemuck::Pod>(&self, address: u64, values: &mut [T]) -> Result<()> {
        let (target, stream) = (values.as_mut_ptr().expose_provenance(), self.context.stream);
        // SAFETY: passed on from the caller; any bits are a `T`, and `values` outlives the wait.
        unsafe { self.read_later(address, target, size_of_val(values), stream)? };
        self.wait()
    }

    /// Queues a copy from the device. Only one to pinned memory returns at once.
    pub unsafe fn read_later(&self, from: u64, to: usize, len: usize, stream: usize) -> Result<()> {
        if len == 0 {
            return Ok(());
        }
        // SAFETY: passed on from the caller.
        unsafe { call!(cuMemcpyDtoHAsync_v2(handle(to), from, len, handle(stream))) }
    }

    /// Copies to the device after the work on the context's own stream, and waits.
    pub unsafe fn write<T: bytemuck::Pod>(&self, address: u64, values: &[T]) -> Result<()> {
        let (len, stream) = (size_of_val(values), handle(self.context.stream));
        if len > 0 {
            // SAFETY: passed on from the caller, and `values` outlives the wait.
            unsafe { call!(cuMemcpyHtoDAsync_v2(address, values.as_ptr().cast(), len, stream))? };
        }
        self.wait()
    }

    /// Queues a kernel with a block for each of the job's tiles, or as many as run at once.
    pub unsafe fn launch(&self, kernel: Kernel, job: &Job, stream: usize) -> Result<()> {
        let (function, resident) = self.context.kernels[kernel as usize];
        let blocks = (job.end_tile - job.first_tile).min(resident).max(1) as u32;
        let mut arguments = [std::ptr::from_ref(job).cast_mut().cast()];
        let (function, stream, arguments) =
            (handle(function), handle(stream), arguments.as_mut_ptr());
        // SAFETY: every kernel takes one `Job`, which the driver copies before it returns.
        unsafe {
            call!(cuLaunchKernel(
                function,
                blocks,
                1,
                1,
                THREADS,
                1,
                1,
                0,
                stream,
                arguments,
                null_mut()
            ))
        }
    }

    pub unsafe fn is_capturing(&self, stream: usize) -> Result<bool> {
        let none = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let mut status = none;
        // SAFETY: passed on from the caller.
        unsafe { call!(cuStreamIsCapturing(handle(stream), &mut status))? };
        Ok(status != none)
    }

    pub unsafe fn record(&self, event: usize, stream: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { call!(cuEventRecord(handle(event), handle(stream))) }
    }

    /// Has the stream's later work wait for the event. The host does not wait.
    pub unsafe fn queue_after(&self, event: usize, stream: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { call!(cuStreamWaitEvent(handle(stream), handle(event), 0)) }
    }

    pub unsafe fn wait_for(&self, event: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { call!(cuEventSynchronize(handle(event))) }
    }

    /// Device memory, set to zero on the context's own stream.
    pub fn buffer(&self, bytes: usize) -> Result<Owned> {
        // SAFETY: the address is one from `cuMemAlloc`.
        let buffer = self.own(self.allocate(bytes)?, |raw| unsafe { sys::cuMemFree_v2(raw) });
        // SAFETY: the buffer is that long, and its drop waits for the stream.
        unsafe { self.zero(buffer.raw, bytes)? };
        Ok(buffer)
    }

    /// Pinned host memory.
    pub fn pinned(&self, bytes: usize) -> Result<Owned> {
        let mut start = null_mut();
        // SAFETY: the driver writes one address.
        unsafe { call!(cuMemHostAlloc(&mut start, bytes, 0))? };
        // SAFETY: the address is one from `cuMemHostAlloc`.
        let free = |raw| unsafe { sys::cuMemFreeHost(handle(raw as usize)) };
        Ok(self.own(start.expose_provenance() as u64, free))
    }

    pub fn event(&self) -> Result<Owned> {
        let (mut event, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the driver writes one handle.
        unsafe { call!(cuEventCreate(&mut event, flags))? };
        // SAFETY: the handle is one from `cuEventCreate`.
        let destroy = |raw| unsafe { sys::cuEventDestroy_v2(handle(raw as usize)) };
        Ok(self.own(event.expose_provenance() as u64, destroy))
    }

    fn own(&self, raw: u64, release: fn(u64) -> CUresult) -> Owned {
        Owned { raw, context: self.context, release }
    }
}

/// Memory or an event. Its owner waits for work on the user's streams before dropping it.
pub(super) struct Owned {
    pub raw: u64,
    context: &'static Context,
    release: fn(u64) -> CUresult,
}

impl Drop for Owned {
    fn drop(&mut self) {
        // If the driver has shut down or the context is lost, so is the thing owned.
        if let Ok(gpu) = self.context.enter() {
            let _ = gpu.wait();
            (self.release)(self.raw);
        }
    }
}
