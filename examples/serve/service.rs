//! The guarded model, and its way back from damage beyond repair.

use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use bitmend::{Config, Error, Guarded, Result};
use tch::vision::{imagenet, resnet::resnet18};
use tch::{Device, Kind, nn};

pub struct Service {
    pub model: Guarded,
    pub reloads: AtomicU64,
    weights: PathBuf,
    /// Held while reloading, so that requests that fail together cause one reload.
    recovering: Mutex<()>,
    injections: AtomicU64,
}

impl Service {
    pub fn load(weights: &Path, workers: usize) -> Result<Self> {
        let mut vs = nn::VarStore::new(Device::Cpu);
        let net = resnet18(&vs.root(), 1000);
        vs.load(weights)?;
        // An idle ResNet-18 is read once every five seconds.
        let model = Guarded::new(net, vs, Config::default().recheck(true).scrub_rate(10e6))?;
        (1..workers).try_for_each(|_| model.add_worker(|path| resnet18(path, 1000)))?;
        let (reloads, recovering, injections) = Default::default();
        Ok(Self { model, reloads, weights: weights.into(), recovering, injections })
    }

    /// The likeliest class of an image file, and its probability.
    pub fn classify(&self, image: &[u8]) -> Result<(i64, f64)> {
        let input = imagenet::load_image_and_resize224_from_memory(image)
            .map_err(|_| Error::Invalid("the body is not a JPEG or PNG image".into()))?
            .unsqueeze(0);
        let logits = match self.model.forward(&input) {
            Err(Error::Integrity(_)) => self.recover().and_then(|()| self.model.forward(&input)),
            result => result,
        }?;
        let (score, class) = logits.softmax(1, Kind::Double).max_dim(1, false);
        Ok((class.int64_value(&[0]), score.double_value(&[0])))
    }

    /// Reloads the checkpoint if the guard knows of damage that it cannot repair.
    pub fn recover(&self) -> Result<()> {
        let _turn = self.recovering.lock();
        if let Err(Error::Integrity(_)) = self.model.poll() {
            self.model.updating(|vs| vs.load(&self.weights))?;
            // If only the guard's own tables were lost, the load changed no value, and the guard
            // cannot tell that it took place.
            if self.model.poll().is_err() {
                self.model.reseal()?;
            }
            self.reloads.fetch_add(1, Relaxed);
            tracing::warn!("reloaded {}", self.weights.display());
        }
        self.model.poll().map(drop)
    }

    /// Returns the number of bits that changed.
    pub fn inject(&self, fault: &str) -> Result<u64> {
        let seed = self.injections.fetch_add(1, Relaxed);
        Ok(self.model.inject(&fault.parse()?, seed)?.flipped_bits())
    }
}
