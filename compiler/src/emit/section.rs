//! Writes the statements that fill one hole of a template.
//!
//! A value is computed as far out as it can be: before the loop over columns, once for the vector, or in the loop over
//! its lanes. Loads come before stores, which is what lets a kernel work in place.

use std::collections::HashMap;

use super::syntax;
use super::writer::{Varies, Writer};
use crate::dtype::DType;
use crate::scalar::{Expr, Func, Load, Store, Value, ValueId};
use crate::size::{Atom, Size, Term};

/// Where in a section a statement goes.
#[derive(Clone, Copy)]
enum Stage {
    BeforeColumns,
    Vector,
    Lanes,
    Stores,
}

/// Statements that need nothing from another section but finished reductions and held loads.
pub struct Section<'a> {
    writer: &'a Writer<'a>,
    vector_width: u32,
    lines: [Vec<String>; 4],
    values: HashMap<ValueId, String>,
    atoms: HashMap<Atom, String>,
    runs: HashMap<(Load, DType), String>,
    stores: usize,
    /// What goes before the statements of the next stores.
    pub condition: String,
}

impl Writer<'_> {
    /// Starts a section whose threads each have `vector_width` elements.
    pub fn section(&self, vector_width: u32) -> Section<'_> {
        Section {
            writer: self,
            vector_width,
            lines: Default::default(),
            values: HashMap::new(),
            atoms: HashMap::new(),
            runs: HashMap::new(),
            stores: 0,
            condition: String::new(),
        }
    }
}

