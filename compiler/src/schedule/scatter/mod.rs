//! Schedules scatters.
//!
//! The last axes, along which the indices do not change, make the elements into *rows* and the result into *bins* of
//! the same width. Each row goes to one bin, in one of three ways:
//! - few bins are kept on chip, a set for each thread;
//! - wide rows are grouped by bin, so that each bin is summed by its owner and written once;
//! - other rows go straight to a copy of the base, through atomics unless they are assigned.

mod grouped;
mod walk;

use super::lines::{Lanes, Steps, each_lane};
use super::{Builder, Job, ROW, Slot, Task};
use crate::dtype::DType;
use crate::ir::{Kind, NodeId, Pick, Type};
use crate::lower::Place;
use crate::scalar::{Expr, Func, Reducer, Scalar, ValueId};
use crate::size::{Shape, Size, Var};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Variant {
    Direct(walk::Tiling),
    Private(Reducer, walk::Private),
    Grouped(Reducer, grouped::Variant),
}

pub fn choose(job: Job<'_>) -> Variant {
    let problem = &Problem::of(job);
    let [rows, bins, width] = [&problem.rows, &problem.bins, &problem.width].map(|it| job.costs.count(&it.elements()));
    let direct = |vector_width| Variant::Direct(walk::Tiling::new(job, problem, vector_width));
    let grouped = |reducer| Variant::Grouped(reducer, grouped::choose(job, problem));
    match problem.reducer {
        _ if rows * width == 0.0 => direct(1),
        // Every index is then a fault, and only a kernel that writes something is launched to report it.
        _ if bins == 0.0 => grouped(Reducer::Max),
        None => direct(problem.most_lanes()),
        Some(reducer) => {
            let rounds = problem.ty.dtype.is_float() && matches!(reducer, Reducer::Sum | Reducer::Prod);
            let needs_order = rounds && (reducer != Reducer::Sum || job.costs.options.deterministic);
            match walk::Private::choose(job, problem) {
                Some(private) => Variant::Private(reducer, private),
                None if needs_order || grouped::is_quicker(job, problem) => grouped(reducer),
                None => direct(1),
            }
        }
    }
}

pub fn build(builder: Builder<'_>, variant: &Variant) -> Vec<Task> {
    let (problem, mut steps) = (Problem::of(builder.job), Steps::new(builder));
    match variant {
        Variant::Direct(tiling) => walk::build_direct(&mut steps, &problem, tiling),
        Variant::Private(reducer, private) => private.build(&mut steps, &problem, *reducer),
        Variant::Grouped(reducer, grouped) => grouped.build(&mut steps, &problem, *reducer),
    }
    steps.tasks
}

/// A scatter as rows and bins.
pub struct Problem<'a> {
    id: NodeId,
    ty: &'a Type,
    reducer: Option<Reducer>,
    base: NodeId,
    elements: NodeId,
    indices: &'a [NodeId],
    /// One for each axis of `bins`.
    picks: &'a [Pick],
    rows: Shape,
    bins: Shape,
    width: Shape,
}

