//! Hands convolutions to cuDNN.
//!
//! The library is given whole tensors that all have their channels last, or all first. An image or filters that lie
//! otherwise are copied, and a map after it reads the result as it lies.

use super::cublaslt::{MIN_FLOPS, finish, home};
use super::windows::Windows;
use crate::dtype::DType;
use crate::ir::Type;
use crate::lower::Place;
use crate::scalar::{Expr, Func, Load, ValueId};
use crate::schedule::matmul::simt::Problem;
use crate::schedule::{Axis, Builder, Call, Convolution, Job, NARROW_LIMIT, Routine, Task, map};
use crate::size::{Shape, Size};

/// From this many flops the library should repay its copies and its separate epilogue.
const LARGE_FLOPS: f64 = 1e9;
/// With fewer terms to a sum than this, as in a network's first layer, the generated kernel is the quicker.
const LARGE_TERMS: f64 = 512.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Variant {
    channels_last: bool,
}

/// Whether the library is used without tuning, in place of the first of the `others`.
pub fn is_default(job: Job<'_>, others: &[super::MatmulStrategy]) -> bool {
    let problem = Problem::of(job);
    let has_tensor_cores =
        others.iter().any(|it| matches!(it, super::MatmulStrategy::TensorCore(_) | super::MatmulStrategy::Gemv(_)));
    let is_wide = !job.fused.core[problem.node].ty.dtype.is_half();
    let [flops, terms] = [&problem.flops(), &problem.extents[3]].map(|size| job.costs.count(size));
    is_wide && !has_tensor_cores && flops >= LARGE_FLOPS && terms >= LARGE_TERMS
}

/// The layouts in which the library can do the fusion's product, likeliest first.
pub fn candidates(job: Job<'_>) -> Vec<Variant> {
    let Some(windows) = &job.analysis.windows else { return Vec::new() };
    let (core, problem, costs) = (&job.fused.core, Problem::of(job), job.costs);
    let ([groups, _, outputs, terms], stored) = (&problem.extents, core[windows.image].ty.shape.elements());
    let channels = groups * &windows.channels.extent;
    let padded = arranged(&windows.batch.extent, &channels, windows.padded().iter().map(|it| &it.length), true);
    let tensors = [&stored, &padded.elements(), &(groups * outputs * terms), &core[problem.node].ty.shape.elements()];
    let fits = tensors.iter().all(|elements| (1.0..NARROW_LIMIT).contains(&costs.count(elements)));
    let layouts: &[bool] = match core[problem.node].ty.dtype {
        _ if !fits || costs.count(&problem.flops()) < MIN_FLOPS => &[],
        DType::BF16 if !costs.target.has_tensor_cores() => &[],
        DType::F16 | DType::BF16 => &[true],
        DType::F32 if windows.packed(&stored, true).is_some() => &[true, false],
        DType::F32 => &[false, true],
        DType::F64 => &[false],
        _ => &[],
    };
    layouts.iter().map(|&channels_last| Variant { channels_last }).collect()
}

pub fn build<'a>(builder: impl Fn() -> Builder<'a>, Variant { channels_last }: Variant) -> Vec<Task> {
    let job = builder().job;
    let windows = job.analysis.windows.as_ref().expect("only a fusion with windows has this candidate");
    let (core, problem, mut tasks) = (&job.fused.core, Problem::of(job), Vec::new());
    let ([groups, _, outputs, _], dot) = (&problem.extents, &core[problem.node]);
    let (image, axes) = image(builder(), windows, channels_last, &mut tasks);
    let filters = filters(builder(), windows, channels_last, &mut tasks);

    let index = dot.ty.shape.indices();
    let (fusion, row, output) =
        (index[..index.len() - 2].iter().sum::<Size>(), &index[index.len() - 2], &index[index.len() - 1]);
    let (batch, pixels) = (&windows.batch.extent, axes.iter().map(|it| &it.windows).product::<Size>());
    let (sample, pixel) = row.div_mod(&pixels);
    let offset = arranged(batch, &(groups * outputs), [&pixels], channels_last).flatten(&arranged(
        &sample,
        &(fusion * outputs + output),
        [&pixel],
        channels_last,
    ));
    let offset = Some(offset).filter(|offset| *offset != dot.ty.shape.flatten(&index));
    let home = home(job, problem.node).filter(|_| offset.is_none());
    let place = home.map_or(Place::Scratch(problem.node, 0), Place::Node);

    let [batch, groups, inputs, outputs] = [batch, groups, &windows.channels.extent, outputs].map(Size::clone);
    let tf32 = job.costs.allows_tf32() && dot.ty.dtype == DType::F32;
    let convolution = Convolution { dtype: dot.ty.dtype, batch, groups, inputs, outputs, axes, channels_last, tf32 };
    tasks.push(Task {
        call: Call::Library(Box::new(Routine::Convolution(convolution))),
        reads: vec![image, filters],
        writes: vec![(place, dot.ty.clone())],
        in_place: Vec::new(),
        flops: problem.flops(),
        origins: vec![dot.origin],
    });
    tasks.extend(finish(builder(), problem.node, home, offset));
    tasks
}

