//! Symbolic sizes.

use anyhow::ensure;
use symfuse::prelude::*;
use symfuse::Target;

use crate::suite::Suite;

pub fn cases(s: &mut Suite) {
    s.program(
        "a_size_of_1_broadcasts",
        |g| {
            let [a, b] = ["a", "b"].map(|name| g.input(name, F32, [g.size(format!("{name}_length"))]).reshape([-1, 2]));
            g.output("y", a * b);
        },
        |device, g| {
            let program = device.compile(g)?;
            let [two, four, six] = [2u8, 4, 6].map(|n| Array::from(Vec::from_iter((1..=n).map(f32::from))));
            ensure!(program.run([("a", &two), ("b", &four)])?["y"] == Array::new([2, 2], [1f32, 4.0, 3.0, 8.0])?);
            ensure!(program.run([("a", &four), ("b", &four)])?["y"] == Array::new([2, 2], [1f32, 4.0, 9.0, 16.0])?);
            ensure!(program.run([("a", &six), ("b", &four)]).is_err());
            Ok(())
        },
    );
    s.program(
        "new_sizes_reuse_the_kernels",
        |g| g.output("y", g.input("x", F32, [g.size("n")]).default(1).sum(0)),
        |device, g| {
            let (program, target) = (device.compile(g)?, device.target().cloned().unwrap_or(Target::typical(90)?));
            let mut kernels = std::collections::HashSet::new();
            for n in 0..=300 {
                let sizes = Sizes::from([("n".into(), n)]);
                ensure!(program.with_sizes(&sizes).run(NO_INPUTS)?["y"] == Array::from(n as f32), "at {n}");
                let plan = symfuse::explain(g, &Options::default(), &target, &sizes)?;
                kernels.extend(plan.sources.iter().map(|source| source.text.clone()));
            }
            ensure!(kernels.len() <= 24, "301 sizes took {} kernels", kernels.len());
            Ok(())
        },
    );
    s.case("arithmetic_on_sizes", |t| {
        let n = t.size("n");
        let x = t.random(F32, (2 * n, 3));
        t.is_right(x.reshape((n, 6)).slice_step(0, 1.., 2).flatten() * t.size_value(F32, n));
        t.is_right(x.slice(0, 1..) - x.slice(0, ..-1));
        t.is_right(x.t().reshape((n, 2, 3)).sum(1) + t.arange(n).cast(F32).unsqueeze(1));
        [0, 1, 2, 7, 64].into_iter().for_each(|n| t.at([("n", n)]));
    });
    s.case("a_slice_of_one_broadcasts", |t| {
        let x = t.random(F32, [t.size("rows"), t.size("n")]);
        let (first, last) = (x.slice(1, ..1), x.slice(1, -1..));
        t.is_right(x.slice(1, 1..) * last);
        t.is_right((x - first).sum(1));
        t.is_right(((x - first) * last).square().sum(..).grad(x));
        [0, 1, 2, 40].into_iter().for_each(|n| t.at([("rows", 3), ("n", n)]));
    });
    s.program(
        "a_file_broadcasts_a_slice_of_one",
        |g| {
            let text = r#"(format: 1, outputs: ["y"], nodes: {
                "x": Input(F32, [1, "n"]), "first": Slice("x", 1, 0, 1), "y": Sub("x", "first"),
            })"#;
            let file = Graph::from_ron(text, "relative.ron").expect("the file is right");
            g.output("y", g.call(&file, [("x", g.input("x", F32, (1, g.size("n"))))]).output("y"));
        },
        |device, g| {
            let program = device.compile(g)?;
            for n in 0..=3 {
                let [x, y] = [[5f32, 7.0, 4.0], [0.0, 2.0, -1.0]].map(|all| Array::new([1, n], &all[..n]));
                ensure!(program.run([("x", &x?)])?["y"] == y?);
            }
            Ok(())
        },
    );
    s.case("a_map_of_every_length", |t| {
        let shape = [t.size("rows"), t.size("cols")];
        t.is_right(t.random(F16, shape) * t.random(F16, [shape[1]]) + t.random(F16, (shape[0], 1)));
        for (rows, cols) in [(0, 8), (3, 0), (1, 1), (5, 7), (3, 8), (33, 1024), (257, 129)] {
            t.at([("rows", rows), ("cols", cols)]);
        }
    });
}
