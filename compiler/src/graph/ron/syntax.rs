//! From text to nodes. The `ron` crate parses; each part is first taken as a raw slice, which tells its position.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use ::ron::value::RawValue;
use indexmap::IndexMap;
use serde::Deserialize;
use serde::de;

use super::layer::{Frame, Layer};
use super::node::{Arg, Body, Callee, Node};
use super::{FORMAT, options};
use crate::error::{Error, Location, Result};
use crate::graph::Op;
use crate::graph::op::Field;
use crate::graph::param::{Form, Value};
use crate::limits;
use crate::scalar::Number;

/// A graph file, with its parts still unread.
#[derive(Deserialize)]
#[serde(rename = "Graph", deny_unknown_fields)]
pub(super) struct File<'a> {
    format: u64,
    #[serde(default)]
    pub weights: Option<String>,
    #[serde(default, borrow)]
    pub sizes: Pairs<'a>,
    #[serde(default, borrow)]
    pub layers: Pairs<'a>,
    #[serde(borrow)]
    pub nodes: Pairs<'a>,
    #[serde(default, borrow)]
    pub outputs: Option<&'a RawValue>,
}

/// The entries of a map, in order, duplicates included.
#[derive(Default)]
pub(super) struct Pairs<'a>(pub Vec<(&'a RawValue, &'a RawValue)>);

/// The text of a file, which can say where any slice of it is.
pub(super) struct Text<'a> {
    text: &'a str,
    file: Arc<str>,
    /// The last place asked for, as an offset, a line and a column. Places mostly come in order.
    cursor: Cell<(usize, u32, u32)>,
    pub layers: BTreeMap<String, Layer<'a>>,
    /// The layers that are being read, outermost first.
    pub frames: RefCell<Vec<Frame<'a>>>,
    /// How many blocks of nodes are open.
    depth: Cell<usize>,
    /// The nodes that uses of layers have added, and the bytes that spell them. Layers within layers multiply.
    copied: Cell<(usize, usize)>,
}

impl<'a> Text<'a> {
    pub fn new(text: &'a str, file: &str) -> Text<'a> {
        Text {
            text: text.strip_prefix('\u{feff}').unwrap_or(text),
            file: file.into(),
            cursor: (0, 1, 1).into(),
            layers: BTreeMap::new(),
            frames: RefCell::default(),
            depth: 0.into(),
            copied: Cell::default(),
        }
    }

    /// Where `part` starts, after any comments.
    pub fn locate(&self, part: &RawValue) -> Location {
        let offset = part.trim().get_ron().as_ptr().addr().wrapping_sub(self.text.as_ptr().addr());
        let (from, mut line, mut column) = Some(self.cursor.get()).filter(|at| at.0 <= offset).unwrap_or((0, 1, 1));
        if let Some(between) = self.text.get(from..offset) {
            for letter in between.chars() {
                (line, column) = if letter == '\n' { (line + 1, 1) } else { (line, column + 1) };
            }
            self.cursor.set((offset, line, column));
        }
        Location { file: self.file.clone(), line, column }
    }

    pub fn file(&self) -> Result<File<'a>> {
        /// All that every format is sure to have.
        #[derive(Deserialize)]
        #[serde(rename = "Graph")]
        struct Header {
            format: u64,
        }

        let at =
            |line: usize, column: usize| Location { file: self.file.clone(), line: line as u32, column: column as u32 };
        limits::GRAPH_BYTES.check(self.text.len()).map_err(|error| error.at(&at(1, 1)))?;
        let file = options().from_str::<File<'a>>(self.text);
        let format = match &file {
            Ok(file) => file.format,
            Err(_) => options().from_str(self.text).map_or(FORMAT, |header: Header| header.format),
        };
        if !(1..=FORMAT).contains(&format) {
            let error = Error::new(format!("the file has format {format}, and this symfuse reads format {FORMAT}"));
            return Err(error.help(if format == 0 { "write `format: 1`" } else { "upgrade symfuse" }).at(&at(1, 1)));
        }
        file.map_err(|error| syntax_error(&error.code).at(&at(error.span.end.line, error.span.end.col)))
    }

