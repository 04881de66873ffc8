//! Def-use information: which nodes use each node.

use super::{Core, NodeId};

/// The uses of each node of a graph. Dead nodes use nothing.
///
/// In `y = x * x; z = y + x` with the result `z`, the users of `x` are `[y, y, z]`. The node `z` has no users, but its
/// [count](Users::count) is 1.
#[derive(Clone, Debug, Default)]
pub struct Users {
    users: Vec<Vec<NodeId>>,
    /// For each node, how many of the results it is.
    result_uses: Vec<usize>,
}

impl Core {
    /// The uses of each node.
    pub fn users(&self) -> Users {
        self.users_for(&Vec::from_iter(self.results()))
    }

    /// The uses of each node if the graph's results were `results`.
    pub fn users_for(&self, results: &[NodeId]) -> Users {
        let is_live = self.reachable(results.iter().copied());
        let mut users = vec![Vec::new(); is_live.len()];
        for user in self.ids().filter(|id| is_live[id.index()]) {
            self[user].args.iter().for_each(|arg| users[arg.index()].push(user));
        }
        let mut result_uses = vec![0; is_live.len()];
        results.iter().for_each(|result| result_uses[result.index()] += 1);
        Users { users, result_uses }
    }
}

impl Users {
    /// The nodes that take `node` as an argument, in order and once for each use. A node that was added later has none.
    pub fn of(&self, node: NodeId) -> &[NodeId] {
        self.users.get(node.index()).map_or(&[], Vec::as_slice)
    }

    /// Whether `node` is an output or an update.
    pub fn is_result(&self, node: NodeId) -> bool {
        self.count(node) > self.of(node).len()
    }

    /// How often `node` is used, as an argument or as a result.
    pub fn count(&self, node: NodeId) -> usize {
        self.of(node).len() + self.result_uses.get(node.index()).unwrap_or(&0)
    }

    /// The user of `node`, if that is its only use.
    pub fn only(&self, node: NodeId) -> Option<NodeId> {
        self.of(node).first().copied().filter(|_| self.count(node) == 1)
    }
}
