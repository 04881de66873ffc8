//! Tiny models for what ONNX's own node tests leave out: dynamic axes, binding, functions and refusals.

mod halves;
mod quantised;
mod sizes;

use bytes::Bytes;
use prost::Message;
use symfuse_compiler::array::Array;
use symfuse_compiler::dtype::DType;
use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::graph::Graph;
use symfuse_compiler::ir::{Kind, SourceId};
use symfuse_compiler::reference;

use crate::proto::{self, Attribute, Holds};
use crate::{Model, Options, ops};

/// `"a b = Operator x y"`, where `_` is an input that is left out.
fn node(text: &str, attributes: impl Into<Vec<Attribute>>) -> proto::Node {
    let words = |text: &str| text.split_whitespace().map(|word| word.replace('_', "")).collect::<Vec<_>>();
    let (outputs, call) = text.split_once('=').unwrap();
    let mut inputs = words(call);
    let full = inputs.remove(0);
    let (domain, operator) = full.rsplit_once('.').unwrap_or(("", &full));
    let domain = domain.into();
    let operator = operator.into();
    proto::Node {
        inputs,
        outputs: words(outputs),
        domain,
        operator,
        attributes: attributes.into(),
        ..Default::default()
    }
}

fn nodes(text: &str) -> Vec<proto::Node> {
    text.split(';').map(|text| node(text, [])).collect()
}

fn attribute(name: &str, holds: Holds) -> Attribute {
    Attribute { name: name.into(), holds: holds as i32, ..Default::default() }
}

fn int(name: &str, int: i64) -> Attribute {
    Attribute { int, ..attribute(name, Holds::Int) }
}

fn subgraph(name: &str, inputs: &str, nodes: Vec<proto::Node>, outputs: &str) -> Attribute {
    let graph = proto::Graph { nodes, inputs: names(inputs), outputs: names(outputs), ..Default::default() };
    Attribute { graph: Some(graph), ..attribute(name, Holds::Graph) }
}

fn names(text: &str) -> Vec<proto::ValueInfo> {
    text.split_whitespace().map(|name| proto::ValueInfo { name: name.into(), ty: None }).collect()
}

fn code(dtype: DType) -> i32 {
    (1..=16).find(|&code| crate::data::dtype(code.into()) == Ok(dtype)).unwrap()
}

/// A model of opset 18 whose output is `y`. An input's shape is spelled as in `"batch 3"`.
fn model(inputs: &[(&str, DType, &str)], stored: &[(&str, Array)], nodes: Vec<proto::Node>) -> proto::Model {
    let input = |&(name, dtype, shape): &(&str, DType, &str)| {
        let dims =
            shape.split_whitespace().map(|size| proto::Dimension { value: size.parse().ok(), name: size.into() });
        let tensor = proto::TensorType { data_type: code(dtype), shape: Some(proto::Shape { dims: dims.collect() }) };
        proto::ValueInfo { name: name.into(), ty: Some(proto::Type { tensor: Some(tensor) }) }
    };
    let initializer = |(name, array): &(&str, Array)| proto::Tensor {
        name: name.to_string(),
        dims: array.shape().iter().map(|&extent| extent as i64).collect(),
        data_type: code(array.dtype()),
        raw_data: array.as_bytes().to_vec().into(),
        ..Default::default()
    };
    let inputs = inputs.iter().map(input).collect();
    let initializers = stored.iter().map(initializer).collect();
    let graph = proto::Graph { nodes, initializers, inputs, outputs: names("y"), ..Default::default() };
    proto::Model {
        graph: Some(graph),
        opsets: vec![proto::Opset { domain: String::new(), version: 18 }],
        functions: Vec::new(),
    }
}

fn from_bytes(bytes: impl Into<Bytes>, options: &Options) -> Result<Model> {
    crate::import("tiny.onnx", bytes.into(), &|_| Err(Error::new("there are no other files")), options)
}

