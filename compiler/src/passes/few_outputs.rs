//! Few outputs (kn2row): a convolution with very few output channels multiplies each pixel once, for all its taps.
//!
//! A decoder's last layer, 3 by 3 from 128 channels to 3, would load every pixel nine times for a tile that is nearly
//! empty. It becomes a plain matmul of the pixels with 27 columns, one for each tap and output, and a sum of nine shifted
//! views of that.

use std::collections::HashMap;

use super::{Graph, Site};
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Builder, Core, Kind, NodeId, View};
use crate::patterns::{Convolution, ImageAxis, adds_bias, tensor_core_dtype};
use crate::scalar::{Func, Reducer};
use crate::size::{Shape, Size};

/// The products must take at most this share of the bytes of the windows, since they are written as well as read.
const MAX_SHARE: f64 = 0.2;
/// With fewer bytes of windows than the cache has this many times, the second launch costs more than it saves.
const MIN_CACHES: f64 = 0.5;

/// A convolution of a whole image, in one group.
struct FewOutputs {
    convolution: Convolution,
    axes: Vec<ImageAxis>,
}

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let found: HashMap<_, _> = core.ids().filter_map(|id| Some((id, FewOutputs::of(graph, id)?))).collect();
    let matmul_of =
        |id: NodeId| Some(if adds_bias(core, id) { core[id].args[0] } else { id }).filter(|it| found.contains_key(it));
    graph.replace(matmul_of, |builder, site, matmul| {
        let mut sums = found[&matmul].add_sums(builder, &site, core[matmul].args[1])?;
        // A bias is added before the sums are rounded.
        if !site.node.kind.is_matmul() {
            let bias = builder.cast(site.args[1], DType::F32)?;
            sums = builder.map(Func::Add, &[sums, bias])?;
        }
        builder.cast(sums, site.node.ty.dtype)
    })
}

impl FewOutputs {
    fn of(graph: &Graph<'_>, id: NodeId) -> Option<FewOutputs> {
        let Graph { core, costs, .. } = graph;
        let (Kind::Matmul(_), [_, outputs]) = (&core[id].kind, &core[id].ty.shape[..]) else { return None };
        let dtype = tensor_core_dtype(core, id, *costs)?;
        let window_bytes = costs.bytes(dtype, &core[core[id].args[0]].ty.shape.elements());
        (window_bytes >= MIN_CACHES * costs.target.cache_bytes as f64).then_some(())?;
        let convolution = Convolution::of(core, core[id].args[0], |_| true, *costs)?;
        let is_few = costs.bytes(DType::F32, outputs) <= MAX_SHARE * costs.bytes(dtype, &convolution.channels.extent);
        let stored = core[convolution.image].ty.shape.elements();
        let axes = convolution.packed(&stored, true).or_else(|| convolution.packed(&stored, false))?;
        (is_few && convolution.axes.iter().all(|axis| axis.stride == 1)).then_some(FewOutputs { convolution, axes })
    }

    /// The matmul's result in `f32`, where its right operand is the old node `filters`.
    fn add_sums(&self, builder: &mut Builder<'_>, site: &Site<'_>, filters: NodeId) -> Result<NodeId> {
        let FewOutputs { convolution, axes } = self;
        let batch = &convolution.batch.extent;
        let channels = &convolution.channels.extent;
        let outputs = &site.node.ty.shape[1];
        let pixels: Shape = [batch].into_iter().chain(axes.iter().map(|axis| &axis.length)).collect();
        let windows: Shape = [batch].into_iter().chain(convolution.axes.iter().map(|axis| &axis.windows)).collect();
        let taps: Shape = convolution.axes.iter().map(|axis| &axis.taps).collect();

        let image = site.moved[convolution.image.index()];
        let stored = builder[image].ty.shape.clone();
        let rows = View::new([pixels.elements(), channels.clone()].into(), |index| {
            let pixel = pixels.unflatten(&index[0]);
            let positions: Vec<_> = pixel[1..].iter().zip(axes).map(|(at, axis)| at + &axis.padding).collect();
            stored.unflatten(&convolution.element(&pixel[0], &Size::ZERO, &index[1], &positions).offset)
        });
        let columns = View::new([channels.clone(), taps.elements() * outputs].into(), |index| {
            let (tap, output) = index[1].div_mod(outputs);
            vec![tap * channels + &index[0], output]
        });
        let operands = [builder.view(image, rows)?, builder.view(site.moved[filters.index()], columns)?];
        let operands = [builder.cast(operands[0], DType::F32)?, builder.cast(operands[1], DType::F32)?];
        let products = builder.matmul(operands[0], operands[1])?;

        let terms: Shape = site.node.ty.shape.iter().cloned().chain([taps.elements()]).collect();
        let index = terms.indices();
        let mut pixel = windows.unflatten(&index[0]);
        let mut mask = Vec::new();
        for (axis, tap) in taps.unflatten(&index[2]).into_iter().enumerate() {
            pixel[axis + 1] = &pixel[axis + 1] + tap * convolution.axes[axis].dilation - &axes[axis].padding;
            mask.extend([pixel[axis + 1].clone(), &axes[axis].length - 1 - &pixel[axis + 1]]);
        }
        let shifted = View::masked(terms, vec![pixels.flatten(&pixel), &index[2] * outputs + &index[1]], mask);
        let shifted = builder.view(products, shifted)?;
        builder.reduce(Reducer::Sum, shifted, [2])
    }
}
