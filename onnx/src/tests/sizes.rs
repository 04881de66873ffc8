//! Dynamic axes that broadcast, are empty, or are not what their names say. The values are onnxruntime's.

use symfuse_compiler::dtype::DType::{Bool, F32};

use super::*;

/// The result of a model that is imported with its inputs at hand, as the command does.
fn supplied(model: &proto::Model, inputs: &[(&str, Array)]) -> Array {
    run(&import(model, inputs).unwrap(), inputs).unwrap()
}

#[test]
fn a_computed_size_of_one_broadcasts() {
    let stored = [("zero", ints(&[0])), ("one", ints(&[1])), ("last", ints(&[-1])), ("end", ints(&[i64::MAX]))];
    let of = |all| model(&[("x", F32, "n"), ("z", F32, "m")], &stored, all);
    let inputs = [("x", floats(&[3], &[5., 7., 4.])), ("z", floats(&[1], &[2.]))];
    let joined = [node("a = Concat x z", [int("axis", 0)]), node("y = Mul a z", [])];
    for (all, expected) in [
        (nodes("a = Slice x zero one; y = Sub x a"), &[0., 2., -1.][..]),
        (nodes("a = Slice x last end; s = Shape x; y = Expand a s"), &[4., 4., 4.]),
        (nodes("a = Slice x zero one; b = Slice x one end; y = Sub a b"), &[-2., 1.]),
        (joined.into(), &[10., 14., 8., 4.]),
    ] {
        assert_eq!(run(&import(&of(all), &[]).unwrap(), &inputs), Ok(floats(&[expected.len()], expected)));
    }
    assert_eq!(supplied(&of(nodes("a = Slice x one end; y = Add a z")), &inputs), floats(&[2], &[9., 6.]));
}

#[test]
fn axes_of_one_name_may_differ() {
    let x = [("x", counting(&[1, 2]))];
    let negated = floats(&[1, 2], &[-0., -1.]);
    let of = |shape| model(&[("x", F32, shape)], &[], nodes("y = Neg x"));
    assert_eq!(run(&import(&of("None None"), &[]).unwrap(), &x), Ok(negated.clone()));
    assert_eq!(supplied(&of("n n"), &x), negated);
    refusal(run(&import(&of("n n"), &[]).unwrap(), &x), &["must have the shape [n, n]"]);
}

#[test]
fn a_default_gives_way_to_an_input_of_another_shape() {
    for length in [1, 2, 2000] {
        let of = |shape| model(&[("x", F32, shape)], &[("x", counting(&[length]))], nodes("y = Abs x"));
        let x = [("x", counting(&[3]))];
        assert_eq!((supplied(&of("n"), &x), supplied(&of("n"), &[])), (counting(&[3]), counting(&[length])));
        refusal(run(&import(&of("2"), &x).unwrap(), &x), &["must have the shape [2]"]);
    }
}

#[test]
fn a_backward_slice_starts_no_earlier_than_the_first_element() {
    for shape in ["n", "3"] {
        for (start, expected) in [(-2, &[1., 0.][..]), (-4, &[0.]), (i64::MIN, &[0.]), (9, &[2., 1., 0.])] {
            let stored = [("start", ints(&[start])), ("end", ints(&[i64::MIN])), ("back", ints(&[-1]))];
            let model = model(&[("x", F32, shape)], &stored, nodes("y = Slice x start end _ back"));
            assert_eq!(supplied(&model, &[("x", counting(&[3]))]), floats(&[expected.len()], expected));
        }
    }
}

#[test]
fn a_computed_zero_copies_an_axis() {
    let all = [nodes("s = Shape z"), vec![node("t = Concat s rest", [int("axis", 0)])], nodes("y = Reshape x t")];
    let model = model(&[("x", F32, "n 4"), ("z", F32, "m")], &[("rest", ints(&[-1]))], all.concat());
    let imported = import(&model, &[]).unwrap();
    for (m, shape) in [(0, [3, 4]), (2, [2, 6])] {
        assert_eq!(run(&imported, &[("x", counting(&[3, 4])), ("z", counting(&[m]))]), Ok(counting(&shape)));
    }
}

#[test]
fn a_loop_of_no_trips_collects_nothing() {
    let body = subgraph("body", "i go", nodes("row = Gather x i; on = Less i zero"), "on row");
    let stored = [("zero", 0i64.into()), ("no", false.into())];
    let model = model(&[("x", F32, "0 4")], &stored, vec![node("y = Loop _ no", [body])]);
    assert_eq!(supplied(&model, &[("x", counting(&[0, 4]))]), counting(&[0, 4]));
}

#[test]
fn a_long_tensor_is_known_if_it_has_to_be() {
    let stored = [("mask", Array::from_numbers(Bool, [3000], (0..3000).map(|at| at < 1500)).unwrap())];
    let x = [("x", counting(&[3000]))];
    let masked = model(&[("x", F32, "n")], &stored, nodes("y = Compress x mask"));
    assert_eq!(supplied(&masked, &x), counting(&[1500]));

    let all = nodes("s = Shape x; zeros = ConstantOfShape s; ones = Exp zeros; at = NonZero ones; y = Gather x at");
    assert_eq!(supplied(&model(&[("x", F32, "n")], &[], all), &x), counting(&[1, 3000]));
}
