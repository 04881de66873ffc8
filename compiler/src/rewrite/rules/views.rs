//! Merging views, and moving work to where there are fewer elements.

use crate::ir::{Kind, View};
use crate::rewrite::rule::{Form, Rule, Site, function};

pub fn rules() -> Vec<Rule> {
    vec![
        function("identity-view", identity_view),
        function("merge-views", merge_views),
        function("view-of-iota", view_of_iota),
        function("reduce-nothing", reduce_nothing),
        // The gradient of a broadcast is a sum, which must not move to the narrow side of a cast.
        function("map-before-broadcast", map_before_broadcast).late(),
    ]
}

fn identity_view(site: Site<'_>) -> Option<Form> {
    matches!(site.kind, Kind::View(view) if view.is_identity(&site.arg(0).ty.shape)).then(|| site.args[0].into())
}

fn merge_views(site: Site<'_>) -> Option<Form> {
    let Kind::View(outer) = site.kind else { return None };
    site.find(0, |kind, args| match kind {
        Kind::View(inner) => Some(Form::node(Kind::View(outer.after(inner)?), [args[0]])),
        _ => None,
    })
}

fn view_of_iota(site: Site<'_>) -> Option<Form> {
    let Kind::View(view) = site.kind else { return None };
    site.find(0, |kind, _| match kind {
        Kind::Iota(value, _) if view.mask.is_empty() => {
            Some(Form::Node(Kind::Iota(value.at(&view.index), view.shape.clone()), Vec::new()))
        }
        _ => None,
    })
}

/// A minimum, maximum or product over axes of size 1 is a reshape. A sum is not: it turns -0 into 0.
fn reduce_nothing(site: Site<'_>) -> Option<Form> {
    let Kind::Reduce(reducer, axes) = site.kind else { return None };
    let from = &site.arg(0).ty;
    let keeps_zeros = *reducer != crate::scalar::Reducer::Sum || !from.dtype.is_float();
    (keeps_zeros && from.shape.select(axes).elements() == 1)
        .then(|| Form::node(Kind::View(View::reshape(&from.shape, site.ty.shape.clone())), [site.args[0]]))
}

/// A function of operands that are all repeated in one way, as by a broadcast or grouped heads, is computed first.
fn map_before_broadcast(site: Site<'_>) -> Option<Form> {
    let Kind::Map(_) = site.kind else { return None };
    let broadcast = |at: usize| {
        let repeats = |of| site.egraph[of].data.cost_info.elements < site.arg(at).cost_info.elements;
        site.find(at, |kind, args| match kind {
            Kind::View(view) if view.mask.is_empty() && repeats(args[0]) => Some((view, args[0])),
            _ => None,
        })
    };
    let (view, first) = broadcast((0..site.args.len()).find(|&at| site.arg(at).fill.is_none())?)?;
    let small = &site.egraph[first].data.ty;
    let operand = |at: usize| match site.arg(at).fill {
        Some(value) => Some(Form::fill(value, small)),
        None => broadcast(at).filter(|(other, _)| *other == view).map(|(_, class)| class.into()),
    };
    let operands = (0..site.args.len()).map(operand).collect::<Option<Vec<_>>>()?;
    Some(Form::node(Kind::View(view.clone()), [Form::node(site.kind.clone(), operands)]))
}
