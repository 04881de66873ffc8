//! The written formula, with its roundings made in some other way that a device may make them.
//!
//! Every node is computed in `F64` and then, by its kind, gets the error that it could have in its own dtype:
//!
//! | Node | Error |
//! | --- | --- |
//! | a move, a comparison, a choice, a floor | none, so a wrong index or a wrong tie is never excused |
//! | `+ - * / sqrt` | a unit in the last place, unless the result is exact |
//! | any other function | a few units in the last place |
//! | a sum, a matmul | a unit in the last place of its largest partial sum, unless it is exact in every order |
//!
//! The result is then rounded to the node's dtype, or kept as it is, as a half in `f32` or a product in an `fma` is.
//! So a sample overflows only where a value of the written formula could.

use std::cell::RefCell;

use symfuse::DType::{self, BF16, F16, F32, F64};
use symfuse::split_mix;
use symfuse_compiler::error::Result;
use symfuse_compiler::ir::{Core, Kind, Loop, NodeId, Type};
use symfuse_compiler::scalar::{Func, Reducer};

use super::value::{Value, Writer};

/// The most units in the last place by which `docs/numerics.md` lets a function be off.
const FUNCTION_ULPS: f64 = 4.0;

/// What changes the results that a device may give.
#[derive(Clone, Copy)]
pub struct Licence {
    pub strict: bool,
    pub reassociate: bool,
    /// Whether the graph takes derivatives, where a zero cotangent times an infinity may be 0 or NaN.
    pub differentiates: bool,
}

/// One sample of `core`. It takes the same sources, and its float results are in `F64`.
pub fn perturbed(core: &Core, licence: Licence, seed: u64) -> Result<Core> {
    perturbed_with(core, licence, seed, false)
}

/// The body of a loop gets its sources in `F64`.
fn perturbed_with(core: &Core, licence: Licence, seed: u64, is_body: bool) -> Result<Core> {
    let core = &core.with_plain_attention(!licence.strict, |_| false)?;
    let given = |ty: &Type| if is_body { in_f64(ty) } else { ty.clone() };
    let mut sample = core.transform_by_id(|new, id, args| {
        let node = &core[id];
        let writer = Writer { core: RefCell::new(new), origin: node.origin };
        let args = Vec::from_iter(args.iter().map(|&id| Value { writer: &writer, id }));
        let as_written = || Vec::from_iter(args.iter().zip(&node.args).map(|(arg, &old)| arg.cast(core[old].ty.dtype)));
        let site = Site {
            core,
            id,
            licence,
            sample: seed,
            stream: split_mix(split_mix(seed, is_body.into()), id.index() as u64),
        };
        let value = match &node.kind {
            Kind::Source(source, ty) => writer.add(Kind::Source(*source, given(ty)), &[]),
            Kind::Loop(it) => {
                let body = perturbed_with(&it.body, licence, site.stream, true)?;
                writer.add(Kind::Loop(Loop { body, ..Loop::clone(it) }.into()), &args)
            }
            // These exist only in the dtype that they were written in.
            Kind::Map(Func::Bitcast(_)) | Kind::Custom(_) | Kind::Sample => {
                writer.add(node.kind.clone(), &as_written())
            }
            Kind::TupleElement(at, ty) => match core[node.args[0]].kind {
                Kind::Custom(_) => writer.add(node.kind.clone(), &args),
                Kind::Factor(_) | Kind::Decompose(_) | Kind::Fft(_) if ty.dtype.is_float() => {
                    site.approximate(writer.add(Kind::TupleElement(*at, in_f64(ty)), &args))
                }
                _ => writer.add(Kind::TupleElement(*at, in_f64(ty)), &args),
            },
            _ => site.computed(&writer, &args),
        };
        Ok(if value.is_float() { value.cast(F64) } else { value }.id)
    })?;
    sample.interface.sources.iter_mut().for_each(|source| source.ty = given(&source.ty));
    Ok(sample)
}

fn in_f64(ty: &Type) -> Type {
    Type { dtype: if ty.dtype.is_float() { F64 } else { ty.dtype }, shape: ty.shape.clone() }
}