    /// Reads `part`, which should be `expected`.
    pub fn read<T: Deserialize<'a>>(&self, part: &'a RawValue, expected: &str) -> Result<T> {
        options().from_str(part.get_ron()).map_err(|_| {
            let found: String = part.trim().get_ron().chars().take(60).collect();
            Error::new(format!("expected {expected}, but found {found}")).at(&self.locate(part))
        })
    }

    /// Reads `"name"` or `["first", "second"]`.
    pub fn names(&self, part: &'a RawValue) -> Result<Vec<String>> {
        match first_letter(part) {
            Some('[') => self.read(part, "a list of names in quotes"),
            _ => Ok(vec![self.read(part, "a name in quotes")?]),
        }
    }

    pub fn nodes(&self, pairs: &Pairs<'a>) -> Result<Vec<Node>> {
        limits::NESTING.check(self.depth.replace(self.depth.get() + 1))?;
        if let Some((key, _)) = pairs.0.get(limits::OPERATIONS.most) {
            return Err(limits::OPERATIONS.exceeded().at(&self.locate(key)));
        }
        if !self.frames.borrow().is_empty() {
            let spelled: usize = pairs.0.iter().map(|(key, call)| key.get_ron().len() + call.get_ron().len()).sum();
            let (nodes, bytes) = self.copied.get();
            self.copied.set((nodes + pairs.0.len(), bytes + spelled));
            limits::COPIES.check(nodes + pairs.0.len()).and(limits::GRAPH_BYTES.check(bytes + spelled))?;
        }
        let nodes = pairs.0.iter().map(|&(key, call)| self.node(key, call)).collect();
        self.depth.set(self.depth.get() - 1);
        nodes
    }

    /// Reads `(nodes: {..}, outputs: [..])`, or `{..}`, whose outputs are those called `names`.
    fn body(&self, part: &'a RawValue, names: &[String]) -> Result<Body> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Spelled<'a> {
            #[serde(borrow)]
            nodes: Pairs<'a>,
            outputs: &'a RawValue,
        }

        let expected = r#"nodes in braces, or (nodes: {..}, outputs: ["y"])"#;
        if first_letter(part) == Some('{') {
            return Ok(Body { nodes: self.nodes(&self.read(part, expected)?)?, outputs: names.to_vec() });
        }
        let Spelled { nodes, outputs } = self.read(part, expected)?;
        Ok(Body { nodes: self.nodes(&nodes)?, outputs: self.names(outputs)? })
    }

    /// Reads `"name": Op(..)` or `["first", "second"]: Op(..)`.
    fn node(&self, key: &'a RawValue, call: &'a RawValue) -> Result<Node> {
        let location = self.locate(key);
        let names = self.names(key)?;
        let text = call.trim().get_ron();
        let (name, list) = text.split_at(text.find(|c: char| !c.is_alphanumeric() && c != '_').unwrap_or(text.len()));
        // A layer hides an operation, so that a new operation changes the meaning of no file.
        let read =
            if self.layers.contains_key(name) { self.instance(name, list) } else { self.operation(name, list, &names) };
        let (callee, args) = read.map_err(|error| error.at(&location))?;
        Ok(Node { names, callee, args, location })
    }

    /// Reads the operation `name`, whose arguments are spelled in `list` and whose results are called `names`.
    fn operation(&self, name: &str, list: &'a str, names: &[String]) -> Result<(Callee, Vec<Arg>)> {
        let op = Op::find(name, self.layers.keys().map(String::as_str))?;
        let fields = (op.fields)();
        let spelled: Vec<_> = fields.iter().filter(|field| field.form != Form::Name).map(|field| field.name).collect();
        let mut given = self.arguments(name, list, &spelled, &|| op.signature())?.into_iter();
        let args = fields.into_iter().map(|Field { name, form, default, .. }| {
            if form == Form::Name {
                return Ok(Arg::Value(form, Value::Text(names.first().cloned().unwrap_or_default())));
            }
            match given.next().flatten().or(default.and_then(|text| RawValue::from_ron(text).ok())) {
                Some(part) if form == Form::Region => self.body(part, names).map(Arg::Body),
                Some(part) => self.value(part, form).map(|value| Arg::Value(form, value)),
                None => Err(misuse(&op.signature(), format!("{} needs the field `{name}`", op.name))),
            }
        });
        Ok((Callee::Op(op), args.collect::<Result<_>>()?))
    }

    /// What `list` gives for each of the `fields` of `name`, by position or by name.
    pub fn arguments(
        &self,
        name: &str,
        list: &'a str,
        fields: &[&str],
        signature: &dyn Fn() -> String,
    ) -> Result<Vec<Option<&'a RawValue>>> {
        let Arguments(arguments) = match list {
            "" => Arguments(Vec::new()),
            _ => options().from_str(list).map_err(|error| misuse(&signature(), error.code.to_string()))?,
        };
        let mut given = vec![None; fields.len()];
        for (position, (label, part)) in arguments.into_iter().enumerate() {
            let refuse = |message: String| misuse(&signature(), message).at(&self.locate(part));
            let at = match &label {
                None if position < fields.len() => position,
                None => return Err(refuse(format!("{name} has too many fields"))),
                Some(label) => {
                    let at = fields.iter().position(|field| field == label);
                    at.ok_or_else(|| refuse(format!("{name} has no field `{label}`")))?
                }
            };
            if given[at].replace(part).is_some() {
                return Err(refuse(format!("the field `{}` is given twice", fields[at])));
            }
        }
        Ok(given)
    }

    pub fn value(&self, part: &'a RawValue, form: Form) -> Result<Value> {
        let given = self.option(part);
        if std::ptr::eq(given, part) {
            return self.literal(part, form);
        }
        // The value of an option was written outside the layer, where names mean what they do there.
        let frames = self.frames.take();
        let value = self.literal(given, form);
        self.frames.replace(frames);
        value
    }

    fn literal(&self, part: &'a RawValue, form: Form) -> Result<Value> {
        let text = part.trim().get_ron();
        Ok(match text.chars().next() {
            _ if text == "None" => Value::None,
            _ if text.starts_with("Some(") => {
                self.read::<Option<_>>(part, "Some(value)")?.map_or(Ok(Value::None), |inner| self.value(inner, form))?
            }
            _ if form == Form::Data => Value::Data(text.into()),
            Some('[') => {
                let items: Vec<&RawValue> = self.read(part, "a list")?;
                Value::List(items.into_iter().map(|item| self.value(item, form)).collect::<Result<_>>()?)
            }
            Some('{') => {
                let mut map = IndexMap::new();
                for (key, item) in self.read::<Pairs<'a>>(part, "a map")?.0 {
                    if map.insert(self.read(key, "a name in quotes")?, self.value(item, form)?).is_some() {
                        return Err(Error::new("this name is given twice").at(&self.locate(key)));
                    }
                }
                Value::Map(map)
            }
            Some('"' | 'r') => {
                let string: String = self.read(part, "a string in quotes")?;
                match form {
                    Form::Size => Value::Size(string.parse().map_err(|error: Error| error.at(&self.locate(part)))?),
                    _ => Value::Text(string),
                }
            }
            _ => Value::Number(self.number(part, text)?),
        })
    }

    fn number(&self, part: &'a RawValue, text: &str) -> Result<Number> {
        match (text, options().from_str::<i128>(text)) {
            ("true" | "false", _) => Ok(Number::Bool(text == "true")),
            ("-0", _) => Ok(Number::Float(-0.0)),
            (_, Ok(integer)) => Ok(Number::Int(integer)),
            _ => self.read(part, "a number, a list or a name in quotes").map(Number::Float).map_err(|error| {
                let nested = text.ends_with(')') && !text.starts_with('(');
                if nested {
                    error.help("operations do not nest: make it a node, and give its name here")
                } else {
                    error
                }
            }),
        }
    }
}

