//! An image classifier as a campaign's workload. Images are decoded once, and a ResNet starts from
//! the clean activations before its first damaged stage.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use clap::ValueEnum;
use sha2::{Digest, Sha256};
use tch::{Kind, TchError, Tensor};

use super::settings::Settings;
use crate::campaign::{Description, Score, Workload};
use crate::cli::output;
use crate::dataset::{Classes, Data};
use crate::error::{Error, Result};
use crate::region::Region;
use crate::torch::{catch, regions};
use crate::zoo::{Body, Loaded, Resnet, check_logits, is_built_in};

pub(super) struct Images {
    model: Loaded,
    batches: Vec<Batch>,
    description: Description,
    cache_bytes: usize,
}

/// An image's top class; `None` if its scores hold NaN.
type Answer = Option<usize>;

struct Batch {
    pixels: Tensor,
    labels: Vec<Option<usize>>,
    clean: Vec<Answer>,
    /// The clean input of each cached stage.
    activations: BTreeMap<usize, Tensor>,
}

impl Images {
    pub fn new(settings: &Settings, data: Data) -> Result<Self> {
        let args = settings.model_args();
        let model = Loaded::new(&args.choice())?;
        let batch = settings.batch.unwrap_or(8) as usize;
        let description = Description {
            model: args.model.file_name().unwrap_or_default().to_string_lossy().into(),
            layers: layers(&model.body)?,
            settings: [("batch".into(), batch.to_string())].into(),
            notes: notes(settings),
            ..Description::default()
        };
        let cache_bytes = settings.cache.unwrap_or(2 << 30);
        let mut images = Self { model, batches: Vec::new(), description, cache_bytes };
        if !is_built_in(&args.model) {
            output::warn(
                "faults will not strike the buffers of a TorchScript model: tch cannot list them",
            );
            // Its code and its buffers are not among the weights.
            let bytes = std::fs::read(&args.model).map_err(|e| Error::file(&args.model, e))?;
            let hash = format!("{:x}", Sha256::digest(bytes));
            images.description.settings.insert("model_hash".into(), hash);
        }
        let count = images.logits(&images.model.card.preprocess.blank()?)?.size()[1] as usize;
        let classes = Classes::new(count, &images.model.card.labels);
        let limit = settings.images.map_or(usize::MAX, |limit| limit as usize);
        images.decode(data.choose(&classes, limit)?, batch)?;
        if images.batches.is_empty() {
            let folder = settings.data.clone().unwrap_or_default();
            return Err(Error::file(folder, "none of its images can be read"));
        }
        Ok(images)
    }

    fn decode(&mut self, files: Vec<(PathBuf, Option<usize>)>, batch: usize) -> Result<()> {
        let (description, preprocess) = (&mut self.description, &self.model.card.preprocess);
        let mut hash = Sha256::new_with_prefix(format!("{preprocess:?}"));
        let bar = output::progress("decoding", files.len() as u64);
        let mut decoded = bar.wrap_iter(files.into_iter()).filter_map(|(file, label)| {
            // The file and not its pixels, which another processor may round differently.
            let bytes = std::fs::read(&file).map_err(|error| Error::file(&file, error));
            match bytes.and_then(|bytes| Ok((bytes, preprocess.pixels(&file)?))) {
                Ok((bytes, pixels)) => {
                    hash.update(format!("{label:?}"));
                    hash.update(Sha256::digest(bytes));
                    description.inputs += 1;
                    description.labelled += u64::from(label.is_some());
                    Some((pixels, label))
                }
                Err(error) => {
                    bar.suspend(|| output::warn(format_args!("left out {error}")));
                    description.unreadable.push(error.to_string());
                    None
                }
            }
        });
        loop {
            let (pixels, labels): (Vec<_>, Vec<_>) = decoded.by_ref().take(batch).unzip();
            if pixels.is_empty() {
                break;
            }
            let (pixels, activations) = (Tensor::f_cat(&pixels, 0)?, BTreeMap::new());
            self.batches.push(Batch { pixels, labels, clean: Vec::new(), activations });
        }
        description.data_hash = format!("{:x}", hash.finalize());
        Ok(())
    }

    fn input(&self, pixels: &Tensor) -> Result<Tensor, TchError> {
        let Loaded { card, device, kind, .. } = &self.model;
        card.preprocess.normalise(&pixels.f_to_device(*device)?)?.f_to_kind(*kind)
    }

    fn logits(&self, pixels: &Tensor) -> Result<Tensor> {
        let input = self.input(pixels)?;
        let logits = match &self.model.body {
            Body::Script(network) => network.forward(&input)?,
            Body::Resnet(resnet, _) => catch(|| Ok(input.apply_t(resnet, false)))?,
        };
        check_logits(logits, &input)
    }

    /// The stages whose inputs fit the cache. The late ones come first: they hold most of the
    /// weights, skip the most work, and have the smallest inputs.
    fn stages_to_cache(&self, resnet: &Resnet) -> Result<Vec<usize>, TchError> {
        let (mut x, mut sizes) = (self.input(&self.model.card.preprocess.blank()?)?, Vec::new());
        for (number, stage) in resnet.stages.iter().enumerate() {
            let bytes = x.numel() * x.kind().elt_size_in_bytes() * self.description.inputs as usize;
            sizes.extend((number > 0 && stage.has_weights()).then_some((number, bytes)));
            x = stage.module.forward_t(&x, false);
        }
        let mut room = self.cache_bytes;
        let fits =
            |&(_, bytes): &(usize, usize)| room.checked_sub(bytes).map(|r| room = r).is_some();
        Ok(sizes.into_iter().rev().filter(fits).map(|(number, _)| number).collect())
    }

