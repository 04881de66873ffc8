//! Schedules factorisations and triangular systems.
//!
//! Both work in place: the argument is first copied to where the result goes, which is free if nothing else needs it.
//! A few large matrices then go to NVIDIA's libraries, and all others through the kernels in `panels`.

mod matrices;
mod panels;

use self::matrices::Matrices;
use super::{
    Arguments, Builder, COLUMN, Call, Instance, Job, PART, ROW, Routine, Skeleton, Strided, Task, fills, map, matmul,
};
use crate::dtype::DType;
use crate::fault::Claim;
use crate::ir::{Factor, Kind, NodeId, Triangle, Type};
use crate::lower::Place;
use crate::size::{Shape, Size};

/// The libraries take the matrices of a batch one after another, so they need this many rows for each to be quicker.
const MIN_ROWS_PER_MATRIX: f64 = 256.0;
const THREADS: u32 = 256;

/// The tensors that pass between the steps. The positions before them are those of a factorisation's parts.
const SWAPS: usize = 3;
const VERDICTS: usize = 4;
const TRIANGLES: usize = 5;

/// All that the sizes decide.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Variant {
    Library,
    Panels(panels::Variant),
}

/// The node of a fusion, and the tasks that compute it so far.
struct Problem<'a> {
    blank: Builder<'a>,
    node: NodeId,
    /// The type of the result, or of the factors.
    ty: Type,
    batch_shape: Shape,
    /// The result is `[batch, n, k]`.
    batch: Size,
    n: Size,
    k: Size,
    tasks: Vec<Task>,
}

/// The node of `job`, and the argument that its result is written over.
fn subject(job: Job<'_>) -> (NodeId, NodeId) {
    let (id, node) = job.head();
    (id, node.args[node.args.len() - 1])
}

fn extents(shape: &Shape) -> (Shape, [Size; 2]) {
    let (batch, matrix) = shape.split_at(shape.len() - 2);
    (batch.into(), [matrix[0].clone(), matrix[1].clone()])
}

/// The variants that can do the job, of which the first is likely to be the quickest.
pub fn candidates(job: Job<'_>) -> Vec<Variant> {
    let (batch, matrix) = extents(&job.fused.core[subject(job).1].ty.shape);
    let (batch, [n, k]) = (job.costs.count(&batch.elements()), matrix.map(|size| job.costs.count(&size)));
    let generated = Variant::Panels(panels::choose(n));
    // The libraries count elements in 32 bits.
    if !job.costs.may_call(crate::cost::Library::Cusolver)
        || batch > n
        || batch == 0.0
        || n * n.max(k) > f64::from(i32::MAX)
    {
        vec![generated]
    } else if n >= batch * MIN_ROWS_PER_MATRIX {
        vec![Variant::Library, generated]
    } else {
        vec![generated, Variant::Library]
    }
}

pub fn build(blank: Builder<'_>, variant: Variant) -> Vec<Task> {
    let ((node, arg), core) = (subject(blank.job), blank.core());
    let (ty, (batch_shape, [n, k])) = (core[arg].ty.clone(), extents(&core[arg].ty.shape));
    let mut problem = Problem { blank, node, ty, batch: batch_shape.elements(), batch_shape, n, k, tasks: Vec::new() };
    match core[node].kind {
        Kind::Factor(kind) => problem.factor(kind, arg, variant),
        Kind::Solve(triangle) => problem.solve(triangle, [core[node].args[0], arg], variant),
        _ => {}
    }
    problem.tasks
}

impl<'a> Problem<'a> {
    fn factor(&mut self, kind: Factor, arg: NodeId, variant: Variant) {
        let factors = self.copy(arg, self.blank.job.part(0)).transposed();
        let integers = |at, size| (Place::Scratch(self.node, at), Type { dtype: DType::I32, shape: [size].into() });
        let (swaps, verdicts) = (integers(SWAPS, &self.batch * &self.n), integers(VERDICTS, self.batch.clone()));
        let swaps = (kind == Factor::Lu).then_some(swaps);
        match variant {
            Variant::Library => {
                let writes = [factors.tensor.clone(), verdicts.clone()].into_iter().chain(swaps.clone()).collect();
                self.call(Routine::Factor(kind), None, writes);
            }
            Variant::Panels(variant) => panels::factor(self, variant, &factors, swaps.as_ref()),
        }
        self.count_flops(
            (&self.ty.shape.elements() * &self.n * if swaps.is_some() { 2 } else { 1 }).floor_div(&3.into()),
        );

        let mut builder = self.builder();
        if let Some((place, ty)) = &swaps {
            let (job, types) = (builder.job, kind.element_types(&self.ty));
            let [rows, sign] = [1, 2].map(|at| builder.writes(job.part(at), &types[at]));
            let count = &self.batch * self.n.maximum(&Size::ONE);
            let fills = fills! { n: &self.n, count: &count, swaps: builder.reads(*place, ty), rows, sign };
            self.launch(builder, "linalg/permutation", fills, count.ceil_div(&THREADS.into()), THREADS);
        } else {
            // What the library leaves on the diagonal of a matrix that it gives up on is not documented.
            let given_up = (variant == Variant::Library).then(|| builder.reads(verdicts.0, &verdicts.1));
            let is_bad = given_up.map_or("!(pivot > 0)".into(), |name| format!("!(pivot > 0) || {name}[part] != 0"));
            // The factors count as written, so that no reader of them can report a later fault first.
            self.check(builder, &factors, Claim::PositiveDefinite, &is_bad);
        }
    }

