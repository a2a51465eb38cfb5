//! How timm's and Transformers' configs describe a model's images, and what of that is not followed.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;

use super::framing::Resize;
use super::preprocess::Preprocess;

/// The `pretrained_cfg` in timm's `config.json`.
#[derive(Deserialize)]
pub(super) struct Timm {
    input_size: Option<[u32; 3]>,
    crop_pct: Option<f64>,
    crop_mode: Option<String>,
    interpolation: Option<String>,
    mean: Option<[f32; 3]>,
    std: Option<[f32; 3]>,
}

impl Timm {
    /// Adds a sentence to `warnings` for each setting that is not followed.
    pub fn preprocess(self, warnings: &mut Vec<String>) -> Preprocess {
        let usual = Preprocess::default();
        if let Some([channels, ..]) = self.input_size.filter(|size| size[0] != 3) {
            warnings.push(format!("{channels} channels are not followed; images are RGB"));
        }
        let crop = self.crop_pct.unwrap_or(Preprocess::USUAL_CROP);
        let resize = match self.crop_mode.as_deref() {
            None | Some("center") => Resize::Center(crop),
            Some("squash") => Resize::Squash(crop),
            Some("border") => Resize::Border(crop),
            Some(other) => {
                warnings.push(format!("crop_mode `{other}` is not followed; using center"));
                Resize::Center(crop)
            }
        };
        let filter = self.interpolation.as_deref().unwrap_or("bicubic");
        if !["bicubic", "bilinear"].contains(&filter) {
            warnings.push(format!("interpolation `{filter}` is not followed; using bicubic"));
        }
        Preprocess {
            size: self.input_size.map_or(usual.size, |[_, height, width]| [height, width]),
            resize,
            bicubic: filter != "bilinear",
            mean: self.mean.unwrap_or(usual.mean),
            std: self.std.unwrap_or(usual.std),
        }
    }
}

/// Transformers' `preprocessor_config.json`.
#[derive(Deserialize)]
pub(super) struct Transformers {
    image_processor_type: Option<String>,
    feature_extractor_type: Option<String>,
    do_resize: Option<bool>,
    size: Option<Size>,
    do_center_crop: Option<bool>,
    crop_size: Option<Size>,
    crop_pct: Option<f64>,
    /// Pillow's number for the filter.
    resample: Option<u8>,
    do_rescale: Option<bool>,
    rescale_factor: Option<f64>,
    do_normalize: Option<bool>,
    image_mean: Option<[f32; 3]>,
    image_std: Option<[f32; 3]>,
    #[serde(flatten)]
    others: BTreeMap<String, Value>,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Size {
    Number(u32),
    Pair([u32; 2]),
    Sides { height: u32, width: u32 },
    Shorter { shortest_edge: u32, longest_edge: Option<u32> },
    Other(Value),
}

impl Size {
    /// The height and width, with a number alone taken for a square.
    fn sides(&self) -> Option<[u32; 2]> {
        match *self {
            Self::Number(side) => Some([side; 2]),
            Self::Pair([height, width]) | Self::Sides { height, width } => Some([height, width]),
            Self::Shorter { .. } | Self::Other(_) => None,
        }
    }
}

const BILINEAR: u8 = 2;
const BICUBIC: u8 = 3;

/// The class of image processor. Each reads the same keys in its own way.
#[derive(Clone, Copy, PartialEq)]
enum Processor {
    Beit,
    Clip,
    ConvNext,
    Deit,
    Levit,
    MobileNet,
    PoolFormer,
    Vit,
    Unknown,
}

impl Processor {
    /// From the name of the class, or the type of a model that uses it.
    fn named(name: &str) -> Self {
        let name = name.to_lowercase().replace('_', "");
        let class = name.split("imageprocessor").next().unwrap_or_default();
        match class.trim_end_matches("featureextractor") {
            "beit" | "pvt" | "siglip" => Self::Beit,
            "bit" | "clip" | "dinov2" => Self::Clip,
            "convnext" | "convnextv2" | "cvt" | "regnet" | "resnet" => Self::ConvNext,
            "deit" => Self::Deit,
            "levit" => Self::Levit,
            "mobilenetv1" | "mobilenetv2" => Self::MobileNet,
            "poolformer" => Self::PoolFormer,
            "vit" | "swin" | "swinv2" => Self::Vit,
            _ => Self::Unknown,
        }
    }
}

impl Transformers {
    /// `model_type`, from `config.json`, stands in for the class that older files leave out. Adds a
    /// sentence to `warnings` for each setting that is not followed.
    pub fn preprocess(self, model_type: Option<&str>, warnings: &mut Vec<String>) -> Preprocess {
        let class = self.image_processor_type.as_ref().or(self.feature_extractor_type.as_ref());
        let name = class.map(String::as_str).or(model_type);
        let processor = name.map_or(Processor::Unknown, Processor::named);
        if let (Some(name), Processor::Unknown) = (name, processor) {
            warnings.push(format!("`{name}` is unknown, so steps of its own are not followed"));
        }
        let steps = self.others.iter().filter(|(key, value)| is_further_step(key, value));
        warnings.extend(steps.map(|(key, _)| format!("{key} is not followed")));
        if self.do_resize == Some(false) {
            warnings.push("do_resize is not followed; images are resized".into());
        }
        let bilinear = matches!(processor, Processor::Vit | Processor::MobileNet);
        let filter = self.resample.unwrap_or(if bilinear { BILINEAR } else { BICUBIC });
        if ![BILINEAR, BICUBIC].contains(&filter) {
            warnings.push(format!("resample {filter} is not followed; using bicubic"));
        }
        let (size, resize) = self.geometry(processor, warnings);
        let (mean, std) = self.normalisation(warnings);
        Preprocess { size, resize, bicubic: filter != BILINEAR, mean, std }
    }

