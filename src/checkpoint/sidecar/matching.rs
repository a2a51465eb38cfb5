//! Finds each tensor of a loaded model in a seal: by its name where the names hold, and else by its
//! content.
//!
//! Names hold until some tensor turns out to be another than its name says, as when the file has a
//! model and its moving average and the average was loaded. While they hold, a tensor is what its
//! name says however damaged it is. After that nothing is paired on its name alone, because a
//! repair could turn it into the other copy.

use std::collections::{HashMap, HashSet};

use super::container::Seal;
use super::contents::{Class, Contents, Evidence};
use super::pair::Pair;
use crate::checkpoint::names;
use crate::error::Result;
use crate::region::Region;
use crate::support::parallel;

/// The most pairs of tensors that are tried with the decoder, at about 20 µs each.
const MAX_TRIALS: usize = 1 << 16;
/// While nothing at all has been recognised, the decoder is tried for this many tensors only.
const MAX_BLIND_SEARCHES: usize = 16;

/// What was found for a model's tensors.
pub(super) struct Matching<'a> {
    pub pairs: Vec<Pair<'a>>,
    /// Those for which nothing was found, each with the sealed tensor of its name, if any.
    pub unmatched: Vec<(&'a Region, Option<usize>)>,
    /// Those of `pairs` that hold only zeros or the like, where the seal has other candidates too.
    pub uncertain: Vec<&'a Region>,
    /// The sealed tensors that were not found in the model.
    pub unclaimed: Vec<usize>,
    /// The size of the tensors whose content is of this seal beyond doubt.
    pub recognised_bytes: usize,
}

/// One tensor of the model.
struct Wanted<'a> {
    region: &'a Region,
    /// The sealed tensor of its name, and the same if it has the right type and size.
    namesake: Option<usize>,
    named: Option<usize>,
    evidence: Evidence,
    found: Option<usize>,
}

struct Matcher<'a> {
    seal: &'a Seal,
    contents: Contents<'a>,
    /// The tensors of each class, the first one last. Claimed ones are removed as they come up.
    members: HashMap<Class, Vec<usize>>,
    /// For each span.
    claimed: Vec<bool>,
    names_hold: bool,
    recognised_bytes: usize,
    trials: usize,
    searches: usize,
}

