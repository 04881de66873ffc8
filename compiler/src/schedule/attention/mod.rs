//! Schedules attention and its gradients, on the tensor cores or without them. The scores are never stored.

mod mask;
mod plain;
mod tensor;

use super::{Arguments, Builder, COLUMN, ELEMENT, INNER, Instance, Job, PART, ROW, Skeleton, Slot, Task, fills};
use crate::dtype::DType;
use crate::fuse::{Chain, matrix_index};
use crate::ir::{Core, Kind, MaskedRow, NodeId, Type};
use crate::lower::Place;
use crate::scalar::ValueId;
use crate::size::Size;

/// The fewest keys that are worth a block of their own.
const MIN_SHARE: f64 = 64.0;
/// The fewest that are worth a second kernel, to join the blocks' sums.
const MIN_SHARED: f64 = 512.0;
const JOINING_THREADS: u32 = 128;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variant {
    Tensor(tensor::Variant),
    Plain(plain::Variant),
}

/// The chain of a fusion, and its extents.
pub struct Problem<'a> {
    /// The node that it ends in.
    end: NodeId,
    /// That node and any twin of it, in order. A twin has no other scores.
    ends: Vec<NodeId>,
    chain: &'a Chain,
    core: &'a Core,
    /// `[batch, rows, keys]`.
    extents: [Size; 3],
    /// The length of a row of the values, and of the result.
    width: u32,
    /// What a row without keys gives, if the weights are a softmax.
    blind: Option<MaskedRow>,
}

/// An operand of a chain's product, with its index at [`PART`], [`ROW`] and [`COLUMN`], which runs along a head.
type Operand = (NodeId, Vec<Size>);

pub fn candidates(job: Job<'_>, problem: &Problem<'_>) -> Vec<Variant> {
    match problem.chain.half {
        Some(_) => tensor::candidates(job, problem).into_iter().map(Variant::Tensor).collect(),
        None => plain::candidates(job, problem).into_iter().map(Variant::Plain).collect(),
    }
}

pub fn build(builder: Builder<'_>, variant: &Variant) -> Vec<Task> {
    let problem = Problem::of(builder.job).expect("only a chain is scheduled as one");
    match variant {
        Variant::Tensor(it) => tensor::build(builder, &problem, it),
        Variant::Plain(it) => plain::build(builder, &problem, it),
    }
}

