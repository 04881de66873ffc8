//! What a thread reads and writes: buffers, shared arrays and its own variables.

use std::marker::PhantomData;

use super::builder::Name;
use super::value::index;
use super::{Argument, Operand, Val};
use crate::array::Element;
use crate::dtype::DType::{self, *};
use crate::error::Error;

/// A buffer or a shared array. An index may be of any integer type. `emulated` checks it, and a GPU does not.
#[derive(Clone, Copy, Debug)]
pub struct Elements<'k, T, const MUTABLE: bool> {
    data: Name<'k>,
    len: Val<'k, i64>,
    /// What a message calls it.
    label: Name<'k>,
    dtype: PhantomData<T>,
}

impl<'k, T: Element, const MUTABLE: bool> Elements<'k, T, MUTABLE> {
    pub(super) fn new(data: Name<'k>, len: Val<'k, i64>, label: Name<'k>) -> Self {
        Elements { data, len, label, dtype: PhantomData }
    }

    /// The number of elements.
    pub fn len(self) -> Val<'k, i64> {
        self.len
    }

    /// What the element at `at` is now.
    #[track_caller]
    pub fn get<I: Element>(self, at: impl Operand<I>) -> Val<'k, T> {
        let element = self.element(at);
        self.data.builder.value(&if T::DTYPE.is_half() { format!("widen({element})") } else { element })
    }

    #[track_caller]
    fn element<I: Element>(self, at: impl Operand<I>) -> String {
        let builder = self.data.builder;
        let data = builder.spell(self.data);
        let label = builder.spell(self.label);
        format!("{data}[within({}, {}, {label})]", index(builder, at), self.len.spelled(builder))
    }
}

impl<'k, T: Element> Elements<'k, T, true> {
    /// Overwrites the element at `at`.
    #[track_caller]
    pub fn set<I: Element>(self, at: impl Operand<I>, value: impl Operand<T>) {
        let builder = self.data.builder;
        let dtype = T::DTYPE;
        let value = value.spelled(builder);
        let value = if dtype.is_half() { format!("narrow<{dtype}>({value})") } else { value };
        builder.line(&format!("{} = {value};", self.element(at)));
    }

    /// Adds `value` to the element at `at` in one step, and returns what it was. It has 32 or 64 bits.
    #[track_caller]
    pub fn atomic_add<I: Element>(self, at: impl Operand<I>, value: impl Operand<T>) -> Val<'k, T> {
        self.add(at, &value.spelled(self.data.builder))
    }

    /// Adds 1 in the same way.
    #[track_caller]
    pub fn atomic_increment<I: Element>(self, at: impl Operand<I>) -> Val<'k, T> {
        self.add(at, "1")
    }

    /// Lowers an integer of 32 or 64 bits to `value` in one step, and returns what it was.
    #[track_caller]
    pub fn atomic_min<I: Element>(self, at: impl Operand<I>, value: impl Operand<T>) -> Val<'k, T> {
        self.atomic("atomicMin", &[I32, U32, I64, U64], T::DTYPE, at, &value.spelled(self.data.builder))
    }

    /// Raises an integer of 32 or 64 bits to `value` in one step, and returns what it was.
    #[track_caller]
    pub fn atomic_max<I: Element>(self, at: impl Operand<I>, value: impl Operand<T>) -> Val<'k, T> {
        self.atomic("atomicMax", &[I32, U32, I64, U64], T::DTYPE, at, &value.spelled(self.data.builder))
    }

    #[track_caller]
    fn add<I: Element>(self, at: impl Operand<I>, value: &str) -> Val<'k, T> {
        // CUDA adds 64-bit integers only as unsigned ones.
        let added = if T::DTYPE == I64 { U64 } else { T::DTYPE };
        self.atomic("atomicAdd", &[I32, U32, I64, U64, F32, F64], added, at, value)
    }

    #[track_caller]
    fn atomic<I: Element>(
        self,
        function: &str,
        takes: &[DType],
        taken_as: DType,
        at: impl Operand<I>,
        value: &str,
    ) -> Val<'k, T> {
        let builder = self.data.builder;
        if !takes.contains(&T::DTYPE) {
            builder.fail(
                Error::new(format!("{function} does not take {}", T::DTYPE)).help(format!("use one of {takes:?}")),
            );
        }
        builder.value(&format!("{function}(({taken_as}*)&{}, ({taken_as}){value})", self.element(at)))
    }
}

/// A variable of each thread's own.
#[derive(Clone, Copy, Debug)]
pub struct Local<'k, T> {
    name: Name<'k>,
    dtype: PhantomData<T>,
}

impl<'k, T: Element> Local<'k, T> {
    pub(super) fn new(name: Name<'k>) -> Self {
        Local { name, dtype: PhantomData }
    }

    /// What it is now.
    #[track_caller]
    pub fn get(self) -> Val<'k, T> {
        self.name.builder.value(&self.name.builder.spell(self.name))
    }

    /// Gives it another value.
    #[track_caller]
    pub fn set(self, value: impl Operand<T>) {
        let builder = self.name.builder;
        builder.line(&format!("{} = {};", builder.spell(self.name), value.spelled(builder)));
    }
}