/// # Safety
///
/// The regions are valid for reads, and nothing writes to them meanwhile.
pub(super) unsafe fn find<'a>(seal: &'a Seal, regions: &[&'a Region]) -> Result<Matching<'a>> {
    let mut matcher = Matcher::new(seal)?;
    let mut all = matcher.name(regions);
    // SAFETY: passed on from the caller.
    let evidence = parallel::map(all.len(), |i| unsafe {
        matcher.contents.evidence(all[i].region, all[i].named)
    });
    for (wanted, evidence) in all.iter_mut().zip(evidence) {
        wanted.evidence = evidence?;
    }
    // SAFETY: passed on from the caller.
    unsafe { matcher.pair_up(&mut all)? };
    Ok(matcher.conclude(&all))
}

impl<'a> Matcher<'a> {
    fn new(seal: &'a Seal) -> Result<Self> {
        let contents = Contents::new(seal)?;
        let mut members = HashMap::<_, Vec<_>>::new();
        for (tensor, &class) in contents.class_of.iter().enumerate().rev() {
            members.entry(class).or_default().push(tensor);
        }
        let claimed = vec![false; seal.index.spans.len()];
        Ok(Self {
            seal,
            contents,
            members,
            claimed,
            names_hold: true,
            recognised_bytes: 0,
            trials: 0,
            searches: 0,
        })
    }

    /// The tensors to look for, with what their names say.
    fn name(&self, regions: &[&'a Region]) -> Vec<Wanted<'a>> {
        let tensors = &self.seal.index.tensors;
        // A folder often has the same weights in several formats.
        let mut seen = HashSet::new();
        let theirs: Vec<&str> = (tensors.iter().zip(&self.contents.class_of))
            .map(
                |(tensor, class)| {
                    if seen.insert((&tensor.name, class)) { &*tensor.name } else { "" }
                },
            )
            .collect();
        let ours: Vec<&str> = regions.iter().map(|region| region.name()).collect();
        let mut all: Vec<Wanted> = (regions.iter().zip(names::pair(&ours, &theirs)))
            .map(|(&region, namesake)| {
                let fits = |&tensor: &usize| {
                    let layout = &tensors[tensor].layout;
                    (layout.dtype, layout.count) == (region.dtype, region.count())
                };
                Wanted {
                    region,
                    namesake,
                    named: namesake.filter(fits),
                    evidence: Evidence::default(),
                    found: None,
                }
            })
            .collect();
        // A file keeps tied tensors under one of their names.
        let place = |wanted: &Wanted| (wanted.region.device, wanted.region.extent());
        let mut covered: HashSet<_> =
            all.iter().filter(|w| w.namesake.is_some()).map(place).collect();
        all.retain(|w| {
            w.namesake.is_some() || !names::is_counter(w.region.name()) && covered.insert(place(w))
        });
        all
    }

    /// Goes from the strongest evidence to the weakest, so that a doubtful tensor cannot take what
    /// belongs to another.
    ///
    /// # Safety
    ///
    /// As for [`find`].
    unsafe fn pair_up(&mut self, all: &mut [Wanted]) -> Result<()> {
        fn open<'s, 'a>(all: &'s mut [Wanted<'a>]) -> impl Iterator<Item = &'s mut Wanted<'a>> {
            all.iter_mut().filter(|wanted| wanted.found.is_none())
        }
        for wanted in open(all) {
            if let Some(class) =
                wanted.evidence.equal.filter(|&c| Some(c) == self.named_class(wanted))
            {
                self.recognise(wanted, class);
            }
        }
        for wanted in open(all).filter(|wanted| wanted.evidence.distinctive) {
            // A copy of another tensor of the model is damage, unless it has no name to say so.
            let is_free =
                |&class: &Class| self.unclaimed(class).is_some() || wanted.named.is_none();
            if let Some(class) = wanted.evidence.equal.filter(is_free) {
                self.recognise(wanted, class);
            }
        }
        let is_telling = |wanted: &Wanted| wanted.evidence.distinctive && wanted.named.is_some();
        for wanted in open(all).filter(|wanted| is_telling(wanted)) {
            // SAFETY: passed on from the caller.
            unsafe { self.search(wanted)? };
        }
        if self.names_hold {
            open(all).for_each(|wanted| self.claim(wanted, wanted.named));
        }
        for wanted in open(all) {
            let tensor = wanted.evidence.equal.and_then(|class| self.unclaimed(class));
            self.claim(wanted, tensor);
        }
        for wanted in open(all).filter(|wanted| !is_telling(wanted)) {
            // SAFETY: passed on from the caller.
            unsafe { self.search(wanted)? };
        }
        Ok(())
    }

    fn named_class(&self, wanted: &Wanted) -> Option<Class> {
        wanted.named.map(|tensor| self.contents.class_of[tensor])
    }

    fn unclaimed(&mut self, class: Class) -> Option<usize> {
        let members = self.members.get_mut(&class)?;
        while members
            .pop_if(|&mut tensor| self.claimed[self.seal.index.tensors[tensor].span])
            .is_some()
        {}
        members.last().copied()
    }

    fn claim(&mut self, wanted: &mut Wanted, tensor: Option<usize>) {
        if let Some(tensor) = tensor {
            self.claimed[self.seal.index.tensors[tensor].span] = true;
        }
        wanted.found = tensor;
    }

    /// Pairs a tensor with the one of `class` that has its name, or else with any.
    fn recognise(&mut self, wanted: &mut Wanted, class: Class) {
        let named = wanted.named.filter(|_| self.named_class(wanted) == Some(class));
        let tensor = named.or_else(|| self.unclaimed(class)).unwrap_or(class);
        self.claim(wanted, Some(tensor));
        if wanted.evidence.distinctive {
            self.names_hold &= named == wanted.named;
            self.recognised_bytes += self.seal.index.tensors[tensor].layout.extent;
        }
    }

    /// Looks for a tensor that equals no sealed one.
    ///
    /// # Safety
    ///
    /// As for [`find`].
    unsafe fn search(&mut self, wanted: &mut Wanted) -> Result<()> {
        let (region, named) = (wanted.region, self.named_class(wanted));
        let mut near = wanted.evidence.similar.clone();
        // Tensors that were tied in the file may be apart in memory, so several can share one.
        near.retain(|&class| named.is_none_or(|n| n == class) || self.unclaimed(class).is_some());
        if near.is_empty() && self.names_hold {
            // SAFETY: passed on from the caller.
            near = unsafe { self.contents.within_reach(region, named.as_slice())? };
        }
        if near.is_empty() && (self.recognised_bytes > 0 || self.searches < MAX_BLIND_SEARCHES) {
            let mut classes = self.contents.of_its_kind(region).to_vec();
            classes.retain(|&class| self.unclaimed(class).is_some());
            if self.trials + classes.len() <= MAX_TRIALS {
                self.trials += classes.len();
                self.searches += usize::from(!classes.is_empty());
                // SAFETY: passed on from the caller.
                near = unsafe { self.contents.within_reach(region, &classes)? };
            }
        }
        // SAFETY: passed on from the caller.
        if let Some(class) = unsafe { self.contents.nearest(region, &near, named)? } {
            self.recognise(wanted, class);
        }
        Ok(())
    }

    fn conclude(self, all: &[Wanted<'a>]) -> Matching<'a> {
        let (tensors, class_of) = (&self.seal.index.tensors, &self.contents.class_of);
        let mut spans = HashSet::new();
        let unclaimed: Vec<usize> = (0..tensors.len())
            .filter(|&tensor| {
                !self.claimed[tensors[tensor].span] && spans.insert(tensors[tensor].span)
            })
            .collect();
        let found: HashSet<Class> = all.iter().filter_map(|w| Some(class_of[w.found?])).collect();
        let contested: HashSet<_> = (unclaimed.iter().filter(|&&t| !found.contains(&class_of[t])))
            .map(|&tensor| (tensors[tensor].layout.dtype, tensors[tensor].layout.count))
            .collect();
        let (pairs, unmatched, uncertain) = Default::default();
        let recognised_bytes = self.recognised_bytes;
        let mut matching = Matching { pairs, unmatched, uncertain, unclaimed, recognised_bytes };
        for &Wanted { region, namesake, named, ref evidence, found } in all {
            let is_counter = names::is_counter(region.name());
            let Some(tensor) = found else {
                let is_needed = !is_counter || self.names_hold;
                matching.unmatched.extend(is_needed.then_some((region, namesake)));
                continue;
            };
            matching.pairs.push(Pair { region, sealed: &tensors[tensor] });
            // It could be one of the unclaimed tensors, wiped to zeros.
            let is_guess = found != named && !evidence.distinctive && !is_counter;
            if is_guess && contested.contains(&(region.dtype, region.count())) {
                matching.uncertain.push(region);
            }
        }
        matching
    }
}
