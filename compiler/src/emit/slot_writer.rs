//! Writes the statements in one slot of a template.
//!
//! A value is computed as far out as it can be, and all loads come before any store, which is what lets a kernel work in
//! place. For `y = x * scale[row]` in vectors of 4, the four [`Section`]s are:
//!
//! ```text
//! const f32 v1 = in1[row];                                              // hoisted
//! const Vector<f32, 4> vector0 = load<4>(&in0[row * 64 + column * 4]);  // once for the vector
//! f32 result0[4];
//! for (int element = 0; element < 4; ++element) {                       // for each element
//!   const f32 v0 = element_of(vector0, element);
//!   const f32 v2 = v0 * v1;
//!   result0[element] = v2;
//! }
//! store(&out0[row * 64 + column * 4], result0);                         // stores
//! ```

use std::collections::HashMap;

use super::kernel_writer::{KernelWriter, Variance, VectorLoad};
use super::syntax;
use crate::scalar::{Expr, Load, Store, ValueId, Variable};
use crate::schedule::{Condition, Tensor};
use crate::size::{Atom, Size, Term};

/// The statements of one stretch of a slot.
type Section = Vec<String>;

/// Statements that need nothing from another slot but finished reductions and cached loads.
pub struct SlotWriter<'a> {
    kernel: &'a KernelWriter<'a>,
    vector_width: u32,
    /// What need not be inside a loop over columns.
    hoisted: Section,
    per_vector: Section,
    per_element: Section,
    stores: Section,
    /// The expressions for what has been computed so far.
    values: HashMap<ValueId, String>,
    atoms: HashMap<Atom, String>,
    merged_loads: HashMap<VectorLoad, String>,
    /// The values that have been loaded as whole vectors.
    vectors: Vec<ValueId>,
}

