//! What a user may ask of the compiler.

use crate::mesh::Mesh;
use crate::size::Sizes;

/// Settings for compiling a graph. The default is right for most uses.
#[derive(Clone, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct Options {
    /// Sizes that will always have these values, which then become constants in the kernels.
    pub pinned: Sizes,
    /// Forbids the rewrites whose results may differ on overflow or on values that are not finite.
    pub strict: bool,
    /// Lets sums and products of floats be regrouped in their own dtype, as real numbers could be. A result may then
    /// overflow or lose accuracy where the written formula does not. `strict` overrides it.
    pub reassociate: bool,
    /// Makes a run fail at the first operation whose result holds a NaN. It undoes most fusion.
    pub check_nan: bool,
    /// Makes a run in which a `check_finite` fails leave every variable as it was. Updates then wait for all the checks.
    pub guard_updates: bool,
    /// Whether the graph is rewritten algebraically.
    pub rewrite: bool,
    /// Whether several operations may share a kernel.
    pub fuse: bool,
    /// Whether a value may take the memory of one that is no longer needed.
    pub reuse_memory: bool,
    /// Whether independent steps may run side by side.
    pub streams: bool,
    /// The newest architecture whose own kernels may be used, such as 80 to do without those of `sm_90`.
    /// With 80 or more, `emulated` runs the tensor-core kernels of `sm_80`, slowly.
    pub architecture: Option<u32>,
    /// Whether NVIDIA's libraries may be called where they are installed.
    pub libraries: bool,
    /// Whether every run must give the same bits. Otherwise a scatter may add floats in the order that they arrive.
    pub deterministic: bool,
    /// Lets products of `f32` use the tensor cores from `sm_80` on, which keep 11 bits of each operand.
    pub tf32: bool,
    /// How the ranks lie along the graph's mesh axes. One axis may be left out, and takes the ranks that are left.
    pub mesh: Mesh,
    /// The size that counts the rows of a batch, if each rank along the axis `data` is to be given its own share of them.
    /// Gradients are then averaged over those ranks, and each draws its own random numbers.
    pub data_parallel: Option<String>,
    /// Whether each of those ranks keeps and updates only its share of the optimisers' state.
    pub shard_state: bool,
    /// The gigabytes that a rank can send in a second. Only the estimates of `explain` depend on it.
    pub link_speed: u32,
}

impl Options {
    /// Whether all the ranks have the same variables, apart from shards.
    #[doc(hidden)]
    pub fn ranks_are_replicas(&self) -> bool {
        let ranks = self.mesh.ranks();
        ranks == 1 || (self.data_parallel.is_some() && self.mesh.extent(Mesh::DATA) == ranks)
    }
}

impl Default for Options {
    fn default() -> Options {
        Options {
            pinned: Sizes::new(),
            strict: false,
            reassociate: false,
            check_nan: false,
            guard_updates: false,
            rewrite: true,
            fuse: true,
            reuse_memory: true,
            streams: true,
            architecture: None,
            libraries: true,
            deterministic: false,
            tf32: false,
            mesh: Mesh::default(),
            data_parallel: None,
            shard_state: false,
            link_speed: 300,
        }
    }
}

impl Options {
    /// The options that are compiled with. Copies of a variable on several ranks stay equal only if each adds in one order.
    #[doc(hidden)]
    pub fn on_mesh(&self, mesh: Mesh) -> Options {
        Options { deterministic: self.deterministic || mesh.ranks() > 1, mesh, ..self.clone() }
    }
}