/// The image and its axes. Unless the library can read it where it is, it is copied along with its padding.
fn image(
    builder: Builder<'_>,
    windows: &Windows,
    channels_last: bool,
    tasks: &mut Vec<Task>,
) -> ((Place, Type), Vec<Axis<Size>>) {
    let scratch = |n| Place::Scratch(Problem::of(builder.job).node, n);
    let (place, ty) = map::in_memory(builder.restarted(), windows.image, scratch(1), tasks);
    if let Some(axes) = windows.packed(&ty.shape.elements(), channels_last) {
        return ((place, ty), axes);
    }
    let (axes, channels) = (windows.padded(), &windows.groups.extent * &windows.channels.extent);
    let shape = arranged(&windows.batch.extent, &channels, axes.iter().map(|it| &it.length), channels_last);
    let copy = (scratch(2), Type { dtype: ty.dtype, shape });
    let image = laid_out(builder, copy, tasks, |builder, index| {
        let (sample, channel, positions) = parts(index, channels_last);
        let (fusion, channel) = channel.div_mod(&windows.channels.extent);
        let (offset, conditions) = windows.element([sample, &fusion, &channel], positions);
        let body = &mut builder.lowering.body;
        let holds = Vec::from_iter(conditions.into_iter().map(|it| body.add(Expr::NonNegative(it), DType::Bool)));
        let guard = holds.into_iter().reduce(|a, b| body.add(Expr::Apply(Func::And, vec![a, b]), DType::Bool));
        builder.lowering.load(place, &ty, offset, guard)
    });
    (image, axes)
}

/// The right operand, as a filter for each output channel.
fn filters(builder: Builder<'_>, windows: &Windows, channels_last: bool, tasks: &mut Vec<Task>) -> (Place, Type) {
    let (core, problem) = (builder.core(), Problem::of(builder.job));
    let ([groups, _, outputs, _], node) = (&problem.extents, core[problem.node].args[1]);
    let (inputs, taps) = (&windows.channels.extent, windows.slides.iter().map(|it| &it.taps));
    let terms: Shape = taps.clone().chain([inputs]).collect();
    let ty = Type { dtype: core[node].ty.dtype, shape: arranged(&(groups * outputs), inputs, taps, channels_last) };
    laid_out(builder, (Place::Scratch(problem.node, 3), ty), tasks, |builder, index| {
        let (filter, input, tap) = parts(index, channels_last);
        let (fusion, output) = filter.div_mod(outputs);
        let index = [fusion, terms.flatten(&[tap, std::slice::from_ref(input)].concat()), output];
        builder.lowering.read(node, &index[3 - core[node].ty.shape.len()..])
    })
}

/// The tensor that has `element` at each index of the type of `copy`. If there is none, adds the task that writes `copy`.
fn laid_out<'a>(
    mut builder: Builder<'a>,
    copy: (Place, Type),
    tasks: &mut Vec<Task>,
    element: impl Fn(&mut Builder<'a>, &[Size]) -> ValueId,
) -> (Place, Type) {
    let (place, ty) = &copy;
    let (index, count) = (ty.shape.indices(), ty.shape.elements());
    let value = element(&mut builder, &index);
    if let Expr::Load(Load { slot, offset, guard: None }) = &builder.lowering.body[value].expr
        && let Some((place, whole)) = builder.lowering.reads.get_index(*slot)
        && whole.dtype == ty.dtype
        && *offset == ty.shape.flatten(&index)
    {
        return (*place, whole.clone());
    }
    tasks.push(map::spans(builder.restarted(), &count, &count, |builder, position| {
        let value = element(builder, &ty.shape.unflatten(position));
        vec![builder.store(*place, ty, position.clone(), value)]
    }));
    copy
}

/// A shape or an index, in the order of memory.
fn arranged<'a>(outer: &'a Size, channel: &'a Size, spatial: impl IntoIterator<Item = &'a Size>, last: bool) -> Shape {
    let mut all: Vec<_> = [outer, channel].into_iter().chain(spatial).collect();
    all[1..].rotate_left(last.into());
    all.into_iter().collect()
}

/// Undoes [`arranged`].
fn parts(index: &[Size], channels_last: bool) -> (&Size, &Size, &[Size]) {
    let end = index.len() - 1;
    if channels_last { (&index[0], &index[end], &index[1..end]) } else { (&index[0], &index[1], &index[2..]) }
}
