//! The `bitmend` command.

use std::process::ExitCode;

fn main() -> ExitCode {
    bitmend::cli::main(std::env::args_os()).into()
}
