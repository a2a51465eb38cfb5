//! Builds the driver's test double, for the tests that need it.

use std::process::Command;

/// What `build` exits with when this machine cannot build it.
const UNSUPPORTED: i32 = 77;

/// The folder that holds the double as `libcuda.so.1`, or `None`, having said that it is skipped.
pub fn folder() -> Option<&'static str> {
    let folder = concat!(env!("CARGO_TARGET_TMPDIR"), "/emulator");
    let build = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/emulator/build");
    if cfg!(target_os = "linux") {
        let status = Command::new(build).arg(folder).status().unwrap();
        if status.code() != Some(UNSUPPORTED) {
            assert!(status.success(), "{build} failed");
            return Some(folder);
        }
    }
    crate::tools::skip("the emulator of CUDA needs Linux and a C++ compiler");
    None
}
