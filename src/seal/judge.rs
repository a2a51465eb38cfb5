//! Tells an update that no library recorded from a fault, before anything is written.
//!
//! Faults flip bits, fill runs with a constant, or leave random bytes. Only a program rewrites whole
//! tensors with values that look like weights.

use std::collections::BTreeMap;
use std::time::Duration;

use super::sample::{self, Pattern, Scale};
use super::shard::Shard;
use crate::backend::memory::{self, Place};
use crate::backend::{Change, Findings, Lost};
use crate::config::{Config, Policy};
use crate::error::Result;

/// With fewer elements than this, random bytes may look like weights by chance.
const CONVINCING: usize = 64;
/// A run of damage ends in two tensors at most.
const SCATTERED: usize = 3;

/// What the changes on one device are. Each kind of update names its groups.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Fault,
    /// Besides these groups, at most some bits have flipped.
    Update(Vec<usize>),
    /// An update with damage in it, or damage that looks like one. Neither keep it nor undo it.
    Doubt(Vec<usize>),
}

/// The dirty tiles of weights that are not the very ones given up before, group by group.
pub(super) fn news(shard: &Shard, dirty: &Lost, given_up: &Lost) -> BTreeMap<usize, Lost> {
    let mut groups = BTreeMap::<_, Lost>::new();
    for (&tile, &digest) in dirty.range(..shard.layout.tiles) {
        if given_up.get(&tile) != Some(&digest) {
            groups.entry(shard.layout.tile(tile).0.group).or_default().insert(tile, digest);
        }
    }
    groups
}

/// What has become of each group in `news`.
pub(super) fn patterns(
    shard: &Shard,
    news: &BTreeMap<usize, Lost>,
    given_up: &Lost,
    repaired: &[Change],
) -> Result<Vec<(usize, Pattern)>> {
    let groups: Vec<usize> = news.keys().copied().collect();
    let samples = sample::take(shard, &groups, repaired)?;
    let mut patterns = Vec::new();
    for (&group, now) in groups.iter().zip(&samples) {
        let mut pattern = sample::pattern(shard, group, now, given_up);
        let repaired = repaired.iter().filter(|c| shard.layout.spans[c.span].group == group);
        let found: Vec<u64> = repaired.map(|change| change.old).collect();
        if pattern == Pattern::Rewritten && shard.layout.groups[group].dtype.size() == 1 {
            let tile = shard.layout.tiles_of(group).next().unwrap_or_default();
            // What a GPU has repaired was no more than a few words.
            if !found.is_empty() && news[&group].is_empty()
                || !sample::is_crowded(&shard.read(tile)?)
            {
                pattern = Pattern::Unclear;
            }
        }
        // The sample may have met only a word or two of many random ones.
        if pattern == Pattern::Partial && sample::is_wild(shard, group, &news[&group], &found)? {
            pattern = Pattern::Noise;
        }
        patterns.push((group, pattern));
    }
    Ok(patterns)
}

/// How long changes have to stand still before they are not a write that is still under way. An
/// engine records a write only when it is complete. `has_rivals` says whether this process has
/// threads that may be making one; another process may always be.
pub(super) fn patience(
    shard: &mut Shard,
    news: &BTreeMap<usize, Lost>,
    given_up: &Lost,
    has_rivals: bool,
) -> Result<Duration> {
    const FEW: usize = 64;
    let patterns = patterns(shard, news, given_up, &[])?;
    let has = |wanted: &[Pattern]| patterns.iter().any(|(_, pattern)| wanted.contains(pattern));
    let millis = if has(&[Pattern::Noise]) {
        0
    } else if has(&[Pattern::Partial]) {
        250
    } else if has(&[Pattern::Rewritten]) {
        25
    } else if !has_rivals {
        0
    } else if has(&[Pattern::Fill, Pattern::Unclear]) {
        25
    } else {
        let layout = shard.layout.clone();
        let some: Lost =
            news.values().flatten().take(FEW).map(|(&tile, &mark)| (tile, mark)).collect();
        let wait = |c: &Change| match layout.groups[layout.spans[c.span].group].dtype {
            dtype if sample::is_certain_flip(dtype, c.new, c.old) => 0,
            _ if (c.old ^ c.new).count_ones() == 1 => 2,
            _ => 25,
        };
        let of_tile = |changes: Option<Vec<Change>>| match changes {
            Some(changes) => changes.iter().map(wait).max().unwrap_or(0),
            None => 25,
        };
        differences(shard, &some)?.into_values().map(of_tile).max().unwrap_or(0)
    };
    Ok(Duration::from_millis(millis))
}

