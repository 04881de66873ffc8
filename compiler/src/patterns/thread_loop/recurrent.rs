//! Loops whose state meets only in matmuls with weights, as in a recurrent network.
//!
//! A cell multiplies `h` of `[batch, 512]` by weights of `[512, 2048]`, and then combines the columns `j`, `512 + j`, and so on. If
//! the result is taken for a state of `[batch, 4, 512]`, the rest of the body has both axes parallel, and a thread owns one
//! element of `h`. The threads of a few rows of the batch form a *cluster*, whose blocks keep their columns of the weights in
//! registers. In each iteration every block sends its part of `h` to all the others.

use std::collections::BTreeMap;

use super::{Flattened, ParallelAxis, ThreadLoop};
use crate::cost::Costs;
use crate::dtype::DType;
use crate::error::Result;
use crate::ir::{Core, Kind, Loop, LoopKind, Node, NodeId, Type};
use crate::size::{Shape, Size};
use crate::target::WARP;

/// The most gates in an operand or a result, and the fewest columns in a gate.
const MAX_GATES: i64 = 8;
const MIN_WIDTH: i64 = 8;
/// The most registers that the threads of a block may fill with weights.
const WEIGHT_REGISTERS: u32 = 160 * 256;
/// The cycles of the two barriers around a product, and those of an exchange within a cluster.
const BARRIER_CYCLES: f64 = 300.0;
const EXCHANGE_CYCLES: f64 = 500.0;
/// The launches' worth of time that a product would take as a kernel, which has to fetch its weights.
const LAUNCHES_PER_PRODUCT: f64 = 3.0;

/// `left @ weights`, for a `left` that depends on the state and `weights` that never change.
#[derive(Clone, Copy, Debug)]
pub struct Product {
    /// The result, of `[batch, gates, width]`.
    pub leaf: NodeId,
    /// Of `[batch, parts, width]`.
    pub left: NodeId,
    /// Of `[parts, width, gates, width]`.
    pub weights: NodeId,
}

/// How a cluster divides a loop with products.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct RecurrentTiling {
    /// The blocks of a cluster.
    pub blocks: u32,
    /// The threads of a block.
    pub threads: u32,
    /// The rows of the batch that a cluster owns.
    pub rows: u32,
    /// The columns of each gate that a block owns.
    pub columns: u32,
    /// Whether the products are on the tensor cores.
    pub uses_tensor_cores: bool,
    /// By product.
    pub warps: Vec<WarpTiling>,
}

/// How the warps of a block divide one product.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct WarpTiling {
    /// A warp has this many tiles of the block's columns. A tile has 16 for the tensor cores, and otherwise 32.
    pub tiles: u32,
    /// The number of parts into which the inner axis is cut.
    pub splits: u32,
    /// The length of each.
    pub depth: u32,
}

impl Product {
    /// The matmuls of the body that can be products, each with the position of the operand that depends on the state.
    pub(super) fn matmuls(looped: &Loop) -> Vec<(NodeId, usize)> {
        let body = &looped.body;
        let depends_on_first = |count: usize| {
            body.dependents(body.ids().filter(|&id| matches!(body[id].kind, Kind::Source(it, _) if it.index() < count)))
        };
        let [on_state, varies] = [looped.carried, looped.carried + looped.sliced].map(depends_on_first);
        let is_candidate = |&id: &NodeId| {
            body[id].kind.is_matmul() && body[id].ty.shape.len() == 2 && body[id].ty.dtype.computed_as() == DType::F32
        };
        let side = |id: NodeId| {
            let args = &body[id].args;
            Some((id, (0..2).find(|&side| on_state[args[side].index()] && !varies[args[1 - side].index()])?))
        };
        body.ids().filter(is_candidate).filter_map(side).collect()
    }

    /// The widest gate that all the products of `looped` are made of.
    pub(super) fn gate_width(looped: &Loop) -> Option<i64> {
        let weights = |(id, side): (NodeId, usize)| looped.body[looped.body[id].args[1 - side]].ty.shape.to_vec();
        let extents = Product::matmuls(looped).into_iter().flat_map(weights).map(|extent| extent.as_constant());
        let extents: Vec<_> = extents.collect::<Option<_>>()?;
        let least = *extents.iter().min()?;
        let fits = |width: &i64| extents.iter().all(|extent| extent % width == 0 && extent / width <= MAX_GATES);
        (1..=MAX_GATES).map(|gates| least / gates).filter(|&width| width >= MIN_WIDTH).find(fits)
    }

