//! The control block, through which captured kernels find their tables.
//!
//! A graph can outlive its guard, so the block is never freed. It holds a record that is signed
//! with a token, and a captured kernel does nothing unless its own token confirms the record. So a
//! later guard can reuse the block, and memory stays constant.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::driver::Context;
use super::gpu::Gpu;
use super::lock;
use crate::backend::tables::{COPIES, PLACE_WORDS, signed, vote};
use crate::code::mix;
use crate::error::Result;

type Block = [[u64; PLACE_WORDS]; COPIES];

pub(super) struct Control {
    context: &'static Context,
    pub address: u64,
    pub token: u64,
}

/// The state of a control block.
#[derive(PartialEq, Eq)]
pub(super) enum Health {
    Whole,
    /// Damaged, but replays still found their tables.
    Outvoted,
    /// Replays went unscanned.
    Destroyed,
}

impl Control {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        static ISSUED: AtomicU64 = AtomicU64::new(1);
        let spare = lock(&gpu.context.spare_controls).pop();
        let address = spare.map_or_else(|| gpu.allocate(size_of::<Block>()), Ok)?;
        // Tokens that differ in many bits, since the hash takes them XORed with the address.
        Ok(Self { context: gpu.context, address, token: mix(ISSUED.fetch_add(1, Relaxed)) })
    }

    pub fn addresses(&self) -> Range<usize> {
        self.address as usize..self.address as usize + size_of::<Block>()
    }

    fn block(&self, base: u64) -> Block {
        let [a, b, c, d, ..] = signed(self.token as usize, [base, 0, 0, 0, 0, 0, 0, 0]);
        [[a, b, c, d]; COPIES]
    }

    /// Sends captured kernels to the tables at `base`; 0 disables them.
    pub fn point(&self, gpu: &Gpu, base: u64) -> Result<()> {
        // SAFETY: the block is never freed.
        unsafe { gpu.write(self.address, &self.block(base)) }
    }

    /// Makes sure that the block still points to `base`.
    pub fn verify(&self, gpu: &Gpu, base: u64) -> Result<Health> {
        let mut found = Block::default();
        // SAFETY: the block is never freed.
        unsafe { gpu.read(self.address, &mut found)? };
        if found == self.block(base) {
            return Ok(Health::Whole);
        }
        self.point(gpu, base)?;
        let copies = found.map(|[a, b, c, d]| [a, b, c, d, 0, 0, 0, 0]);
        Ok(vote(self.token as usize, copies).map_or(Health::Destroyed, |_| Health::Outvoted))
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        lock(&self.context.spare_controls).push(self.address);
    }
}
