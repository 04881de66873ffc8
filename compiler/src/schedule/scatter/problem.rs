//! A scatter as rows and bins, and the template slots that every strategy needs.

use crate::dtype::DType::{Bool, I64, U64};
use crate::ir::{Kind, NodeId, Pick, Type};
use crate::lower::Place;
use crate::scalar::{Expr, Func, Reducer, Scalar, ValueId, Variable};
use crate::schedule::opaque::Vectorisation;
use crate::schedule::{Builder, Job, ROW, Slot};
use crate::size::{Shape, Size, Var};

/// The updates have the shape `[row_shape.., width_shape..]`, and the result `[bin_shape.., width_shape..]`.
pub struct ScatterProblem<'a> {
    pub node: NodeId,
    /// The type of the result.
    pub ty: &'a Type,
    /// How a row is combined with its bin. Without one it replaces the bin.
    pub reducer: Option<Reducer>,
    /// What the bins hold at first.
    pub base: NodeId,
    updates: NodeId,
    indices: &'a [NodeId],
    /// One for each axis of `bin_shape`.
    picks: &'a [Pick],
    row_shape: Shape,
    bin_shape: Shape,
    /// The last axes, which the updates and the result share and along which no index changes.
    width_shape: Shape,
}

/// What becomes of an index that is out of range, besides giving the bin -1.
#[derive(Clone, Copy)]
pub enum OutOfRange {
    /// Nothing, so the code has no branch.
    Ignore,
    /// It fails the run.
    Report,
}

