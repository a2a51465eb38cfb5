//! Random operations on an engine, against a plain model of the rules.

use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{Make, Run};

/// What the rules say of one tensor.
#[derive(Default, Clone, Copy)]
struct Fate {
    lost: bool,
    /// It holds a fault that no scan has seen.
    struck: bool,
    /// It holds an undeclared write, recorded or hidden.
    recorded: bool,
    hidden: bool,
}

pub fn check(make: Make<'_>, seed: u64, steps: usize, is_gpu: bool) {
    let rng = &mut ChaCha8Rng::seed_from_u64(seed);
    let (is_strict, has_backup) = (rng.random_bool(0.5), rng.random_bool(0.3));
    let on_update = if is_strict { "on_update=error" } else { "on_update=reseal" };
    let options = format!("{on_update} {}", if has_backup { "backup=copy" } else { "" });
    let (mut run, mut fates, mut story) =
        (Run::new(make, &options, seed), [Fate::default(); 3], options);
    for _ in 0..steps {
        let tensor = *[0, 0, 1, 2].choose(rng).unwrap();
        let Fate { lost, struck, recorded, hidden } = fates[tensor];
        let is_pending = fates.iter().any(|fate| fate.recorded || fate.hidden);
        let is_refused = is_strict && fates.iter().any(|fate| fate.recorded);
        let what = *["load", "add", "one", "move"].choose(rng).unwrap();
        // A fault and an undeclared write that meet in one tensor unseen cannot be told apart.
        let is_plain = !(struck || recorded || hidden);
        let mut operation =
            *["flip", "ruin", "record", "hide", "declare", "declare", "reseal", "serve", "serve"]
                .choose(rng)
                .unwrap();
        story += &format!(", {operation} {what} {tensor}");
        match operation {
            "flip" if is_plain && !lost => {
                run.fault("flip", tensor);
                fates[tensor].struck = true;
            }
            "ruin" if tensor == 0 && !is_pending && !lost => {
                run.fault("ruin", tensor);
                (fates[tensor].lost, operation) = (!has_backup, "serve");
            }
            "record" if is_plain => {
                run.write("record", what, tensor).unwrap();
                fates[tensor].recorded = true;
            }
            "hide" if is_plain && !lost => {
                run.write("hide", if what == "add" { what } else { "load" }, tensor).unwrap();
                fates[tensor].hidden = true;
            }
            "declare" => {
                let updated = run.write("declare", what, tensor);
                assert_eq!(updated.is_err(), is_refused, "{story}: {updated:?}");
                if !is_refused {
                    fates = fates.map(|fate| Fate { lost: fate.lost, ..Fate::default() });
                    fates[tensor].lost &= what != "load";
                }
            }
            // The values that it would accept are unlike any that the other operations write.
            "reseal" if !fates.iter().any(|fate| fate.struck || fate.lost) => {
                run.reseal();
                fates = Default::default();
            }
            "serve" => {}
            _ => story += " (skipped)",
        }
        if operation == "serve" {
            let wanted = if is_strict && is_pending {
                "changed"
            } else {
                fates = fates.map(|fate| Fate { lost: fate.lost, ..Fate::default() });
                if fates.iter().any(|fate| fate.lost) { "damaged" } else { "serve" }
            };
            let mut found = run.forward();
            if is_gpu && found == "retry" {
                found = run.forward();
            }
            assert_eq!(found, wanted, "seed {seed}: {story}");
        }
    }
}
