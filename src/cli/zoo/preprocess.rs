//! From an image file to a model's input: resized, cropped or padded, and normalised, with the
//! filters of Pillow.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, RgbImage};
#[cfg(feature = "torch")]
use tch::{Kind, TchError, Tensor};

use super::framing::{Framing, Overlap, Resize};
use crate::error::{Error, Result};

/// How a model wants its images.
#[derive(Debug, Clone, PartialEq)]
pub struct Preprocess {
    /// The height and width that the model sees.
    pub(super) size: [u32; 2],
    pub(super) resize: Resize,
    /// Bicubic interpolation, or else bilinear.
    pub(super) bicubic: bool,
    pub(super) mean: [f32; 3],
    pub(super) std: [f32; 3],
}

/// What timm's `a1_in1k` ResNets want, so that a copy of their weights needs no config.
impl Default for Preprocess {
    fn default() -> Self {
        let (mean, std) = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]);
        Self { size: [224; 2], resize: Resize::Center(Self::USUAL_CROP), bicubic: true, mean, std }
    }
}

impl Preprocess {
    pub(super) const USUAL_CROP: f64 = 0.95;

    /// The text that stands for these settings in a campaign's hash of its data. A stored campaign
    /// resumes only if it gets the same text, so this must not change while the pixels do not.
    pub(crate) fn identity(&self) -> String {
        let Self { size, resize, bicubic, mean, std } = self;
        let geometry = match *resize {
            Resize::Center(crop) if size[0] == size[1] => format!("{}, crop: {crop:?}", size[0]),
            Resize::Center(crop) => format!("{size:?}, crop: {crop:?}"),
            Resize::Squash(crop) => format!("{size:?}, squash: {crop:?}"),
            Resize::Border(crop) => format!("{size:?}, border: {crop:?}"),
            Resize::ShorterSide(side) => format!("{size:?}, shorter side: {side}"),
            Resize::Exactly(sides) => format!("{size:?}, resized: {sides:?}"),
        };
        format!(
            "Preprocess {{ size: {geometry}, bicubic: {bicubic}, mean: {mean:?}, std: {std:?} }}"
        )
    }

    /// Says what is wrong with settings that no image can be made to.
    pub(super) fn check(&self) -> Result<(), &'static str> {
        let (resized, crop) = match self.resize {
            Resize::Center(crop) | Resize::Squash(crop) | Resize::Border(crop) => (self.size, crop),
            Resize::ShorterSide(side) => ([side; 2], 1.0),
            Resize::Exactly(sides) => (sides, 1.0),
        };
        if !self.size.iter().chain(&resized).all(|side| (1..=4096).contains(side)) {
            Err("the image size must be from 1 to 4096")
        } else if (0..2).any(|axis| resized[axis] > 4 * self.size[axis]) {
            Err("crop_size must be at least a quarter of size")
        } else if !(0.25..=2.0).contains(&crop) {
            Err("crop_pct must be from 0.25 to 2")
        } else if !self.std.iter().all(|&std| std > 0.0 && std.is_finite()) {
            Err("each standard deviation, and rescale_factor, must be positive")
        } else {
            Ok(())
        }
    }

    fn read(&self, path: &Path) -> Result<(RgbImage, Framing)> {
        let image = decode(path)?;
        let (width, height) = image.dimensions();
        let framing = self.resize.frame([height, width], self.size).ok_or_else(|| {
            let why = "is too long to be squashed to the model's size; crop it";
            Error::file(path, format_args!("an image of {width} by {height} pixels {why}"))
        })?;
        Ok((image, framing))
    }

    /// The colour of what a resized image leaves uncovered.
    fn padding(&self) -> [u8; 3] {
        match self.resize {
            Resize::Border(_) => self.mean.map(|mean| (255.0 * mean).round_ties_even() as u8),
            _ => [0; 3],
        }
    }
}

#[cfg(feature = "onnx")]
impl Preprocess {
    /// Makes images of a size that the model's file fixes, showing as much of each as before.
    pub(super) fn set_size(&mut self, size: [u32; 2]) {
        self.resize = self.resize.scaled(self.size, size);
        self.size = size;
    }

    /// The pixels that the model sees, made without libtorch.
    pub(crate) fn image(&self, path: &Path) -> Result<RgbImage> {
        use image::imageops::{self, FilterType};

        let part = |image: &RgbImage, [rows, columns]: [Overlap; 2]| {
            imageops::crop_imm(image, columns.from, rows.from, columns.len, rows.len).to_image()
        };
        let (image, Framing { kept, resized: [height, width], seen }) = self.read(path)?;
        // These are the filters that Pillow calls bicubic and bilinear.
        let filter = if self.bicubic { FilterType::CatmullRom } else { FilterType::Triangle };
        let resized = imageops::resize(&part(&image, kept), width, height, filter);
        let mut input = RgbImage::from_pixel(self.size[1], self.size[0], self.padding().into());
        imageops::replace(&mut input, &part(&resized, seen), seen[1].to.into(), seen[0].to.into());
        Ok(input)
    }
}