    fn solve(&mut self, triangle: Triangle, [matrices, right]: [NodeId; 2], variant: Variant) {
        let (n, job) = (self.n.clone(), self.blank.job);
        let mut index = self.batch_shape.unflatten(&Size::index(PART, &self.batch));
        index.extend([ROW, COLUMN].map(|var| Size::index(var, &n)));
        let (place, ty, strided) =
            matmul::in_memory(job, matrices, &index, [(ROW, &n), (COLUMN, &n)]).unwrap_or_else(|| {
                let place = Place::Scratch(self.node, TRIANGLES);
                self.tasks.push(map::build_copy(self.builder(), matrices, place));
                (place, job.fused.core[matrices].ty.clone(), Strided::dense(&n, &n))
            });
        let a = Matrices::new((place, ty), false, &strided);
        let x = self.copy(right, Place::Node(self.node));
        if !triangle.unit {
            let mut builder = self.builder();
            // The solution counts as written, so that the faults of a chain of solutions come in order.
            builder.writes(x.tensor.0, &x.tensor.1);
            self.check(builder, &a, Claim::Invertible, "pivot == 0");
        }
        match variant {
            Variant::Library => self.call(Routine::Solve(triangle), Some((a.tensor, strided)), vec![x.tensor]),
            Variant::Panels(variant) => panels::solve(self, variant, triangle, a, x),
        }
        self.count_flops(self.ty.shape.elements() * n);
    }

    /// Puts the elements of `arg` in `place`, to be worked on there.
    fn copy(&mut self, arg: NodeId, place: Place) -> Matrices {
        let (from, to) = (map::in_memory(self.builder(), arg, place, &mut self.tasks), (place, self.ty.clone()));
        if from.0 != place {
            self.tasks.push(Task { in_place: vec![(0, 0)], ..self.task(Call::Copy, vec![from], vec![to.clone()]) });
        }
        Matrices::new(to, true, &Strided::dense(&self.n, &self.k))
    }

    /// Fails the run with `claim` at the first matrix of `a` that has a `pivot` for which `is_bad` holds.
    fn check(&mut self, mut builder: Builder<'a>, a: &Matrices, claim: Claim, is_bad: &str) {
        let (count, origin) = (&self.batch * &self.n, builder.core()[self.node].origin);
        let fills = fills! {
            n: &self.n, count: &count, is_bad,
            code: claim as i64,
            origin: builder.lowering.blame(origin),
            matrices: Matrices::named(&mut builder, [("a", a)]),
        };
        self.launch(builder, "linalg/pivots", fills, count.ceil_div(&THREADS.into()), THREADS);
    }

    fn call(&mut self, routine: Routine, triangles: Option<((Place, Type), Strided)>, writes: Vec<(Place, Type)>) {
        let (reads, triangles) = triangles.unzip();
        let call = Call::Solver { routine, extents: [&self.batch, &self.n, &self.k].map(Size::clone), triangles };
        self.tasks.push(self.task(call, reads.into_iter().collect(), writes));
    }

    fn launch(
        &mut self,
        builder: Builder<'a>,
        template: &'static str,
        mut fills: Arguments,
        blocks: Size,
        threads: u32,
    ) {
        fills.extend(fills! { element: self.ty.dtype });
        self.tasks.push(builder.finish(
            Skeleton::Instance(Instance::new(template, fills)),
            blocks,
            threads,
            &Size::ZERO,
        ));
    }

    fn builder(&self) -> Builder<'a> {
        let mut builder = self.blank.restarted();
        builder.lowering.computed.insert(self.node);
        builder
    }

    fn task(&self, call: Call, reads: Vec<(Place, Type)>, writes: Vec<(Place, Type)>) -> Task {
        let origins = vec![self.blank.core()[self.node].origin];
        Task { call, reads, writes, in_place: Vec::new(), flops: Size::ZERO, origins }
    }

    /// Puts all the arithmetic down to the last task.
    fn count_flops(&mut self, flops: Size) {
        if let Some(task) = self.tasks.last_mut() {
            task.flops = &task.flops + flops;
        }
    }
}
