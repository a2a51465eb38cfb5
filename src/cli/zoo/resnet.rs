//! The ResNets, under torchvision's names. Unlike tch's they come in stages, so that a campaign can
//! start from the first damaged one, and they show it their layers' outputs.

use tch::Tensor;
use tch::nn::{self, ModuleT};

/// The shape of one member of the family.
#[derive(Clone, Copy)]
pub(super) struct Architecture {
    pub name: &'static str,
    blocks: [usize; 4],
    bottleneck: bool,
}

pub(super) const ARCHITECTURES: [Architecture; 5] = [
    Architecture { name: "resnet18", blocks: [2, 2, 2, 2], bottleneck: false },
    Architecture { name: "resnet34", blocks: [3, 4, 6, 3], bottleneck: false },
    Architecture { name: "resnet50", blocks: [3, 4, 6, 3], bottleneck: true },
    Architecture { name: "resnet101", blocks: [3, 4, 23, 3], bottleneck: true },
    Architecture { name: "resnet152", blocks: [3, 8, 36, 3], bottleneck: true },
];

#[derive(Debug)]
pub(crate) struct Resnet {
    pub stages: Vec<Stage>,
}

/// The stem, one residual block, the pooling or the head.
#[derive(Debug)]
pub(crate) enum Stage {
    Stem(Box<Unit>),
    Block { name: String, relu: String, units: Vec<Unit>, shortcut: Option<Box<Unit>> },
    Pool,
    Head(nn::Linear),
}

/// Sees each layer's output, and may change it. It is told the layer's name, and how often that
/// layer has run before: a block uses one `relu` several times.
pub(crate) type Tap<'a> = &'a mut dyn FnMut(&str, usize, &mut Tensor);

fn tapped(mut output: Tensor, layer: &str, call: usize, tap: Tap) -> Tensor {
    tap(layer, call, &mut output);
    output
}

impl Stage {
    pub fn forward(&self, input: &Tensor, train: bool, tap: Tap) -> Tensor {
        match self {
            Self::Stem(unit) => {
                let x = tapped(unit.forward(input, train, tap).relu_(), "relu", 0, tap);
                tapped(x.max_pool2d([3, 3], [2, 2], [1, 1], [1, 1], false), "maxpool", 0, tap)
            }
            Self::Block { relu, units, shortcut, .. } => {
                let mut x = units[0].forward(input, train, tap);
                for (call, unit) in units[1..].iter().enumerate() {
                    x = unit.forward(&tapped(x.relu_(), relu, call, tap), train, tap);
                }
                match shortcut {
                    Some(unit) => x += unit.forward(input, train, tap),
                    None => x += input,
                }
                tapped(x.relu_(), relu, units.len() - 1, tap)
            }
            Self::Pool => tapped(input.adaptive_avg_pool2d([1, 1]), "avgpool", 0, tap).flat_view(),
            Self::Head(linear) => tapped(input.apply(linear), "fc", 0, tap),
        }
    }

    pub fn has_weights(&self) -> bool {
        !matches!(self, Self::Pool)
    }
}

/// Weights are loaded next, so drawing random ones would be wasted.
const UNSET: nn::Init = nn::Init::Const(0.0);

/// A convolution and the batch normalisation after it.
#[derive(Debug)]
pub(crate) struct Unit {
    names: [String; 2],
    conv: nn::Conv2D,
    norm: nn::BatchNorm,
}

impl Unit {
    fn new(conv: nn::Path, norm: nn::Path, [from, to, size, stride]: [i64; 4]) -> Self {
        let (padding, ws_init) = (size / 2, UNSET);
        let config = nn::ConvConfig { stride, padding, bias: false, ws_init, ..Default::default() };
        Self {
            names: [&conv, &norm].map(|path| path.components().collect::<Vec<_>>().join(".")),
            conv: nn::conv2d(conv, from, to, size, config),
            norm: nn::batch_norm2d(norm, to, Default::default()),
        }
    }

    fn forward(&self, input: &Tensor, train: bool, tap: Tap) -> Tensor {
        let x = tapped(input.apply(&self.conv), &self.names[0], 0, tap);
        tapped(x.apply_t(&self.norm, train), &self.names[1], 0, tap)
    }
}

fn block(path: nn::Path, shapes: &[[i64; 4]], [from, to, stride]: [i64; 3]) -> Stage {
    let units = (shapes.iter().zip(1..))
        .map(|(&shape, n)| Unit::new(&path / format!("conv{n}"), &path / format!("bn{n}"), shape))
        .collect();
    let downsample = &path / "downsample";
    let shortcut = (stride != 1 || from != to)
        .then(|| Box::new(Unit::new(&downsample / 0, &downsample / 1, [from, to, 1, stride])));
    let name = path.components().collect::<Vec<_>>().join(".");
    Stage::Block { relu: format!("{name}.relu"), name, units, shortcut }
}

impl Resnet {
    pub(super) fn new(root: &nn::Path, architecture: Architecture, classes: i64) -> Self {
        let stem = Stage::Stem(Box::new(Unit::new(root / "conv1", root / "bn1", [3, 64, 7, 2])));
        let (mut stages, mut from) = (vec![stem], 64);
        for (layer, count) in architecture.blocks.into_iter().enumerate() {
            let (name, width) = (format!("layer{}", layer + 1), 64 << layer);
            let to = if architecture.bottleneck { 4 * width } else { width };
            for number in 0..count {
                let stride = if layer > 0 && number == 0 { 2 } else { 1 };
                let shapes: &[_] = if architecture.bottleneck {
                    &[[from, width, 1, 1], [width, width, 3, stride], [width, to, 1, 1]]
                } else {
                    &[[from, to, 3, stride], [to, to, 3, 1]]
                };
                stages.push(block(root / &name / number, shapes, [from, to, stride]));
                from = to;
            }
        }
        let head = nn::LinearConfig { ws_init: UNSET, ..Default::default() };
        stages.extend([Stage::Pool, Stage::Head(nn::linear(root / "fc", from, classes, head))]);
        Self { stages }
    }

    /// The number of the stage that has a tensor or a layer.
    pub fn stage_of(&self, part: &str) -> usize {
        let lies_in = |name: &str| {
            part.strip_prefix(name).is_some_and(|rest| rest.is_empty() || rest.starts_with('.'))
        };
        let has_it = |stage: &Stage| match stage {
            Stage::Stem(_) => false,
            Stage::Block { name, .. } => lies_in(name),
            Stage::Pool => lies_in("avgpool"),
            Stage::Head(_) => lies_in("fc"),
        };
        self.stages.iter().position(has_it).unwrap_or(0)
    }
}

impl ModuleT for Resnet {
    fn forward_t(&self, images: &Tensor, train: bool) -> Tensor {
        let stages = self.stages.iter();
        stages.fold(images.shallow_clone(), |x, stage| stage.forward(&x, train, &mut |_, _, _| {}))
    }
}