#[cfg(feature = "torch")]
impl Preprocess {
    /// The image as a batch of one: f32, on the CPU.
    pub fn load(&self, path: &Path) -> Result<Tensor> {
        Ok(self.normalise(&self.pixels(path)?)?)
    }

    /// The same before it is normalised: bytes, which take a quarter of the memory.
    pub(crate) fn pixels(&self, path: &Path) -> Result<Tensor> {
        let (image, framing) = self.read(path)?;
        self.crop(&image, &framing).map_err(|error| Error::file(path, Error::from(error)))
    }

    /// The pixels of a black image.
    pub(crate) fn blank(&self) -> Result<Tensor, TchError> {
        let [height, width] = self.size.map(i64::from);
        Tensor::f_zeros([1, 3, height, width], (Kind::Uint8, tch::Device::Cpu))
    }

    fn crop(&self, image: &RgbImage, framing: &Framing) -> Result<Tensor, TchError> {
        let part = |image: &Tensor, [rows, columns]: [Overlap; 2], start: fn(Overlap) -> u32| {
            let image = image.f_narrow(2, start(rows).into(), rows.len.into())?;
            image.f_narrow(3, start(columns).into(), columns.len.into())
        };
        let sides = framing.resized.map(i64::from);
        let shape = [1, image.height().into(), image.width().into(), 3];
        let pixels = Tensor::f_from_data_size(image, &shape, Kind::Uint8)?;
        let pixels = part(&pixels.f_permute([0, 3, 1, 2])?, framing.kept, |axis| axis.from)?;
        // On bytes, and with antialiasing, torch's filters are Pillow's.
        let resized = if self.bicubic {
            pixels.f_internal_upsample_bicubic2d_aa(sides, false, None, None)?
        } else {
            pixels.f_internal_upsample_bilinear2d_aa(sides, false, None, None)?
        };
        let mut input = self.blank()?;
        input.f_copy_(&Tensor::f_from_slice(&self.padding())?.f_view([1, 3, 1, 1])?)?;
        let seen = part(&resized, framing.seen, |axis| axis.from)?;
        part(&input, framing.seen, |axis| axis.to)?.f_copy_(&seen)?;
        Ok(input)
    }

    pub(crate) fn normalise(&self, pixels: &Tensor) -> Result<Tensor, TchError> {
        let per_channel = |values: &[f32]| {
            Tensor::f_from_slice(values)?.f_view([1, 3, 1, 1])?.f_to_device(pixels.device())
        };
        pixels
            .f_to_kind(Kind::Float)?
            .f_div_scalar(255)?
            .f_sub(&per_channel(&self.mean)?)?
            .f_div(&per_channel(&self.std)?)
    }
}

/// Reads only an image's header, to refuse a wrong file before any long work.
pub(crate) fn check_image(path: &Path) -> Result<()> {
    open(path).map(drop)
}

fn open(path: &Path) -> Result<impl ImageDecoder> {
    let reader = File::open(path)
        .and_then(|file| ImageReader::new(BufReader::new(file)).with_guessed_format())
        .map_err(|error| Error::file(path, error))?;
    let decoder = reader.into_decoder().map_err(|error| unreadable(path, error))?;
    let (width, height) = decoder.dimensions();
    if width == 0 || height == 0 || Limits::default().reserve(decoder.total_bytes()).is_err() {
        let reason = format!("an image of {width} by {height} pixels is empty or too large");
        return Err(Error::file(path, reason));
    }
    Ok(decoder)
}

/// The image upright and in RGB. An alpha channel is dropped, as Pillow drops it.
fn decode(path: &Path) -> Result<RgbImage> {
    let mut decoder = open(path)?;
    let orientation = decoder.orientation();
    let mut image = DynamicImage::from_decoder(decoder).map_err(|error| unreadable(path, error))?;
    if let Ok(orientation) = orientation {
        image.apply_orientation(orientation);
    }
    Ok(image.into_rgb8())
}

fn unreadable(path: &Path, error: ImageError) -> Error {
    match error {
        ImageError::Unsupported(error)
            if matches!(error.kind(), image::error::UnsupportedErrorKind::Format(_)) =>
        {
            Error::file(path, "not a JPEG, PNG, WebP, GIF or BMP image")
        }
        error => Error::file(path, format_args!("unreadable image: {}", error.to_string().trim())),
    }
}
