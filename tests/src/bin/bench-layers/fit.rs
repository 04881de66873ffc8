//! Fits the constants that fusion prices a kernel by to measured times. Odd seeds are kept aside, to test the fit.

use symfuse::{Options, Sizes, Target};
use symfuse_compiler::cost::{Costs, KernelWork};
use symfuse_compiler::target::KernelRates;

/// A plan, and how long it took.
pub struct Sample {
    pub seed: u64,
    pub kernels: Vec<KernelWork>,
    pub seconds: f64,
}

pub fn report(samples: Vec<Sample>, target: &Target) {
    let costs = Costs { target, sizes: &Sizes::new(), options: &Options::default() };
    let (fitted, aside): (Vec<_>, Vec<_>) = samples.into_iter().partition(|sample| sample.seed % 2 == 0);
    // The mean factor by which the model is off, either way.
    let error = |samples: &[Sample], rates: &KernelRates| {
        let modelled =
            |sample: &Sample| sample.kernels.iter().map(|work| costs.kernel_seconds(work, rates)).sum::<f64>();
        (samples.iter().map(|it| (modelled(it) / it.seconds).ln().abs()).sum::<f64>() / samples.len() as f64).exp()
    };
    let steps = |least: f64| (0..16).map(move |step| least * 1.3f64.powi(step));
    let mut grid = Vec::new();
    for (wasted_byte, flops_per_expression) in
        steps(0.04).flat_map(|first| steps(0.5).map(move |second| (first, second)))
    {
        grid.extend(steps(0.02).map(|saturating_share| KernelRates {
            wasted_byte,
            flops_per_expression,
            saturating_share,
        }));
    }
    let best = grid.into_iter().min_by(|a, b| error(&fitted, a).total_cmp(&error(&fitted, b)));
    for (name, rates) in [("in use", Some(target.architecture().calibration.kernel)), ("the best fit", best)] {
        let Some(rates) = rates else { continue };
        let [own, held_out] = [&fitted, &aside].map(|samples| error(samples, &rates));
        eprintln!(
            "{name}: {rates:.2?} is off by {own:.2} times on {} plans, and {held_out:.2} on {} kept aside",
            fitted.len(),
            aside.len()
        );
    }
}
