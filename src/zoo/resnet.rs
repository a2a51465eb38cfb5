//! The ResNets, under torchvision's names. Unlike tch's they come in stages, so that a campaign can
//! start from the first damaged one.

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
pub(crate) struct Stage {
    /// How the names of its tensors begin.
    prefixes: Vec<String>,
    pub module: Box<dyn ModuleT>,
}

impl Stage {
    fn new(prefixes: &[&str], module: impl ModuleT + 'static) -> Self {
        let prefixes = prefixes.iter().map(|prefix| format!("{prefix}.")).collect();
        Self { prefixes, module: Box::new(module) }
    }

    pub fn has_weights(&self) -> bool {
        !self.prefixes.is_empty()
    }
}

/// Weights are loaded next, so drawing random ones would be wasted.
const UNSET: nn::Init = nn::Init::Const(0.0);

/// A convolution and the batch normalisation after it.
fn unit(conv: nn::Path, norm: nn::Path, [from, to, size, stride]: [i64; 4]) -> nn::SequentialT {
    let (padding, ws_init) = (size / 2, UNSET);
    let config = nn::ConvConfig { stride, padding, bias: false, ws_init, ..Default::default() };
    nn::seq_t().add(nn::conv2d(conv, from, to, size, config)).add(nn::batch_norm2d(
        norm,
        to,
        Default::default(),
    ))
}

fn block(
    path: nn::Path,
    shapes: &[[i64; 4]],
    [from, to, stride]: [i64; 3],
) -> impl ModuleT + use<> {
    let units: Vec<_> = (shapes.iter().zip(1..))
        .map(|(&shape, n)| unit(&path / format!("conv{n}"), &path / format!("bn{n}"), shape))
        .collect();
    let shortcut = (stride != 1 || from != to)
        .then(|| unit(&path / "downsample" / 0, &path / "downsample" / 1, [from, to, 1, stride]));
    nn::func_t(move |input, train| {
        let mut output = input.apply_t(&units[0], train);
        for unit in &units[1..] {
            output = output.relu_().apply_t(unit, train);
        }
        output += input.apply_opt_t(&shortcut, train);
        output.relu_()
    })
}

impl Resnet {
    pub(super) fn new(root: &nn::Path, architecture: Architecture, classes: i64) -> Self {
        let stem = unit(root / "conv1", root / "bn1", [3, 64, 7, 2])
            .add_fn(|x| x.relu().max_pool2d([3, 3], [2, 2], [1, 1], [1, 1], false));
        let (mut stages, mut from) = (vec![Stage::new(&["conv1", "bn1"], stem)], 64);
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
                let block = block(root / &name / number, shapes, [from, to, stride]);
                stages.push(Stage::new(&[&format!("{name}.{number}")], block));
                from = to;
            }
        }
        stages.push(Stage::new(&[], nn::func(|x| x.adaptive_avg_pool2d([1, 1]).flat_view())));
        let head = nn::LinearConfig { ws_init: UNSET, ..Default::default() };
        stages.push(Stage::new(&["fc"], nn::linear(root / "fc", from, classes, head)));
        Self { stages }
    }

    /// The number of the stage that uses a tensor.
    pub fn stage_of(&self, tensor: &str) -> usize {
        let uses = |stage: &Stage| stage.prefixes.iter().any(|prefix| tensor.starts_with(prefix));
        self.stages.iter().position(uses).unwrap_or(0)
    }
}

impl ModuleT for Resnet {
    fn forward_t(&self, images: &Tensor, train: bool) -> Tensor {
        let stages = self.stages.iter();
        stages.fold(images.shallow_clone(), |x, stage| stage.module.forward_t(&x, train))
    }
}
