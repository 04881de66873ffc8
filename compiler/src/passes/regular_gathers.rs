//! Regular gathers: one whose indices are arithmetic on positions, as those of a resize are, becomes a view.
//!
//! `x.take(clip(arange(128) // 2, 0, 63), 2)` is `x[:, :, i / 2]`. As a view it loads no indices and checks none, and the
//! later passes can see which of its elements are adjacent.

use super::Graph;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Casts, Core, Element, Kind, NodeId, Pick, View};
use crate::scalar::Func;
use crate::size::{Size, Sizes};

/// The longest chain of arithmetic that is followed.
const MAX_DEPTH: u32 = 8;
/// The heaviest arithmetic that is worth doing in place of a load.
const MAX_WEIGHT: usize = 24;
/// No value on the way may be larger where each named size is [`LARGE_SIZE`], so that nothing wraps.
const MAX_REACH: i64 = 1 << 48;
const LARGE_SIZE: u64 = 1 << 20;

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    graph.replace(|id| as_view(&graph.core, id), |builder, site, view| builder.view(site.args[0], view))
}

/// The view that the gather `id` is, if its indices are polynomials that are always in range.
fn as_view(core: &Core, id: NodeId) -> Option<View> {
    let Kind::Gather(picks) = &core[id].kind else { return None };
    let (&table, indices) = core[id].args.split_first()?;
    let mut indices = indices.iter();
    let own = core[id].ty.shape.indices();
    let coordinate = |(pick, extent): (&Pick, &Size)| match *pick {
        Pick::Axis(axis) => Some(own[axis].clone()),
        Pick::Index => polynomial(core, core.element(*indices.next()?), MAX_DEPTH).filter(|at| at.within(extent)),
    };
    let index = picks.iter().zip(core[table].ty.shape.iter()).map(coordinate).collect::<Option<_>>()?;
    Some(View { shape: core[id].ty.shape.clone(), index, mask: Vec::new() })
}

/// The value of the `I64` element `at`, if at most `depth` operations lead to it from constants and positions.
fn polynomial(core: &Core, at: Element, depth: u32) -> Option<Size> {
    let at = core.peel(at, Casts::None);
    let node = Some(&core[at.node]).filter(|node| node.ty.dtype == DType::I64)?;
    let value = match (&node.kind, &node.args[..]) {
        (Kind::Fill(value, _), _) => Size::from(value.bits() as i64),
        (Kind::Iota(value, _), _) => value.at(&at.index),
        (Kind::Map(func), &[first, second]) => {
            let first = polynomial(core, at.of(first), depth.checked_sub(1)?)?;
            let second = polynomial(core, at.of(second), depth - 1)?;
            match func {
                Func::Add => first + second,
                Func::Sub => first - second,
                Func::Mul => first * second,
                Func::Min => first.minimum(&second),
                Func::Max => first.maximum(&second),
                Func::FloorDiv if second.as_constant()? > 0 => first.floor_div(&second),
                _ => return None,
            }
        }
        _ => return None,
    };
    let large: Sizes = core.interface.hints().into_keys().map(|name| (name, LARGE_SIZE)).collect();
    (value.weight() <= MAX_WEIGHT && value.reach(&large)? <= MAX_REACH).then_some(value)
}
