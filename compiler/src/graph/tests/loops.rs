//! Loops in files, and their mistakes. The end-to-end cases test their values on every device.

use super::*;
use crate::dtype::DType::*;
use crate::graph::Loop;
use crate::ir::Init;

#[test]
fn nested_loops_survive_saving_and_loading() {
    let g = Graph::new();
    let x = g.input("x", F32, (2, g.size("n")));
    let mut gain = None;
    let [total, all] = g.repeat(Loop::over_slices().reverse(true).recompute(true), |columns| {
        let column = columns.each(x, 1).named("x");
        let total = columns.carry(g.zeros(F32, ()));
        let gain = *gain.insert(g.variable("gain", F32, ()).init(Init::Ones));
        let ([sum], []) = g.scan([total], [column], |[sum], [cell]| ([sum * gain + cell], []));
        columns.next(total, sum);
        [columns.last(total), columns.collect(sum + columns.iteration().cast(F32), 0)]
    });
    g.output("total", total * gain.unwrap());
    g.output("all", all);
    let replayed = Graph::new();
    let moved = replayed.replay(&g, |op, args, _| Ok(replayed.apply(op, args, None))).unwrap();
    assert!(moved.iter().all(|(old, new)| old == new));
    g.state.borrow().outputs.iter().for_each(|(name, &id)| replayed.output(name, Tensor { graph: &replayed, id }));
    for g in [&g, &reloaded(&g), &replayed] {
        let out = run(g, &[Array::new([2, 2], [1f32, 2., 3., 4.]).unwrap(), 10f32.into()]).unwrap();
        assert_eq!((floats(&out[0]), floats(&out[1])), (vec![24130.], vec![2413., 25.]));
    }
}

#[test]
fn a_body_reads_later_nodes_and_hides_their_names() {
    let text = r#"(format: 1, outputs: ["y", "k"], nodes: {
        "y": Loop(trips: 3, body: {"y": Collect("k"), "k": Mul("i", "two"), "i": Iteration}),
        "two": Full(I64, [], 2), "k": Neg("two"),
    })"#;
    let out = run(&Graph::from_ron(text, "g.ron").unwrap(), &[]).unwrap();
    assert_eq!((floats(&out[0]), floats(&out[1])), (vec![0., 2., 4.], vec![-2.]));
}

#[test]
fn mistakes_in_a_file_name_their_place() {
    let around = |body: &str| format!("\"y\": Loop({{\"s\": Each(\"x\"), \"y\": Collect(\"s\"),\n{body}}})");
    for (body, place, part) in [
        (r#""z": Exp("ss")"#, "4:1", r#"did you mean "s"?"#),
        (r#""h": Carry("x")"#, "4:1", "never gets a next value"),
        (r#""h": Carry("x"), "n": Next("h", "s")"#, "4:18", "must be f32[n, 3], not f32[3]"),
        (r#""h": Carry("x"), "n": Next("h", "h"), "m": Next("h", "x")"#, "4:39", "has a next value already"),
        (r#""n": Next("s", "s")"#, "4:1", r#""s" is not state"#),
        (r#""h": Carry("s"), "n": Next("h", "h")"#, "3:12", "changes as the loop runs"),
        (r#""z": Ones(F32, [3]), "h": Carry("z"), "n": Next("h", "y")"#, "3:28", "cannot be used inside"),
        (r#""z": Ones(F32, []), "h": History("z")"#, "4:21", "cannot start as f32[]"),
        (r#""v": Variable(F32, [3]), "u": Update("v", "v")"#, "4:26", "cannot be updated inside"),
        (r#""a": Exp("b"), "b": Exp("a")"#, "4:1", "cycle"),
        (r#""z": Zeros(F32, ["m"])"#, "4:1", r#"no size called "m""#),
    ] {
        assert_refused(&around(body), place, part);
    }
    for (nodes, place, part) in [
        (r#""y": Each("x")"#, "3:1", "outside a loop"),
        (r#""y": Loop({"y": Collect("x")})"#, "3:1", "how many times"),
        (r#""y": Loop({"y": Exp("x")}, 2)"#, "3:1", r#""y" cannot be a result"#),
        (r#""y": Loop({"z": Collect("x")}, 2)"#, "3:1", r#"no node called "y""#),
        (r#""y": Loop({"y": Collect("x")}, -1)"#, "3:1", "-1 times"),
        (r#""y": Loop({"s": Each("x", 1), "y": Collect("s")}, 2)"#, "3:12", "2 times, but there are 3 slices"),
        (r#""y": Loop("x")"#, "3:11", "nodes in braces"),
        ("\"z\": Loop({\"s\": Each(\"x\"), \"z\": Collect(\"s\")}),\n\"y\": Exp(\"s\")", "4:1", "only inside its Loop"),
    ] {
        assert_refused(nodes, place, part);
    }
}

#[test]
fn a_tensor_cannot_escape_from_a_body() {
    let uses: [for<'g> fn(&'g Graph, Tensor<'g>); 3] =
        [|_, x| _ = x + 1, |g, x| g.output("x", x), |g, x| _ = g.repeat(2, |step| [step.collect(x, 0)])];
    for using in uses {
        let g = Graph::new();
        let mut inside = None;
        g.repeat(3, |step| [step.collect(*inside.insert(step.iteration() * 2), 0)]);
        using(&g, inside.unwrap());
        let error = g.check().unwrap_err();
        assert!(
            error.message.contains("only inside its Loop") && error.location.unwrap().file.ends_with("tests/loops.rs")
        );
    }
    let g = Graph::new();
    g.repeat(2, |outer| g.repeat(2, |inner| [inner.collect(outer.iteration(), 0)]));
    assert!(g.check().unwrap_err().message.contains("own body"));
}

#[test]
fn what_a_body_prints_is_stacked() {
    let text = r#"(format: 1, outputs: ["y"], nodes: {"y": Loop(trips: 2, body: {
        "y": Collect("z"), "z": Loop(trips: 3, body: {"i": Iteration, "p": Print("i", "i"), "z": Collect("p")}),
    })})"#;
    let printed = run(&Graph::from_ron(text, "g.ron").unwrap(), &[]).unwrap().remove(0);
    assert_eq!(printed, Array::new([2, 3], [0i64, 1, 2, 0, 1, 2]).unwrap());
}