impl<'a> SlotWriter<'a> {
    /// Starts a slot in which a thread has `vector_width` elements.
    pub fn new(kernel: &'a KernelWriter<'a>, vector_width: u32) -> SlotWriter<'a> {
        SlotWriter {
            kernel,
            vector_width,
            hoisted: Vec::new(),
            per_vector: Vec::new(),
            per_element: Vec::new(),
            stores: Vec::new(),
            values: HashMap::new(),
            atoms: HashMap::new(),
            merged_loads: HashMap::new(),
            vectors: Vec::new(),
        }
    }

    /// Adds a statement to be run once for the vector.
    pub fn once(&mut self, statement: String) {
        self.per_vector.push(statement);
    }

    /// Adds a statement to be run for each element.
    pub fn for_each_element(&mut self, statement: String) {
        self.per_element.push(statement);
    }

    /// Adds a statement to be run once all the elements have been computed.
    pub fn afterwards(&mut self, statement: String) {
        self.stores.push(statement);
    }

    /// Declares `name` as an array that has `value` for each element.
    pub fn collect(&mut self, name: &str, value: ValueId) {
        let (dtype, width) = (self.kernel.body[value].dtype.computed_as(), self.vector_width);
        self.once(format!("{dtype} {name}[{width}];"));
        let value = self.value(value);
        self.for_each_element(format!("{name}[{}] = {value};", if width > 1 { "element" } else { "0" }));
    }

    /// Says that `value` equals `expression`.
    pub fn assume(&mut self, value: ValueId, expression: String) {
        self.values.insert(value, expression);
    }

    /// Adds the assignment of a polynomial, once for the vector unless its elements differ.
    pub fn assign_index(&mut self, target: &Variable, index: &Size) {
        let statement = format!("{target} = {};", self.index(index));
        if self.kernel.size_variance(index).by_element {
            self.for_each_element(statement)
        } else {
            self.once(statement)
        }
    }

    /// Adds a store, which is made only where `predicate` holds.
    pub fn store(&mut self, store: &Store, predicate: Option<&Condition>) {
        let value = self.value(self.kernel.body.before_rounding(store.value));
        self.store_expression(store, &value, predicate);
    }

    /// As [`SlotWriter::store`], with the expression `value` in the place of the store's own.
    pub fn store_expression(&mut self, store: &Store, value: &str, predicate: Option<&Condition>) {
        let vector_width = self.vector_width;
        let offset = self.kernel.substituted(&store.offset);
        let guard = predicate.map(|predicate| format!("if ({}) ", syntax::condition(predicate))).unwrap_or_default();
        let tensor = syntax::tensor(Tensor::Written(store.slot));
        let call = |index: String, value: &str| format!("{guard}store(&{tensor}[{index}], {value});");
        if vector_width == 1 {
            let statement = call(self.index(&offset), value);
            return self.stores.push(statement);
        }

        let result = format!("result{}", self.stores.len());
        self.once(format!("{} {result}[{vector_width}];", self.kernel.kernel.writes[store.slot].computed_as()));
        self.for_each_element(format!("{result}[element] = {value};"));
        let statement = match self.kernel.vector_start(&offset, vector_width) {
            Some(start) => call(self.index(&start), &result),
            None => {
                // This is a second loop over the elements, which cannot see the names of the first.
                let mut leaf = |atom: &Atom| atom.operands().is_none().then(|| self.atom(atom));
                let index = syntax::polynomial(&offset, "index", &mut leaf);
                syntax::element_loop(vector_width, &[call(index, &format!("{result}[element]"))])
            }
        };
        self.stores.push(statement);
    }

    /// The call that does `vector`.
    pub fn load(&mut self, vector: &VectorLoad) -> String {
        let guard = vector.first.guard.map(|guard| format!(", {}", self.value(guard))).unwrap_or_default();
        format!("load<{}>({}{guard})", vector.width, self.address(vector))
    }

    /// The address of the first element of `vector`.
    pub fn address(&mut self, vector: &VectorLoad) -> String {
        format!("&{}", self.kernel.element_at(&vector.first, vector.dtype, &self.index(&vector.first.offset)))
    }

    /// Starts to bring `load` into the L2 cache, if one instruction does it for the whole vector.
    pub fn prefetch(&mut self, load: ValueId) {
        if let Some(vector) = self.kernel.vector_load(load, self.vector_width) {
            let address = self.address(&vector);
            self.once(format!("prefetch({address});"));
        }
    }

    /// Takes the statements that need not be inside a loop over columns.
    pub fn take_hoisted(&mut self) -> String {
        std::mem::take(&mut self.hoisted).join("\n")
    }

    /// The statements.
    pub fn finish(mut self) -> String {
        if self.vector_width > 1 && !self.per_element.is_empty() {
            self.per_element = vec![syntax::element_loop(self.vector_width, &self.per_element)];
        }
        [self.hoisted, self.per_vector, self.per_element, self.stores].concat().join("\n")
    }

    /// An expression for `id` that is safe to use as an operand, and valid in the loop over the elements.
    pub fn value(&mut self, id: ValueId) -> String {
        if let Some(name) = self.values.get(&id) {
            return name.clone();
        }
        let kernel = self.kernel;
        let value = &kernel.body[id];
        let expression = match &value.expr {
            Expr::Const(constant) => return syntax::literal(*constant),
            Expr::Variable(variable) => return variable.to_string(),
            Expr::Reduce(..) => return accumulator(id, kernel.variance(id)),
            Expr::Load(load) => self.loaded_element(id, load),
            Expr::Index(size) if is_distance(size) => format!("(i64)({})", self.index(size)),
            // The value of any other iota may be far larger than an index.
            Expr::Index(size) => {
                let mut widened = |atom: &Atom| atom.operands().is_none().then(|| format!("(i64){}", self.atom(atom)));
                syntax::polynomial(size, "i64", &mut widened)
            }
            Expr::NonNegative(size) => format!("{} >= 0", self.index(size)),
            Expr::Apply(func, args) => syntax::apply(*func, kernel.body[args[args.len() - 1]].dtype, &self.all(args)),
            Expr::Approximate(approximation, args) => syntax::approximation(*approximation, &self.all(args)),
            Expr::Packed(operation, args) => syntax::packed(*operation, &self.all(args)),
            Expr::Fma(args) => syntax::fma(value.dtype, &self.all(args)),
            Expr::Asserted { value, position, claim, origin } => {
                let value = self.value(*value);
                let position = self.value(*position);
                format!("asserted({value}, {position}, status, {}, {})", *claim as i64, self.index(origin))
            }
            Expr::Checked { index, size, guard, origin } => {
                let index = self.value(*index);
                let is_used = guard.map_or("true".into(), |guard| self.value(guard));
                format!("checked_index({index}, {}, {is_used}, status, {})", self.index(size), self.index(origin))
            }
        };
        // A cast that changes nothing is spelled as its operand, and needs no name of its own.
        let is_operand = matches!(value.expr, Expr::Apply(..)) && expression.chars().all(|c| c.is_ascii_alphanumeric());
        let name = if is_operand {
            expression
        } else {
            self.declare(kernel.variance(id), value.dtype.computed_as().name(), format!("v{id}"), &expression)
        };
        self.values.insert(id, name.clone());
        name
    }

    /// The expression for each of `values`.
    pub fn all(&mut self, values: &[ValueId]) -> Vec<String> {
        values.iter().map(|&value| self.value(value)).collect()
    }

    /// The current element of the value `id`, which is `load`, by the widest access that is possible.
    fn loaded_element(&mut self, id: ValueId, load: &Load) -> String {
        let dtype = self.kernel.body[id].dtype;
        let variance = self.kernel.variance(id);
        if let Some(cached) = self.kernel.cached.get(&id) {
            return format!("element_of({cached}, {})", if variance.by_element { "element" } else { "0" });
        }
        if let Some(vector) = self.kernel.vector_load(id, self.vector_width).filter(|vector| vector.width > 1) {
            let call = self.load(&vector);
            let name =
                self.declare(Variance { by_element: false, ..variance }, &vector.ty(), format!("vector{id}"), &call);
            self.vectors.push(id);
            return format!("element_of({name}, element)");
        }
        if let Some(vector) = self.kernel.merged_load(load, dtype) {
            if !self.merged_loads.contains_key(&vector) {
                let call = self.load(&vector);
                let name = self.declare(variance, &vector.ty(), format!("merged{id}"), &call);
                self.merged_loads.insert(vector.clone(), name);
            }
            return format!("element_of({}, {})", self.merged_loads[&vector], &load.offset - &vector.first.offset);
        }
        let element = self.kernel.element_at(load, dtype, &self.index(&load.offset));
        let element = if dtype.is_half() { format!("widen({element})") } else { element };
        let element = match self.vector_beside(load) {
            Some((vector, shift)) => {
                let at = format!("element{shift:+}");
                format!("((u32)({at}) < {} ? element_of(vector{vector}, {at}) : {element})", self.vector_width)
            }
            None => element,
        };
        match load.guard {
            Some(guard) => format!("{} ? {element} : 0", self.value(guard)),
            None => element,
        }
    }

    /// A vector that has been loaded and holds most of the elements of `load`, as a stencil's centre does, and how far they are shifted.
    fn vector_beside(&self, load: &Load) -> Option<(ValueId, i64)> {
        self.vectors.iter().find_map(|&id| {
            let Expr::Load(other @ Load { guard: None, .. }) = &self.kernel.body[id].expr else { return None };
            let shift = (&load.offset - &other.offset).as_constant()?;
            (other.slot == load.slot && shift.abs() < self.vector_width.into()).then_some((id, shift))
        })
    }

    /// A polynomial of the index type. Each quotient and remainder in it gets a name.
    fn index(&mut self, size: &Size) -> String {
        syntax::polynomial(size, "index", &mut |atom| Some(self.atom(atom)))
    }

    fn atom(&mut self, atom: &Atom) -> String {
        if let Some(name) = self.kernel.leaf(atom).or_else(|| self.atoms.get(atom).cloned()) {
            return name;
        }
        let expression = match atom {
            Atom::Index(var, _) => ValueId::from_var(*var).map(|value| self.value(value)).unwrap_or_default(),
            _ => syntax::derived_atom(atom, "index", &mut |inner| Some(self.atom(inner))),
        };
        let variance = self.kernel.size_variance(&atom.clone().into());
        let name = self.declare(variance, "index", format!("at{}", self.atoms.len()), &expression);
        self.atoms.insert(atom.clone(), name.clone());
        name
    }

    /// Declares `name` in the outermost section that its `variance` allows, and returns it.
    fn declare(&mut self, variance: Variance, ty: &str, name: String, expression: &str) -> String {
        let section = match variance {
            Variance { by_element: true, .. } => &mut self.per_element,
            Variance { by_column: true, .. } => &mut self.per_vector,
            _ => &mut self.hoisted,
        };
        section.push(format!("const {ty} {name} = {expression};"));
        name
    }
}

/// Whether `size` is one index less another, plus a little. That fits the index type, in which it is quicker to compare.
fn is_distance(size: &Size) -> bool {
    let is_index = |term: &Term| matches!(term.factors[..], [Atom::Index(..)]) && term.coefficient.abs() == 1;
    matches!(size.terms(), [a, b] if is_index(a) && is_index(b) && a.coefficient != b.coefficient)
        && size.constant_term().abs() < 1 << 29
}

/// The variable that the reduction `id` is accumulated in.
pub fn accumulator(id: ValueId, variance: Variance) -> String {
    format!("total{id}{}", if variance.by_element { "[element]" } else { "" })
}
