//! `bitmend doctor`: what this build and this machine can do.

use std::env::consts;

use serde::Serialize;

use super::Outcome;
use super::output::{Output, Table};
use crate::error::Result;

#[derive(clap::Args)]
pub(super) struct Args {}

#[derive(Serialize)]
struct Findings {
    version: &'static str,
    platform: String,
}

pub(super) fn run(_: Args, out: &Output) -> Result<Outcome> {
    let findings = Findings {
        version: env!("CARGO_PKG_VERSION"),
        platform: format!("{} {}", consts::OS, consts::ARCH),
    };
    out.result(&findings, || {
        let mut table = Table::default();
        table.row(["version", findings.version]);
        table.row(["platform", &findings.platform]);
        table
    })?;
    Ok(Outcome::Done)
}
