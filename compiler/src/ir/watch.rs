//! Watching values while a graph runs: checks that fail the run, and outputs that are not the caller's.

use super::{Core, Kind, NodeId, OriginId, View};
use crate::dtype::DType;
use crate::error::Result;
use crate::fault::Claim;
use crate::scalar::{Func, Number, Reducer, Scalar};
use crate::size::Shape;

/// What an output that the caller never sees is for. As an output, it survives every stage and leaves every loop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Watch<'a> {
    /// It is printed with this label.
    Print(&'a str),
    /// It keeps a check alive.
    Check,
}

const PRINT: &str = "symfuse.print ";
const CHECK: &str = "symfuse.check";

impl Watch<'_> {
    /// What the output called `name` is for, unless it is the caller's.
    pub fn of(name: &str) -> Option<Watch<'_>> {
        name.strip_prefix(PRINT).map(Watch::Print).or((name == CHECK).then_some(Watch::Check))
    }
}

impl Core {
    /// Makes every run compute `node`.
    pub fn watch(&mut self, watch: Watch<'_>, node: NodeId) {
        let name = if let Watch::Print(label) = watch { format!("{PRINT}{label}") } else { CHECK.into() };
        self.outputs.push((name, node));
    }

    /// The row-major position of the first element of `flags` that is true, or -1, as [`Kind::Assert`] takes it.
    pub fn add_first_position(&mut self, flags: NodeId, origin: OriginId) -> Result<NodeId> {
        let shape = self[flags].ty.shape.clone();
        let mut add = |kind, args: &[NodeId]| self.add(kind, args, origin);
        // Without a sign, -1 is greater than every position, and it is also the least of no elements.
        let none = add(Kind::Fill(Scalar::new(DType::U64, Number::Int(-1)), shape.clone()), &[])?;
        let positions = add(Kind::Iota(shape.flatten(&shape.indices()), shape.clone()), &[])?;
        let positions = add(Kind::Map(Func::Cast(DType::U64)), &[positions])?;
        let mut first = add(Kind::Map(Func::Select), &[flags, positions, none])?;
        if shape != Shape::default() {
            first = add(Kind::Reduce(Reducer::Min, (0..shape.len()).collect()), &[first])?;
        }
        add(Kind::Map(Func::Cast(DType::I64)), &[first])
    }

    /// The graph in which each variable keeps its value unless every check passes.
    pub fn with_guarded_updates(&self) -> Result<Core> {
        let mut core = self.clone();
        // A check's value is negative if it passes. Each loop around it has added an axis.
        let mut worst = None;
        for (_, check) in self.outputs.iter().filter(|(name, _)| Watch::of(name) == Some(Watch::Check)) {
            let (axes, origin) = (Vec::from_iter(0..self[*check].ty.shape.len()), self[*check].origin);
            let own =
                if axes.is_empty() { *check } else { core.add(Kind::Reduce(Reducer::Max, axes), &[*check], origin)? };
            worst = Some(worst.map_or(Ok(own), |worst| core.add(Kind::Map(Func::Max), &[worst, own], origin))?);
        }
        let Some(worst) = worst else { return Ok(core) };
        for (at, &(variable, new)) in self.updates.iter().enumerate() {
            let (ty, origin) = (&self.interface[variable].ty, self[new].origin);
            let mut add = |kind, args: &[NodeId]| core.add(kind, args, origin);
            let zero = add(Kind::Fill(Scalar::new(DType::I64, Number::Int(0)), Shape::default()), &[])?;
            let passed = add(Kind::Map(Func::Lt), &[worst, zero])?;
            let passed = add(Kind::View(View::broadcast(&Shape::default(), ty.shape.clone())), &[passed])?;
            let old = add(Kind::Source(variable, ty.clone()), &[])?;
            core.updates[at].1 = add(Kind::Map(Func::Select), &[passed, new, old])?;
        }
        Ok(core)
    }

    /// The graph in which a run fails at the first operation whose result holds a NaN.
    pub fn with_nan_checks(&self) -> Result<Core> {
        let core = self.map_bodies(Core::with_nan_checks)?;
        // What stays inside an operation may be NaN in a branch that is not taken. A view is checked where it reads.
        let mut leaves = vec![false; core.nodes().len()];
        core.results().for_each(|result| leaves[result.index()] = true);
        for id in core.ids().rev() {
            let node = &core[id];
            let passes_on = matches!(node.kind, Kind::View(_)) && std::mem::take(&mut leaves[id.index()]);
            node.args.iter().for_each(|arg| leaves[arg.index()] |= passes_on || core[*arg].origin != node.origin);
        }
        let mut leaves = leaves.into_iter();
        core.transform(|new, node, args| {
            let value = new.add(node.kind.clone(), args, node.origin)?;
            if leaves.next() != Some(true) || !node.ty.dtype.is_float() || matches!(node.kind, Kind::Fill(..)) {
                return Ok(value);
            }
            let is_nan = new.add(Kind::Map(Func::Ne), &[value, value], node.origin)?;
            let position = new.add_first_position(is_nan, node.origin)?;
            new.add(Kind::Assert(Claim::NotNan), &[value, position], node.origin)
        })
    }
}
