//! Watching values while a graph runs: prints, and checks that fail the run.

use std::fmt;

use super::{Builder, Core, Kind, NodeId};
use crate::dtype::DType;
use crate::error::{Result, quoted};
use crate::fault::Claim;
use crate::scalar::{Func, Reducer};
use crate::size::Shape;

/// What an output of a [`Core`] is for. Prints and checks are outputs so that every pass keeps them alive, and every
/// loop passes them out.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, serde::Serialize, serde::Deserialize)]
pub enum Output {
    /// The caller gets it under this name.
    Named(String),
    /// It is known by its position, as the results of a loop's body are.
    Positional,
    /// It is printed with this label.
    Print(String),
    /// It is the `I64` position at which a check fails, or -1. A loop around the check may add an axis.
    Check,
    /// It is the `I64` value of this size, which is known only once it has been computed. See [`Core::stages`].
    Size(String),
    /// As this output, whose last axis holds the parts of complex numbers.
    Complex(Box<Output>),
}

impl Output {
    /// Its name, if the caller gets it.
    pub fn name(&self) -> Option<&str> {
        if let Output::Named(name) = self.purpose() { Some(name) } else { None }
    }

    /// What it is for, whether or not it is complex.
    pub fn purpose(&self) -> &Output {
        if let Output::Complex(output) = self { output } else { self }
    }
}

impl fmt::Display for Output {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Output::Named(name) => write!(f, "output {}", quoted(name)),
            Output::Positional => write!(f, "result"),
            Output::Print(label) => write!(f, "print {}", quoted(label)),
            Output::Check => write!(f, "check"),
            Output::Size(name) => write!(f, "size {}", quoted(name)),
            Output::Complex(output) => output.fmt(f),
        }
    }
}

impl Builder<'_> {
    /// The row-major position of the first element of `flags` that is true, or -1, as [`Kind::Assert`] takes it.
    pub fn first_position(&mut self, flags: NodeId) -> Result<NodeId> {
        let shape = self[flags].ty.shape.clone();
        // Without a sign, -1 is greater than every position, and it is also the least of no elements.
        let none = self.fill(DType::U64, shape.clone(), -1)?;
        let positions = self.add(Kind::Iota(shape.flatten(&shape.indices()), shape.clone()), &[])?;
        let positions = self.cast(positions, DType::U64)?;
        let flagged = self.map(Func::Select, &[flags, positions, none])?;
        let first = self.reduce(Reducer::Min, flagged, 0..shape.len())?;
        self.cast(first, DType::I64)
    }
}

impl Core {
    /// The graph in which each variable keeps its value unless every check passes.
    pub fn with_guarded_updates(&self) -> Result<Core> {
        let mut core = self.clone();
        // The greatest position of any check, which is negative if they all pass.
        let mut worst = None;
        for &(_, check) in self.outputs.iter().filter(|(output, _)| *output == Output::Check) {
            let mut b = core.builder(self[check].origin);
            let own = b.reduce(Reducer::Max, check, 0..self[check].ty.shape.len())?;
            worst = Some(worst.map_or(Ok(own), |worst| b.map(Func::Max, &[worst, own]))?);
        }
        let Some(worst) = worst else { return Ok(core) };
        for (position, &(variable, new)) in self.updates.iter().enumerate() {
            let ty = &self[new].ty;
            let mut b = core.builder(self[new].origin);
            let zero = b.fill(DType::I64, Shape::default(), 0)?;
            let passed = b.map(Func::Lt, &[worst, zero])?;
            let passed = b.broadcast(passed, ty.shape.clone())?;
            let old = b.add(Kind::Source(variable, ty.clone()), &[])?;
            core.updates[position].1 = b.map(Func::Select, &[passed, new, old])?;
        }
        Ok(core)
    }

    /// The graph in which a run fails at the first operation whose result holds a NaN.
    pub fn with_nan_checks(&self) -> Result<Core> {
        let core = self.map_bodies(Core::with_nan_checks)?;
        // Only what leaves an operation is checked, since what stays inside may be NaN in a branch that is not taken.
        // A view is checked at the node that it reads.
        let mut is_checked = vec![false; core.nodes().len()];
        core.results().for_each(|result| is_checked[result.index()] = true);
        for id in core.ids().rev() {
            let node = &core[id];
            let passes_on = matches!(node.kind, Kind::View(_)) && std::mem::take(&mut is_checked[id.index()]);
            node.args.iter().for_each(|arg| is_checked[arg.index()] |= passes_on || core[*arg].origin != node.origin);
        }
        core.transform_by_id(|new, id, args| {
            let node = &core[id];
            let mut b = new.builder(node.origin);
            let value = b.add(node.kind.clone(), args)?;
            if !is_checked[id.index()] || !node.ty.dtype.is_float() || matches!(node.kind, Kind::Fill(..)) {
                return Ok(value);
            }
            let is_nan = b.map(Func::Ne, &[value, value])?;
            let position = b.first_position(is_nan)?;
            b.add(Kind::Assert(Claim::NotNan), &[value, position])
        })
    }
}
