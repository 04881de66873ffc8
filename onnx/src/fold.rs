//! Evaluates what needs no data. An operator whose inputs are all known is imported into a graph of its own, whose few
//! core nodes are then evaluated. So no operator has a second implementation for folding.

use symfuse_compiler::dtype::DType;
use symfuse_compiler::ir::{Core, Kind, Node, Pick};
use symfuse_compiler::reference;
use symfuse_compiler::scalar::Scalar;
use symfuse_compiler::size::{Size, Sizes};

use crate::known::{Element, Known};

/// The most elements that a known tensor has. Anything larger is left to the compiler.
pub const LIMIT: usize = 1024;

/// The same, in a model that cannot be imported without a larger one.
pub const RAISED_LIMIT: usize = 1 << 20;

/// The outputs of `core`, which has no sources, if they have at most `limit` elements and can be known.
pub fn outputs(core: &Core, limit: usize) -> Option<Vec<Known>> {
    core.results().try_for_each(|output| small_shape(&core[output], limit).map(drop))?;
    // Few elements can take any amount of work, as those of a pooling with a vast window do.
    let is_modest = |node: &Node| node.ty.shape.elements().at_most(&(LIMIT * LIMIT).into());
    if core.interface.symbols.is_empty() && core.live().all(|id| is_modest(&core[id])) {
        return Some(reference::evaluate(core, &Sizes::new(), &[]).ok()?.outputs.iter().map(Known::from).collect());
    }
    let mut values: Vec<Option<Known>> = Vec::new();
    for node in core.nodes() {
        let args = node.args.iter().map(|arg| values[arg.index()].as_ref()).collect::<Option<Vec<_>>>();
        values.push(args.and_then(|args| evaluate(node, &args)));
    }
    core.results().map(|output| values[output.index()].clone()).collect()
}

fn small_shape(node: &Node, limit: usize) -> Option<Vec<usize>> {
    node.ty.shape.eval(&Sizes::new()).filter(|shape| shape.iter().product::<usize>() <= limit)
}

fn evaluate(node: &Node, args: &[&Known]) -> Option<Known> {
    let dtype = node.ty.dtype;
    let shape = small_shape(node, LIMIT)?;
    let elements = indices(&shape).map(|index| element(&node.kind, dtype, args, &index)).collect::<Option<_>>()?;
    Some(Known { dtype, shape, elements })
}

/// The element at `index` of a node's result.
fn element(kind: &Kind, dtype: DType, args: &[&Known], index: &[i64]) -> Option<Element> {
    let eval = |sizes: &[Size]| sizes.iter().map(|size| size.eval_at(&Sizes::new(), index)).collect::<Option<Vec<_>>>();
    match kind {
        Kind::Fill(value, _) => Some(Element::Number(*value)),
        Kind::Constant(array) => array.scalars().nth(position(array.shape(), index)?).map(Element::Number),
        Kind::Iota(size, _) => {
            Element::ratio(dtype, size.at(&index.iter().map(|&at| at.into()).collect::<Vec<_>>()), Size::ONE)
        }
        Kind::View(view) if eval(&view.mask)?.iter().any(|&held| held < 0) => {
            Some(Element::Number(Scalar::new(dtype, 0)))
        }
        Kind::View(view) => at(args[0], &eval(&view.index)?).cloned(),
        Kind::Map(func) => {
            Element::apply(*func, &args.iter().map(|arg| at(arg, index)).collect::<Option<Vec<_>>>()?, dtype)
        }
        Kind::Concat(axis) => {
            let mut index = index.to_vec();
            args.iter().find_map(|part| {
                let found = at(part, &index).cloned();
                index[*axis] -= part.shape[*axis] as i64;
                found
            })
        }
        Kind::Gather(picks) => {
            let mut given = args[1..].iter();
            let picked = picks.iter().zip(&args[0].shape).map(|(pick, &extent)| match pick {
                Pick::Axis(axis) => Some(index[*axis]),
                Pick::Index => {
                    let wanted = at(given.next()?, index)?.scalar()?.bits() as i64;
                    Some(if wanted < 0 { wanted + extent as i64 } else { wanted })
                }
            });
            at(args[0], &picked.collect::<Option<Vec<_>>>()?).cloned()
        }
        Kind::Reduce(reducer, axes) => {
            let kept = |of: &[i64]| {
                (0..of.len()).filter(|axis| !axes.contains(axis)).map(|axis| of[axis]).eq(index.iter().copied())
            };
            let terms = indices(&args[0].shape).zip(&args[0].elements).filter(|(of, _)| kept(of));
            let total = terms
                .map(|(_, term)| Some(term.clone()))
                .reduce(|a, b| Element::apply(reducer.func(), &[&a?, &b?], dtype));
            total.unwrap_or(Some(Element::Number(reducer.identity(dtype))))
        }
        _ => None,
    }
}

/// Every index of `shape`, in row-major order.
pub fn indices(shape: &[usize]) -> impl Iterator<Item = Vec<i64>> {
    (0..shape.iter().product()).map(move |mut rest: usize| {
        let mut index = vec![0; shape.len()];
        for (at, extent) in index.iter_mut().zip(shape).rev() {
            (*at, rest) = ((rest % extent) as i64, rest / extent);
        }
        index
    })
}

fn position(shape: &[usize], index: &[i64]) -> Option<usize> {
    shape.iter().zip(index).try_fold(0, |position, (&extent, &at)| {
        usize::try_from(at).ok().filter(|&at| at < extent).map(|at| position * extent + at)
    })
}

fn at<'a>(known: &'a Known, index: &[i64]) -> Option<&'a Element> {
    known.elements.get(position(&known.shape, index)?)
}
