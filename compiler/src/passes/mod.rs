//! Stage 3: the passes that put the graph into the form that the kernels want.
//!
//! Rewriting has settled the algebra. These passes settle how it lies in memory and which skeleton can take it, and they
//! compute the same values. [`run`] lists them in order.

mod align;
mod attention;
mod block_masks;
mod channels_last;
mod collectives;
mod column_moments;
mod few_outputs;
mod filter_gradients;
mod gated_gemm;
mod grouped_matmul;
mod log_sum_exp;
mod loop_bodies;
mod mixed_precision;
mod narrow_groups;
mod packed_codes;
mod prepack;
mod regular_gathers;
mod regular_scatters;
mod row_pieces;
mod score_inputs;
mod small_decompositions;
mod small_matmul;
mod stacked_fields;
mod strided_reductions;
mod thread_loops;
mod zero_size;

use std::cell::OnceCell;
use std::collections::HashMap;

use crate::cost::Costs;
use crate::error::{Error, Result};
use crate::ir::{Builder, Core, Element, Kind, Node, NodeId, View};
use crate::patterns::FlashAttentions;
use crate::size::Shape;

/// A graph in two parts.
pub struct Prepacked {
    /// What each run computes. After the sources of the whole graph, it has a weight for each output of `once`.
    pub run: Core,
    /// What is computed once from the weights, if anything is.
    pub once: Option<Core>,
}

/// What a graph is to the program, which decides what is worth doing to it.
#[derive(Clone, Copy, PartialEq)]
enum Role {
    Main,
    LoopBody,
    /// It runs once, on the weights, or is a loop's body in such a graph.
    Once,
}

/// `core` after all the passes.
pub fn run(core: Core, costs: Costs<'_>) -> Result<Prepacked> {
    run_as(Role::Main, core, costs)
}

fn run_as(role: Role, core: Core, costs: Costs<'_>) -> Result<Prepacked> {
    let prepacks = role == Role::Main && costs.options.rewrite;
    let uses_tensor_cores = costs.options.fuse && costs.target.has_tensor_cores();
    let mut graph = Graph { core, costs, prepacks, flash_attentions: OnceCell::new() };
    let mut once = None;

    if costs.options.fuse && role != Role::LoopBody && graph.core.has_kind(|kind| matches!(kind, Kind::Decompose(_))) {
        graph.apply("small decompositions", |graph| small_decompositions::run(&graph.core).map(Some))?;
    }
    if costs.options.fuse && graph.has(|kind| matches!(kind, Kind::Loop(_))) {
        graph.apply("thread loops", thread_loops::run)?;
    }
    if costs.options.rewrite && graph.has(Kind::communicates) {
        graph.apply("sparse rows", collectives::gather_sparse_rows)?;
        graph.apply("small collectives", collectives::merge_small)?;
    }
    if prepacks && uses_tensor_cores {
        graph.apply("packed codes", packed_codes::run)?;
    }
    if prepacks {
        graph.apply("weight prepacking", |graph| prepack::run(graph, &mut once))?;
    }
    graph.apply("zero-size elimination", zero_size::run)?;
    graph.apply("regular gathers", regular_gathers::run)?;
    if costs.options.rewrite && costs.options.fuse && role == Role::Main {
        graph.apply("regular scatters", regular_scatters::run)?;
    }
    if costs.options.fuse && graph.has(|kind| matches!(kind, Kind::Gather(_))) {
        graph.apply("grouped matmul", grouped_matmul::run)?;
    }
    graph.apply("narrow groups", narrow_groups::run)?;
    graph.apply("channels last", channels_last::run)?;
    if costs.options.fuse {
        graph.apply("filter gradients", filter_gradients::run)?;
        graph.apply("strided reductions", strided_reductions::run)?;
    }
    if uses_tensor_cores {
        graph.apply("few outputs", few_outputs::run)?;
        graph.apply("gated GEMM", gated_gemm::run)?;
    }
    graph.apply("probabilities on the left", attention::put_probabilities_on_the_left)?;
    // An attention that is decomposed may need scores that another was counting on having to itself.
    while graph.apply("attention decomposition", attention::decompose_unmatched)? {}
    if costs.options.rewrite {
        graph.apply("scaled scores", score_inputs::scale_scores)?;
    }
    let is_masked = costs.options.rewrite && graph.apply("block masks", block_masks::run)?;
    let is_packed = graph.apply("packed biases", score_inputs::pack_biases)?;
    graph.apply("contiguous heads", attention::make_heads_contiguous)?;
    graph.apply("merged heads", attention::merge_heads_in_epilogue)?;
    graph.apply("joined gradients", attention::join_gradients_in_epilogue)?;
    graph.apply("small-matmul decomposition", small_matmul::run)?;
    graph.apply("mixed precision", mixed_precision::run)?;
    if costs.options.rewrite && role == Role::Main {
        graph.apply("wide gradients", mixed_precision::widen_gradients)?;
    }
    if costs.options.fuse && costs.options.rewrite && !costs.options.strict {
        graph.apply("online log-sum-exp", log_sum_exp::run)?;
        graph.apply("column moments", column_moments::run)?;
    }
    if costs.options.rewrite && costs.options.reuse_memory && role == Role::Main {
        let uncut = row_pieces::matmul_shapes(&graph.core);
        while graph.apply("row pieces", |graph| row_pieces::run(graph, &uncut))? {}
    }
    if costs.options.fuse {
        graph.apply("stacked fields", stacked_fields::run)?;
    }
    let of_bodies = if role == Role::Once { Role::Once } else { Role::LoopBody };
    graph.apply("loop bodies", |graph| loop_bodies::run(graph, |body| Ok(run_as(of_bodies, body, costs)?.run)))?;
    if uses_tensor_cores && role != Role::Once {
        let is_padded = graph.apply("row padding", align::pad_rows)?;
        let is_copied = graph.apply("operand copies", align::copy_operands)?;
        // The copies that arrange weights are more work to be done once.
        if prepacks && (is_masked || is_packed || is_padded || is_copied) {
            graph.apply("weight prepacking", |graph| prepack::run(graph, &mut once))?;
        }
    }

    let once = once.map(|once| run_as(Role::Once, once, costs)).transpose()?;
    Ok(Prepacked { run: graph.core, once: once.map(|once| once.run) })
}

