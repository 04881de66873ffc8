//! Cuts a product into the products of its gates, where those meet again element by element.
//!
//! A recurrent cell or a gated layer multiplies once and then takes the columns apart. As several products of one left
//! operand, the gates of an element are in one thread, and the rest of the cell can be their epilogue.

use std::collections::{BTreeMap, BTreeSet};

use crate::error::Result;
use crate::ir::{Core, Kind, NodeId, View};

/// The most products in one kernel.
pub const MAX_GATES: usize = 4;
/// The most maps between a product and its gates.
const MAX_MAPS: usize = 4;

/// `core` with a product for each gate, where a product of halves is only ever read as its gates.
pub fn with_separate_gates(core: &Core) -> Result<Core> {
    let mut users = vec![Vec::new(); core.nodes().len()];
    core.ids().for_each(|id| core[id].args.iter().for_each(|arg| users[arg.index()].push(id)));
    core.results().for_each(|id| users[id.index()].push(id));
    // For each gate, the nodes from its product to what it is a slice of.
    let mut paths = BTreeMap::new();
    for dot in core
        .ids()
        .filter(|&id| core[id].kind == Kind::Matmul && core[id].ty.dtype.is_half() && core[id].ty.shape.len() == 2)
    {
        let mut path = vec![dot];
        while let [user] = users[path[path.len() - 1].index()][..]
            && matches!(core[user].kind, Kind::Map(_))
            && path.len() <= MAX_MAPS
        {
            path.push(user);
        }
        let gates = &users[path[path.len() - 1].index()];
        if are_gates(core, gates, &users) {
            paths.extend(gates.iter().map(|&gate| (gate, path.clone())));
        }
    }
    if paths.is_empty() {
        return Ok(core.clone());
    }
    let (mut new, mut moved) = (core.emptied(), Vec::<NodeId>::new());
    for id in core.ids() {
        let (node, args) = (&core[id], core[id].args.iter().map(|arg| moved[arg.index()]));
        let mut value = new.add(node.kind.clone(), &args.collect::<Vec<_>>(), node.origin)?;
        if let (Some(path), Kind::View(gate)) = (paths.get(&id), &node.kind) {
            let [left, right] = [0, 1].map(|side| moved[core[path[0]].args[side].index()]);
            let shape = new[right].ty.shape.with(1, gate.shape[1].clone());
            let columns = View::new(shape, |index| vec![index[0].clone(), gate.index[1].at(&index)]);
            let right = new.add(Kind::View(columns), &[right], node.origin)?;
            value = new.add(Kind::Matmul, &[left, right], core[path[0]].origin)?;
            for pair in path.windows(2) {
                let cut = |&arg: &NodeId| {
                    if arg == pair[0] {
                        Ok(value)
                    } else {
                        new.add(node.kind.clone(), &[moved[arg.index()]], node.origin)
                    }
                };
                let args = core[pair[1]].args.iter().map(cut).collect::<Result<Vec<_>>>()?;
                value = new.add(core[pair[1]].kind.clone(), &args, core[pair[1]].origin)?;
            }
        }
        moved.push(value);
    }
    new.adopt_results(core, |id| moved[id.index()]);
    new.pruned()
}

/// Whether `gates` are the equal runs of a matrix's columns, and some map depends on them all.
fn are_gates(core: &Core, gates: &[NodeId], users: &[Vec<NodeId>]) -> bool {
    let is_gate = |&gate: &NodeId| {
        let (Kind::View(view), shape) = (&core[gate].kind, &core[*core[gate].args.first()?].ty.shape) else {
            return None;
        };
        let width = shape.get(1)?.exact_div(&gates.len().into())?;
        (0..gates.len()).any(|at| *view == View::slice(shape, 1, &(&width * at), width.clone(), 1)).then_some(())
    };
    let reached = |&gate: &NodeId| {
        let (mut found, mut pending) = (BTreeSet::new(), vec![gate]);
        while let Some(id) = pending.pop().filter(|_| found.len() < 64) {
            pending.extend(
                users[id.index()].iter().filter(|&&user| matches!(core[user].kind, Kind::Map(_)) && found.insert(user)),
            );
        }
        found
    };
    (2..=MAX_GATES).contains(&gates.len())
        && gates.iter().all(|gate| is_gate(gate).is_some())
        && gates.iter().map(reached).reduce(|all, next| &all & &next).is_some_and(|common| !common.is_empty())
}
