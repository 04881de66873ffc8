//! Forward mode: one sweep from the inputs to the outputs.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::cotangent::{Cotangent, total};
use super::reverse::{self, Sweep};
use super::{loops, rules, scalar};
use crate::error::{Error, Result};
use crate::ir::value::{Builder, Value};
use crate::ir::{Kind, Mark, NodeId, Type};
use crate::scalar::Reducer;

/// The tangent of each of `outputs`, given those of some inputs.
pub fn push<'b>(b: &'b Builder, seeds: Vec<(Value<'b>, Value<'b>)>, outputs: &[Value<'b>]) -> Result<Vec<Value<'b>>> {
    let mut active = reverse::active(b, &Vec::from_iter(seeds.iter().map(|(input, _)| *input)), outputs);
    // What only computes a value whose gradient is given needs no tangent, and may have no rule.
    let mut wanted = HashSet::<_>::from_iter(outputs.iter().map(|output| output.id));
    for &id in active.iter().rev() {
        if wanted.contains(&id) {
            wanted.extend(reverse::varying(&b.core()[id]));
        }
    }
    active.retain(|id| wanted.contains(id));
    let mut elements: HashMap<NodeId, BTreeMap<usize, Value<'b>>> = HashMap::new();
    for node in active.iter().map(|&id| b.value(id)) {
        if let Kind::TupleElement(at, _) = node.kind() {
            elements.entry(node.args()[0].id).or_default().insert(at, node);
        }
    }

    let mut tangents: HashMap<NodeId, Value<'b>> = HashMap::new();
    let add = |tangents: &mut HashMap<NodeId, Value<'b>>, node: Value<'b>, tangent: Value<'b>| {
        tangents.entry(node.id).and_modify(|sum| *sum = *sum + tangent).or_insert(tangent);
    };
    seeds.into_iter().for_each(|(input, seed)| add(&mut tangents, input, seed));
    for y in active.iter().map(|&id| b.value(id)) {
        let given: Vec<_> = y.args().iter().map(|arg| tangents.get(&arg.id).copied()).collect();
        if given.iter().any(Option::is_some) {
            b.blame(y.origin());
            let results =
                if y.kind().is_tuple() { elements.remove(&y.id).unwrap_or_default() } else { [(0, y)].into() };
            for (result, tangent) in results.values().zip(rule(y, &results, &given)?) {
                add(&mut tangents, *result, tangent);
            }
        }
    }
    Ok(outputs.iter().map(|output| tangents.get(&output.id).copied().unwrap_or_else(|| output.full(0.0))).collect())
}

/// The tangents of `results`, which are `y` or some of its elements, given those of its arguments. An empty list is 0.
fn rule<'b>(y: Value<'b>, results: &BTreeMap<usize, Value<'b>>, given: &[Option<Value<'b>>]) -> Result<Vec<Value<'b>>> {
    let b = y.b;
    let args = y.args();
    match y.kind() {
        Kind::Map(func) => {
            let term = |(at, tangent): (usize, &Option<_>)| scalar::scale(func, y, at, Cotangent::dense((*tangent)?));
            let terms = given.iter().enumerate().filter_map(term).map(|term| term.value.cast(y.dtype()));
            Ok(terms.reduce(|sum, term| sum + term).into_iter().collect())
        }
        // These are linear in their floats.
        kind @ (Kind::View(_)
        | Kind::Reduce(Reducer::Sum, _)
        | Kind::Gather(_)
        | Kind::Concat(_)
        | Kind::Collective(_)
        | Kind::Scatter(None | Some(Reducer::Sum), _)
        | Kind::Scan(Reducer::Sum, _)) => {
            let absent = |arg: Value<'b>| if arg.dtype().is_float() { arg.full(0.0) } else { arg };
            let args = args.iter().zip(given).map(|(&arg, tangent)| tangent.unwrap_or_else(|| absent(arg)));
            Ok(vec![b.node(kind, &args.collect::<Vec<_>>())])
        }
        Kind::Loop(it) => {
            let tangents = loops::push(b, &it, &args, given)?;
            Ok(results.keys().filter_map(|&at| tangents[at]).collect())
        }
        Kind::Mark(Mark::Given(pullback)) if pullback.is_curved() => {
            let error = Error::new("forward mode cannot pass a given gradient that is not linear in its cotangent");
            Err(error.help("use `grad`, `vjp` or `jacobian`").at(&b.core().origin(y.id).location))
        }
        // A softmax ignores what the tangents of a row have in common. Left in, its rounding would swamp the rest.
        Kind::Attention(_) if let Some(tangent) = given[0] => {
            let last = [tangent.shape().len() - 1];
            let common = (rules::probabilities(y) * tangent).sum(&last);
            let centred = tangent - common.spread(&tangent.shape(), &last);
            let mut tangents = transposed(y, results, &[&[Some(centred)], &given[1..]].concat())?;
            if let Some(log_sum) = results.keys().position(|&element| element == 2) {
                tangents[log_sum] = tangents[log_sum] + common;
            }
            Ok(tangents)
        }
        _ => transposed(y, results, given),
    }
}

/// The reverse rule is linear in its cotangents, so its own reverse is the forward rule.
fn transposed<'b>(
    y: Value<'b>,
    results: &BTreeMap<usize, Value<'b>>,
    given: &[Option<Value<'b>>],
) -> Result<Vec<Value<'b>>> {
    let b = y.b;
    let unknown = |ty: Type| Cotangent::dense(b.unknown(ty));
    let unknowns: BTreeMap<_, _> = results.iter().map(|(&at, result)| (at, unknown(result.ty()))).collect();
    let tangents: HashMap<_, _> = y.args().iter().zip(given).filter_map(|(arg, t)| Some((arg.id, (*t)?))).collect();
    let mut sweep = Sweep::over(tangents.keys().copied().collect());
    rules::pull(&mut sweep, y, &unknowns)?;
    let seed = |(arg, shares)| (total(b.value(arg), shares).value, Cotangent::dense(tangents[&arg]));
    let seeds = sweep.pending.into_iter().map(seed).collect();
    reverse::pull(b, seeds, &Vec::from_iter(unknowns.values().map(|unknown| unknown.value)))
}