    fn geometry(&self, processor: Processor, warnings: &mut Vec<String>) -> ([u32; 2], Resize) {
        use Processor::{Beit, ConvNext, Deit, Levit, PoolFormer, Unknown, Vit};
        let crop = self.crop(processor, warnings);
        let usual = Preprocess::default().size[0];
        let shorter = match (&self.size, processor) {
            (Some(Size::Number(side)), _) if !matches!(processor, Beit | Deit | Vit) => *side,
            (Some(Size::Sides { height, width }), PoolFormer) if height == width => *height,
            (Some(Size::Shorter { shortest_edge, longest_edge }), _) => {
                warnings.extend(longest_edge.map(|_| "longest_edge is not followed".into()));
                *shortest_edge
            }
            (size, _) => {
                if let Some(sides) = size.as_ref().and_then(Size::sides) {
                    return (crop.unwrap_or(sides), Resize::Exactly(sides));
                }
                warnings.push(match size {
                    Some(Size::Other(size)) => {
                        format!("size {size} is not followed; using {usual}")
                    }
                    _ => format!("there is no size; using {usual}"),
                });
                usual
            }
        };
        let square = [shorter; 2];
        let fraction = match processor {
            // From this size on, ConvNeXt's processor neither enlarges nor crops.
            ConvNext if shorter >= 384 => return (crop.unwrap_or(square), Resize::Exactly(square)),
            ConvNext => Some(self.crop_pct.unwrap_or(0.875)),
            PoolFormer => Some(self.crop_pct.unwrap_or(0.9)),
            Levit => Some(0.875),
            Unknown => self.crop_pct,
            _ => None,
        };
        // Without a crop, Transformers gives each image a size of its own.
        let crops_unasked = matches!(processor, ConvNext | Unknown) && fraction.is_some();
        if crop.is_none() && !crops_unasked {
            warnings.push(format!("there is no crop_size; using the middle {shorter} pixels"));
        }
        let (size, fraction) = (crop.unwrap_or(square), fraction.unwrap_or(1.0));
        if size == square && processor != Levit {
            // timm's rounding moves the crop by a pixel at most, and stored campaigns depend on it.
            return (size, Resize::Center(fraction));
        }
        (size, Resize::ShorterSide((f64::from(shorter) / fraction) as u32))
    }

    /// The size of the centre crop, if there is one.
    fn crop(&self, processor: Processor, warnings: &mut Vec<String>) -> Option<[u32; 2]> {
        let by_default = match processor {
            Processor::Beit | Processor::ConvNext | Processor::Vit => false,
            Processor::Unknown => self.crop_size.is_some(),
            _ => true,
        };
        if !self.do_center_crop.unwrap_or(by_default) {
            return None;
        }
        let Some(size) = &self.crop_size else {
            // Every known class has this default.
            return (processor != Processor::Unknown).then_some([224; 2]);
        };
        if size.sides().is_none() {
            warnings.push("a crop_size without height and width is not followed".into());
        }
        size.sides()
    }

