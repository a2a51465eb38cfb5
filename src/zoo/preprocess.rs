//! From an image file to a model's input: resized, centre-cropped and normalised as timm does it
//! with Pillow.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use image::{DynamicImage, ImageDecoder, ImageError, ImageReader, Limits, RgbImage};
#[cfg(feature = "torch")]
use tch::{Kind, TchError, Tensor};

use crate::error::{Error, Result};

/// How a model wants its images.
#[derive(Debug, Clone, PartialEq)]
pub struct Preprocess {
    /// The side of the square that the model sees.
    pub(super) size: u32,
    /// That side as a fraction of the resized image's shorter side.
    pub(super) crop: f64,
    /// Bicubic interpolation, or else bilinear.
    pub(super) bicubic: bool,
    pub(super) mean: [f32; 3],
    pub(super) std: [f32; 3],
}

/// What timm's `a1_in1k` ResNets want, so that a copy of their weights needs no config.
impl Default for Preprocess {
    fn default() -> Self {
        let (mean, std) = ([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]);
        Self { size: 224, crop: 0.95, bicubic: true, mean, std }
    }
}

impl Preprocess {
    /// The height and width of the middle part of an image that is kept, and those that it is
    /// resized to.
    fn sizes(&self, image: &RgbImage) -> [[i64; 2]; 2] {
        // Enlarging all of a very thin image would take gigabytes, nearly all cropped away.
        const MAX_ASPECT: i64 = 32;
        let short = i64::from(image.height().min(image.width()));
        let kept =
            [image.height(), image.width()].map(|side| i64::from(side).min(short * MAX_ASPECT));
        let target = (f64::from(self.size) / self.crop) as i64;
        [kept, kept.map(|side| side * target / short)]
    }

    /// The square that the model sees, made without libtorch.
    #[cfg(feature = "onnx")]
    pub(crate) fn square(&self, path: &Path) -> Result<RgbImage> {
        use image::imageops::{self, FilterType};

        let middle = |image: &RgbImage, [height, width]: [i64; 2]| {
            let left = margin(i64::from(image.width()) - width) as u32;
            let top = margin(i64::from(image.height()) - height) as u32;
            imageops::crop_imm(image, left, top, width as u32, height as u32).to_image()
        };
        let image = decode(path)?;
        let [kept, [height, width]] = self.sizes(&image);
        // These are the filters that Pillow calls bicubic and bilinear.
        let filter = if self.bicubic { FilterType::CatmullRom } else { FilterType::Triangle };
        let resized = imageops::resize(&middle(&image, kept), width as u32, height as u32, filter);
        Ok(middle(&resized, [self.size.into(); 2]))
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
        let image = decode(path)?;
        self.crop(&image).map_err(|error| Error::file(path, Error::from(error)))
    }

    /// The pixels of a black image.
    pub(crate) fn blank(&self) -> Result<Tensor, TchError> {
        Tensor::f_zeros([1, 3, self.size.into(), self.size.into()], (Kind::Uint8, tch::Device::Cpu))
    }

    fn crop(&self, image: &RgbImage) -> Result<Tensor, TchError> {
        let [kept, sides] = self.sizes(image);
        let shape = [1, image.height().into(), image.width().into(), 3];
        let pixels = Tensor::f_from_data_size(image, &shape, Kind::Uint8)?;
        let pixels = centre(&pixels.f_permute([0, 3, 1, 2])?, kept)?;
        // On bytes, and with antialiasing, torch's filters are Pillow's.
        let resized = if self.bicubic {
            pixels.f_internal_upsample_bicubic2d_aa(sides, false, None, None)?
        } else {
            pixels.f_internal_upsample_bilinear2d_aa(sides, false, None, None)?
        };
        centre(&resized, [self.size.into(); 2])?.f_contiguous()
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

/// What is cut from one side of an image, rounded as torchvision rounds it.
fn margin(spare: i64) -> i64 {
    (spare as f64 / 2.0).round_ties_even() as i64
}

#[cfg(feature = "torch")]
fn centre(image: &Tensor, [height, width]: [i64; 2]) -> Result<Tensor, TchError> {
    let (.., full_height, full_width) = image.size4()?;
    image.f_narrow(2, margin(full_height - height), height)?.f_narrow(
        3,
        margin(full_width - width),
        width,
    )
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
