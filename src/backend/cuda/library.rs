//! Loads the CUDA driver, and finds its functions. The tests' stand-in for an engine uses this too.
//!
//! cudarc supplies only the signatures. Its own loader tries `libcuda.so` first, and where the
//! toolkit's folder of stubs is on the search path, that is a library in which every call fails.

use std::sync::OnceLock;

use cudarc::driver::sys::CUresult;
use libloading::Library;

/// The name under which the driver is installed, and under which torch loads it.
pub const NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// The driver, if there is one.
pub fn driver() -> Option<&'static Library> {
    static DRIVER: OnceLock<Option<Library>> = OnceLock::new();
    // SAFETY: NVIDIA's library is safe to load.
    DRIVER.get_or_init(|| unsafe { Library::new(NAME) }.ok()).as_ref()
}

/// The type of one of cudarc's functions.
pub trait Signature {
    /// The type of the driver's. It returns a plain number, since a newer driver has more codes.
    type Exported: Copy;
}

macro_rules! signatures {
    ($($first:ident $($rest:ident)*)?) => {
        impl<$($first, $($rest),*)?> Signature for unsafe fn($($first, $($rest),*)?) -> CUresult {
            type Exported = unsafe extern "C" fn($($first, $($rest),*)?) -> u32;
        }
        $(signatures!($($rest)*);)?
    };
}
signatures!(A B C D E F G H I J K);

/// The driver's function of this name, which is looked up once.
///
/// # Safety
///
/// That function has the signature `S`, and `found` is used for no other.
pub unsafe fn find<S: Signature>(
    _: S,
    name: &str,
    found: &OnceLock<Option<unsafe extern "C" fn()>>,
) -> Option<S::Exported> {
    // SAFETY: passed on from the caller; the library is never unloaded.
    unsafe {
        let function = found.get_or_init(|| driver()?.get(name).ok().map(|symbol| *symbol));
        function.as_ref().map(|function| std::mem::transmute_copy(function))
    }
}

/// Calls the driver and gives its result code. This module must be in scope as `library`.
macro_rules! invoke {
    (@type_of $argument:expr) => { _ };
    ($function:ident($($argument:expr),*)) => {{
        static FOUND: std::sync::OnceLock<Option<unsafe extern "C" fn()>> =
            std::sync::OnceLock::new();
        let declared: unsafe fn($(library::invoke!(@type_of $argument)),*) -> _ =
            cudarc::driver::sys::$function;
        match library::find(declared, stringify!($function), &FOUND) {
            Some(function) => function($($argument),*),
            None => cudarc::driver::sys::CUresult::CUDA_ERROR_NOT_FOUND as u32,
        }
    }};
}
pub(crate) use invoke;
