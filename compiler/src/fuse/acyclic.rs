//! A directed graph whose nodes can be merged without ever forming a cycle.
//!
//! It keeps a topological order, so a search for a path need only look between its two ends (Pearce and Kelly).

use std::collections::BTreeSet;

pub struct Acyclic {
    successors: Vec<BTreeSet<usize>>,
    predecessors: Vec<BTreeSet<usize>>,
    position: Vec<usize>,
}

impl Acyclic {
    /// The graph of `nodes` nodes with `edges`, each of which leads to a higher number.
    pub fn new(nodes: usize, edges: impl IntoIterator<Item = (usize, usize)>) -> Acyclic {
        let none = vec![BTreeSet::new(); nodes];
        let mut graph = Acyclic { successors: none.clone(), predecessors: none, position: (0..nodes).collect() };
        for (from, to) in edges {
            graph.successors[from].insert(to);
            graph.predecessors[to].insert(from);
        }
        graph
    }

    /// Where `node` stands in a topological order.
    pub fn position(&self, node: usize) -> usize {
        self.position[node]
    }

    /// Merges `gone` into `kept`, unless a third node lies on a path between them.
    pub fn merge(&mut self, kept: usize, gone: usize) -> bool {
        let (first, last) = if self.position[kept] < self.position[gone] { (kept, gone) } else { (gone, kept) };
        let window = self.position[first] + 1..self.position[last];
        let Some(before) = self.reached((last, first), &self.predecessors, &window) else { return false };
        // Where nothing has to come before `last`, it moves up to `first` and all else stays.
        let after = if before.is_empty() { None } else { self.reached((first, last), &self.successors, &window) };
        let reordered = [&before[..], &[kept, gone], &after.unwrap_or_default()].concat();
        let mut positions: Vec<_> = reordered.iter().map(|&node| self.position[node]).collect();
        positions.sort();
        reordered.into_iter().zip(positions).for_each(|(node, position)| self.position[node] = position);

        Acyclic::redirect(&mut self.successors, &mut self.predecessors, kept, gone);
        Acyclic::redirect(&mut self.predecessors, &mut self.successors, kept, gone);
        true
    }

    /// The nodes in `window` that `edges` lead to from `start`, in order, unless one of them leads to `goal`.
    fn reached(
        &self,
        (start, goal): (usize, usize),
        edges: &[BTreeSet<usize>],
        window: &std::ops::Range<usize>,
    ) -> Option<Vec<usize>> {
        // The node nearest to the goal is followed first, so a long edge, as from a layer to its gradient, ends the search.
        let mut found = BTreeSet::new();
        let mut pending = BTreeSet::from([(0, start)]);
        while let Some((_, node)) = pending.pop_first() {
            if node != start && edges[node].contains(&goal) {
                return None;
            }
            let inside = edges[node].iter().filter(|&&next| window.contains(&self.position[next]));
            let new = inside.filter(|&&next| found.insert((self.position[next], next)));
            pending.extend(new.map(|&next| (self.position[next].abs_diff(self.position[goal]), next)));
        }
        Some(found.into_iter().map(|(_, node)| node).collect())
    }

    fn redirect(forward: &mut [BTreeSet<usize>], backward: &mut [BTreeSet<usize>], kept: usize, gone: usize) {
        for next in std::mem::take(&mut forward[gone]) {
            backward[next].remove(&gone);
            if next != kept {
                forward[kept].insert(next);
                backward[next].insert(kept);
            }
        }
    }
}
