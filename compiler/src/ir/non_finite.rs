//! Telling a variable that has diverged from one that is meant to hold an infinity, as a running maximum or a mask is.
//!
//! A variable may hold each kind of non-finite value that it was given, and each that its update passes on from a
//! constant of the graph or from a logarithm. Any other came from bad data or from an overflow.

use std::ops::BitOr;

use bytemuck::Pod;
use rayon::prelude::*;

use super::{Core, Init, Kind, Source};
use crate::array::Array;
use crate::dtype::DType;
use crate::scalar::Func;
use crate::scalar::Scalar;

/// A set of kinds of non-finite value.
#[derive(Clone, Copy, Default, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct NonFinite(u8);

impl NonFinite {
    pub(crate) const NONE: NonFinite = NonFinite(0);
    const NAN: NonFinite = NonFinite(1);
    const POSITIVE: NonFinite = NonFinite(2);
    const NEGATIVE: NonFinite = NonFinite(4);
    /// Both infinities.
    pub const INFINITIES: NonFinite = NonFinite(2 | 4);
    /// Both infinities and NaN.
    pub const ALL: NonFinite = NonFinite(1 | 2 | 4);

    /// The kinds among the elements of `array`.
    pub fn of(array: &Array) -> NonFinite {
        let bytes = array.as_bytes();
        match array.dtype().real() {
            fp8 if fp8.is_fp8() => {
                let value = |bits: u8| Scalar::from_bits(fp8, bits.into()).number().to_f64();
                scan(bytes, |bits: u8| !value(bits).is_finite(), value)
            }
            DType::F16 => scan(bytes, |bits: u16| bits & 0x7c00 == 0x7c00, |bits| half::f16::from_bits(bits).into()),
            DType::BF16 => scan(bytes, |bits: u16| bits & 0x7f80 == 0x7f80, |bits| half::bf16::from_bits(bits).into()),
            DType::F32 => scan(bytes, |x: f32| !x.is_finite(), f64::from),
            DType::F64 => scan(bytes, |x: f64| !x.is_finite(), |x| x),
            _ => NonFinite::NONE,
        }
    }

    /// The kinds in what the initialiser of `source` gives.
    pub fn initially(source: &Source) -> NonFinite {
        if let Some(Init::Full(value)) = source.init { NonFinite::of_number(value) } else { NonFinite::NONE }
    }

    /// For each source of `core`, the kinds that its update is meant to give it.
    pub fn meant(core: &Core) -> Vec<NonFinite> {
        let of_node = passed_on(core);
        let mut of_source = vec![NonFinite::NONE; core.interface.sources.len()];
        core.updates.iter().for_each(|(variable, value)| of_source[variable.index()] = of_node[value.index()]);
        of_source
    }

    /// The name of a kind that is in this set and not in `allowed`.
    pub fn beyond(self, allowed: NonFinite) -> Option<&'static str> {
        let names = [(NonFinite::NAN, "NaN"), (NonFinite::POSITIVE, "inf"), (NonFinite::NEGATIVE, "-inf")];
        names.into_iter().find(|(kind, _)| self.0 & !allowed.0 & kind.0 != 0).map(|(_, name)| name)
    }

    fn of_number(value: f64) -> NonFinite {
        match value {
            f64::INFINITY => NonFinite::POSITIVE,
            f64::NEG_INFINITY => NonFinite::NEGATIVE,
            _ if value.is_nan() => NonFinite::NAN,
            _ => NonFinite::NONE,
        }
    }

    fn negated(self) -> NonFinite {
        NonFinite((self.0 & 1) | ((self.0 & 2) << 1) | ((self.0 & 4) >> 1))
    }
}

impl BitOr for NonFinite {
    type Output = NonFinite;

    fn bitor(self, other: NonFinite) -> NonFinite {
        NonFinite(self.0 | other.0)
    }
}

/// Blocks are first searched without branches, which vectorises.
fn scan<T: Pod + Sync>(
    bytes: &[u8],
    is_special: impl Fn(T) -> bool + Sync,
    widen: impl Fn(T) -> f64 + Sync,
) -> NonFinite {
    let blocks = bytes.par_chunks(1 << 18).map(bytemuck::cast_slice::<u8, T>);
    let special = blocks.filter(|block| block.iter().fold(false, |any, &x| any | is_special(x)));
    let kinds = special.flat_map_iter(|block| block.iter().map(|&x| NonFinite::of_number(widen(x))));
    kinds.reduce(NonFinite::default, BitOr::bitor)
}

/// For each node, the kinds that reach it from constants and logarithms by being moved, chosen or added to.
fn passed_on(core: &Core) -> Vec<NonFinite> {
    let mut kinds = Vec::<NonFinite>::with_capacity(core.nodes().len());
    for node in core.nodes() {
        let arg = |at: usize| kinds[node.args[at].index()];
        let any = (0..node.args.len()).map(arg).fold(NonFinite::NONE, BitOr::bitor);
        kinds.push(match &node.kind {
            Kind::Source(source, _) => NonFinite::initially(&core.interface[*source]),
            Kind::Constant(array) => NonFinite::of(array),
            Kind::Fill(value, _) => NonFinite::of_number(value.number().to_f64()),
            Kind::Map(Func::Log | Func::Log2 | Func::Log10 | Func::Log1p) => NonFinite::NEGATIVE,
            Kind::Map(Func::Neg) => any.negated(),
            Kind::Map(Func::Sub) => arg(0) | arg(1).negated(),
            Kind::Map(Func::Add | Func::Min | Func::Max | Func::Select | Func::Cast(_)) => any,
            Kind::View(_) | Kind::Gather(_) | Kind::Scatter(..) | Kind::Concat(_) | Kind::Sort(_) => any,
            Kind::Reduce(..) | Kind::Scan(..) | Kind::Mark(_) | Kind::TupleElement(..) | Kind::Collective(_) => any,
            Kind::Loop(it) => {
                let inner = passed_on(&it.body);
                it.body.results().fold(any, |all, result| all | inner[result.index()])
            }
            _ => NonFinite::NONE,
        });
    }
    kinds
}
