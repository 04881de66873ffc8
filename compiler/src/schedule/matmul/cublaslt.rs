//! Hands large matmuls to cuBLASLt. What the library cannot take, before or after, becomes an elementwise kernel.
//!
//! In `relu(x @ w + b)` it adds the bias only if that is all there is. Here it writes `x @ w`, in `f32` if
//! those are halves, and a map does the rest.

use std::collections::BTreeSet;

use super::cublaslt_epilogue::{self, MatchedEpilogue};
use crate::cost::{Library, MatmulExtents, Work};
use crate::dtype::DType;
use crate::fuse::MatmulProblem;
use crate::ir::{Core, Kind, NodeId, Type};
use crate::lower::Place;
use crate::patterns::{MatrixLayout, adds_bias, matrix_index};
use crate::schedule::{
    Assumptions, Builder, COLUMN, Call, Epilogue, INNER, Job, Matmul, PART, Precomputed, ROW, Routine, Strided, Task,
    map,
};
use crate::size::{Size, Var};

/// Below this many flops the generated matmul is as quick, and saves the launch of its epilogue.
pub const MIN_FLOPS: f64 = 2e7;
/// The library counts in 32 bits, and launches a batch along a grid axis of 16.
const MAX_EXTENT: f64 = i32::MAX as f64;
const MAX_BATCH: f64 = 65535.0;

/// An operand where a library can read it.
pub struct StridedOperand {
    pub place: Place,
    pub ty: Type,
    pub strided: Strided,
}

/// That of the result too, unless the matmul leaves the sums of halves in `f32`.
pub fn operand_dtype(job: Job<'_>, problem: &MatmulProblem) -> DType {
    let core = &job.fused.core;
    core[core[problem.nodes[0]].args[0]].ty.dtype
}

pub fn is_worthwhile(job: Job<'_>, problem: &MatmulProblem) -> bool {
    let costs = job.costs;
    costs.may_call(Library::CublasLt)
        && job.fused.core[problem.nodes[0]].ty.dtype.is_float()
        && costs.count(&problem.flops()) >= MIN_FLOPS
        && costs.count(&problem.extents.batch) <= MAX_BATCH
        && problem.extents.all().iter().all(|extent| costs.count(extent) <= MAX_EXTENT)
}

/// Whether the library and a map after it are likely to beat a generated kernel that takes `seconds`, or that has to
/// compute its operands one element at a time.
pub fn is_quicker(job: Job<'_>, problem: &MatmulProblem, seconds: Option<f64>) -> bool {
    let core = &job.fused.core;
    let matmul = problem.nodes[0];
    if core[matmul].args.iter().any(|&operand| strided_operand(job, operand).is_none()) {
        return false;
    }
    let Some(generated) = seconds else { return true };
    // At a new size it may have to load another kernel, which takes milliseconds.
    if problem.extents.all().iter().any(|extent| extent.as_constant().is_none()) {
        return false;
    }
    let dtype = operand_dtype(job, problem);
    let needs_no_map = job.fusion.members.iter().all(|member| is_reshaped(core, member.node, matmul))
        && home(job, matmul).is_some()
        || cublaslt_epilogue::recognise(Builder::new(job, &Assumptions::default()), problem).is_some();
    let loaded: f64 = job.analysis.loads.iter().map(|load| load.bytes).sum();
    let passed = job.costs.bytes(scratch_dtype(job, matmul), &job.fusion.domain.rows);
    let map = Work { bytes: 2.0 * passed + loaded, flops: 0.0, launches: 2.0 };
    let library = job.costs.cublaslt_seconds(&problem.extents.map(|size| job.costs.count(size)), dtype, generated);
    library + if needs_no_map { 0.0 } else { job.costs.seconds(map) } < generated
}

