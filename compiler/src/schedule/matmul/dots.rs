//! What the kernels for products on the tensor cores have in common: their operands.

use crate::cost::{Costs, SKINNY_ROWS};
use crate::dtype::DType;
use crate::ir::{Kind, NodeId};
use crate::patterns::half_of;
use crate::schedule::matmul::simt::Problem;
use crate::schedule::matmul::tiles::Stack;
use crate::schedule::{Builder, COLUMN, PART, ROW};
use crate::size::{Shape, Size};

/// Samples of the four ranges of symbolic rows, each of which ends at its greatest. The first of each is typical.
const RANGES: [&[f64]; 4] =
    [&[SKINNY_ROWS], &[128.0, 64.0, 256.0], &[640.0, 384.0, 1024.0, 1536.0], &[8192.0, 2048.0, 3072.0, 5120.0]];

/// The products of a fusion, which share their left operand, if the tensor cores can compute them.
pub struct Dots {
    /// The type of the operands: a half, or `F32` for TF32.
    pub dtype: DType,
    pub nodes: Vec<NodeId>,
    /// `[batch, m, n, k]`.
    pub extents: [Size; 4],
}

/// One operand of one product.
#[derive(Clone, Copy)]
pub struct Operand {
    pub node: NodeId,
    pub is_right: bool,
}

impl Dots {
    pub fn of(builder: &Builder<'_>) -> Option<Dots> {
        let (job, core) = (builder.job, builder.core());
        let members = job.fusion.members.iter().map(|member| member.node);
        let nodes: Vec<_> = members.filter(|&node| core[node].kind == Kind::Matmul).collect();
        let mut halves = nodes.iter().flat_map(|&dot| &core[dot].args).map(|&operand| half_of(core, operand));
        let half =
            halves.next()?.filter(|&first| job.costs.target.has_tensor_cores() && halves.all(|it| it == Some(first)));
        let dtype = half.or(Some(core[nodes[0]].ty.dtype).filter(|&it| it == DType::F32 && job.costs.allows_tf32()))?;
        Some(Dots { dtype, nodes, extents: Problem::of(job).extents.map(|size| builder.lowering.size(&size)) })
    }

    /// The left operand, and then each right one.
    pub fn operands(&self, builder: &Builder<'_>) -> Vec<Operand> {
        let arg = |dot: NodeId, side: usize| Operand { node: builder.core()[dot].args[side], is_right: side == 1 };
        [arg(self.nodes[0], 0)].into_iter().chain(self.nodes.iter().map(|&dot| arg(dot, 1))).collect()
    }

    /// The matrices, the lines and their length. The lines run along the inner axis unless they are `turned`.
    pub fn lines(&self, operand: Operand, turned: bool) -> [Size; 3] {
        let [batch, m, n, k] = self.extents.clone();
        let outer = if operand.is_right { n } else { m };
        if turned { [batch, k, outer] } else { [batch, outer, k] }
    }

    /// The index into `operand` at `PART`, line `ROW`, and `along` that line.
    pub fn index(&self, builder: &Builder<'_>, operand: Operand, turned: bool, along: Size) -> Vec<Size> {
        let ([batch, lines, _], shape) = (self.lines(operand, turned), builder.lowering.shape(operand.node));
        let outer: Shape = shape[..shape.len() - 2].iter().collect();
        let mut within = [Size::index(ROW, &lines), along];
        within.rotate_left(usize::from(turned != operand.is_right));
        outer.unflatten(&Size::index(PART, &batch)).into_iter().chain(within).collect()
    }

    pub fn stack(&self, builder: &Builder<'_>, operand: Operand, turned: bool) -> Option<Stack> {
        let extents = self.lines(operand, turned);
        let index = self.index(builder, operand, turned, Size::index(COLUMN, &extents[2]));
        Stack::find(builder.restarted(), (operand.node, &index), self.dtype, &extents)
    }

    /// The extents that a kernel is chosen by. Symbolic rows count as one of four numbers, so there are no more variants.
    pub fn typical(&self, costs: Costs<'_>) -> [f64; 4] {
        let [batch, m, n, k] = self.extents.each_ref().map(|size| costs.count(size));
        [batch, self.range(m).map_or(m, |rows| rows[0]), n, k]
    }

    /// The numbers of rows at which that kernel should do well.
    pub fn likely_rows(&self, costs: Costs<'_>) -> Vec<f64> {
        let m = costs.count(&self.extents[1]);
        self.range(m).map_or(vec![m], <[f64]>::to_vec)
    }

    fn range(&self, m: f64) -> Option<&'static [f64]> {
        let range = RANGES.into_iter().find(|rows| rows.iter().any(|&most| m <= most));
        (!self.extents[1].symbols().is_empty()).then_some(range.unwrap_or(RANGES[3]))
    }

    pub fn flops(&self) -> Size {
        self.extents.iter().product::<Size>() * (2 * self.nodes.len())
    }
}