/// The value of a field whose default is spelled `text`.
pub(in crate::graph) fn default_value(text: &str, form: Form) -> Result<Value> {
    Text::new(text, "").value(RawValue::from_ron(text).map_err(Error::internal)?, form)
}

pub(super) fn first_letter(part: &RawValue) -> Option<char> {
    part.trim().get_ron().chars().next()
}

fn misuse(signature: &str, message: String) -> Error {
    Error::new(message).help(format!("its fields are {signature}"))
}

fn syntax_error(code: &::ron::Error) -> Error {
    let error = Error::new(format!("cannot read the graph: {code}"));
    match code {
        ::ron::Error::ExceededRecursionLimit => {
            limits::REGIONS.exceeded().help("look for brackets that are not closed")
        }
        ::ron::Error::ExpectedComma => {
            error.help("look for a missing comma; an operation names all its fields or none")
        }
        _ => error.help(r#"a graph reads (format: 1, nodes: {"x": Input(F32, ["n"]), "y": Exp("x")}, outputs: ["y"])"#),
    }
}

/// The inside of `(a, b)` or of `(x: a, y: b)`.
struct Arguments<'a>(Vec<(Option<String>, &'a RawValue)>);

struct Visitor<T>(PhantomData<T>);

impl<'de: 'a, 'a> Deserialize<'de> for Pairs<'a> {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Visitor::<Pairs<'de>>(PhantomData))
    }
}

impl<'de> de::Visitor<'de> for Visitor<Pairs<'de>> {
    type Value = Pairs<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a map")
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Pairs<'de>, A::Error> {
        std::iter::from_fn(|| map.next_entry().transpose()).collect::<Result<_, _>>().map(Pairs)
    }
}

impl<'de> Deserialize<'de> for Arguments<'de> {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(Visitor::<Arguments<'de>>(PhantomData))
    }
}

impl<'de> de::Visitor<'de> for Visitor<Arguments<'de>> {
    type Value = Arguments<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("fields in brackets")
    }

    fn visit_unit<E>(self) -> Result<Arguments<'de>, E> {
        Ok(Arguments(Vec::new()))
    }

    fn visit_seq<A: de::SeqAccess<'de>>(self, mut list: A) -> Result<Arguments<'de>, A::Error> {
        let parts = std::iter::from_fn(|| list.next_element().transpose());
        parts.map(|part| Ok((None, part?))).collect::<Result<_, _>>().map(Arguments)
    }

    fn visit_map<A: de::MapAccess<'de>>(self, mut map: A) -> Result<Arguments<'de>, A::Error> {
        let entries = std::iter::from_fn(|| map.next_entry().transpose());
        entries.map(|entry| entry.map(|(label, part)| (Some(label), part))).collect::<Result<_, _>>().map(Arguments)
    }
}
