//! From the log to text.

use std::collections::{HashMap, HashSet};

use super::{FORMAT, spell};
use crate::error::Result;
use crate::graph::param::{Form, Value};
use crate::graph::region::RegionId;
use crate::graph::tensor::TensorId;
use crate::graph::{Entry, Graph, State};
use crate::limits;
use crate::scalar::{Number, Scalar};

impl Graph {
    /// The text of a RON file that [`from_ron`](Self::from_ron) reads as the same graph, or the first mistake.
    pub fn to_ron(&self) -> Result<String> {
        self.check()?;
        let state = &*self.state.borrow();
        let mut names = Names::new(state);
        let mut text = format!("(\n    format: {FORMAT},\n");
        if let Some(file) = &state.weights_file {
            text += &format!("    weights: {},\n", spell(file));
        }
        let symbols = &state.core.interface.symbols;
        if !symbols.is_empty() {
            let sizes = symbols.iter().map(|symbol| format!("{}: {}", spell(&symbol.name), spell(&symbol.hint)));
            text += &format!("    sizes: {{{}}},\n", joined(sizes));
        }

        text += &format!("    nodes: {},\n", names.block(state, None, "    "));

        let outputs: Vec<_> = state.outputs.iter().map(|(name, id)| (spell(name), names.of(*id))).collect();
        if outputs.iter().all(|(name, node)| name == node) {
            text += &format!("    outputs: [{}],\n", joined(outputs.into_iter().map(|(name, _)| name)));
        } else {
            text += &format!(
                "    outputs: {{{}}},\n",
                joined(outputs.iter().map(|(name, node)| format!("{name}: {node}")))
            );
        }
        text += ")\n";
        limits::GRAPH_BYTES.check(text.len()).map(|()| text)
    }
}

fn joined(items: impl Iterator<Item = String>) -> String {
    items.collect::<Vec<_>>().join(", ")
}

/// A distinct name for every logged result.
#[derive(Default)]
struct Names {
    given: HashMap<TensorId, String>,
    taken: HashSet<String>,
    /// The last suffix tried for each name.
    suffixes: HashMap<String, usize>,
}

impl Names {
    /// Sources must keep their names. Then come those that the user chose, those of outputs, and the operation's.
    fn new(state: &State) -> Names {
        let results = || state.log.iter().flat_map(|entry| entry.results.iter().map(move |id| (entry, *id)));
        let chosen = |(_, id): (&Entry, TensorId)| Some((id, state.tensors[id.index()].name.clone()?));
        let is_source = |(entry, _): &(&Entry, _)| entry.op.is_source();
        let wishes = (results().filter(is_source).filter_map(chosen))
            .chain(results().filter_map(chosen))
            .chain(state.outputs.iter().map(|(name, id)| (*id, name.clone())))
            .chain(results().map(|(entry, id)| (id, entry.op.snake_name())));
        let mut names = Names::default();
        for (id, wish) in wishes {
            if !names.given.contains_key(&id) {
                let name = names.claim(&wish);
                names.given.insert(id, name);
            }
        }
        names
    }

    /// `wish`, with a number after it if it is taken.
    fn claim(&mut self, wish: &str) -> String {
        let mut name = wish.to_string();
        while !self.taken.insert(name.clone()) {
            let suffix = self.suffixes.entry(wish.into()).or_insert(1);
            *suffix += 1;
            name = format!("{wish}_{suffix}");
        }
        name
    }

    fn of(&self, id: TensorId) -> String {
        spell(&self.given[&id])
    }

    /// The nodes of a region or of the graph, in braces, of which the last is indented by `indent`.
    fn block(&mut self, state: &State, region: Option<RegionId>, indent: &str) -> String {
        let mut text = String::from("{\n");
        let deeper = format!("{indent}    ");
        for (origin, entry) in state.entries(region) {
            let origin = &state.core.interface.origins[origin.index()];
            let key = match &entry.results[..] {
                [] => spell(&self.claim(origin.name.as_ref().unwrap_or(&origin.op))),
                [only] => self.of(*only),
                several => format!("[{}]", joined(several.iter().map(|id| self.of(*id)))),
            };
            text += &format!("{deeper}{key}: {},\n", self.call(state, entry, &deeper));
        }
        text + indent + "}"
    }

    /// `Op(..)` without the fields that have their defaults. Operands alone go by position, and otherwise all by name.
    fn call(&mut self, state: &State, entry: &Entry, indent: &str) -> String {
        let fields = (entry.op.fields)().into_iter().zip(&entry.args).filter(|(field, _)| field.form != Form::Name);
        let spelled = fields.map(|(field, arg)| (field, self.value(state, arg, indent))).enumerate();
        let written: Vec<_> = spelled.filter(|(_, (field, text))| field.default != Some(text)).collect();
        let positional =
            written.iter().enumerate().all(|(at, (from, (field, _)))| at == *from && field.form == Form::Tensor);
        let args = written
            .into_iter()
            .map(|(_, (field, text))| if positional { text } else { format!("{}: {text}", field.name) });
        format!("{}({})", entry.op.name, joined(args))
    }

    fn value(&mut self, state: &State, value: &Value, indent: &str) -> String {
        match value {
            Value::None => "None".into(),
            Value::Number(value) => number(*value),
            Value::Text(text) => spell(text),
            Value::Tensor(id) => self.of(*id),
            Value::Size(size) => size.as_constant().map_or_else(|| spell(&size.to_source()), |value| value.to_string()),
            Value::List(items) => format!("[{}]", joined(items.iter().map(|item| self.value(state, item, indent)))),
            Value::Map(map) => {
                let entries =
                    map.iter().map(|(name, item)| format!("{}: {}", spell(name), self.value(state, item, indent)));
                format!("{{{}}}", joined(entries))
            }
            Value::Elements(array) => format!("[{}]", joined(array.scalars().map(element))),
            Value::Data(text) => text.clone(),
            Value::Region(id) => {
                let outputs = joined(state.regions[id.index()].results.iter().map(|id| self.of(*id)));
                format!("(nodes: {}, outputs: [{outputs}])", self.block(state, Some(*id), indent))
            }
        }
    }
}

fn number(number: Number) -> String {
    if let Number::Float(value) = number { spell(&value) } else { number.to_string() }
}

/// The shortest digits that read back as the same bits, or else the bits.
fn element(scalar: Scalar) -> String {
    let digits = scalar.to_string();
    let exact = |value: f64| Scalar::new(scalar.dtype(), value) == scalar;
    if !scalar.dtype().is_float() || digits.parse().is_ok_and(exact) {
        digits
    } else {
        format!("\"{:#x}\"", scalar.bits())
    }
}
