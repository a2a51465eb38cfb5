//! The table of scenarios, through tch.

use std::sync::{Arc, Mutex};

use bitmend::{Config, Guarded, Health, Result};
use tch::nn::{self, VarStore};
use tch::{Device, Kind, Tensor};

use crate::memory::alone;
use crate::scenario::rules::Machine;
use crate::scenario::{self, Hook, NAMES, Subject, Tensors, Values};

/// Handles on the store's tensors, as a program that keeps some has them.
#[derive(Clone)]
struct Handles(Arc<Mutex<[Tensor; 3]>>);

impl Handles {
    fn get(&self, tensor: usize) -> Tensor {
        self.0.lock().unwrap()[tensor].shallow_clone()
    }
}

fn floats(bits: &[u32]) -> Tensor {
    Tensor::from_slice(bytemuck::cast_slice::<_, f32>(bits))
}

fn bits(tensor: &Tensor) -> Vec<u32> {
    let values: Vec<i32> = tensor.data().view_dtype(Kind::Int).try_into().unwrap();
    values.into_iter().map(|value| value as u32).collect()
}

impl Tensors for Handles {
    fn read(&self, tensor: usize) -> Vec<u32> {
        bits(&self.get(tensor))
    }

    fn write(&self, tensor: usize, start: usize, bits: &[u32], is_recorded: bool) {
        let whole = if is_recorded { self.get(tensor).detach() } else { self.get(tensor).data() };
        whole.narrow(0, start as i64, bits.len() as i64).copy_(&floats(bits));
    }

    fn relocate(&self, tensor: usize) {
        self.get(tensor).set_data(&self.get(tensor).data().copy());
    }
}

struct Model(Guarded, Handles);

impl Tensors for Model {
    fn read(&self, tensor: usize) -> Vec<u32> {
        self.1.read(tensor)
    }

    fn write(&self, tensor: usize, start: usize, bits: &[u32], is_recorded: bool) {
        self.1.write(tensor, start, bits, is_recorded);
    }

    fn relocate(&self, tensor: usize) {
        self.1.relocate(tensor);
    }
}

impl Subject for Model {
    fn forward(&self) -> Result<Values> {
        let mut all = bits(&self.0.forward(&Tensor::from(0))?).into_iter();
        Ok(std::array::from_fn(|tensor| all.by_ref().take(self.1.get(tensor).numel()).collect()))
    }

    fn updating(&self, change: &dyn Fn()) -> Result<()> {
        self.0.updating(|_| {
            change();
            Ok(())
        })
    }

    fn reload(&self, values: &Values) -> Result<()> {
        self.0.load(scenario::save(values, tempfile::tempdir().unwrap().path()))
    }

    fn accept(&self) -> Result<()> {
        self.0.accept()
    }

    fn reseal(&self) -> Result<()> {
        self.0.reseal()
    }

    fn health(&self) -> Health {
        self.0.health()
    }
}

fn make(values: &Values, hook: Hook, config: Config) -> Box<dyn Subject> {
    let store = VarStore::new(Device::Cpu);
    let add = |t: usize| store.root().add(NAMES[t], floats(&values[t]), NAMES[t] != "cache");
    let handles = Handles(Arc::new(Mutex::new(std::array::from_fn(add))));
    let tensors = handles.clone();
    let module = nn::func(move |_| {
        hook(&tensors);
        Tensor::cat(&[0, 1, 2].map(|tensor| tensors.get(tensor)), 0)
    });
    Box::new(Model(Guarded::new(module, store, config).unwrap(), handles))
}

#[test]
fn every_scenario_passes() {
    let _alone = alone();
    scenario::run_all(&make, false, true);
}

#[test]
fn random_operations_keep_to_the_rules() {
    let _alone = alone();
    (100..110).for_each(|seed| scenario::rules::check(&make, seed, 25, Machine::Host));
}
