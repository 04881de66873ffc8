//! Random numbers.
//!
//! A draw is a pure function of each element's position and of a key, so it fuses like any other and is the same
//! wherever it is recomputed. The key tells apart the seed, the draws of a graph, the runs, the ranks that divide
//! a batch, and the iterations of the loops around the draw.

use std::f64::consts::TAU;

use crate::dtype::DType::{self, Bool, F32, F64, I64, U32, U64};
use crate::error::{Error, Result};
use crate::graph::data_parallel::data_axis;
use crate::graph::expand::{fit, map};
use crate::graph::op::operations;
use crate::graph::{Graph, Loop, Operand, Tensor};
use crate::ir::{Init, NodeId};
use crate::scalar::{Func, Number, philox};
use crate::size::{Shape, Size};

/// Odd numbers whose products carry every bit of a word into the highest ones.
const HASH_FACTORS: [u32; 2] = [0x9E37_79B1, 0x85EB_CA77];

/// What a graph has drawn so far.
#[derive(Clone, Default)]
pub(in crate::graph) struct Draws {
    seed: Option<i64>,
    count: u64,
    /// The variable [`Graph::RANDOM_STATE`], which the first draw declares.
    runs: Option<NodeId>,
}

operations! {
    impl Tensor {
        /// Zeroes each element with probability `rate`, and divides the others by `1 - rate`. With a tensor for `rate`,
        /// one program can also run with none.
        Dropout: pub fn dropout(x: Tensor<'g>, rate: Operand<'g> = 0.5) {
            let wide = x.widened("dropout")?;
            let scaled = match rate {
                Operand::Number(rate) if rate.to_f64() == 0.0 => return Ok(x),
                Operand::Number(rate) => wide * (1.0 - probability(rate)?).recip(),
                Operand::Tensor(rate) => wide / (1.0 - rate.widened("dropout")?).cast(wide.dtype()),
            };
            Ok(x.graph.bernoulli(x.extents(), rate).select(0, scaled).cast(x.dtype()))
        }

        /// An `I64` class for each row along the last axis of `logits`, drawn with the probabilities that `Softmax` gives.
        Categorical: pub fn categorical(logits: Tensor<'g>) {
            let logits = logits.widened("categorical")?;
            // The greatest after Gumbel noise.
            Ok((logits - (-logits.graph.open_unit(logits.dtype(), &logits.extents())?.log()).log()).argmax(-1))
        }

        /// A draw from the gamma distribution of scale 1 for each positive `concentration`, by which it has a gradient.
        Gamma: pub fn gamma(concentration: Tensor<'g>) {
            let alpha = concentration.widened("gamma")?;
            // A concentration below 1 is raised by 1, and a power of a uniform number makes up for that.
            let is_low = alpha.lt(1);
            let shrinking = (alpha.graph.open_unit(alpha.dtype(), &alpha.extents())?.log() / alpha).exp();
            let drawn = marsaglia_tsang(is_low.select(alpha + 1, alpha))? * is_low.select(shrinking, 1);
            let least = if alpha.dtype() == F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
            let drawn = alpha.gt(0).select(drawn.maximum(least), f64::NAN);
            let slope = gamma_slope(alpha.cast(F64), drawn.stop_gradient().cast(F64)).cast(alpha.dtype());
            Ok(drawn.own_gradient([alpha], |dy, _| [dy * slope]).cast(concentration.dtype()))
        }
    }

    impl Graph {
        /// Chooses the stream of all the graph's random numbers, which is otherwise that of seed 0. It must come before
        /// them, and has no result. Each run draws anew, and every device draws the same.
        Seed: pub fn seed(g, seed: i64) -> () {
            let draws = &mut g.state.borrow_mut().draws;
            if draws.seed.replace(seed).is_some() || draws.count > 0 {
                return Err(Error::new("the graph has a seed already, or has drawn random numbers without one")
                    .help("give one seed, before the first random numbers"));
            }
            Ok(())
        }

        /// Floats that are uniform from `low` up to but not including `high`.
        Uniform: pub fn uniform(g, dtype: DType, shape: Shape, low: f64 = 0.0, high: f64 = 1.0) {
            let ends = [fit(low.into(), floats(dtype)?)?, fit(high.into(), dtype)?].map(|end| end.number().to_f64());
            if !(ends[0] < ends[1] && (high - low).is_finite()) {
                return Err(Error::new(format!("cannot draw {dtype} from {low}..{high}"))
                    .help("give two finite numbers, the lower first"));
            }
            let drawn = (g.unit(dtype.computed_as(), &shape)? * (high - low) + low).cast(dtype);
            // What rounds up to the end goes to the start, which has lost as much.
            Ok(drawn.lt(high).select(drawn, low))
        }

        /// Floats that are normally distributed.
        Normal: pub fn normal(g, dtype: DType, shape: Shape, mean: f64 = 0.0, std: f64 = 1.0) {
            let wide = floats(dtype)?.computed_as();
            if !(mean.is_finite() && std.is_finite() && std >= 0.0) {
                return Err(Error::new(format!("there is no normal distribution with mean {mean} and std {std}"))
                    .help("both must be finite, and std at least 0"));
            }
            // Box and Muller's transform.
            let radius = ((1.0 - g.unit(wide, &shape)?).log() * -2.0).sqrt();
            Ok((radius * (g.unit(wide, &shape)? * TAU).cos() * std + mean).cast(dtype))
        }

        /// Integers from `low` up to but not including `high`. Their probabilities are equal to within `2^-64`.
        Integers: pub fn integers(g, dtype: DType, shape: Shape, low: Size, high: Size) {
            let error = |help: &str| Error::new(format!("cannot draw {dtype} from {low}..{high}")).help(help);
            if !dtype.is_integer() || (&high - &low).is_overflowed() {
                return Err(error("the dtype must be an integer, and the range shorter than 2^63"));
            }
            g.require_at_most(&(&low + 1), &high, || error("`high` is left out, so it must be greater than `low`"))?;
            let too_narrow = || error("use a dtype that holds the whole range");
            let bits = 8 * dtype.bytes() - usize::from(dtype.is_signed());
            if bits < 63 {
                g.require_at_most(&high, &(1i64 << bits).into(), too_narrow)?;
            }
            if dtype != I64 {
                g.require_at_most(&(if dtype.is_signed() { -1i64 << bits } else { 0 }).into(), &low, too_narrow)?;
            }
            let offsets = g.bits(U64, &shape)? % g.size_value(U64, &high - &low);
            Ok((offsets.cast(I64) + g.size_value(I64, low)).cast(dtype))
        }

        /// `Bool`s that are true with probability `p`: a number, or floats that broadcast to `shape`.
        Bernoulli: pub fn bernoulli(g, shape: Shape, p: Operand<'g> = 0.5) {
            let p = match p {
                Operand::Number(p) if probability(p)? == 0.0 => return Ok(g.zeros(Bool, shape)),
                Operand::Number(p) => g.full(F32, (), p),
                Operand::Tensor(p) => p.widened("bernoulli")?,
            };
            Ok(g.unit(p.dtype(), &shape)?.lt(p.broadcast_to(shape)))
        }

        /// The `factors` of an `Attention` with dropout, of `[.., queries, keys]`: 0 with probability `rate`, and otherwise
        /// `1 / (1 - rate)`. Each is a hash of a draw for its query and one for its key, so none is stored. With an `I64`
        /// scalar for `seed`, they depend on nothing else.
        AttentionDropout: pub fn attention_dropout(
            g, dtype: DType, shape: Shape, rate: f64 = 0.1, seed: Option<Tensor<'g>> = None,
        ) {
            let (dtype, rate) = (floats(dtype)?, probability(rate.into())?);
            let Some(queries) = shape.len().checked_sub(2) else {
                return Err(Error::new(format!("{shape} has no queries and keys")).help("give [.., queries, keys]"));
            };
            if let Some(seed) = seed.filter(|seed| seed.dtype() != I64 || seed.rank() != 0) {
                return Err(Error::new(format!("a seed is an I64 scalar, but this is {seed:?}")));
            }
            if rate == 0.0 {
                return Ok(g.ones(dtype, shape));
            }
            let draw_without = |axis: usize| {
                let stream = |seed: Tensor<'g>| map(Func::Philox, [g.full(U64, (), axis), seed.cast(U64)]);
                let draws = g.bits_of(seed.map_or_else(|| g.key(), stream)?, U32, &shape.with(axis, Size::ONE))?;
                // A copy is stored, and so is not drawn again for each score.
                map(Func::Copy, [draws])
            };
            let mixed = (draw_without(queries + 1)? ^ draw_without(queries)?) * HASH_FACTORS[0];
            let hash = (mixed ^ (mixed >> 15)) * HASH_FACTORS[1];
            let kept = g.full(dtype, (), if rate < 1.0 { (1.0 - rate).recip() } else { 0.0 });
            Ok(hash.lt((rate * 2f64.powi(32)) as u32).select(0, kept))
        }
    }
}