impl<'a> Problem<'a> {
    fn of(job: Job<'a>) -> Problem<'a> {
        let (id, node) = job.head();
        let Kind::Scatter(reducer, ref picks) = node.kind else { unreachable!("the fusion is a scatter's") };
        let (shape, indices) = (&job.fused.core[node.args[1]].ty.shape, &node.args[2..]);
        let mut lowering = job.fused.lowering(job.fusion);
        indices.iter().for_each(|&index| _ = lowering.read(index, &shape.indices()));
        let is_carried = |&(pick, axis): &(&Pick, usize)| {
            *pick == Pick::Axis(axis)
                && picks.iter().filter(|&other| other == pick).count() == 1
                && !lowering.body.iter().flat_map(|(_, value)| value.expr.sizes()).any(|size| size.uses(Var::new(axis)))
        };
        let carried = picks.iter().rev().zip((0..shape.len()).rev()).take_while(is_carried).count();
        let ((rows, width), picks) = (shape.split_at(shape.len() - carried), &picks[..picks.len() - carried]);
        let [rows, bins, width] = [rows, &node.ty.shape[..picks.len()], width].map(|axes| axes.iter().collect());
        Problem {
            id,
            ty: &node.ty,
            reducer,
            base: node.args[0],
            elements: node.args[1],
            indices,
            picks,
            rows,
            bins,
            width,
        }
    }

    fn most_lanes(&self) -> u32 {
        (16 / self.ty.dtype.bytes() as u32).min(8)
    }

    /// The vectors in a row, and the index within it of an arbitrary column and lane.
    fn columns(&self, builder: &Builder<'_>, vector_width: &Lanes) -> (Size, Vec<Size>) {
        let width: Shape = self.width.iter().map(|size| builder.lowering.size(size)).collect();
        let (columns, column) = vector_width.split(&width.elements());
        (columns, width.unflatten(&column))
    }

    /// The statements that read a vector of an arbitrary [`ROW`] into `elements[item]`.
    fn read(&self, builder: &mut Builder<'_>, vector_width: &Lanes) -> Slot {
        let row = self.rows.unflatten(&Size::index(ROW, &self.rows.elements()));
        let index = [row, self.columns(builder, vector_width).1].concat();
        Slot::new(vector_width.count)
            .assign(each_lane("elements", vector_width.count), builder.lowering.read(self.elements, &index))
    }

    /// The statements that store the element at `index` of the result, which is the base's combined with `total`.
    fn write(
        &self,
        builder: &mut Builder<'_>,
        reducer: Reducer,
        index: &[Size],
        total: ValueId,
        vector_width: u32,
    ) -> Slot {
        let base = builder.lowering.read(self.base, index);
        let both = builder.lowering.body.add(Expr::Apply(reducer.func(), vec![base, total]), self.ty.dtype);
        let offset = builder.lowering.shape(self.id).flatten(index);
        Slot::new(vector_width).store([builder.store(Place::Node(self.id), self.ty, offset, both)])
    }

    /// The statements that report the index of [`ROW`] that is out of range, and set `faulty` to -1.
    fn blame(&self, builder: &mut Builder<'_>) -> Slot {
        Slot::new(1).assign("faulty", self.bin(builder, &Size::index(ROW, &self.rows.elements()), true))
    }

    /// The bin of `row`, or -1 if an index is out of range. Unless that `is_reported`, no branch is taken.
    fn bin(&self, builder: &mut Builder<'_>, row: &Size, is_reported: bool) -> ValueId {
        let index = [self.rows.unflatten(row), vec![Size::ZERO; self.width.len()]].concat();
        let (origin, lowering) = (builder.core()[self.id].origin, &mut builder.lowering);
        let [zero, nowhere] = [0, -1].map(|it| lowering.body.add(Expr::Const(Scalar::new(DType::I64, it)), DType::I64));
        let (mut indices, mut bin, mut conditions) = (self.indices.iter(), Vec::new(), Vec::new());
        for (pick, size) in self.picks.iter().zip(self.bins.iter()) {
            if let Pick::Axis(axis) = pick {
                bin.push(index[*axis].clone());
                continue;
            }
            let given = lowering.read(*indices.next().expect("one index for each pick"), &index);
            let origin = is_reported.then(|| lowering.blame(origin));
            let mut add = |expr, dtype| lowering.body.add(expr, dtype);
            let end = add(Expr::Index(size.clone()), DType::I64);
            let wrapped = if let Some(origin) = origin {
                add(Expr::Checked { index: given, size: size.clone(), guard: None, origin }, DType::I64)
            } else {
                let is_negative = add(Expr::Apply(Func::Lt, vec![given, zero]), DType::Bool);
                let from_end = add(Expr::Apply(Func::Add, vec![given, end]), DType::I64);
                add(Expr::Apply(Func::Select, vec![is_negative, from_end, given]), DType::I64)
            };
            let unsigned = [wrapped, end].map(|it| add(Expr::Apply(Func::Cast(DType::U64), vec![it]), DType::U64));
            conditions.push(add(Expr::Apply(Func::Lt, unsigned.into()), DType::Bool));
            bin.push(Size::index(wrapped.as_var(), size));
        }
        let flat = lowering.body.add(Expr::Index(self.bins.flatten(&bin)), DType::I64);
        let guard = |bin, holds| lowering.body.add(Expr::Apply(Func::Select, vec![holds, bin, nowhere]), DType::I64);
        conditions.into_iter().fold(flat, guard)
    }
}
