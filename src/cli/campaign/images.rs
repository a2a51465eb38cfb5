//! What the workloads of both engines share: the images, their labels, and the counting of answers.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use sha2::{Digest, Sha256};

use super::settings::Settings;
use crate::campaign::activations::Verdict;
use crate::campaign::{Description, Score};
use crate::cli::dataset::{Classes, Data};
use crate::cli::output;
use crate::cli::zoo::{Choice, Preprocess, is_built_in};
use crate::error::{Error, Result};

/// An image's top class; `None` if its scores hold NaN.
pub(super) type Answer = Option<usize>;

/// An image's file, and its class if that is known.
type Labelled = (PathBuf, Option<usize>);

/// Each image's label, and the clean model's answer.
#[derive(Default)]
pub(super) struct AnswerKey {
    labels: Vec<Option<usize>>,
    clean: Vec<Answer>,
}

impl AnswerKey {
    pub fn keep_clean(&mut self, answers: Vec<Answer>) -> Score {
        self.clean = answers;
        let unanswered = self.clean.iter().filter(|answer| answer.is_none()).count();
        self.score(&self.clean).with_unanswered(unanswered as u64)
    }

    #[cfg(feature = "torch")]
    pub fn clean(&self) -> &[Answer] {
        &self.clean
    }

    pub fn verdicts(&self, answers: &[Answer]) -> Vec<Verdict> {
        let verdict = |((answer, clean), label): ((&Answer, &Answer), &Answer)| Verdict {
            changed: answer != clean,
            correct: label.is_some() && answer == label,
            error: None,
        };
        answers.iter().zip(&self.clean).zip(&self.labels).map(verdict).collect()
    }

    pub fn score(&self, answers: &[Answer]) -> Score {
        Score::of(&self.verdicts(answers))
    }
}

fn batch_size(settings: &Settings) -> usize {
    settings.batch.unwrap_or(8) as usize
}

/// What is known of a campaign before its images are read.
pub(super) fn describe(settings: &Settings, choice: &Choice) -> Result<Description> {
    let mut description = Description {
        model: choice.model.file_name().unwrap_or_default().to_string_lossy().into(),
        settings: [("batch".into(), batch_size(settings).to_string())].into(),
        notes: notes(settings),
        ..Description::default()
    };
    if !is_built_in(&choice.model) {
        // Its code and its buffers are not among the weights.
        let mut hash = Sha256::new();
        let copied = File::open(&choice.model).and_then(|mut file| io::copy(&mut file, &mut hash));
        copied.map_err(|error| Error::file(&choice.model, error))?;
        description.settings.insert("model_hash".into(), format!("{:x}", hash.finalize()));
    }
    Ok(description)
}

pub(super) fn choose(settings: &Settings, data: &Data, classes: &Classes) -> Result<Vec<Labelled>> {
    data.choose(classes, settings.images.map_or(usize::MAX, |limit| limit as usize))
}

/// Reads the images into batches, and enters them in the description.
pub(super) fn decode<Pixels, Batch>(
    settings: &Settings,
    files: Vec<Labelled>,
    preprocess: &Preprocess,
    description: &mut Description,
    read: impl Fn(&Path) -> Result<Pixels>,
    join: impl Fn(Vec<Pixels>) -> Result<Batch>,
) -> Result<(Vec<Batch>, AnswerKey)> {
    let (mut batches, mut key, mut waiting) = (Vec::new(), AnswerKey::default(), Vec::new());
    let mut hash = Sha256::new_with_prefix(preprocess.identity());
    let bar = output::progress("decoding", files.len() as u64);
    for (file, label) in bar.wrap_iter(files.into_iter()) {
        // The file and not its pixels, which another processor may round differently.
        let bytes = fs::read(&file).map_err(|error| Error::file(&file, error));
        match bytes.and_then(|bytes| Ok((bytes, read(&file)?))) {
            Ok((bytes, pixels)) => {
                hash.update(format!("{label:?}"));
                hash.update(Sha256::digest(bytes));
                key.labels.push(label);
                waiting.push(pixels);
            }
            Err(error) => {
                bar.suspend(|| output::warn(format_args!("left out {error}")));
                description.unreadable.push(error.to_string());
            }
        }
        if waiting.len() == batch_size(settings) {
            batches.push(join(std::mem::take(&mut waiting))?);
        }
    }
    if !waiting.is_empty() {
        batches.push(join(waiting)?);
    }
    if batches.is_empty() {
        let folder = settings.data.clone().unwrap_or_default();
        return Err(Error::file(folder, "none of its images can be read"));
    }
    description.inputs = key.labels.len() as u64;
    description.labelled = key.labels.iter().flatten().count() as u64;
    description.data_hash = format!("{:x}", hash.finalize());
    Ok((batches, key))
}

/// The options that `--replay` needs besides the plan, with paths that work from any folder.
fn notes(settings: &Settings) -> BTreeMap<String, String> {
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let whole = |path: &Path| text(&std::path::absolute(path).unwrap_or(path.into()));
    let model = settings.model.as_deref();
    let dtype = settings.dtype.and_then(|dtype| dtype.to_possible_value());
    let notes = [
        ("model", model.map(|model| if is_built_in(model) { text(model) } else { whole(model) })),
        ("weights", settings.weights.as_deref().map(whole)),
        ("data", settings.data.as_deref().map(whole)),
        ("device", settings.device.map(|device| device.to_string())),
        ("dtype", dtype.map(|dtype| dtype.get_name().into())),
        ("images", settings.images.map(|images| images.to_string())),
    ];
    notes.into_iter().filter_map(|(key, value)| Some((key.into(), value?))).collect()
}
