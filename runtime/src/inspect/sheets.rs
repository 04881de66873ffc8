//! A graph cut into sheets of a few dozen nodes, each laid out by itself.
//!
//! One drawing of thousands of nodes would be slow to make and no use to read. What a sheet reads from another is
//! repeated on it, as a stub.

use std::collections::{BTreeSet, HashMap};

use dagre::graph::{Graph, GraphOptions};
use dagre::{EdgeLabel, LayoutOptions, NodeLabel};
use rayon::prelude::*;
use serde::Serialize;
use symfuse_compiler::{Diagram, Vertex, VertexClass};
use unicode_width::UnicodeWidthStr;

/// The most nodes on a sheet, without its stubs.
const NODES: usize = 48;
/// The most arguments of one node that are drawn. A gradient has one for each parameter of a model.
const ARGUMENTS: usize = 8;
/// The most characters in a line of a box, and the pixels that the page's style gives each character and each line.
const CHARACTERS: usize = 26;
const CHARACTER_WIDTH: f64 = 6.7;
const LINE_HEIGHT: f64 = 14.0;

#[derive(Serialize)]
pub(super) struct Sheet {
    boxes: Vec<Placed>,
    /// Each group, with the corner and the size of its frame.
    frames: Vec<(usize, [i32; 4])>,
    /// The positions of two boxes, and the route from the first to the second.
    edges: Vec<(usize, usize, Vec<[i32; 2]>)>,
}

#[derive(Serialize)]
struct Placed {
    node: usize,
    /// The group that computes it here.
    group: Option<usize>,
    /// Whether it is computed on another sheet.
    stub: bool,
    lines: Vec<String>,
    /// Its corner and its size.
    place: [i32; 4],
}

/// A node, and the group that computes it. One that is inlined is in every group that reads it.
type Item = (usize, Option<usize>);

/// The sheets of the graph as it was written, in the order of its nodes.
pub(super) fn written(diagram: &Diagram) -> Vec<Sheet> {
    let vertices = &diagram.written;
    let items = (0..vertices.len()).filter(|&node| !is_leaf(&vertices[node])).map(|node| vec![(node, None)]);
    lay_out(vertices, items)
}

/// The sheets of the fused graph, with its groups in the order that they first run.
pub(super) fn fused(diagram: &Diagram) -> Vec<Sheet> {
    let vertices = &diagram.rewritten;
    let mut seen = BTreeSet::new();
    let groups = diagram.steps.iter().flat_map(|step| step.fusions.iter().copied()).chain(0..diagram.fusions.len());
    let items = groups.filter(|&group| seen.insert(group)).map(|group| {
        let nodes = &diagram.fusions[group].nodes;
        let drawn =
            nodes.iter().filter(|&node| vertices[*node].class != VertexClass::Number || nodes.last() == Some(node));
        drawn.map(|&node| (node, Some(group))).collect()
    });
    lay_out(vertices, items)
}

/// Whether it is drawn only beside its readers.
fn is_leaf(vertex: &Vertex) -> bool {
    vertex.args.is_empty() && vertex.results.is_empty()
}

/// Fills sheets with `runs` of items, and splits only a run that no sheet can hold.
fn lay_out(vertices: &[Vertex], runs: impl Iterator<Item = Vec<Item>>) -> Vec<Sheet> {
    let mut sheets: Vec<Vec<Item>> = Vec::new();
    for run in runs {
        for part in run.chunks(run.len().div_ceil(run.len().div_ceil(2 * NODES).max(1)).max(1)) {
            match sheets.last_mut().filter(|sheet| sheet.len() + part.len() <= NODES) {
                Some(sheet) => sheet.extend(part),
                None => sheets.push(part.to_vec()),
            }
        }
    }
    sheets.par_iter().map(|items| sheet(vertices, items)).collect()
}

