//! The CUDA source that symfuse's kernels are made from: Tera skeletons, and the prelude that they are compiled after.
//!
//! A translation unit is [`TYPES`], [`INTRINSICS`] and [`HELPERS`], then any number of kernels. The emulated device
//! puts [`EMULATOR`] and [`EMULATED`] in the place of [`INTRINSICS`].

/// The dtypes, and the `HELPER` qualifier.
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

/// The `cp.async`, `mbarrier` and `mma.sync` of `sm_80` in portable C++. It follows [`HELPERS`].
pub const EMULATED_TENSOR_CORES: &str = include_str!("emulated_tensor_cores.h");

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
    "attention/mma_sync",
    "attention/score_position",
    "attention/simt",
    "attention/tensor_core",
    "attention/wgmma",
    "common/async_copy",
    "common/bf16x6",
    "common/bytes",
    "common/cluster",
    "common/decode",
    "common/decode_run",
    "common/fetch_run",
    "common/locate_run",
    "common/matrix_start",
    "common/mma_sync",
    "common/monoid",
    "common/tma",
    "common/wgmma",
    "convolution/direct",
    "convolution/few_windows",
    "convolution/retry",
    "custom/kernel",
    "custom/sample",
    "custom/signature",
    "elementwise/blocked_gather",
    "elementwise/map",
    "elementwise/stencil",
    "elementwise/transpose",
    "fft/stockham",
    "horizontal/multi_tensor_apply",
    "horizontal/side_by_side",
    "kernel",
    "linalg/check_pivots",
    "linalg/factor_panel",
    "linalg/householder",
    "linalg/jacobi",
    "linalg/permutation",
    "linalg/trailing_update",
    "linalg/trsm",
    "loops/base",
    "loops/recurrent",
    "loops/thread",
    "matmul/decoding_gemv",
    "matmul/decoding_producer",
    "matmul/gemv",
    "matmul/gemv_prologue",
    "matmul/left_fragments",
    "matmul/mma_sync",
    "matmul/operand_sum",
    "matmul/scaled_stage",
    "matmul/simt",
    "matmul/tensor_core",
    "matmul/warp_sums",
    "matmul/wgmma",
    "reduce/base",
    "reduce/column",
    "reduce/passes",
    "reduce/row",
    "reduce/row_and_column",
    "scan/block_scan",
    "scan/clear_descriptors",
    "scan/look_back",
    "scan/single_pass",
    "scan/tile_descriptor",
    "scatter/assign",
    "scatter/atomic",
    "scatter/chunk_totals",
    "scatter/merge_partials",
    "scatter/privatised",
    "scatter/row_loop",
    "scatter/run_reduction",
    "scatter/segment_offsets",
    "scatter/segmented",
    "sort/bitonic",
    "sort/bitonic_entry",
    "sort/float_keys",
    "sort/input",
    "sort/output",
    "sort/own_part",
    "sort/radix_histogram",
    "sort/radix_scatter",
    "sort/radix_select",
    "sort/unpack",
);

#[cfg(test)]
mod tests {
    use super::*;

    /// The arithmetic in a slot may call any helper, wherever the slot is.
    #[test]
    fn no_variable_of_a_skeleton_hides_a_helper() {
        let declarations = [INTRINSICS, HELPERS].into_iter().flat_map(|text| text.split("HELPER ").skip(1));
        let names = Vec::from_iter(declarations.filter_map(|rest| rest.split('(').next()?.rsplit(' ').next()));
        assert!(names.contains(&"widen"));
        for (skeleton, text) in SKELETONS {
            for name in &names {
                assert!(!text.contains(&format!(" {name} = ")), "{skeleton} has a variable called {name}");
            }
        }
    }
}
