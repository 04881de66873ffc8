//! The order in which to multiply the operands of a tensor contraction, two at a time.
//!
//! For `A[i,j] * B[j,k] * x[k]`, summed over `j` and `k`, the path `[B, x]` then `[A, Bx]` takes `2n²` multiply-adds, and
//! the path from the left takes `n³`. `Einsum` and the rewriter both search here, each with its own costs.
//!
//! The search is dynamic programming over subsets of the operands, and there are `2^n` of those. So it considers only
//! subsets that are connected, in the loosest sense that keeps their number within a limit. If none does, it is greedy.

use indexmap::IndexMap;

/// A set of axis labels, one bit for each.
pub type Labels = u128;

/// A set of operands, one bit for each. Operands after the 64th have none.
pub type Subset = u64;

/// Operands that share axes, and how hard to search for their order.
pub struct Problem<'a> {
    /// The labels of each operand.
    pub operands: &'a [Labels],
    /// The labels that are not summed.
    pub result: Labels,
    /// The typical extent of each label.
    pub extents: &'a [f64],
    /// Whether operands with no label in common may be multiplied before they have to be.
    pub tries_outer_products: bool,
    /// The most subsets that an exact search may keep.
    pub max_subsets: usize,
}

/// An operand or a product of several, summed over the labels that nothing else has.
#[derive(Clone, Copy, Debug)]
pub struct Partial {
    pub members: Subset,
    pub labels: Labels,
}

/// A way to multiply all the operands.
pub struct Path {
    /// The operands, and then the product of each pair.
    pub partials: Vec<Partial>,
    /// The pairs to multiply, as positions in `partials`.
    pub pairs: Vec<[usize; 2]>,
    pub cost: f64,
}

/// The cost of multiplying two partial products and keeping these labels.
type Cost<'a> = &'a dyn Fn([Partial; 2], Labels) -> f64;

/// The best way found to multiply a subset.
#[derive(Clone, Copy)]
struct Split {
    product: Partial,
    /// The half that has the first member, or none if that is the only one.
    left: Subset,
    cost: f64,
}

