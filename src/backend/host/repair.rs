//! Repairs that stay inside one tile: the tile code, and the exponent repair.

use super::store::Tile;
use super::{Host, Kernels};
use crate::backend::check_data::Code;
use crate::backend::findings::{Change, Findings, Lost};
use crate::code::{self, Codeword, Keys};
use crate::dtype::little_endian;
use crate::error::Result;
use crate::report::Tier;
use crate::stats::Bounds;
use crate::support::memory;

/// Dirty tiles are decoded this many at a time, which bounds the memory of their copies.
const BATCH: usize = 64;

impl<K: Kernels> Host<K> {
    /// `bytes` with the check data that would seal them as `tile`.
    pub(super) fn sealed(&self, keys: &Keys, tile: &Tile, bytes: Vec<u8>) -> Codeword {
        let digest = self.digest(keys, tile, &bytes);
        Codeword { check: self.kernels.encode(&bytes, digest), bytes, digest }
    }

    /// The tile as it was sealed, if `bytes` are that or within the tile code's reach of it.
    pub(super) fn confirm(&self, keys: &Keys, tile: &Tile, bytes: &[u8]) -> Option<Codeword> {
        let Code { digest, check, spare } = self.store.code(tile.number);
        let spare = spare.wrapping_sub(keys.spare(0, &check));
        if [digest, spare].contains(&self.digest(keys, tile, bytes)) {
            return Some(self.sealed(keys, tile, bytes.to_vec()));
        }
        let mend = |digest: u64| {
            let encoded = self.kernels.encode(bytes, digest);
            if self.kernels.is_hopeless(&check, &encoded) {
                return None;
            }
            let found = Codeword { bytes: bytes.to_vec(), digest, check };
            code::mend(keys, tile.number, found, &encoded)
        };
        mend(digest).or_else(|| if spare == digest { None } else { mend(spare) })
    }

    /// Records how `found` differs from `sealed`, and with a tier writes it back, check data too.
    /// Answers false, having done nothing, if that would write to read-only memory.
    pub(super) fn restore(
        &self,
        keys: &Keys,
        tile: &Tile,
        found: &[u8],
        sealed: &Codeword,
        tier: Option<Tier>,
        findings: &mut Findings,
    ) -> bool {
        let differs = found != sealed.bytes;
        if differs && tier.is_some() && !tile.descriptor.writable {
            return false;
        }
        let is_parity = tile.number >= self.layout.tiles;
        let width = tile.descriptor.dtype.size();
        // Most of a dirty tile is clean, and whole lines compare fastest.
        const LINE: usize = 64;
        let lines = found.chunks(LINE).zip(sealed.bytes.chunks(LINE)).zip((0..).step_by(LINE));
        for ((old, new), start) in lines.filter(|((old, new), _)| old != new) {
            let elements = old.chunks(width).zip(new.chunks(width)).zip((start..).step_by(width));
            for ((old, new), at) in elements.filter(|((old, new), _)| old != new) {
                if !is_parity {
                    let (old, new) = (little_endian(old), little_endian(new));
                    findings.record(Change {
                        span: tile.span,
                        offset: tile.offset + at,
                        old,
                        new,
                        tier,
                    });
                }
                if tier.is_some() {
                    tile.write(at, new);
                }
            }
        }
        let &Codeword { digest, check, .. } = sealed;
        let stale = self.store.code(tile.number)
            != Code { digest, check, spare: keys.spare(digest, &check) };
        findings.check_data += u64::from(stale) + u64::from(is_parity && differs);
        if stale && tier.is_some() {
            self.store.set_code(keys, tile.number, digest, &check);
        }
        true
    }

    /// Tier 1, on every tile that the pass marked.
    pub(super) fn mend_dirty(
        &self,
        repair: bool,
        given_up: &Lost,
        findings: &mut Findings,
    ) -> Result<()> {
        // Fresh keys: a flip in those of the pass may be all that made these tiles look dirty.
        let keys = self.keys()?;
        let dirty = memory::collect(self.dirty.iter_ones())?;
        for batch in dirty.chunks(BATCH) {
            let decoded = self.kernels.map(batch.len(), |i| {
                let tile = self.store.tile(batch[i])?;
                let found = tile.bytes().to_vec();
                let digest = self.digest(&keys, &tile, &found);
                let retry = given_up.get(&tile.number) != Some(&digest);
                let sealed = retry.then(|| self.confirm(&keys, &tile, &found)).flatten();
                Some((tile, found, digest, sealed))
            });
            for outcome in decoded {
                let (tile, found, digest, sealed) = self.vouch(outcome)?;
                let tier = repair.then_some(Tier::Code);
                if !sealed.is_some_and(|sealed| {
                    self.restore(&keys, &tile, &found, &sealed, tier, findings)
                }) {
                    findings.lost.insert(tile.number, digest);
                }
            }
        }
        Ok(())
    }
}

/// Records the outliers of a tile and, with `repair`, rewrites their exponents. A read-only tile
/// that holds any is lost instead.
pub(super) fn exponents(tile: &Tile, bounds: &Bounds, repair: bool, findings: &mut Findings) {
    let (dtype, found) = (bounds.float.dtype(), tile.bytes().to_vec());
    let elements = dtype.elements(&found).zip((0..).step_by(dtype.size()));
    for (old, at) in elements.filter(|&(bits, _)| !bounds.admits(bits)) {
        if repair && !tile.descriptor.writable {
            findings.lost.insert(tile.number, 0);
            return;
        }
        let (new, tier) = (bounds.repair(old), repair.then_some(Tier::Exponent));
        findings.record(Change { span: tile.span, offset: tile.offset + at, old, new, tier });
        if repair {
            tile.write(at, &new.to_le_bytes()[..dtype.size()]);
        }
    }
}
