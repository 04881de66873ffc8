//! Schedules the portable matrix product, which takes any dtype, any view of its operands and any epilogue.

use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId};
use crate::schedule::analysis::runs_along;
use crate::schedule::matmul::split_k::Partials;
use crate::schedule::{Argument, Builder, COLUMN, INNER, Instance, Job, PART, ROW, Skeleton, Slot, Task, fills};
use crate::size::{Shape, Size};

/// The steps of the inner axis that are in shared memory at once. Warps that share it have half as many each.
const DEPTH: u32 = 16;
/// The fewest steps of the inner axis that are worth a block of their own.
const MIN_SHARE: f64 = 128.0;
/// Below this many flops a product's time is mostly latency.
const SMALL_FLOPS: f64 = 2.5e8;

/// The product of a fusion, and its extents.
pub struct Problem {
    pub node: NodeId,
    /// `[batch, m, n, k]`.
    pub extents: [Size; 4],
    batch_shape: Shape,
}

impl Problem {
    pub fn of(job: Job<'_>) -> Problem {
        let core = &job.fused.core;
        let mut members = job.fusion.members.iter().map(|member| member.node);
        let node = members.find(|&node| core[node].kind == Kind::Matmul).expect("a product fusion has a product");
        let (result, left) = (&core[node].ty.shape, &core[core[node].args[0]].ty.shape);
        let (batch, matrix) = result.split_at(result.len() - 2);
        let batch_shape: Shape = batch.iter().collect();
        let extents = [batch_shape.elements(), matrix[0].clone(), matrix[1].clone(), left[left.len() - 1].clone()];
        Problem { node, extents, batch_shape }
    }

    pub fn flops(&self) -> Size {
        self.extents.iter().product::<Size>() * 2
    }

    /// The two operands, each with its index at an arbitrary [`PART`], [`ROW`], [`COLUMN`] and [`INNER`].
    pub fn operands(&self, core: &Core) -> [(NodeId, Vec<Size>); 2] {
        let [batch, row, column, inner] = self.point();
        let at = |a: &Size, b: &Size| [self.batch_shape.unflatten(&batch), vec![a.clone(), b.clone()]].concat();
        [(core[self.node].args[0], at(&row, &inner)), (core[self.node].args[1], at(&inner, &column))]
    }

    fn point(&self) -> [Size; 4] {
        std::array::from_fn(|at| Size::index([PART, ROW, COLUMN, INNER][at], &self.extents[at]))
    }

    fn blocks(&self, variant: &Variant) -> Size {
        let ([batch, m, n, _], [rows, columns]) = (&self.extents, variant.sides().map(Size::from));
        batch * m.ceil_div(&rows) * n.ceil_div(&columns) * variant.splits
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    /// The side of the square of results that a thread computes.
    square: u32,
    /// The warps that share the inner axis of a small tile, or 1 if a square of threads has a large one.
    slices: u32,
    /// The blocks that share it.
    splits: u32,
}

impl Variant {
    /// The threads down a tile and across it.
    fn grid(&self) -> [u32; 2] {
        if self.slices > 1 { [8, 4] } else { [16, 16] }
    }

    fn sides(&self) -> [u32; 2] {
        self.grid().map(|threads| threads * self.square)
    }
}

/// Whether this kernel is likely to be quicker than a library's and an epilogue after it.
pub fn is_small(job: Job<'_>) -> bool {
    let problem = Problem::of(job);
    let blocks = job.costs.count(&problem.blocks(&Variant { square: 4, slices: 16, splits: 1 }));
    job.fused.core[problem.node].ty.dtype == DType::F32
        && job.costs.count(&problem.flops()) < SMALL_FLOPS
        && blocks <= f64::from(job.costs.target.multiprocessors)
}

/// A larger tile reuses more of what it loads, but may idle the GPU. Then warps share the inner axis, and then blocks.
pub fn candidates(job: Job<'_>) -> Vec<Variant> {
    let (problem, multiprocessors) = (Problem::of(job), f64::from(job.costs.target.multiprocessors));
    let variant = |(square, slices)| Variant { square, slices, splits: 1 };
    let blocks = |tile| job.costs.count(&problem.blocks(&variant(tile)));
    let inner = job.costs.count(&problem.extents[3]);
    // Every warp's sums must fit in shared memory.
    let slices = if job.fused.core[problem.node].ty.dtype.bytes() > 4 { 8 } else { 16 };
    let [large, medium, small, tiny] = [(4, 1), (2, 1), (4, slices), (4, slices / 2)];
    let order = match () {
        _ if blocks(large) >= multiprocessors && blocks(medium) > blocks(large) => [large, medium, tiny],
        _ if inner < f64::from(4 * DEPTH) => [medium, large, tiny],
        _ if blocks(small) <= 2.0 * multiprocessors => [small, tiny, medium],
        _ => [tiny, medium, large],
    };
    let pays =
        |&splits: &u32| (blocks(small) / multiprocessors / 2.0).max(MIN_SHARE / inner) * f64::from(splits) <= 1.0;
    let split = [64, 16, 4].iter().copied().find(pays).filter(|_| inner >= 8.0 * MIN_SHARE);
    split.map(|splits| Variant { splits, ..variant(small) }).into_iter().chain(order.map(variant)).collect()
}

pub fn build(mut builder: Builder<'_>, variant: &Variant) -> Vec<Task> {
    let (&Variant { square, slices, splits }, [down, across]) = (variant, variant.grid());
    let problem = Problem::of(builder.job);
    let hints = builder.core().interface.hints();
    let names = [["a", "row", "top", "m"], ["b", "column", "left", "n"]];
    let operands = problem.operands(builder.core()).into_iter().zip(names).zip(variant.sides());
    let operands = operands.map(|(((node, index), names), side)| {
        let (value, [tile, axis, corner, extent]) = (builder.lowering.read(node, &index), names);
        let inner_is_fastest = runs_along(&builder.lowering.body[value].expr, INNER, &hints);
        fills! { tile, side, axis, corner, extent, inner_is_fastest, work: Slot::new(1).assign("element", value) }
    });
    let operands: Argument = operands.collect();
    let ([part, row, column, _], [batch, m, n, k]) = (problem.point(), &problem.extents);
    let (element, position) = (builder.core()[problem.node].ty.dtype.computed_as(), (part * m + row) * n + column);
    let partials = Partials::new(element, splits, batch * m * n);
    let epilogue = match &partials {
        None => Slot::new(1).store(builder.stores_at(&position)),
        Some(partials) => {
            let sum = builder.variable("product", element);
            builder.lowering.computed.insert(problem.node);
            Slot::new(1).store([partials.store(&mut builder, problem.node, &position, sum)])
        }
    };

    let (threads, depth) = (down * across * slices, DEPTH.max(DEPTH / 2 * slices));
    let fills = fills! { m, n, k, square, down, across, operands, epilogue, element, depth, slices, splits };
    let filled = Instance { pointwise: splits == 1, ..Instance::new("matmul/simt", fills) };
    let (summing, job) = (partials.map(|it| it.summing(builder.restarted(), &[problem.node])), builder.job);
    let blocks = problem.blocks(variant);
    builder.flops = problem.flops();
    let task = builder.finish(Skeleton::Instance(filled), blocks, threads, &job.fusion.domain.rows);
    [task].into_iter().chain(summing).collect()
}
