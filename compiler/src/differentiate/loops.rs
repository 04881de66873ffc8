//! The derivatives of loops.
//!
//! Reverse mode keeps the state of every iteration, and walks back through them, computing the body once more in each.
//! So that the forward loop runs only once, every loop is made to stack its states; `trim` drops those that go unused.

use super::cotangent::Cotangent;
use super::reverse::{self, Cotangents, Sweep};
use super::value::{Builder, Value};
use super::{forward, inline};
use crate::error::Result;
use crate::ir::{Kind, Loop, Output, SourceId, Type, View};
use crate::size::{Shape, Size};

/// Adds a loop that is ready for a derivative, and returns its elements.
pub fn add<'b>(b: &'b Builder, it: Loop, args: &[Value<'b>]) -> Result<Vec<Value<'b>>> {
    if it.recompute && it.carried > 0 { in_stretches(b, it, args) } else { Ok(with_states(b, it, args)?.0) }
}

/// The elements of a loop, and the states with which its iterations start. A loop that stacks them already is not changed.
fn with_states<'b>(b: &'b Builder, mut it: Loop, args: &[Value<'b>]) -> Result<(Vec<Value<'b>>, Vec<Value<'b>>)> {
    let count = it.body.outputs.len();
    let mut positions = Vec::new();
    for at in 0..it.carried {
        let source = &it.body.interface.sources[at];
        let kind = Kind::Source(SourceId::new(at), source.ty.clone());
        let origin = source.origin;
        let state = it.body.add(kind, &[], origin)?;
        let known = (it.carried..it.body.outputs.len()).find(|&at| it.body.outputs[at].1 == state);
        positions.push(known.unwrap_or_else(|| {
            it.body.outputs.push((Output::Positional, state));
            it.body.outputs.len() - 1
        }));
    }
    let whole = b.node(Kind::Loop(it.into()), args);
    let element = |at: usize| whole.element(at);
    Ok(((0..count).map(element).collect(), positions.into_iter().map(element).collect()))
}

/// A loop of `n` iterations as about `sqrt(n)` stretches of as many, and what is left over. Its gradient then keeps the
/// state at the start of each stretch, and those within one stretch at a time.
fn in_stretches<'b>(b: &'b Builder, it: Loop, args: &[Value<'b>]) -> Result<Vec<Value<'b>>> {
    // The lowest of some tangents to the square root is within a quarter of it, and is a size.
    let tangents = [2, 8, 32, 128, 512, 2048].map(|root| it.trips.floor_div(&(2 * root).into()) + root / 2);
    let length = tangents.iter().fold(tangents[0].clone(), |least, next| least.minimum(next));
    let (count, spare) = it.trips.div_mod(&length);
    let covered = &it.trips - &spare;
    let (first, rest) = if it.reverse { (spare.clone(), Size::ZERO) } else { (Size::ZERO, covered.clone()) };
    let shorter = |trips: &Size| Loop { trips: trips.clone(), recompute: false, ..it.clone() };
    let (state, others) = args.split_at(it.carried);
    let (sliced, captures) = others.split_at(it.sliced);

    let inner = b.body();
    let stretch = shorter(&length);
    let sources: Vec<_> = stretch.argument_types().map(|ty| inner.source(ty)).collect();
    let outer = Loop { body: inner.region(&add(&inner, stretch, &sources)?)?, ..shorter(&count) };
    let folded = sliced.iter().map(|x| {
        let shape = [&count, &length].into_iter().chain(&x.shape()[1..]).collect();
        x.view(View::new(shape, |at| [&[&at[0] * &length + &at[1] + &first], &at[2..]].concat()))
    });
    let most = add(b, outer, &[state, &folded.collect::<Vec<_>>(), captures].concat())?;
    let left: Vec<_> = sliced.iter().map(|x| x.slice(0, &rest, &spare)).collect();
    let mut elements = add(b, shorter(&spare), &[&most[..it.carried], &left, captures].concat())?;

    for (element, most) in elements.iter_mut().zip(most).skip(it.carried) {
        let shape = element.shape().with(0, covered.clone());
        let most = most.view(View::new(shape, |at| [&<[Size; 2]>::from(at[0].div_mod(&length)), &at[1..]].concat()));
        *element = b.node(Kind::Concat(0), &if it.reverse { [*element, most] } else { [most, *element] });
    }
    Ok(elements)
}

/// Sends the arguments of a loop their shares.
///
/// The backward loop carries the cotangent of the state and the sums for the captures. It takes slices of the states,
/// of the sliced arguments and of the stacked results' cotangents, and stacks the cotangents of the sliced arguments.
pub fn pull<'b>(sweep: &mut Sweep<'b>, it: &Loop, args: &[Value<'b>], given: &Cotangents<'b>) -> Result<()> {
    let b = args[0].b;
    let captured = it.carried + it.sliced;
    let wanted = |range: std::ops::Range<usize>| range.filter(|&at| sweep.wants(args[at])).collect::<Vec<_>>();
    let slices = wanted(it.carried..captured);
    let captures = wanted(captured..args.len());
    let state: Vec<_> = (0..it.carried).filter(|&at| args[at].dtype().is_float()).collect();
    let (_, states) = with_states(b, it.clone(), args)?;

    let inner = b.body();
    let mut outside = Vec::new();
    let mut whole = |value: Value<'b>, is_sliced: bool| {
        outside.push(value);
        let shape = value.shape()[usize::from(is_sliced)..].iter().collect::<Shape>();
        inner.source(Type { dtype: value.dtype(), shape })
    };
    let last = |at: usize| given.get(&at).map_or_else(|| args[at].full(0.0), |given| given.value);
    let mut seeds: Vec<_> = state.iter().map(|&at| (at, whole(last(at), false))).collect();
    let wide_zeros = |x: Value<'b>| b.fill(Type { dtype: x.dtype().computed_as(), shape: x.shape() }, 0.0);
    let sums: Vec<_> = captures.iter().map(|&at| whole(wide_zeros(args[at]), false)).collect();
    seeds.extend(given.range(it.carried..).map(|(&at, given)| (at, whole(given.value, true))));
    let sources = states.iter().chain(&args[it.carried..]).enumerate();
    let sources: Vec<_> = sources.map(|(at, &value)| whole(value, at < captured)).collect();

    let outputs = inline(&inner, &it.body, &sources)?;
    let carried = state.len() + captures.len();
    let stacked = seeds.len() - state.len();
    // The body may leave holes in a cotangent for its next turn.
    let mut seeds: Vec<_> = seeds.into_iter().map(|(at, seed)| (outputs[at], Cotangent::holey(seed))).collect();
    // A sum that is seeded takes a scatter in place, but halves must be summed in `F32`.
    let sums = captures.iter().map(|&at| sources[at]).zip(sums);
    let is_seeded = |(capture, _): &(Value<'_>, Value<'_>)| !capture.dtype().is_half();
    seeds.extend(sums.clone().filter(is_seeded).map(|(capture, sum)| (capture, Cotangent::dense(sum))));
    let receivers = [&state[..], &captures, &slices].concat();
    let mut shares = reverse::pull(&inner, seeds, &Vec::from_iter(receivers.iter().map(|&at| sources[at])))?;
    for (share, (_, sum)) in shares[state.len()..].iter_mut().zip(sums).filter(|(_, pair)| !is_seeded(pair)) {
        *share = sum + share.widened();
    }

    let body = inner.region(&shares)?;
    let trips = it.trips.clone();
    let sliced = stacked + captured;
    let back = Loop { trips, reverse: !it.reverse, carried, sliced, recompute: false, body };
    for (at, share) in receivers.into_iter().zip(add(b, back, &outside)?) {
        sweep.send(args[at], || Cotangent::holey(share.cast(args[at].dtype())));
    }
    Ok(())
}

/// The tangent of each element of a loop that holds floats, from a loop that carries them along with the state.
pub fn push<'b>(
    b: &'b Builder,
    it: &Loop,
    args: &[Value<'b>],
    given: &[Option<Value<'b>>],
) -> Result<Vec<Option<Value<'b>>>> {
    let inner = b.body();
    let mut outside = Vec::new();
    let mut sources = Vec::new();
    let mut seeds = Vec::new();
    let mut ends = vec![0];
    for (at, (&arg, source)) in args.iter().zip(&it.body.interface.sources).enumerate() {
        let tangent = given[at].or_else(|| (at < it.carried && arg.dtype().is_float()).then(|| arg.full(0.0)));
        outside.extend([arg].into_iter().chain(tangent));
        sources.push(inner.source(source.ty.clone()));
        seeds.extend(tangent.map(|_| (sources[at], inner.source(source.ty.clone()))));
        ends.push(outside.len());
    }
    let outputs = inline(&inner, &it.body, &sources)?;
    let is_float: Vec<_> = outputs.iter().map(|output| output.dtype().is_float()).collect();
    let tangents = forward::push(&inner, seeds, &outputs)?;
    let pairs = outputs.iter().zip(tangents).zip(&is_float);
    let paired = pairs.flat_map(|((&output, tangent), &is_float)| [Some(output), is_float.then_some(tangent)]);
    let body = inner.region(&paired.flatten().collect::<Vec<_>>())?;

    let carried = ends[it.carried];
    let sliced = ends[it.carried + it.sliced] - ends[it.carried];
    let both = Loop { trips: it.trips.clone(), reverse: it.reverse, carried, sliced, recompute: false, body };
    let mut elements = add(b, both, &outside)?.into_iter();
    Ok(is_float.into_iter().map(|is_float| elements.nth(usize::from(is_float)).filter(|_| is_float)).collect())
}
