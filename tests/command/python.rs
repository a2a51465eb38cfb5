//! Python, for the tests that need torch's or Pillow's own answer.

use std::path::Path;
use std::process::Command;

/// Runs `script` with `folder` as its argument. False, after saying that the test is skipped, if
/// `BITMEND_TEST_PYTHON` names no interpreter; `scripts/test` sets it.
#[must_use]
pub fn run(script: &str, folder: &Path) -> bool {
    let Some(python) = std::env::var_os("BITMEND_TEST_PYTHON") else {
        crate::tools::skip("BITMEND_TEST_PYTHON is not set");
        return false;
    };
    let output = Command::new(python).args(["-c", script]).arg(folder).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    true
}
