//! The tests that need the hooks of the driver's test double. They fail on a real GPU, so that they
//! are never counted as passed there: leave them out with `--skip cuda::emulated`.

mod costs;
mod driver;
mod races;

use super::double::Double;
use super::own_device;
use super::rig::Gpu;
use crate::support::Target;

fn own_double() -> Option<(Target, Gpu, Double)> {
    let (target, gpu) = own_device()?;
    Some((target, gpu, Double::find().expect("on a real GPU, pass `--skip cuda::emulated`")))
}