impl Graph {
    /// The name of the `I64` scalar variable that counts the runs of a graph with random numbers. Setting it repeats a
    /// run's numbers, and a checkpoint holds it like any other variable.
    pub const RANDOM_STATE: &str = "symfuse.random";

    /// The key of a new draw.
    fn key(&self) -> Result<Tensor<'_>> {
        let Draws { seed, count, runs } = self.state.borrow().draws.clone();
        let runs = runs.map_or_else(|| self.declare_runs(), Ok)?;
        self.state.borrow_mut().draws = Draws { seed, count: count + 1, runs: Some(runs) };
        // Streams whose keys are neighbours are unrelated, so the run costs one addition.
        let key = self.tensor_for(runs).cast(U64) + philox(count, seed.unwrap_or(0) as u64);
        let replica = self.is_replica().then(|| self.rank(data_axis()));
        replica
            .into_iter()
            .chain(self.iterations()?)
            .try_fold(key, |key, position| map(Func::Philox, [position.cast(U64), key]))
    }

    fn declare_runs(&self) -> Result<NodeId> {
        let runs = self.variable(Graph::RANDOM_STATE, I64, ()).init(Init::Zeros);
        self.update(runs, runs + 1);
        self.check().and_then(|()| self.node_of(runs.id))
    }

    /// A new draw of `U32` or `U64`, in which every bit is random.
    fn bits(&self, dtype: DType, shape: &Shape) -> Result<Tensor<'_>> {
        self.bits_of(self.key()?, dtype, shape)
    }

    /// The same for a given `key`.
    fn bits_of<'g>(&'g self, key: Tensor<'g>, dtype: DType, shape: &Shape) -> Result<Tensor<'g>> {
        self.require_shape(shape)?;
        // Neighbours share a word, and the lanes of a vector then share the work.
        let sharing = Size::from(8 / dtype.bytes());
        let position = self.iota(shape, |index| shape.flatten(&index).floor_div(&sharing));
        let words = map(Func::Philox, [position.cast(U64), key])?;
        if dtype == U64 {
            return Ok(words);
        }
        let shift = self.iota(shape, |index| shape.flatten(&index).modulo(&sharing) * 32);
        Ok((words >> shift.cast(U64)).cast(U32))
    }

    /// A new draw of `F32` or `F64` from 0 up to but not including 1, on the finest even grid that the dtype has.
    fn unit(&self, dtype: DType, shape: &Shape) -> Result<Tensor<'_>> {
        let (word, digits) = if dtype == F64 { (U64, f64::MANTISSA_DIGITS) } else { (U32, f32::MANTISSA_DIGITS) };
        let steps = self.bits(word, shape)? >> (8 * word.bytes() as u32 - digits);
        Ok(steps.cast(dtype) * 0.5f64.powi(digits as i32))
    }

    /// As [`Graph::unit`], but never 0.
    fn open_unit(&self, dtype: DType, shape: &Shape) -> Result<Tensor<'_>> {
        let step = if dtype == F64 { f64::EPSILON } else { f32::EPSILON.into() } / 2.0;
        Ok(self.unit(dtype, shape)?.maximum(step / 2.0))
    }
}

