//! The calls that Bitmend makes in a device's context.
//!
//! The user may be capturing a graph at any moment, on any thread. Only [`Gpu::wait_for_all`], and
//! an allocation on a full device, can ruin that; all else here is allowed beside a capture.

use std::ffi::{c_int, c_void};
use std::mem::take;
use std::ptr::{null, null_mut, with_exposed_provenance_mut as handle};
use std::sync::Arc;

use cudarc::driver::sys::{self, CUpointer_attribute as Attribute, CUresult};

use super::driver::{Context, Entered, call, checked};
use super::job::{Job, Kernel, THREADS};
use super::{library, lock};
use crate::error::{Error, Result};

/// A context while it is current.
///
/// Streams, events and device addresses are plain numbers here. The unsafe methods need those that
/// they are given to be this context's, and to stay alive until the work on them is done.
pub(super) struct Gpu {
    pub context: &'static Context,
    pub _entered: Entered,
}

impl Gpu {
    /// Waits for all work on the device, the user's included, and so ruins any capture on it. A free
    /// may do the same, so this is where buffers are freed.
    pub fn wait_for_all(&self) -> Result<()> {
        // SAFETY: it takes no argument.
        unsafe { call!(cuCtxSynchronize())? };
        self.free_spare_buffers()
    }

    fn free_spare_buffers(&self) -> Result<()> {
        let spare = take(&mut *lock(&self.context.spare_buffers));
        let buffers: Vec<_> = spare.into_iter().map(|spare| self.own(spare)).collect();
        if !buffers.is_empty() {
            self.wait()?;
        }
        // Those that a failure leaves over become spare again.
        buffers.into_iter().try_for_each(|buffer| {
            // SAFETY: it is from `cuMemAlloc`, and only this stream can have had work on it.
            unsafe { call!(cuMemFree_v2(std::mem::ManuallyDrop::new(buffer).address)) }
        })
    }

    /// Waits for the context's own stream.
    pub fn wait(&self) -> Result<()> {
        // SAFETY: the stream is never destroyed.
        unsafe { self.wait_for_stream(self.context.stream) }
    }

    pub unsafe fn wait_for_stream(&self, stream: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { call!(cuStreamSynchronize(handle(stream))) }
    }

