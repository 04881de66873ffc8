//! A random graph, as the choices that make it. Any choices make some graph, and smaller ones make a simpler graph.

use std::cell::{Cell, RefCell};
use symfuse::split_mix;

use anyhow::{Result, bail};
use symfuse::{Feed, Graph, Options};

use crate::generator::maker::Maker;

/// A list of choices, which grows from a seed as it is read.
#[derive(Clone, Debug)]
pub struct Tape {
    seed: u64,
    /// The choices that have been read.
    pub choices: RefCell<Vec<usize>>,
    position: Cell<usize>,
}

impl Tape {
    fn new(seed: u64) -> Tape {
        Tape { seed, choices: RefCell::default(), position: Cell::new(0) }
    }

    pub(super) fn rewound(&self) -> &Tape {
        self.position.set(0);
        self
    }

    /// The next choice, among `count` or among one if there are none.
    pub fn below(&self, count: usize) -> usize {
        let (position, mut choices) = (self.position.replace(self.position.get() + 1), self.choices.borrow_mut());
        if position == choices.len() {
            choices.push(split_mix(self.seed, position as u64) as usize % count.max(1));
        }
        choices[position] % count.max(1)
    }
}

/// The choices that make one graph.
#[derive(Clone, Debug)]
pub struct Recipe {
    /// What the choices are drawn from.
    pub seed: u64,
    /// About the most elements that a tensor has.
    pub elements: usize,
    /// The first chooses the options, the sizes and the first tensor, and each of the others a step.
    pub tapes: Vec<Tape>,
}

/// A graph with all that a run of it needs.
pub struct Made {
    /// The graph.
    pub graph: Graph,
    /// Its sizes and its data.
    pub feed: Feed,
    /// What it is compiled with.
    pub options: Options,
    /// What chooses among the candidates for its kernels. With 0 they are the first.
    pub tuning: u64,
}

impl Recipe {
    /// The recipe of `seed`, for tensors of up to about so many `elements`.
    pub fn new(seed: u64, elements: usize) -> Recipe {
        let steps = [1, 2, 2, 3, 3, 4, 4, 5, 6, 9][split_mix(!seed, 0) as usize % 10];
        Recipe { seed, elements, tapes: (0..=steps).map(|at| Tape::new(split_mix(split_mix(seed, 0), at))).collect() }
    }

    /// Builds the graph. A step that the language refuses, or that is too large, is dropped and given to `refused`.
    pub fn make(&mut self, mut refused: impl FnMut(&str)) -> Result<Made> {
        loop {
            let graph = Graph::new();
            let maker = Maker::new(&graph, &self.tapes[0], self.elements);
            let failure = (1..self.tapes.len()).find_map(|at| Some((at, maker.step(&self.tapes[at]).err()?)));
            let Some((at, reason)) = failure else {
                let (options, sizes, tuning) = maker.finish();
                let mut feed = Feed::new(&graph)?;
                sizes.iter().for_each(|(name, &value)| feed.set_size(name, value));
                feed.randomize(0)?;
                return Ok(Made { graph, feed, options, tuning });
            };
            if reason.contains("internal error") {
                bail!("{reason}");
            }
            refused(&reason);
            self.tapes.remove(at);
        }
    }
}