impl<'a> ScatterProblem<'a> {
    pub fn of(job: Job<'a>) -> ScatterProblem<'a> {
        let (id, node) = job.head();
        let (Kind::Scatter(reducer, picks), [base, updates, indices @ ..]) = (&node.kind, &node.args[..]) else {
            unreachable!("the fusion is a scatter's")
        };
        let shape = &job.fused.core[*updates].ty.shape;

        // Lowering the indices shows which axes they really depend on, through any broadcasts.
        let mut lowering = job.fused.lowering(job.fusion);
        for &index in indices {
            lowering.read(index, &shape.indices());
        }
        let index_arithmetic: Vec<_> = lowering.body.iter().flat_map(|(_, value)| value.expr.sizes()).collect();
        let is_in_width = |&(pick, axis): &(&Pick, usize)| {
            *pick == Pick::Axis(axis)
                && picks.iter().filter(|&other| other == pick).count() == 1
                && !index_arithmetic.iter().any(|size| size.uses(Var::new(axis)))
        };
        let width_rank = picks.iter().rev().zip((0..shape.len()).rev()).take_while(is_in_width).count();

        let (row_axes, width_axes) = shape.split_at(shape.len() - width_rank);
        let bin_rank = picks.len() - width_rank;
        ScatterProblem {
            node: id,
            ty: &node.ty,
            reducer: *reducer,
            base: *base,
            updates: *updates,
            indices,
            picks: &picks[..bin_rank],
            row_shape: row_axes.iter().collect(),
            bin_shape: node.ty.shape[..bin_rank].iter().collect(),
            width_shape: width_axes.iter().collect(),
        }
    }

    pub fn rows(&self) -> Size {
        self.row_shape.elements()
    }

    pub fn bins(&self) -> Size {
        self.bin_shape.elements()
    }

    /// The elements in a row, and in a bin.
    pub fn width(&self) -> Size {
        self.width_shape.elements()
    }

    /// The vectors in a row, and in a bin.
    pub fn columns(&self, builder: &Builder<'_>, vectors: &Vectorisation) -> Size {
        vectors.columns(&self.lowered_width(builder).elements())
    }

    /// The index into the result of an arbitrary element of an arbitrary column of `bin`.
    pub fn result_index(&self, builder: &Builder<'_>, vectors: &Vectorisation, bin: &Size) -> Vec<Size> {
        [self.bin_shape.unflatten(bin), self.index_in_width(builder, vectors)].concat()
    }

    /// The slot that reads the vector at `row` and `column` of the updates into `updates[item]`.
    pub fn read_updates(&self, builder: &mut Builder<'_>, vectors: &Vectorisation) -> Slot {
        let row = self.row_shape.unflatten(&Size::index(ROW, &self.rows()));
        let index = [row, self.index_in_width(builder, vectors)].concat();
        let target = vectors.element_of(Variable::new("updates").at("item"));
        Slot::new(vectors.width).assign(target, builder.lowering.read(self.updates, &index))
    }

    /// The slot that combines the base at `index` with `total`, and stores that in the result.
    pub fn write_result(
        &self,
        builder: &mut Builder<'_>,
        reducer: Reducer,
        index: &[Size],
        total: Variable,
        vector_width: u32,
    ) -> Slot {
        let total = builder.variable(total, self.ty.dtype.computed_as());
        let base = builder.lowering.read(self.base, index);
        let combined = builder.lowering.body.add(Expr::Apply(reducer.func(), vec![base, total]), self.ty.dtype);
        let offset = builder.lowering.shape(self.node).flatten(index);
        Slot::new(vector_width).store([builder.store(Place::Node(self.node), self.ty, offset, combined)])
    }

    /// The slot that sets `target` to the bin of `row`.
    pub fn find_bin(&self, builder: &mut Builder<'_>, target: Variable, out_of_range: OutOfRange) -> Slot {
        Slot::new(1).assign(target, self.bin(builder, &Size::index(ROW, &self.rows()), out_of_range))
    }

    /// The bin of `row`, or -1 if one of its indices is out of range.
    pub fn bin(&self, builder: &mut Builder<'_>, row: &Size, out_of_range: OutOfRange) -> ValueId {
        let row_index = [self.row_shape.unflatten(row), vec![Size::ZERO; self.width_shape.len()]].concat();
        let origin = builder.core()[self.node].origin;
        let lowering = &mut builder.lowering;
        let zero = lowering.body.add(Expr::Const(Scalar::new(I64, 0)), I64);
        let no_bin = lowering.body.add(Expr::Const(Scalar::new(I64, -1)), I64);

        let mut indices = self.indices.iter();
        let mut bin_index = Vec::new();
        let mut range_checks = Vec::new();
        for (pick, size) in self.picks.iter().zip(self.bin_shape.iter()) {
            if let Pick::Axis(axis) = pick {
                bin_index.push(row_index[*axis].clone());
                continue;
            }
            let index = lowering.read(*indices.next().expect("one index for each pick"), &row_index);
            let end = lowering.body.add(Expr::Index(size.clone()), I64);
            // A negative index counts from the end.
            let wrapped = match out_of_range {
                OutOfRange::Report => {
                    Expr::Checked { index, size: size.clone(), guard: None, origin: lowering.blame(origin) }
                }
                OutOfRange::Ignore => {
                    let is_negative = lowering.body.add(Expr::Apply(Func::Lt, vec![index, zero]), Bool);
                    let from_end = lowering.body.add(Expr::Apply(Func::Add, vec![index, end]), I64);
                    Expr::Apply(Func::Select, vec![is_negative, from_end, index])
                }
            };
            let wrapped = lowering.body.add(wrapped, I64);
            // One unsigned comparison checks both ends of the range.
            let unsigned =
                [wrapped, end].map(|value| lowering.body.add(Expr::Apply(Func::Cast(U64), vec![value]), U64));
            range_checks.push(lowering.body.add(Expr::Apply(Func::Lt, unsigned.into()), Bool));
            bin_index.push(Size::index(wrapped.as_var(), size));
        }
        let bin = lowering.body.add(Expr::Index(self.bin_shape.flatten(&bin_index)), I64);
        let guard =
            |bin, is_in_range| lowering.body.add(Expr::Apply(Func::Select, vec![is_in_range, bin, no_bin]), I64);
        range_checks.into_iter().fold(bin, guard)
    }

    /// The index within a row of an arbitrary element of an arbitrary column.
    fn index_in_width(&self, builder: &Builder<'_>, vectors: &Vectorisation) -> Vec<Size> {
        let shape = self.lowered_width(builder);
        shape.unflatten(&vectors.position(&shape.elements()))
    }

    /// The shape of a row, spelled so that what `builder` knows of its sizes shows.
    fn lowered_width(&self, builder: &Builder<'_>) -> Shape {
        self.width_shape.iter().map(|size| builder.lowering.size(size)).collect()
    }
}