fn import(model: &proto::Model, supplied: &[(&str, Array)]) -> Result<Model> {
    let inputs = supplied.iter().map(|(name, array)| (name.to_string(), array.clone())).collect();
    from_bytes(model.encode_to_vec(), &Options { inputs, ..Options::default() })
}

/// The first output, after the graph has been through RON.
fn run(model: &Model, inputs: &[(&str, Array)]) -> Result<Array> {
    let core = Graph::from_ron(&model.graph.to_ron()?, "tiny.ron")?.core()?;
    let value =
        |name: &str| inputs.iter().find(|it| it.0 == name).map_or_else(|| &model.weights[name], |it| &it.1).clone();
    let sources: Vec<_> = core.interface.sources.iter().map(|source| value(&source.name)).collect();
    let shapes: Vec<_> = sources.iter().enumerate().map(|(at, array)| (SourceId::new(at), array.shape())).collect();
    let sizes = core.interface.bind(&Default::default(), &shapes)?;
    Ok(reference::evaluate(&core, &sizes, &sources).unwrap().outputs.remove(0))
}

fn counting(shape: &[usize]) -> Array {
    Array::from_numbers(DType::F32, shape, (0..shape.iter().product::<usize>() as u64).map(|it| it as f64)).unwrap()
}

fn floats(shape: &[usize], values: &[f32]) -> Array {
    Array::new(shape, values).unwrap()
}

fn ints(values: &[i64]) -> Array {
    values.to_vec().into()
}

