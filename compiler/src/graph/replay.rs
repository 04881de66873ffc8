//! Applies the log of one graph to another.

use std::collections::HashMap;

use super::param::Value;
use super::region::RegionId;
use super::tensor::TensorId;
use super::{Graph, Op, State, Tensor};
use crate::error::Result;
use crate::ir::Origin;

/// A replay under way.
struct Replay<'a> {
    graph: &'a Graph,
    from: &'a State,
    tensors: HashMap<TensorId, TensorId>,
    regions: HashMap<RegionId, RegionId>,
    /// The regions of `from` whose counterparts are open.
    open: Vec<RegionId>,
}

impl<'g> Graph {
    /// Goes through the log of `from` in order, rebuilding its regions, and returns what each of its tensors is here.
    ///
    /// `apply` gets each operation with its arguments in terms of this graph, and returns its results. Those that are
    /// new and have no name get the one that they had.
    pub(super) fn replay(
        &'g self,
        from: &Graph,
        mut apply: impl FnMut(&'static Op, Vec<Value>, &Origin) -> Result<Vec<Tensor<'g>>>,
    ) -> Result<HashMap<TensorId, TensorId>> {
        from.check()?;
        let from = &*from.state.borrow();
        if let Some(host) = from.host {
            self.state.borrow_mut().host = Some(host);
        }
        let mut replay =
            Replay { graph: self, from, tensors: HashMap::new(), regions: HashMap::new(), open: Vec::new() };
        for (entry, origin) in from.log.iter().zip(&from.core.interface.origins) {
            if !entry.op.is_source() {
                replay.enter(entry.region);
            }
            let args = entry.args.iter().map(|arg| arg.map_leaves(&mut |leaf| Ok(replay.translate(leaf))));
            let args = args.collect::<Result<_>>()?;
            let known = self.state.borrow().tensors.len();
            let results = apply(entry.op, args, origin)?;
            self.check()?;
            for (old, new) in entry.results.iter().zip(results) {
                if let Some(name) = from.tensors[old.index()].name.as_ref().filter(|_| new.id.index() >= known) {
                    new.named(name);
                }
                replay.tensors.insert(*old, new.id);
            }
        }
        replay.enter(None);
        Ok(replay.tensors)
    }
}

impl Replay<'_> {
    /// Closes and opens regions until `region` is the innermost.
    fn enter(&mut self, region: Option<RegionId>) {
        let mut path: Vec<_> = std::iter::successors(region, |id| self.from.regions[id.index()].parent).collect();
        path.reverse();
        while let Some(last) = self.open.pop_if(|last| !path.contains(last)) {
            let results = self.from.regions[last.index()].results.iter();
            let results: Vec<_> = results.map(|id| Tensor { graph: self.graph, id: self.tensors[id] }).collect();
            self.graph.close_region(&results);
        }
        for id in path.split_off(self.open.len()) {
            self.regions.insert(id, self.graph.open_region(self.from.regions[id.index()].owner));
            self.open.push(id);
        }
    }

    fn translate(&mut self, value: &Value) -> Value {
        match value {
            Value::Tensor(id) => Value::Tensor(self.tensors[id]),
            Value::Region(id) => {
                // No entry has opened a region that is empty.
                if !self.regions.contains_key(id) {
                    self.enter(Some(*id));
                    self.enter(self.from.regions[id.index()].parent);
                }
                Value::Region(self.regions[id])
            }
            other => other.clone(),
        }
    }
}
