//! What each kind of node passes back to its arguments.

use std::collections::VecDeque;

use super::cotangent::{Cotangent, Holes, Share};
use super::reverse::{Cotangents, Sweep};
use super::{copy, linalg, loops, scalar, view};
use crate::dtype::DType;
use crate::error::{Error, Result};
use crate::ir::value::Value;
use crate::ir::{Casts, Collective, Element, Fft, Kind, Mark, NodeId, Pattern, Pick, Pullback, Softmax, Type, View};
use crate::scalar::{Func, Reducer};
use crate::size::{Shape, Size, Var};

/// The most nodes that are searched for the matmul behind the logits of an attention.
const MAX_SCORE_NODES: usize = 256;

/// Sends the arguments of `y` their shares of its `cotangents`.
pub fn pull<'b>(sweep: &mut Sweep<'b>, y: Value<'b>, cotangents: &Cotangents<'b>) -> Result<()> {
    let b = y.b;
    let args = y.args();
    let (Some(&x), Some(&g)) = (args.first(), cotangents.values().next()) else { return Ok(()) };
    if let Some((logits, axes)) = as_softmax(y) {
        let mean = g.times(y).value.sum(&axes).spread(&y.shape(), &axes);
        sweep.send(logits, || g.map(|g| g - mean).times(y));
        return Ok(());
    }
    match y.kind() {
        Kind::Map(func) => {
            for (at, &arg) in args.iter().enumerate() {
                if let Some(share) = sweep.wants(arg).then(|| scalar::scale(func, y, at, g)).flatten() {
                    sweep.send(arg, || share.map(|share| share.cast(arg.dtype())));
                }
            }
        }
        Kind::View(view) => sweep.send(x, || view::transpose(&view, &x.shape(), g)),
        Kind::Reduce(reducer, axes) => sweep.send(x, || reduce(reducer, &axes, x, y, g)),
        Kind::Matmul(_) => matmul(sweep, y, [x, args[1]], g),
        Kind::Gather(picks) => sweep.send(x, || gather(picks, x, args[1..].to_vec(), g.value)),
        Kind::Concat(axis) => {
            let mut start = Size::ZERO;
            for arg in args {
                sweep.send(arg, || g.map(|g| g.slice(axis, &start, &arg.shape()[axis])));
                start = start + &arg.shape()[axis];
            }
        }
        Kind::Scatter(reducer, picks) => scatter(sweep, reducer, picks, y, g),
        Kind::Scan(reducer, axis) => sweep.send(x, || scan(reducer, axis, x, y, g)),
        Kind::Sort(sort) => {
            sweep.send(x, || gather(along(sort.axis, x), x, vec![y.element(1)], g.value));
        }
        Kind::Attention(_) => attention(sweep, y, [x, args[1]], cotangents),
        Kind::Factor(kind) => linalg::factor(sweep, kind, [x, y], cotangents),
        Kind::Fft(it) => fft(sweep, it.axis, y, cotangents),
        Kind::Solve(triangle) => linalg::solve(sweep, triangle, [x, args[1], y], g.value),
        Kind::Collective(it) => sweep.send(x, || g.map(|g| collective(&it, x, g))),
        Kind::Loop(it) => loops::pull(sweep, &it, &args, cotangents)?,
        Kind::Assert(_) | Kind::Mark(Mark::Point(_) | Mark::Recompute) => sweep.send(x, || g),
        Kind::Mark(Mark::Given(pullback)) => given(sweep, &pullback, y, g)?,
        _ => {
            let core = b.core();
            let origin = core.origin(y.id);
            let error = Error::new(format!("{} has no gradient", origin.op)).at(&origin.location);
            return Err(error.help("give it one with `with_gradient`, or put `stop_gradient` after it"));
        }
    }
    Ok(())
}

