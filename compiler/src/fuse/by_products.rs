//! By-products: sums that a matmul can make on its way, of data that it has on the chip anyway.
//!
//! Each keeps a fusion of its own, right after the matmul's. That is launched only if the matmul's kernel has not written its sums.

use std::collections::BTreeMap;

use super::{Fusion, FusionKind, Roots};
use crate::dtype::DType;
use crate::ir::{Casts, Core, Element, Kind, NodeId};
use crate::patterns::{COLUMN, ROW, WARP_ROWS};
use crate::scalar::Reducer;
use crate::size::{Shape, Size};

/// A smaller operand is summed in about the time of a launch, which what follows the sum can share.
const MIN_OPERAND_BYTES: f64 = 4e6;

/// How a sum of halves belongs to a matmul.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum ByProduct {
    /// It adds up the left or the right operand along the inner axis, as the gradient of a bias does that of its weight.
    OperandSum {
        /// The operand's position.
        side: usize,
    },
    /// It adds up a function of a result of the epilogue over each warp's rows, as a batch norm's statistics do.
    WarpSum,
}

/// By matmul, its by-products.
pub type ByProducts = BTreeMap<NodeId, Vec<(NodeId, ByProduct)>>;

impl ByProduct {
    /// The matmul of which the one root of `fusion` is a by-product. `readers` has the roots that read each node.
    pub(super) fn of(
        roots: &Roots<'_>,
        fusion: &Fusion,
        readers: &BTreeMap<NodeId, Vec<NodeId>>,
    ) -> Option<(NodeId, ByProduct)> {
        let Roots { core, costs, .. } = *roots;
        let sum = &core[fusion.members[0].node];
        let (access, true) = (fusion.accesses.first()?, fusion.accesses.len() == 1) else { return None };
        let (read, offset) = (access.node, access.offset.as_ref()?);
        let is_sum = fusion.kind == FusionKind::Reduction && matches!(sum.kind, Kind::Reduce(Reducer::Sum, _));
        (is_sum && sum.ty.dtype.computed_as() == DType::F32 && core[read].ty.dtype.is_half()).then_some(())?;
        let is_plain_matmul = |id: &NodeId| core[*id].kind.is_matmul() && !roots.flash_attentions.0.contains_key(id);
        let (row, column) = (Size::index(ROW, &fusion.domain.rows), Size::index(COLUMN, &fusion.domain.columns));

        if fusion.domain.columns == i64::from(WARP_ROWS) {
            let matmul = matmul_before(core, read).filter(is_plain_matmul)?;
            let (n, outer) = core[matmul].ty.shape.split_last()?;
            let warps = outer.last()?.exact_div(&WARP_ROWS.into())? * outer[..outer.len() - 1].iter().product::<Size>();
            let (warp, place) = row.div_mod(n);
            let position = Shape::from([warps, WARP_ROWS.into(), n.clone()]).flatten(&[warp, column, place]);
            let is_whole = core[read].ty.shape.elements() == &fusion.domain.rows * WARP_ROWS;
            return (is_whole && sum.ty.dtype == DType::F32 && *offset == position)
                .then_some((matmul, ByProduct::WarpSum));
        }

        let is_large = costs.bytes(core[read].ty.dtype, &core[read].ty.shape.elements()) >= MIN_OPERAND_BYTES;
        let is_unchanged = core.layers(sum.args[0], Casts::Widening).any(|layer| layer == read);
        (is_large && is_unchanged && costs.target.has_tensor_cores()).then_some(())?;
        let sums_operand = |matmul: NodeId, side: usize| {
            let node = core[matmul].args[side];
            let (mut index, mut extents) =
                (vec![row.clone(), column.clone()], [&fusion.domain.rows, &fusion.domain.columns]);
            index.rotate_left(side);
            extents.rotate_left(side);
            core[node].ty.shape.iter().eq(extents) && {
                let stored = core.peel(Element { node, index }, Casts::None);
                stored.node == read && core[read].ty.shape.flatten(&stored.index) == *offset
            }
        };
        let mut operands = readers[&read].iter().copied().filter(is_plain_matmul).flat_map(|it| [(it, 0), (it, 1)]);
        let (matmul, side) = operands.find(|&(matmul, side)| sums_operand(matmul, side))?;
        Some((matmul, ByProduct::OperandSum { side }))
    }
}

/// The matmul that `node` is, or is a map of, in the same order.
fn matmul_before(core: &Core, node: NodeId) -> Option<NodeId> {
    let towards_matmul = |&id: &NodeId| match &core[id].kind {
        Kind::Map(_) => core[id].args.first().copied(),
        Kind::View(view) => Some(core[id].args[0]).filter(|&viewed| view.is_reshape_of(&core[viewed].ty.shape)),
        _ => None,
    };
    std::iter::successors(Some(node), towards_matmul).find(|&id| core[id].kind.is_matmul())
}
