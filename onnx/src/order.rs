//! Puts each node after those that it reads. The standard asks for that order, but tools that edit models may not keep it.

use std::collections::{HashMap, HashSet};

use symfuse_compiler::error::{Error, Result};

use crate::proto;

/// Sorts the nodes of the model's graph and functions. A file that is in order keeps its order.
pub fn sort(model: &mut proto::Model) -> Result<()> {
    if let Some(graph) = &mut model.graph {
        let order = order(&graph.nodes, sources(graph))?;
        rearrange(&mut graph.nodes, &order);
    }
    for function in &mut model.functions {
        let order = order(&function.nodes, function.inputs.iter().map(String::as_str).collect())?;
        rearrange(&mut function.nodes, &order);
    }
    Ok(())
}

fn rearrange(nodes: &mut Vec<proto::Node>, order: &[usize]) {
    *nodes = order.iter().map(|&at| std::mem::take(&mut nodes[at])).collect();
}

fn order<'a>(nodes: &'a [proto::Node], mut defined: HashSet<&'a str>) -> Result<Vec<usize>> {
    let mut makers = HashMap::new();
    for (at, node) in nodes.iter().enumerate() {
        for name in node.outputs.iter().filter(|name| !name.is_empty()) {
            if !defined.insert(name) {
                return Err(Error::new(format!("the model is malformed: two values are called {name:?}")));
            }
            makers.insert(name.as_str(), at);
        }
    }
    let mut entered = vec![false; nodes.len()];
    let mut done = vec![false; nodes.len()];
    let mut order = Vec::new();
    for root in 0..nodes.len() {
        // The nodes being visited, each with the names that it still waits for.
        let mut path = Vec::from_iter((!done[root]).then(|| (root, reads(&nodes[root]))));
        while let Some((at, waiting)) = path.last_mut() {
            entered[*at] = true;
            let Some(name) = waiting.pop() else {
                done[*at] = true;
                order.extend(path.pop().map(|(at, _)| at));
                continue;
            };
            match makers.get(name).filter(|&&maker| !done[maker]) {
                Some(&maker) if entered[maker] => {
                    return Err(Error::new(format!("the nodes form a cycle: {name:?} is computed from itself")));
                }
                Some(&maker) => path.push((maker, reads(&nodes[maker]))),
                None => {}
            }
        }
    }
    Ok(order)
}

/// The node's inputs, and the names that its subgraphs take from around them.
fn reads(node: &proto::Node) -> Vec<&str> {
    let mut names: Vec<_> = node.inputs.iter().map(String::as_str).collect();
    for graph in node.attributes.iter().filter_map(|attribute| attribute.graph.as_ref()) {
        let mut own = sources(graph);
        for inner in &graph.nodes {
            names.extend(reads(inner).into_iter().filter(|name| !own.contains(name)));
            own.extend(inner.outputs.iter().map(String::as_str));
        }
        names.extend(graph.outputs.iter().map(|output| output.name.as_str()).filter(|name| !own.contains(name)));
    }
    names
}

fn sources(graph: &proto::Graph) -> HashSet<&str> {
    let stored = graph.initializers.iter().map(|tensor| tensor.name.as_str());
    graph.inputs.iter().map(|input| input.name.as_str()).chain(stored).collect()
}
