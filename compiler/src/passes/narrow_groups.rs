//! Narrow groups: a grouped convolution with a few channels to a group becomes a sum of products.
//!
//! As a batch of matmuls, 32 groups of 4 channels would each fill a sixteenth of a tile. Merging them into one matmul with
//! zeros would spread a NaN to the other groups. So they get the form of a
//! [direct convolution](crate::patterns::DirectConvolution), whose result has its channels last.

use std::collections::HashMap;

use super::Graph;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Builder, Core, Kind, NodeId, View};
use crate::patterns::{Convolution, DirectConvolution};
use crate::scalar::{Func, Reducer};
use crate::size::{Shape, Size};

const MIN_GROUPS: i64 = 4;
/// From more channels to a group on, the tensor cores are quicker even with tiles half empty.
const MAX_INPUTS: i64 = 16;
const MAX_OUTPUTS: i64 = 32;

/// The axes of a convolution's matmuls `[groups, rows, terms] @ [groups, terms, outputs]`, taken apart.
struct Axes {
    /// `[batch, positions..]`.
    rows: Shape,
    groups: Size,
    outputs: Size,
    /// `[taps.., inputs]`.
    terms: Shape,
}

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let narrow: HashMap<_, _> = core.ids().filter_map(|id| Some((id, Axes::of(graph, id)?))).collect();
    if narrow.is_empty() {
        return Ok(None);
    }
    let mut sums = HashMap::new();
    let direct = core.transform_by_id(|new, id, args| {
        let node = &core[id];
        let mut builder = new.builder(node.origin);
        if let Some(axes) = narrow.get(&id) {
            let sum = axes.add_sum(&mut builder, args[0], args[1])?;
            sums.insert(id, sum);
            return axes.add_matrices(&mut builder, sum, node.ty.dtype);
        }
        // The bias is added to the sums as they lie, before they are rounded.
        if node.kind == Kind::Map(Func::Add)
            && let Some(axes) = narrow.get(&node.args[0]).filter(|_| core[node.args[0]].origin == node.origin)
        {
            let bias = builder.view(args[1], View::new(axes.result(), |index| axes.in_result(&index)))?;
            let bias = builder.cast(bias, DType::F32)?;
            let biased = builder.map(Func::Add, &[sums[&node.args[0]], bias])?;
            return axes.add_matrices(&mut builder, biased, node.ty.dtype);
        }
        builder.add(node.kind.clone(), args)
    });
    direct.map(Some)
}

/// Whether so many `groups`, each with these channels, are better not multiplied as matrices.
pub fn is_narrow(groups: &Size, inputs: &Size, outputs: &Size) -> bool {
    let [groups, inputs, outputs] = [groups, inputs, outputs].map(Size::as_constant);
    groups >= Some(MIN_GROUPS)
        && inputs.is_some_and(|it| it <= MAX_INPUTS)
        && outputs.is_some_and(|it| it <= MAX_OUTPUTS)
}

impl Axes {
    /// Those of `id`, if it is a convolution with narrow groups that the direct kernel takes.
    fn of(graph: &Graph<'_>, id: NodeId) -> Option<Axes> {
        let core = &graph.core;
        let (Kind::Matmul(dtype), [groups, _, outputs]) = (&core[id].kind, &core[id].ty.shape[..]) else { return None };
        (is_narrow(groups, &Size::ONE, outputs) && dtype.computed_as() == DType::F32).then_some(())?;
        let convolution = Convolution::of(core, core[id].args[0], |_| true, graph.costs)?;
        let inputs = &convolution.channels.extent;
        is_narrow(groups, inputs, outputs).then_some(())?;
        let axes = Axes {
            rows: [&convolution.batch.extent]
                .into_iter()
                .chain(convolution.axes.iter().map(|axis| &axis.windows))
                .collect(),
            groups: groups.clone(),
            outputs: outputs.clone(),
            terms: convolution.axes.iter().map(|axis| &axis.taps).chain([inputs]).collect(),
        };
        axes.suits_the_kernel(core, id).is_ok_and(|suits| suits).then_some(axes)
    }

    /// Tries the sum out on stand-ins for the tensors that the operands of `matmul` view.
    fn suits_the_kernel(&self, core: &Core, matmul: NodeId) -> Result<bool> {
        let mut trial = Core::default();
        let mut builder = trial.builder(core[matmul].origin);
        let mut stand_in = |position: usize| {
            let operand = &core[core[matmul].args[position]];
            let Kind::View(view) = &operand.kind else {
                return builder.add(Kind::Parameter(position, operand.ty.clone()), &[]);
            };
            let viewed = builder.add(Kind::Parameter(position, core[operand.args[0]].ty.clone()), &[])?;
            builder.view(viewed, view.clone())
        };
        let [windows, filters] = [stand_in(0)?, stand_in(1)?];
        let sum = self.add_sum(&mut builder, windows, filters)?;
        Ok(DirectConvolution::of(&trial, &trial.users_for(&[sum]), sum).is_some())
    }

    /// `[batch, positions.., groups, outputs]`.
    fn result(&self) -> Shape {
        self.rows.iter().chain([&self.groups, &self.outputs]).collect()
    }

    /// The index into the matmuls' result of the element at `index`, which starts with one into [`Axes::result`].
    fn in_result(&self, index: &[Size]) -> Vec<Size> {
        let (row, channel) = index.split_at(self.rows.len());
        vec![channel[0].clone(), self.rows.flatten(row), channel[1].clone()]
    }

    fn add_sum(&self, builder: &mut Builder<'_>, windows: NodeId, filters: NodeId) -> Result<NodeId> {
        let rank = self.result().len();
        let shape: Shape = self.result().iter().chain(self.terms.iter()).collect();
        let index = shape.indices();
        let element = [self.in_result(&index), vec![self.terms.flatten(&index[rank..])]].concat();
        let mut factor = |operand: NodeId, axes: [usize; 3]| {
            let viewed =
                builder.view(operand, View::new(shape.clone(), |_| axes.map(|axis| element[axis].clone()).into()))?;
            builder.cast(viewed, DType::F32)
        };
        let factors = [factor(windows, [0, 1, 3])?, factor(filters, [0, 3, 2])?];
        let products = builder.map(Func::Mul, &factors)?;
        builder.reduce(Reducer::Sum, products, rank..shape.len())
    }

    /// `sums` in `dtype`, and in the shape of the matmuls' result.
    fn add_matrices(&self, builder: &mut Builder<'_>, sums: NodeId, dtype: DType) -> Result<NodeId> {
        let rounded = builder.cast(sums, dtype)?;
        let shape = Shape::from([self.groups.clone(), self.rows.elements(), self.outputs.clone()]);
        let matrices = View::new(shape, |index| {
            [self.rows.unflatten(&index[1]), vec![index[0].clone(), index[2].clone()]].concat()
        });
        builder.view(rounded, matrices)
    }
}
