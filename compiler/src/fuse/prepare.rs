//! The rewrites that come before fusion, in their order.

use std::collections::BTreeMap;

use super::{chain, gates, layout, slight, unroll};
use crate::cost::Costs;
use crate::error::Result;
use crate::ir::{Core, Kind};
use crate::options::Options;
use crate::scalar::Func;

/// `core` and its loops in the form that the skeletons want.
pub fn prepare(core: &Core, costs: Costs<'_>, options: &Options) -> Result<Core> {
    let mut core = layout::with_channels_last(&*slight::without_empty_terms(core)?, costs)?;
    if options.fuse && costs.target.has_tensor_cores() {
        core = gates::with_separate_gates(&core)?;
    }
    let attentions = |core: &Core| core.nodes().iter().filter(|node| matches!(node.kind, Kind::Attention(_))).count();
    if attentions(&core) > 0 {
        core = chain::with_weights_on_the_left(&core)?;
        // An attention that is spelled out may want scores that another was counting on having to itself.
        loop {
            // A weight that is rounded to 0, or is in a hidden tile, makes something else of an infinite value.
            let chains = if options.fuse && !options.strict { chain::chains(&core, costs) } else { BTreeMap::new() };
            if chains.keys().filter(|&&id| core[id].kind != Kind::Matmul).count() == attentions(&core) {
                core = layout::with_heads_last(&core, &chains)?;
                break;
            }
            core = core.with_plain_attention(!options.strict, |id| chains.contains_key(&id))?;
        }
        core = layout::with_joined_heads(&core)?;
    }
    let core = slight::without_tiny_products(core, costs)?;
    if !core.nodes().iter().any(|node| matches!(node.kind, Kind::Loop(_))) {
        return Ok(core);
    }
    let core = core.map_bodies(|body| prepare(&with_distinct_outputs(body)?, costs, options))?;
    if options.fuse { unroll::unrolled(&core, costs, options) } else { Ok(core) }
}

/// `body` with a node for each output, so that a kernel writes a state that is also stacked to both places.
fn with_distinct_outputs(body: &Core) -> Result<Core> {
    let mut body = body.clone();
    for at in 0..body.outputs.len() {
        let id = body.outputs[at].1;
        if body.outputs[..at].iter().any(|(_, earlier)| *earlier == id) {
            body.outputs[at].1 = body.add(Kind::Map(Func::Cast(body[id].ty.dtype)), &[id], body[id].origin)?;
        }
    }
    Ok(body)
}