    /// Adds the product that stands for `matmul`, whose operand at `side` depends on the state. Returns it with the result.
    pub(super) fn add(core: &mut Core, matmul: &Node, side: usize, width: i64) -> Result<(Product, NodeId)> {
        let mut b = core.builder(matmul.origin);
        let (mut left, mut weights) = (matmul.args[side], matmul.args[1 - side]);
        if side == 1 {
            (left, weights) = (b.transpose(left)?, b.transpose(weights)?);
        }
        let (batch, columns) = (b[left].ty.shape[0].clone(), b[weights].ty.shape[1].clone());
        let width = Size::from(width);
        let [parts, gates] = [0, 1].map(|axis| b[weights].ty.shape[axis].floor_div(&width));
        let shape = Shape::from_iter([&batch, &gates, &width]);
        let product = Product {
            leaf: b.core.parameter(Type { dtype: matmul.ty.dtype, shape }, matmul.origin)?,
            left: b.reshape(left, Shape::from_iter([&batch, &parts, &width]))?,
            weights: b.reshape(weights, Shape::from_iter([&parts, &width, &gates, &width]))?,
        };
        let result = b.reshape(product.leaf, Shape::from_iter([batch, columns]))?;
        Ok((product, if side == 1 { b.transpose(result)? } else { result }))
    }

    /// The number of its parts and of its gates.
    pub fn counts(&self, core: &Core) -> [u32; 2] {
        [self.left, self.leaf].map(|node| core[node].ty.shape[1].as_constant().unwrap_or(0) as u32)
    }
}

/// `value` with its last axis cut into gates, if it has several.
pub fn in_gates(core: &mut Core, value: NodeId, width: i64) -> NodeId {
    let Node { ty, origin, .. } = core[value].clone();
    let Some((last, outer)) = ty.shape.split_last() else { return value };
    let Some(gates) = last.exact_div(&width.into()).filter(|gates| *gates != 1) else { return value };
    core.builder(origin).reshape(value, outer.iter().cloned().chain([gates, width.into()]).collect()).unwrap_or(value)
}

/// The rows of the batch, unless there is one, and the columns of a gate, if both are parallel between the products.
pub fn parallel_axes(flat: &Flattened) -> Option<Vec<ParallelAxis>> {
    let it = &flat.outermost;
    let shape = &flat.core[it.products.first()?.leaf].ty.shape;
    let is_plain = it.kind == LoopKind::For && it.inner.is_empty() && !it.can_be_interrupted();
    let is_alike = |product: &Product| {
        flat.core[product.leaf].ty.shape[0] == shape[0]
            && flat.core[product.left].ty.dtype == flat.core[it.products[0].left].ty.dtype
    };
    let along = |axis: usize| {
        let leaves = BTreeMap::from_iter(it.products.iter().map(|product| (product.leaf, axis)));
        let parallel = ParallelAxis::follow(flat, &shape[axis], leaves);
        let keeps_left_apart = |product: &Product| parallel.of(flat, product.left) == Some(axis);
        (parallel.is_parallel(flat) && it.products.iter().all(keeps_left_apart)).then_some(parallel)
    };
    let axes = [0, 2].into_iter().filter(|&axis| shape[axis] != 1);
    axes.map(along).collect::<Option<_>>().filter(|_| is_plain && it.products.iter().all(is_alike))
}

impl ThreadLoop {
    /// The quickest way to divide its products among clusters, with the seconds of an iteration.
    pub fn recurrent_tiling(&self, costs: Costs<'_>) -> Option<(RecurrentTiling, f64)> {
        let left = &self.flat.core[self.flat.outermost.products.first()?.left].ty;
        let uses_tensor_cores = left.dtype.is_half() && costs.instruction_family(left.dtype).is_some();
        let rows: &[u32] = if uses_tensor_cores { &[8, 16] } else { &[1, 2, 4, 8] };
        let clusters = (0..).map(|log| 1 << log).take_while(|&it| it <= costs.target.architecture().widest_cluster);
        let shapes = clusters.flat_map(|blocks| rows.iter().map(move |&rows| (blocks, rows)));
        let tilings = shapes.filter_map(|(blocks, rows)| self.tiled(blocks, rows, uses_tensor_cores, costs));
        let timed = tilings.map(|tiling| (tiling.seconds(costs.count(&left.shape[0]), costs), tiling));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).map(|(seconds, tiling)| (tiling, seconds))
    }

    /// Whether an iteration should take less time than launching its products would.
    pub(super) fn beats_launched_products(&self, costs: Costs<'_>) -> bool {
        let launched = LAUNCHES_PER_PRODUCT * self.flat.outermost.products.len() as f64 * costs.launch();
        self.recurrent_tiling(costs).is_some_and(|(_, seconds)| seconds < launched)
    }

    fn tiled(&self, blocks: u32, rows: u32, uses_tensor_cores: bool, costs: Costs<'_>) -> Option<RecurrentTiling> {
        let (core, products) = (&self.flat.core, &self.flat.outermost.products);
        let width = u32::try_from(core[products[0].leaf].ty.shape[2].as_constant()?).ok().filter(|&it| it < 1 << 16)?;
        let columns = width.div_ceil(blocks).next_multiple_of(8);
        let threads = (rows * columns).next_power_of_two().max(256);
        let mut tiling = RecurrentTiling { blocks, threads, rows, columns, uses_tensor_cores, warps: Vec::new() };
        tiling.warps = products.iter().map(|product| tiling.divided(product.counts(core))).collect();
        let shared_bytes: u32 = tiling.warps.iter().map(|warps| tiling.shared_bytes(warps).iter().sum::<u32>()).sum();
        let fits = threads <= 512
            && tiling.warps.iter().map(|warps| tiling.registers(warps)).sum::<u32>() * threads <= WEIGHT_REGISTERS
            && shared_bytes <= costs.target.shared_bytes / 2;
        fits.then_some(tiling)
    }
}

