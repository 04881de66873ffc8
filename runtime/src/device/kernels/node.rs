//! One of the user's kernels as a node of a graph.

use bytemuck::Pod;
use symfuse_compiler::error::Error as Refusal;
use symfuse_compiler::graph::CustomCall;
use symfuse_compiler::ir::{Core, Host};
use symfuse_compiler::kernels::literal;
use symfuse_compiler::size::Size;

use super::Source;
use crate::{Array, DType, Device, Element, Graph, NO_INPUTS, Options, Program, Result, Shape, Tensor};

/// The threads in a block, where only their total is given.
const BLOCK: i64 = 256;

/// A launch of your own kernel inside a graph. Give its arguments in the order of its parameters, then its grid.
///
/// A tensor is in row-major order, and may be taken as `T*`, `symfuse::Span<T>` or `symfuse::Strided<T, RANK>`, where an
/// input's `T` is `const`. [`Tensor::with_gradient`] gives a result its gradient, which may be another kernel's.
///
/// ```
/// use symfuse::device::{CustomOp, Source};
/// use symfuse::prelude::*;
///
/// let source = Source::new(
///     "template <class T> __global__ void shift(const T* x, T* y, long long n, T by) {
///        const long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x;
///        if (i < n) y[i] = x[i] + by;
///      }",
/// );
/// let g = Graph::new();
/// let n = g.size("n");
/// let x = g.input("x", F32, [n]);
/// let shift = CustomOp::new(&source, "shift<f32>").input(x * 2.0).output(F32, [n]).size(n).number(0.5f32).threads(n);
/// // SAFETY: each of the first `n` threads reads and writes its own element.
/// let [y] = unsafe { shift.apply(&g) };
/// g.output("y", y);
///
/// let outputs = Device::emulated()?.compile(&g)?.run([("x", &Array::from(vec![1f32, 2.]))])?;
/// assert_eq!(outputs["y"].as_slice::<f32>()?, [2.5, 4.5]);
/// # Ok::<(), symfuse::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct CustomOp<'g> {
    /// Its call is only the kernel's name so far.
    fields: CustomCall<'g>,
    arguments: Vec<String>,
}

impl<'g> CustomOp<'g> {
    /// A launch of `kernel`, which is spelled as for [`Device::module`].
    pub fn new(source: &Source, kernel: &str) -> CustomOp<'g> {
        let fields = CustomCall { call: kernel.into(), source: source.text.clone(), ..CustomCall::default() };
        CustomOp { fields, arguments: Vec::new() }
    }

    fn argument(mut self, spelling: String) -> Self {
        self.arguments.push(spelling);
        self
    }

    /// A tensor that the kernel reads.
    pub fn input(mut self, tensor: Tensor<'g>) -> Self {
        self.fields.inputs.push(tensor);
        let name = format!("in{}", self.fields.inputs.len() - 1);
        self.argument(name)
    }

    /// A tensor that the kernel reads if it is there, and otherwise a null pointer.
    pub fn optional(self, tensor: Option<Tensor<'g>>) -> Self {
        match tensor {
            Some(tensor) => self.input(tensor),
            None => self.argument("{}".into()),
        }
    }

    /// A result, every element of which the kernel writes.
    pub fn output(self, dtype: DType, shape: impl Into<Shape>) -> Self {
        self.result(dtype, shape.into(), None)
    }

    /// A result that starts as a copy of `start`, such as the zeros that the kernel adds to.
    pub fn output_from(self, start: Tensor<'g>) -> Self {
        self.result(start.dtype(), start.shape().into_iter().collect(), Some(start))
    }

    fn result(mut self, dtype: DType, shape: Shape, start: Option<Tensor<'g>>) -> Self {
        self.fields.outputs.push((dtype, shape, start));
        let name = format!("out{}", self.fields.outputs.len() - 1);
        self.argument(name)
    }

    /// A size, whose value comes with each run. It is an `i64`, which C++ converts to the parameter's type.
    pub fn size(mut self, size: impl Into<Size>) -> Self {
        self.fields.sizes.push(size.into());
        let name = format!("size{}", self.fields.sizes.len() - 1);
        self.argument(name)
    }

    /// A number that is the same in every run.
    pub fn number<T: Element>(self, number: T) -> Self {
        self.argument(literal(number))
    }

    /// A struct that is the same in every run. Its size is checked against the parameter's.
    pub fn value<T: Pod>(self, value: &T) -> Self {
        let bytes: Vec<_> = bytemuck::bytes_of(value).iter().map(u8::to_string).collect();
        self.argument(format!("symfuse::Bytes<{}>{{{{{}}}}}", bytes.len(), bytes.join(", ")))
    }

    /// At least `count` threads along x, in blocks of 256.
    pub fn threads(self, count: impl Into<Size>) -> Self {
        self.grid([count.into().ceil_div(&BLOCK.into())], [BLOCK as usize])
    }

    /// The blocks in the grid and the threads in a block, each along x and then perhaps y and z.
    pub fn grid(mut self, blocks: impl Into<Shape>, threads: impl AsRef<[usize]>) -> Self {
        self.fields.blocks = blocks.into().to_vec();
        self.fields.threads = threads.as_ref().iter().map(|&extent| extent as i64).collect();
        self
    }

    /// Gives each block this much `extern __shared__` memory.
    pub fn shared_bytes(mut self, bytes: impl Into<Size>) -> Self {
        self.fields.shared_bytes = bytes.into();
        self
    }

    /// Adds it to `g`, and returns its `N` outputs.
    ///
    /// Like any node it is merged with an equal one, and dropped if nothing needs it. The C++ compiler checks the
    /// arguments against the parameters when the graph's kernels are built.
    ///
    /// # Safety
    /// At any sizes and on any inputs that the graph is run with, the kernel must keep within its tensors, write only
    /// its outputs, and have no data race. On `emulated` and `cpu` it is code that runs in this process.
    #[track_caller]
    pub unsafe fn apply<const N: usize>(mut self, g: &'g Graph) -> [Tensor<'g>; N] {
        self.fields.call += &format!("({})", self.arguments.join(", "));
        let results = self.fields.apply(g, N, HOST);
        std::array::from_fn(|at| results[at])
    }
}

/// Whoever puts this in a graph vouches for the graph's kernels.
pub(crate) const HOST: Host = Host(|core| {
    emulate(core).map_err(|error| {
        let help = "a kernel that needs more of CUDA than `emulated` has, such as inline PTX, runs only on a GPU";
        Refusal::new(format!("cpu runs your kernels on the emulated device, where this one failed: {error}")).help(help)
    })
});

fn emulate(core: Core) -> Result<Vec<Array>> {
    let outputs = Program::new(&Device::emulated()?, core, &Options::default())?.run(NO_INPUTS)?;
    Ok(outputs.into_iter().map(|(_, array)| array).collect())
}