/// The distance from 1 to the next float.
fn epsilon(dtype: DType) -> f64 {
    match dtype {
        BF16 => 2f64.powi(-7),
        F16 => 2f64.powi(-10),
        F32 => f32::EPSILON.into(),
        _ => f64::EPSILON,
    }
}

/// Whether each element of `x` has no more digits than `dtype` holds. Of an `F64` that shows nothing, so there it must
/// fit an `F32`.
fn fits<'w, 'c>(x: Value<'w, 'c>, dtype: DType) -> Value<'w, 'c> {
    x.rounded(if dtype == F64 { F32 } else { dtype }).with(Func::Eq, x)
}

/// One node of the written formula, in one sample.
struct Site<'a> {
    core: &'a Core,
    id: NodeId,
    licence: Licence,
    sample: u64,
    /// The seed of this node's choices.
    stream: u64,
}

/// What is left to chance at a node.
#[derive(Clone, Copy)]
enum Chance {
    /// Its result is not rounded.
    Kept,
    /// Every element errs the same way.
    Biased,
    /// Equal sums err differently, since their terms come in different orders.
    Reordered,
    /// A result that is lost in its error is 0.
    Vanishes,
    /// A result that is not finite is something else, and a sum that is zero has the other sign.
    Unspecified,
}

impl Site<'_> {
    fn dtype(&self) -> DType {
        self.core[self.id].ty.dtype
    }

    /// Each sample has its own odds, so that some make a choice at no node, some at every one, and most at a few.
    fn happens(&self, chance: Chance) -> bool {
        let in_eight = [0, 0, 2, 4, 4, 4, 6, 8][split_mix(self.sample, chance as u64) as usize % 8];
        split_mix(self.stream, chance as u64) % 8 < in_eight
    }

    /// A number from -1 to 1 for each of `keys`. In some samples they are smaller, as a lucky device's errors are.
    fn noise<'w, 'c>(&self, keys: Value<'w, 'c>) -> Value<'w, 'c> {
        let keys = if self.happens(Chance::Biased) { keys.fill(0) } else { keys };
        keys.uniform(self.stream) * [1.0, 1.0, 1.0, 0.25, 1.0, 1.0, 1.0, 0.0625][self.sample as usize % 8]
    }

    fn computed<'w, 'c>(&self, writer: &'w Writer<'c>, args: &[Value<'w, 'c>]) -> Value<'w, 'c> {
        use Func::*;
        let node = &self.core[self.id];
        let exact = || writer.add(node.kind.clone(), args);
        match node.kind {
            Kind::Factor(_) | Kind::Solve(_) | Kind::Decompose(_) | Kind::Fft(_) => {
                // Their errors are those of an exact solution to a nearby problem.
                let unit = FUNCTION_ULPS * epsilon(self.core[node.args[0]].ty.dtype);
                let nearby = Vec::from_iter(args.iter().map(|&x| x * (self.noise(x.positions()) * unit + 1.0)));
                let result = writer.add(node.kind.clone(), &nearby);
                if result.is_float() { self.approximate(result) } else { result }
            }
            // What would have been NaN may be anything, and so may the answer of `isnan`.
            Kind::Map(Ne) if node.args[0] == node.args[1] && self.is_unspecified() => exact().fill(0),
            _ if !node.ty.dtype.is_float() => exact(),
            Kind::Map(Cast(_)) => self.stored(args[0].cast(F64)),
            Kind::Map(Neg | Abs | Sign | Floor | Ceil | Round | Trunc | Fmod | Min | Max | Select) => exact(),
            Kind::Map(func) => self.stored(self.function(func, args, exact())),
            Kind::Matmul(_) | Kind::Reduce(Reducer::Sum, _) | Kind::Scan(Reducer::Sum, _) => self.sum(args),
            Kind::Scatter(Some(Reducer::Sum), _) => self.sum(args),
            Kind::Reduce(Reducer::Prod, _) | Kind::Scan(Reducer::Prod, _) | Kind::Scatter(Some(Reducer::Prod), _) => {
                let count = self.summed(args, |x| x.fill(1));
                let error = self.noise(count.positions()) * count.map(Sqrt) * epsilon(self.dtype().computed_as());
                self.stored(self.rounding(exact() * (error + 1.0), &[]))
            }
            _ => exact(),
        }
    }

    /// `x`, the true value of `func`, with the error of computing it. Equal arguments give equal results.
    fn function<'w, 'c>(&self, func: Func, args: &[Value<'w, 'c>], x: Value<'w, 'c>) -> Value<'w, 'c> {
        use Func::*;
        let keys = args.iter().map(|arg| arg.bits()).reduce(|a, b| a.with(Philox, b)).expect("it has an argument");
        let (noise, computed) = (self.noise(keys), self.dtype().computed_as());
        let is_loose = !self.licence.strict;
        let x = match func {
            // Regrouped, a sum's error is relative to its terms.
            Add | Sub if self.licence.reassociate => {
                x.is_finite().select(x + noise * (args[0].abs() + args[1].abs()) * epsilon(self.dtype()), x)
            }
            // The rounding of their sum moves all the probabilities of a row alike.
            Div if let Some(dtype) = self.probabilities() => {
                x * ((noise + self.noise(args[1].bits()) * 0.5) * epsilon(dtype) + 1.0)
            }
            Add | Sub | Mul | Div | Sqrt | FloorDiv | Rem => x,
            // `exp2(x * log2(e))`, or a softmax less its maximum.
            Exp if is_loose => {
                let size = args[0].abs();
                let ulps = size.with(Min, size.fill(1000)) + FUNCTION_ULPS;
                x * (noise * ulps * epsilon(computed) + 1.0)
            }
            _ => x * (noise * (FUNCTION_ULPS * epsilon(computed)) + 1.0),
        };
        let flushes = is_loose && matches!(func, Exp | Div) && computed == F32 && self.happens(Chance::Vanishes);
        let x = if flushes { x.abs().with(Lt, x.fill(f32::MIN_POSITIVE)).select(x * 0.0, x) } else { x };
        let x = self.rounding(x, args);
        match func {
            // A square root stands for a power, and differs at `-inf`.
            Pow if self.is_unspecified() => args[0].is_finite().select(x, x.fill(f64::NAN)),
            // A stable form has the logarithm of a probability that underflows.
            Log if is_loose && self.is_unspecified() && self.follows_an_exp() => {
                args[0].with(Eq, x.fill(0)).select(x.fill(f64::MIN_POSITIVE.ln()), x)
            }
            _ => x,
        }
    }

    fn follows_an_exp(&self) -> bool {
        self.core.nodes()[..self.id.index()].iter().any(|node| node.kind == Kind::Map(Func::Exp))
    }

    /// If this division is a softmax's, the dtype of its probabilities. Attention rounds them to that in the gradient too.
    fn probabilities(&self) -> Option<DType> {
        let is_softmax = self.core[self.core[self.id].args[0]].kind == Kind::Map(Func::Exp);
        let users = self.core.nodes().iter().filter(|user| user.args.contains(&self.id));
        let half = users.map(|user| user.ty.dtype).find(|dtype| dtype.is_half());
        (is_softmax && !self.licence.strict).then(|| half.unwrap_or(self.dtype()))
    }

    /// What this sum, matmul or product would give as a sum, with `change` applied to its float arguments.
    fn summed<'w, 'c>(&self, args: &[Value<'w, 'c>], change: impl Fn(Value<'w, 'c>) -> Value<'w, 'c>) -> Value<'w, 'c> {
        let kind = match self.core[self.id].kind.clone() {
            Kind::Reduce(_, axes) => Kind::Reduce(Reducer::Sum, axes),
            Kind::Scan(_, axis) => Kind::Scan(Reducer::Sum, axis),
            Kind::Scatter(_, picks) => Kind::Scatter(Some(Reducer::Sum), picks),
            matmul => matmul,
        };
        args[0].writer.add(kind, &Vec::from_iter(args.iter().map(|&x| if x.is_float() { change(x) } else { x })))
    }

    /// A sum or a matmul, whose terms may be added in any order.
    ///
    /// No partial sum is greater than the sum of the terms of one sign. If that has few enough digits, counting down to
    /// the last that any term has, then every order is exact: 1000.25 - 1000.5 is -0.25 in `F32`, on any device.
    fn sum<'w, 'c>(&self, args: &[Value<'w, 'c>]) -> Value<'w, 'c> {
        let total = self.summed(args, |x| x);
        let partial = (self.summed(args, Value::abs) + total.abs()) * 0.5;
        let accumulator = if self.licence.reassociate { self.dtype() } else { self.dtype().computed_as() };
        let combine = if self.core[self.id].kind.is_matmul() { Func::Mul } else { Func::Min };
        let quanta = args.iter().filter(|x| x.is_float()).map(|x| x.quantum().least(total));
        let quantum = quanta.reduce(|a, b| a.with(combine, b)).expect("a sum has terms");
        let digits = if self.licence.reassociate { 0.0 } else { 2.0 / epsilon(accumulator) };
        let is_exact = partial.with(Func::Le, quantum * digits) & fits(quantum.with(Func::Min, quantum.fill(1)), F32);

        // Added one by one, the partial sums drift towards the total, and their roundings make a random walk.
        let steps = self.summed(args, |x| x.fill(1)).map(Func::Sqrt);
        let least_normal = if accumulator == F64 { f64::MIN_POSITIVE } else { f32::MIN_POSITIVE.into() };
        let drift = steps * (total.abs() * (0.5 * epsilon(self.dtype().computed_as())));
        let radius = (partial + steps * least_normal) * epsilon(accumulator) + drift;
        let keys = if self.happens(Chance::Reordered) { total.positions() } else { total.bits() };
        let mut x = total + self.noise(keys) * radius;
        if self.happens(Chance::Vanishes) {
            // Terms that were widened have the roundings of their own dtype.
            let terms = &self.core[self.core[self.id].args[0]];
            let terms = if let Kind::Map(Func::Cast(_)) = terms.kind { &self.core[terms.args[0]] } else { terms };
            let lost = radius.with(Func::Max, partial * epsilon(terms.ty.dtype));
            x = total.abs().with(Func::Le, lost).select(x.fill(0), x);
        }
        x = total.is_finite().select(is_exact.select(total, x), total);
        if self.happens(Chance::Unspecified) {
            // Partial sums that overflow can meet as `inf - inf`.
            let may_differ = if self.licence.strict { total.is_finite() } else { is_exact.fill(1) };
            x = may_differ.select(partial.rounded(accumulator).is_finite().select(x, x.fill(f64::NAN)), x);
        }
        if !self.licence.strict && self.happens(Chance::Unspecified) {
            x = x.with(Func::Eq, x.fill(0)).select(x.map(Func::Neg), x);
        }
        self.stored(if self.dtype().is_half() { self.rounding(x, &[]) } else { x })
    }

    /// A result of a routine whose roundings are not modelled one by one.
    fn approximate<'w, 'c>(&self, x: Value<'w, 'c>) -> Value<'w, 'c> {
        self.stored(x * (self.noise(x.positions()) * (FUNCTION_ULPS * epsilon(self.dtype())) + 1.0))
    }

    /// `x`, moved by up to a unit in its last place unless it and the `args` that it is computed from are exact.
    fn rounding<'w, 'c>(&self, x: Value<'w, 'c>, args: &[Value<'w, 'c>]) -> Value<'w, 'c> {
        let is_exact = args.iter().fold(fits(x, self.dtype()), |all, &arg| all & fits(arg, self.dtype()));
        is_exact.select(x, x * (self.noise(x.bits()) * epsilon(self.dtype()) + 1.0))
    }

    /// `x` as the next node sees it.
    fn stored<'w, 'c>(&self, x: Value<'w, 'c>) -> Value<'w, 'c> {
        let x = if self.happens(Chance::Kept) { x } else { x.rounded(self.dtype()) };
        // A stable form has a number where the written one has NaN.
        if self.is_unspecified() && self.sample.is_multiple_of(2) {
            x.with(Func::Eq, x).select(x, x.positions().uniform(self.stream))
        } else {
            x
        }
    }

    /// Whether a NaN or an infinity is something else here, as a gradient or an inexact rule may make it.
    fn is_unspecified(&self) -> bool {
        (!self.licence.strict || self.licence.differentiates) && self.happens(Chance::Unspecified)
    }
}
