//! Arithmetic on the nodes of a graph in which every float is an `F64`.

use std::cell::RefCell;
use std::ops::{Add, BitAnd, Mul, Sub};

use symfuse::DType::{self, F64, I64, U64};
use symfuse::Number;
use symfuse_compiler::ir::{Core, Kind, NodeId, OriginId, Type, View};
use symfuse_compiler::scalar::{Func, Reducer, Scalar};

/// Adds nodes to a graph.
pub struct Writer<'c> {
    pub core: RefCell<&'c mut Core>,
    pub origin: OriginId,
}

#[derive(Clone, Copy)]
pub struct Value<'w, 'c> {
    pub writer: &'w Writer<'c>,
    pub id: NodeId,
}

impl<'c> Writer<'c> {
    pub fn add<'w>(&'w self, kind: Kind, args: &[Value<'w, 'c>]) -> Value<'w, 'c> {
        let kind = if kind.is_matmul() { Kind::Matmul(args[0].ty().dtype) } else { kind };
        let args = Vec::from_iter(args.iter().map(|arg| arg.id));
        let id = self.core.borrow_mut().add(kind, &args, self.origin).expect("the model makes legal nodes");
        Value { writer: self, id }
    }
}

impl Value<'_, '_> {
    pub fn ty(self) -> Type {
        self.writer.core.borrow()[self.id].ty.clone()
    }

    pub fn is_float(self) -> bool {
        self.ty().dtype.is_float()
    }

    /// `number` in the dtype and the shape of this value.
    pub fn fill(self, number: impl Into<Number>) -> Self {
        let Type { dtype, shape } = self.ty();
        self.writer.add(Kind::Fill(Scalar::new(dtype, number), shape), &[])
    }

    pub fn map(self, func: Func) -> Self {
        self.writer.add(Kind::Map(func), &[self])
    }

    pub fn with(self, func: Func, other: Self) -> Self {
        self.writer.add(Kind::Map(func), &[self, other])
    }

    pub fn select(self, then: Self, otherwise: Self) -> Self {
        self.writer.add(Kind::Map(Func::Select), &[self, then, otherwise])
    }

    pub fn cast(self, dtype: DType) -> Self {
        if self.ty().dtype == dtype { self } else { self.map(Func::Cast(dtype)) }
    }

    pub fn abs(self) -> Self {
        self.map(Func::Abs)
    }

    pub fn is_finite(self) -> Self {
        self.abs().with(Func::Lt, self.fill(f64::INFINITY))
    }

    pub fn rounded(self, dtype: DType) -> Self {
        self.cast(dtype).cast(F64)
    }

    /// The least element, in the shape of `like`.
    pub fn least(self, like: Self) -> Self {
        let axes = Vec::from_iter(0..self.ty().shape.len());
        let least = if axes.is_empty() { self } else { self.writer.add(Kind::Reduce(Reducer::Min, axes), &[self]) };
        self.writer.add(Kind::View(View::new(like.ty().shape, |_| Vec::new())), &[least])
    }

    /// The value of each element's lowest set bit: 0.25 for 5.75, and infinity for 0.
    pub fn quantum(self) -> Self {
        let (size, bits) = (self.abs(), self.abs().bits());
        let cleared = (bits & (bits - bits.fill(1))).map(Func::Bitcast(F64));
        let is_power_of_two = bits.with(Func::Shl, bits.fill(12)).with(Func::Eq, bits.fill(0));
        let is_zero = size.with(Func::Eq, size.fill(0));
        is_zero.select(size.fill(f64::INFINITY), is_power_of_two.select(size, size - cleared))
    }

    pub fn bits(self) -> Self {
        self.cast(F64).map(Func::Bitcast(U64))
    }

    /// Each element's position, as a `U64`.
    pub fn positions(self) -> Self {
        let shape = self.ty().shape;
        self.writer.add(Kind::Iota(shape.flatten(&shape.indices()), shape), &[]).cast(U64)
    }

    /// For each of these `U64` keys, a number from -1 to 1 that depends on it and on `stream`.
    pub fn uniform(self, stream: u64) -> Self {
        self.with(Func::Philox, self.fill(stream)).cast(I64).cast(F64) * 2f64.powi(-63)
    }
}

macro_rules! operators {
    ($($trait:ident $method:ident $func:ident,)*) => {$(
        impl $trait for Value<'_, '_> {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                self.with(Func::$func, other)
            }
        }

        impl $trait<f64> for Value<'_, '_> {
            type Output = Self;

            fn $method(self, number: f64) -> Self {
                self.with(Func::$func, self.fill(number))
            }
        }
    )*};
}

operators!(Add add Add, Sub sub Sub, Mul mul Mul, BitAnd bitand And,);
