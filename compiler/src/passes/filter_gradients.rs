//! Filter gradients: that of a depthwise convolution, or of one with narrow groups, becomes a direct convolution and a sum.
//!
//! It is itself a convolution of the image, whose few windows are the filter's taps and whose filter is the cotangent. As one
//! sum it would read both tensors again for each tap. So each band of an image's rows, or of a part of one row, gets a
//! [direct convolution](crate::patterns::DirectConvolution) of its own, and the bands are added up afterwards.

use super::narrow_groups::is_narrow;
use super::{Graph, Site};
use crate::cost::Costs;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Builder, Casts, Core, Element, Kind, NodeId, View};
use crate::patterns::{Convolution, DirectConvolution, FEW_WINDOWS_VECTOR, GuardedProduct};
use crate::scalar::Reducer;
use crate::size::{Shape, Size, Var};

/// The threads that a multiprocessor should get. More bands would only be more sums to write.
const THREADS: f64 = 512.0;
/// A smaller band would write about as many sums as it reads pixels.
const MIN_PIXELS: f64 = 24.0;
const MAX_SIDE: u32 = 512;

/// A sum of products of the frame `[images, height, width, inputs, taps down, taps along, groups, outputs]`, over its first three.
struct FilterGradient {
    frame: Shape,
    /// The padded image and the cotangent.
    factors: [Element; 2],
    /// The position of the factor that guards their product, if either does.
    guard: Option<usize>,
    /// The index into the frame's last five axes of an element of the node that it replaces.
    index: Vec<Size>,
}

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let find = |id: NodeId| match &core[id].kind {
        Kind::Reduce(Reducer::Sum, axes) => FilterGradient::of_sum(core, id, axes),
        Kind::Matmul(_) => FilterGradient::of_matmul(core, id, graph.costs),
        _ => None,
    };
    let suited =
        |id| find(id).filter(|found| core[id].ty.dtype.computed_as() == DType::F32 && found.has_channels_last(core));
    graph.replace(suited, |builder, site, found| match found.add(builder, &site, graph.costs)? {
        Some(sum) => Ok(sum),
        None => builder.add(site.node.kind.clone(), &site.args),
    })
}

impl FilterGradient {
    /// That of a depthwise convolution.
    fn of_sum(core: &Core, sum: NodeId, reduced: &[usize]) -> Option<FilterGradient> {
        let shape = &core[core[sum].args[0]].ty.shape;
        let kept = Vec::from_iter((0..shape.len()).filter(|axis| !reduced.contains(axis)));
        let (&[images, height, width], 3) = (reduced, kept.len()) else { return None };
        let terms = core.peel(core.element(core[sum].args[0]), Casts::None);
        let product = GuardedProduct::of(core, terms.node)?;
        [[0, 1], [1, 0]].into_iter().find_map(|order| {
            let factors = order.map(|at| terms.of(product.factors[at]));
            let guard = product.guard.map(|at| order[at]);
            let (channels, taps): (Vec<_>, Vec<_>) = kept.iter().partition(|&&axis| core.varies(&factors[1], axis));
            let (&[channels], &[down, along]) = (&channels[..], &taps[..]) else { return None };
            let axes = [Some(images), Some(height), Some(width), None, Some(down), Some(along), Some(channels), None];
            let frame: Shape = axes.iter().map(|axis| axis.map_or(Size::ONE, |axis| shape[axis].clone())).collect();
            let in_frame = |axis| Some(frame.indices()[axes.iter().position(|it| *it == Some(axis))?].clone());
            let point = (0..shape.len()).map(in_frame).collect::<Option<Vec<_>>>()?;
            let own = core[sum].ty.shape.indices();
            let of_result = |axis: &Option<usize>| kept.iter().position(|it| Some(*it) == *axis);
            let index = axes[3..].iter().map(|axis| of_result(axis).map_or(Size::ZERO, |at| own[at].clone())).collect();
            Some(FilterGradient { factors: factors.map(|factor| factor.at(&point)), guard, frame, index })
        })
    }

    /// That of narrow groups, which is `[groups, taps and inputs, pixels] @ [groups, pixels, outputs]`.
    fn of_matmul(core: &Core, matmul: NodeId, costs: Costs<'_>) -> Option<FilterGradient> {
        let ([groups, _, outputs], &[left, right]) = (&core[matmul].ty.shape[..], &core[matmul].args[..]) else {
            return None;
        };
        let Kind::View(view) = &core[left].kind else { return None };
        is_narrow(groups, &Size::ONE, outputs).then_some(())?;
        let mut trial = Core::default();
        let mut builder = trial.builder(core[matmul].origin);
        let image = builder.add(Kind::Parameter(0, core[core[left].args[0]].ty.clone()), &[]).ok()?;
        let windows = builder.view(image, view.clone()).and_then(|it| builder.transpose(it)).ok()?;
        let Convolution { batch, channels, axes, .. } = Convolution::of(&trial, windows, |_| true, costs)?;
        let [down, along] = &axes[..] else { return None };
        is_narrow(groups, &channels.extent, outputs).then_some(())?;

        let pixels = Shape::from([batch.extent, down.windows.clone(), along.windows.clone()]);
        let terms = Shape::from([down.taps.clone(), along.taps.clone(), channels.extent]);
        let frame: Shape = pixels.iter().chain([&terms[2], &terms[0], &terms[1], groups, outputs]).collect();
        let at = frame.indices();
        let (pixel, term) = (pixels.flatten(&at[..3]), terms.flatten(&[at[4].clone(), at[5].clone(), at[3].clone()]));
        let factors = [
            Element { node: left, index: vec![at[6].clone(), term, pixel.clone()] },
            Element { node: right, index: vec![at[6].clone(), pixel, at[7].clone()] },
        ];
        let own = core[matmul].ty.shape.indices();
        let term = terms.unflatten(&own[1]);
        let index = [&term[2], &term[0], &term[1], &own[0], &own[2]].map(Size::clone).into();
        Some(FilterGradient { frame, factors, guard: None, index })
    }

