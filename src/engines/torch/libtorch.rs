//! The libtorch in this process: its version, its CUDA half, and its devices and streams.

use std::ffi::{CStr, c_void};
use std::path::PathBuf;
use std::sync::OnceLock;

use crate::device::{Device, Stream};
use crate::error::{Error, Result};

/// The release of libtorch that this version of tch was generated from.
const NEEDED: (u8, u8) = (2, 11);

/// The loaded libtorch.
pub(crate) struct Library {
    /// Major, minor and patch.
    pub(crate) version: [u8; 3],
    pub(crate) folder: PathBuf,
}

impl Library {
    /// `None` if libtorch is linked statically, or is too old to tell its version.
    pub(crate) fn find() -> Option<Self> {
        let (address, file) = loader::find(c"aoti_torch_abi_version")?;
        // SAFETY: libtorch's stable C interface declares `uint64_t aoti_torch_abi_version()`.
        let abi = unsafe { std::mem::transmute::<*mut c_void, extern "C" fn() -> u64>(address) };
        let [major, minor, patch, ..] = abi().to_be_bytes();
        Some(Self { version: [major, minor, patch], folder: file.parent()?.to_owned() })
    }

    pub(crate) fn check(&self) -> Result<()> {
        let [major, minor, _] = self.version;
        if (major, minor) == NEEDED {
            return Ok(());
        }
        let (needed_major, needed_minor) = NEEDED;
        Err(Error::file(
            &self.folder,
            format!(
                "this is libtorch {major}.{minor}, but tch 0.24 needs \
                 {needed_major}.{needed_minor}; set LIBTORCH to that version and build again"
            ),
        ))
    }
}

/// Refuses a libtorch that tch was not made for, unless the user has told tch not to mind.
pub(crate) fn check_version() -> Result<()> {
    match Library::find() {
        Some(library) if std::env::var_os("LIBTORCH_BYPASS_VERSION_CHECK").is_none() => {
            library.check()
        }
        _ => Ok(()),
    }
}

/// The number of CUDA devices that libtorch can use, or why there are none.
///
/// The linker drops `libtorch_cuda`, since no symbol of it is named, so it is loaded here. That
/// must happen before libtorch is first asked about CUDA, because it remembers the answer.
#[cfg(feature = "cli")]
pub(crate) fn cuda_devices() -> Result<usize, String> {
    let file = Library::find().map(|library| library.folder.join("libtorch_cuda.so"));
    if let Some(file) = file {
        if !file.exists() {
            return Err("this libtorch is a CPU-only build".into());
        }
        loader::load(&file)?;
    }
    match super::catch(|| Ok(tch::Cuda::device_count())).map_err(|error| error.to_string())? {
        ..=0 => Err("libtorch finds no CUDA driver or no device".into()),
        count => Ok(count as usize),
    }
}

/// tch's name for a device that is really there. There is no fallback to the CPU.
#[cfg(feature = "cli")]
pub(crate) fn open(device: Device) -> Result<tch::Device> {
    check_version()?;
    let Device::Cuda(ordinal) = device else { return Ok(tch::Device::Cpu) };
    let reason = match cuda_devices() {
        Ok(count) if ordinal < count => return Ok(tch::Device::Cuda(ordinal)),
        Ok(count) => format!("the last device is cuda:{}", count - 1),
        Err(reason) => reason,
    };
    Err(Error::Device(format!("{device} is not available: {reason}; see `bitmend doctor`")))
}

/// The stream on which this thread's forwards on `device` run. Without one, the guard waits for the
/// whole device instead, which is slower but as safe.
pub(super) fn stream(device: Device) -> Option<Stream> {
    type Current = unsafe extern "C" fn(i32, *mut *mut c_void) -> i32;
    static CURRENT: OnceLock<Option<Current>> = OnceLock::new();
    let Device::Cuda(ordinal) = device else { return None };
    // tch has no word for streams, but libtorch's CUDA half is loaded if a tensor is on a GPU.
    let current = CURRENT.get_or_init(|| {
        let (address, _) = loader::find(c"aoti_torch_get_current_cuda_stream")?;
        // SAFETY: that is its signature in libtorch's stable C interface.
        Some(unsafe { std::mem::transmute::<*mut c_void, Current>(address) })
    });
    let mut handle = std::ptr::null_mut();
    // SAFETY: it writes one handle, and libtorch never destroys the streams that it makes.
    unsafe {
        (current.as_ref()?(ordinal as i32, &mut handle) == 0)
            .then(|| Stream::cuda(ordinal, handle.expose_provenance()))
    }
}

#[cfg(unix)]
mod loader {
    use std::ffi::OsStr;
    use std::os::unix::ffi::OsStrExt;

    use super::{CStr, PathBuf, c_void};

    /// The address of a loaded symbol, and the library that holds it.
    pub(super) fn find(symbol: &CStr) -> Option<(*mut c_void, PathBuf)> {
        // SAFETY: the name ends in NUL; `Dl_info` is plain data, and on success `dladdr` points its
        // file name at a string that lasts as long as the library.
        unsafe {
            let address = libc::dlsym(libc::RTLD_DEFAULT, symbol.as_ptr());
            let mut info: libc::Dl_info = std::mem::zeroed();
            if address.is_null() || libc::dladdr(address, &mut info) == 0 {
                return None;
            }
            Some((address, OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()).into()))
        }
    }

    /// Loads a library for the life of the process.
    #[cfg(feature = "cli")]
    pub(super) fn load(file: &std::path::Path) -> Result<(), String> {
        let name = std::ffi::CString::new(file.as_os_str().as_bytes());
        let name = name.map_err(|error| error.to_string())?;
        // SAFETY: the library is part of the libtorch that is already running; after a failure,
        // `dlerror` returns this thread's message.
        unsafe {
            if libc::dlopen(name.as_ptr(), libc::RTLD_NOW | libc::RTLD_GLOBAL).is_null() {
                return Err(CStr::from_ptr(libc::dlerror()).to_string_lossy().into_owned());
            }
        }
        Ok(())
    }
}

#[cfg(not(unix))]
mod loader {
    use super::{CStr, PathBuf, c_void};

    pub(super) fn find(_: &CStr) -> Option<(*mut c_void, PathBuf)> {
        None
    }

    #[cfg(feature = "cli")]
    pub(super) fn load(_: &std::path::Path) -> Result<(), String> {
        Err("loading libtorch's CUDA half needs a Unix system".into())
    }
}
