//! Applies a list of nodes, each after those that it reads.

use std::collections::HashMap;

use super::node::{Arg, Body, Callee, Instance, Node};
use crate::error::{Error, Location, Result, suggest};
use crate::graph::compose::{bind_sizes, substitute};
use crate::graph::ops::is_optimiser;
use crate::graph::param::{Form, Value};
use crate::graph::region::escaped;
use crate::graph::tensor::TensorId;
use crate::graph::{Graph, Op, Tensor};
use crate::size::{Shape, Size};

/// What each name of a size stands for.
type Sizes = HashMap<String, Size>;

/// A list of nodes and the scope of their names.
pub(super) struct Block<'a> {
    nodes: &'a [Node],
    sizes: &'a Sizes,
    around: Around<'a>,
    /// For each name, its node.
    names: HashMap<&'a str, usize>,
    /// What each name stands for, of the nodes applied so far. `h.w` is the node `w` of the layer `h`.
    values: HashMap<String, Value>,
}

/// What a block is the nodes of.
pub(super) enum Around<'a> {
    File,
    /// A body, which can read the names of the block around it unless it has them too.
    Body(&'a Block<'a>),
    /// A layer, with its inputs and the sizes of the file.
    Layer(HashMap<String, Value>, &'a Sizes),
}

impl<'a> Block<'a> {
    /// Applies `nodes` to `g`.
    pub fn run(g: &Graph, nodes: &'a [Node], sizes: &'a Sizes, around: Around<'a>) -> Result<Block<'a>> {
        let values = if let Around::Layer(inputs, _) = &around { inputs.clone() } else { HashMap::new() };
        let mut names = HashMap::new();
        for (index, node) in nodes.iter().enumerate() {
            for name in &node.names {
                let help = match names.insert(name.as_str(), index) {
                    Some(first) => format!("rename one; the other is on line {}", nodes[first].location.line),
                    None if values.contains_key(name) => "rename it; the other is an input of the layer".into(),
                    None => continue,
                };
                return Err(Error::new(format!("two nodes are called {name:?}")).help(help).at(&node.location));
            }
        }
        let mut block = Block { nodes, sizes, around, names, values };
        for index in block.order()? {
            block.apply(g, &nodes[index])?;
        }
        Ok(block)
    }

    /// This block, and those around it whose names it can read.
    fn scopes(&self) -> impl Iterator<Item = &Block<'a>> {
        std::iter::successors(
            Some(self),
            |block| if let Around::Body(outer) = block.around { Some(outer) } else { None },
        )
    }

    /// What `name` stands for: a tensor, or whatever was given for an input of a layer.
    fn value(&self, name: &str, user: &Location) -> Result<Value> {
        for block in self.scopes() {
            if let Some(value) = block.values.get(name) {
                return Ok(value.clone());
            }
            if let Some(&index) = block.names.get(name) {
                let message = format!("{name:?} is not a tensor: {} has no result", block.nodes[index].title());
                return Err(Error::new(message).at(user));
            }
        }
        let known =
            self.scopes().flat_map(|block| block.names.keys().copied().chain(block.values.keys().map(String::as_str)));
        let in_layer = self.scopes().any(|block| matches!(block.around, Around::Layer(..)));
        let help = suggest(name, known).or(in_layer.then(|| "a layer reads only its inputs and its own nodes".into()));
        let unknown = Error { help, ..Error::new(format!("there is no node called {name:?}")) };
        Err(self.scopes().find_map(|block| block.hidden(name)).unwrap_or(unknown).at(user))
    }

    pub fn tensor(&self, name: &str, user: &Location) -> Result<TensorId> {
        let value = self.value(name, user)?;
        let Value::Tensor(id) = value else {
            let error = |error: Error| Error::new(format!("{name:?} {}", error.message)).at(user);
            return value.is_not("a tensor").map_err(error);
        };
        Ok(id)
    }

    /// The mistake of reading `name`, if it is in the body of one of the nodes.
    fn hidden(&self, name: &str) -> Option<Error> {
        self.nodes.iter().find_map(|owner| {
            let inner = owner.tree().into_iter().skip(1).find(|node| node.names.iter().any(|own| own == name))?;
            Some(escaped(&format!("{name:?}"), owner.title(), inner.location.line))
        })
    }

    /// The nodes of this block that node `index` reads, last first.
    fn inputs(&self, index: usize) -> Vec<usize> {
        let node = |name: &str| {
            let owners = name.match_indices('.').filter_map(|(dot, _)| self.names.get(&name[..dot]));
            let mut layers = owners.filter(|&&owner| matches!(self.nodes[owner].callee, Callee::Layer(_)));
            self.names.get(name).or_else(|| layers.next()).copied()
        };
        self.nodes[index].reads().into_iter().rev().filter_map(node).collect()
    }

