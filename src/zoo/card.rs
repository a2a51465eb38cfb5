//! What the files beside a model say about it: how it wants its images, and its classes' names.
//! Reads timm's `config.json`, and Transformers' `config.json` and `preprocessor_config.json`.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use serde::Deserialize;
use serde::de::DeserializeOwned;

use super::preprocess::Preprocess;
use super::{Answer, hub, top_class};
use crate::error::{Error, Result};
use crate::terminal;

#[derive(Default)]
pub(crate) struct Card {
    pub preprocess: Preprocess,
    /// Empty if the files name no classes.
    pub labels: BTreeMap<usize, String>,
    /// Fetched for a model of a thousand classes that names none.
    imagenet_labels: OnceCell<BTreeMap<usize, String>>,
}

#[derive(Default, Deserialize)]
struct ModelConfig {
    pretrained_cfg: Option<Timm>,
    #[serde(default)]
    id2label: BTreeMap<usize, String>,
    #[serde(default)]
    label_names: Vec<String>,
}

#[derive(Deserialize)]
struct Timm {
    input_size: Option<[u32; 3]>,
    crop_pct: Option<f64>,
    interpolation: Option<String>,
    mean: Option<[f32; 3]>,
    std: Option<[f32; 3]>,
}

#[derive(Deserialize)]
struct Transformers {
    size: Option<Size>,
    crop_pct: Option<f64>,
    /// Pillow's number for the filter; 2 is bilinear.
    resample: Option<u8>,
    image_mean: Option<[f32; 3]>,
    image_std: Option<[f32; 3]>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Size {
    Side(u32),
    Named {
        #[serde(alias = "height")]
        shortest_edge: u32,
    },
}

impl Card {
    /// Reads the files in the folder of `model`, and takes the default for what they do not say.
    pub(super) fn beside(model: &Path) -> Result<Self> {
        let name = "config.json";
        let mut file = if model.is_dir() { model.join(name) } else { model.with_file_name(name) };
        let config: ModelConfig = read(&file)?.unwrap_or_default();
        let mut labels = config.id2label;
        labels.extend(config.label_names.into_iter().enumerate());

        let usual = Preprocess::default();
        let preprocess = if let Some(timm) = config.pretrained_cfg {
            Preprocess {
                size: timm.input_size.map_or(usual.size, |[_, height, _]| height),
                crop: timm.crop_pct.unwrap_or(usual.crop),
                bicubic: timm.interpolation.as_deref() != Some("bilinear"),
                mean: timm.mean.unwrap_or(usual.mean),
                std: timm.std.unwrap_or(usual.std),
            }
        } else {
            file.set_file_name("preprocessor_config.json");
            read(&file)?.map_or(usual.clone(), |config: Transformers| Preprocess {
                size: match config.size {
                    Some(Size::Side(side) | Size::Named { shortest_edge: side }) => side,
                    None => usual.size,
                },
                crop: config.crop_pct.unwrap_or(1.0),
                bicubic: config.resample != Some(2),
                mean: config.image_mean.unwrap_or(usual.mean),
                std: config.image_std.unwrap_or(usual.std),
            })
        };
        let fault = if !(1..=4096).contains(&preprocess.size) {
            "the image size must be from 1 to 4096"
        } else if !(0.25..=1.0).contains(&preprocess.crop) {
            "crop_pct must be from 0.25 to 1"
        } else if preprocess.std.iter().any(|&std| std <= 0.0) {
            "each standard deviation must be positive"
        } else {
            return Ok(Self { preprocess, labels, imagenet_labels: OnceCell::new() });
        };
        Err(Error::file(file, fault))
    }

    /// Reads the answer from the probabilities of one image's classes, of which there is at least one.
    pub(super) fn answer(&self, image: &Path, probabilities: &[f64]) -> Answer {
        let class = top_class(probabilities).unwrap_or(0);
        let (path, label) =
            (image.to_string_lossy().into(), self.label(class, probabilities.len()));
        Answer { path, class, label, score: probabilities[class] }
    }

    fn label(&self, class: usize, classes: usize) -> String {
        let mut labels = &self.labels;
        if labels.is_empty() && classes == 1000 {
            labels = self.imagenet_labels.get_or_init(|| {
                imagenet_labels()
                    .inspect_err(|error| terminal::warn(format_args!("no class names: {error}")))
                    .unwrap_or_default()
            });
        }
        labels.get(&class).cloned().unwrap_or_else(|| format!("class {class}"))
    }
}

/// The names of ImageNet's thousand classes.
fn imagenet_labels() -> Result<BTreeMap<usize, String>> {
    let config: Option<ModelConfig> = read(&hub::fetch("microsoft/resnet-50", "config.json")?)?;
    Ok(config.unwrap_or_default().id2label)
}

/// `None` if there is no such file.
fn read<T: DeserializeOwned>(file: &Path) -> Result<Option<T>> {
    let bytes = match fs::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        bytes => bytes.map_err(|error| Error::file(file, error))?,
    };
    serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
        .map_err(|error| Error::file(file, format_args!("not a model's config: {error}")))
}
