//! Recognises what follows a matmul as an [`Epilogue`] that cuBLASLt applies itself.
//!
//! The form is `gelu_tanh(scale * matmul + bias + residual)`, in which every part is optional. It is matched on the lowered
//! arithmetic, so it is found however it was spelled. The library's ReLU is never used, because it turns NaN into 0.

use std::collections::BTreeSet;
use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::dtype::DType;
use crate::fuse::MatmulProblem;
use crate::ir::{NodeId, Type};
use crate::lower::Place;
use crate::scalar::{Approximation, Body, Expr, Func, Load, ValueId, Variable};
use crate::schedule::{Builder, COLUMN, Epilogue, PART, ROW};
use crate::size::Size;

/// The coefficients of a polynomial in one value, from the constant up.
type Cubic = [f64; 4];

/// `gelu_tanh(x)` is `x / (exp(p(x)) + 1)` with this `p`.
const GELU: Cubic = {
    let slope = -2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
    [0.0, slope, 0.0, 0.044715 * slope]
};

pub struct MatchedEpilogue {
    /// The fusion's one stored member, which the library then writes.
    pub result: NodeId,
    pub epilogue: Epilogue<(Place, Type)>,
    /// The matmul, and all that the epilogue stands for.
    pub nodes: BTreeSet<NodeId>,
}

/// A term of a sum.
struct Term {
    value: ValueId,
    factor: f64,
}

pub fn recognise(mut builder: Builder<'_>, problem: &MatmulProblem) -> Option<MatchedEpilogue> {
    let job = builder.job;
    let dtype = builder.core()[problem.nodes[0]].ty.dtype;
    let extents = problem.extents.map(|extent| builder.lowering.size(extent));
    let column = Size::index(COLUMN, &extents.n);
    let position =
        (Size::index(PART, &extents.batch) * &extents.m + Size::index(ROW, &extents.m)) * &extents.n + &column;
    let matmul = builder.variable(Variable::new("result"), dtype.computed_as());
    builder.accumulators = vec![matmul];
    let [store] = &builder.stores_at(&position)[..] else { return None };
    let result = job.fusion.members.iter().map(|member| member.node).find(|&node| job.fused.is_stored(node))?;
    if store.offset != position || job.fused.slices.of.contains_key(&result) || job.fused.core[result].ty.dtype != dtype
    {
        return None;
    }

    let arithmetic = Arithmetic { body: &builder.lowering.body, matmul, dtype };
    let activated = arithmetic.gelu_of(arithmetic.unrounded(store.value));
    let mut terms = Vec::new();
    arithmetic.terms(arithmetic.unrounded(activated.unwrap_or(store.value)), 1.0, &mut terms)?;
    let scale = terms.remove(terms.iter().position(|term| term.value == matmul)?).factor;
    // The library skips a matmul that is scaled by 0, NaNs and all, and does not promise the sign of a zero.
    if !scale.is_finite() || scale == 0.0 || (scale < 0.0 && terms.is_empty()) {
        return None;
    }

    let mut epilogue = Epilogue { scale_bits: scale.to_bits(), gelu: activated.is_some(), ..Epilogue::NONE };
    for Term { value, factor } in terms {
        let Expr::Load(Load { slot, offset, guard: None }) = &arithmetic.body[value].expr else { return None };
        let (place, ty) = builder.lowering.reads.get_index(*slot)?;
        let addend = match () {
            _ if factor != 1.0 || ty.dtype != dtype || arithmetic.body[value].dtype != dtype => return None,
            _ if *offset == column && extents.batch == 1 && epilogue.bias.is_none() => &mut epilogue.bias,
            _ if *offset == position && epilogue.residual.is_none() => &mut epilogue.residual,
            _ => return None,
        };
        *addend = Some((*place, ty.clone()));
    }
    Some(MatchedEpilogue { result, epilogue, nodes: builder.lowering.computed })
}

/// The arithmetic after a `matmul` of `dtype`.
struct Arithmetic<'a> {
    body: &'a Body,
    matmul: ValueId,
    dtype: DType,
}