    /// The nodes in the file's order, except that each comes after those that it reads. Optimisers come last, since they
    /// train what has no other update.
    fn order(&self) -> Result<Vec<usize>> {
        let mut entered = vec![false; self.nodes.len()];
        let mut done = vec![false; self.nodes.len()];
        let mut order = Vec::new();
        let mut roots: Vec<_> = (0..self.nodes.len()).rev().collect();
        roots.sort_by_key(|&index| !matches!(self.nodes[index].callee, Callee::Op(op) if is_optimiser(op)));
        // The nodes being visited, each with the inputs that it still waits for.
        let mut path: Vec<(usize, Vec<usize>)> = Vec::new();
        loop {
            match path.last_mut().map_or(&mut roots, |(_, waiting)| waiting).pop() {
                Some(next) if done[next] => {}
                Some(next) if entered[next] => {
                    return Err(self.cycle(path.iter().map(|(index, _)| *index).skip_while(|index| *index != next)));
                }
                Some(next) => {
                    entered[next] = true;
                    path.push((next, self.inputs(next)));
                }
                None => {
                    let Some((finished, _)) = path.pop() else { return Ok(order) };
                    done[finished] = true;
                    order.push(finished);
                }
            }
        }
    }

    fn cycle(&self, members: impl Iterator<Item = usize>) -> Error {
        const SHOWN: usize = 8;
        let members: Vec<_> = members.map(|index| &self.nodes[index]).collect();
        let mut names: Vec<_> = members.iter().take(SHOWN).map(|node| format!("{:?}", node.names[0])).collect();
        if members.len() > SHOWN {
            names.push("...".into());
        }
        Error::new(format!("the nodes form a cycle: {} -> {}", names.join(" -> "), names[0]))
            .help(
                "a node cannot read its own result; Carry and Next bring a value to the next iteration of a Loop, and \
                   Variable and Update to the next run",
            )
            .at(&members[0].location)
    }

    /// Applies the nodes of `body`, which is a field of `owner`, as a region.
    fn region(&self, g: &Graph, op: &'static Op, body: &Body, owner: &Location) -> Result<Value> {
        let region = g.open_region(op);
        let block = Block::run(g, &body.nodes, self.sizes, Around::Body(self))?;
        let result = |name: &String| {
            if !block.names.contains_key(name.as_str()) {
                let help = suggest(name, block.names.keys().copied())
                    .unwrap_or_else(|| "its results are those of its nodes that have the same names".into());
                let error = Error::new(format!("the body of this {} has no node called {name:?}", op.name));
                return Err(error.help(help).at(owner));
            }
            Ok(Tensor { graph: g, id: block.tensor(name, owner)? })
        };
        g.close_region(&body.outputs.iter().map(result).collect::<Result<Vec<_>>>()?);
        Ok(Value::Region(region))
    }

    /// A field of `node`, with tensors and sizes in place of their names.
    fn resolve(&self, node: &Node, form: Form, value: &Value) -> Result<Value> {
        let mut value = value.clone();
        // The names in a formula join the map of its tensors or of its sizes. A node hides a size.
        if let Value::Map(map) = &mut value {
            for name in node.implied() {
                let is_node = self.scopes().any(|block| block.values.contains_key(name));
                match form {
                    Form::Tensor if is_node => map.insert(name.into(), Value::Text(name.into())),
                    Form::Size if !is_node && self.sizes.contains_key(name) => {
                        map.insert(name.into(), Value::Size(Size::symbol(name)))
                    }
                    _ => None,
                };
            }
        }
        value.map_leaves(&mut |leaf| match (form, leaf) {
            (Form::Tensor, Value::Text(name)) => self.value(name, &node.location),
            (_, Value::Size(size)) => {
                size_in(self.sizes, size).map(Value::Size).map_err(|error| error.at(&node.location))
            }
            _ => Ok(leaf.clone()),
        })
    }

