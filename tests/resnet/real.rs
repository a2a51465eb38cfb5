//! A real ResNet under a guard, with raw access to its weights and a kept copy to compare them with.

use std::ops::Range;

use bitmend::cli::zoo::{Preprocess, photos, pretrained};
use bitmend::{Config, Guarded};
use tch::nn::VarStore;
use tch::vision::resnet::{resnet18, resnet50};
use tch::{Device, Kind, Tensor};

pub struct Real {
    pub model: Guarded,
    /// In the order of their names, so that a seed picks the same elements in every run.
    pub weights: Vec<Weight>,
    pub photo: Tensor,
    logits: Vec<u8>,
}

pub struct Weight {
    pub name: String,
    pub tensor: Tensor,
    pub kept: Vec<u8>,
}

impl Weight {
    fn new((name, tensor): (String, Tensor)) -> Self {
        Self { name, kept: bytes(&tensor), tensor }
    }

    /// The tensor's memory. Torch records no write through it.
    pub fn memory(&mut self) -> &mut [u8] {
        // SAFETY: the tensor is contiguous and alive, and no test scans while it holds the slice.
        unsafe { std::slice::from_raw_parts_mut(self.tensor.data_ptr().cast(), self.kept.len()) }
    }

    pub fn is_intact(&self) -> bool {
        let start = self.tensor.data_ptr().cast::<u8>();
        // SAFETY: as in `memory`.
        self.kept == unsafe { std::slice::from_raw_parts(start, self.kept.len()) }
    }

    pub fn restore(&mut self) {
        // SAFETY: as in `memory`; the copy is another allocation.
        unsafe { self.kept.as_ptr().copy_to(self.tensor.data_ptr().cast(), self.kept.len()) };
    }
}

pub fn bytes(tensor: &Tensor) -> Vec<u8> {
    let mut bytes = vec![0; tensor.numel() * tensor.kind().elt_size_in_bytes()];
    tensor.copy_data_u8(&mut bytes, tensor.numel());
    bytes
}

impl Real {
    pub fn resnet50(config: Config) -> Self {
        Self::load("resnet50", Kind::Float, config)
    }

    /// Loads the weights with tch's own reader, as a user of the library does.
    pub fn load(name: &str, kind: Kind, config: Config) -> Self {
        let mut vs = VarStore::new(Device::Cpu);
        let net = match name {
            "resnet18" => tch::nn::seq_t().add(resnet18(&vs.root(), 1000)),
            _ => tch::nn::seq_t().add(resnet50(&vs.root(), 1000)),
        };
        vs.load(pretrained(name).unwrap()).unwrap();
        vs.set_kind(kind);
        let mut weights: Vec<_> = vs.variables().into_iter().map(Weight::new).collect();
        weights.sort_by(|a, b| a.name.cmp(&b.name));

        let cat = &photos::fetch().unwrap()[0];
        let photo = Preprocess::default().load(cat).unwrap().to_kind(kind);
        // Half-precision convolutions take many seconds on most CPUs.
        let side = if kind == Kind::Float { 224 } else { 32 };
        let photo = photo.narrow(2, 0, side).narrow(3, 0, side);
        let logits = bytes(&tch::no_grad(|| photo.apply_t(&net, false)));
        Self { model: Guarded::new(net, vs, config).unwrap(), weights, photo, logits }
    }

    pub fn size(&self) -> usize {
        self.weights.iter().map(|weight| weight.kept.len()).sum()
    }

    /// The names of the tensors that differ from the kept copy.
    pub fn changed(&self) -> Vec<&str> {
        self.weights
            .iter()
            .filter(|weight| !weight.is_intact())
            .map(|weight| &*weight.name)
            .collect()
    }

    #[track_caller]
    pub fn assert_intact(&self, context: &str) {
        assert_eq!(self.changed(), [""; 0], "{context}");
    }

    /// Checks a guarded forward, and then the weights, against the unguarded model's.
    #[track_caller]
    pub fn assert_clean_forward(&self, context: &str) {
        let logits = self.model.forward(&self.photo).unwrap_or_else(|e| panic!("{context}: {e}"));
        assert!(bytes(&logits) == self.logits, "{context}: the logits differ");
        self.assert_intact(context);
    }

    /// Fills a run of the weights, taken end to end, and returns how many tensors it crosses.
    pub fn fill(&mut self, run: Range<usize>, value: u8) -> usize {
        let (mut start, mut crossed) = (0, 0);
        for weight in &mut self.weights {
            let end = start + weight.kept.len();
            if run.start < end && start < run.end {
                weight.memory()[run.start.max(start) - start..run.end.min(end) - start].fill(value);
                crossed += 1;
            }
            start = end;
        }
        crossed
    }
}