impl Arithmetic<'_> {
    /// What `value` is cast from, through any of the types `through`.
    fn uncast(&self, mut value: ValueId, through: &[DType]) -> ValueId {
        while let Expr::Apply(Func::Cast(to), from) = &self.body[value].expr
            && through.contains(to)
        {
            value = from[0];
        }
        value
    }

    fn unrounded(&self, value: ValueId) -> ValueId {
        self.uncast(value, &[self.dtype, self.dtype.computed_as()])
    }

    fn constant(&self, value: ValueId) -> Option<f64> {
        if let Expr::Const(value) = self.body[value].expr { Some(value.number().to_f64()) } else { None }
    }

    /// Adds the terms of the sum `value`, times `factor`, each with its factor. Only one factor of a term may be other
    /// than 1 or -1, since their product could overflow or round where they do not.
    fn terms(&self, value: ValueId, factor: f64, terms: &mut Vec<Term>) -> Option<()> {
        let scaled = |a: ValueId, b: ValueId, terms: &mut Vec<_>| {
            let (value, by) = [(a, b), (b, a)].into_iter().find_map(|(value, by)| Some((value, self.constant(by)?)))?;
            (factor.abs() == 1.0).then(|| self.terms(value, factor * by, terms))?
        };
        let value = self.uncast(value, &[self.dtype.computed_as()]);
        match &self.body[value].expr {
            _ if self.unrounded(value) == self.matmul => terms.push(Term { value: self.matmul, factor }),
            Expr::Load(_) => terms.push(Term { value, factor }),
            // A sum in another type rounds otherwise, and the library takes no more than three terms.
            _ if self.body[value].dtype.computed_as() != self.dtype.computed_as() || terms.len() >= 3 => return None,
            Expr::Apply(Func::Neg, args) => self.terms(args[0], -factor, terms)?,
            Expr::Apply(func @ (Func::Add | Func::Sub), args) => {
                self.terms(args[0], factor, terms)?;
                self.terms(args[1], if *func == Func::Add { factor } else { -factor }, terms)?;
            }
            Expr::Apply(Func::Mul, args) => scaled(args[0], args[1], terms)?,
            &Expr::Fma([a, b, addend]) => scaled(a, b, terms).and_then(|()| self.terms(addend, factor, terms))?,
            _ => return None,
        }
        Some(())
    }

    /// The `x` for which `value` is `gelu_tanh(x)`, in halves and where `strict` does not forbid approximations.
    fn gelu_of(&self, value: ValueId) -> Option<ValueId> {
        let Expr::Approximate(Approximation::Div, quotient) = &self.body[value].expr else { return None };
        let Expr::Apply(Func::Add, sum) = &self.body[quotient[1]].expr else { return None };
        let power = (0..2).find(|&at| self.constant(sum[1 - at]) == Some(1.0)).map(|at| sum[at])?;
        let Expr::Approximate(Approximation::Exp, exponent) = &self.body[power].expr else { return None };
        let cubic = self.cubic(exponent[0], quotient[0], 4)?;
        // The coefficients have been rounded to `f32`.
        let is_gelu = cubic.iter().zip(GELU).all(|(found, wanted)| (found - wanted).abs() <= 2e-7 * wanted.abs());
        (is_gelu && self.dtype.is_half()).then_some(quotient[0])
    }

    /// `value` as a polynomial in `x`, if it is one within `depth` operations.
    fn cubic(&self, value: ValueId, x: ValueId, depth: u32) -> Option<Cubic> {
        let of = |operand| self.cubic(operand, x, depth.checked_sub(1)?);
        let plus = |a: Cubic, b: Cubic| std::array::from_fn(|power| a[power] + b[power]);
        let times = |a: Cubic, b: Cubic| {
            let degree = |cubic: Cubic| cubic.iter().rposition(|&coefficient| coefficient != 0.0).unwrap_or(0);
            let coefficient = |power: usize| (0..=power).map(|at| a[at] * b[power - at]).sum();
            (degree(a) + degree(b) <= 3).then(|| std::array::from_fn(coefficient))
        };
        match &self.body[value].expr {
            _ if value == x => Some([0.0, 1.0, 0.0, 0.0]),
            Expr::Apply(Func::Add, args) => Some(plus(of(args[0])?, of(args[1])?)),
            Expr::Apply(Func::Mul, args) => times(of(args[0])?, of(args[1])?),
            &Expr::Fma([a, b, addend]) => Some(plus(times(of(a)?, of(b)?)?, of(addend)?)),
            _ => self.constant(value).map(|constant| [constant, 0.0, 0.0, 0.0]),
        }
    }
}
