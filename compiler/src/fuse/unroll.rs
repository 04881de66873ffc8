//! Unrolls the loops whose iterations can share a kernel, as the steps of a stencil can.

use super::fuse;
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Core, Kind, Loop, NodeId, OriginId, SourceId};
use crate::options::Options;

/// The numbers of iterations that are tried in one.
const FACTORS: [usize; 3] = [8, 4, 2];

/// `core` with several iterations in the body of each of its own loops where that takes no more kernels than one does.
pub fn unrolled(core: &Core, costs: Costs<'_>, options: &Options) -> Result<Core> {
    let kernels = |body: &Core| fuse(body.clone(), costs, options).fusions.len();
    let mut parts = std::collections::HashMap::new();
    let new = core.transform(|new, node, args| {
        if let (Kind::TupleElement(at, _), Some(parts)) = (&node.kind, args.first().and_then(|whole| parts.get(whole)))
        {
            return Ok(Vec::as_slice(parts)[*at]);
        }
        let id = new.add(node.kind.clone(), args, node.origin)?;
        let Kind::Loop(it) = &node.kind else { return Ok(id) };
        let is_innermost = || !it.body.nodes().iter().any(|node| node.kind.is_tuple());
        if it.sliced == 0 && it.body.outputs.len() == it.carried && is_innermost() {
            let alone = kernels(&it.body);
            for factor in FACTORS.into_iter().filter(|&factor| costs.count(&it.trips) >= factor as f64) {
                let body = repeated(it, factor, node.origin)?;
                if kernels(&body) <= alone {
                    let (trips, rest) = it.trips.div_mod(&factor.into());
                    let mut state = new.add_loop(Loop { trips, body, ..(**it).clone() }, args, node.origin)?;
                    if rest != 0 {
                        let args = [&state, &args[it.carried..]].concat();
                        state = new.add_loop(Loop { trips: rest, ..(**it).clone() }, &args, node.origin)?;
                    }
                    parts.insert(id, state);
                    break;
                }
            }
        }
        Ok(id)
    })?;
    if parts.is_empty() { Ok(new) } else { new.pruned() }
}

/// The body that does `factor` iterations of `it`.
fn repeated(it: &Loop, factor: usize, origin: OriginId) -> Result<Core> {
    let mut body = it.body.emptied();
    let types = it.argument_types().enumerate();
    let mut args: Vec<NodeId> =
        types.map(|(at, ty)| body.add(Kind::Source(SourceId::new(at), ty), &[], origin)).collect::<Result<_>>()?;
    for _ in 0..factor {
        let state = body.inline(&it.body, &args)?;
        args[..it.carried].copy_from_slice(&state);
    }
    body.outputs = it.body.outputs.iter().zip(args).map(|((name, _), node)| (name.clone(), node)).collect();
    body.pruned()
}