impl Section<'_> {
    /// Adds a statement about `values`, to be run for each element.
    pub fn statement<const N: usize>(&mut self, values: [ValueId; N], statement: impl FnOnce([String; N]) -> String) {
        let text = statement(values.map(|value| self.value(value)));
        self.lines[Stage::Lanes as usize].push(text);
    }

    /// Says that `value` equals the expression `text`.
    pub fn assume(&mut self, value: ValueId, text: &str) {
        self.values.insert(value, text.into());
    }

    /// Adds the assignment of a polynomial, once for the vector unless its lanes differ.
    pub fn locate(&mut self, target: &str, index: &Size) {
        let stage = if self.writer.size_varies(index).element { Stage::Lanes } else { Stage::Vector };
        let index = self.index(index);
        self.lines[stage as usize].push(format!("{target} = {index};"));
    }

    /// Adds a store.
    pub fn store(&mut self, store: &Store) {
        let body = &self.writer.body;
        let value = self.value(match &body[store.value].expr {
            // Storing a half rounds it anyway.
            Expr::Apply(Func::Cast(to), from) if to.is_half() && body[from[0]].dtype.computed_as() == DType::F32 => {
                from[0]
            }
            _ => store.value,
        });
        self.store_as(store, &value);
    }

    /// Adds a store of the expression `value`, in the place of its own.
    pub fn store_as(&mut self, store: &Store, value: &str) {
        let (slot, vector_width, condition) = (store.slot, self.vector_width, self.condition.clone());
        let offset = self.writer.placed(&store.offset);
        if vector_width == 1 {
            let offset = self.index(&offset);
            return self.lines[Stage::Stores as usize]
                .push(format!("{condition}store(&out{slot}[{offset}], {value});"));
        }
        let name = format!("result{}", self.stores);
        self.stores += 1;
        self.lines[Stage::Vector as usize]
            .push(format!("{} {name}[{vector_width}];", self.writer.kernel.writes[slot].computed_as()));
        self.lines[Stage::Lanes as usize].push(format!("{name}[element] = {value};"));
        let write = if let Some(start) = self.writer.vector_start(&offset, vector_width) {
            format!("{condition}store(&out{slot}[{}], {name});", self.index(&start))
        } else {
            let offset =
                self.writer.spell(&offset, "index", &mut |atom| atom.operands().is_none().then(|| self.atom(atom)));
            lane_loop(vector_width, &[format!("{condition}store(&out{slot}[{offset}], {name}[element]);")])
        };
        self.lines[Stage::Stores as usize].push(write);
    }

    /// The call that does all of `load` from `start`.
    pub fn load(&mut self, load: &Load, dtype: DType, start: &Size, count: u32) -> String {
        let wanted = load.guard.map(|guard| format!(", {}", self.value(guard))).unwrap_or_default();
        format!("load<{count}>({}{wanted})", self.address(load, dtype, start))
    }

    /// The address of the element at `start` in the tensor of `load`.
    pub fn address(&mut self, load: &Load, dtype: DType, start: &Size) -> String {
        format!("&{}[{}]", self.writer.tensor(load.slot, dtype), self.index(start))
    }

    /// Starts to bring `value` into the cache, if it is a load that one instruction does for all vector_width.
    pub fn prefetch(&mut self, value: ValueId) {
        let Value { expr, dtype } = &self.writer.body[value];
        if let (Expr::Load(load), Some((start, _))) = (expr, self.writer.whole_load(value, self.vector_width)) {
            let address = self.address(load, *dtype, &start);
            self.push(format!("prefetch({address});"));
        }
    }

    /// Adds a statement to be run once for the vector.
    pub fn push(&mut self, statement: String) {
        self.lines[Stage::Vector as usize].push(statement);
    }

    /// Takes the statements that need not be inside a loop over columns.
    pub fn take_hoisted(&mut self) -> String {
        std::mem::take(&mut self.lines[Stage::BeforeColumns as usize]).join("\n")
    }

    /// The statements.
    pub fn finish(self) -> String {
        let [before, vector, mut vector_width, stores] = self.lines;
        if self.vector_width > 1 && !vector_width.is_empty() {
            vector_width = vec![lane_loop(self.vector_width, &vector_width)];
        }
        [before, vector, vector_width, stores].concat().join("\n")
    }

    fn declare(&mut self, varies: Varies, ty: &str, name: String, value: &str) -> String {
        let stage = match varies {
            Varies { element: true, .. } => Stage::Lanes,
            Varies { column: true, .. } => Stage::Vector,
            _ => Stage::BeforeColumns,
        };
        self.lines[stage as usize].push(format!("const {ty} {name} = {value};"));
        name
    }

    /// A polynomial of the index type. Each quotient and remainder in it gets a name.
    fn index(&mut self, size: &Size) -> String {
        self.writer.spell(size, "index", &mut |atom| Some(self.atom(atom)))
    }

    fn atom(&mut self, atom: &Atom) -> String {
        let writer = self.writer;
        if let Some(name) = writer.leaf(atom).or_else(|| self.atoms.get(atom).cloned()) {
            return name;
        }
        let text = match atom {
            Atom::Index(var, _) => ValueId::from_var(*var).map(|value| self.value(value)).unwrap_or_default(),
            _ => writer.derive(atom, "index", &mut |inner| Some(self.atom(inner))),
        };
        let name =
            self.declare(writer.size_varies(&atom.clone().into()), "index", format!("at{}", self.atoms.len()), &text);
        self.atoms.insert(atom.clone(), name.clone());
        name
    }

    /// An expression for `id` that is safe to use as an operand, valid in the loop over vector_width.
    fn value(&mut self, id: ValueId) -> String {
        if let Some(name) = self.values.get(&id) {
            return name.clone();
        }
        let writer = self.writer;
        let (value, varies) = (&writer.body[id], writer.varies(id));
        let text = match &value.expr {
            Expr::Const(constant) => return syntax::literal(*constant),
            Expr::Variable(name) => return name.to_string(),
            Expr::Approximate(approximation, args) => {
                let helper = syntax::approximation(*approximation);
                format!("{helper}({})", args.iter().map(|&arg| self.value(arg)).collect::<Vec<_>>().join(", "))
            }
            Expr::Reduce(..) => return accumulator(id, varies),
            Expr::Load(load) => self.element(id, load, value.dtype),
            Expr::Index(size) if is_distance(size) => format!("(i64)({})", self.index(size)),
            // Any other iota's value may be far larger than an index.
            Expr::Index(size) => writer
                .spell(size, "i64", &mut |atom| atom.operands().is_none().then(|| format!("(i64){}", self.atom(atom)))),
            Expr::NonNegative(size) => format!("{} >= 0", self.index(size)),
            Expr::Apply(func, args) => {
                let dtype = writer.body[args[args.len() - 1]].dtype;
                syntax::apply(*func, dtype, &args.iter().map(|&arg| self.value(arg)).collect::<Vec<_>>())
            }
            Expr::Fma(args) => syntax::fma(value.dtype, args.map(|arg| self.value(arg))),
            Expr::Asserted { value, position, claim, origin } => {
                let (value, position) = (self.value(*value), self.value(*position));
                format!("asserted({value}, {position}, status, {}, {})", *claim as i64, self.index(origin))
            }
            Expr::Checked { index, size, guard, origin } => {
                let (index, used) = (self.value(*index), guard.map_or("true".into(), |guard| self.value(guard)));
                format!("checked_index({index}, {}, {used}, status, {})", self.index(size), self.index(origin))
            }
        };
        let is_name = text.chars().all(|c| c.is_ascii_alphanumeric()) && matches!(value.expr, Expr::Apply(..));
        let name = if is_name {
            text
        } else {
            self.declare(varies, value.dtype.computed_as().name(), format!("v{id}"), &text)
        };
        self.values.insert(id, name.clone());
        name
    }

    /// This element's element of `load`.
    fn element(&mut self, id: ValueId, load: &Load, dtype: DType) -> String {
        let varies = self.writer.varies(id);
        if let Some(held) = self.writer.held.get(&id) {
            return format!("element_of({held}, {})", if varies.element { "element" } else { "0" });
        }
        if let Some((start, count @ 2..)) = self.writer.whole_load(id, self.vector_width) {
            let call = self.load(load, dtype, &start, count);
            let ty = format!("Vector<{dtype}, {count}>");
            return format!(
                "element_of({}, element)",
                self.declare(Varies { element: false, ..varies }, &ty, format!("vector{id}"), &call)
            );
        }
        if let Some((start, length, position)) = self.writer.run(load, dtype) {
            let run = (Load { offset: start.clone(), ..load.clone() }, dtype);
            if !self.runs.contains_key(&run) {
                let call = self.load(load, dtype, &start, length);
                let name = self.declare(varies, &format!("Vector<{dtype}, {length}>"), format!("run{id}"), &call);
                self.runs.insert(run.clone(), name);
            }
            return format!("element_of({}, {position})", self.runs[&run]);
        }
        let read = format!("{}[{}]", self.writer.tensor(load.slot, dtype), self.index(&load.offset));
        let read = if dtype.is_half() { format!("widen({read})") } else { read };
        load.guard.map_or(read.clone(), |guard| format!("{} ? {read} : 0", self.value(guard)))
    }
}

/// Whether `size` is one index less another, plus a little. That fits the index type, in which it is compared more quickly.
fn is_distance(size: &Size) -> bool {
    let is_index = |term: &Term| matches!(term.factors[..], [Atom::Index(..)]) && term.coefficient.abs() == 1;
    matches!(size.terms(), [a, b] if is_index(a) && is_index(b) && a.coefficient != b.coefficient)
        && size.constant_term().abs() < 1 << 29
}

/// The variable that the reduction `id` is gathered in.
pub fn accumulator(id: ValueId, varies: Varies) -> String {
    format!("total{id}{}", if varies.element { "[element]" } else { "" })
}

/// `statements`, once for each of `vector_width`.
pub fn lane_loop(vector_width: u32, statements: &[String]) -> String {
    format!(
        "#pragma unroll\nfor (int element = 0; element < {vector_width}; ++element) {{\n  {}\n}}",
        statements.join("\n  ")
    )
}
