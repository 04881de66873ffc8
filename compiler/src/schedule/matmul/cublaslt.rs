//! Hands large products to cuBLASLt, and convolutions to cuDNN. What a library cannot take, before or after, becomes a map.

use std::collections::BTreeSet;

use super::epilogue;
use crate::cost::Work;
use crate::dtype::DType;
use crate::ir::{Core, Kind, NodeId, Type, View};
use crate::lower::Place;
use crate::scalar::{Expr, Load};
use crate::schedule::matmul::simt::Problem;
use crate::schedule::{Builder, COLUMN, Call, INNER, Job, Matmul, PART, ROW, Routine, Strided, Task, map};
use crate::size::{Size, Var};

/// Below this many flops the generated product is as quick, and saves the launch of its epilogue.
pub const MIN_FLOPS: f64 = 2e7;
/// The share of a generated kernel's time that the library takes for a large product of halves, and its own overhead.
const LIBRARY_SHARE: f64 = 0.94;
const OVERHEAD: f64 = 2e-6;
/// From this many flops on, it keeps this share of the tensor cores of `sm_90` busy.
const LARGE_FLOPS: f64 = 8e9;
/// The library counts rows and matrices in 32 bits, and launches a batch along a grid axis of 16.
const MAX_EXTENT: f64 = i32::MAX as f64;
const MAX_BATCH: f64 = 65535.0;

pub fn is_worthwhile(job: Job<'_>) -> bool {
    let (problem, costs) = (Problem::of(job), job.costs);
    let fits = problem.extents.iter().all(|extent| costs.count(extent) <= MAX_EXTENT);
    costs.may_call(crate::cost::Library::CublasLt)
        && job.fused.core[problem.node].ty.dtype.is_float()
        && costs.count(&problem.flops()) >= MIN_FLOPS
        && costs.count(&problem.extents[0]) <= MAX_BATCH
        && fits
}

/// Whether the library and a map after it are likely to beat a generated kernel that takes `seconds`, or has
/// to compute its operands one element at a time.
pub fn is_quicker(builder: &Builder<'_>, seconds: Option<f64>) -> bool {
    let job = builder.job;
    let (core, problem) = (&job.fused.core, Problem::of(job));
    let ([_, m, n, k], [left, right]) = (&problem.extents, problem.operands(core));
    let operands = [(left, [(ROW, m), (INNER, k)]), (right, [(INNER, k), (COLUMN, n)])];
    let is_direct = operands.into_iter().all(|((node, index), axes)| in_memory(job, node, &index, axes).is_some());
    let is_bare = epilogue::of(builder.restarted(), &problem).is_some()
        || job.fusion.members.iter().all(|member| is_reshaped(core, member.node, problem.node));
    let passes = 2.0 * job.costs.bytes(core[problem.node].ty.dtype, &job.fusion.domain.rows)
        + job.analysis.loads.iter().map(|load| load.bytes).sum::<f64>();
    let epilogue = if is_bare { 0.0 } else { job.costs.seconds(Work { bytes: passes, flops: 0.0, launches: 2.0 }) };
    // The library's best kernels only show their worth on large products, where it has a tile to suit any shape.
    let (flops, results) = (job.costs.count(&problem.flops()), job.costs.count(&job.fusion.domain.rows));
    let target = job.costs.target;
    let is_large = flops >= LARGE_FLOPS && core[problem.node].ty.dtype.is_half();
    let at_peak = |share| 2.0 * OVERHEAD + flops / (share * target.tensor_core_flops()) + results / target.bandwidth;
    let at_best =
        target.architecture().calibration.library_peak_share.filter(|_| is_large).map_or(f64::INFINITY, at_peak);
    // At a new size it may have to load another kernel, which takes milliseconds.
    let is_fixed = problem.extents.iter().all(|extent| extent.as_constant().is_some());
    let wins = |seconds: f64| is_fixed && at_best.min(OVERHEAD + LIBRARY_SHARE * seconds) + epilogue < seconds;
    is_direct && seconds.is_none_or(wins)
}

