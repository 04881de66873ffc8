//! Hands convolutions and the gradients of their filters to cuDNN.
//!
//! The library is given whole tensors that all have their channels last (NHWC), or all first (NCHW). An image or filters
//! that lie otherwise are copied, and a map after it reads the result as it lies.

use super::MatmulStrategy;
use super::cublaslt::{MIN_FLOPS, home, rest_of_fusion};
use crate::cost::MatmulExtents;
use crate::dtype::DType;
use crate::fuse::{MatmulProblem, WindowsRole};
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
    matches!(problem.convolution, Some((_, WindowsRole::Forward)))
        && !job.fused.core[problem.nodes[0]].ty.dtype.is_half()
        && job.costs.count(&problem.flops()) >= LARGE_FLOPS
        && job.costs.count(&problem.extents.k) >= LARGE_TERMS
}

/// The layouts in which the library can do the matmul, likeliest first.
pub fn candidates(job: Job<'_>, problem: &MatmulProblem) -> Vec<MatmulStrategy> {
    let Some((convolution, role)) = &problem.convolution else { return Vec::new() };
    let core = &job.fused.core;
    let costs = job.costs;
    let MatmulExtents { batch: groups, m, n, k } = &problem.extents;
    let result = &core[problem.nodes[0]].ty;
    let stored = core[convolution.image].ty.shape.elements();
    let padded = Layout { channels_last: true }.image(convolution, &convolution.padded()).elements();
    let other = groups * k * [n, m][role.windows_side()];
    let tensors = [&stored, &padded, &other, &result.shape.elements()];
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
    let (convolution, role) = problem.convolution.as_ref().expect("only a convolution has this candidate");
    let layout = Layout { channels_last };
    let MatmulExtents { batch: groups, m, n, .. } = &problem.extents;
    let windows_side = role.windows_side();
    let outputs = [n, m][windows_side];

    let filters = Tensor { layout, groups, outputs, role: TensorRole::Filters, convolution };
    let pixels = Tensor { role: TensorRole::Pixels, ..filters };
    let (other, written) = if *role == WindowsRole::Forward { (filters, pixels) } else { (pixels, filters) };
    let mut operands = Operands { builder: &builder, convolution, matmul, layout, tasks: Vec::new() };
    let (image, image_axes) = operands.image();
    let other = operands.other(other, 1 - windows_side);
    let mut tasks = operands.tasks;

    // Where the library leaves each element of the matmul's result.
    let index = node.ty.shape.indices();
    let (group, matrix) = index.split_at(index.len() - 2);
    let position = written.position(&group.iter().sum(), &matrix[windows_side], &matrix[1 - windows_side]);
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
        is_filter_gradient: *role != WindowsRole::Forward,
        tf32: job.costs.allows_tf32() && node.ty.dtype == DType::F32,
    };
    tasks.push(Task {
        call: Call::Library(Box::new(Routine::Convolution(call))),
        reads: vec![image, other],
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

/// One of the library's tensors that has an axis for the output channels. The matmul has it as a matrix for each group, with
/// a *line* for each term of a filter, or for each pixel.
#[derive(Clone, Copy)]
struct Tensor<'a> {
    role: TensorRole,
    convolution: &'a Convolution,
    layout: Layout,
    groups: &'a Size,
    /// Those of one group.
    outputs: &'a Size,
}

#[derive(Clone, Copy)]
enum TensorRole {
    /// The filters, or their gradient.
    Filters,
    /// The convolution's result, or its cotangent.
    Pixels,
}

impl Tensor<'_> {
    /// The digits of a line: `[taps.., inputs]`, or `[batch, windows..]`.
    fn digits(self) -> Shape {
        let Convolution { axes, channels, batch, .. } = self.convolution;
        match self.role {
            TensorRole::Filters => axes.iter().map(|axis| &axis.taps).chain([&channels.extent]).collect(),
            TensorRole::Pixels => [&batch.extent].into_iter().chain(axes.iter().map(|axis| &axis.windows)).collect(),
        }
    }

    /// A shape or an index in the order of memory, from its part for all the groups' `outputs` and those for a line's `digits`.
    fn arrange(self, outputs: &Size, digits: &[Size]) -> Shape {
        let last = digits.len() - 1;
        match self.role {
            TensorRole::Filters => self.layout.arrange(outputs, &digits[last], &digits[..last]),
            TensorRole::Pixels => self.layout.arrange(&digits[0], outputs, &digits[1..]),
        }
    }

    fn shape(self) -> Shape {
        self.arrange(&(self.groups * self.outputs), &self.digits())
    }

    fn position(self, group: &Size, line: &Size, output: &Size) -> Size {
        self.shape().flatten(&self.arrange(&(group * self.outputs + output), &self.digits().unflatten(line)))
    }

    /// The group, the line and the output at `index`.
    fn element(self, index: &[Size]) -> [Size; 3] {
        let Coordinates { outer, channel, spatial } = self.layout.coordinates(index);
        let (output, digits) = match self.role {
            TensorRole::Filters => (outer, [spatial, std::slice::from_ref(channel)].concat()),
            TensorRole::Pixels => (channel, [std::slice::from_ref(outer), spatial].concat()),
        };
        let (group, output) = output.div_mod(self.outputs);
        [group, self.digits().flatten(&digits), output]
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

    /// The operand on `side`, which has no windows, as `tensor`.
    fn other(&mut self, tensor: Tensor<'_>, side: usize) -> (Place, Type) {
        let core = self.builder.core();
        let operand = core[self.matmul].args[side];
        let ty = Type { dtype: core[operand].ty.dtype, shape: tensor.shape() };
        self.find_or_copy(Place::Scratch(self.matmul, 3), ty, |builder, index| {
            let mut index = tensor.element(index);
            index[1..].rotate_left(1 - side);
            builder.lowering.read(operand, &index[3 - core[operand].ty.shape.len()..])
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