    /// Fails, naming `what` lies there, unless kernels can use this address. One that met any other
    /// would end all use of the device in this process.
    pub fn require_reach(&self, address: usize, what: impl Fn() -> String) -> Result<()> {
        let device = self.context.ordinal;
        let (mut ordinal, mut reached): (c_int, u64) = (-1, 0);
        let ask = |attribute, answer: *mut c_void| {
            // SAFETY: the answer has the attribute's type, and the address is only looked up.
            match unsafe {
                library::invoke!(cuPointerGetAttribute(answer, attribute, address as u64))
            } {
                code if code == CUresult::CUDA_ERROR_INVALID_VALUE as u32 => Ok(()),
                code => checked("cuPointerGetAttribute", code),
            }
        };
        ask(Attribute::CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, (&raw mut ordinal).cast())?;
        if ordinal as usize != device {
            return Err(Error::Invalid(format!(
                "{} is not in the memory of cuda:{device}",
                what()
            )));
        }
        ask(Attribute::CU_POINTER_ATTRIBUTE_DEVICE_POINTER, (&raw mut reached).cast())?;
        if reached != address as u64 {
            return Err(Error::Invalid(format!(
                "{} cannot be reached from the primary context of cuda:{device}; allocate it there",
                what()
            )));
        }
        Ok(())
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
        let (len, stream) = (size_of_val(values), handle(self.context.stream));
        if len > 0 {
            // SAFETY: passed on from the caller; any bits are a `T`, and `values` outlives the wait.
            unsafe {
                call!(cuMemcpyDtoHAsync_v2(values.as_mut_ptr().cast(), address, len, stream))?
            };
        }
        self.wait()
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

    /// The graph that `stream` is capturing, and the nodes that its next one will follow. They last
    /// until the next call on that stream.
    unsafe fn capture(
        &self,
        stream: usize,
    ) -> Result<(sys::CUgraph, *const sys::CUgraphNode, usize)> {
        let mut status = sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE;
        let (mut graph, mut nodes, mut count) = (null_mut(), null(), 0);
        // SAFETY: passed on from the caller.
        unsafe {
            call!(cuStreamGetCaptureInfo_v2(
                handle(stream),
                &mut status,
                null_mut(),
                &mut graph,
                &mut nodes,
                &mut count
            ))?;
        }
        if status != sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_ACTIVE {
            return Err(Error::Device("an earlier error has ended this stream's capture".into()));
        }
        Ok((graph, nodes, count))
    }

    /// Has each launch of the graph that `stream` is capturing record the event.
    ///
    /// The node is added to the graph directly. An event that was recorded in a capturing stream
    /// may not be waited for, and nothing tells us when the capture ends.
    pub unsafe fn record_on_replay(&self, event: usize, stream: usize) -> Result<()> {
        let flags =
            sys::CUstreamUpdateCaptureDependencies_flags::CU_STREAM_SET_CAPTURE_DEPENDENCIES;
        let mut node = null_mut();
        // SAFETY: passed on from the caller.
        unsafe {
            let (graph, nodes, count) = self.capture(stream)?;
            call!(cuGraphAddEventRecordNode(&mut node, graph, nodes, count, handle(event)))?;
            call!(cuStreamUpdateCaptureDependencies(handle(stream), &mut node, 1, flags as u32))
        }
    }

    /// Keeps `value` alive until the graph that `stream` is capturing is destroyed, with all that was
    /// made from it, and its last launch has ended. Dropping a `T` must not call the driver.
    pub unsafe fn tie_to_graph<T: Send + Sync>(&self, value: Arc<T>, stream: usize) -> Result<()> {
        unsafe extern "C" fn release<T>(value: *mut c_void) {
            // SAFETY: the driver calls this once, with the pointer from `Arc::into_raw`.
            drop(unsafe { Arc::from_raw(value.cast::<T>()) });
        }
        let mut object = null_mut();
        let flags = sys::CUuserObject_flags::CU_USER_OBJECT_NO_DESTRUCTOR_SYNC as u32;
        // SAFETY: passed on from the caller. The graph lasts while its capture does.
        unsafe {
            let (graph, ..) = self.capture(stream)?;
            let value = Arc::into_raw(value).cast_mut().cast();
            call!(cuUserObjectCreate(&mut object, value, Some(release::<T>), 1, flags))
                .inspect_err(|_| release::<T>(value))?;
            let retained = call!(cuGraphRetainUserObject(graph, object, 1, 0));
            retained.and(call!(cuUserObjectRelease(object, 1)))
        }
    }

    pub unsafe fn wait_for(&self, event: usize) -> Result<()> {
        // SAFETY: passed on from the caller.
        unsafe { call!(cuEventSynchronize(handle(event))) }
    }

    pub unsafe fn has_passed(&self, event: usize) -> Result<bool> {
        // SAFETY: passed on from the caller.
        match unsafe { library::invoke!(cuEventQuery(handle(event))) } {
            code if code == CUresult::CUDA_ERROR_NOT_READY as u32 => Ok(false),
            code => checked("cuEventQuery", code).map(|()| true),
        }
    }

    /// Device memory, set to zero on the context's own stream.
    pub fn buffer(&self, bytes: usize) -> Result<Buffer> {
        let mut spare = lock(&self.context.spare_buffers);
        let fitting = spare.iter().position(|&(_, size)| size == bytes);
        let (reused, others) = (fitting.map(|i| spare.swap_remove(i).0), !spare.is_empty());
        drop(spare);
        let address = match reused.map_or_else(|| self.allocate(bytes), Ok) {
            Err(_) if others => self.free_spare_buffers().and_then(|()| self.allocate(bytes))?,
            address => address?,
        };
        let buffer = self.own((address, bytes));
        // SAFETY: the buffer is that long, and is freed only after a wait for the stream.
        unsafe { self.zero(address, bytes)? };
        Ok(buffer)
    }

    fn own(&self, (address, bytes): (u64, usize)) -> Buffer {
        Buffer { address, bytes, context: self.context }
    }

    /// Host memory that kernels can use, and that nothing frees.
    pub fn pinned(&self, bytes: usize) -> Result<Pinned> {
        let (mut start, mut on_device) = (null_mut(), 0);
        // SAFETY: each call writes one address.
        unsafe {
            call!(cuMemHostAlloc(&mut start, bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP))?;
            call!(cuMemHostGetDevicePointer_v2(&mut on_device, start, 0))?;
        }
        Ok(Pinned { on_host: start.expose_provenance(), on_device })
    }

    /// An event that nothing destroys.
    pub fn event(&self) -> Result<usize> {
        let (mut event, flags) = (null_mut(), sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32);
        // SAFETY: the driver writes one handle.
        unsafe { call!(cuEventCreate(&mut event, flags))? };
        Ok(event.expose_provenance())
    }
}

/// The two addresses of some pinned memory.
#[derive(Clone, Copy)]
pub(super) struct Pinned {
    pub on_host: usize,
    pub on_device: u64,
}

/// Device memory. Its owner waits for work on the user's streams before dropping it.
///
/// A garbage collector may drop it at any moment, so that calls nothing. It is kept for the next
/// buffer of its size, or until [`Gpu::wait_for_all`].
pub(super) struct Buffer {
    pub address: u64,
    bytes: usize,
    context: &'static Context,
}

impl Drop for Buffer {
    fn drop(&mut self) {
        lock(&self.context.spare_buffers).push((self.address, self.bytes));
    }
}
