//! Tells whether an update overwrote a damaged tensor, or only carried its damage along.
//!
//! Torch's own records cannot say: a conversion gives a tensor new memory just as a reload may,
//! and a write to one row counts as an update of all of it. So the values are compared.

use std::collections::BTreeMap;
use std::ops::Range;

use tch::nn::VarStore;
use tch::{Device, Kind, TchError, Tensor};

use crate::code::TILE_BYTES;
use crate::report::Damage;

/// For each tensor that was sealed with damage in it, the damaged ranges of its elements.
pub(super) type Marks = BTreeMap<String, Vec<Range<usize>>>;

/// The damaged tensors as they were before an update.
pub(super) struct Remains(BTreeMap<String, Snapshot>);

impl Remains {
    /// Copies the tensors called `names`. `damage` is what a scan has just reported.
    pub(super) fn of(
        store: &VarStore,
        names: &[String],
        damage: &[Damage],
        marks: &Marks,
    ) -> Result<Self, TchError> {
        let tensors = store.variables().into_iter().filter(|(name, _)| names.contains(name));
        let snapshots = tensors.map(|(name, tensor)| {
            let (size, count) = (tensor.f_kind()?.elt_size_in_bytes(), tensor.numel());
            let mut damaged = marks.get(&name).cloned().unwrap_or_default();
            for found in damage.iter().filter(|found| found.tensor == name) {
                // The guard reports all of a marked tensor, and the marks know better.
                if tensor.is_contiguous()
                    && !(marks.contains_key(&name) && found.len == count * size)
                {
                    let end = (found.offset + found.len).div_ceil(size);
                    let tiles = (found.offset / size..end).step_by(TILE_BYTES / size);
                    damaged.extend(tiles.map(|start| start..end.min(start + TILE_BYTES / size)));
                }
            }
            if damaged.is_empty() {
                damaged.push(0..count);
            }
            let version = tensor.f_internal_version().ok();
            Ok((name, Snapshot { values: flat(&tensor)?, damaged, version }))
        });
        snapshots.collect::<Result<_, _>>().map(Self)
    }

    /// The damage that has outlived the update.
    pub(super) fn still_in(self, store: &VarStore) -> Result<Marks, TchError> {
        let (tensors, mut marks) = (store.variables(), Marks::new());
        for (name, snapshot) in self.0 {
            let Some(tensor) = tensors.get(&name) else { continue };
            let left = snapshot.still_in(tensor)?;
            if !left.is_empty() {
                marks.insert(name, left);
            }
        }
        Ok(marks)
    }
}

struct Snapshot {
    /// A flat copy on the CPU.
    values: Tensor,
    damaged: Vec<Range<usize>>,
    version: Option<i64>,
}

impl Snapshot {
    /// The damaged ranges that `tensor` still holds, as they were or converted.
    fn still_in(&self, tensor: &Tensor) -> Result<Vec<Range<usize>>, TchError> {
        use Kind::{BFloat16, Float, Half};
        // Without a write in place, the values may have been through several conversions.
        let written = tensor.f_internal_version().ok() != self.version;
        let detours: &[&[Kind]] = if written || !self.values.is_floating_point() {
            &[&[]]
        } else {
            &[&[], &[Float], &[Half], &[BFloat16], &[Half, BFloat16], &[BFloat16, Half]]
        };
        let (now, kind) = (flat(tensor)?, tensor.f_kind()?);
        let mut left = Vec::new();
        for range in &self.damaged {
            let part = |values: &Tensor| values.f_slice(0, range.start as i64, range.end as i64, 1);
            for &detour in detours {
                let mut converted = part(&self.values)?;
                for &kind in detour.iter().chain([&kind]) {
                    converted = converted.f_to_kind(kind)?;
                }
                if same(&converted, &part(&now)?)? {
                    left.push(range.clone());
                    break;
                }
            }
        }
        Ok(left)
    }
}

fn flat(tensor: &Tensor) -> Result<Tensor, TchError> {
    tensor.f_data()?.f_to_device_(Device::Cpu, tensor.f_kind()?, false, true)?.f_flatten(0, -1)
}

/// Equality under which all NaNs are alike, since a conversion may change their bits.
fn same(a: &Tensor, b: &Tensor) -> Result<bool, TchError> {
    if a.size() != b.size() || !a.is_floating_point() {
        return a.f_equal(b);
    }
    a.f_to_kind(Kind::Double)?.f_allclose(&b.f_to_kind(Kind::Double)?, 0.0, 0.0, true)
}
