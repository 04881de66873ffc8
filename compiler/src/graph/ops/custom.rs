//! The user's own kernels, as nodes.

use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::graph::op::operations;
use crate::graph::param::data_params;
use crate::graph::{Graph, Tensor};
use crate::ir::{self, Grid, Host, Kind, Type};
use crate::size::{Shape, Size};

/// The most threads in a block, along x, y and z and in all.
const MOST_THREADS: [i64; 3] = [1024, 1024, 64];
const MOST_BLOCKS: [i64; 3] = [i32::MAX as i64, 65_535, 65_535];

#[derive(serde::Serialize, serde::Deserialize)]
#[serde(transparent)]
struct DTypes(Vec<DType>);

data_params!(DTypes);

operations! {
    impl Graph {
        /// Launches a kernel of your own, from the CUDA `source`. Each output is a result, with its one of `dtypes` and
        /// `shapes`, and starts with any contents or as its one of `starts`. `call` is C++ such as
        /// `"scale<f32>(in0, out0, size0, 0.5f)"`, on the `inputs`, the outputs and the `sizes`. `blocks` and `threads`
        /// have one to three extents. A file that has one is code, and loads only with `--allow-kernels`. In Rust, it
        /// is `symfuse::device::CustomOp`.
        Custom: fn new_custom(
            g, call: String, inputs: Vec<Tensor<'g>>, dtypes: DTypes, shapes: Vec<Shape>, blocks: Vec<Size>,
            threads: Vec<i64>, source: String, sizes: Vec<Size> = [], shared_bytes: Size = 0,
            starts: Vec<Option<Tensor<'g>>> = [],
        ) -> Vec<Tensor<'g>> {
            let host = g.state.borrow().host.ok_or_else(|| {
                Error::new("the graph has a kernel of its own, which is code that could do anything on this machine")
                    .help("if you trust it, pass `--allow-kernels`, or load it with `files::load_graph_with_kernels`")
            })?;
            let (outputs, starts) = outputs(g, dtypes.0, shapes, starts)?;
            let grid = grid(g, blocks, threads, shared_bytes)?;
            let unwritten = outputs.iter().filter(|(_, started)| !started).map(|(ty, _)| ty.shape.elements());
            let launched: Size = grid.blocks.iter().product();
            for elements in unwritten {
                let error = || Error::new(format!("a grid of {launched} blocks cannot write {elements} elements"));
                g.require_at_most(&elements.minimum(&Size::ONE), &launched, error)?;
            }
            for size in &sizes {
                g.require_at_most(&Size::ZERO, size, || Error::new(format!("the kernel's size {size} is negative")))?;
            }
            let it = ir::Custom { source, call, outputs, sizes, grid, host };
            Ok(g.tuple(Kind::Custom(it.into()), &[inputs, starts].concat()))
        }
    }
}

/// The type of each output and whether it is started, and the values that those start with.
type Outputs<'g> = (Vec<(Type, bool)>, Vec<Tensor<'g>>);

fn outputs<'g>(
    g: &Graph,
    dtypes: Vec<DType>,
    shapes: Vec<Shape>,
    starts: Vec<Option<Tensor<'g>>>,
) -> Result<Outputs<'g>> {
    let count = dtypes.len();
    if count == 0 || shapes.len() != count || ![0, count].contains(&starts.len()) {
        let message = format!("the outputs have {count} dtypes, {} shapes and {} starts", shapes.len(), starts.len());
        return Err(Error::new(message).help("give at least one output, with one of each; `starts` may be left out"));
    }
    let mut outputs = Vec::new();
    let mut values = Vec::new();
    for (at, (dtype, shape)) in dtypes.into_iter().zip(shapes).enumerate() {
        g.require_shape(&shape)?;
        let ty = Type { dtype, shape };
        let start = starts.get(at).copied().flatten();
        if let Some(start) = start {
            let error = || Error::new(format!("an output of {ty} cannot start as {start:?}"));
            values.push(if start.dtype() == dtype { start.conform(&ty.shape, error) } else { Err(error()) }?);
        }
        outputs.push((ty, start.is_some()));
    }
    Ok((outputs, values))
}

fn grid(g: &Graph, blocks: Vec<Size>, threads: Vec<i64>, shared_bytes: Size) -> Result<Grid> {
    let fits = threads.iter().zip(MOST_THREADS).all(|(extent, most)| (1..=most).contains(extent));
    if !(1..=3).contains(&threads.len()) || !fits || threads.iter().product::<i64>() > MOST_THREADS[0] {
        let help =
            format!("give one to three extents, at most {MOST_THREADS:?}, and {} threads in all", MOST_THREADS[0]);
        return Err(Error::new(format!("a block cannot have {threads:?} threads")).help(help));
    }
    if !(1..=3).contains(&blocks.len()) {
        return Err(Error::new(format!("a grid has one to three extents, not {}", blocks.len())));
    }
    let limits = blocks.iter().zip(MOST_BLOCKS).map(|(extent, most)| (extent, most, "blocks along an axis"));
    for (size, most, what) in limits.chain([(&shared_bytes, i32::MAX.into(), "bytes of shared memory")]) {
        let error = || Error::new(format!("a launch cannot have {size} {what}")).help(format!("keep to 0..={most}"));
        g.require_at_most(&Size::ZERO, size, error)?;
        g.require_at_most(size, &most.into(), error)?;
    }
    Ok(Grid {
        blocks: std::array::from_fn(|axis| blocks.get(axis).cloned().unwrap_or(Size::ONE)),
        threads: std::array::from_fn(|axis| threads.get(axis).map_or(1, |&extent| extent as u32)),
        shared_bytes,
    })
}

/// The fields of a `Custom` operation, which the runtime gathers.
#[derive(Clone, Debug, Default)]
#[allow(missing_docs)]
pub struct CustomCall<'g> {
    pub call: String,
    pub inputs: Vec<Tensor<'g>>,
    /// The dtype, shape and start of each.
    pub outputs: Vec<(DType, Shape, Option<Tensor<'g>>)>,
    pub blocks: Vec<Size>,
    pub threads: Vec<i64>,
    pub source: String,
    pub sizes: Vec<Size>,
    pub shared_bytes: Size,
}

impl<'g> CustomCall<'g> {
    /// Adds the operation to `g`, and returns its `count` results.
    #[track_caller]
    pub fn apply(self, g: &'g Graph, count: usize, host: Host) -> Vec<Tensor<'g>> {
        let CustomCall { call, inputs, outputs, blocks, threads, source, sizes, shared_bytes } = self;
        if outputs.len() != count {
            g.fail(Error::new(format!("the kernel has {} outputs, but {count} are taken", outputs.len())));
        }
        g.state.borrow_mut().host = Some(host);
        let (dtypes, shapes, mut starts): (Vec<_>, Vec<_>, Vec<_>) = outputs.into_iter().collect();
        if starts.iter().all(Option::is_none) {
            starts.clear();
        }
        let results =
            g.new_custom(call, inputs, DTypes(dtypes), shapes, blocks, threads, source, sizes, shared_bytes, starts);
        g.exactly(count, results)
    }
}