/// A graph on its way through the passes, with the analyses that still hold of it.
struct Graph<'a> {
    core: Core,
    costs: Costs<'a>,
    /// Whether copies of weights will be made once, and not in every run.
    prepacks: bool,
    flash_attentions: OnceCell<FlashAttentions>,
}

/// A node that is being replaced.
struct Site<'a> {
    node: &'a Node,
    /// Its arguments in the new graph, and the counterparts there of all the nodes before it.
    args: Vec<NodeId>,
    moved: &'a [NodeId],
}

impl Site<'_> {
    /// A tensor of `shape` that has the old graph's element `at` at each index.
    fn add_element(&self, builder: &mut Builder<'_>, at: &Element, shape: &Shape) -> Result<NodeId> {
        builder.view(self.moved[at.node.index()], View::new(shape.clone(), |index| at.at(&index).index))
    }
}

impl Graph<'_> {
    /// Applies `pass`, which gives `None` if it has nothing to change, and returns whether it changed anything.
    fn apply(&mut self, name: &str, pass: impl FnOnce(&Graph<'_>) -> Result<Option<Core>>) -> Result<bool> {
        let _span = tracing::debug_span!("pass", name, nodes = self.core.nodes().len()).entered();
        let Some(changed) = pass(self)? else { return Ok(false) };
        let changed = changed.pruned()?;
        if cfg!(debug_assertions) {
            changed.verify_replaces(&self.core).map_err(|why| Error::internal(format!("after {name}, {why}")))?;
        }
        self.core = changed;
        self.flash_attentions.take();
        Ok(true)
    }

    /// The graph in which `add` gives the replacement of each node where `find` finds something, if there are any.
    fn replace<T>(
        &self,
        mut find: impl FnMut(NodeId) -> Option<T>,
        mut add: impl FnMut(&mut Builder<'_>, Site<'_>, T) -> Result<NodeId>,
    ) -> Result<Option<Core>> {
        let mut found: HashMap<_, _> = self.core.ids().filter_map(|id| Some((id, find(id)?))).collect();
        if found.is_empty() {
            return Ok(None);
        }
        let replaced = self.core.rebuild(|new, id, moved| {
            let node = &self.core[id];
            let Some(found) = found.remove(&id) else { return new.add_like(node, moved) };
            let args = node.args.iter().map(|arg| moved[arg.index()]).collect();
            add(&mut new.builder(node.origin), Site { node, args, moved }, found)
        });
        replaced.map(Some)
    }

    fn has(&self, wanted: impl Fn(&Kind) -> bool) -> bool {
        self.core.nodes().iter().any(|node| wanted(&node.kind))
    }

    fn flash_attentions(&self) -> &FlashAttentions {
        self.flash_attentions.get_or_init(|| FlashAttentions::find(&self.core, self.costs))
    }
}
