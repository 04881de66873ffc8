//! One result, beside samples of what rounding could make of it.

use symfuse::{Array, Reference, Verdict};

pub struct Spread<'a> {
    got: &'a Array,
    own: &'a Array,
    wide: &'a Array,
    /// A variable's value before its update.
    before: Option<&'a Array>,
    /// `own` is the first.
    samples: Vec<Array>,
    /// Whether free regrouping may have made a value that overflows.
    may_overflow: bool,
}

/// Whether two numbers are of one class: both finite, both NaN, or the same infinity.
fn is_alike(a: f64, b: f64) -> bool {
    a.is_finite() && b.is_finite() || a.is_nan() && b.is_nan() || a == b
}

fn floats(array: &Array) -> Vec<f64> {
    array.scalars().map(|scalar| scalar.number().to_f64()).collect()
}

impl<'a> Spread<'a> {
    /// `got` is the result at the position `at`.
    pub fn new(reference: &'a Reference, at: usize, got: &'a Array, may_overflow: bool) -> Spread<'a> {
        let own = &reference.own[at];
        Spread {
            got,
            own,
            wide: &reference.wide[at],
            before: reference.before(at),
            samples: vec![own.clone()],
            may_overflow,
        }
    }

    pub fn add(&mut self, sample: &Array) {
        self.samples.push(sample.clone());
    }

    /// How the result strays further than the samples do, if it does.
    pub fn complaint(&self) -> Option<String> {
        if (self.got.dtype(), self.got.shape()) != (self.own.dtype(), self.own.shape()) {
            return Some(format!("it is {}{:?}", self.got.dtype(), self.got.shape()));
        }
        if self.got.dtype().is_float() { self.of_floats() } else { self.of_integers() }
    }

    /// As with a distance, up to three times as many may be off as in a sample.
    fn of_integers(&self) -> Option<String> {
        let off = |array: &Array| {
            let right = self.own.scalars().zip(self.wide.scalars());
            array.scalars().zip(right).filter(|(found, (own, wide))| found != own && found != wide).count()
        };
        let (found, most) = (off(self.got), self.samples.iter().map(off).max().unwrap_or(0));
        (found > 3 * most).then(|| format!("{found} elements differ, where rounding changes at most {most}"))
    }

    /// An element is left out if the samples disagree on whether it is finite, NaN or which infinity. The others must
    /// be of their class, and are held to the allowance of `symfuse::check`, with the worst sample in the place of `cpu`.
    fn of_floats(&self) -> Option<String> {
        let (got, right) = (floats(self.got), floats(self.wide));
        let samples = Vec::from_iter(self.samples.iter().map(floats));
        let is_settled = |&at: &usize| samples.iter().all(|sample| is_alike(sample[at], right[at]));
        let mut settled = Vec::from_iter((0..got.len()).filter(is_settled));
        settled.retain(|&at| got[at].is_finite() || !self.may_overflow);
        if let Some(&at) = settled.iter().find(|&&at| !is_alike(got[at], right[at])) {
            return Some(format!("element {at} is {}, but should be {}", got[at], right[at]));
        }

        settled.retain(|&at| right[at].is_finite());
        let distance = |from: &[f64]| settled.iter().fold(0f64, |total, &at| total.hypot(from[at] - right[at]));
        let mut before = self.before.map_or(vec![0.0; got.len()], floats);
        before.iter_mut().filter(|value| !value.is_finite()).for_each(|value| *value = 0.0);
        let worst = samples.iter().map(|sample| distance(sample)).fold(0.0, f64::max);
        let scale = distance(&before).max(worst).max(f64::MIN_POSITIVE);
        let (error, allowed) = (distance(&got) / scale, Verdict::allowance(worst / scale));
        (error > allowed).then(|| format!("its error is {error:.1e}, where rounding allows {allowed:.1e}"))
    }
}
