//! Layers, and calls of one graph in another.

use super::*;
use crate::dtype::DType::*;
use crate::ir::Role;

fn sources(g: &Graph) -> Vec<String> {
    g.core().unwrap().interface.sources.iter().map(|it| format!("{:?} {} {}", it.role, it.name, it.ty)).collect()
}

fn with_layers(layers: &str, nodes: &str) -> Result<Graph> {
    let nodes = format!("nodes: {{\"x\": Input(F32, [\"n\", 2]),\n{nodes}}}");
    Graph::from_ron(&format!("(format: 1, outputs: [\"y\"], layers: {{\n{layers}\n}}, {nodes})"), "g.ron")
}

#[test]
fn layers_nest_and_prefix_their_variables() {
    let layers = r#"
        "Linear": (inputs: {"x": [None, "n"], "gain": None}, sizes: {"units": 1}, options: ["dtype"], outputs: "y", nodes: {
            "w": Variable(dtype, ["units", "n"]),
            "h": Formula("h[b, u] = sum(k, x[b, k] * w[u, k]) + units"),
            "y": Mul("h", "gain"),
        }),
        "Twice": (inputs: ["x"], options: {"dtype": F32}, outputs: ["b", "all"], nodes: {
            "a": Linear("x", 2, "n + 1", dtype),
            "b": Linear(x: "a", gain: "x.first", dtype: dtype),
            "x.first": At("x", 0, 0),
            "all": Loop({"s": Each("x"), "all": Collect("s")}),
        }),
    "#;
    let nodes = r#""y": Add("pair", "sum"), "sum": Sum("pair.a.w"), ["pair", "rest"]: Twice("x")"#;
    let g = with_layers(layers, nodes).unwrap();
    assert_eq!(
        sources(&g),
        ["Input x f32[n, 2]", "Variable pair.a.w f32[n + 1, 2]", "Variable pair.b.w f32[1, n + 1]"]
    );
    let arrays = [([1, 2], &[1f32, 2.][..]), ([2, 2], &[1., 0., 0., 1.]), ([1, 2], &[1., 10.])];
    let arrays = arrays.map(|(shape, values)| Array::new(shape, values).unwrap());
    assert_eq!(floats(&run(&reloaded(&g), &arrays).unwrap()[0]), [89., 176.]);
}