    /// Answers with a ResNet in which no stage before `damaged` has changed.
    fn resume(
        &self,
        resnet: &Resnet,
        batch: &Batch,
        damaged: usize,
    ) -> Result<Vec<Answer>, TchError> {
        let (first, mut x) = match batch.activations.range(..=damaged).next_back() {
            Some((&stage, activations)) => (stage, activations.shallow_clone()),
            None => (0, self.input(&batch.pixels)?),
        };
        for (number, stage) in resnet.stages.iter().enumerate().skip(first) {
            x = stage.module.forward_t(&x, false);
            // Every later stage hands a NaN on, so once each image has one, no answer is left.
            let has_nan =
                |image| Ok::<_, TchError>(x.f_get(image)?.f_max()?.f_double_value(&[])?.is_nan());
            if number >= damaged
                && (0..x.size()[0]).map(has_nan).all(|found| matches!(found, Ok(true)))
            {
                return Ok(vec![None; batch.labels.len()]);
            }
        }
        answers(&x)
    }
}

fn answers(logits: &Tensor) -> Result<Vec<Answer>, TchError> {
    let lost = logits.f_isnan()?.f_any_dim(1, false)?;
    let classes = logits.f_argmax(1, false)?.f_masked_fill(&lost, -1)?.f_to_kind(Kind::Int64)?;
    let classes = Vec::<i64>::try_from(classes.f_to_device(tch::Device::Cpu)?)?;
    Ok(classes.into_iter().map(|class| usize::try_from(class).ok()).collect())
}

/// The score of one list of answers for each batch.
fn score(batches: &[Batch], answers: &[Vec<Answer>]) -> Score {
    let (mut changed, mut correct) = (0, 0);
    for (batch, answers) in batches.iter().zip(answers) {
        for ((answer, clean), label) in answers.iter().zip(&batch.clean).zip(&batch.labels) {
            changed += u64::from(answer != clean);
            correct += u64::from(label.is_some() && answer == label);
        }
    }
    Score::new(changed, correct)
}

/// The kernels and matrices, in the order of the forward.
fn layers(body: &Body) -> Result<Vec<String>> {
    let mut tensors = Vec::new();
    match body {
        Body::Resnet(resnet, store) => {
            tensors.extend(store.variables());
            tensors.sort_by_key(|(name, _)| (resnet.stage_of(name), name.clone()));
        }
        Body::Script(network) => {
            tensors.extend(
                network
                    .as_script()
                    .map(|m| m.named_parameters())
                    .transpose()?
                    .into_iter()
                    .flatten(),
            );
        }
    }
    Ok(tensors.into_iter().filter(|(_, tensor)| tensor.dim() > 1).map(|(name, _)| name).collect())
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

// SAFETY: the store holds the tensors, nothing here moves them, and tch lends no reference to them.
unsafe impl Workload for Images {
    fn weights(&self) -> Vec<Region> {
        regions(self.model.body.store())
    }

    fn describe(&self) -> Description {
        self.description.clone()
    }

    fn baseline(&mut self) -> Result<Score> {
        let _no_grad = tch::no_grad_guard();
        let cached = match &self.model.body {
            Body::Resnet(resnet, _) => catch(|| self.stages_to_cache(resnet))?,
            Body::Script(_) => Vec::new(),
        };
        let bar = output::progress("clean answers", self.batches.len() as u64);
        let mut all = Vec::new();
        for number in bar.wrap_iter(0..self.batches.len()) {
            let (pixels, mut activations) = (&self.batches[number].pixels, BTreeMap::new());
            let logits = match &self.model.body {
                Body::Script(_) => self.logits(pixels)?,
                Body::Resnet(resnet, _) => catch(|| {
                    let stages = resnet.stages.iter().enumerate();
                    Ok(stages.fold(self.input(pixels)?, |x, (number, stage)| {
                        let output = stage.module.forward_t(&x, false);
                        activations.extend(cached.contains(&number).then_some((number, x)));
                        output
                    }))
                })?,
            };
            let batch = &mut self.batches[number];
            (batch.clean, batch.activations) = (answers(&logits)?, activations);
            all.push(batch.clean.clone());
        }
        Ok(score(&self.batches, &all))
    }

    fn evaluate(&mut self, damaged: &[&str]) -> Result<Score> {
        let _no_grad = tch::no_grad_guard();
        let answer = |batch: &Batch| match &self.model.body {
            Body::Script(_) => Ok(answers(&self.logits(&batch.pixels)?)?),
            Body::Resnet(resnet, _) => {
                let first = damaged.iter().map(|tensor| resnet.stage_of(tensor)).min();
                catch(|| self.resume(resnet, batch, first.unwrap_or(0)))
            }
        };
        Ok(score(&self.batches, &self.batches.iter().map(answer).collect::<Result<Vec<_>>>()?))
    }
}
