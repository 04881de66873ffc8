//! What holds throughout a kernel: its parameters, how its polynomials are spelled, and which loads are vectors.

use std::borrow::Cow;
use std::collections::BTreeMap;

use super::syntax;
use crate::dtype::DType;
use crate::patterns::vector_start;
use crate::scalar::{Body, Expr, Load, ValueId};
use crate::schedule::{COLUMN, Direction, ELEMENT, INNER, Kernel, PART, ROW, Skeleton, Tensor};
use crate::size::{Atom, Size, Var};

/// Which of a thread's loops a value changes in. It is computed outside the others.
#[derive(Clone, Copy, Default)]
pub struct Variance {
    pub by_column: bool,
    pub by_element: bool,
}

impl FromIterator<Variance> for Variance {
    fn from_iter<I: IntoIterator<Item = Variance>>(parts: I) -> Variance {
        parts.into_iter().fold(Variance::default(), |all, part| Variance {
            by_column: all.by_column || part.by_column,
            by_element: all.by_element || part.by_element,
        })
    }
}

/// Aligned, adjacent elements that one instruction loads.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct VectorLoad {
    /// The load of the first.
    pub first: Load,
    pub dtype: DType,
    pub width: u32,
}

impl VectorLoad {
    /// The CUDA type that holds it.
    pub fn ty(&self) -> String {
        format!("Vector<{}, {}>", self.dtype, self.width)
    }
}

/// What all the slots of a kernel share.
pub struct KernelWriter<'a> {
    pub kernel: &'a Kernel,
    /// The kernel's body, with the substitution made.
    pub body: Cow<'a, Body>,
    substitution: Option<Substitution>,
    variances: Vec<Variance>,
    /// The loads that have been made ahead of the slots, and the vectors that hold them.
    pub cached: BTreeMap<ValueId, String>,
}

/// A polynomial that takes the place of an index variable.
pub struct Substitution {
    pub var: Var,
    pub value: Size,
}

impl Substitution {
    fn apply(&self, size: &Size) -> Size {
        size.substitute(&|leaf| matches!(leaf, Atom::Index(var, _) if *var == self.var).then(|| self.value.clone()))
    }
}