/// The logits and the axes, if `y` is a softmax of a whole tensor, with no cast on the way that its gradient would skip.
fn as_softmax(y: Value<'_>) -> Option<(Value<'_>, Vec<usize>)> {
    let core = y.b.core();
    let node = &core[y.id];
    (node.kind == Kind::Map(Func::Div) && core[node.args[0]].kind == Kind::Map(Func::Exp)).then_some(())?;
    let [exponential, total] = core.quotient(&core.element(y.id))?;
    let softmax = Softmax::from_parts(&core, &exponential, &total, &node.ty.shape, Casts::None)?;
    let is_whole = |logits: &Element| core[logits.node].ty == node.ty && logits.index == exponential.index;
    let logits = softmax.unshifted.filter(is_whole).unwrap_or(softmax.exponent);
    Some((y.b.value(logits.node), softmax.axes))
}

/// The transpose of a collective, as a linear map from the `x` of all the ranks. So a gradient is that of the sum over them.
fn collective<'b>(it: &Collective, x: Value<'b>, g: Value<'b>) -> Value<'b> {
    let exchanged = |pattern: Pattern, x: Value<'b>| x.b.node(it.with(pattern), &[x]);
    let summed = |pattern: Pattern| exchanged(pattern, g.widened()).cast(g.dtype());
    match it.pattern {
        Pattern::AllReduce => summed(Pattern::AllReduce),
        Pattern::AllGather => summed(Pattern::ReduceScatter),
        Pattern::ReduceScatter => exchanged(Pattern::AllGather, g),
        Pattern::AllToAll => exchanged(Pattern::AllToAll, g),
        Pattern::Shift(by) => exchanged(Pattern::Shift(-by), g),
        Pattern::Broadcast(root) => {
            let from_root = x.b.iota(&[&it.ranks].into(), |index| (&index[0] - root).modulo(&it.ranks));
            summed(Pattern::AllReduce).only(exchanged(Pattern::Own, from_root).eq(0.0).broadcast(&x.shape()))
        }
        Pattern::Own => unreachable!("a rank takes its own position, which is an integer"),
    }
}

fn reduce<'b>(reducer: Reducer, axes: &[usize], x: Value<'b>, y: Value<'b>, g: Cotangent<'b>) -> Cotangent<'b> {
    let shape = x.shape();
    let spread = |value: Value<'b>| value.spread(&shape, axes);
    match reducer {
        Reducer::Sum => g.map(spread),
        Reducer::LogSumExp => unreachable!("the passes come after differentiation"),
        Reducer::Prod => g.map(spread).times(product_of_others(x, axes)),
        Reducer::Min | Reducer::Max => {
            let loses = if reducer == Reducer::Max { x.lt(spread(y)) } else { spread(y).lt(x) };
            let ties = loses.map(Func::Not).cast(x.dtype().computed_as()).sum(axes);
            Cotangent::holey(spread((g.value.widened() / ties).cast(x.dtype())).unless(loses, 0.0))
        }
    }
}

/// For each element, the product of the others along `axes`: of those before it, times that of those after it.
fn product_of_others<'b>(x: Value<'b>, axes: &[usize]) -> Value<'b> {
    let shape = x.shape();
    let kept: Vec<_> = (0..shape.len()).filter(|axis| !axes.contains(axis)).collect();
    let order = [&kept, axes].concat();
    let last = kept.len();
    let rows: Shape = shape.select(&kept).iter().cloned().chain([shape.select(axes).elements()]).collect();
    let before = |x: Value<'b>| {
        let shifted = x.view(View::pad(&rows, last, &Size::ONE, &Size::ZERO)).slice(last, &Size::ZERO, &rows[last]);
        shifted.unless(x.b.iota(&rows, |index| index[last].clone()).eq(0.0), 1.0).scan(Reducer::Prod, last)
    };
    let flat = x.widened().permute(&order).reshape(rows.clone());
    let others = (before(flat) * before(flat.flip(last)).flip(last)).reshape(shape.select(&order));
    let mut back = Vec::from_iter(0..order.len());
    back.sort_by_key(|&at| order[at]);
    others.permute(&back).cast(x.dtype())
}

