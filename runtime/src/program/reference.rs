//! Runs on `cpu`, by the reference evaluator.

use symfuse_compiler::ir::{Core, Kind, NodeId};
use symfuse_compiler::reference::evaluate;
use symfuse_compiler::scalar::Func;

use super::arguments::Arguments;
use super::{Call, room};
use crate::{Array, DType, Error, Result, Sizes, Value, files};

/// `core` with each product of halves that only a sum uses rounded after that sum, as a kernel's epilogue does and as
/// PyTorch adds a bias.
pub(super) fn rounding_once(core: &Core) -> Result<Core> {
    let mut uses = vec![0; core.nodes().len()];
    core.nodes().iter().flat_map(|node| node.args.clone()).chain(core.results()).for_each(|id| uses[id.index()] += 1);
    let is_lone_product = |mut id: NodeId| {
        if let (Kind::View(_), 1) = (&core[id].kind, uses[id.index()]) {
            id = core[id].args[0];
        }
        core[id].kind == Kind::Matmul && uses[id.index()] == 1
    };
    let rounded = core.transform(|new, node, args| {
        if node.kind != Kind::Map(Func::Add) || !node.ty.dtype.is_half() || !is_lone_product(node.args[0]) {
            return new.add(node.kind.clone(), args, node.origin);
        }
        let view = Some(new[args[0]].kind.clone()).filter(|kind| *kind != Kind::Matmul);
        let product = new[if view.is_some() { new[args[0]].args[0] } else { args[0] }].clone();
        let widen = |x| new.add(Kind::Map(Func::Cast(DType::F32)), &[x], node.origin);
        let [left, right, added] = [product.args[0], product.args[1], args[1]].map(widen);
        let product = new.add(Kind::Matmul, &[left?, right?], product.origin)?;
        let product = view.map_or(Ok(product), |view| new.add(view, &[product], node.origin))?;
        let sum = new.add(node.kind.clone(), &[product, added?], node.origin)?;
        new.add(Kind::Map(Func::Cast(node.ty.dtype)), &[sum], node.origin)
    });
    Ok(rounded?)
}

/// Computes the outputs, which also go to the caller's buffers, and updates the variables.
pub(super) fn run(core: &Core, call: Call<'_>, arguments: &Arguments<'_>) -> Result<Vec<Array>> {
    let program = call.program;
    let sizes = program.start(call.sizes, arguments.inputs())?;
    room::require_on_host(core, &sizes)?;
    let shapes = output_shapes(core, &sizes)?;
    let destinations = shapes.iter().enumerate().map(|(position, shape)| arguments.destination(position, shape));
    let destinations = destinations.collect::<Result<Vec<_>>>()?;

    let hold = program.hold_variables();
    let source =
        |id| program.value(id, arguments.inputs()).map_or_else(|| program.initial(id, &sizes), Value::to_array);
    let sources = program.ids().map(source).collect::<Result<Vec<_>>>()?;
    // Arrays never change, so a run that only reads the variables has what it needs.
    let _hold = hold.filter(|_| !core.updates.is_empty());
    let evaluated = evaluate(core, &sizes, &sources);
    sources.iter().try_for_each(|array| files::check_unchanged(array.as_bytes()))?;
    let mut evaluated = evaluated?;
    // A result that is just a source shares its elements.
    for result in evaluated.updates.iter_mut().chain(&mut evaluated.outputs) {
        *result = files::detached(result)?;
    }

    let variables = core.updates.iter().map(|(variable, _)| program.state[variable.index()].get());
    for (buffer, array) in variables.zip(&evaluated.updates).chain(destinations.into_iter().zip(&evaluated.outputs)) {
        buffer.map_or(Ok(()), |buffer| buffer.assign(array.into()))?;
    }
    Ok(evaluated.outputs)
}

pub(super) fn output_shapes(core: &Core, sizes: &Sizes) -> Result<Vec<Vec<usize>>> {
    let too_large = |output| Error::refused(format!("the {output} is too large"), "use smaller sizes");
    core.outputs
        .iter()
        .map(|(output, node)| core[*node].ty.shape.eval(sizes).ok_or_else(|| too_large(output)))
        .collect()
}