impl<'a> KernelWriter<'a> {
    pub fn new(kernel: &'a Kernel) -> KernelWriter<'a> {
        KernelWriter::substituting(kernel, None)
    }

    pub fn substituting(kernel: &'a Kernel, substitution: Option<Substitution>) -> KernelWriter<'a> {
        let body = match &substitution {
            Some(substitution) => Cow::Owned(kernel.body.map_sizes(|size| substitution.apply(size))),
            None => Cow::Borrowed(&kernel.body),
        };
        let has_vectors_of_rows = matches!(&kernel.skeleton, Skeleton::Reduce(reduction)
            if reduction.tiling.direction == Direction::Column && reduction.tiling.vector_width > 1);
        let variances = body.fold(|value, operands| match &value.expr {
            Expr::Variable(variable) => Variance { by_column: true, by_element: variable.varies_by_element() },
            Expr::Reduce(..) => Variance { by_column: false, by_element: has_vectors_of_rows },
            expr => {
                let of_size = |size: &Size| Variance { by_column: size.uses(COLUMN), by_element: size.uses(ELEMENT) };
                expr.sizes().into_iter().map(of_size).chain(operands).collect()
            }
        });
        KernelWriter { kernel, body, substitution, variances, cached: BTreeMap::new() }
    }

    /// `offset`, with the substitution made that the body has.
    pub fn substituted(&self, offset: &Size) -> Size {
        self.substitution.as_ref().map_or_else(|| offset.clone(), |substitution| substitution.apply(offset))
    }

    pub fn variance(&self, value: ValueId) -> Variance {
        self.variances[value.index()]
    }

    pub fn size_variance(&self, size: &Size) -> Variance {
        let of_var = |var| match ValueId::from_var(var) {
            Some(value) => self.variance(value),
            None => Variance { by_column: var == COLUMN, by_element: var == ELEMENT },
        };
        size.vars().into_iter().map(of_var).collect()
    }

    /// The parameters, one to a line.
    pub fn parameter_list(&self) -> String {
        let Kernel { reads, writes, symbols, faults, skeleton, .. } = self.kernel;
        let mut list = Vec::new();
        let read = |slot| format!("const {}* {}", reads[slot], syntax::tensor(Tensor::Read(slot)));
        list.extend((0..reads.len()).map(read));
        list.extend(
            (0..writes.len()).map(|slot| format!("{}* {}", writes[slot], syntax::tensor(Tensor::Written(slot)))),
        );
        list.extend((0..symbols.len()).map(|number| format!("i64 size{number}")));
        list.extend(faults.then(|| "i64* status".into()));
        let map = |number| format!("const __grid_constant__ TensorMap {}", syntax::tensor(Tensor::Map(number)));
        list.extend((0..skeleton.tensor_maps().len()).map(map));
        list.join(",\n")
    }

    /// The statements that give the symbols their names and the index type.
    pub fn symbol_declarations(&self) -> String {
        let declare = |number| format!("const index {} = size{number};", self.symbol(number));
        Vec::from_iter((0..self.kernel.symbols.len()).map(declare)).join("\n")
    }

    /// A symbol as an identifier. Nothing but letters and digits of the user's name reaches the source.
    fn symbol(&self, number: usize) -> String {
        let letters = self.kernel.symbols[number].chars().filter(char::is_ascii_alphanumeric).take(24);
        format!("n{number}_{}", String::from_iter(letters))
    }

    /// The name of a symbol, or of an index variable that the template declares.
    pub fn leaf(&self, atom: &Atom) -> Option<String> {
        let name = match atom {
            Atom::Symbol(name) => {
                return self.kernel.symbols.iter().position(|symbol| symbol == name).map(|number| self.symbol(number));
            }
            Atom::Index(ROW, _) => "row",
            Atom::Index(COLUMN, _) => "column",
            Atom::Index(ELEMENT, _) => "element",
            Atom::Index(PART, _) => "part",
            Atom::Index(INNER, _) => "inner",
            _ => return None,
        };
        Some(name.into())
    }

    /// A polynomial of those alone.
    pub fn size(&self, size: &Size) -> String {
        syntax::polynomial(size, "index", &mut |atom| self.leaf(atom))
    }

    /// The element at `index` of the tensor that `load` reads, as a `dtype`.
    pub fn element_at(&self, load: &Load, dtype: DType, index: &str) -> String {
        let tensor = syntax::tensor(Tensor::Read(load.slot));
        if self.kernel.reads[load.slot] == dtype {
            format!("{tensor}[{index}]")
        } else {
            format!("((const {dtype}*){tensor})[{index}]")
        }
    }

    /// Where the vector starts, if the elements at `offset` are adjacent and aligned.
    pub fn vector_start(&self, offset: &Size, vector_width: u32) -> Option<Size> {
        vector_start(offset, ELEMENT, vector_width).filter(|start| !self.size_variance(start).by_element)
    }

    /// The one instruction that loads `value` for all of a thread's vector, if there is one. It has a width of 1 if all the
    /// elements are the same.
    pub fn vector_load(&self, value: ValueId, vector_width: u32) -> Option<VectorLoad> {
        let Expr::Load(load) = &self.body[value].expr else { return None };
        let dtype = self.body[value].dtype;
        if !self.variance(value).by_element {
            return Some(VectorLoad { first: load.clone(), dtype, width: 1 });
        }
        if load.guard.is_some_and(|guard| self.variance(guard).by_element) {
            return None;
        }
        let offset = self.vector_start(&load.offset, vector_width)?;
        Some(VectorLoad { first: Load { offset, ..load.clone() }, dtype, width: vector_width })
    }

    /// The one instruction that does `load` together with other loads of the body, as for `x[4 * i]` to `x[4 * i + 3]`.
    pub fn merged_load(&self, load: &Load, dtype: DType) -> Option<VectorLoad> {
        let widths = [16, 8, 4].into_iter().map(|bytes| bytes / dtype.bytes() as i64);
        widths.filter(|&width| width > 1).find_map(|width| {
            let start = &load.offset - load.offset.constant_term().rem_euclid(width);
            let load_at = |position: i64| Load { offset: &start + position, ..load.clone() };
            let is_whole = start.exact_div(&width.into()).is_some()
                && (0..width).all(|position| self.body.contains(Expr::Load(load_at(position)), dtype));
            is_whole.then(|| VectorLoad { first: load_at(0), dtype, width: width as u32 })
        })
    }
}
