//! What the files beside a model say about it: how it wants its images, and its classes' names.
//! Reads timm's `config.json`, and Transformers' `config.json` and `preprocessor_config.json`.

use std::cell::OnceCell;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;
use std::sync::Once;

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::preprocess::Preprocess;
use super::recipe::{Timm, Transformers};
use super::{Answer, hub, top_class};
use crate::cli::terminal;
use crate::error::{Error, Result};
use crate::support::text;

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
    /// Early timm configs have it, with their other settings, at the top level.
    #[serde(default)]
    input_size: Value,
    #[serde(default)]
    model_type: Value,
    #[serde(default)]
    id2label: BTreeMap<usize, String>,
    #[serde(default)]
    label_names: Vec<String>,
}

impl Card {
    /// Reads the files in the folder of `model`, and takes the default for what they do not say.
    /// Warns of what they say and the pipeline does not follow.
    pub(super) fn beside(model: &Path) -> Result<Self> {
        let name = "config.json";
        let mut file = if model.is_dir() { model.join(name) } else { model.with_file_name(name) };
        let processor = file.with_file_name("preprocessor_config.json");
        let config: ModelConfig = read(&file)?.unwrap_or_default();
        let mut labels = config.id2label;
        labels.extend(config.label_names.into_iter().enumerate());

        let mut warnings = Vec::new();
        let preprocess = if let Some(timm) = config.pretrained_cfg {
            timm.preprocess(&mut warnings)
        } else if let Some(transformers) = read::<Transformers>(&processor)? {
            file = processor;
            transformers.preprocess(config.model_type.as_str(), &mut warnings)
        } else {
            if config.input_size.is_array() {
                warnings.push("settings outside pretrained_cfg are not followed".into());
            }
            Preprocess::default()
        };
        preprocess.check().map_err(|why| Error::file(&file, why))?;
        // `bench` loads its model once for each policy.
        static WARNED: Once = Once::new();
        WARNED
            .call_once(|| warnings.iter().for_each(|why| terminal::warn(Error::file(&file, why))));
        Ok(Self { preprocess, labels, imagenet_labels: OnceCell::new() })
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
    let json = match text::read(file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        json => json.map_err(|error| Error::file(file, error))?,
    };
    serde_json::from_str(&json)
        .map_err(|error| Error::file(file, format_args!("not a model's config: {error}")))
}
