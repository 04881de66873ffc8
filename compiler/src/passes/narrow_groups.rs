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
    // The bias is added to the sums as they lie, before they are rounded.
    let matmul_of = |id: NodeId| match (&core[id].kind, &core[id].args[..]) {
        (Kind::Map(Func::Add), &[matmul, _]) if core[matmul].origin == core[id].origin => matmul,
        _ => id,
    };
    graph.replace(
        |id| narrow.get_key_value(&matmul_of(id)),
        |builder, site, (&matmul, axes)| {
            let Some(mut sums) = axes.add_sum(builder, core, matmul, site.moved)? else {
                return builder.add(site.node.kind.clone(), &site.args);
            };
            if !site.node.kind.is_matmul() {
                let bias = builder.view(site.args[1], View::new(axes.result(), |index| axes.in_result(&index)))?;
                let bias = builder.cast(bias, DType::F32)?;
                sums = builder.map(Func::Add, &[sums, bias])?;
            }
            axes.add_matrices(builder, sums, site.node.ty.dtype)
        },
    )
}

/// Whether so many `groups`, each with these channels, are better not multiplied as matrices.
pub fn is_narrow(groups: &Size, inputs: &Size, outputs: &Size) -> bool {
    let [groups, inputs, outputs] = [groups, inputs, outputs].map(Size::as_constant);
    groups >= Some(MIN_GROUPS)
        && inputs.is_some_and(|it| it <= MAX_INPUTS)
        && outputs.is_some_and(|it| it <= MAX_OUTPUTS)
}

impl Axes {
    /// Those of `id`, if it is a convolution with narrow groups.
    fn of(graph: &Graph<'_>, id: NodeId) -> Option<Axes> {
        let core = &graph.core;
        let (Kind::Matmul(dtype), [groups, _, outputs]) = (&core[id].kind, &core[id].ty.shape[..]) else { return None };
        (is_narrow(groups, &Size::ONE, outputs) && dtype.computed_as() == DType::F32).then_some(())?;
        let convolution = Convolution::of(core, core[id].args[0], |_| true, graph.costs)?;
        let inputs = &convolution.channels.extent;
        is_narrow(groups, inputs, outputs).then_some(())?;
        Some(Axes {
            rows: [&convolution.batch.extent]
                .into_iter()
                .chain(convolution.axes.iter().map(|axis| &axis.windows))
                .collect(),
            groups: groups.clone(),
            outputs: outputs.clone(),
            terms: convolution.axes.iter().map(|axis| &axis.taps).chain([inputs]).collect(),
        })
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

    /// The sums of the `matmul` of the `old` graph, whose nodes have `moved`, if the direct kernel takes them.
    fn add_sum(&self, b: &mut Builder<'_>, old: &Core, matmul: NodeId, moved: &[NodeId]) -> Result<Option<NodeId>> {
        let rank = self.result().len();
        let shape: Shape = self.result().iter().chain(self.terms.iter()).collect();
        let index = shape.indices();
        let element = [self.in_result(&index), vec![self.terms.flatten(&index[rank..])]].concat();
        let mut factor = |operand: NodeId, axes: [usize; 3]| {
            let apart = View::new(shape.clone(), |_| axes.map(|axis| element[axis].clone()).into());
            // The windows get their axes back before they merge with the view that another narrow convolution has become.
            let viewed = match &old[operand].kind {
                Kind::View(view) if let Some(view) = apart.after(view) => {
                    b.view(moved[old[operand].args[0].index()], view)?
                }
                _ => b.view(moved[operand.index()], apart)?,
            };
            b.cast(viewed, DType::F32)
        };
        let factors = [factor(old[matmul].args[0], [0, 1, 3])?, factor(old[matmul].args[1], [0, 3, 2])?];
        let products = b.map(Func::Mul, &factors)?;
        let sum = b.reduce(Reducer::Sum, products, rank..shape.len())?;
        Ok(DirectConvolution::of(b.core, &b.core.users_for(&[sum]), sum).map(|_| sum))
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
