//! Serves a guarded ResNet-18 from two threads while its weights are being damaged.
//!
//!     cargo run --release --features torch --example guarded [resnet18.safetensors]
//!
//! Without a file the weights are random, which the guard does not mind.

use bitmend::{Config, Guarded};
use tch::vision::resnet::resnet18;
use tch::{Device, Kind, Tensor, nn};

fn main() -> bitmend::Result<()> {
    let mut vs = nn::VarStore::new(Device::Cpu);
    let net = resnet18(&vs.root(), 1000);
    if let Some(weights) = std::env::args_os().nth(1) {
        vs.load(weights)?;
    }
    let config = Config::default().on_event(|event| {
        let (old, new) = (event.old_bits, event.new_bits);
        println!("repaired {}[{}]: {old:#010x} -> {new:#010x}", event.tensor, event.index);
    });
    let model = Guarded::new(net, vs, config)?;
    model.add_worker(|path| resnet18(path, 1000))?;

    let images = || Tensor::ones([1, 3, 224, 224], (Kind::Float, Device::Cpu));
    let clean = model.forward(&images())?;
    model.inject(&"flips=5,bits=exponent".parse()?, 7)?;

    std::thread::scope(|scope| {
        let requests = [(); 2].map(|()| scope.spawn(|| model.forward(&images())));
        for request in requests {
            let logits = request.join().expect("a forward does not panic")?;
            assert_eq!(logits, clean);
        }
        println!("both answers are the clean one; {:?}", model.stats());
        Ok(())
    })
}
