//! The table of operators, one file to a family, and what many of them share.

mod attention;
mod broadcast;
mod contrib;
mod control;
mod create;
mod detection;
mod elementwise;
mod image;
mod index;
mod matmul;
mod norm;
mod packing;
mod quantise;
mod recurrent;
mod reduce;
mod sequence;
mod shape;
mod signal;
mod window;

use std::collections::HashMap;
use std::sync::LazyLock;

use symfuse_compiler::dtype::DType::F64;
use symfuse_compiler::error::{Error, Result};
use symfuse_compiler::graph::{Dim, Tensor};
use symfuse_compiler::size::Size;

use self::broadcast::{aligned, lined_up};
use crate::node::Node;
use crate::value::Value;

/// Each family with its title, in the order of docs/onnx.md.
pub const FAMILIES: &[(&str, &[Operator])] = &[
    ("Constants and sizes", create::FAMILY),
    ("Elementwise", elementwise::FAMILY),
    ("Shapes", shape::FAMILY),
    ("Indexing", index::FAMILY),
    ("Reductions", reduce::FAMILY),
    ("Products", matmul::FAMILY),
    ("Convolution and pooling", window::FAMILY),
    ("Norms and losses", norm::FAMILY),
    ("Attention", attention::FAMILY),
    ("Recurrent", recurrent::FAMILY),
    ("Images", image::FAMILY),
    ("Detection", detection::FAMILY),
    ("Signals", signal::FAMILY),
    ("Quantisation", quantise::FAMILY),
    ("Packed codes", packing::FAMILY),
    ("Control", control::FAMILY),
    ("Sequences and optionals", sequence::FAMILY),
    ("onnxruntime's operators", contrib::FAMILY),
];

pub struct Operator {
    pub name: &'static str,
    /// What a user should know about it, for docs/onnx.md.
    #[cfg(test)]
    pub limits: &'static str,
    pub class: Class,
    pub import: for<'a, 'g> fn(&Node<'a, 'g>) -> Result<Vec<Value<'g>>>,
}

/// How an operator takes part in folding, and in a model whose products are narrowed to halves.
#[derive(Clone, Copy, PartialEq)]
pub enum Class {
    /// It is folded if its inputs are known, and computes in `F32`.
    Plain,
    /// It is given halves.
    Product,
    /// It is given halves if all its floats are halves already.
    Keeps,
    /// Its last input lends only its type, and so need not be known for folding.
    Like,
    /// It is never folded: it is random, or handles values itself.
    Unfolded,
}

/// The operator called `name`, which begins with its domain unless that is the standard's.
pub fn find(name: &str) -> Option<&'static Operator> {
    static TABLE: LazyLock<HashMap<&str, &Operator>> =
        LazyLock::new(|| FAMILIES.iter().flat_map(|(_, family)| *family).map(|it| (it.name, it)).collect());
    TABLE.get(name).copied()
}

impl Operator {
    /// Whether it has not changed since before the oldest supported opset, so that a file may name an older one.
    pub fn is_ageless(&self) -> bool {
        matches!(self.name, "GlobalAveragePool" | "GlobalMaxPool" | "GlobalLpPool" | "Not" | "Softplus" | "Softsign")
    }
}

/// Declares a family's rows of the table: `"Name" Class => |n| outputs;`, where the [`Class`] is `Plain` if left out.
/// A doc comment on a row states its limits.
macro_rules! operators {
    ($($(#[doc = $limits:literal])* $name:literal $($class:ident)? => |$n:ident| $outputs:expr;)*) => {
        pub const FAMILY: &[super::Operator] = &[$(super::Operator {
            name: $name,
            #[cfg(test)]
            limits: concat!($($limits),*),
            class: [$(super::Class::$class,)? super::Class::Plain][0],
            import: |$n| Ok(super::Outputs::values($outputs)),
        }),*];
    };
}
use operators;

/// What an operator's function may return.
trait Outputs<'g> {
    fn values(self) -> Vec<Value<'g>>;
}

impl<'g> Outputs<'g> for Tensor<'g> {
    fn values(self) -> Vec<Value<'g>> {
        vec![self.into()]
    }
}

impl<'g> Outputs<'g> for Value<'g> {
    fn values(self) -> Vec<Value<'g>> {
        vec![self]
    }
}

impl<'g, T: Into<Value<'g>>> Outputs<'g> for Vec<T> {
    fn values(self) -> Vec<Value<'g>> {
        self.into_iter().map(Into::into).collect()
    }
}

/// Refuses the node unless `holds`.
fn ensure(holds: bool, otherwise: impl Into<String>) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::new(otherwise)) }
}

/// The position of `axis`, which counts from the end if it is negative, among `rank` axes.
fn axis_of(axis: i64, rank: usize) -> Result<usize> {
    let position = usize::try_from(if axis < 0 { axis + rank as i64 } else { axis }).ok().filter(|&at| at < rank);
    position.ok_or_else(|| Error::new(format!("axis {axis} is out of range for {rank} axes")))
}

/// The positions of `axes`, or all `rank` of them.
fn axes_of(axes: Option<Vec<i64>>, rank: usize) -> Result<Vec<usize>> {
    axes.map_or(Ok((0..rank).collect()), |axes| axes.into_iter().map(|axis| axis_of(axis, rank)).collect())
}

/// The number of elements in `shape`.
fn elements<'g>(x: Tensor<'g>, shape: &[Dim<'g>]) -> Dim<'g> {
    x.graph().dim(shape.iter().copied().product::<Size>())
}

/// `x` in the dtype that its arithmetic is done in.
fn wide(x: Tensor<'_>) -> Tensor<'_> {
    x.cast(x.dtype().computed_as())
}

/// A compound function of `x`, with halves rounded once at the end. Integers go through `F64`.
fn widely<'g>(x: Tensor<'g>, compute: impl FnOnce(Tensor<'g>) -> Tensor<'g>) -> Tensor<'g> {
    compute(if x.dtype().is_float() { wide(x) } else { x.cast(F64) }).cast(x.dtype())
}

/// A vector as a tensor of `rank` axes that runs along `axis`, ready to broadcast.
fn along(vector: Tensor<'_>, axis: usize, rank: usize) -> Tensor<'_> {
    (axis + 1..rank).fold(vector, |x, _| x.unsqueeze(-1))
}

/// `x` with axis `from` moved to `to`.
fn move_axis(x: Tensor<'_>, from: usize, to: usize) -> Tensor<'_> {
    let mut order: Vec<_> = (0..x.rank()).filter(|&axis| axis != from).collect();
    order.insert(to.min(order.len()), from);
    if from == to { x } else { x.permute(order) }
}
