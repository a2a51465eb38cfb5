//! Matches a model's tensor names with a checkpoint's, through the ways in which they differ.

use std::collections::HashMap;

/// What `DataParallel` and `torch.compile` add to names.
const WRAPPERS: [&str; 2] = ["module", "_orig_mod"];

/// For each of the model's names, the position of the stored name that means the same tensor.
pub(crate) fn pair(model: &[&str], stored: &[&str]) -> Vec<Option<usize>> {
    let plain = |names: &[&str]| -> Vec<String> { names.iter().map(|&name| name.into()).collect() };
    let common = |names: &[&str]| -> Vec<String> { names.iter().map(|n| canonical(n)).collect() };
    // A task's model holds the base model under one more name, such as `transformer`.
    let inner = |names: &[String]| -> Vec<String> {
        names.iter().map(|name| name.split_once('.').map_or("", |(_, rest)| rest).into()).collect()
    };
    let (ours, theirs) = (common(model), common(stored));
    let mut best = lookup(&plain(model), &plain(stored));
    for pairs in
        [lookup(&ours, &theirs), lookup(&inner(&ours), &theirs), lookup(&ours, &inner(&theirs))]
    {
        if pairs.iter().flatten().count() > best.iter().flatten().count() {
            best = pairs;
        }
    }
    best
}

/// A name that is stored twice matches nothing.
fn lookup(wanted: &[String], stored: &[String]) -> Vec<Option<usize>> {
    let mut positions = HashMap::new();
    for (position, name) in stored.iter().enumerate() {
        positions.entry(name).and_modify(|found| *found = None).or_insert(Some(position));
    }
    wanted.iter().map(|name| positions.get(name).copied().flatten()).collect()
}

/// True for BatchNorm's step counter, which inference never reads and many checkpoints lack.
pub(crate) fn is_counter(name: &str) -> bool {
    name.rsplit('.').next() == Some("num_batches_tracked")
}

/// The name without wrappers, and as torchvision has it if it is one of Hugging Face's ResNet.
fn canonical(name: &str) -> String {
    let keys: Vec<&str> = name.split('.').filter(|key| !WRAPPERS.contains(key)).collect();
    torchvision(keys.strip_prefix(&["resnet"]).unwrap_or(&keys)).unwrap_or_else(|| keys.join("."))
}

fn torchvision(keys: &[&str]) -> Option<String> {
    let from_one = |number: &str| number.parse::<u16>().ok().map(|n| u32::from(n) + 1);
    let choose = |kind: &str, convolution, normalization| match kind {
        "convolution" => Some(convolution),
        "normalization" => Some(normalization),
        _ => None,
    };
    Some(match *keys {
        ["classifier", "1", leaf] => format!("fc.{leaf}"),
        ["embedder", "embedder", kind, leaf] => format!("{}1.{leaf}", choose(kind, "conv", "bn")?),
        ["encoder", "stages", stage, "layers", block, ref rest @ .., kind, leaf] => {
            let module = match *rest {
                ["shortcut"] => format!("downsample.{}", choose(kind, "0", "1")?),
                ["layer", layer] => format!("{}{}", choose(kind, "conv", "bn")?, from_one(layer)?),
                _ => return None,
            };
            format!("layer{}.{block}.{module}.{leaf}", from_one(stage)?)
        }
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::pair;

    #[test]
    fn names_match_through_wrappers_and_hugging_face_keys() {
        for (model, stored) in [
            ("fc.bias", "module._orig_mod.fc.bias"),
            ("_orig_mod.blocks.0._orig_mod.w", "blocks.0.w"),
            ("transformer.wte.weight", "wte.weight"),
            ("conv1.weight", "backbone.conv1.weight"),
            ("fc.bias", "classifier.1.bias"),
            ("bn1.running_var", "resnet.embedder.embedder.normalization.running_var"),
            (
                "layer2.3.conv3.weight",
                "resnet.encoder.stages.1.layers.3.layer.2.convolution.weight",
            ),
            (
                "layer1.0.downsample.1.bias",
                "resnet.encoder.stages.0.layers.0.shortcut.normalization.bias",
            ),
        ] {
            assert_eq!(pair(&[model, "absent"], &["other", stored]), [Some(1), None], "{model}");
        }
    }

    #[test]
    fn exact_names_win_and_an_ambiguous_name_matches_nothing() {
        assert_eq!(pair(&["module.w", "w"], &["w", "module.w"]), [Some(1), Some(0)]);
        assert_eq!(pair(&["w"], &["teacher.w", "student.w"]), [None]);
    }
}