    fn apply(&mut self, g: &Graph, node: &Node) -> Result<()> {
        let Node { names, callee, args, location } = node;
        let args = args.iter().map(|arg| match (arg, callee) {
            (Arg::Value(form, value), _) => self.resolve(node, *form, value),
            (Arg::Body(body), Callee::Op(op)) => self.region(g, op, body, location),
            (Arg::Body(_), Callee::Layer(_)) => Err(Error::internal("a layer takes no body")),
        });
        let args = args.collect::<Result<_>>()?;
        let results = match callee {
            Callee::Layer(instance) => self.instantiate(g, node, instance, args)?,
            Callee::Op(op) => {
                let results = g.apply(op, args, Some(location.clone()));
                g.check()?;
                let state = &mut *g.state.borrow_mut();
                if let Some(origin) = state.core.interface.origins.last_mut() {
                    origin.name = names.first().map(|name| format!("{}{name}", state.prefix));
                }
                results.iter().map(|result| result.id).collect()
            }
        };
        // An operation with no result may still have a name, for messages.
        if names.len() != results.len() && (names.len(), results.len()) != (1, 0) {
            let message = format!("{} has {} result(s) here, but {} name(s)", node.title(), results.len(), names.len());
            return Err(Error::new(message).help(r#"name each, as in ["a", "b"]: Chunk("x", -1, 2)"#).at(location));
        }
        for (id, name) in results.into_iter().zip(names) {
            self.values.insert(name.clone(), Value::Tensor(Tensor { graph: g, id }.named(name).id));
        }
        Ok(())
    }

    /// Applies the nodes of a layer, with the first name of `node` as their prefix.
    fn instantiate(&mut self, g: &Graph, node: &Node, it: &Instance, args: Vec<Value>) -> Result<Vec<TensorId>> {
        let name = node.names.first().map_or("", String::as_str);
        let location = &node.location;
        let field = |field: &str, error: Error| {
            Error { message: format!("the field `{field}` of {} {}", it.layer, error.message), ..error }.at(location)
        };
        let mut inputs = HashMap::new();
        let mut own = Sizes::new();
        let mut shaped = Vec::new();
        for (((parameter, pattern), arg), value) in it.parameters.iter().zip(&node.args).zip(args) {
            match (arg, pattern, &value) {
                (Arg::Value(Form::Size, _), ..) => {
                    own.insert(parameter.clone(), value.to_size().map_err(|error| field(parameter, error))?);
                }
                (_, None, _) => _ = inputs.insert(parameter.clone(), value),
                (_, Some(pattern), &Value::Tensor(id)) => {
                    let tensor = Tensor { graph: g, id };
                    if tensor.rank() != pattern.len() {
                        let error = Error::new(format!("must have {} axes, but is {tensor:?}", pattern.len()));
                        return Err(field(parameter, error));
                    }
                    let wanted: Shape = pattern.iter().map(|size| size.clone().unwrap_or_default()).collect();
                    shaped.push((parameter, pattern, wanted, tensor));
                }
                _ => return value.is_not("a tensor").map_err(|error| field(parameter, error)),
            }
        }
        bind_sizes(&mut own, shaped.iter().map(|(_, _, wanted, tensor)| (wanted, tensor.extents())));
        let outermost = self
            .scopes()
            .last()
            .map(|block| if let Around::Layer(_, sizes) = block.around { sizes } else { block.sizes });
        let of_file = outermost.unwrap_or(self.sizes);
        let sizes: Sizes = of_file.clone().into_iter().chain(own).collect();
        for (parameter, pattern, _, tensor) in shaped {
            let size =
                |(wanted, actual): (&Option<Size>, Size)| wanted.as_ref().map_or(Ok(actual), |it| size_in(&sizes, it));
            let shape = pattern.iter().zip(tensor.extents().to_vec()).map(size).collect::<Result<Vec<_>>>();
            let fitted =
                g.fit_shape(tensor, &shape.map_err(|error| error.at(location))?.into(), parameter, location)?;
            inputs.insert(parameter.clone(), Value::Tensor(fitted.id));
        }

        let inside = g.layer(name, || Block::run(g, &it.body.nodes, &sizes, Around::Layer(inputs, of_file)));
        let inside = inside.map_err(|error| Error {
            message: format!("in {} {name:?} on line {}: {}", it.layer, location.line, error.message),
            ..error
        })?;
        let results = it.body.outputs.iter().map(|output| inside.tensor(output, location)).collect();
        for (member, value) in inside.values {
            let member = format!("{name}.{member}");
            if !self.names.contains_key(member.as_str()) {
                self.values.insert(member, value);
            }
        }
        results
    }
}

/// `size`, whose names must be among `sizes`, in terms of the graph's. Any other name is likely a slip.
fn size_in(sizes: &Sizes, size: &Size) -> Result<Size> {
    let Some(name) = size.symbols().into_iter().find(|name| !sizes.contains_key(&**name)) else {
        return Ok(substitute(size, sizes));
    };
    let help = suggest(&name, sizes.keys().map(String::as_str));
    let help = help.unwrap_or_else(|| format!("declare it, as in `sizes: {{{name:?}: 64}}`"));
    Err(Error::new(format!("there is no size called {name:?}")).help(help))
}