impl RecurrentTiling {
    /// The columns of a tile, and the terms that a warp takes at a time.
    pub fn tile(&self) -> [u32; 2] {
        if self.uses_tensor_cores { [16, 32] } else { [WARP, 4] }
    }

    /// The bytes of an element of a left operand in shared memory.
    pub fn operand_bytes(&self) -> u32 {
        if self.uses_tensor_cores { 2 } else { 4 }
    }

    /// The elements from one row of a left operand to the next, and of the partial sums. The padding avoids bank conflicts.
    pub fn pitches(&self, warps: &WarpTiling) -> [u32; 2] {
        let columns = self.threads / WARP / warps.splits * warps.tiles * self.tile()[0];
        [(warps.splits * warps.depth).next_multiple_of(64) + 32, columns.next_multiple_of(16) + 4]
    }

    /// Those of a left operand, which has two buffers, and of the partial sums.
    pub fn shared_bytes(&self, warps: &WarpTiling) -> [u32; 2] {
        let [left, sums] = self.pitches(warps);
        [2 * self.rows * left * self.operand_bytes(), warps.splits * self.rows * sums * 4]
    }

    /// The division that wastes the fewest registers, and then moves the least through shared memory.
    fn divided(&self, [parts, gates]: [u32; 2]) -> WarpTiling {
        let [tile_columns, step] = self.tile();
        let warps = self.threads / WARP;
        let with_splits = |splits: u32| WarpTiling {
            tiles: (gates * self.columns).div_ceil(tile_columns).div_ceil(warps / splits),
            splits,
            depth: (parts * self.blocks * self.columns).div_ceil(splits).next_multiple_of(step),
        };
        let all = (0..=warps.ilog2()).map(|log| with_splits(1 << log));
        all.min_by_key(|it| (self.registers(it), self.wavefronts(it))).expect("there is at least one warp")
    }

    /// Those that a thread's weights take.
    fn registers(&self, warps: &WarpTiling) -> u32 {
        warps.tiles * warps.depth / if self.uses_tensor_cores { 4 } else { 1 }
    }

    /// The cycles that shared memory takes over the left operand and the partial sums.
    fn wavefronts(&self, warps: &WarpTiling) -> u32 {
        let loads = self.rows * warps.depth / if self.uses_tensor_cores { 64 } else { 2 };
        self.threads / WARP * (loads + 2 * self.rows * warps.tiles * self.tile()[0] / WARP)
    }

    /// The time of an iteration, for `batch` rows.
    fn seconds(&self, batch: f64, costs: Costs<'_>) -> f64 {
        let cycles = |warps: &WarpTiling| {
            // Four warps at a time each issue a multiply-add in a cycle, or an `mma.sync` for four registers in 16.
            let issued = self.registers(warps) * self.rows * self.threads / (4 * WARP);
            let arithmetic = if self.uses_tensor_cores { issued / 2 } else { issued };
            let exchange = if self.blocks > 1 { EXCHANGE_CYCLES } else { 0.0 };
            BARRIER_CYCLES + exchange + f64::from(arithmetic + self.wavefronts(warps))
        };
        // A cluster lies within one group of multiprocessors, so some of them are left over.
        let resident = (costs.target.multiprocessors * if self.blocks > 1 { 7 } else { 8 } / 8 / self.blocks).max(1);
        let waves = ((batch / f64::from(self.rows)).ceil() / f64::from(resident)).ceil().max(1.0);
        waves * self.warps.iter().map(cycles).sum::<f64>() / costs.target.architecture().calibration.clock
    }
}