impl Problem<'_> {
    /// The cheapest path that the search finds.
    pub fn path(&self, cost: Cost<'_>) -> Path {
        let mut path = Path { partials: self.leaves(), pairs: Vec::new(), cost: 0.0 };
        let links = [None, Some(Labels::MAX), Some(!self.result)];
        let mut links = links.into_iter().skip(usize::from(!self.tries_outer_products));
        match links.find_map(|linking| self.connected_subsets(linking)) {
            Some(subsets) => self.search_exactly(&mut path, &subsets, cost),
            None => self.search_greedily(&mut path, cost),
        }
        path
    }

    /// The elements of a tensor with these labels.
    pub fn elements(&self, mut labels: Labels) -> f64 {
        let mut elements = 1.0;
        while labels != 0 {
            elements *= self.extents[labels.trailing_zeros() as usize];
            labels &= labels - 1;
        }
        elements
    }

    fn leaves(&self) -> Vec<Partial> {
        let [shared, _] = self.repeated(self.operands.iter().copied());
        let leaf = |(position, labels): (usize, &Labels)| Partial {
            members: Subset::checked_shl(1, position as u32).unwrap_or(0),
            labels: labels & shared,
        };
        self.operands.iter().enumerate().map(leaf).collect()
    }

    /// The labels that occur at least twice among `operands` and the result, and those that do at least three times.
    fn repeated(&self, operands: impl Iterator<Item = Labels>) -> [Labels; 2] {
        let mut once = self.result;
        let mut twice = 0;
        let mut thrice = 0;
        for labels in operands {
            thrice |= twice & labels;
            twice |= once & labels;
            once |= labels;
        }
        [twice, thrice]
    }

    /// The subsets that are connected by the labels `linking`, or else all of them, smallest first. Each comes with the
    /// operands that it is linked to. `None` if there are too many.
    fn connected_subsets(&self, linking: Option<Labels>) -> Option<IndexMap<Subset, Subset>> {
        let count = Some(self.operands.len()).filter(|&count| count <= Subset::BITS as usize)?;
        let is_linked = |a: usize, b: usize| linking.is_none_or(|it| self.operands[a] & self.operands[b] & it != 0);
        let neighbours_of = |a: usize| (0..count).filter(|&b| is_linked(a, b)).fold(0, |set, b| set | 1 << b);
        let neighbours: Vec<Subset> = (0..count).map(neighbours_of).collect();
        // An operand is connected to any subset of its neighbours.
        if neighbours.iter().any(|set| set.count_ones() > self.max_subsets.ilog2() + 1) {
            return None;
        }
        let mut subsets: IndexMap<Subset, Subset> = (0..count).map(|at| (1 << at, neighbours[at])).collect();
        let mut grown = 0;
        while let Some((&members, &reach)) = subsets.get_index(grown) {
            for next in (0..count).filter(|next| (reach & !members) >> next & 1 == 1) {
                subsets.insert(members | 1 << next, reach | neighbours[next]);
            }
            (subsets.len() <= self.max_subsets).then_some(())?;
            grown += 1;
        }
        Some(subsets)
    }

    /// Finds the best split of each subset from those of the smaller ones. Connected components are joined last.
    fn search_exactly(&self, path: &mut Path, subsets: &IndexMap<Subset, Subset>, cost: Cost<'_>) {
        let mut best: IndexMap<Subset, Split> = IndexMap::new();
        for &members in subsets.keys() {
            let product = self.product_of(members);
            let first = members & members.wrapping_neg();
            let lefts = best.values().filter(|left| left.product.members & (!members | first) == first);
            let splits = lefts.filter_map(|left| {
                let right = best.get(&(members ^ left.product.members))?;
                let cost = left.cost + right.cost + cost([left.product, right.product], product.labels);
                Some(Split { product, left: left.product.members, cost })
            });
            // Among equals, the largest left half multiplies from left to right.
            let split = splits.min_by(|a, b| a.cost.total_cmp(&b.cost).then(b.left.cmp(&a.left)));
            best.insert(members, split.unwrap_or(Split { product, left: 0, cost: 0.0 }));
        }

        let is_component = |members: &Subset| subsets[members] & !members == 0;
        let mut components: Vec<_> = subsets.keys().copied().filter(is_component).collect();
        let elements = |members: &Subset| self.elements(best[members].product.labels);
        components.sort_by(|a, b| elements(a).total_cmp(&elements(b)));
        let mut joined = None;
        for component in components {
            let next = unfold(path, &best, component, cost);
            joined = Some(joined.map_or(next, |joined: usize| {
                let labels = self.product_of(component | path.partials[joined].members).labels;
                path.multiply([next, joined], labels, cost)
            }));
        }
    }

    fn product_of(&self, members: Subset) -> Partial {
        let mut inside = 0;
        let mut outside = self.result;
        for (position, labels) in self.operands.iter().enumerate() {
            *(if members >> position & 1 == 1 { &mut inside } else { &mut outside }) |= labels;
        }
        Partial { members, labels: inside & outside }
    }

    /// Each time takes the pair that frees the most elements, among those that share a label if any do.
    fn search_greedily(&self, path: &mut Path, cost: Cost<'_>) {
        struct Candidate {
            /// Positions in `live`.
            pair: [usize; 2],
            labels: Labels,
            is_outer_product: bool,
            growth: f64,
        }
        let mut live = Vec::from_iter(0..self.operands.len());
        loop {
            let [twice, thrice] = self.repeated(live.iter().map(|&at| path.partials[at].labels));
            let pairs = (0..live.len()).flat_map(|second| (0..second).map(move |first| [first, second]));
            let candidates = pairs.map(|pair| {
                let [a, b] = pair.map(|at| path.partials[live[at]].labels);
                let labels = ((a ^ b) & twice) | (a & b & thrice);
                let growth = self.elements(labels) - self.elements(a) - self.elements(b);
                Candidate { pair, labels, is_outer_product: a & b == 0, growth }
            });
            let best = candidates
                .min_by(|a, b| a.is_outer_product.cmp(&b.is_outer_product).then(a.growth.total_cmp(&b.growth)));
            let Some(Candidate { pair: [first, second], labels, .. }) = best else { return };
            live[first] = path.multiply([live[first], live[second]], labels, cost);
            live.remove(second);
        }
    }
}

