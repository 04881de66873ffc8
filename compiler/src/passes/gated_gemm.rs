//! Gated GEMM: cuts a matmul into one for each of its gates, where those meet again element by element.
//!
//! A recurrent cell or a gated layer multiplies once, and then takes the columns apart:
//!
//! ```text
//! y = x @ w + b;  silu(y[:, :n]) * y[:, n:]   becomes   silu(x @ w[:, :n] + b[:n]) * (x @ w[:, n:] + b[n:])
//! ```
//!
//! Fusion puts matmuls of one left operand into one kernel. The gates of an element are then in one thread, and the rest
//! of the cell can be their epilogue.

use std::collections::{BTreeMap, BTreeSet};

use super::Graph;
use crate::error::Result;
use crate::ir::{Builder, Core, Kind, NodeId, Users, View};
use crate::patterns::MAX_GATES;

/// The most maps between a matmul and its gates.
const MAX_MAPS: usize = 4;
/// The most maps after a gate that are searched for one that all the gates reach.
const MAX_SEARCHED: usize = 64;

pub fn run(graph: &Graph<'_>) -> Result<Option<Core>> {
    let core = &graph.core;
    let users = core.users();
    // For each gate, the nodes from its matmul to what it is a slice of.
    let mut paths = BTreeMap::new();
    let is_half_matmul =
        |&id: &NodeId| core[id].kind.is_matmul() && core[id].ty.dtype.is_half() && core[id].ty.shape.len() == 2;
    for matmul in core.ids().filter(is_half_matmul) {
        let mut path = vec![matmul];
        let mut whole = matmul;
        while let Some(user) = users.only(whole)
            && matches!(core[user].kind, Kind::Map(_))
            && path.len() <= MAX_MAPS
        {
            path.push(user);
            whole = user;
        }
        if is_read_as_gates(core, whole, &users) {
            paths.extend(users.of(whole).iter().map(|&gate| (gate, path.clone())));
        }
    }
    let gate = |id: NodeId| if let Kind::View(gate) = &core[id].kind { Some((gate, paths.get(&id)?)) } else { None };
    graph.replace(gate, |builder, site, (gate, path)| add_gate(builder, core, gate, path, site.moved))
}

/// Adds the nodes of `path` for the columns of `gate` alone.
fn add_gate(new: &mut Builder<'_>, old: &Core, gate: &View, path: &[NodeId], moved: &[NodeId]) -> Result<NodeId> {
    let matmul = &old[path[0]];
    let right = moved[matmul.args[1].index()];
    let shape = new[right].ty.shape.with(1, gate.shape[1].clone());
    let columns = View::new(shape, |index| vec![index[0].clone(), gate.index[1].at(&index)]);
    let operands = [moved[matmul.args[0].index()], new.view(right, columns)?];
    let mut value = new.core.add(matmul.kind.clone(), &operands, matmul.origin)?;
    for step in path.windows(2) {
        let map = &old[step[1]];
        let sliced = |&arg: &NodeId| match arg == step[0] {
            true => Ok(value),
            false => new.view(moved[arg.index()], gate.clone()),
        };
        let args = map.args.iter().map(sliced).collect::<Result<Vec<_>>>()?;
        value = new.core.add(map.kind.clone(), &args, map.origin)?;
    }
    Ok(value)
}

/// Whether `matrix` is read only as equal runs of its columns, and some map depends on them all.
fn is_read_as_gates(core: &Core, matrix: NodeId, users: &Users) -> bool {
    let gates = users.of(matrix);
    if users.is_result(matrix) || !(2..=MAX_GATES).contains(&gates.len()) {
        return false;
    }
    let shape = &core[matrix].ty.shape;
    let Some(width) = shape[1].exact_div(&gates.len().into()) else { return false };
    let slice = |at: usize| Kind::View(View::slice(shape, 1, &(&width * at), width.clone(), 1));
    if !gates.iter().all(|&gate| (0..gates.len()).any(|at| core[gate].kind == slice(at))) {
        return false;
    }
    let common = gates.iter().map(|&gate| maps_after(core, gate, users)).reduce(|all, next| &all & &next);
    common.is_some_and(|common| !common.is_empty())
}

fn maps_after(core: &Core, start: NodeId, users: &Users) -> BTreeSet<NodeId> {
    let mut found = BTreeSet::new();
    let mut pending = vec![start];
    while let Some(id) = pending.pop().filter(|_| found.len() < MAX_SEARCHED) {
        let maps = users.of(id).iter().filter(|&&user| matches!(core[user].kind, Kind::Map(_)));
        pending.extend(maps.filter(|&&map| found.insert(map)));
    }
    found
}
