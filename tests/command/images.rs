//! Preprocessing against timm's recipe, carried out by Pillow.

use std::fs;

use bitmend::cli::zoo::{Preprocess, photos};
use tch::{Device, Kind, Tensor};

use crate::python;

const SCRIPT: &str = "
import pathlib, sys
from PIL import Image, ImageOps
folder = pathlib.Path(sys.argv[1])
cat = Image.open(folder / 'cat.png')
translucent = cat.copy()
translucent.putalpha(90)
sideways = Image.Exif()
sideways[274] = 6
cat.save(folder / \"it's.JPEG\", quality=95)
cat.save(folder / 'jpeg named.png', 'JPEG', progressive=True)
cat.save(folder / 'sideways.jpg', exif=sideways)
cat.save(folder / 'cat.webp')
cat.save(folder / 'cat.bmp')
cat.save(folder / 'cat.gif')
cat.convert('CMYK').save(folder / 'cmyk.jpg')
cat.convert('L').save(folder / 'grey.jpg')
cat.convert('P').save(folder / 'palette.png')
translucent.save(folder / 'alpha.png')
for size in (1, 1), (5, 3), (301, 1203), (1900, 1000):
    cat.resize(size).save(folder / f'{size}.png')

for file in list(folder.iterdir()):
    image = ImageOps.exif_transpose(Image.open(file)).convert('RGB')
    sides = [int(int(224 / 0.95) * side / min(image.size)) for side in image.size]
    left, top = (round((side - 224) / 2) for side in sides)
    image = image.resize(sides, Image.BICUBIC).crop((left, top, left + 224, top + 224))
    pathlib.Path(f'{file}.rgb').write_bytes(image.tobytes())
cat.resize((1, 60000)).save(folder / 'thread.png')
";

#[test]
fn any_kind_of_image_becomes_the_input_that_pillow_makes() {
    let folder = tempfile::tempdir().unwrap();
    fs::copy(&photos::fetch().unwrap()[0], folder.path().join("cat.png")).unwrap();
    if !python::run(SCRIPT, folder.path()) {
        return;
    }
    let channels = |values: [f32; 3]| Tensor::from_slice(&values).to(Device::Cpu);
    let (mean, std) = (channels([0.485, 0.456, 0.406]), channels([0.229, 0.224, 0.225]));
    let mut compared = 0;
    for entry in fs::read_dir(folder.path()).unwrap() {
        let path = entry.unwrap().path();
        if path.extension().unwrap() != "rgb" {
            continue;
        }
        let pillow = Tensor::from_slice(&fs::read(&path).unwrap()).view([1, 224, 224, 3]);
        let ours = Preprocess::default().load(&path.with_extension("")).unwrap();
        let levels = ((ours.permute([0, 2, 3, 1]) * &std + &mean) * 255).round();
        let error = (levels - pillow).abs();
        let (worst, usual) = (error.max(), error.mean(Kind::Float));
        let (worst, usual) = (worst.double_value(&[]), usual.double_value(&[]));
        // Torch filters with fewer fractional bits, and lossy decoders are free to round.
        let lossless = fs::read(path.with_extension("")).unwrap().starts_with(b"\x89PNG");
        let limits = if lossless { (2.0, 0.15) } else { (12.0, 1.0) };
        assert!(worst <= limits.0 && usual <= limits.1, "{path:?}: {worst}, mean {usual}");
        compared += 1;
    }
    assert_eq!(compared, 15);
    let thread = Preprocess::default().load(&folder.path().join("thread.png")).unwrap();
    assert_eq!(thread.size(), [1, 3, 224, 224]);
}
