//! Dissolving nodes into factors.
//!
//! The factor `(A @ B)[i,j]` becomes `A[i,k]` and `B[k,j]`, with a new summed variable `k`. Those are then tried in turn.

use super::{Contraction, Factor, Lookup, MAX_FACTORS, Vars, each, vars};
use crate::dtype::DType;
use crate::ir::{Casts, Element, Kind, Node, NodeId, Pick};
use crate::rewrite::cost_analysis::Supply;
use crate::rewrite::rewriter::Rewriter;
use crate::scalar::{Func, Reducer, Scalar};
use crate::size::{Atom, Shape, Size, Var};

/// The most nodes that one contraction takes in, and the heaviest index that it follows further.
const MAX_STEPS: usize = 64;
const MAX_WEIGHT: usize = 96;

/// How far a contraction extends from its result.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// To the operands of the first matmul, so that nothing is rounded differently.
    OneMatmul,
    /// To the two factors of the terms of one sum, and into identity, diagonal and one-hot matrices.
    OneSum,
    /// Through every node that nothing else needs.
    Private,
    /// Through shared nodes too, which pays if their other users leave them as well.
    Shared,
}

impl Contraction {
    /// Dissolves each factor that it can, within `reach`.
    pub fn open(mut self, rw: &mut Rewriter<'_>, reach: Reach) -> Option<Contraction> {
        let mut position = 0;
        let mut steps = 0;
        while let Some(factor) = self.factors.get_mut(position) {
            // The first node is the result itself, which may have any number of users.
            let layers =
                rw.layers(factor.at.node, Casts::Widening).skip(usize::from(self.written == 0.0 && steps == 0));
            factor.is_shared |= layers.into_iter().any(|node| rw.is_shared(node));
            factor.at = rw.peel(factor.at.clone(), Casts::Widening);
            if let Kind::Fill(value, _) = rw[factor.at.node].kind {
                factor.at = scalar(rw, value)?;
            }
            let has_room = factor.at.index.iter().map(Size::weight).sum::<usize>() <= MAX_WEIGHT
                && steps < MAX_STEPS
                && self.extents.len()
                    + rw[factor.at.node].args.iter().map(|&arg| rw[arg].ty.shape.len()).sum::<usize>()
                    < Vars::BITS as usize;
            steps += 1;
            if !has_room || self.dissolve(rw, position, reach).is_none() {
                position += 1;
            }
        }
        (self.extents.len() < Vars::BITS as usize).then_some(self)
    }

    /// Puts the factors of a factor in its place.
    fn dissolve(&mut self, rw: &mut Rewriter<'_>, position: usize, reach: Reach) -> Option<()> {
        let factor = self.factors[position].clone();
        let at = &factor.at;
        let cost_info = rw.cost_info(factor.at.node);
        if factor.is_inverted || (reach == Reach::OneMatmul && self.had_matmul) {
            return None;
        }
        if let Some(rest) = self.equate(rw, position) {
            self.written += cost_info.elements;
            self.factors.splice(position..=position, rest.map(|at| Factor { at, ..factor }));
            return Some(());
        }
        let Node { kind, args, ty, .. } = rw[at.node].clone();
        let is_linear = match kind {
            Kind::Matmul(_) | Kind::Reduce(Reducer::Sum, _) if reach == Reach::OneSum => self.sums == 0,
            Kind::Map(Func::Mul) if reach == Reach::OneSum => {
                self.factors.len() == 1 || args.iter().any(|&arg| is_indicator(rw, arg))
            }
            Kind::Gather(_) if reach == Reach::OneSum => is_indicator(rw, args[0]),
            _ if reach == Reach::OneSum => false,
            Kind::Matmul(_) | Kind::Reduce(Reducer::Sum, _) | Kind::Map(Func::Mul | Func::Neg) => true,
            // Only to reach a matmul, and never to take a softmax apart.
            Kind::Map(Func::Div) => {
                let dividend = &rw.bottom(args[0], Casts::Widening).kind;
                let is_open = matches!(
                    dividend,
                    Kind::Matmul(_) | Kind::Map(Func::Mul | Func::Div | Func::Neg | Func::Add | Func::Sub)
                );
                ty.dtype.is_float() && is_open && rw.cost_info(args[0]).supply == Supply::Produced
            }
            Kind::Gather(_) => rw.cost_info(args[0]).is_heavy || is_indicator(rw, args[0]),
            _ => false,
        };
        if !is_linear || cost_info.is_folded || self.factors.len() >= MAX_FACTORS {
            return None;
        }
        if factor.is_shared && matches!(reach, Reach::OneSum | Reach::Private) {
            self.was_held_back = true;
            return None;
        }
        // Halves that are computed anyway are summed as they are, perhaps in their matmul's epilogue.
        if factor.is_shared && kind.is_matmul() && ty.dtype.is_half() && self.factors.len() == 1 && !self.had_matmul {
            return None;
        }

        let mut work = cost_info.elements;
        let elements = match &kind {
            Kind::Matmul(_) => {
                let inner = rw[args[0]].ty.shape.last()?;
                let last = at.index.len() - 1;
                let k = self.sum_over(inner);
                let mut left = at.of(args[0]);
                let mut right = at.of(args[1]);
                left.index[last] = k.clone();
                right.index[last - 1] = k;
                work *= rw.costs.count(inner);
                self.had_matmul = true;
                vec![left, right]
            }
            Kind::Reduce(_, axes) => {
                let mut element = at.of(args[0]);
                axes.iter().for_each(|&axis| element.index.insert(axis, self.sum_over(&rw[args[0]].ty.shape[axis])));
                work = rw.cost_info(args[0]).elements;
                vec![element]
            }
            Kind::Gather(picks) => {
                let mut indices = args[1..].iter().map(|&ids| rw.peel(at.of(ids), Casts::None));
                let coordinate = |(pick, extent): (&Pick, &Size)| match pick {
                    Pick::Axis(axis) => Some(at.index[*axis].clone()),
                    Pick::Index => {
                        let var = self.fresh(extent);
                        self.lookups.push(Lookup { var, ids: indices.next()?, is_lenient: false });
                        Some(self.var(var))
                    }
                };
                let index = picks.iter().zip(rw[args[0]].ty.shape.iter()).map(coordinate).collect::<Option<_>>()?;
                vec![Element { node: args[0], index }]
            }
            Kind::Map(Func::Neg) => vec![at.of(args[0]), scalar(rw, Scalar::new(ty.dtype, -1i64))?],
            _ => args.iter().map(|&arg| at.of(arg)).collect(),
        };
        self.written += work;
        self.sums += usize::from(matches!(kind, Kind::Matmul(_) | Kind::Reduce(..)));
        let is_divisor = |position: usize| position == 1 && kind == Kind::Map(Func::Div);
        let factors =
            elements.into_iter().enumerate().map(|(nth, at)| Factor { at, is_inverted: is_divisor(nth), ..factor });
        self.factors.splice(position..=position, factors);
        Some(())
    }

