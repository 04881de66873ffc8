//! Telling a wrong result from one that the written formula's own roundings could give.
//!
//! A result that fails `symfuse::check` may be no fault of the compiler's: `floor(sin(x))` has no one right answer, and
//! nor has a sum that cancels. This is Monte Carlo arithmetic. The written formula is evaluated many times, each with
//! its roundings made in another way that `docs/numerics.md` allows (`model`), and the result is excused if it strays
//! no further than those samples do (`spread`). Nothing here looks at what the compiler made of the graph.

mod model;
mod spread;
mod value;

use anyhow::Result;
pub use model::Licence;
use symfuse::{Array, Error, Reference};
use symfuse_compiler::ir::Core;

use self::model::perturbed;
use self::spread::Spread;

const SAMPLES: u64 = 64;

/// What is wrong with the first of `got` that rounding does not explain, if there is one.
pub fn unexplained(reference: &Reference, licence: Licence, got: &[Array]) -> Result<Option<String>> {
    let may_overflow = licence.reassociate && !licence.strict;
    let verdicts = reference.judge(got);
    let suspects = (0..got.len()).filter(|&at| !verdicts[at].is_right());
    let mut suspects = Vec::from_iter(suspects.map(|at| (at, Spread::new(reference, at, &got[at], may_overflow))));
    for seed in 0..SAMPLES {
        let sample = match reference.evaluate(&perturbed(&reference.core, licence, seed)?) {
            // A rounding can make a matrix singular, and the formula then has no answer to go by.
            Err(Error::Fault(_)) => return Ok(None),
            sample => sample?,
        };
        suspects.iter_mut().for_each(|(at, spread)| spread.add(&sample[*at]));
        suspects.retain(|(_, spread)| spread.complaint().is_some());
        if suspects.is_empty() {
            break;
        }
    }
    Ok(suspects.first().and_then(|(at, spread)| Some(format!("result {at} is wrong: {}", spread.complaint()?))))
}

/// Whether a rounding can make a run of the reference's graph fail, as when it overflows a value that is checked.
pub fn can_fault(reference: &Reference, licence: Licence) -> Result<bool> {
    let faults = |core: Core| matches!(reference.evaluate(&core), Err(Error::Fault(_)));
    for seed in 0..SAMPLES {
        if faults(perturbed(&reference.core, licence, seed)?) {
            return Ok(true);
        }
    }
    Ok(false)
}