impl<'a> Problem<'a> {
    pub fn of(job: Job<'a>) -> Option<Problem<'a>> {
        let (core, chains, members) = (&job.fused.core, &job.fused.chains, job.fusion.members.iter());
        let ends = Vec::from_iter(members.map(|member| member.node).filter(|node| chains.contains_key(node)));
        let (end, chain) = ends.iter().map(|end| (*end, &chains[end])).max_by_key(|(_, chain)| chain.scores.len())?;
        let [weights, values] = [0, 1].map(|at| &core[core[end].args[at]].ty.shape);
        let (batch, matrix) = weights.split_at(weights.len() - 2);
        let extents = [batch.iter().product(), matrix[0].clone(), matrix[1].clone()];
        let blind = if let Kind::Attention(blind) = core[end].kind { Some(blind) } else { None };
        Some(Problem { end, ends, chain, core, extents, width: values.last()?.as_constant()? as u32, blind })
    }

    /// The index of the weight at [`PART`], [`ROW`] and [`INNER`].
    fn point(&self) -> Vec<Size> {
        matrix_index(&self.core[self.core[self.end].args[0]].ty.shape, [ROW, INNER])
    }

    /// For each score: the operand whose rows stay with a block, the one whose rows stream past, and their length.
    fn scores(&self) -> impl Iterator<Item = ([Operand; 2], &'a Size)> {
        let (core, point, [_, m, n]) = (self.core, self.point(), &self.extents);
        self.chain.scores.iter().map(move |(score, index)| {
            let (args, (outer, within)) = (&core[*score].args, index.split_at(index.len() - 2));
            let depth = &core[args[0]].ty.shape[outer.len() + 1];
            let operand = |side: usize, height: &Size| {
                let mut within = [Size::index(ROW, height), Size::index(COLUMN, depth)];
                within.rotate_left(side);
                (args[side], [outer, &within].concat())
            };
            let side = usize::from(*within != point[point.len() - 2..]);
            ([operand(side, m), operand(1 - side, n)], depth)
        })
    }

    fn values(&self, end: NodeId) -> Operand {
        let values = self.core[end].args[1];
        (values, matrix_index(&self.core[values].ty.shape, [ROW, COLUMN]))
    }

    /// What the sums are kept in.
    fn element(&self) -> DType {
        self.core[self.core[self.end].args[1]].ty.dtype.computed_as()
    }

    /// The weight for each end, or for a softmax its logit, given each score in the template's `scoresN[at]`.
    fn weights(&self, builder: &mut Builder<'_>) -> Vec<ValueId> {
        for (at, (score, index)) in self.chain.scores.iter().enumerate() {
            builder.lowering.provide(*score, index.clone(), format!("scores{at}[at]"));
        }
        self.ends.iter().map(|&end| builder.lowering.read(self.core[end].args[0], &self.point())).collect()
    }

    /// The numbers of blocks that may share the keys of `rows` rows. A few queries with many keys, as in decoding from a
    /// cache, would otherwise leave most of the GPU idle.
    fn splits(&self, job: Job<'_>, rows: u32) -> impl Iterator<Item = u32> {
        let [batch, m, n] = self.extents.each_ref().map(|size| job.costs.count(size));
        let blocks = batch * (m / f64::from(rows)).ceil();
        let most = (f64::from(job.costs.target.multiprocessors) / blocks).min(n / MIN_SHARE);
        let may_split = self.blind.is_some() && n >= MIN_SHARED;
        [16, 8, 4].into_iter().filter(move |&splits| f64::from(splits) <= most && may_split)
    }

    /// How many adjacent results are finished together, unless a kernel has whole vectors of them.
    fn vector_width(&self) -> u32 {
        2 - self.width % 2
    }

    /// What a template needs to finish its rows, and the task that does so if `splits` blocks share each. It has
    /// `vector_width` adjacent results at a time, and its logits have yet to be multiplied by `factor`.
    fn ending(
        &self,
        builder: &mut Builder<'_>,
        splits: u32,
        vector_width: u32,
        factor: f64,
    ) -> (Arguments, Option<Task>) {
        let ([batch, m, n], width) = (&self.extents, self.width);
        let shared = fills! {
            splits, batch, m, n, width,
            factor: format!("{:?}f", factor as f32),
            unit: format!("{:?}f", (factor * std::f64::consts::LOG2_E) as f32),
            softmax: self.blind.is_some(),
            blind_is_zero: self.blind == Some(MaskedRow::Zero),
        };
        if splits == 1 {
            return ([shared, self.results(builder, vector_width)].concat(), None);
        }
        // For each row and split: the weighted values, the greatest score and the sum of the weights.
        let ty = Type { dtype: DType::F32, shape: [batch * m * (splits * (width + 2))].into() };
        let (place, mut joiner) = (Place::Scratch(self.end, 0), builder.restarted());
        let fills =
            [shared.clone(), fills! { partials: joiner.reads(place, &ty) }, self.results(&mut joiner, 2)].concat();
        let elements = batch * m * width;
        let (skeleton, blocks) =
            (Instance::new("attention/combine", fills), elements.ceil_div(&(2 * JOINING_THREADS).into()));
        let joining = joiner.finish(Skeleton::Instance(skeleton), blocks, JOINING_THREADS, &elements);
        builder.lowering.computed.insert(self.end);
        ([shared, fills! { partials: builder.writes(place, &ty) }].concat(), Some(joining))
    }

    /// The work on the `vector_width` results in a `column`, and on the logarithm of a row's sum.
    fn results(&self, builder: &mut Builder<'_>, vector_width: u32) -> Arguments {
        let ([batch, m, _], width, element) = (&self.extents, self.width, self.element());
        builder.products =
            (0..self.ends.len()).map(|at| builder.variable(format!("product{at}[element]"), element)).collect();
        let column = Size::index(COLUMN, &(width / vector_width).into()) * vector_width
            + Size::index(ELEMENT, &vector_width.into());
        let row = Size::index(PART, batch) * m + Size::index(ROW, m);
        let (mut epilogue, mut log_sum, position) = (Slot::new(vector_width), Slot::new(1), &row * width + column);
        for member in &builder.job.fusion.members {
            match self.core[member.node].kind {
                Kind::Attention(_) => drop(builder.lowering.computed.insert(member.node)),
                Kind::TupleElement(1, _) => {
                    let value = builder.variable("log_sum", element);
                    log_sum.stores.extend(builder.define(member.node, value, row.clone()));
                }
                _ => epilogue.stores.extend(builder.member(member, &position, &Size::ZERO)),
            }
        }
        fills! { epilogue, log_sum }
    }

    /// The task that launches the chain's own kernel.
    fn task(&self, builder: Builder<'_>, filled: Instance, blocks: Size, threads: u32) -> Task {
        let weights: Size = self.extents.iter().product();
        let mut task = builder.finish(Skeleton::Instance(filled), blocks, threads, &weights);
        let terms = self.scores().fold(Size::from(self.width) * self.ends.len(), |terms, (_, depth)| terms + depth);
        task.flops = task.flops + weights * terms * 2;
        task
    }
}
