//! Connects the kernels of one sort, each of which takes the rows as the one before left them.
//!
//! The algorithms see only keys and positions. Whether those come from the sort's argument or from an earlier kernel is
//! up to a [`SortInput`], and whether they go to a later kernel or to the results is up to a [`SortOutput`].

use super::{SortProblem, SortStrategy};
use crate::dtype::DType;
use crate::scalar::{Scalar, ValueId, Variable};
use crate::schedule::opaque::TaskSequence;
use crate::schedule::{Builder, COLUMN, Slot, Stored, Tensor, parameters};
use crate::size::Size;

parameters! {
    /// The variables of `sort/input`, which every template of a sort extends.
    pub struct SortInput => {
        dtype: DType,
        /// The dtype that an element has in registers.
        compute_dtype: DType,
        is_float: bool,
        key_dtype: DType,
        position_dtype: DType,
        /// The bits of a key that are flipped: the sign of a signed integer, and then all of them for a descending sort.
        flipped_bits: Scalar,
        rows: Size,
        /// The length of the rows so far.
        columns: Size,
        is_interleaved: bool,
        /// In the first kernel, this sets `value` to the element at `row` and `column`.
        read: Option<Slot>,
        /// Any later kernel reads pairs, though it may do without their positions.
        keys: Option<Tensor>,
        positions: Option<Tensor>,
    }

    /// The variables of `sort/output`. It has one of the two.
    pub struct SortOutput => {
        pairs: Option<PairsOutput>,
        results: Option<ResultsOutput>,
    }

    struct PairsOutput => {
        keys: Tensor,
        positions: Tensor,
        /// The length of their rows.
        columns: Size,
    }

    struct ResultsOutput => {
        /// Stores `value`, `position` or both at `row` and `column`.
        write: Slot,
        has_values: bool,
        /// As [`SortInput::read`], for float values. A key does not say which zero or which NaN it was made from.
        read_again: Option<Slot>,
    }
}

/// Rows of keys and of the positions that they came from, each in a tensor of its own.
pub struct Pairs {
    pub keys: Stored,
    pub positions: Stored,
    length: Size,
}

/// Where a sort's results go, if they are used.
pub struct SortResults {
    pub values: Option<Stored>,
    pub positions: Option<Stored>,
}

/// Lowers the element at an index of the tensor that is sorted.
pub type ReadElement<'r> = &'r dyn Fn(&mut Builder<'_>, &[Size]) -> ValueId;

pub struct Sorter<'s, 'a> {
    pub sequence: &'s mut TaskSequence<'a>,
    pub problem: &'s SortProblem,
    pub strategy: &'s SortStrategy,
    pub read: ReadElement<'s>,
    /// Without these, the sort ends in pairs.
    pub results: Option<SortResults>,
    /// What the last kernel left, unless the rows are still the elements themselves.
    pub pairs: Option<Pairs>,
}

impl Sorter<'_, '_> {
    /// The length of the rows so far.
    pub fn length(&self) -> Size {
        self.pairs.as_ref().map_or(self.problem.rows.length(), |pairs| &pairs.length).clone()
    }

    /// Has a kernel read the keys so far, and their positions.
    pub fn read_pairs(&self, builder: &mut Builder<'_>) -> SortInput {
        let keys = self.read_keys(builder);
        SortInput { positions: self.pairs.as_ref().map(|pairs| pairs.positions.read_by(builder)), ..keys }
    }

    /// Has a kernel read only the keys so far.
    pub fn read_keys(&self, builder: &mut Builder<'_>) -> SortInput {
        let dtype = self.problem.dtype;
        let sign_bit = u64::from(dtype.is_integer() && dtype.is_signed()) << (8 * dtype.bytes() - 1);
        let flipped_bits = if self.problem.descending { !sign_bit } else { sign_bit };
        let is_first = self.pairs.is_none();
        SortInput {
            dtype,
            compute_dtype: dtype.computed_as(),
            is_float: dtype.is_float(),
            key_dtype: self.key_dtype(),
            position_dtype: self.strategy.position_dtype,
            flipped_bits: Scalar::from_bits(self.key_dtype(), flipped_bits),
            rows: self.problem.rows.count(),
            // As a parameter, the length lets rounds of selection share a kernel.
            columns: if is_first { self.length() } else { builder.parameter("columns", self.length()) },
            is_interleaved: is_first && self.strategy.is_interleaved,
            read: is_first.then(|| self.read_element(builder)),
            keys: self.pairs.as_ref().map(|pairs| pairs.keys.read_by(builder)),
            positions: None,
        }
    }

    /// Has a kernel write rows of `length` pairs for the next.
    pub fn write_pairs(&mut self, builder: &mut Builder<'_>, length: Size) -> SortOutput {
        let count = self.problem.rows.count() * &length;
        let keys = self.sequence.scratch(self.key_dtype(), [count.clone()]);
        let positions = self.sequence.scratch(self.strategy.position_dtype, [count]);
        let output = PairsOutput {
            keys: keys.written_by(builder),
            positions: positions.written_by(builder),
            columns: builder.parameter("kept", &length),
        };
        self.pairs = Some(Pairs { keys, positions, length });
        SortOutput { pairs: Some(output), results: None }
    }

    /// Has the last kernel write what the sort is to leave.
    pub fn write_results(&mut self, builder: &mut Builder<'_>) -> SortOutput {
        let SortProblem { rows, keep, dtype, .. } = self.problem;
        let Some(SortResults { values, positions }) = &self.results else {
            return self.write_pairs(builder, keep.clone());
        };
        let index = rows.index(Size::index(COLUMN, keep));
        let mut store = |result: &Stored, name| {
            let value = builder.variable(Variable::new(name), result.ty.dtype);
            builder.store(result.place, &result.ty, result.ty.shape.flatten(&index), value)
        };
        let write = Slot::new(1)
            .store(values.as_ref().map(|result| store(result, "value")))
            .store(positions.as_ref().map(|result| store(result, "position")));
        let has_values = values.is_some();
        let read_again = (has_values && dtype.is_float()).then(|| self.read_element(builder));
        SortOutput { pairs: None, results: Some(ResultsOutput { write, has_values, read_again }) }
    }

    fn read_element(&self, builder: &mut Builder<'_>) -> Slot {
        let rows = &self.problem.rows;
        let value = (self.read)(builder, &rows.index(Size::index(COLUMN, rows.length())));
        Slot::new(1).assign(Variable::new("value"), value)
    }

    fn key_dtype(&self) -> DType {
        SortProblem::key_dtype(self.problem.dtype.bytes())
    }
}
