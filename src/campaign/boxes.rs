//! Whether two sets of detections are the same answer.

/// A box that scores less is no part of the answer.
const LEAST_SCORE: f64 = 0.5;
/// Intersection over union, as in PASCAL VOC.
const LEAST_OVERLAP: f64 = 0.5;

/// The corners as `[left, top, right, bottom]`, the score, and the class.
pub type Detection = ([f64; 4], f64, f64);

/// The boxes that make up the answer. One whose score is NaN stays, and matches nothing.
fn confident(all: &[Detection]) -> Vec<&Detection> {
    all.iter().filter(|(_, score, _)| *score >= LEAST_SCORE || score.is_nan()).collect()
}

/// Whether the confident boxes pair off, each with one of its own class that it overlaps enough.
pub fn boxes_agree(clean: &[Detection], faulty: &[Detection]) -> bool {
    let (clean, faulty) = (confident(clean), confident(faulty));
    if clean.len() != faulty.len() {
        return false;
    }
    let candidates = |a: &&Detection| (0..faulty.len()).filter(|&b| fit(a, faulty[b])).collect();
    let candidates: Vec<Vec<usize>> = clean.iter().map(candidates).collect();
    let mut partners = vec![None; faulty.len()];
    (0..clean.len()).all(|a| pair(a, &candidates, &mut partners, &mut vec![false; faulty.len()]))
}

fn fit(&(a, a_score, a_class): &Detection, &(b, b_score, b_class): &Detection) -> bool {
    let area =
        |[left, top, right, bottom]: [f64; 4]| (right - left).max(0.0) * (bottom - top).max(0.0);
    let shared = area([a[0].max(b[0]), a[1].max(b[1]), a[2].min(b[2]), a[3].min(b[3])]);
    let is_sound = a.iter().chain(&b).chain([&a_score, &b_score]).all(|x| x.is_finite());
    // A box that was clipped to nothing overlaps not even itself.
    let overlaps = a == b || shared / (area(a) + area(b) - shared) >= LEAST_OVERLAP;
    is_sound && a_class == b_class && overlaps
}

/// Finds clean box `a` a partner, moving earlier boxes to other partners if need be. Taking the
/// best overlap first could leave a box alone although all can be paired.
fn pair(
    a: usize,
    candidates: &[Vec<usize>],
    partners: &mut [Option<usize>],
    seen: &mut [bool],
) -> bool {
    for &b in &candidates[a] {
        if !std::mem::replace(&mut seen[b], true)
            && partners[b].is_none_or(|other| pair(other, candidates, partners, seen))
        {
            partners[b] = Some(a);
            return true;
        }
    }
    false
}

#[cfg(test)]
mod tests {
    use super::{Detection, boxes_agree};

    fn at(left: f64) -> Detection {
        ([left, 0.0, left + 12.0, 1.0], 0.9, 1.0)
    }

    #[test]
    fn boxes_pair_off_in_any_order() {
        // A shift of 4 in 12 leaves an overlap of exactly one half.
        assert!(boxes_agree(&[at(0.0)], &[at(4.0)]) && !boxes_agree(&[at(0.0)], &[at(4.1)]));
        assert!(boxes_agree(&[at(0.0), at(3.0)], &[at(1.0), at(-3.0)]));
        assert!(!boxes_agree(&[at(0.0), at(1.0)], &[at(0.0), at(30.0)]));
        assert!(!boxes_agree(&[at(0.0)], &[at(0.0), at(0.0)]));
    }

    #[test]
    fn class_and_confidence_count_and_nan_matches_nothing() {
        let (corners, score, class) = at(0.0);
        assert!(boxes_agree(&[], &[(corners, 0.49, class)]));
        let nan = [f64::NAN, 0.0, 12.0, 1.0];
        for other in [(corners, score, 2.0), (corners, 0.4, class), (nan, score, class)] {
            assert!(!boxes_agree(&[at(0.0)], &[other]));
        }
        assert!(!boxes_agree(&[], &[(corners, f64::NAN, class)]));
    }
}