#[test]
fn mistakes_with_layers_name_their_place() {
    let scale = r#""L": (inputs: {"a": ["m", "m"]}, sizes: {"k": 1}, nodes: {"y": Neg("a")}, outputs: ["y"])"#;
    let layer = |nodes: &str| format!(r#""L": (inputs: ["a"], outputs: ["y"], nodes: {{{nodes}}})"#);
    let doubling = (0..30).map(|k| format!(r#""L{k}": (outputs: [], nodes: {{"a": L{0}, "b": L{0}}}),"#, k + 1));
    for (layers, nodes, place, part) in [
        (scale.into(), r#""y": L()"#, "4:1", "needs the field `a`"),
        (scale.into(), r#""y": L(a: "x", m: 2)"#, "4:19", "its fields are L(a, k)"),
        (scale.into(), r#""y": L(1)"#, "4:1", "must be a tensor, not 1"),
        (scale.into(), r#""y": L("x", 0.5)"#, "4:1", "`k` of L must be a size"),
        (scale.into(), r#""z": Ones(F32, [2]), "y": L("z")"#, "4:22", "must have 2 axes"),
        (scale.into(), r#""z": Ones(F32, [2, 3]), "y": L("z")"#, "4:25", "`a` must have the shape [2, 2]"),
        (scale.into(), r#"["y", "z"]: L("x")"#, "4:1", "L has 1 result(s)"),
        (format!("{scale}, {scale}"), "", "2:", "two layers"),
        (layer(r#""y": Neg("x")"#), r#""y": L("x")"#, "2:46", r#"in L "y" on line 4: there is no node called "x""#),
        (layer(r#""y": L("a")"#), r#""y": L("x")"#, "2:46", "uses itself: L -> L"),
        (layer(r#""y": Neg("a"), "a": Neg("y")"#), r#""y": L("x")"#, "2:61", "an input of the layer"),
        (layer(r#""y": Zeros(F32, ["q"])"#), r#""y": L("x")"#, "2:46", r#"no size called "q""#),
        (r#""L": (input: [], nodes: {}, outputs: [])"#.into(), "", "2:1", "`input`"),
        (r#""a b": (nodes: {}, outputs: [])"#.into(), "", "2:1", "cannot name a layer"),
        (doubling.collect::<String>() + r#""L30": (outputs: [], nodes: {})"#, r#""y": L0"#, "2:", "too many nodes"),
    ] {
        let error = with_layers(&layers, nodes).expect_err(nodes).to_string();
        assert!(error.contains(&format!("g.ron:{place}")) && error.contains(part), "{nodes}: {error}");
    }
}

fn callee() -> Graph {
    let text = r#"(format: 1, sizes: {"steps": 2}, outputs: {"out": "y"}, nodes: {
        "x": Input(F32, ["n", "2 * half"]), "w": Weight(F32, ["half"]), "ids": Weight(I32, []),
        "pairs": Reshape("x", ["n", 2, "half"]),
        "y": Loop(trips: "steps", body: {"s": Carry("pairs"), "t": Mul("s", "w"), "u": Next("s", "t"), "y": Last("s")}),
    })"#;
    Graph::from_ron(text, "callee.ron").unwrap()
}

#[test]
fn a_call_binds_sizes_and_shares_weights_under_one_prefix() {
    let g = Graph::new();
    let callee = callee();
    let x = g.input("x", F32, (g.size("half"), 4));
    let tied = g.constant(vec![-1f32, 1.]);
    let first = g.layer("f", || g.call(callee.trainable(), [("x", x)]));
    let again = g.layer("f", || g.call(callee.trainable(), [("x", x + 1)]));
    let other = g.call(&callee, [("x", x), ("w", tied)]);
    g.output("y", first.output("out") + again.output("out") + other.output("out"));
    assert_eq!(again.variables().iter().map(|it| it.name().unwrap()).collect::<Vec<_>>(), ["f.w"]);
    assert_eq!(sources(&g), ["Input x f32[half, 4]", "Variable f.w f32[2]", "Weight f.ids i32[]", "Weight ids i32[]"]);

    let core = reloaded(&g).core().unwrap();
    assert_eq!(core.interface.sources[1].role, Role::Variable);
    let sizes = Sizes::from([("half".into(), 1), ("f.steps".into(), 2), ("steps".into(), 1)]);
    let arrays = [Array::new([1, 4], [1f32, 2., 3., 4.]).unwrap(), vec![1f32, 10.].into(), 0i32.into(), 0i32.into()];
    assert_eq!(floats(&evaluate(&core, &sizes, &arrays).unwrap().outputs[0]), [2., 502., 4., 904.]);
}

#[test]
fn mistakes_in_a_call_name_the_caller() {
    type Misuse = fn(&Graph, &Graph);
    let misuses: [(Misuse, &str); 7] = [
        (|g, it| _ = g.call(it, []), r#"needs the input "x""#),
        (|g, it| _ = g.call(it, [("X", g.ones(F32, [1, 2]))]), r#"did you mean "x"?"#),
        (|g, it| _ = g.call(it, [("x", g.ones(F64, [1, 2]))]), "`cast` it to F32"),
        (|g, it| _ = g.call(it, [("x", g.ones(F32, [1, 3]))]), "`x` must have the shape [1, 2], but has [1, 3]"),
        (|g, it| _ = g.call(it, [("x", g.ones(F32, [2]))]), "`x` must have the shape"),
        (|g, it| _ = g.call(it, [("x", g.ones(F32, [1, 2]))]).output("y"), r#"it has ["out"]"#),
        (|g, it| _ = g.call(it, [("x", g.weight("w", F32, [1, 2]))]), r#"are called "w""#),
    ];
    for (misuse, part) in misuses {
        let g = Graph::new();
        misuse(&g, &callee());
        let error = g.check().unwrap_err().to_string();
        assert!(error.contains(part) && error.contains("tests/compose.rs"), "{error}");
    }
}

#[test]
fn a_graph_can_call_itself() {
    let g = Graph::new();
    let x = g.input("x", F32, [g.size("n")]);
    g.output("y", x * 3);
    g.output("twice", g.call(&g, [("x", x * 3)]).output("y"));
    assert_eq!(floats(&run(&g, &[vec![1f32].into()]).unwrap()[1]), [9.]);
}