pub fn build(builder: Builder<'_>, problem: &MatmulProblem) -> Vec<Task> {
    let job = builder.job;
    let core = builder.core();
    let matmul = problem.nodes[0];
    let ty = &core[matmul].ty;
    let mut tasks = Vec::new();
    let mut reads = Vec::new();
    let operands = [0, 1].map(|position| {
        let node = core[matmul].args[position];
        let operand = strided_operand(job, node).unwrap_or_else(|| {
            let place = Place::Scratch(matmul, 1 + position);
            let ty = core[node].ty.clone();
            let matrix = &ty.shape[ty.shape.len() - 2..];
            tasks.push(map::build_copy(builder.restarted(), node, place));
            StridedOperand { place, strided: Strided::dense(&matrix[0], &matrix[1]), ty }
        });
        reads.push((operand.place, operand.ty));
        operand.strided
    });

    let matched = cublaslt_epilogue::recognise(builder.restarted(), problem);
    let home = matched.as_ref().map(|matched| matched.result).or_else(|| home(job, matmul));
    let written = Type { dtype: if home.is_some() { ty.dtype } else { scratch_dtype(job, matmul) }, ..ty.clone() };
    let computed = matched.as_ref().map_or_else(|| BTreeSet::from([matmul]), |matched| matched.nodes.clone());
    let epilogue = matched.map_or(Epilogue::NONE, |MatchedEpilogue { epilogue, .. }| epilogue).map(|addend| {
        reads.push(addend.clone());
        reads.len() - 1
    });
    // The result may take the place of a residual that is of its size, and is no operand too.
    let is_spare = |&at: &usize| {
        let (place, whole) = &reads[at];
        whole.shape.elements() == ty.shape.elements() && reads.iter().filter(|(other, _)| other == place).count() == 1
    };
    let MatmulExtents { batch, m, n, k } = &problem.extents;
    let dtype = operand_dtype(job, problem);
    let tf32 = job.costs.allows_tf32() && dtype == DType::F32;
    let [a, b] = operands;
    let call = Matmul {
        dtype,
        result: written.dtype,
        batch: batch.clone(),
        m: m.clone(),
        n: n.clone(),
        k: k.clone(),
        a,
        b,
        epilogue,
        tf32,
    };
    tasks.push(Task {
        call: Call::Library(Box::new(Routine::Matmul(call))),
        in_place: epilogue.residual.filter(is_spare).map(|at| (at, 0)).into_iter().collect(),
        reads,
        writes: vec![(home.map_or(Place::Scratch(matmul, 0), Place::Node), written.clone())],
        flops: problem.flops() + batch * m * n * epilogue.addends().count(),
        origins: crate::schedule::builder::origins_of(core, computed),
    });
    tasks.extend(rest_of_fusion(builder, matmul, written.dtype, home, None));
    tasks
}

/// The dtype in which the library leaves `matmul` for a map. Sums that have yet to get their bias are not rounded.
fn scratch_dtype(job: Job<'_>, matmul: NodeId) -> DType {
    let core = &job.fused.core;
    let has_bias = job.fusion.members.iter().any(|member| adds_bias(core, member.node));
    if has_bias { core[matmul].ty.dtype.computed_as() } else { core[matmul].ty.dtype }
}

/// A stored member that is `matmul` in another shape, into which a library can write it.
pub fn home(job: Job<'_>, matmul: NodeId) -> Option<NodeId> {
    let members = job.fusion.members.iter().map(|member| member.node);
    let is_dense = |node: &NodeId| job.fused.is_stored(*node) && !job.fused.slices.of.contains_key(node);
    members.filter(is_dense).find(|&node| is_reshaped(&job.fused.core, node, matmul))
}

/// The map that computes what is left of the fusion, if anything is, once a library has written `home`, or else the first
/// scratch tensor of `matmul`, as `dtype`. `position` is where each element lies, if they are not in row-major order.
pub fn rest_of_fusion(
    mut builder: Builder<'_>,
    matmul: NodeId,
    dtype: DType,
    home: Option<NodeId>,
    position: Option<Size>,
) -> Option<Task> {
    let job = builder.job;
    let place = home.map_or(Place::Scratch(matmul, 0), Place::Node);
    builder.precomputed.push(Precomputed { node: matmul, place, dtype, position });
    builder.precomputed.extend(home.map(|node| Precomputed { node, place, dtype, position: None }));
    let is_left = job.fusion.members.iter().any(|member| job.fused.is_stored(member.node) && Some(member.node) != home);
    is_left.then(|| map::build(builder))
}

/// Whether `node` has the elements of `original` in the same order.
fn is_reshaped(core: &Core, node: NodeId, original: NodeId) -> bool {
    let is_view = matches!(&core[node].kind, Kind::View(view) if view.is_reshape_of(&core[original].ty.shape));
    node == original || (core[node].args == [original] && is_view)
}

/// Where the matrices of `node` lie, if BLAS's strides can describe that.
pub fn strided_operand(job: Job<'_>, node: NodeId) -> Option<StridedOperand> {
    let Type { dtype, shape } = &job.fused.core[node].ty;
    let load = job.fused.lowering(job.fusion).plain_load(node, &matrix_index(shape, ROW, COLUMN), *dtype)?;
    let axis = |var: Var, from_end: usize| (var, &shape[shape.len() - from_end]);
    let layout = MatrixLayout::of(&load.offset, axis(ROW, 2), axis(COLUMN, 1)).filter(|_| load.guard.is_none())?;
    let (start, strides) = layout.start.as_strided(INNER.index() + 1)?;
    let batch_stride = Some(strides[PART.index()].clone()).filter(Size::is_nonnegative)?;
    let transposed = layout.leading_dimension().is_none();
    let leading = if transposed { layout.transposed() } else { layout }.leading_dimension()?.clone();
    Some(StridedOperand {
        place: load.place,
        ty: load.ty,
        strided: Strided { start, transposed, leading, batch_stride },
    })
}