fn matmul<'b>(sweep: &mut Sweep<'b>, y: Value<'b>, [left, right]: [Value<'b>; 2], g: Cotangent<'b>) {
    let holes = if g.holes == Holes::Scores { Holes::None } else { g.holes };
    // As in FlashAttention, the cotangent of half scores is rounded so that the backward matmuls use tensor cores too.
    let half =
        widened_from(left).filter(|half| sweep.half_scores.contains(&y.id) && widened_from(right) == Some(*half));
    let g = half.map_or(g.value, |half| g.value.cast(half).cast(left.dtype()));
    // The gradient of a transposed matrix is computed the way that the matrix lies, so that no copy turns it.
    let product = |of: Value<'b>, a: Value<'b>, b: Value<'b>| {
        let rows = Var::new(of.shape().len() - 2);
        let is_turned = matches!(of.kind(), Kind::View(view) if view.index.last().is_some_and(|at| at.uses(rows)));
        let value = if is_turned { b.transposed().matmul(a.transposed()).transposed() } else { a.matmul(b) };
        Cotangent { value, holes }
    };
    sweep.send(left, || product(left, g, right.transposed()));
    sweep.send(right, || product(right, left.transposed(), g));
}

/// The half that `x` is a view of a cast of.
fn widened_from(mut x: Value<'_>) -> Option<DType> {
    while let Kind::View(_) = x.kind() {
        x = x.args()[0];
    }
    (x.kind() == Kind::Map(Func::Cast(DType::F32))).then(|| x.args()[0].dtype()).filter(|from| from.is_half())
}

/// The probabilities of `attention`, from its statistics. Only their sum matters, so the maximum counts as a constant.
pub fn probabilities(attention: Value<'_>) -> Value<'_> {
    let logits = attention.args()[0];
    let statistic = |element: usize| attention.element(element).spread(&logits.shape(), &[logits.shape().len() - 1]);
    (logits - statistic(1) - statistic(2)).map(Func::Exp)
}

fn attention<'b>(sweep: &mut Sweep<'b>, whole: Value<'b>, [logits, values]: [Value<'b>; 2], given: &Cotangents<'b>) {
    let mixed = whole.element(0);
    if values.dtype().is_half() {
        sweep.half_scores.extend(matmuls_behind(logits));
    }
    let last = [logits.shape().len() - 1];
    let spread = |row: Value<'b>| row.spread(&logits.shape(), &last);
    let g = given.get(&0).map_or_else(|| mixed.full(0.0), |g| g.value);
    let probabilities = probabilities(whole);
    let factors = whole.args().get(2).copied();
    let scaled = |x: Value<'b>| factors.map_or(x, |factors| x * factors);
    let of_weights = || g.widened().matmul(values.widened().transposed());
    sweep.send(values, || Cotangent::dense(scaled(probabilities).cast(values.dtype()).transposed().matmul(g)));
    if let Some(factors) = factors {
        sweep.send(factors, || Cotangent::dense(probabilities * of_weights()));
    }
    sweep.send(logits, || {
        let of_probabilities = scaled(of_weights());
        let mean = (g.widened() * mixed.widened()).sum(&last);
        Cotangent::dense(probabilities * (of_probabilities - spread(given.get(&2).map_or(mean, |g| mean - g.value))))
    });
}

/// The matmuls from which only a few maps and views lead to `logits`.
fn matmuls_behind(logits: Value<'_>) -> Vec<NodeId> {
    let mut matmuls = Vec::new();
    let mut pending = VecDeque::from([logits]);
    for _ in 0..MAX_SCORE_NODES {
        let Some(value) = pending.pop_front() else { break };
        match value.kind() {
            Kind::Matmul(_) => matmuls.push(value.id),
            Kind::Map(_) | Kind::View(_) | Kind::Mark(_) => pending.extend(value.args()),
            _ => {}
        }
    }
    matmuls
}

/// The transform's transpose is its conjugate, which is the same with the parts swapped on both sides.
fn fft<'b>(sweep: &mut Sweep<'b>, axis: usize, whole: Value<'b>, given: &Cotangents<'b>) {
    let args = whole.args();
    let length = args[0].shape()[axis].clone();
    let padded = |part: usize| match given.get(&part).map(|g| g.value) {
        Some(g) => g.view(View::pad(&g.shape(), axis, &Size::ZERO, &(&length - &g.shape()[axis]))),
        None => args[0].full(0.0),
    };
    let swapped = whole.b.tuple(Kind::Fft(Fft { axis, keep: length.clone() }), &[padded(1), padded(0)]);
    args.into_iter()
        .zip(swapped.into_iter().rev())
        .for_each(|(arg, share)| sweep.send(arg, || Cotangent::dense(share)));
}

