//! Tier 2: the stripe parity, which rebuilds tiles that are beyond their own code.

use super::store::Tile;
use super::{Host, Kernels};
use crate::backend::Findings;
use crate::code::TILE_BYTES;
use crate::error::Result;
use crate::report::Tier;

fn xor(target: &mut [u8], source: &[u8]) {
    target.iter_mut().zip(source).for_each(|(target, source)| *target ^= source);
}

/// XORs `bytes`, which stand where `tile` does, into their places in a stripe.
fn fold_in(stripe: &mut [u8], tile: &Tile, bytes: &[u8]) {
    let (wrapped, straight) =
        stripe.split_at_mut((tile.descriptor.position + tile.offset) % stripe.len());
    let (head, tail) = bytes.split_at(bytes.len().min(straight.len()));
    xor(straight, head);
    xor(wrapped, tail);
}

/// `bytes`, which stand where `tile` does, XORed with their places in a stripe.
fn folded_out(stripe: &[u8], tile: &Tile, bytes: &[u8]) -> Vec<u8> {
    let (wrapped, straight) =
        stripe.split_at((tile.descriptor.position + tile.offset) % stripe.len());
    bytes.iter().zip(straight.iter().chain(wrapped)).map(|(byte, other)| byte ^ other).collect()
}

impl<K: Kernels> Host<K> {
    /// The parity of the weights as they are now.
    pub(super) fn stripes(&self) -> Result<Vec<u8>> {
        let (period, total) = (self.store.format.parity_bytes, self.layout.bytes);
        // Each job takes one tile's width out of every stripe, so that no two write the same byte.
        let columns = self.kernels.map(period / TILE_BYTES, |column| {
            let mut parity = vec![0; TILE_BYTES];
            for start in (column * TILE_BYTES..total).step_by(period) {
                let mut span = self.store.find(self.layout.spans.len(), |d| d.position <= start)?;
                let mut skip = start - self.store.descriptor(span)?.position;
                let mut filled = 0;
                while filled < TILE_BYTES.min(total - start) {
                    let bytes = &self.store.span_bytes(span)?[skip..];
                    xor(&mut parity[filled..], bytes);
                    (filled, span, skip) = (filled + bytes.len(), span + 1, 0);
                }
            }
            Some(parity)
        });
        Ok(self.vouch(columns.into_iter().collect::<Option<Vec<_>>>())?.concat())
    }

    pub(super) fn rebuild_lost(&self, findings: &mut Findings) -> Result<()> {
        let keys = self.keys()?;
        // The XOR of all that is wrong in each place of a stripe, the parity's own damage included.
        let mut errors = self.stripes()?;
        xor(&mut errors, self.vouch(self.store.span_bytes(self.layout.spans.len()))?);
        // A tile that shares places with another lost one gets that one's errors instead of its
        // own. The tile code may still mend those, and then the other is alone in the next round.
        loop {
            let lost: Vec<usize> = findings.lost.keys().copied().collect();
            for &number in &lost {
                let tile = self.vouch(self.store.tile(number))?;
                let found = tile.bytes().to_vec();
                let candidate = folded_out(&errors, &tile, &found);
                // Once all weights are confirmed, their parity needs no digest to vouch for it.
                let only_parity = findings.lost.range(..self.layout.tiles).next().is_none();
                let sealed = match self.confirm(&keys, &tile, &candidate) {
                    Some(sealed) => sealed,
                    None if only_parity => self.sealed(&keys, &tile, candidate),
                    None => continue,
                };
                if self.restore(&keys, &tile, &found, &sealed, Some(Tier::Parity), findings) {
                    fold_in(&mut errors, &tile, &found);
                    fold_in(&mut errors, &tile, &sealed.bytes);
                    findings.lost.remove(&number);
                }
            }
            if findings.lost.len() == lost.len() {
                return Ok(());
            }
        }
    }
}
