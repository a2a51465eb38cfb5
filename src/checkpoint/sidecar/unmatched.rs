//! Decides what it means that some tensors of a model are not in a seal: that the loader fused or
//! split them, that they are ruined, or that the seal is of another model.

use std::collections::{BTreeMap, HashMap};

use super::container::Seal;
use super::matching::Matching;
use crate::dtype::DType;
use crate::region::Region;

/// In a mixture of experts the loader may fuse all but a hundredth of the weights. If less than one
/// part in this many is recognised, the rest is not taken to be fused.
const LEAST_RECOGNISED: usize = 256;

#[derive(Default)]
pub(super) struct Unmatched<'a> {
    /// Their sizes are those of sealed tensors that were fused or split.
    pub rearranged: Vec<&'a Region>,
    /// The seal has a tensor of their size to spare, but they are nothing like it.
    pub ruined: Vec<&'a Region>,
}

/// How many tensors there are with each number of elements.
type Sizes = BTreeMap<usize, usize>;

fn sizes(tensors: impl Iterator<Item = (DType, usize)>) -> HashMap<DType, Sizes> {
    let mut all = HashMap::<_, Sizes>::new();
    tensors
        .for_each(|(dtype, count)| *all.entry(dtype).or_default().entry(count).or_default() += 1);
    all
}

/// The ways to make `whole` from two or more of `parts`: several of one size, and perhaps one other,
/// as with a query that is wider than its key and value. Each is that size, its number, and the other.
fn divisions(whole: usize, parts: &Sizes) -> impl Iterator<Item = (usize, usize, usize)> {
    let smaller = move || parts.range(..whole);
    smaller().flat_map(move |(&size, &available)| {
        let others =
            [0].into_iter().chain(smaller().map(|(&other, _)| other).filter(move |&o| o != size));
        let divides = move |other: &usize| (whole - other).is_multiple_of(size);
        let ways = others.filter(divides).map(move |other| (size, (whole - other) / size, other));
        ways.filter(move |&(_, number, _)| number <= available)
    })
}

/// How many tensors of each size in `parts` the splitting of all `wholes` could make.
fn pieces(wholes: &Sizes, parts: &Sizes) -> Sizes {
    let mut pieces = Sizes::new();
    for (&whole, &copies) in wholes {
        let mut most = Sizes::new();
        for (size, number, other) in divisions(whole, parts) {
            for (size, number) in [(size, number), (other, 1)] {
                most.entry(size).and_modify(|most| *most = number.max(*most)).or_insert(number);
            }
        }
        most.into_iter()
            .for_each(|(size, number)| *pieces.entry(size).or_default() += copies * number);
    }
    pieces
}

/// The error completes "a seal of another".
pub(super) fn explain<'a>(
    seal: &Seal,
    matching: &Matching<'a>,
    looks_sound: &dyn Fn(&Region) -> bool,
) -> Result<Unmatched<'a>, String> {
    let mut explained = Unmatched::default();
    let Some(&(first, _)) = matching.unmatched.first() else { return Ok(explained) };
    let tensors = &seal.index.tensors;
    let other_dtype = |region: &Region, sealed: DType| {
        format!(
            "dtype: {} is {}, and was sealed as {sealed}; check the model before converting it, or \
             seal a converted checkpoint",
            region.name, region.dtype,
        )
    };
    let namesakes =
        || matching.unmatched.iter().filter_map(|&(region, t)| Some((region, &tensors[t?].layout)));
    if let Some((region, sealed)) = namesakes().find(|(region, t)| region.count() != t.count) {
        let (name, count, shape) = (region.name(), region.count(), &sealed.shape);
        return Err(format!(
            "model: {name} has {count} elements, and was sealed with shape {shape:?}"
        ));
    }
    if let Some((region, sealed)) = namesakes().find(|(region, t)| region.dtype != t.dtype) {
        return Err(other_dtype(region, sealed.dtype));
    }

    let regions = || matching.unmatched.iter().map(|&(region, _)| region);
    let total = matching.pairs.len() + matching.unmatched.len();
    let lacks = |count: usize, example: &Region| {
        let advice = if count == total {
            "give the seal of the checkpoint that was loaded"
        } else {
            "`exclude` any that are not from the checkpoint"
        };
        let name = &example.name;
        format!("model: it lacks {count} of this one's {total} tensors, such as {name}; {advice}")
    };
    let bytes = |region: &Region| region.count() * region.dtype.size();
    let ours = sizes(regions().map(|region| (region.dtype, region.count())));
    let spare = sizes(
        matching.unclaimed.iter().map(|&t| (tensors[t].layout.dtype, tensors[t].layout.count)),
    );
    let has_spare =
        |dtype: DType, count| spare.get(&dtype).is_some_and(|sizes| sizes.contains_key(&count));
    let converted_from = |region: &Region| {
        let mut dtypes =
            DType::ALL.iter().copied().filter(|_| !has_spare(region.dtype, region.count()));
        dtypes.find(|&dtype| has_spare(dtype, region.count()))
    };
    if let Some(dtype) =
        converted_from(first).filter(|_| regions().all(|r| converted_from(r).is_some()))
    {
        return Err(other_dtype(first, dtype));
    }
    if LEAST_RECOGNISED * matching.recognised_bytes < regions().map(bytes).sum() {
        return Err(lacks(matching.unmatched.len(), first));
    }

    let none = Sizes::new();
    let spare_of = |dtype: &DType| spare.get(dtype).unwrap_or(&none);
    let pieces: HashMap<_, _> =
        ours.iter().map(|(dtype, ours)| (*dtype, pieces(spare_of(dtype), ours))).collect();
    let mut absent = Vec::new();
    for &(region, namesake) in &matching.unmatched {
        let (dtype, count) = (&region.dtype, region.count());
        if pieces[dtype].get(&count).is_some_and(|&pieces| ours[dtype][&count] <= pieces) {
            explained.rearranged.push(region);
        } else if has_spare(*dtype, count) && namesake.is_none() && looks_sound(region) {
            // A new head, beside the checkpoint's own that the loader has dropped.
            absent.push(region);
        } else if has_spare(*dtype, count) {
            explained.ruined.push(region);
        } else if divisions(count, spare_of(dtype)).next().is_some() {
            explained.rearranged.push(region);
        } else {
            absent.push(region);
        }
    }
    absent.first().map_or(Ok(explained), |first| Err(lacks(absent.len(), first)))
}
