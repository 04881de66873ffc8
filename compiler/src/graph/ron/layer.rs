//! Reads layers. A layer's nodes are read anew for each use, with that use's options in place of their names.

use std::collections::HashMap;

use ::ron::value::RawValue;
use indexmap::IndexMap;
use serde::Deserialize;

use super::node::{Arg, Body, Callee, Instance};
use super::options;
use super::syntax::{Pairs, Text, first_letter};
use crate::error::{Error, Result};
use crate::graph::param::{Form, Value};

/// A layer's definition.
pub(super) struct Layer<'a> {
    parameters: IndexMap<String, Parameter<'a>>,
    nodes: Pairs<'a>,
    outputs: Vec<String>,
}

struct Parameter<'a> {
    /// [`Form::Tensor`] for an input, [`Form::Size`] for a size, and `None` for an option, which takes the form of each
    /// field that it stands in.
    form: Option<Form>,
    /// An input's shape, or the default of a size or an option.
    detail: Option<&'a RawValue>,
}

/// A layer that is being read, and the values of its options.
pub(super) type Frame<'a> = (String, HashMap<String, &'a RawValue>);

impl<'a> Text<'a> {
    /// Reads the definitions in `layers`.
    pub fn define(&mut self, layers: &Pairs<'a>) -> Result<()> {
        #[derive(Deserialize)]
        #[serde(rename = "Layer", deny_unknown_fields)]
        struct Spelled<'a> {
            #[serde(default, borrow)]
            inputs: Option<&'a RawValue>,
            #[serde(default, borrow)]
            sizes: Option<&'a RawValue>,
            #[serde(default, borrow)]
            options: Option<&'a RawValue>,
            #[serde(borrow)]
            nodes: Pairs<'a>,
            outputs: &'a RawValue,
        }

        for &(key, definition) in &layers.0 {
            let location = self.locate(key);
            let name = self.word(key)?;
            let spelled: Spelled<'a> = options().from_str(definition.get_ron()).map_err(|error| {
                Error::new(format!("cannot read the layer {name}: {}", error.code))
                    .help(r#"a layer reads (inputs: ["x"], nodes: {"y": Exp("x")}, outputs: ["y"])"#)
                    .at(&location)
            })?;
            let mut parameters = IndexMap::new();
            let lists =
                [(Some(Form::Tensor), spelled.inputs), (Some(Form::Size), spelled.sizes), (None, spelled.options)];
            for (form, list) in lists {
                for (key, detail) in list.map_or(Ok(Vec::new()), |list| self.keys(list))? {
                    if parameters.insert(self.word(key)?, Parameter { form, detail }).is_some() {
                        return Err(Error::new(format!("{name} has this field twice")).at(&self.locate(key)));
                    }
                }
            }
            let layer = Layer { parameters, nodes: spelled.nodes, outputs: self.names(spelled.outputs)? };
            if self.layers.insert(name.clone(), layer).is_some() {
                return Err(Error::new(format!("two layers are called {name}")).help("rename one").at(&location));
            }
        }
        Ok(())
    }

    /// Reads `["a", "b"]` or `{"a": detail, "b": detail}`.
    fn keys(&self, part: &'a RawValue) -> Result<Vec<(&'a RawValue, Option<&'a RawValue>)>> {
        let expected = "a list of names, or a map from names";
        Ok(match first_letter(part) {
            Some('{') => {
                self.read::<Pairs<'a>>(part, expected)?.0.into_iter().map(|(key, it)| (key, Some(it))).collect()
            }
            _ => self.read::<Vec<_>>(part, expected)?.into_iter().map(|key| (key, None)).collect(),
        })
    }

    /// Reads a name in quotes that can also be written without them.
    fn word(&self, part: &'a RawValue) -> Result<String> {
        let word: String = self.read(part, "a name in quotes")?;
        let starts = word.starts_with(|first: char| first.is_ascii_alphabetic());
        if starts && word.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_') {
            return Ok(word);
        }
        let error = Error::new(format!("{word:?} cannot name a layer or one of its fields"));
        Err(error.help("use letters, digits and `_`, with a letter first").at(&self.locate(part)))
    }

    /// The value that `part` stands for if it names an option of the layer that is being read, and otherwise `part`.
    pub fn option(&self, part: &'a RawValue) -> &'a RawValue {
        let frames = self.frames.borrow();
        frames.last().and_then(|(_, options)| options.get(part.trim().get_ron()).copied()).unwrap_or(part)
    }

    /// Reads a use of the layer `name`, whose arguments are spelled in `list`.
    pub fn instance(&self, name: &str, list: &'a str) -> Result<(Callee, Vec<Arg>)> {
        let users: Vec<_> = self.frames.borrow().iter().map(|(user, _)| user.clone()).collect();
        if let Some(first) = users.iter().position(|user| user == name) {
            let error = Error::new(format!("the layer {name} uses itself: {} -> {name}", users[first..].join(" -> ")));
            return Err(error.help("a Loop repeats nodes; a layer hides any operation of its name"));
        }
        let layer = &self.layers[name];
        let fields: Vec<_> = layer.parameters.keys().map(String::as_str).collect();
        let usage = || format!("{name}({})", fields.join(", "));
        let mut parameters = Vec::new();
        let mut args = Vec::new();
        let mut options = HashMap::new();
        for ((field, parameter), given) in layer.parameters.iter().zip(self.arguments(name, list, &fields, &usage)?) {
            let is_input = parameter.form == Some(Form::Tensor);
            let given = given.or(parameter.detail.filter(|_| !is_input)).ok_or_else(|| {
                Error::new(format!("{name} needs the field `{field}`")).help(format!("its fields are {}", usage()))
            })?;
            let Some(form) = parameter.form else {
                options.insert(field.clone(), self.option(given));
                continue;
            };
            let shape = parameter.detail.filter(|_| is_input).map(|shape| self.pattern(shape)).transpose()?;
            parameters.push((field.clone(), shape.flatten()));
            args.push(Arg::Value(form, self.value(given, form)?));
        }
        self.frames.borrow_mut().push((name.into(), options));
        let body = Body { nodes: self.nodes(&layer.nodes)?, outputs: layer.outputs.clone() };
        self.frames.borrow_mut().pop();
        Ok((Callee::Layer(Instance { layer: name.into(), parameters, body }), args))
    }

    /// Reads a shape such as `[None, "n", 3]`, or `None` for any shape.
    fn pattern(&self, part: &'a RawValue) -> Result<Option<Vec<Option<crate::size::Size>>>> {
        let wrong = || Error::new(r#"expected a shape, such as [None, "n", 3]"#).at(&self.locate(part));
        let size = |item: Value| match item {
            Value::None => Ok(None),
            _ => item.to_size().map(Some).map_err(|_| wrong()),
        };
        match self.value(part, Form::Size)? {
            Value::None => Ok(None),
            Value::List(items) => items.into_iter().map(size).collect::<Result<_>>().map(Some),
            _ => Err(wrong()),
        }
    }
}