/// Judges the groups in `news`. `repaired` is what a GPU has written to them already.
pub(super) fn judge(
    shard: &mut Shard,
    news: &BTreeMap<usize, Lost>,
    given_up: &Lost,
    repaired: &[Change],
    config: &Config,
) -> Result<Verdict> {
    let layout = shard.layout.clone();
    let patterns = patterns(shard, news, given_up, repaired)?;
    let having = |wanted: &[Pattern]| -> Vec<usize> {
        patterns.iter().filter(|(_, pattern)| wanted.contains(pattern)).map(|pair| pair.0).collect()
    };
    let (rewritten, spoilt) =
        (having(&[Pattern::Rewritten]), having(&[Pattern::Noise, Pattern::Fill]));
    let partial = having(&[Pattern::Partial]);
    let count = |&group: &usize| layout.bytes_of(group) / layout.groups[group].dtype.size();
    let convincing = rewritten.iter().map(count).any(|count| count >= CONVINCING);
    let sparse = having(&[Pattern::Sparse]);
    let is_among_faults = !spoilt.is_empty() || sparse.len() > rewritten.len() + 2;
    if !convincing && (rewritten.is_empty() || is_among_faults) {
        // Among integers, a page of random bytes looks much the same.
        let floats = partial.iter().filter(|&&group| shard.summary(group).is_some());
        let scattered = floats.count() >= SCATTERED && spoilt.is_empty();
        return Ok(if scattered { Verdict::Doubt(partial) } else { Verdict::Fault });
    }

    // The sample may have missed a flip among the new values.
    let summaries = shard.backend.summarise(&rewritten)?;
    let in_scale = rewritten.iter().zip(summaries).all(|(&group, now)| {
        let both = shard.summary(group).zip(now);
        both.is_none_or(|((float, sealed), now)| Scale::new(float, &sealed).admits_all(&now))
    });
    if !in_scale && config.policy == Policy::ZScore {
        // This policy lets updates within its bounds pass unseen, and a flip may follow at any time.
        return Ok(Verdict::Fault);
    }
    let rest: Lost = sparse.iter().flat_map(|group| news[group].clone()).collect();
    let is_flip = |change: &Change| (change.old ^ change.new).count_ones() == 1;
    let mut earlier = repaired.iter().filter(|c| sparse.contains(&layout.spans[c.span].group));
    let only_flips = earlier.all(is_flip)
        && (differences(shard, &rest)?.values())
            .all(|changes| changes.as_ref().is_some_and(|changes| changes.iter().all(is_flip)));

    let mut named = rewritten;
    named.extend(having(&[Pattern::Unclear]));
    if in_scale && only_flips && spoilt.is_empty() && partial.is_empty() {
        return Ok(Verdict::Update(named));
    }
    named.extend(spoilt.into_iter().chain(partial));
    Ok(Verdict::Doubt(named))
}

/// Judges what a GPU's scan has found, and in part repaired, without asking. If that may have been
/// an update, the repairs are put back and taken out of `findings`, and the answer is true.
pub(super) fn overrule(
    shard: &mut Shard,
    findings: &mut Findings,
    given_up: &Lost,
    config: &Config,
) -> Result<bool> {
    let layout = shard.layout.clone();
    let mut groups = news(shard, &findings.lost, given_up);
    if groups.is_empty() && findings.changes.iter().all(|c| (c.old ^ c.new).count_ones() == 1) {
        return Ok(false);
    }
    for change in &findings.changes {
        groups.entry(layout.spans[change.span].group).or_default();
    }
    if judge(shard, &groups, given_up, &findings.changes, config)? == Verdict::Fault {
        return Ok(false);
    }
    let repairs = findings.changes.iter().filter(|change| change.tier.is_some());
    let repairs = repairs.map(|change| (shard.place(change), change.old, change.new));
    // SAFETY: the elements lie in spans, which are writable since they were repaired.
    unsafe { put_back(repairs.collect())? };
    *findings = Findings::default();
    Ok(true)
}

/// Gives repaired elements the bits that they were found with, unless they have changed again. Each
/// comes with those bits, and then the ones that the repair wrote. Returns how many were put back.
///
/// # Safety
///
/// The places are valid for reads and writes.
pub(super) unsafe fn put_back(mut repairs: Vec<(Place, u64, u64)>) -> Result<u64> {
    repairs.sort_by_key(|(place, ..)| (place.device, place.address));
    repairs.dedup_by_key(|(place, ..)| *place);
    // SAFETY: passed on from the caller.
    let now = unsafe { memory::gather_now(repairs.iter().map(|repair| repair.0))? };
    let intact = repairs.into_iter().zip(now).filter(|&((_, _, written), now)| written == now);
    let found: Vec<_> = intact.map(|((place, found, _), _)| (place, found)).collect();
    let count = found.len() as u64;
    // SAFETY: passed on from the caller, and each place comes once.
    unsafe { memory::scatter_now(found) }.map(|()| count)
}

/// How each of these tiles differs from its seal; `None` if that is more than the code can tell.
pub(super) fn differences(
    shard: &mut Shard,
    dirty: &Lost,
) -> Result<BTreeMap<usize, Option<Vec<Change>>>> {
    // Few enough that all their changes fit in one report.
    const BATCH: usize = 256;
    let mut differences = BTreeMap::new();
    for batch in Vec::from_iter(dirty.clone()).chunks(BATCH) {
        let mut seen = Findings::default();
        shard.backend.mend(&batch.iter().copied().collect(), false, &Lost::new(), &mut seen)?;
        for (tile, _) in batch {
            differences.insert(*tile, (!seen.lost.contains_key(tile)).then(Vec::new));
        }
        for change in seen.changes {
            let tile = shard.layout.tile_at(change.span, change.offset);
            if let Some(Some(changes)) = differences.get_mut(&tile) {
                changes.push(change);
            }
        }
    }
    Ok(differences)
}

/// True if these tiles differ from their seal only by what is certain to be flips.
pub(super) fn are_flips(shard: &mut Shard, dirty: &Lost) -> Result<bool> {
    let layout = shard.layout.clone();
    let is_flip = |change: &Change| {
        let dtype = layout.groups[layout.spans[change.span].group].dtype;
        sample::is_certain_flip(dtype, change.new, change.old)
    };
    let differences = differences(shard, dirty)?;
    Ok(differences.values().all(|changes| changes.as_ref().is_some_and(|c| c.iter().all(is_flip))))
}