/// Marsaglia and Tsang's rejection method, for an `alpha` of at least 1. It accepts 19 of 20 tries, so the last hardly ever counts.
fn marsaglia_tsang(alpha: Tensor<'_>) -> Result<Tensor<'_>> {
    const TRIES: i64 = 10;
    let (g, dtype, shape) = (alpha.graph, alpha.dtype(), alpha.extents());
    let mode = alpha.stop_gradient() - 1.0 / 3.0;
    let [drawn] = g.repeat(TRIES, |step| {
        let (normal, uniform) = (g.normal(dtype, shape.clone(), 0.0, 1.0), g.uniform(dtype, shape, 0.0, 1.0));
        let offset = normal * (9.0 * mode).rsqrt();
        let growth = offset * (3.0 + offset * (3.0 + offset));
        let is_accepted =
            offset.gt(-1) & uniform.log().lt(0.5 * normal * normal + mode * (3.0 * offset.log1p() - growth));
        let drawn = step.carry(mode);
        step.next(drawn, is_accepted.select(mode * (1.0 + offset) * (1.0 + offset).square(), drawn));
        [step.last(drawn)]
    });
    g.check().map(|()| drawn)
}

/// How a draw `x` moves with its `alpha` while its quantile stays, from the series of the incomplete gamma function.
fn gamma_slope<'g>(alpha: Tensor<'g>, x: Tensor<'g>) -> Tensor<'g> {
    let g = x.graph;
    let first = [alpha + 1, x / alpha, (alpha + 1).digamma() - x.log(), g.zeros(F64, x.extents())];
    let [.., slope] = g.while_loop(
        Loop::unbounded(),
        first,
        |[next, term, _, sum]| (x.gt(next) | term.gt(1e-13 * sum.abs())).any(..),
        |[next, term, factor, sum]| [next + 1, term * x / next, factor + 1.0 / next, sum + term * factor],
    );
    slope
}

fn floats(dtype: DType) -> Result<DType> {
    let error = || Error::new(format!("this distribution has floats, not {dtype}"));
    if dtype.is_float() { Ok(dtype) } else { Err(error().help("`integers` and `bernoulli` draw the other dtypes")) }
}

fn probability(p: Number) -> Result<f64> {
    let error = || Error::new(format!("{p} is not a probability")).help("use a number from 0 to 1");
    Some(p.to_f64()).filter(|p| (0.0..=1.0).contains(p)).ok_or_else(error)
}
