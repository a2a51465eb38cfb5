//! What a test does when a tool that it needs is missing.

use std::io::Write;

/// Says that the test is skipped, though the harness will count it as passed. CI installs all that
/// the tests need, so with `CI=true` it fails instead.
pub fn skip(why: &str) {
    assert!(std::env::var("CI").as_deref() != Ok("true"), "{why}, and CI=true");
    say(&format!("SKIPPED {}: {why}", std::thread::current().name().unwrap_or_default()));
}

/// Written directly, since the test harness hides what passing tests print.
pub fn say(line: &str) {
    std::io::stderr().write_all(format!("{line}\n").as_bytes()).unwrap();
}
