//! Hands convolutions to cuDNN.
//!
//! The library is given whole tensors that all have their channels last (NHWC), or all first (NCHW). An image or filters
//! that lie otherwise are copied, and a map after it reads the result as it lies.

use super::MatmulStrategy;
use super::cublaslt::{MIN_FLOPS, home, rest_of_fusion};
use crate::cost::MatmulExtents;
use crate::dtype::DType;
use crate::fuse::MatmulProblem;
use crate::ir::{NodeId, Type};
use crate::lower::Place;
use crate::patterns::{Convolution, ImageAxis};
use crate::scalar::{Expr, Func, ValueId};
use crate::schedule::{Axis, Builder, Call, Job, NARROW_LIMIT, Routine, Task, library, map};
use crate::size::{Shape, Size};

/// From this many flops the library should repay its copies and its separate epilogue.
const LARGE_FLOPS: f64 = 1e9;
/// With fewer terms to a sum than this, as in a network's first layer, the generated kernel is the quicker.
const LARGE_TERMS: f64 = 512.0;

/// Whether the library is likely to beat a generated kernel that does without the tensor cores.
pub fn is_default(job: Job<'_>, problem: &MatmulProblem) -> bool {
    !job.fused.core[problem.nodes[0]].ty.dtype.is_half()
        && job.costs.count(&problem.flops()) >= LARGE_FLOPS
        && job.costs.count(&problem.extents.k) >= LARGE_TERMS
}

/// The layouts in which the library can do the matmul, likeliest first.
pub fn candidates(job: Job<'_>, problem: &MatmulProblem) -> Vec<MatmulStrategy> {
    let Some(convolution) = &problem.convolution else { return Vec::new() };
    let core = &job.fused.core;
    let costs = job.costs;
    let MatmulExtents { batch: groups, n: outputs, k: terms, .. } = &problem.extents;
    let result = &core[problem.nodes[0]].ty;
    let stored = core[convolution.image].ty.shape.elements();
    let padded = Layout { channels_last: true }.image(convolution, &convolution.padded()).elements();
    let tensors = [&stored, &padded, &(groups * outputs * terms), &result.shape.elements()];
    let fits = tensors.iter().all(|elements| (1.0..NARROW_LIMIT).contains(&costs.count(elements)));
    let layouts: &[bool] = match result.dtype {
        _ if !fits || costs.count(&problem.flops()) < MIN_FLOPS => &[],
        DType::BF16 if costs.instruction_family(DType::BF16).is_none() => &[],
        DType::F16 | DType::BF16 => &[true],
        // With the channels last, cuDNN can take over a second for a dilated convolution in `f32`.
        DType::F32 if convolution.axes.iter().any(|axis| axis.dilation > 1) => &[false],
        DType::F32 if convolution.packed(&stored, true).is_some() => &[true, false],
        DType::F32 => &[false, true],
        DType::F64 => &[false],
        _ => &[],
    };
    layouts.iter().map(|&channels_last| MatmulStrategy::Cudnn { channels_last }).collect()
}

pub fn build(builder: Builder<'_>, problem: &MatmulProblem, channels_last: bool) -> Vec<Task> {
    let job = builder.job;
    let matmul = problem.nodes[0];
    let node = &builder.core()[matmul];
    let convolution = problem.convolution.as_deref().expect("only a convolution has this candidate");
    let layout = Layout { channels_last };
    let MatmulExtents { batch: groups, n: outputs, .. } = &problem.extents;

    let mut operands = Operands { builder: &builder, convolution, matmul, layout, tasks: Vec::new() };
    let (image, image_axes) = operands.image();
    let filters = operands.filters(groups, outputs);
    let mut tasks = operands.tasks;

    // Where the library leaves each element of the matmul's result.
    let index = node.ty.shape.indices();
    let (group, matrix) = index.split_at(index.len() - 2);
    let pixels: Size = convolution.axes.iter().map(|axis| &axis.windows).product();
    let (sample, pixel) = matrix[0].div_mod(&pixels);
    let channel = group.iter().sum::<Size>() * outputs + &matrix[1];
    let shape = layout.arrange(&convolution.batch.extent, &(groups * outputs), [&pixels]);
    let position = shape.flatten(&layout.arrange(&sample, &channel, [&pixel]));
    let position = Some(position).filter(|position| *position != node.ty.shape.flatten(&index));
    let home = home(job, matmul).filter(|_| position.is_none());

    let axes = convolution.axes.iter().zip(image_axes).map(|(axis, ImageAxis { length, padding })| Axis {
        length,
        padding,
        windows: axis.windows.clone(),
        taps: axis.taps.clone(),
        stride: axis.stride as u64,
        dilation: axis.dilation as u64,
    });
    let call = library::Convolution {
        dtype: node.ty.dtype,
        batch: convolution.batch.extent.clone(),
        groups: groups.clone(),
        inputs: convolution.channels.extent.clone(),
        outputs: outputs.clone(),
        axes: axes.collect(),
        channels_last,
        tf32: job.costs.allows_tf32() && node.ty.dtype == DType::F32,
    };
    tasks.push(Task {
        call: Call::Library(Box::new(Routine::Convolution(call))),
        reads: vec![image, filters],
        writes: vec![(home.map_or(Place::Scratch(matmul, 0), Place::Node), node.ty.clone())],
        in_place: Vec::new(),
        flops: problem.flops(),
        origins: vec![node.origin],
    });
    tasks.extend(rest_of_fusion(builder, matmul, node.ty.dtype, home, position));
    tasks
}