/// Adds to `path` the pairs that make the product of `members`, and returns its position.
fn unfold(path: &mut Path, best: &IndexMap<Subset, Split>, members: Subset, cost: Cost<'_>) -> usize {
    let Split { product, left, .. } = best[&members];
    if left == 0 {
        return members.trailing_zeros() as usize;
    }
    let pair = [left, members ^ left].map(|half| unfold(path, best, half, cost));
    path.multiply(pair, product.labels, cost)
}

impl Path {
    /// Adds a pair, and returns the position of its product.
    fn multiply(&mut self, pair: [usize; 2], labels: Labels, cost: Cost<'_>) -> usize {
        let [a, b] = pair.map(|at| self.partials[at]);
        self.cost += cost([a, b], labels);
        self.pairs.push(pair);
        self.partials.push(Partial { members: a.members | b.members, labels });
        self.partials.len() - 1
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    /// The path with the fewest multiplications, and how many pairs were priced to find it.
    fn search(operands: &[Labels], result: Labels, extents: &[f64]) -> (Path, usize) {
        let problem = Problem { operands, result, extents, tries_outer_products: false, max_subsets: 256 };
        let priced = Cell::new(0);
        let path = problem.path(&|[a, b], _| {
            priced.set(priced.get() + 1);
            problem.elements(a.labels | b.labels)
        });
        (path, priced.get())
    }

    /// The path for a chain of matrices, where matrix `k` is `extents[k]` by `extents[k + 1]`.
    fn chain(extents: &[f64]) -> Path {
        let operands: Vec<Labels> = (0..extents.len() - 1).map(|k| 0b11 << k).collect();
        search(&operands, 1 | 1 << operands.len(), extents).0
    }

    #[test]
    fn a_chain_takes_its_cheapest_order() {
        assert_eq!(chain(&[8.0; 4]).pairs, [[0, 1], [3, 2]]);
        assert_eq!(chain(&[100.0, 100.0, 100.0, 1.0]).pairs, [[1, 2], [0, 3]]);
        // (a (b c)) ((d e) f)
        let path = chain(&[30.0, 35.0, 15.0, 5.0, 10.0, 20.0, 25.0]);
        assert_eq!(path.pairs, [[1, 2], [0, 6], [3, 4], [8, 5], [7, 9]]);
        assert_eq!(path.cost, 15_125.0);
    }

    #[test]
    fn a_long_chain_multiplies_only_neighbours() {
        for length in [20, 100] {
            let mut spans: Vec<_> = (0..length).map(|k| k..k + 1).collect();
            for [a, b] in chain(&vec![9.0; length + 1]).pairs {
                assert_eq!(spans[a].end, spans[b].start);
                spans.push(spans[a].start..spans[b].end);
            }
            assert_eq!(spans.last(), Some(&(0..length)));
        }
    }

    #[test]
    fn scalars_are_multiplied_together_first() {
        assert_eq!(search(&[0, 0b11, 0, 0b110], 0b101, &[9.0; 3]).0.pairs, [[2, 0], [1, 3], [5, 4]]);
    }

    #[test]
    fn the_search_is_bounded_however_the_operands_are_connected() {
        // A batch, label 20, runs through a chain. It is kept, as in a forward pass, or summed, as in a weight's gradient.
        for count in 2..=16 {
            let operands: Vec<Labels> = (0..count).map(|k| 0b11 << k | 1 << 20).collect();
            for batch in [1 << 20, 0] {
                let (path, priced) = search(&operands, 1 | 1 << count | batch, &[9.0; 21]);
                assert_eq!(path.pairs.len(), count - 1);
                assert!(priced <= 3usize.pow(8) / 2, "{priced} pairs of {count} operands");
            }
        }
    }
}