/// The picks that index `x` along `axis` alone.
fn along(axis: usize, x: Value<'_>) -> Vec<Pick> {
    (0..x.shape().len()).map(|other| if other == axis { Pick::Index } else { Pick::Axis(other) }).collect()
}

fn gather<'b>(picks: Vec<Pick>, table: Value<'b>, indices: Vec<Value<'b>>, g: Value<'b>) -> Share<'b> {
    let b = table.b;
    let shape = table.shape();
    let picked = g.shape();
    let source = |axis: usize| picks.iter().position(|pick| *pick == Pick::Axis(axis));
    let is_alone = |axis: usize| picked[axis] == 1 || source(axis).is_some();
    let is_diagonal = |(at, pick): (usize, &Pick)| *pick != Pick::Index && picks[..at].contains(pick);
    if !(0..picked.len()).all(is_alone) || picks.iter().enumerate().any(is_diagonal) {
        return Share::Gathered(picks, g, indices);
    }
    // With one index for each row, every element of the table can ask whether it was the one.
    let spread = View::new(shape.clone(), |index| {
        (0..picked.len()).map(|axis| source(axis).map_or(Size::ZERO, |at| index[at].clone())).collect()
    });
    let indexed = (0..picks.len()).filter(|&axis| picks[axis] == Pick::Index);
    let share = indexed.zip(indices).fold(g.view(spread.clone()), |share, (axis, index)| {
        // Looking the index up counts a negative one from the end, and faults on one that is out of range.
        let positions = b.iota(&[&shape[axis]].into_iter().collect(), |index| index[0].clone());
        let position = b.node(Kind::Gather(vec![Pick::Index]), &[positions, index]);
        share.only(position.view(spread.clone()).eq(b.iota(&shape, |index| index[axis].clone())))
    });
    Cotangent::holey(share).into()
}

/// Elements that tie for one place, which in an assignment all do, share its cotangent.
fn scatter<'b>(sweep: &mut Sweep<'b>, reducer: Option<Reducer>, picks: Vec<Pick>, y: Value<'b>, g: Cotangent<'b>) {
    let b = y.b;
    let args = y.args();
    let base = args[0];
    let elements = args[1];
    let indices = &args[2..];
    let read = |from: Value<'b>| b.node(Kind::Gather(picks.clone()), &[&[from], indices].concat());
    let count = |onto: Value<'b>, each: Value<'b>| {
        b.node(Kind::Scatter(Some(Reducer::Sum), picks.clone()), &[&[onto, each], indices].concat())
    };
    let wide = y.dtype().computed_as();
    match reducer {
        Some(Reducer::LogSumExp) => unreachable!("the passes come after differentiation"),
        Some(Reducer::Min | Reducer::Max) => {
            let wins = |x: Value<'b>, y: Value<'b>| x.eq(y) | x.is_nan();
            let stays = wins(base, y);
            let enters = wins(elements, read(y));
            let share = g.value / count(stays.cast(wide), enters.cast(wide));
            sweep.send(base, || Cotangent::holey(share.only(stays)));
            sweep.send(elements, || Cotangent::holey(read(share).only(enters)));
        }
        Some(Reducer::Prod) => {
            // A zero cannot be divided out. Of two zeros, each has the other's value as a factor, though that is 0.
            let both = |of: &dyn Fn(Value<'b>) -> Value<'b>, reducer: Reducer| {
                b.node(Kind::Scatter(Some(reducer), picks.clone()), &[&[of(base), of(elements)], indices].concat())
            };
            let rest = both(&|x| x.unless(x.eq(0.0), 1.0), Reducer::Prod);
            let zeros = both(&|x| x.eq(0.0).cast(wide), Reducer::Sum);
            let pair = both(&|x| x.only(x.eq(0.0)), Reducer::Sum);
            let others = |x: Value<'b>, [y, rest, zeros, pair]: [Value<'b>; 4]| {
                let at_zero = (rest * (pair - x)).only(zeros.eq(2.0)).unless(zeros.eq(1.0), rest);
                (y / x.unless(x.eq(0.0), 1.0)).unless(x.eq(0.0), at_zero)
            };
            sweep.send(base, || g.times(others(base, [y, rest, zeros, pair])));
            sweep.send(elements, || g.map(read).times(others(elements, [y, rest, zeros, pair].map(read))));
        }
        Some(Reducer::Sum) => {
            sweep.send(base, || g);
            sweep.send(elements, || g.map(read));
        }
        None => {
            let kept =
                || b.node(Kind::Scatter(None, picks.clone()), &[&[g.value, elements.full(0.0)], indices].concat());
            sweep.send(base, || Cotangent::holey(kept()));
            let [none, one] = [(base, 0.0), (elements, 1.0)]
                .map(|(like, value)| b.fill(Type { dtype: wide, shape: like.shape() }, value));
            sweep.send(elements, || g.map(|g| (read(g).widened() / read(count(none, one))).cast(y.dtype())));
        }
    }
}

