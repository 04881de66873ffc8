//! The ranks of a program, arranged along named axes.

use std::fmt;

use indexmap::IndexMap;

use crate::error::{Error, Result, printable};

/// The number of ranks along each named axis. Ranks count along the last axis first, so that one has the neighbours.
///
/// ```
/// # use symfuse_compiler::mesh::Mesh;
/// let mesh = Mesh::from([("data", 2), ("model", 3)]);
/// assert_eq!((mesh.position(4, "data"), mesh.position(4, "model")), (1, 1));
/// assert_eq!(mesh.group(4, "data"), [1, 4]);
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(transparent)]
pub struct Mesh(IndexMap<String, usize>);

impl Mesh {
    /// The axis along which [`Options::data_parallel`](crate::options::Options::data_parallel) divides a batch.
    pub const DATA: &str = "data";

    /// The name and extent of each axis.
    pub fn axes(&self) -> impl Iterator<Item = (&str, usize)> {
        self.0.iter().map(|(name, &extent)| (name.as_str(), extent))
    }

    /// The number of ranks in all.
    pub fn ranks(&self) -> usize {
        self.0.values().copied().fold(1, usize::saturating_mul)
    }

    /// The number of ranks along `axis`, which is 1 if there is no such axis.
    pub fn extent(&self, axis: &str) -> usize {
        self.0.get(axis).copied().unwrap_or(1)
    }

    /// Where `rank` lies along `axis`.
    pub fn position(&self, rank: usize, axis: &str) -> usize {
        rank / self.stride(axis) % self.extent(axis).max(1)
    }

    /// The ranks that differ from `rank` only along `axis`, in order.
    pub fn group(&self, rank: usize, axis: &str) -> Vec<usize> {
        let first = rank - self.position(rank, axis) * self.stride(axis);
        (0..self.extent(axis)).map(|position| first + position * self.stride(axis)).collect()
    }

    fn stride(&self, axis: &str) -> usize {
        self.axes().skip_while(|(name, _)| *name != axis).skip(1).map(|(_, extent)| extent.max(1)).product()
    }

    /// A mesh of `ranks` with all of `axes`. One that this mesh lacks comes first, and takes the ranks that are left.
    pub(crate) fn completed(&self, axes: &[&str], ranks: usize) -> Result<Mesh> {
        let open = Vec::from_iter(axes.iter().filter(|axis| !self.0.contains_key(**axis)));
        let left = ranks.checked_div(self.ranks()).filter(|left| left * self.ranks() == ranks);
        match (left, open.len()) {
            (Some(left @ 1), _) | (Some(left), 1) => {
                Ok(open.into_iter().map(|axis| (*axis, left)).chain(self.axes()).collect())
            }
            (Some(_), 0) if self.0.is_empty() => Err(Error::new(format!("the graph has no work for {ranks} ranks"))
                .help("give it collectives, or divide its batches with `Options::data_parallel` or `--batch`")),
            (None, _) | (_, 0) => Err(Error::new(format!("the mesh {self} does not fit {ranks} ranks"))
                .help("its extents must multiply to that")),
            _ => Err(Error::new(format!("the {ranks} ranks could lie along any of the axes {open:?}"))
                .help("give all but one an extent, in `Options::mesh` or as `--mesh NAME=N`")),
        }
    }
}

impl<S: Into<String>> FromIterator<(S, usize)> for Mesh {
    fn from_iter<I: IntoIterator<Item = (S, usize)>>(axes: I) -> Mesh {
        Mesh(axes.into_iter().map(|(name, extent)| (name.into(), extent)).collect())
    }
}

impl<const N: usize> From<[(&str, usize); N]> for Mesh {
    fn from(axes: [(&str, usize); N]) -> Mesh {
        axes.into_iter().collect()
    }
}

impl fmt::Display for Mesh {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let axes = Vec::from_iter(self.axes().map(|(name, extent)| format!("{} = {extent}", printable(name))));
        f.write_str(&axes.join(", "))
    }
}
