//! What an engine does with the driver: memory, streams, copies and graphs. Benchmarks use it too.

#[path = "../../../src/backend/cuda/library.rs"]
pub mod library;

use std::ptr::{null_mut, with_exposed_provenance_mut as handle};

use cudarc::driver::sys;

/// A device's primary context. It is current only during each call, as with a careful engine.
#[derive(Clone, Copy)]
pub struct Gpu {
    pub ordinal: usize,
    context: usize,
}

/// Calls the driver, and panics if that fails.
macro_rules! call {
    ($function:ident($($argument:expr),*)) => {
        assert_eq!(library::invoke!($function($($argument),*)), 0, stringify!($function))
    };
}

/// Makes driver calls in a [`Gpu`]'s context, and panics if one fails.
macro_rules! driver {
    ($gpu:expr, $($function:ident($($argument:expr),*)),+) => {
        // SAFETY: these tests give the driver only handles and addresses that it made, and that are
        // still alive.
        unsafe {
            call!(cuCtxPushCurrent_v2(handle($gpu.context)));
            $(call!($function($($argument),*));)+
            call!(cuCtxPopCurrent_v2(&mut null_mut()));
        }
    };
}

impl Gpu {
    pub fn open(ordinal: usize) -> Self {
        let (mut device, mut context) = (0, null_mut());
        // SAFETY: each call writes one value.
        unsafe {
            call!(cuInit(0));
            call!(cuDeviceGet(&mut device, ordinal as i32));
            call!(cuDevicePrimaryCtxRetain(&mut context, device));
        }
        Self { ordinal, context: context.expose_provenance() }
    }

    pub fn allocate(self, len: usize) -> Allocation {
        let mut address = 0;
        driver!(self, cuMemAlloc_v2(&mut address, len.max(1)));
        Allocation { gpu: self, address: address as usize }
    }

    /// A stream that does not wait for the default one, as torch's do not.
    pub fn stream(self) -> Lane {
        let mut stream = null_mut();
        let flags = sys::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
        driver!(self, cuStreamCreate(&mut stream, flags));
        Lane { gpu: self, stream: stream.expose_provenance() }
    }
}

pub struct Allocation {
    gpu: Gpu,
    pub address: usize,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // A test that failed may have left a capture open.
        if !std::thread::panicking() {
            driver!(self.gpu, cuCtxSynchronize(), cuMemFree_v2(self.address as u64));
        }
    }
}

/// A stream, and the work that can be queued on it.
#[derive(Clone, Copy)]
pub struct Lane {
    gpu: Gpu,
    stream: usize,
}

impl Lane {
    pub fn stream(self) -> bitmend::Stream {
        // SAFETY: the stream is never destroyed.
        unsafe { bitmend::Stream::cuda(self.gpu.ordinal, self.stream) }
    }

    pub fn fill(self, address: usize, byte: u8, len: usize) {
        driver!(self.gpu, cuMemsetD8Async(address as u64, byte, len, handle(self.stream)));
    }

    pub fn copy(self, to: usize, from: usize, len: usize) {
        driver!(self.gpu, cuMemcpyDtoDAsync_v2(to as u64, from as u64, len, handle(self.stream)));
    }

    pub fn wait(self) {
        driver!(self.gpu, cuStreamSynchronize(handle(self.stream)));
    }

    pub fn is_idle(self) -> bool {
        // SAFETY: as in `driver!`.
        unsafe {
            call!(cuCtxPushCurrent_v2(handle(self.gpu.context)));
            let code = library::invoke!(cuStreamQuery(handle(self.stream)));
            call!(cuCtxPopCurrent_v2(&mut null_mut()));
            code == 0
        }
    }

    /// The seconds that the device spends on what `work` queues.
    pub fn time(self, work: impl FnOnce()) -> f64 {
        let (mut start, mut end, mut milliseconds) = (null_mut(), null_mut(), 0.0);
        driver!(self.gpu, cuEventCreate(&mut start, 0), cuEventCreate(&mut end, 0));
        driver!(self.gpu, cuEventRecord(start, handle(self.stream)));
        work();
        driver!(self.gpu, cuEventRecord(end, handle(self.stream)), cuEventSynchronize(end));
        driver!(self.gpu, cuEventElapsedTime(&mut milliseconds, start, end));
        driver!(self.gpu, cuEventDestroy_v2(start), cuEventDestroy_v2(end));
        f64::from(milliseconds) / 1e3
    }

    /// Captures what `work` queues, in the mode that torch uses. Panics if the capture is ruined.
    pub fn capture(self, work: impl FnOnce()) -> Graph {
        self.capture_in(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL, work)
    }

    pub fn capture_in(self, mode: sys::CUstreamCaptureMode, work: impl FnOnce()) -> Graph {
        let (mut graph, mut executable) = (null_mut(), null_mut());
        driver!(self.gpu, cuStreamBeginCapture_v2(handle(self.stream), mode));
        work();
        driver!(self.gpu, cuStreamEndCapture(handle(self.stream), &mut graph));
        driver!(self.gpu, cuGraphInstantiateWithFlags(&mut executable, graph, 0));
        driver!(self.gpu, cuGraphDestroy(graph));
        Graph { lane: self, executable: executable.expose_provenance() }
    }
}

pub struct Graph {
    lane: Lane,
    executable: usize,
}

impl Graph {
    pub fn replay(&self) {
        driver!(self.lane.gpu, cuGraphLaunch(handle(self.executable), handle(self.lane.stream)));
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        driver!(self.lane.gpu, cuGraphExecDestroy(handle(self.executable)));
    }
}