    fn sum_over(&mut self, extent: &Size) -> Size {
        if *extent == 1 {
            return Size::ZERO;
        }
        let var = self.fresh(extent);
        self.summed |= 1 << var;
        self.var(var)
    }

    /// If a factor is 0 but for one value of a summed variable, gives the variable that value. Returns what is left of
    /// the factor there, which is nothing if it is 1.
    fn equate(&mut self, rw: &Rewriter<'_>, position: usize) -> Option<Option<Element>> {
        let at = &self.factors[position].at;
        let (condition, rest) = match (&rw[at.node].kind, &rw[at.node].args[..]) {
            (Kind::Map(Func::Cast(_)), &[condition]) => (condition, None),
            (Kind::Map(Func::Select), &[condition, x, zero]) if rw.is_filled(zero, 0.0) => (condition, Some(x)),
            _ => return None,
        };
        let [a, b] = rw.operands(&at.of(condition), Func::Eq, Casts::None)?.map(|side| rw.peel(side, Casts::None));
        match (polynomial(rw, &a), polynomial(rw, &b)) {
            (Some(a), Some(b)) => {
                let solve = |var: usize| {
                    let (rest, stride) = (&a - &b).split_off(Var::new(var))?;
                    let value = -rest * stride.as_constant().filter(|stride| stride.abs() == 1)?;
                    value.within(&self.extents[var]).then_some((var, value))
                };
                let (var, value) = each(self.summed).filter_map(solve).last()?;
                let mut values: Vec<_> = (0..self.extents.len()).map(|var| self.var(var)).collect();
                values[var] = value;
                self.substitute(&values);
                self.summed &= !(1 << var);
            }
            (Some(class), None) | (None, Some(class)) => {
                let ids = if polynomial(rw, &a).is_some() { b } else { a };
                let Some(Atom::Index(var, extent)) = class.as_atom() else { return None };
                let is_free_of_it = self.summed & !vars(&ids) & 1 << var.index() != 0;
                let is_nested = self.lookups.iter().any(|lookup| vars(&lookup.ids) & 1 << var.index() != 0);
                if !is_free_of_it || is_nested || rest.is_some() || !Size::ONE.at_most(extent) {
                    return None;
                }
                self.lookups.push(Lookup { var: var.index(), ids, is_lenient: true });
                self.summed &= !(1 << var.index());
            }
            (None, None) => return None,
        }
        Some(rest.map(|x| self.factors[position].at.of(x)))
    }
}

fn scalar(rw: &mut Rewriter<'_>, value: Scalar) -> Option<Element> {
    Some(Element { node: rw.add(Kind::Fill(value, Shape::default()), &[])?, index: Vec::new() })
}

/// Whether `node` is 1 where two things are equal, and 0 elsewhere.
fn is_indicator(rw: &Rewriter<'_>, node: NodeId) -> bool {
    let node = rw.bottom(node, Casts::Widening);
    matches!(node.kind, Kind::Map(Func::Cast(_))) && rw.bottom(node.args[0], Casts::None).kind == Kind::Map(Func::Eq)
}

/// The value of an integer element, if its index alone decides that.
fn polynomial(rw: &Rewriter<'_>, at: &Element) -> Option<Size> {
    match &rw[at.node].kind {
        Kind::Iota(value, _) => Some(value.at(&at.index)),
        Kind::Fill(value, _) if value.dtype() == DType::I64 => Some(value.bits().cast_signed().into()),
        Kind::Map(Func::Cast(DType::I32)) => {
            let wide = rw.peel(at.of(rw[at.node].args[0]), Casts::None);
            let Kind::Iota(value, _) = &rw[wide.node].kind else { return None };
            Some(value.at(&wide.index)).filter(|value| value.within(&i32::MAX.into()))
        }
        _ => None,
    }
}
