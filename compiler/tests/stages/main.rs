//! Tests of what the stages decide. They count and compare, and need no device.

mod align;
mod derivatives;
mod differentiate;
mod emit;
mod fuse;
mod layers;
mod libraries;
mod offsets;
mod plan;
mod rewrite;

use symfuse_compiler::graph::{Graph, Tensor};
use symfuse_compiler::options::Options;
use symfuse_compiler::target::Target;
use symfuse_compiler::{Compiled, Explanation, compile};

/// The graph whose outputs are what `build` returns.
fn graph<const N: usize>(build: impl for<'g> FnOnce(&'g Graph) -> [Tensor<'g>; N]) -> Graph {
    let g = Graph::new();
    for (at, output) in build(&g).into_iter().enumerate() {
        g.output(at.to_string(), output);
    }
    g
}

fn compiled(g: &Graph, options: &Options) -> Compiled {
    compile(&g.core().unwrap(), options, &Target::typical(90).unwrap()).unwrap()
}

/// The report on `g` for an H100, at the hints of its sizes.
fn explain_with(g: &Graph, change: impl FnOnce(&mut Options)) -> Explanation {
    let mut options = Options::default();
    change(&mut options);
    compiled(g, &options).explain(&g.core().unwrap().interface.hints()).unwrap()
}

fn explain<const N: usize>(build: impl for<'g> FnOnce(&'g Graph) -> [Tensor<'g>; N]) -> Explanation {
    explain_with(&graph(build), |_| ())
}
