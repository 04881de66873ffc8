//! Index formulas: their arithmetic, their files and their mistakes.

use super::*;
use crate::dtype::DType::{self, *};

fn value(text: &str) -> Result<(DType, Vec<f64>)> {
    let g = Graph::new();
    let x = g.input("x", F32, [g.size("n")]);
    let ids = g.constant(vec![200u8, 1]);
    let half = g.constant(3000f32).cast(F16);
    g.output("y", g.formula(text, [("x", x), ("ids", ids), ("a half", half)]));
    g.check()?;
    let y = run(&reloaded(&g), &[vec![1f32, 2., 4.].into()])?.remove(0);
    Ok((y.dtype(), floats(&y)))
}

#[test]
fn values() {
    for (text, dtype, expected) in [
        ("y = -2^2 + 2^3^2 * 2**-1 - 1 - 1", F32, &[250.][..]),
        ("y[i < 3] = (i - 3) // 2 * 10 + (i - 3) % 2", I64, &[-19., -10., -9.]),
        ("y[i < 2] = 1 / (i + 1) + 2.5e-1 + .5", F32, &[1.75, 1.25]),
        ("y[i] = ids[i] + ids[i]", I64, &[400., 2.]),
        ("y = 'a half' * 'a half' / 3000", F16, &[3000.]),
        ("y[i] = not x[i] > 1 or i == n - 1", Bool, &[1., 0., 1.]),
        ("y = sum(i, x[i] > 1)", I64, &[2.]),
        ("y[i] = if(i != 0 and x[i - 1] > 1, x[i], -inf)", F32, &[f64::NEG_INFINITY, f64::NEG_INFINITY, 4.]),
        ("y[i < 2 * n] = if(i < n, x[i], x[2 * n - 1 - i])", F32, &[1., 2., 4., 4., 2., 1.]),
        ("y[i < 5] = x[clip(i - 1, 0, n - 1)] + x[i // 2]", F32, &[2., 2., 4., 6., 8.]),
        ("y[i] = if(ids[i] < n, sum(j < 2, x[ids[i] + j]), 0)", F32, &[0., 6.]),
        ("y[i < n] = max(j < i, x[j])", F32, &[f64::NEG_INFINITY, 1., 2.]),
        ("y[i < n] = sum(j <= i, x[j] * x[i - j])", F32, &[1., 4., 12.]),
        ("y[i < n - 5] = x[i + 5]", F32, &[]),
        ("y = x[int(sqrt(x[2]))]\n  + min(i, maximum(x[i], 3))", F32, &[7.]),
    ] {
        assert_eq!(value(text).map_err(|error| error.to_string()), Ok((dtype, expected.into())), "{text}");
    }
}

#[test]
fn mistakes_are_underlined() {
    for (text, part, underlined) in [
        ("y[i] = x[i] +", "expected a number", "             ^"),
        ("y[i] = (x[i]", "expected `)`", "            ^"),
        ("y[i] = 2x[i]", "not a number", "       ^^"),
        ("y[i] =\n  é * x[i]", "called \"é\"", "^"),
        ("y[i] = x[i] * x[j]", "summed as in sum(j", "                ^"),
        ("y[i] = xx[i]", "did you mean \"x\"", "       ^^"),
        ("y[i] = expp(x[i])", "did you mean \"exp\"", "       ^^^^"),
        ("y[i] = exp(x[i], 1)", "takes 1", "       ^^^"),
        ("y[i] = x[i, i]", "2 subscript", "       ^"),
        ("y[i] = x[i + 1]", "how far i runs", "  ^"),
        ("y[i] = x[i] - x[i - 1]", "read at -1", "              ^"),
        ("y[i] = x[i] + x[i + 1]", "read at n,", "              ^"),
        ("y[i] = x[i] + x[i / 2]", "whole number", "                  ^"),
        ("y[i] = max(x[i], 0)", "`maximum`", "           ^"),
        ("y[i] = sum(i, x[i])", "an index already", "           ^"),
        ("y[i] = if(x[i], 1, 0)", "true or false", "          ^"),
        ("y[i] = 0 < x[i] < 2", "do not chain", "                ^"),
        ("y[i < 2, j < i] = 1", "cannot depend", "         ^"),
        ("y[i] = x[i] * 'a half'", "dtypes differ", "               ^^^^^^"),
        ("y = x[1 % 0]", "divide by 0", "        ^"),
    ] {
        let error = value(text).unwrap_err();
        assert!(error.to_string().contains(part), "{text}: {error}");
        assert_eq!(error.message.lines().nth(2), Some(&*format!("    {underlined}")), "{text}: {error}");
    }
}

#[test]
fn ranges_are_checked_when_the_sizes_are_bound() {
    for (text, part) in [("y[i < 4] = x[i]", "read at 3, on an axis of n"), ("y[i] = x[i] * ids[i]", "over 2 of ids")] {
        let message = value(text).unwrap_err().message;
        assert!(message.contains(part) && message.ends_with("(with n = 3)"), "{message}");
    }
}

#[test]
fn a_subscript_out_of_range_fails_the_run() {
    for text in ["y[i] = x[ids[i]]", "y = x[ids[1] - 2]", "y[i < 3] = x[i * i]", "y[i] = if(x[i] > 0, x[i - 1], 0)"] {
        assert!(value(text).unwrap_err().message.contains("out of range"), "{text}");
    }
}

#[test]
fn no_text_panics() {
    let text = "y[i, é < n - 1] = if(i >= 1 and 'a half' > 1e-3, sum(j <= i, x[j] % 2)^2, -size(x, 0)) * x[i]";
    for (end, letter) in text.char_indices() {
        for damaged in [&text[..end], &[&text[..end], &text[end + letter.len_utf8()..]].concat()] {
            assert!(value(damaged).err().is_none_or(|error| !error.message.contains("internal")), "{damaged}");
        }
    }
    for long in ["(".repeat(100_000), "-".repeat(100_000), "1 + ".repeat(100_000), "x[".repeat(100_000)] {
        assert!(value(&format!("y = {long}1")).unwrap_err().message.contains("too many levels"));
    }
    assert_eq!(value(&format!("y = {}1.0{}", "abs(".repeat(120), ")".repeat(120))).unwrap().1, [1.]);
}

#[test]
fn a_file_finds_the_names_of_its_formulas() {
    let text = r#"(format: 1, outputs: ["y"], nodes: {
        "y": Formula(text: "y[i] = later[i] * n + m * odd", tensors: {"odd": "a b"}, sizes: {"m": "2 * n"}),
        "later": Input(F32, ["n"]), "a b": Ones(F32, []), "i": Zeros(F32, []),
    })"#;
    let g = reloaded(&Graph::from_ron(text, "g.ron").unwrap());
    assert_eq!(floats(&run(&g, &[vec![1f32, 2.].into()]).unwrap()[0]), [6., 8.]);
    assert_refused(r#""y": Formula("y[i] = x[i, 3]")"#, "3:1", "read at 3");
}
