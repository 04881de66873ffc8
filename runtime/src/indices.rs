//! Which of a graph's tensors hold indices or labels, so that random data for them is in range.

use symfuse_compiler::ir::{Core, Kind, NodeId, Pick};
use symfuse_compiler::scalar::Func;

use crate::Sizes;

/// For each source whose elements are used as indices or labels, the size of the shortest axis that they index.
pub(crate) fn index_bounds(core: &Core, sizes: &Sizes) -> Vec<Option<i64>> {
    let mut of_node = vec![None; core.nodes().len()];
    let mut of_source = vec![None; core.interface.sources.len()];
    for id in core.ids().rev() {
        let node = &core[id];
        let bound = of_node[id.index()];
        let mut limit = |arg: NodeId, bound: Option<i64>| {
            let slot: &mut Option<i64> = &mut of_node[arg.index()];
            *slot = slot.iter().copied().chain(bound).min();
        };
        match &node.kind {
            Kind::Source(source, _) => of_source[source.index()] = bound,
            // These pass elements on as they are. A loss, for one, selects between its labels and a stand-in.
            Kind::View(_) | Kind::Concat(_) | Kind::Mark(_) | Kind::Map(Func::Cast(_)) => {
                node.args.iter().for_each(|&arg| limit(arg, bound));
            }
            Kind::Map(Func::Select) => node.args[1..].iter().for_each(|&arg| limit(arg, bound)),
            Kind::Gather(picks) | Kind::Scatter(_, picks) => {
                limit(node.args[0], bound);
                let axes = picks.iter().zip(core[node.args[0]].ty.shape.iter());
                // The indices are the last arguments.
                let indexed = axes.filter(|(pick, _)| **pick == Pick::Index).rev().zip(node.args.iter().rev());
                indexed.for_each(|((_, size), &arg)| limit(arg, size.eval(sizes)));
            }
            // `one_hot` compares its labels with each class.
            Kind::Map(Func::Eq) => limit(node.args[0], counted(core, node.args[1], sizes)),
            Kind::Loop(it) => {
                node.args.iter().zip(index_bounds(&it.body, sizes)).for_each(|(&arg, bound)| limit(arg, bound));
            }
            _ => {}
        }
    }
    of_source
}

/// The length of the `arange` that `id` is a view of, if it is one.
fn counted(core: &Core, mut id: NodeId, sizes: &Sizes) -> Option<i64> {
    while let Kind::View(_) = core[id].kind {
        id = core[id].args[0];
    }
    match &core[id].kind {
        Kind::Iota(value, shape) if value.as_constant().is_none() => shape.last()?.eval(sizes),
        _ => None,
    }
}