/// The order of the axes of an image or of filters.
#[derive(Clone, Copy)]
struct Layout {
    channels_last: bool,
}

/// An index, taken apart.
struct Coordinates<'a> {
    /// The sample, or the filter.
    outer: &'a Size,
    channel: &'a Size,
    spatial: &'a [Size],
}

impl Layout {
    /// A shape or an index, in the order of memory.
    fn arrange<'a>(self, outer: &'a Size, channel: &'a Size, spatial: impl IntoIterator<Item = &'a Size>) -> Shape {
        let mut all: Vec<_> = [outer, channel].into_iter().chain(spatial).collect();
        all[1..].rotate_left(self.channels_last.into());
        all.into_iter().collect()
    }

    /// Undoes [`Layout::arrange`].
    fn coordinates(self, index: &[Size]) -> Coordinates<'_> {
        let last = index.len() - 1;
        match self.channels_last {
            true => Coordinates { outer: &index[0], channel: &index[last], spatial: &index[1..last] },
            false => Coordinates { outer: &index[0], channel: &index[1], spatial: &index[2..] },
        }
    }

    fn image(self, convolution: &Convolution, axes: &[ImageAxis]) -> Shape {
        let channels = &convolution.groups.extent * &convolution.channels.extent;
        self.arrange(&convolution.batch.extent, &channels, axes.iter().map(|axis| &axis.length))
    }
}

/// Finds the library's operands, and gathers the tasks that copy those which lie otherwise.
struct Operands<'a, 'b> {
    builder: &'b Builder<'a>,
    convolution: &'b Convolution,
    matmul: NodeId,
    layout: Layout,
    tasks: Vec<Task>,
}

impl<'a> Operands<'a, '_> {
    /// The image and its axes. Unless the library can read it where it is, it is copied along with its padding.
    fn image(&mut self) -> ((Place, Type), Vec<ImageAxis>) {
        let Operands { convolution, layout, matmul, .. } = *self;
        let stored = Place::Scratch(matmul, 1);
        let (place, ty) = map::in_memory(self.builder.restarted(), convolution.image, stored, &mut self.tasks);
        if let Some(axes) = convolution.packed(&ty.shape.elements(), layout.channels_last) {
            return ((place, ty), axes);
        }
        let axes = convolution.padded();
        let padded = Type { dtype: ty.dtype, shape: layout.image(convolution, &axes) };
        let image = self.find_or_copy(Place::Scratch(matmul, 2), padded, |builder, index| {
            let Coordinates { outer: sample, channel, spatial } = layout.coordinates(index);
            let (group, channel) = channel.div_mod(&convolution.channels.extent);
            let element = convolution.element(sample, &group, &channel, spatial);
            let body = &mut builder.lowering.body;
            let holds: Vec<_> =
                element.conditions.into_iter().map(|it| body.add(Expr::NonNegative(it), DType::Bool)).collect();
            let guard =
                holds.into_iter().reduce(|all, next| body.add(Expr::Apply(Func::And, vec![all, next]), DType::Bool));
            builder.lowering.load(place, &ty, element.offset, guard)
        });
        (image, axes)
    }

    /// The right operand, as a filter for each output channel.
    fn filters(&mut self, groups: &Size, outputs: &Size) -> (Place, Type) {
        let Operands { convolution, layout, matmul, .. } = *self;
        let core = self.builder.core();
        let right = core[matmul].args[1];
        let inputs = &convolution.channels.extent;
        let taps = convolution.axes.iter().map(|axis| &axis.taps);
        let terms: Shape = taps.clone().chain([inputs]).collect();
        let ty = Type { dtype: core[right].ty.dtype, shape: layout.arrange(&(groups * outputs), inputs, taps) };
        self.find_or_copy(Place::Scratch(matmul, 3), ty, |builder, index| {
            let Coordinates { outer: filter, channel, spatial } = layout.coordinates(index);
            let (group, output) = filter.div_mod(outputs);
            let index = [group, terms.flatten(&[spatial, std::slice::from_ref(channel)].concat()), output];
            builder.lowering.read(right, &index[3 - core[right].ty.shape.len()..])
        })
    }

    /// The tensor of type `ty` that has `element` at each index. If there is none, a new task writes it to `scratch`.
    fn find_or_copy(
        &mut self,
        scratch: Place,
        ty: Type,
        element: impl Fn(&mut Builder<'a>, &[Size]) -> ValueId,
    ) -> (Place, Type) {
        let index = ty.shape.indices();
        let mut probe = self.builder.restarted();
        let value = element(&mut probe, &index);
        if let Some(load) = probe.lowering.as_plain_load(value, ty.dtype)
            && load.guard.is_none()
            && load.offset == ty.shape.flatten(&index)
        {
            return (load.place, load.ty);
        }
        let count = ty.shape.elements();
        self.tasks.push(map::spans(self.builder.restarted(), &count, &count, |builder, position| {
            let value = element(builder, &ty.shape.unflatten(position));
            vec![builder.store(scratch, &ty, position.clone(), value)]
        }));
        (scratch, ty)
    }
}
