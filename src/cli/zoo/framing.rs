//! Which part of an image a model sees, and at what scale. The arithmetic is that of timm and of
//! Transformers, roundings included. Every pair here is a height and a width.

/// How an image is resized before the middle of it is cut out.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) enum Resize {
    /// timm's `center`: to cover a box of which the model's size is this fraction.
    Center(f64),
    /// timm's `squash`: to that very box, whatever the image's shape.
    Squash(f64),
    /// timm's `border`: to fit inside that box.
    Border(f64),
    /// Transformers' `shortest_edge`.
    ShorterSide(u32),
    /// Transformers' `height` and `width`.
    Exactly([u32; 2]),
}

/// The steps from one image to the model's input.
#[derive(Debug, PartialEq)]
pub(super) struct Framing {
    /// The part of the image that is resized.
    pub kept: [Overlap; 2],
    pub resized: [u32; 2],
    /// The part of the resized image that the model sees, and where in its input.
    pub seen: [Overlap; 2],
}

/// What two images share along one axis when their middles coincide.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(super) struct Overlap {
    pub from: u32,
    pub to: u32,
    pub len: u32,
}

impl Overlap {
    /// Half a pixel of margin goes to the even number in torchvision, and down in Transformers.
    fn new(source: u32, target: u32, round_down: bool) -> Self {
        let margin = f64::from(source.saturating_sub(target)) / 2.0;
        let from = if round_down { margin.floor() } else { margin.round_ties_even() } as u32;
        Self { from, to: target.saturating_sub(source) / 2, len: source.min(target) }
    }
}

impl Resize {
    /// `None` for an image that is too long to be squashed.
    pub fn frame(self, image: [u32; 2], size: [u32; 2]) -> Option<Framing> {
        // The filter's first pass keeps the long side, and may widen the short one to thousands.
        const MAX_SQUASHED_SIDE: u32 = 65_535;
        let enlarged = |crop: f64| size.map(|side| ((f64::from(side) / crop) as u32).max(1));
        let squash =
            |to| image.iter().all(|&side| side <= MAX_SQUASHED_SIDE).then_some((image, to));
        let (kept, resized) = match self {
            Self::Center(crop) => cover(image, enlarged(crop)),
            Self::Squash(crop) => squash(enlarged(crop))?,
            Self::Border(crop) => (image, keep_shape(image, enlarged(crop), f64::max)),
            Self::ShorterSide(side) => cover(image, [side; 2]),
            Self::Exactly(sides) => squash(sides)?,
        };
        let round_down = matches!(self, Self::ShorterSide(_) | Self::Exactly(_));
        Some(Framing {
            kept: [0, 1].map(|axis| Overlap::new(image[axis], kept[axis], false)),
            resized,
            seen: [0, 1].map(|axis| Overlap::new(resized[axis], size[axis], round_down)),
        })
    }

    /// What shows a model of size `new` as much of an image as this shows one of size `old`.
    #[cfg(feature = "onnx")]
    pub fn scaled(self, old: [u32; 2], new: [u32; 2]) -> Self {
        let scale = |side: u32, axis: usize| (side * new[axis] / old[axis]).max(1);
        match self {
            Self::ShorterSide(side) => Self::ShorterSide(scale(side, 0).max(scale(side, 1))),
            Self::Exactly([height, width]) => Self::Exactly([scale(height, 0), scale(width, 1)]),
            Self::Center(_) | Self::Squash(_) | Self::Border(_) => self,
        }
    }
}

/// The middle part of an image that is kept, and the size at which that just covers `target`.
fn cover(image: [u32; 2], target: [u32; 2]) -> ([u32; 2], [u32; 2]) {
    // Enlarging all of a very thin image would take gigabytes, nearly all cropped away.
    const MAX_EXCESS: u64 = 32;
    let kept = [(0, 1), (1, 0)].map(|(axis, other)| {
        let most = MAX_EXCESS * u64::from(image[other]) * u64::from(target[axis]);
        u64::from(image[axis]).min(most.div_ceil(target[other].into())) as u32
    });
    if target[0] != target[1] {
        return (kept, keep_shape(kept, target, f64::min));
    }
    let short = u64::from(kept[0].min(kept[1]));
    (kept, kept.map(|side| (u64::from(side) * u64::from(target[0]) / short) as u32))
}

/// Divides both sides by the one of their ratios to `target` that `choose` takes.
fn keep_shape(image: [u32; 2], target: [u32; 2], choose: fn(f64, f64) -> f64) -> [u32; 2] {
    let [high, wide] = [0, 1].map(|axis| f64::from(image[axis]) / f64::from(target[axis]));
    image.map(|side| ((f64::from(side) / choose(high, wide)).round_ties_even() as u32).max(1))
}

#[cfg(test)]
mod tests {
    use super::Resize::*;

    #[test]
    fn no_shape_of_image_takes_much_memory_or_leaves_the_input_empty() {
        let resizes = [Center(1.0), Center(2.0), Squash(0.9), Border(1.0), ShorterSide(256)];
        for resize in resizes {
            for size in [[224, 224], [1, 1], [32, 512]] {
                for image in [[1, 1], [1, 60_000], [60_000, 1]] {
                    let framing = resize.frame(image, size).unwrap();
                    let [height, width] = framing.resized;
                    assert!(height * width < 4 << 20, "{resize:?} {size:?} {image:?}: {framing:?}");
                    assert!(framing.seen.iter().all(|part| part.len > 0), "{framing:?}");
                }
            }
        }
        assert_eq!(Squash(1.0).frame([1, 100_000_000], [224, 224]), None);
    }

    #[cfg(feature = "onnx")]
    #[test]
    fn another_size_sees_the_same_share_of_an_image() {
        assert_eq!(ShorterSide(256).scaled([224, 224], [448, 448]), ShorterSide(512));
        assert_eq!(Exactly([256, 256]).scaled([224, 224], [112, 224]), Exactly([128, 256]));
    }
}
