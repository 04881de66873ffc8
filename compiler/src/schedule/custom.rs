//! Schedules the kernels that need all of CUDA, and so a translation unit of their own: the user's kernels, and the one
//! that samples a texture.

use super::{Builder, Instance, ROW, Skeleton, Slot, Task, Template, Tensor, Unit, UserSource, map, parameters};
use crate::dtype::DType;
use crate::ir::{Custom, Type};
use crate::lower::Place;
use crate::scalar::Variable;
use crate::size::Size;

const SAMPLE_THREADS: u32 = 256;

parameters! {
    struct UserKernel for Template::new("custom/kernel") => {
        /// The inputs, and then the outputs.
        tensors: Vec<UserTensor>,
        /// The values of `size0`, `size1` and so on.
        scalars: Vec<Size>,
        /// The user's definition of the kernel.
        source: UserSource,
        /// The user's call of it.
        call: UserSource,
    }

    struct UserTensor => {
        /// What the user's call knows it as.
        name: Variable,
        data: Tensor,
        is_input: bool,
        dtype: DType,
        shape: Vec<Size>,
    }

    struct SampleTexture for Template::new("custom/sample") => {
        /// The axes of the texture.
        rank: usize,
        /// The elements of the result.
        count: Size,
        /// Sets `x`, and `y` and `z` if there are such axes, to where element `row` is sampled.
        read_position: Slot,
        /// Stores `sampled` as element `row`.
        write: Slot,
    }
}

/// The tasks are a map for each input that is not in memory yet, a copy of the initial value of each output that has
/// one, and then the launch.
pub fn build(mut builder: Builder<'_>, custom: &Custom) -> Vec<Task> {
    let job = builder.job;
    let (id, node) = job.head();
    let (inputs, initial_values) = node.args.split_at(custom.inputs(node.args.len()).unwrap_or(0));

    let mut tasks = Vec::new();
    let mut tensors = Vec::new();
    for (at, &input) in inputs.iter().enumerate() {
        let scratch = Place::Scratch(id, custom.outputs.len() + at);
        let (place, ty) = map::in_memory(builder.restarted(), input, scratch, &mut tasks);
        let data = builder.reads(place, &ty);
        tensors.push(UserTensor::new(&mut builder, Variable::new("in").numbered(at), data, &ty));
    }
    for (at, (ty, _)) in custom.outputs.iter().enumerate() {
        let data = builder.writes(job.tuple_element(at), ty);
        tensors.push(UserTensor::new(&mut builder, Variable::new("out").numbered(at), data, ty));
    }
    for ((at, _), &initial_value) in custom.started().zip(initial_values) {
        tasks.push(map::build_copy(builder.restarted(), initial_value, job.tuple_element(at)));
    }

    let parameters = UserKernel {
        tensors,
        scalars: as_parameters(&mut builder, &custom.sizes),
        source: UserSource(custom.source.clone()),
        call: UserSource(custom.call.clone()),
    };
    let instance = Instance { unit: Unit::Users(custom.grid.clone()), ..Instance::of(parameters) };
    let blocks = custom.grid.blocks.iter().product();
    let threads = custom.grid.threads.iter().product();
    builder.lowering.computed.insert(id);
    tasks.push(builder.finish(Skeleton::Instance(instance), blocks, threads, &Size::ZERO));
    tasks
}

impl UserTensor {
    fn new(builder: &mut Builder<'_>, name: Variable, data: Tensor, ty: &Type) -> UserTensor {
        let is_input = matches!(data, Tensor::Read(_));
        UserTensor { name, data, is_input, dtype: ty.dtype, shape: as_parameters(builder, &ty.shape) }
    }
}

/// Makes each of `sizes` a kernel parameter of its own, so that the user's kernel is compiled once whatever they are.
fn as_parameters(builder: &mut Builder<'_>, sizes: &[Size]) -> Vec<Size> {
    // Parameters are in the order of their names.
    sizes.iter().map(|size| builder.parameter(&format!("{:04}", builder.locals.len()), size)).collect()
}

/// The tasks are a map for the table if it is not in memory yet, and then a kernel with a thread for each result.
pub fn build_sample(mut builder: Builder<'_>) -> Vec<Task> {
    let (id, node) = builder.job.head();
    let mut tasks = Vec::new();
    // The runtime makes the texture from the kernel's first tensor.
    let (table, table_ty) = map::in_memory(builder.restarted(), node.args[0], Place::Scratch(id, 0), &mut tasks);
    builder.reads(table, &table_ty);

    let shape = builder.lowering.shape(id);
    let count = shape.elements();
    let row = Size::index(ROW, &count);
    let mut read_position = Slot::new(1);
    for (&position, axis) in node.args[1..].iter().rev().zip(["x", "y", "z"]) {
        let coordinate = builder.lowering.read(position, &shape.unflatten(&row));
        read_position = read_position.assign(Variable::new(axis), coordinate);
    }
    let sampled = builder.variable(Variable::new("sampled"), node.ty.dtype);
    let write = Slot::new(1).store([builder.store(Place::Node(id), &node.ty, row, sampled)]);

    let parameters = SampleTexture { rank: table_ty.shape.len(), count: count.clone(), read_position, write };
    let instance = Instance { unit: Unit::Sampling(table_ty.shape), ..Instance::of(parameters) };
    let blocks = count.ceil_div(&SAMPLE_THREADS.into());
    builder.lowering.computed.insert(id);
    tasks.push(builder.finish(Skeleton::Instance(instance), blocks, SAMPLE_THREADS, &count));
    tasks
}
