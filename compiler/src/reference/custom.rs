//! The user's kernels, which only something that runs CUDA can give a meaning.

use super::strided::Strided;
use crate::array::Array;
use crate::error::Result;
use crate::ir::{Core, Custom, Kind, Origin, OriginId, Output};
use crate::size::Sizes;

/// The parts of `it`, from a graph of that one node on constants.
pub fn launch(it: &Custom, args: &[Strided], sizes: &Sizes, origin: &Origin) -> Result<Vec<Array>> {
    let mut alone = Core::default();
    alone.interface.origins.push(origin.clone());
    let origin = OriginId::new(0);
    let args = args.iter().map(|arg| alone.add(Kind::Constant(arg.to_array()?), &[], origin));
    let args = args.collect::<Result<Vec<_>>>()?;
    let parts = alone.builder(origin).tuple(Kind::Custom(it.map_sizes(&|size| size.bind(sizes)).into()), &args)?;
    alone.outputs = parts.into_iter().map(|part| (Output::Named(part.to_string()), part)).collect();
    (it.host.0)(alone)
}
