//! The CUDA source that symfuse's kernels are made from: Tera skeletons, and the prelude that they are compiled after.
//!
//! A translation unit is [`TYPES`], [`INTRINSICS`] and [`HELPERS`], then any number of kernels. The emulated device
//! puts [`EMULATOR`] and [`EMULATED`] in the place of [`INTRINSICS`].

/// The element types, and the `HELPER` qualifier.
pub const TYPES: &str = include_str!("types.cuh");

/// The helpers that need inline PTX.
pub const INTRINSICS: &str = include_str!("intrinsics.cuh");

/// CUDA in portable C++, for the emulated device.
pub const EMULATOR: &str = include_str!("emulator.h");

/// The parts of CUDA that only the user's own kernels need, for the emulated device.
pub const EMULATOR_EXTRAS: &str = include_str!("emulator_extras.h");

/// The types that the user's own kernels may take, and what tells the runtime their parameters.
pub const USERS: &str = include_str!("users.cuh");

/// The helpers of [`INTRINSICS`] in portable C++.
pub const EMULATED: &str = include_str!("emulated.h");

/// The copies, barriers and tensor cores of `sm_80` in portable C++. It follows [`HELPERS`].
pub const EMULATED_TILES: &str = include_str!("emulated_tiles.h");

/// The helpers that are portable.
pub const HELPERS: &str = include_str!("helpers.cuh");

/// The prelude for a GPU.
pub fn prelude() -> String {
    [TYPES, INTRINSICS, HELPERS].join("\n")
}

/// The prelude for a GPU of a unit that has all of CUDA. No name of the user's can clash with a helper's there.
pub fn users_prelude() -> String {
    [TYPES, "namespace symfuse {", INTRINSICS, HELPERS, "}", USERS].join("\n")
}

macro_rules! files {
    ($($name:literal,)*) => {
        &[$(($name, include_str!(concat!($name, ".cu.tera")))),*]
    };
}

/// The Tera templates, by name.
///
/// Helpers that only some kernels need are templates too. A kernel includes them in its `helpers` block, and they have
/// an include guard, since kernels share translation units.
#[rustfmt::skip]
pub const SKELETONS: &[(&str, &str)] = files!(
    "attention/block_mask",
    "attention/combine",
    "attention/simt",
    "attention/tensor_core",
    "common/async_copy",
    "common/cluster",
    "common/mma_sync",
    "common/wgmma",
    "custom/kernel",
    "custom/sample",
    "elementwise/blocked_gather",
    "elementwise/map",
    "elementwise/multi_tensor_apply",
    "elementwise/stencil",
    "elementwise/transpose",
    "horizontal",
    "kernel",
    "linalg/eliminate",
    "linalg/factor",
    "linalg/matrices",
    "linalg/permutation",
    "linalg/pivots",
    "linalg/substitute",
    "matmul/gemv",
    "matmul/simt",
    "matmul/tensor_core",
    "reduce/base",
    "reduce/column",
    "reduce/passes",
    "reduce/row",
    "reduce/row_and_column",
    "scan/clear",
    "scan/look_back",
    "scan/prefix",
    "scatter/assign",
    "scatter/atomic",
    "scatter/grouped",
    "scatter/merge",
    "scatter/private",
    "scatter/starts",
    "scatter/walk",
    "sort/count",
    "sort/keyed",
    "sort/move",
    "sort/network",
    "sort/select",
    "sort/unpack",
);

#[cfg(test)]
mod tests {
    use super::*;

    /// The arithmetic in a hole may call any helper, wherever the hole is.
    #[test]
    fn no_variable_of_a_skeleton_hides_a_helper() {
        let declarations = [INTRINSICS, HELPERS].into_iter().flat_map(|text| text.split("HELPER ").skip(1));
        let names = Vec::from_iter(declarations.filter_map(|rest| rest.split('(').next()?.rsplit(' ').next()));
        assert!(names.contains(&"widen"));
        for (name, (skeleton, text)) in names.iter().flat_map(|name| SKELETONS.iter().map(move |it| (name, it))) {
            assert!(!text.contains(&format!(" {name} = ")), "{skeleton} has a variable called {name}");
        }
    }
}
