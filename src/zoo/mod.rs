//! The model zoo: image classifiers by name or from a file, their downloads, and their inputs.

mod card;
mod download;
pub mod hub;
mod load;
pub mod photos;
mod preprocess;
mod resnet;

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::Path;

use serde::Serialize;
use tch::{Kind, Tensor};

pub(crate) use load::{Body, Choice, Loaded, is_built_in};
pub use preprocess::Preprocess;
pub(crate) use preprocess::check_image;
pub(crate) use resnet::Resnet;

use crate::config::Config;
use crate::error::{Error, Result};
use crate::fault::{Fault, Injection};
use crate::terminal;
use crate::torch::{Guarded, Network};
use card::Card;

/// A model, with or without a guard, and what is needed to feed it and read its answers.
pub(crate) struct Classifier {
    subject: Subject,
    card: Card,
    imagenet_labels: OnceCell<BTreeMap<usize, String>>,
    device: tch::Device,
    kind: Kind,
}

enum Subject {
    Plain(Network),
    Guarded(Box<Guarded>),
}

/// The likeliest class of one image.
#[derive(Serialize)]
pub(crate) struct Answer {
    pub(crate) path: String,
    pub(crate) class: usize,
    pub(crate) label: String,
    /// The class's probability; NaN, which JSON spells `null`, if the model's output is no number.
    pub(crate) score: f64,
}

impl Answer {
    /// The first of the class's names, and its probability.
    pub(crate) fn summary(&self) -> String {
        if self.score.is_nan() {
            return "NaN".into();
        }
        let name = self.label.split(", ").next().unwrap_or_default();
        format!("{name} {:.0}%", 100.0 * self.score)
    }
}

impl Classifier {
    /// Loads the model, unguarded.
    pub(crate) fn load(choice: &Choice) -> Result<Self> {
        let Loaded { body, card, device, kind } = Loaded::new(choice)?;
        let subject = Subject::Plain(match body {
            Body::Resnet(resnet, store) => Network::new(resnet, store),
            Body::Script(network) => network,
        });
        Ok(Self { subject, card, imagenet_labels: OnceCell::new(), device, kind })
    }

    /// Drops the present guard, if any, and with a `config` seals the weights as they are now.
    pub(crate) fn guard_with(self, config: Option<Config>) -> Result<Self> {
        let network = match self.subject {
            Subject::Plain(network) => network,
            Subject::Guarded(guarded) => guarded.into_network(),
        };
        let subject = match config {
            Some(config) => Subject::Guarded(Box::new(Guarded::attach(network, config)?)),
            None => Subject::Plain(network),
        };
        Ok(Self { subject, ..self })
    }

    pub(crate) fn guard(&self) -> Option<&Guarded> {
        match &self.subject {
            Subject::Plain(_) => None,
            Subject::Guarded(guarded) => Some(guarded),
        }
    }

    pub(crate) fn inject(&mut self, fault: &Fault, seed: u64) -> Result<Injection> {
        match &mut self.subject {
            Subject::Plain(network) => network.inject(fault, seed),
            Subject::Guarded(guarded) => guarded.inject(fault, seed),
        }
    }

    /// The image as a batch of one, ready for [`Self::logits`].
    pub(crate) fn input(&self, image: &Path) -> Result<Tensor> {
        let input = self.card.preprocess.load(image)?;
        Ok(input.f_to_device_(self.device, self.kind, false, false)?)
    }

    /// One row of logits for each image of the batch, on the CPU.
    pub(crate) fn logits(&self, batch: &Tensor) -> Result<Tensor> {
        let logits = match &self.subject {
            Subject::Plain(network) => network.forward(batch),
            Subject::Guarded(guarded) => match guarded.forward(batch) {
                // A GPU ran ahead of a repair, and a classifier's forward has no side effects.
                Err(Error::Integrity(error)) if error.retryable => guarded.forward(batch),
                result => result,
            },
        }?;
        Ok(check_logits(logits, batch)?.f_to_device(tch::Device::Cpu)?)
    }

    /// A batch of noise in the shape that the model takes.
    pub(crate) fn noise(&self, images: i64) -> Result<Tensor> {
        let side = i64::from(self.card.preprocess.size);
        Ok(Tensor::f_randn([images, 3, side, side], (self.kind, self.device))?)
    }

    /// Reads the answer from one image's logits.
    pub(crate) fn answer(&self, image: &Path, logits: &Tensor) -> Result<Answer> {
        let scores = logits.f_flatten(0, -1)?.f_softmax(0, Kind::Double)?;
        let class = scores.f_argmax(0, false)?.f_int64_value(&[])?;
        Ok(Answer {
            path: image.to_string_lossy().into_owned(),
            class: class as usize,
            label: self.label(class as usize, scores.numel()),
            score: scores.f_double_value(&[class])?,
        })
    }

    fn label(&self, class: usize, classes: usize) -> String {
        let mut labels = &self.card.labels;
        if labels.is_empty() && classes == 1000 {
            labels = self.imagenet_labels.get_or_init(|| {
                card::imagenet_labels()
                    .inspect_err(|error| terminal::warn(format_args!("no class names: {error}")))
                    .unwrap_or_default()
            });
        }
        labels.get(&class).cloned().unwrap_or_else(|| format!("class {class}"))
    }
}

/// Refuses an output that is not one row of scores for each image of the batch.
pub(crate) fn check_logits(logits: Tensor, batch: &Tensor) -> Result<Tensor> {
    match logits.size()[..] {
        [rows, classes] if classes > 0 && rows == batch.size()[0] => Ok(logits),
        ref shape => Err(Error::Model(format!(
            "the model's output has shape {shape:?}; a classifier's is [images, classes]"
        ))),
    }
}

/// The path of timm's ImageNet weights for an architecture, with their config beside it.
pub fn pretrained(architecture: &str) -> Result<std::path::PathBuf> {
    let repository = format!("timm/{architecture}.a1_in1k");
    hub::fetch(&repository, "config.json")
        .and_then(|_| hub::fetch(&repository, "model.safetensors"))
        .map_err(|error| Error::Model(format!("{error}; to use a local file, pass --weights FILE")))
}
