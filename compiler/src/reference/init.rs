//! The elements that an initialiser stands for.
//!
//! Stored graphs rely on these numbers: each is a function of the name, the seed and its position, on any machine.

use std::f64::consts::TAU;

use crate::array::{Array, store_scalars};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::hash::split_mix;
use crate::ir::Init;
use crate::scalar::Scalar;

#[doc(hidden)]
impl Init {
    /// The tensor called `name`.
    pub fn generate(&self, name: &str, dtype: DType, shape: &[usize]) -> Result<Array> {
        if dtype.is_complex() {
            return match self {
                Init::Ones | Init::Full(_) => self.generate(name, dtype.real(), shape)?.cast(dtype),
                _ => self.generate(name, dtype.real(), &[shape, &[2]].concat())?.to_complex(),
            };
        }
        let each = |element: &(dyn Fn(u64) -> Scalar + Sync)| {
            Array::from_blocks(dtype, shape, &|positions, out| {
                store_scalars(dtype, &mut positions.map(|position| element(position as u64)), out);
            })
        };
        let full = |value: f64| super::view::fill(Scalar::new(dtype, value), shape)?.to_array();
        let refused = |help: &str| Err(Error::new(format!("{name:?} cannot be drawn from {self:?}")).help(help));
        let kernel = shape.iter().skip(2).map(|&extent| extent as f64).product::<f64>();
        let [fan_out, fan_in] = [0, 1].map(|axis| (shape.get(axis).map_or(1.0, |&n| n as f64) * kernel).max(1.0));
        let xavier = (2.0 / (fan_in + fan_out)).sqrt();
        let kaiming = fan_in.recip().sqrt();
        let normal = |std: f64, seed| Init::Normal { mean: 0.0, std, seed }.generate(name, dtype, shape);
        let uniform = |std: f64, seed| {
            let high = std * 3f64.sqrt();
            Init::Uniform { low: -high, high, seed }.generate(name, dtype, shape)
        };
        match *self {
            Init::XavierNormal { gain, seed } => normal(gain * xavier, seed),
            Init::XavierUniform { gain, seed } => uniform(gain * xavier, seed),
            Init::KaimingNormal { gain, seed } => normal(gain * kaiming, seed),
            Init::KaimingUniform { gain, seed } => uniform(gain * kaiming, seed),
            Init::Zeros => Array::build(dtype, shape, |_| {}),
            Init::Ones => full(1.0),
            Init::Full(value) => full(value),
            Init::Normal { mean, std, .. } if !(mean.is_finite() && std.is_finite() && std >= 0.0) => {
                refused("give a finite mean, and a finite deviation that is not negative")
            }
            Init::Normal { mean, std, seed } => {
                let stream = Stream::new(name, seed);
                each(&|at| Scalar::new(dtype, mean + std * stream.normal(at)))
            }
            Init::Uniform { low, high, .. } if !(low < high && (high - low).is_finite()) => {
                refused("give finite bounds, with `low` less than `high`")
            }
            Init::Uniform { low, high, seed } => {
                let stream = Stream::new(name, seed);
                let rounded =
                    |x: f64| Scalar::new(dtype, if dtype.is_float() || dtype.is_fp8() { x } else { x.floor() });
                each(&|at| {
                    let drawn = rounded(low + (high - low) * stream.uniform(at));
                    if drawn.number().to_f64() < high { drawn } else { rounded(low) }
                })
            }
        }
    }
}

/// SplitMix64, whose state at any position is one multiplication away.
struct Stream(u64);

impl Stream {
    fn new(name: &str, seed: u64) -> Stream {
        name.bytes().fold(Stream(Stream(seed).bits(0)), |stream, byte| Stream(stream.bits(byte.into())))
    }

    fn bits(&self, position: u64) -> u64 {
        split_mix(self.0, position)
    }

    /// A value in `0..1`.
    fn uniform(&self, position: u64) -> f64 {
        (self.bits(position) >> 11) as f64 / (1u64 << 53) as f64
    }

    /// The Box-Muller transform.
    fn normal(&self, position: u64) -> f64 {
        let radius = (-2.0 * libm::log(1.0 - self.uniform(2 * position))).sqrt();
        radius * libm::cos(TAU * self.uniform(2 * position + 1))
    }
}