pub fn build<'a>(builder: impl Fn() -> Builder<'a>) -> Vec<Task> {
    let job = builder().job;
    let (core, problem) = (&job.fused.core, Problem::of(job));
    let [batch, m, n, k] = &problem.extents;
    let (mut tasks, mut reads) = (Vec::new(), Vec::new());
    let [left, right] = problem.operands(core);
    let operands = [(left, [(ROW, m), (INNER, k)]), (right, [(INNER, k), (COLUMN, n)])].map(|((node, index), axes)| {
        let (place, ty, strided) = in_memory(job, node, &index, axes).unwrap_or_else(|| {
            let (place, [(_, rows), (_, columns)]) = (Place::Scratch(problem.node, 1 + reads.len()), axes);
            tasks.push(map::build_copy(builder(), node, place));
            (place, core[node].ty.clone(), Strided::dense(rows, columns))
        });
        reads.push((place, ty));
        strided
    });

    let (result, epilogue) = epilogue::of(builder(), &problem).unzip();
    let home = result.or_else(|| home(job, problem.node));
    let (place, ty) = (home.map_or(Place::Scratch(problem.node, 0), Place::Node), &core[problem.node].ty);
    let epilogue = epilogue.unwrap_or(Epilogue::NONE).map(|addend| {
        reads.push(addend.clone());
        reads.len() - 1
    });
    let is_spare = |&at: &usize| {
        let (own, whole) = &reads[at];
        whole.shape.elements() == ty.shape.elements() && reads.iter().filter(|(other, _)| other == own).count() == 1
    };
    let in_place = epilogue.residual.filter(is_spare).map(|at| (at, 0)).into_iter().collect();
    let tf32 = job.costs.allows_tf32() && ty.dtype == DType::F32;
    let origins: BTreeSet<_> = match result {
        Some(_) => computed(builder()).into_iter().map(|node| core[node].origin).collect(),
        None => [core[problem.node].origin].into(),
    };
    let [a, b] = operands;
    let matmul = Matmul {
        dtype: ty.dtype,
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
        call: Call::Library(Box::new(Routine::Matmul(matmul))),
        reads,
        writes: vec![(place, ty.clone())],
        in_place,
        flops: problem.flops() + batch * m * n * epilogue.addends().count(),
        origins: origins.into_iter().collect(),
    });
    tasks.extend(finish(builder(), problem.node, home, None));
    tasks
}

/// The fusion's product, and the nodes of its epilogue.
fn computed(mut builder: Builder<'_>) -> BTreeSet<NodeId> {
    builder.stores_at(&Size::index(ROW, &builder.domain().rows));
    builder.lowering.computed
}

/// A stored member that is `product` in another shape, into which the library can write it.
pub fn home(job: Job<'_>, product: NodeId) -> Option<NodeId> {
    let mut members = job.fusion.members.iter().map(|member| member.node);
    members.find(|&node| job.fused.is_stored(node) && is_reshaped(&job.fused.core, node, product))
}

/// The map that computes what is left of the fusion, if anything is, once the library has written `home`, or else the
/// first scratch tensor of `product`. `offset` is where each element of that lies, if they are not in row-major order.
pub fn finish(mut builder: Builder<'_>, product: NodeId, home: Option<NodeId>, offset: Option<Size>) -> Option<Task> {
    let (job, place) = (builder.job, home.map_or(Place::Scratch(product, 0), Place::Node));
    builder.precomputed.push(Precomputed { node: product, place, position: offset });
    builder.precomputed.extend(home.map(|node| Precomputed { node, place, position: None }));
    let is_left = job.fusion.members.iter().any(|member| job.fused.is_stored(member.node) && Some(member.node) != home);
    is_left.then(|| map::build(builder))
}

/// Whether `node` has the elements of `of` in the same order.
fn is_reshaped(core: &Core, node: NodeId, of: NodeId) -> bool {
    let (from, to) = (&core[of].ty.shape, &core[node].ty.shape);
    let in_order = |view: &View| view.mask.is_empty() && from.flatten(&view.index) == to.flatten(&to.indices());
    let whole = core[node].args == [of] && from.elements() == to.elements();
    node == of || (whole && matches!(&core[node].kind, Kind::View(view) if in_order(view)))
}

/// Where the matrices of `node` lie, if strides can describe that. `axes` are the variables and extents of its rows
/// and columns in `index`.
pub fn in_memory(
    job: Job<'_>,
    node: NodeId,
    index: &[Size],
    axes: [(Var, &Size); 2],
) -> Option<(Place, Type, Strided)> {
    let mut lowering = job.fused.lowering(job.fusion);
    let value = lowering.read(node, index);
    let Expr::Load(Load { slot, offset, guard: None }) = &lowering.body[value].expr else { return None };
    let (start, strides) = offset.as_strided(INNER.index() + 1)?;
    let [rows, columns] = axes.map(|(var, extent)| (&strides[var.index()], extent));
    let layout = |(stride, count): (&Size, &Size), (step, length): (&Size, &Size), transposed| {
        let leading = if *count == 1 { length } else { stride };
        let batch_stride = strides[PART.index()].clone();
        let legal = (*step == 1 || *length == 1) && length.at_most(leading) && batch_stride.is_nonnegative();
        legal.then(|| Strided { start: start.clone(), transposed, leading: leading.clone(), batch_stride })
    };
    let strided = layout(rows, columns, false).or_else(|| layout(columns, rows, true))?;
    lowering.reads.get_index(*slot).map(|(place, ty)| (*place, ty.clone(), strided))
}
