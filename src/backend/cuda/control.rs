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
use crate::backend::tables::{COPIES, PLACE_WORDS, signed};
use crate::code::mix;
use crate::error::Result;

type Block = [[u64; PLACE_WORDS]; COPIES];

pub(super) struct Control {
    context: &'static Context,
    pub address: u64,
    pub token: u64,
    /// Where it should point.
    base: u64,
}

impl Control {
    pub fn new(gpu: &Gpu) -> Result<Self> {
        static ISSUED: AtomicU64 = AtomicU64::new(1);
        let spare = lock(&gpu.context.spare_controls).pop();
        let address = spare.map_or_else(|| gpu.allocate(size_of::<Block>()), Ok)?;
        // Tokens that differ in many bits, since the hash takes them XORed with the address.
        let token = mix(ISSUED.fetch_add(1, Relaxed));
        Ok(Self { context: gpu.context, address, token, base: 0 })
    }

    pub fn addresses(&self) -> Range<usize> {
        self.address as usize..self.address as usize + size_of::<Block>()
    }

    fn block(&self) -> Block {
        let [a, b, c, d, ..] = signed(self.token as usize, [self.base, 0, 0, 0, 0, 0, 0, 0]);
        [[a, b, c, d]; COPIES]
    }

    /// Sends captured kernels to the tables at `base`; 0 disables them.
    pub fn point(&mut self, gpu: &Gpu, base: u64) -> Result<()> {
        self.base = base;
        // SAFETY: the block is never freed.
        unsafe { gpu.write(self.address, &self.block()) }
    }

    /// Writes the block again if it is damaged, and returns whether it was.
    pub fn repair(&mut self, gpu: &Gpu) -> Result<bool> {
        let mut found = Block::default();
        // SAFETY: the block is never freed.
        unsafe { gpu.read(self.address, &mut found)? };
        if found == self.block() {
            return Ok(false);
        }
        self.point(gpu, self.base).map(|()| true)
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        lock(&self.context.spare_controls).push(self.address);
    }
}
