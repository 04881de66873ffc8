//! The concat of quantised matrices, as their one formula of the concats of what they are stored in.
//!
//! `concat(a_codes * a_scales, b_codes * b_scales)` is `concat(a_codes, b_codes) * concat(a_scales, b_scales)`. A kernel decodes
//! that as quickly as either matrix, whereas it would evaluate every piece of the first for each element.

use crate::ir::{Kind, NodeId, Pick, View};
use crate::rewrite::rewriter::Rewriter;
use crate::size::{Size, Var};

/// The longest path from a matrix to the tensors that it is stored in.
const MAX_DEPTH: u32 = 24;

/// The concat of `pieces` along `axis`, if they are all computed alike and keep that axis apart.
pub fn joined(rw: &mut Rewriter<'_>, pieces: &[NodeId], axis: usize) -> Option<NodeId> {
    joined_within(rw, pieces, axis, MAX_DEPTH)
}

fn joined_within(rw: &mut Rewriter<'_>, pieces: &[NodeId], axis: usize, depth: u32) -> Option<NodeId> {
    let depth = depth.checked_sub(1)?;
    let nodes = Vec::from_iter(pieces.iter().map(|&piece| rw[piece].clone()));
    let first = &nodes[0];
    let shape = first.ty.shape.with(axis, nodes.iter().map(|node| &node.ty.shape[axis]).sum());
    let fits = nodes.iter().all(|node| {
        node.ty.dtype == first.ty.dtype
            && node.args.len() == first.args.len()
            && node.ty.shape.len() == shape.len()
            && node.ty.shape.with(axis, shape[axis].clone()) == shape
    });
    fits.then_some(())?;
    if pieces.iter().all(|&piece| rw.is_weight(piece)) {
        return rw.add(Kind::Concat(axis), pieces);
    }

    // What each piece is if it goes on to the whole length.
    let indices = shape.indices();
    let lengthened = |kind: &Kind| match kind {
        Kind::Fill(value, _) => Some(Kind::Fill(*value, shape.clone())),
        Kind::Iota(value, _) => (!value.uses(Var::new(axis))).then(|| Kind::Iota(value.at(&indices), shape.clone())),
        Kind::View(view) if view.mask.is_empty() => {
            Some(Kind::View(View::new(shape.clone(), |_| view.index.iter().map(|at| at.at(&indices)).collect())))
        }
        Kind::Concat(other) if *other == axis => None,
        Kind::Map(_) | Kind::Concat(_) | Kind::Gather(_) => Some(kind.clone()),
        _ => None,
    };
    let kind = lengthened(&first.kind)?;
    nodes[1..].iter().all(|node| lengthened(&node.kind).as_ref() == Some(&kind)).then_some(())?;

    let mut joined_arg = |position: usize| {
        let args = Vec::from_iter(nodes.iter().map(|node| node.args[position]));
        let is_shared = args.iter().all(|&arg| arg == args[0]);
        match &kind {
            Kind::View(view) => match Vec::from_iter(moved_by(view, axis))[..] {
                [] => is_shared.then_some(args[0]),
                [along] => {
                    let is_whole =
                        |(&arg, &piece): (&NodeId, &NodeId)| rw[arg].ty.shape[along] == rw[piece].ty.shape[axis];
                    (view.index[along] == indices[axis] && args.iter().zip(pieces).all(is_whole)).then_some(())?;
                    joined_within(rw, &args, along, depth)
                }
                _ => None,
            },
            Kind::Gather(picks) if position == 0 => {
                (is_shared && !picks.contains(&Pick::Axis(axis))).then_some(args[0])
            }
            _ => joined_within(rw, &args, axis, depth),
        }
    };
    let args = (0..first.args.len()).map(&mut joined_arg).collect::<Option<Vec<_>>>()?;
    rw.add(kind, &args)
}

/// The axes of the argument of `view` along which its own `axis` moves.
fn moved_by(view: &View, axis: usize) -> impl Iterator<Item = usize> {
    let moves = move |at: &Size| at.uses(Var::new(axis));
    (0..view.index.len()).filter(move |&along| moves(&view.index[along]))
}