    /// The mean and the deviation, for pixels that have been divided by 255.
    fn normalisation(&self, warnings: &mut Vec<String>) -> ([f32; 3], [f32; 3]) {
        let usual = Preprocess::default();
        let (mean, std) = if self.do_normalize == Some(false) {
            ([0.0; 3], [1.0; 3])
        } else {
            if self.image_mean.is_none() || self.image_std.is_none() {
                warnings.push("image_mean or image_std is missing; using ImageNet's".into());
            }
            (self.image_mean.unwrap_or(usual.mean), self.image_std.unwrap_or(usual.std))
        };
        let white = match self.do_rescale {
            Some(false) => 255.0,
            _ => self.rescale_factor.map_or(1.0, |factor| (255.0 * factor) as f32),
        };
        (mean.map(|mean| mean / white), std.map(|std| std / white))
    }
}

/// Whether a key turns on a step that changes the pixels.
fn is_further_step(key: &str, value: &Value) -> bool {
    let is_step = match key {
        "do_convert_rgb" | "do_reduce_labels" => false,
        "include_top" | "rescale_offset" | "size_divisor" => true,
        _ => key.starts_with("do_"),
    };
    is_step && !matches!(value, Value::Null | Value::Bool(false))
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    fn timm(config: Value) -> (String, String) {
        let mut warnings = Vec::new();
        let preprocess = from_value::<Timm>(config).unwrap().preprocess(&mut warnings);
        (preprocess.identity(), warnings.join("\n"))
    }

    fn transformers(class: &str, mut config: Value) -> (String, String) {
        config["image_mean"] = json!([0.485, 0.456, 0.406]);
        config["image_std"] = json!([0.229, 0.224, 0.225]);
        let (config, mut warnings) = (from_value::<Transformers>(config).unwrap(), Vec::new());
        (config.preprocess(Some(class), &mut warnings).identity(), warnings.join("\n"))
    }

    #[test]
    fn pipelines_of_stored_campaigns_keep_their_identity() {
        let stored = |size: u32, crop: &str, bicubic: bool| {
            let colours = "mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]";
            let fields = format!("size: {size}, crop: {crop}, bicubic: {bicubic}, {colours}");
            (format!("Preprocess {{ {fields} }}"), String::new())
        };
        assert_eq!(Preprocess::default().identity(), stored(224, "0.95", true).0);
        let config = json!({"input_size": [3, 288, 288], "crop_pct": 1, "crop_mode": "center",
            "interpolation": "bilinear"});
        assert_eq!(timm(config), stored(288, "1.0", false));
        let config = json!({"size": 224, "crop_pct": 0.875, "resample": 3});
        assert_eq!(transformers("ConvNextFeatureExtractor", config), stored(224, "0.875", true));
        let config = json!({"size": {"shortest_edge": 224}, "do_center_crop": true,
            "crop_size": {"height": 224, "width": 224}, "rescale_factor": 1.0 / 255.0});
        assert_eq!(transformers("CLIPImageProcessor", config), stored(224, "1.0", true));
    }

    #[test]
    fn other_pixels_have_another_identity() {
        let identities = [
            timm(json!({})),
            timm(json!({"crop_mode": "squash"})),
            timm(json!({"crop_mode": "border"})),
            timm(json!({"input_size": [3, 224, 160]})),
            transformers("bit", json!({"size": 256, "crop_size": 224})),
            transformers("bit", json!({"size": 232, "crop_size": 224})),
            transformers("deit", json!({"size": 256, "crop_size": 224})),
        ];
        assert_eq!(BTreeMap::from(identities.clone()).len(), identities.len());
    }

    #[test]
    fn what_is_not_followed_is_named() {
        let vit = |config| transformers("vit", config);
        for ((_, warnings), cause) in [
            (timm(json!({"crop_mode": "rrc"})), "crop_mode `rrc`"),
            (timm(json!({"interpolation": "lanczos"})), "interpolation `lanczos`"),
            (timm(json!({"input_size": [4, 8, 8]})), "4 channels"),
            (vit(json!({"size": 8, "resample": 0})), "resample 0"),
            (vit(json!({"size": 8, "do_resize": false})), "do_resize"),
            (vit(json!({"size": 8, "do_pad": true, "do_reduce_labels": true})), "do_pad"),
            (vit(json!({"size": 8, "include_top": true, "rescale_offset": false})), "include_top"),
            (vit(json!({"size": {"shortest_edge": 8}})), "no crop_size"),
            (transformers("bit", json!({})), "no size"),
            (transformers("bit", json!({"size": {"max_height": 8}})), "max_height"),
            (
                transformers("bit", json!({"size": {"shortest_edge": 8, "longest_edge": 9}})),
                "longest_edge",
            ),
            (transformers("mobilevit", json!({"size": 9, "crop_size": 8})), "`mobilevit`"),
        ] {
            assert!(warnings.contains(cause) && !warnings.contains('\n'), "{cause}: {warnings}");
        }
    }
}
