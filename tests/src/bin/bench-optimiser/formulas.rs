//! Formulas as a paper would print them. `peers/formulas.py` has the same ones.

use anyhow::Result;
use serde_json::json;
use symfuse::prelude::*;

use crate::{Contest, in_parallel, report};

/// The short size.
const RANK: usize = 8;

/// Makes the inputs.
struct Operands<'g> {
    g: &'g Graph,
    n: usize,
}

impl<'g> Operands<'g> {
    fn square(&self, name: &str) -> Tensor<'g> {
        self.g.input(name, F32, [self.n, self.n])
    }

    fn tall(&self, name: &str) -> Tensor<'g> {
        self.g.input(name, F32, [self.n, RANK])
    }

    fn wide(&self, name: &str) -> Tensor<'g> {
        self.g.input(name, F32, [RANK, self.n])
    }

    fn product(&self) -> Tensor<'g> {
        self.square("A").matmul(self.square("B"))
    }

    fn ids(&self, count: usize) -> Tensor<'g> {
        self.g.input("i", I64, [count]).range(0, self.n as f64)
    }
}

type Formula = for<'g> fn(&Operands<'g>) -> Tensor<'g>;

const FORMULAS: &[(&str, Formula)] = &[
    ("A@B@C@U", |t| t.product().matmul(t.square("C")).matmul(t.tall("U"))),
    ("A@B + A@C", |t| {
        let a = t.square("A");
        a.matmul(t.square("B")) + a.matmul(t.square("C"))
    }),
    ("X@(A + U@V)", |t| t.wide("X").matmul(t.square("A") + t.tall("U").matmul(t.wide("V")))),
    ("trace(A@B)", |t| t.product().trace()),
    ("sum(A@B)", |t| t.product().sum(..)),
    ("(A@B)[:8]", |t| t.product().narrow(0, 0, RANK)),
    ("tanh(A@B)[j]", |t| t.product().tanh().take(t.ids(RANK), 0)),
    ("diag(d)@A", |t| t.g.input("d", F32, [t.n]).diag().matmul(t.square("A"))),
    ("one_hot(i)@A", |t| t.ids(t.n).one_hot(t.n, F32).matmul(t.square("A"))),
    ("inverse(A)@U", |t| t.square("A").inverse().matmul(t.tall("U"))),
    ("log(det(A))", |t| t.square("A").det().log()),
];

pub fn measure(device: &Device, n: usize) -> Result<()> {
    let contests = in_parallel(FORMULAS, |(_, formula)| {
        let build = || {
            let g = Graph::new();
            g.output("y", formula(&Operands { g: &g, n }));
            Ok(g)
        };
        Contest::new(device, build, &[|_| (), |options| options.reassociate = true, |options| options.rewrite = false])
    })?;
    for ((name, _), contest) in FORMULAS.iter().zip(contests) {
        let times = contest.times()?;
        report(json!({"formula": name, "us": times[0], "us_reassociated": times[1], "us_as_written": times[2]}));
    }
    Ok(())
}