#[track_caller]
fn refusal<T: std::fmt::Debug>(outcome: Result<T>, parts: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn shape_arithmetic_folds_into_sizes() {
    let stored = [("zero", 0i64.into()), ("one", 1i64.into()), ("axes", ints(&[0])), ("rest", ints(&[-1]))];
    let mut all = nodes("s = Shape x; b = Gather s zero; n = Gather s one; m = Mul b n; ms = Unsqueeze m axes");
    all.extend([node("t = Concat ms rest", [int("axis", 0)]), node("flat = Reshape x t", [])]);
    all.extend([node("r = Range zero m one", []), node("c = CastLike r x", [])]);
    all.extend(nodes("column = Unsqueeze c rest; y = Add flat column"));
    let imported = import(&model(&[("x", DType::F32, "batch length 2")], &stored, all), &[]).unwrap();

    let core = imported.graph.core().unwrap();
    assert_eq!(core[core.outputs[0].1].ty.to_string(), "f32[batch * length, 2]");
    assert!(!core.nodes().iter().any(|node| matches!(node.kind, Kind::Gather(_) | Kind::Concat(_))));
    assert_eq!(run(&imported, &[("x", counting(&[1, 2, 2]))]), Ok(floats(&[2, 2], &[0., 1., 3., 4.])));
    assert_eq!(run(&imported, &[("x", counting(&[3, 1, 2]))]), Ok(floats(&[3, 2], &[0., 1., 3., 4., 6., 7.])));
}

#[test]
fn sizes_pass_through_floats_and_conditions() {
    // The first `floor(n * 0.75)` elements, or one of them if that is more than 4.
    let stored = [("share", 0.75f32.into()), ("four", 4i64.into()), ("one", 1i64.into()), ("start", ints(&[0]))];
    let mut all = vec![node("s = Shape x", []), node("f = Cast s", [int("to", 1)])];
    all.extend(nodes("p = Mul f share; q = Floor p; k = CastLike q s; many = Greater k four; end = Where many one k"));
    all.push(node("y = Slice x start end", []));
    let imported = import(&model(&[("x", DType::F32, "n")], &stored, all), &[]).unwrap();
    for (n, kept) in [(0, 0), (1, 0), (3, 2), (6, 4), (7, 1)] {
        assert_eq!(run(&imported, &[("x", counting(&[n]))]), Ok(counting(&[kept])));
    }
}

#[test]
fn a_slice_of_a_table_keeps_the_plain_size() {
    let stored = [("table", counting(&[4])), ("start", ints(&[0]))];
    let all = nodes("s = Shape x; rows = Slice table start s; y = Add x rows");
    let imported = import(&model(&[("x", DType::F32, "n")], &stored, all), &[]).unwrap();
    let core = imported.graph.core().unwrap();
    assert_eq!(core[core.outputs[0].1].ty.to_string(), "f32[n]");
    assert_eq!(run(&imported, &[("x", counting(&[3]))]), Ok(floats(&[3], &[0., 2., 4.])));
    let too_long = core.interface.bind(&[("n".into(), 5)].into(), &[]);
    refusal(too_long, &["cannot broadcast [min(4, n)] to [n] (with n = 5)", "tiny.onnx, Add \"y\""]);
}

#[test]
fn only_an_input_that_decides_a_shape_is_bound() {
    let inputs = [("x", DType::F32, "n"), ("target", DType::I64, "2")];
    let model = model(&inputs, &[], nodes("positive = Abs target; y = Reshape x positive"));
    assert!(import(&model, &[]).unwrap().bound.is_empty());

    let imported = import(&model, &[("x", counting(&[6])), ("target", ints(&[-2, 3]))]).unwrap();
    assert_eq!((&imported.bound[..], imported.fixed.len()), (&["target".to_owned()][..], 0));
    assert_eq!(run(&imported, &[("x", counting(&[6]))]), Ok(counting(&[2, 3])));
}

#[test]
fn a_size_is_fixed_only_where_it_must_be() {
    let model = model(&[("x", DType::F32, "n 2")], &[], nodes("y = Squeeze x"));
    refusal(import(&model, &[]), &["--size n=N"]);
    let x = [("x", counting(&[1, 2]))];
    let imported = import(&model, &x).unwrap();
    assert_eq!((imported.fixed["n"], run(&imported, &x)), (1, Ok(counting(&[2]))));
}

#[test]
fn an_undecided_branch_selects() {
    let branches =
        [subgraph("then_branch", "", nodes("a = Neg x"), "a"), subgraph("else_branch", "", nodes("b = Abs x"), "b")];
    let model = model(&[("x", DType::F32, ""), ("flag", DType::Bool, "")], &[], vec![node("y = If flag", branches)]);
    let imported = import(&model, &[]).unwrap();
    for (flag, y) in [(true, -2f32), (false, 2.0)] {
        assert_eq!(run(&imported, &[("x", 2f32.into()), ("flag", flag.into())]), Ok(y.into()));
    }
}

#[test]
fn a_loop_is_unrolled_only_if_its_shapes_change() {
    let has_loop =
        |model: &Model| model.graph.core().unwrap().nodes().iter().any(|node| matches!(node.kind, Kind::Loop(_)));
    let looped = |trips: &str, step: proto::Node| {
        let body = subgraph("body", "i go state", vec![step], "go next");
        let all = vec![node("size = Size x", []), node(&format!("y = Loop {trips} _ x"), [body])];
        import(&model(&[("x", DType::F32, "n")], &[("two", 2i64.into())], all), &[]).unwrap()
    };
    let doubling = looped("size", node("next = Add state state", []));
    assert!(has_loop(&doubling));
    assert_eq!(run(&doubling, &[("x", counting(&[3]))]), Ok(floats(&[3], &[0., 8., 16.])));

    let growing = looped("two", node("next = Concat state x", [int("axis", 0)]));
    assert!(!has_loop(&growing));
    assert_eq!(run(&growing, &[("x", counting(&[2]))]), Ok(floats(&[6], &[0., 1., 0., 1., 0., 1.])));
}

#[test]
fn sequences_are_split_edited_and_joined() {
    let mut all = nodes("parts = SplitToSequence x; first = SequenceAt parts zero; rest = SequenceErase parts zero");
    all.extend([
        node("turned = SequenceInsert rest first", []),
        node("y = ConcatFromSequence turned", [int("axis", 0)]),
    ]);
    let imported = import(&model(&[("x", DType::F32, "3")], &[("zero", 0i64.into())], all), &[]).unwrap();
    assert_eq!(run(&imported, &[("x", counting(&[3]))]), Ok(floats(&[3], &[1., 2., 0.])));
}

fn function(name: &str, nodes: Vec<proto::Node>, defaults: Vec<Attribute>) -> proto::Function {
    let inputs = vec!["a".into(), "low".into()];
    let outputs = vec!["b".into()];
    let opsets = vec![proto::Opset { domain: String::new(), version: 18 }];
    proto::Function {
        name: name.into(),
        domain: "my".into(),
        inputs,
        outputs,
        nodes,
        defaults,
        opsets,
        ..Default::default()
    }
}

#[test]
fn functions_take_attributes_defaults_and_optional_inputs() {
    let slope = |float| Attribute { float, ..attribute("slope", Holds::Float) };
    let alpha = Attribute { refers_to: "slope".into(), ..attribute("alpha", Holds::Float) };
    let body = vec![node("c = LeakyRelu a", [alpha]), node("b = Clip c low", [])];
    let calls = vec![node("h = my.Leak x", [slope(0.25)]), node("y = my.Leak h floor", [])];
    let mut model = model(&[("x", DType::F32, "2")], &[("floor", (-3f32).into())], calls);
    model.functions = vec![function("Leak", body, vec![slope(0.5)])];
    let y = run(&import(&model, &[]).unwrap(), &[("x", floats(&[2], &[-8., -80.]))]);
    assert_eq!(y, Ok(floats(&[2], &[-1., -3.])));

    model.functions = vec![function("Leak", nodes("b = my.Leak a"), vec![slope(0.5)])];
    refusal(import(&model, &[]), &["calls itself"]);
}

#[test]
fn half_precision_narrows_products_but_not_sums_or_huge_weights() {
    let stored = [("w", floats(&[1, 2], &[300., 400.])), ("mask", floats(&[1, 2], &[0., f32::MIN]))];
    let all = nodes("h = MatMul x w; squares = Mul h h; total = ReduceSum squares; y = Add total mask");
    let options = Options { dtype: Some(DType::F16), ..Options::default() };
    let imported = from_bytes(model(&[("x", DType::F32, "1 1")], &stored, all).encode_to_vec(), &options).unwrap();
    assert_eq!([imported.weights["w"].dtype(), imported.weights["mask"].dtype()], [DType::F16, DType::F32]);
    // A half cannot tell 1.0001 from 1, and overflows at 65,520.
    assert_eq!(run(&imported, &[("x", floats(&[1, 1], &[1.0001]))]), Ok(floats(&[1, 2], &[250_000., f32::MIN])));
}

#[test]
fn every_missing_operator_is_listed_with_its_count() {
    let branch = |name| subgraph(name, "", nodes("c = StringNormalizer x"), "c");
    let mut all = nodes("a = StringNormalizer x; b = com.microsoft.Tokenizer x");
    all.push(node("y = If x", [branch("then_branch"), branch("else_branch")]));
    let outcome = import(&model(&[("x", DType::Bool, "")], &[], all), &[]);
    refusal(outcome, &["StringNormalizer (3 nodes), com.microsoft.Tokenizer (1 node)"]);
}

#[test]
fn nothing_about_a_node_is_ignored() {
    let mode = Attribute { text: "mirror".into(), ..attribute("mode", Holds::Text) };
    for (node, said) in [
        (node("y = Relu x", [int("leak", 1)]), "attribute leak of Relu"),
        (node("y = LeakyRelu x", [int("alpha", 1)]), "attribute alpha of LeakyRelu"),
        (node("y = Pad x pads", [mode]), "mode = \"mirror\""),
        (node("y = Relu x x", []), "input 1 (\"x\") of Relu"),
        (node("y z = Relu x", []), "outputs of Relu"),
        (node("y = Relu z", []), "defines \"z\""),
        (node("y = Add x", []), "needs input 1"),
        (node("y = Add x pads", []), "tiny.onnx, Add \"y\""),
    ] {
        refusal(import(&model(&[("x", DType::F32, "2")], &[("pads", ints(&[1, 1]))], vec![node]), &[]), &[said]);
    }
    let mut future = model(&[("x", DType::F32, "2")], &[], nodes("y = Relu x"));
    future.opsets[0].version = 99;
    refusal(import(&future, &[]), &["opset 99"]);
}

#[test]
fn advice_is_given_only_where_it_applies() {
    let reshaping = model(&[("x", DType::F32, "n"), ("target", DType::I64, "k")], &[], nodes("y = Reshape x target"));
    let help = |supplied: &[(&str, Array)]| import(&reshaping, supplied).unwrap_err().help.unwrap();
    assert!(help(&[]).starts_with("supply \"target\""));
    assert!(help(&[("target", ints(&[1; 2000]))]).ends_with("\"target\" has 2000"));
    assert!(help(&[("target", floats(&[1], &[0.5]))]).contains("does not have the dtype"));

    // Nobody can `cast` or `transpose` in a file that they are given.
    let mixed = model(&[("x", DType::F32, "2"), ("i", DType::I64, "2")], &[], nodes("y = Add x i"));
    assert_eq!(import(&mixed, &[]).unwrap_err().help, None);
    refusal(import(&model(&[("x", DType::F32, "")], &[], nodes("y = Odd\u{1b} x")), &[]), &[r"Odd\u{1b} (1 node)"]);
}

#[test]
fn gates_take_their_parameters_in_turn() {
    let texts = ["HardSigmoid", "Relu", "Affine"].map(|name| name.as_bytes().to_vec().into()).into();
    let list = |name, floats: &[f32]| Attribute { floats: floats.into(), ..attribute(name, Holds::Floats) };
    let gates = [
        Attribute { texts, ..attribute("activations", Holds::Texts) },
        list("activation_alpha", &[0.25, 3.0]),
        list("activation_beta", &[0.25, 1.0]),
    ];
    let weights = [("w", floats(&[1, 4, 1], &[1.0; 4]))];
    let imported = import(&model(&[("x", DType::F32, "1 1 1")], &weights, vec![node("y = LSTM x w w", gates)]), &[]);
    // Each gate is 0.5, and so is the memory.
    assert_eq!(run(&imported.unwrap(), &[("x", floats(&[1, 1, 1], &[1.0]))]), Ok(floats(&[1; 4], &[1.25])));
}

#[test]
fn nodes_come_in_any_order_but_not_in_a_cycle_or_twice() {
    let of = |all| import(&model(&[("x", DType::F32, "2")], &[("yes", true.into())], all), &[]);
    let branch = |name| subgraph(name, "", nodes("c = Neg twice"), "c");
    let choice = node("y = If yes", [branch("then_branch"), branch("else_branch")]);
    let backwards = of([vec![choice], nodes("twice = Add once once; once = Abs x")].concat()).unwrap();
    assert_eq!(run(&backwards, &[("x", floats(&[2], &[-1., 2.]))]), Ok(floats(&[2], &[-2., -4.])));

    refusal(of(nodes("y = Abs z; z = Neg y")), &["cycle", "tiny.onnx"]);
    refusal(of(nodes("y = Abs x; y = Neg x")), &["two values are called \"y\""]);
    refusal(of(nodes("once = Abs x; y = Neg onec")), &["did you mean \"once\"?"]);
    refusal(of(nodes("s = SequenceConstruct x; y = SequenceConstruct s s")), &["must be a tensor"]);
}

#[test]
fn functions_within_functions_cannot_multiply_for_ever() {
    let mut model = model(&[("x", DType::F32, "2")], &[], nodes("y = my.F0 x"));
    let twice = |k| function(&format!("F{k}"), nodes(&format!("c = my.F{0} a; b = my.F{0} c", k + 1)), Vec::new());
    model.functions = (0..30).map(twice).chain([function("F30", nodes("b = Identity a"), Vec::new())]).collect();
    refusal(import(&model, &[]), &["too many nodes"]);
}

#[test]
fn a_damaged_file_never_panics() {
    let all = nodes("s = Shape x; t = Mul s two; y = Reshape w t");
    let bytes = model(&[("x", DType::F32, "n")], &[("w", counting(&[4])), ("two", 2i64.into())], all).encode_to_vec();
    for at in 0..bytes.len() {
        refusal(from_bytes(bytes[..at].to_vec(), &Options::default()), &["damaged", "tiny.onnx"]);
        for flip in [1, 0x10, 0x80] {
            let mut flipped = bytes.clone();
            flipped[at] ^= flip;
            drop(from_bytes(flipped, &Options::default()));
        }
    }
}

#[test]
fn no_operator_panics_on_the_wrong_inputs() {
    let inputs =
        [("a", DType::F32, ""), ("b", DType::F32, "n"), ("c", DType::F32, "2 n 2"), ("d", DType::F32, "1 1 2 2")];
    let stored = [("e", ints(&[])), ("f", ints(&[i64::MIN, i64::MAX])), ("g", 0i64.into())];
    let lists = ["kernel_shape", "shape"].map(|name| Attribute { ints: vec![1, 1], ..attribute(name, Holds::Ints) });
    let sizes = ["axis", "blocksize", "size", "num_groups", "q_num_heads", "kv_num_heads"].map(|name| int(name, 0));
    for operator in ops::FAMILIES.iter().flat_map(|(_, family)| *family) {
        for (first, rest) in
            ["a", "b", "c", "d", "f"].into_iter().flat_map(|it| [it, "e", "f", "g"].map(|rest| (it, rest)))
        {
            let text = format!("y z = {} {first} {rest} {rest}", operator.name);
            assert!(import(&model(&inputs, &stored, vec![node(&text, [&lists[..], &sizes].concat())]), &[]).is_err());
        }
    }
}

#[test]
fn the_docs_list_the_table() {
    const MARKER: &str =
        "<!-- The rest is generated. `UPDATE_DOCS=1 cargo test -p symfuse-onnx docs` rewrites it. -->\n";
    let mut tables = String::new();
    for (title, family) in ops::FAMILIES {
        tables += &format!("\n### {title}\n\n| Operators | Limits |\n| --- | --- |\n");
        let mut rows: Vec<(Vec<&str>, &str)> = Vec::new();
        for operator in *family {
            match rows.iter_mut().find(|(_, limits)| *limits == operator.limits) {
                Some((names, _)) => names.push(operator.name),
                None => rows.push((vec![operator.name], operator.limits)),
            }
        }
        rows.iter().for_each(|(names, limits)| tables += &format!("| `{}` |{limits} |\n", names.join("`, `")));
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/onnx.md");
    let page = std::fs::read_to_string(path).unwrap();
    let (introduction, listed) = page.split_once(MARKER).unwrap();
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(path, [introduction, MARKER, &tables].concat()).unwrap();
    } else {
        assert!(listed == tables, "docs/onnx.md is out of date: {MARKER}");
    }
}

#[test]
fn the_shape_of_a_large_tensor_is_known() {
    let body = nodes("s = Shape x; n = Size x; m = Unsqueeze n axes; flat = Reshape x m; y = Reshape flat s");
    let model = import(&model(&[("x", DType::F32, "4096 4096")], &[("axes", ints(&[0]))], body), &[]).unwrap();
    let core = model.graph.core().unwrap();
    assert_eq!(core[core.outputs[0].1].ty.to_string(), "f32[4096, 4096]");
}