    fn is_grouped(&self) -> bool {
        self.frame[7] != 1
    }

    /// Whether the cotangent's channels are adjacent. Otherwise the threads of a plain sum read it better.
    fn has_channels_last(&self, core: &Core) -> bool {
        let cotangent = core.peel(self.factors[1].clone(), Casts::Widening);
        let offset = core[cotangent.node].ty.shape.flatten(&cotangent.index);
        offset.split_off(Var::new(6 + usize::from(self.is_grouped()))).is_some_and(|(_, stride)| stride == 1)
    }

    /// The rows and the columns of a band: the most that divide the image and leave enough threads.
    fn band(&self, costs: Costs<'_>) -> [Size; 2] {
        let [images, height, width, inputs, down, _, groups, outputs] =
            std::array::from_fn(|axis| costs.count(&self.frame[axis]));
        let threads_per_band = inputs * down * groups * outputs / f64::from(FEW_WINDOWS_VECTOR);
        let pixels = images * height * width * threads_per_band / (THREADS * f64::from(costs.target.multiprocessors));
        // The length of a band along an axis, if each step along that has so many `pixels_per_step`.
        let length = |extent: &Size, pixels_per_step: f64| {
            let divides = |&length: &u32| extent.exact_div(&length.into()).is_some();
            let least = (MIN_PIXELS / pixels_per_step).ceil() as u32;
            let lengths = Vec::from_iter((least.max(1)..=MAX_SIDE).filter(divides));
            let fitting = lengths.iter().rfind(|&&length| f64::from(length) * pixels_per_step <= pixels);
            fitting.or(lengths.first()).map(|&length| Size::from(length))
        };
        let columns = length(&self.frame[2], 1.0).filter(|_| pixels < width);
        [length(&self.frame[1], width).unwrap_or(Size::ONE), columns.unwrap_or(self.frame[2].clone())]
    }

    /// The two sums, if the direct kernel takes the first.
    fn add(&self, b: &mut Builder<'_>, site: &Site<'_>, costs: Costs<'_>) -> Result<Option<NodeId>> {
        let [images, height, width, inputs, down, along, groups, outputs] =
            std::array::from_fn(|axis| &self.frame[axis]);
        let [rows, columns] = self.band(costs);
        let bands = Shape::from([height.floor_div(&rows), width.floor_div(&columns)]);
        // Only a grouped convolution has the axes of its outputs and, last, of the one input that each sum is over.
        let grouped = |axis: &'_ Size| self.is_grouped().then(|| axis.clone());
        let kept = [images, &bands[0], &bands[1], inputs, down, along, groups]
            .map(Size::clone)
            .into_iter()
            .chain(grouped(outputs));
        let kept: Shape = kept.collect();
        let shape: Shape =
            kept.iter().cloned().chain([rows.clone(), columns.clone()]).chain(grouped(&Size::ONE)).collect();
        let at = shape.indices();
        let (row, column) = (&at[1] * &rows + &at[kept.len()], &at[2] * &columns + &at[kept.len() + 1]);
        let output = if self.is_grouped() { &at[7] } else { &Size::ZERO };
        let point = [&at[0], &row, &column, &at[3], &at[4], &at[5], &at[6], output].map(Size::clone);

        let mut add_factor = |factor: &Element| {
            let moved = Element { node: site.moved[factor.node.index()], index: factor.at(&point).index };
            let beneath = b.core.peel(moved, Casts::Widening);
            let viewed = b.view(beneath.node, View::new(shape.clone(), |_| beneath.index.clone()))?;
            b.cast(viewed, DType::F32)
        };
        let factors = [add_factor(&self.factors[0])?, add_factor(&self.factors[1])?];
        let products = GuardedProduct::add(b, factors, self.guard)?;
        let partial = b.reduce(Reducer::Sum, products, kept.len()..shape.len())?;
        let direct = DirectConvolution::of(b.core, &b.core.users_for(&[partial]), partial);
        if !direct.is_some_and(|direct| direct.has_few_windows()) {
            return Ok(None);
        }
        let total = b.reduce(Reducer::Sum, partial, 0..3)?;
        let rounded = b.cast(total, site.node.ty.dtype)?;
        b.view(rounded, View::new(site.node.ty.shape.clone(), |_| self.index[..kept.len() - 3].to_vec())).map(Some)
    }
}
