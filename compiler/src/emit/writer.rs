//! What holds throughout a kernel: its parameters, how its polynomials are spelled, and which loads are vectors.

use std::borrow::Cow;
use std::collections::BTreeMap;

use crate::dtype::DType;
use crate::scalar::{Body, Expr, Load, ValueId};
use crate::schedule::{COLUMN, Direction, ELEMENT, INNER, Kernel, PART, ROW, Skeleton};
use crate::size::{Atom, Size, Var};

/// What a value changes with.
#[derive(Clone, Copy, Default)]
pub struct Varies {
    pub column: bool,
    pub element: bool,
}

impl std::ops::BitOr for Varies {
    type Output = Varies;

    fn bitor(self, other: Varies) -> Varies {
        Varies { column: self.column || other.column, element: self.element || other.element }
    }
}

/// What all the sections of a kernel share.
pub struct Writer<'a> {
    pub kernel: &'a Kernel,
    /// The kernel's body, with the substitution made.
    pub body: Cow<'a, Body>,
    substitution: Option<(Var, Size)>,
    varies: Vec<Varies>,
    /// The loads that are waiting in vectors, and the names of those.
    pub held: BTreeMap<ValueId, String>,
}

impl<'a> Writer<'a> {
    pub fn new(kernel: &'a Kernel) -> Writer<'a> {
        Writer::of(kernel, Cow::Borrowed(&kernel.body), None)
    }

    /// A writer of the same kernel with `value` in the place of `var`.
    pub fn with(&self, var: Var, value: Size) -> Writer<'a> {
        let body = self.kernel.body.map_sizes(|size| substituted(size, var, &value));
        Writer::of(self.kernel, Cow::Owned(body), Some((var, value)))
    }

