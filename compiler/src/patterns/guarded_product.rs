//! Recognises a product, with or without the guard that a gradient gives it.
//!
//! A cotangent is 0 for an element that is not used, whose other factor may well be NaN. So the product is written
//! `select(cotangent == 0 && product != product, 0, product)`. A sum of those is that of the terms whose cotangent is not 0.

use crate::error::Result;
use crate::ir::{Builder, Casts, Core, Element, Kind, NodeId};
use crate::scalar::Func;

/// The product of two tensors of its own shape.
pub struct GuardedProduct {
    /// The two tensors.
    pub factors: [NodeId; 2],
    /// The position of the factor whose zeros make it 0, whatever the other is.
    pub guard: Option<usize>,
    /// The nodes that compute it from the factors.
    pub nodes: Vec<NodeId>,
}

impl GuardedProduct {
    /// The product that `id` is, if it is one.
    pub fn of(core: &Core, id: NodeId) -> Option<GuardedProduct> {
        if let Some(factors) = args_of(core, id, Func::Mul) {
            return Some(GuardedProduct { factors, guard: None, nodes: vec![id] });
        }
        let [condition, zero, product] = args_of(core, id, Func::Select)?;
        let factors = args_of(core, product, Func::Mul).filter(|_| core.is_filled(zero, 0.0))?;
        let [first, second] = args_of(core, condition, Func::And)?;
        let tests_for_nan = |test: NodeId| args_of(core, test, Func::Ne) == Some([product; 2]);
        let [is_nan, is_zero] = [[first, second], [second, first]].into_iter().find(|it| tests_for_nan(it[0]))?;

        let comparison = source(core, core.element(is_zero));
        let [tested, _] = args_of(core, comparison.node, Func::Eq).filter(|it| core.is_filled(it[1], 0.0))?;
        let tested = source(core, comparison.of(tested));
        let guard = factors.iter().position(|&factor| source(core, core.element(factor)) == tested)?;
        Some(GuardedProduct { factors, guard: Some(guard), nodes: vec![id, condition, is_nan, is_zero, product] })
    }

    /// Adds the product of `factors`, with the `guard` of one of them if there is one.
    pub fn add(builder: &mut Builder<'_>, factors: [NodeId; 2], guard: Option<usize>) -> Result<NodeId> {
        let product = builder.map(Func::Mul, &factors)?;
        let Some(guard) = guard else { return Ok(product) };
        let ty = builder[product].ty.clone();
        let zero = builder.fill(ty.dtype, ty.shape, 0.0)?;
        let tests = [builder.map(Func::Eq, &[factors[guard], zero])?, builder.map(Func::Ne, &[product; 2])?];
        let condition = builder.map(Func::And, &tests)?;
        builder.map(Func::Select, &[condition, zero, product])
    }
}

fn args_of<const N: usize>(core: &Core, id: NodeId, func: Func) -> Option<[NodeId; N]> {
    core[id].args[..].try_into().ok().filter(|_| core[id].kind == Kind::Map(func))
}

/// The same element, beneath any views, widening casts and copies.
fn source(core: &Core, at: Element) -> Element {
    let at = core.peel(at, Casts::Widening);
    match args_of(core, at.node, Func::Copy) {
        Some([copied]) => source(core, at.of(copied)),
        None => at,
    }
}
