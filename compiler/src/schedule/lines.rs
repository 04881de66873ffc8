//! What the skeletons of scatters, scans and sorts share: a node seen as rows, and the pieces of their kernels.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::{Arguments, Builder, COLUMN, ELEMENT, Instance, Job, ROW, Skeleton, Slot, Task, fills};
use crate::dtype::DType;
use crate::ir::Type;
use crate::lower::Place;
use crate::scalar::{Expr, Reducer, Scalar};
use crate::size::{Shape, Size};

pub const THREADS: u32 = 256;

/// A tensor seen as the lines along one of its axes. Each is a row, wherever it runs in memory.
#[derive(Clone)]
pub struct Lines {
    pub shape: Shape,
    pub axis: usize,
}

impl Lines {
    fn others(&self) -> Shape {
        self.shape[..self.axis].iter().chain(&self.shape[self.axis + 1..]).collect()
    }

    pub fn rows(&self) -> Size {
        self.others().elements()
    }

    pub fn length(&self) -> &Size {
        &self.shape[self.axis]
    }

    /// The distance in memory between the elements of a row.
    pub fn stride(&self) -> Size {
        self.shape[self.axis + 1..].iter().product()
    }

    /// The index of the element at `column` of an arbitrary [`ROW`].
    pub fn index(&self, column: Size) -> Vec<Size> {
        let mut index = self.others().unflatten(&Size::index(ROW, &self.rows()));
        index.insert(self.axis, column);
        index
    }
}

/// How many adjacent elements a thread takes, and the symbols that must be multiples of that.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Lanes {
    pub count: u32,
    multiples: BTreeSet<Arc<str>>,
}

impl Lanes {
    pub const ONE: Lanes = Lanes { count: 1, multiples: BTreeSet::new() };

    /// As many as divide `extent`, up to `most`, which is a power of two.
    pub fn dividing(job: Job<'_>, extent: &Size, most: u32) -> Lanes {
        let attempt = |count: u32| {
            let is_multiple = |name: &Arc<str>| job.costs.count(&Size::symbol(name)) % f64::from(count) == 0.0;
            let needed = extent.symbols().into_iter().filter(|_| extent.exact_div(&count.into()).is_none());
            let multiples = needed.filter(is_multiple).collect();
            let mut lowering = job.fused.lowering(job.fusion);
            lowering.assume_multiples(&multiples, count);
            lowering.size(extent).exact_div(&count.into()).map(|_| Lanes { count, multiples })
        };
        [8, 4, 2].into_iter().filter(|&count| count <= most).find_map(attempt).unwrap_or(Lanes::ONE)
    }

    /// `builder`, knowing what the vector_width rely on.
    pub fn assumed<'a>(&self, mut builder: Builder<'a>) -> Builder<'a> {
        builder.lowering.assume_multiples(&self.multiples, self.count);
        builder
    }

    /// The vectors in `extent`, and the element at an arbitrary [`COLUMN`] and [`ELEMENT`] of them.
    pub fn split(&self, extent: &Size) -> (Size, Size) {
        let columns = extent.floor_div(&self.count.into());
        let element = Size::index(COLUMN, &columns) * self.count + Size::index(ELEMENT, &self.count.into());
        (columns, element)
    }
}

/// The tasks of one node, while they are being built.
pub struct Steps<'a> {
    blank: Builder<'a>,
    /// Those so far.
    pub tasks: Vec<Task>,
    scratches: usize,
}

/// A tensor in memory.
pub type Stored = (Place, Type);

impl<'a> Steps<'a> {
    pub fn new(blank: Builder<'a>) -> Steps<'a> {
        Steps { blank, tasks: Vec::new(), scratches: 0 }
    }

    pub fn job(&self) -> Job<'a> {
        self.blank.job
    }

    /// A builder for the next kernel.
    pub fn builder(&self) -> Builder<'a> {
        let mut builder = self.blank.restarted();
        builder.lowering.computed.insert(self.job().head().0);
        builder
    }

    /// A new tensor that only these tasks see.
    pub fn scratch(&mut self, dtype: DType, elements: Size) -> Stored {
        self.scratches += 1;
        (Place::Scratch(self.job().head().0, self.scratches), Type { dtype, shape: Shape::from_iter([elements]) })
    }

    /// Adds the launch of `blocks` of `threads`.
    pub fn launch(&mut self, builder: Builder<'_>, filled: Instance, blocks: Size, threads: u32) {
        let (_, node) = self.job().head();
        let points = self.job().fused.core[node.args[node.args.len() - 1]].ty.shape.elements();
        let mut task = builder.finish(Skeleton::Instance(filled), blocks, threads, &points);
        // Templates read scratch tensors in ways that the builder cannot see.
        let is_node = |(place, _): &Stored| matches!(place, Place::Node(_));
        task.in_place.retain(|&(read, write)| is_node(&task.reads[read]) && is_node(&task.writes[write]));
        self.tasks.push(task);
    }
}

/// The statements that set `both` to the combination of `a` and `b`, and `identity` to what changes nothing.
pub fn combining(builder: &mut Builder<'_>, reducer: Reducer, dtype: DType) -> Arguments {
    let operands = ["a", "b"].map(|name| builder.given(name, dtype));
    let both = builder.lowering.body.add(Expr::Apply(reducer.func(), operands.into()), dtype);
    // Adding +0 would lose the sign of a -0.
    let identity = if reducer == Reducer::Sum { Scalar::new(dtype, -0.0) } else { reducer.identity(dtype) };
    let identity = builder.lowering.body.add(Expr::Const(identity), dtype);
    fills! { combine: Slot::new(1).assign("both", both), identity: Slot::new(1).assign("identity", identity) }
}

/// The target of a hole's assignment to the vector `array[item]`.
pub fn each_lane(array: &str, vector_width: u32) -> String {
    format!("{array}[item][{}]", if vector_width > 1 { "element" } else { "0" })
}