fn scan<'b>(reducer: Reducer, axis: usize, x: Value<'b>, y: Value<'b>, g: Cotangent<'b>) -> Share<'b> {
    let from_here_on = |x: Value<'b>| x.flip(axis).scan(Reducer::Sum, axis).flip(axis);
    match reducer {
        Reducer::Sum => g.map(from_here_on).into(),
        Reducer::LogSumExp => unreachable!("the passes come after differentiation"),
        Reducer::Prod => {
            let g = g.map(Value::widened);
            let wide = x.widened();
            let weighed = |factors: Value<'b>| from_here_on(g.times(factors.scan(Reducer::Prod, axis)).value);
            let is_zero = wide.eq(0.0);
            let zeros = is_zero.cast(DType::I32).scan(Reducer::Sum, axis);
            // A zero cannot be divided out, so the products are taken again without it. Only the first has a gradient,
            // but that of the second has a derivative.
            let share = [1.0, 2.0].into_iter().fold(weighed(wide) / wide.unless(is_zero, 1.0), |share, nth| {
                let is_nth = is_zero & zeros.eq(nth);
                share.unless(is_nth, weighed(wide.unless(is_nth, 1.0)))
            });
            let share = share.unless(is_zero & zeros.full(2.0).lt(zeros), 0.0);
            g.guarding(share).map(|share| share.cast(x.dtype())).into()
        }
        Reducer::Min | Reducer::Max => {
            let positions = x.b.iota(&x.shape(), |index| index[axis].clone());
            let latest = positions.only(x.eq(y) | x.is_nan()).scan(Reducer::Max, axis);
            gather(along(axis, x), x, vec![latest], g.value)
        }
    }
}

/// Inlines a gradient that was given. If `g` has holes, what multiplies it is guarded as in any other rule.
fn given<'b>(sweep: &mut Sweep<'b>, pullback: &Pullback, y: Value<'b>, g: Cotangent<'b>) -> Result<()> {
    let b = y.b;
    let args = y.args();
    let region = &pullback.0;
    let (inputs, captures) = args[1..].split_at(region.outputs.len());
    let from_cotangent = pullback.follows_cotangent();
    let moved = copy(b, region, Some(&[&[g.value, y], captures].concat()), |id, kind, args| {
        let value = b.node(kind.clone(), args);
        let scaled = region[id].args.iter().position(|arg| from_cotangent[arg.index()]);
        match (kind, scaled.filter(|_| g.holes != Holes::None && value.dtype().is_float())) {
            (Kind::Map(Func::Mul), Some(at)) => g.map(|_| args[at]).times(args[1 - at]).value,
            (Kind::Map(Func::Div), Some(0)) => g.map(|_| args[0]).over(args[1]).value,
            _ => value,
        }
    })?;
    for (&input, share) in inputs.iter().zip(region.results().filter_map(|node| moved[node.index()])) {
        sweep.send(input, || g.map(|_| share));
    }
    Ok(())
}