    fn of(kernel: &'a Kernel, body: Cow<'a, Body>, substitution: Option<(Var, Size)>) -> Writer<'a> {
        let lanes_cross_rows = matches!(&kernel.skeleton, Skeleton::Reduce(it)
            if it.tiling.direction == Direction::Column && it.tiling.vector_width > 1);
        let varies = body.fold(|value, operands| match &value.expr {
            Expr::Variable(name) => Varies { column: true, element: name.varies_by_element() },
            Expr::Reduce(..) => Varies { column: false, element: lanes_cross_rows },
            expr => {
                let own = expr
                    .sizes()
                    .into_iter()
                    .map(|size| Varies { column: size.uses(COLUMN), element: size.uses(ELEMENT) });
                own.chain(operands).fold(Varies::default(), |all, next| all | next)
            }
        });
        Writer { kernel, body, substitution, varies, held: BTreeMap::new() }
    }

    pub fn varies(&self, value: ValueId) -> Varies {
        self.varies[value.index()]
    }

    pub fn size_varies(&self, size: &Size) -> Varies {
        let of = |var| {
            ValueId::from_var(var)
                .map_or(Varies { column: var == COLUMN, element: var == ELEMENT }, |value| self.varies(value))
        };
        size.vars().into_iter().map(of).fold(Varies::default(), |all, next| all | next)
    }

    /// The parameter list, one to a line.
    pub fn parameters(&self) -> String {
        let Kernel { reads, writes, symbols, faults, .. } = self.kernel;
        let reads = reads.iter().enumerate().map(|(slot, dtype)| format!("const {dtype}* in{slot}"));
        let writes = writes.iter().enumerate().map(|(slot, dtype)| format!("{dtype}* out{slot}"));
        let symbols = (0..symbols.len()).map(|at| format!("i64 size{at}"));
        let maps = (0..self.kernel.skeleton.tensor_maps().len())
            .map(|at| format!("const __grid_constant__ TensorMap map{at}"));
        reads
            .chain(writes)
            .chain(symbols)
            .chain(faults.then(|| "i64* status".into()))
            .chain(maps)
            .collect::<Vec<_>>()
            .join(",\n")
    }

    /// The statements that give the symbols their names and the index type.
    pub fn sizes(&self) -> String {
        let named = self
            .kernel
            .symbols
            .iter()
            .enumerate()
            .map(|(at, name)| format!("const index {} = size{at};", self.symbol(name)));
        named.collect::<Vec<_>>().join("\n")
    }

    /// The read tensor in `slot`, as elements of `dtype`.
    pub fn tensor(&self, slot: usize, dtype: DType) -> String {
        if self.kernel.reads[slot] == dtype { format!("in{slot}") } else { format!("((const {dtype}*)in{slot})") }
    }

    /// A symbol as an identifier. Nothing but letters and digits of the user's name reaches the source.
    fn symbol(&self, name: &str) -> String {
        let at = self.kernel.symbols.iter().position(|symbol| **symbol == *name).unwrap_or_default();
        format!("n{at}_{}", name.chars().filter(char::is_ascii_alphanumeric).take(24).collect::<String>())
    }

    /// A polynomial of the symbols alone.
    pub fn extent(&self, size: &Size) -> String {
        self.spell(size, "index", &mut |atom| self.leaf(atom))
    }

    /// The name of a symbol, or of a variable that the template declares.
    pub fn leaf(&self, atom: &Atom) -> Option<String> {
        const NAMES: [(Var, &str); 5] =
            [(ROW, "row"), (COLUMN, "column"), (ELEMENT, "element"), (PART, "part"), (INNER, "inner")];
        match atom {
            Atom::Symbol(name) => Some(self.symbol(name)),
            Atom::Index(var, _) => NAMES.iter().find(|(known, _)| known == var).map(|(_, name)| name.to_string()),
            _ => None,
        }
    }

    /// A polynomial in the integer type `ty`, where `named` may have a name for an atom.
    pub fn spell(&self, size: &Size, ty: &str, named: &mut dyn FnMut(&Atom) -> Option<String>) -> String {
        size.spell(&mut |atom| named(atom).unwrap_or_else(|| self.derive(atom, ty, named)))
    }

    /// An atom that is computed from two polynomials.
    pub fn derive(&self, atom: &Atom, ty: &str, named: &mut dyn FnMut(&Atom) -> Option<String>) -> String {
        let Some((a, b)) = atom.operands() else { return String::new() };
        let function = match atom {
            Atom::Min(..) => "minimum",
            Atom::Max(..) => "maximum",
            Atom::Div(..) if a.is_nonnegative() => "quotient",
            Atom::Div(..) => "int_floor_div",
            _ if a.is_nonnegative() => "modulo",
            _ => "int_rem",
        };
        format!("{function}<{ty}>({}, {})", self.spell(a, ty, named), self.spell(b, ty, named))
    }

    /// Where the vector starts, if the vector_width of `offset` are adjacent and aligned.
    pub fn vector_start(&self, offset: &Size, vector_width: u32) -> Option<Size> {
        let (start, stride) = offset.split_off(ELEMENT)?;
        (stride == 1 && !self.size_varies(&start).element && start.exact_div(&vector_width.into()).is_some())
            .then_some(start)
    }

    /// Where `value` starts and how many elements it has, if it is a load that one instruction does for all vector_width.
    pub fn whole_load(&self, value: ValueId, vector_width: u32) -> Option<(Size, u32)> {
        let Expr::Load(Load { offset, guard, .. }) = &self.body[value].expr else { return None };
        if !self.varies(value).element {
            return Some((offset.clone(), 1));
        }
        let uniform = guard.is_none_or(|guard| !self.varies(guard).element);
        self.vector_start(offset, vector_width).filter(|_| uniform).map(|start| (start, vector_width))
    }

    /// The aligned run of adjacent elements, all of which the kernel loads, that `load` is part of: where it starts, its
    /// length, and the position in it.
    pub fn run(&self, load: &Load, dtype: DType) -> Option<(Size, u32, i64)> {
        let lengths = [16, 8, 4].into_iter().map(|bytes| bytes / dtype.bytes() as i64).filter(|&length| length > 1);
        lengths.into_iter().find_map(|length| {
            let position = load.offset.constant_term().rem_euclid(length);
            let start = Some(&load.offset - position).filter(|start| start.exact_div(&length.into()).is_some())?;
            let is_loaded =
                |at: i64| self.body.contains(Expr::Load(Load { offset: &start + at, ..load.clone() }), dtype);
            (0..length).all(is_loaded).then(|| (start.clone(), length as u32, position))
        })
    }

    /// `offset`, with the substitution made that the body has.
    pub fn placed(&self, offset: &Size) -> Size {
        self.substitution.as_ref().map_or_else(|| offset.clone(), |(var, value)| substituted(offset, *var, value))
    }
}

fn substituted(size: &Size, var: Var, value: &Size) -> Size {
    size.substitute(&|leaf| matches!(leaf, Atom::Index(it, _) if *it == var).then(|| value.clone()))
}