fn sheet(vertices: &[Vertex], items: &[Item]) -> Sheet {
    let boxed = |(node, group): Item, stub| Placed { node, group, stub, lines: lines(vertices, node), place: [0; 4] };
    let mut boxes: Vec<_> = items.iter().map(|&item| boxed(item, false)).collect();
    // A node is read from its reader's own group if it is there, and otherwise from wherever it is.
    let mut positions = HashMap::new();
    for (at, &(node, group)) in items.iter().enumerate() {
        positions.insert((node, group), at);
        positions.entry((node, None)).or_insert(at);
    }
    let mut edges = BTreeSet::new();
    for (to, &(node, group)) in items.iter().enumerate() {
        for &arg in
            vertices[node].args.iter().filter(|&&arg| vertices[arg].class != VertexClass::Number).take(ARGUMENTS)
        {
            let within = positions.get(&(arg, group)).copied();
            let from = within.unwrap_or_else(|| {
                *positions.entry((arg, None)).or_insert_with(|| {
                    boxes.push(boxed((arg, None), !vertices[arg].args.is_empty()));
                    boxes.len() - 1
                })
            });
            edges.insert((from, to));
        }
    }

    let groups: BTreeSet<_> = items.iter().filter_map(|(_, group)| *group).collect();
    let frame = |group: usize| format!("group {group}");
    let mut graph = Graph::with_options(GraphOptions { directed: true, multigraph: true, compound: true });
    groups.iter().for_each(|&group| _ = graph.set_node(frame(group), Some(NodeLabel::default())));
    for (at, Placed { group, lines, .. }) in boxes.iter().enumerate() {
        let longest = lines.iter().map(|line| line.width()).max().unwrap_or(0);
        let width = longest as f64 * CHARACTER_WIDTH + 16.0;
        let height = lines.len() as f64 * LINE_HEIGHT + 8.0;
        graph.set_node(at.to_string(), Some(NodeLabel { width, height, ..NodeLabel::default() }));
        group.iter().for_each(|&group| _ = graph.set_parent(&at.to_string(), Some(&frame(group))));
    }
    for (from, to) in &edges {
        graph.set_edge(from.to_string(), to.to_string(), Some(EdgeLabel::default()), None);
    }
    let spacing = LayoutOptions { nodesep: 14.0, edgesep: 8.0, ranksep: 16.0, ..LayoutOptions::default() };
    dagre::layout(&mut graph, Some(spacing));

    let place = |name: String| {
        let corner = |it: &NodeLabel| Some([it.x? - it.width / 2.0, it.y? - it.height / 2.0, it.width, it.height]);
        graph.node(&name).and_then(corner).unwrap_or_default().map(|pixels| pixels.round() as i32)
    };
    boxes.iter_mut().enumerate().for_each(|(at, it)| it.place = place(at.to_string()));
    let route = |(from, to): (usize, usize)| {
        let points = graph.edge(&from.to_string(), &to.to_string(), None).into_iter().flat_map(|edge| &edge.points);
        (from, to, points.map(|point| [point.x, point.y].map(|pixels| pixels.round() as i32)).collect())
    };
    let frames = groups.into_iter().map(|group| (group, place(frame(group)))).collect();
    Sheet { boxes, frames, edges: edges.into_iter().map(route).collect() }
}

/// What the box of `node` says. Numbers among its arguments are written in it rather than drawn.
fn lines(vertices: &[Vertex], node: usize) -> Vec<String> {
    let Vertex { label, tensor, args, results, within, .. } = &vertices[node];
    let number =
        |&arg: &usize| Some(vertices[arg].label.as_str()).filter(|_| vertices[arg].class == VertexClass::Number);
    let title = match args.iter().any(|arg| number(arg).is_some()) {
        true => format!("{label}({})", Vec::from_iter(args.iter().map(|arg| number(arg).unwrap_or("·"))).join(", ")),
        false => label.clone(),
    };
    let shortened = |line: &String| match line.chars().count() > CHARACTERS {
        true => line.chars().take(CHARACTERS - 1).chain(['…']).collect(),
        false => line.clone(),
    };
    let owner = within.map(|owner| format!("in {}", vertices[owner].label));
    [&title, tensor]
        .into_iter()
        .chain(results.first())
        .chain(&owner)
        .filter(|line| !line.is_empty())
        .map(shortened)
        .collect()
}
