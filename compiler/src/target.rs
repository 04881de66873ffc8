//! The GPU that a plan is made for.

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// What the compiler knows of a GPU. Every choice of kernel is made from this and from sizes.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Target {
    /// The compute capability, as 90 for `sm_90`.
    pub arch: u32,
    /// The number of multiprocessors.
    pub multiprocessors: u32,
    /// The most threads that one multiprocessor holds.
    pub threads_per_multiprocessor: u32,
    /// The most shared memory that one block may have, in bytes.
    pub shared_bytes: u32,
    /// The size of the L2 cache in bytes.
    pub cache_bytes: u64,
    /// Bytes a second to or from device memory.
    pub bandwidth: f64,
    /// `f32` operations a second outside the tensor cores. A multiply-add counts 2.
    pub flops: f64,
    /// Whether cuBLASLt may be called.
    pub cublaslt: bool,
    /// Whether cuDNN may be called.
    pub cudnn: bool,
    /// Whether floats may be added with atomics, whose order varies from run to run.
    #[doc(hidden)]
    pub float_atomics: bool,
    /// Whether cuSOLVER and cuBLAS may be called.
    pub cusolver: bool,
    /// Whether products of `f32` may be computed in TF32.
    pub tf32: bool,
}

impl Target {
    /// A typical card of the architecture `arch`, such as 90, with NVIDIA's libraries installed.
    pub fn typical(arch: u32) -> Result<Target> {
        let (multiprocessors, threads_per_multiprocessor, shared_kib, bandwidth, flops) = match arch {
            75 => (40, 1024, 64, 0.3e12, 8e12),
            80 => (108, 2048, 163, 1.8e12, 19e12),
            86..=89 => (82, 1536, 99, 0.9e12, 35e12),
            90 => (132, 2048, 227, 3.0e12, 67e12),
            100..=110 => (148, 2048, 227, 7.0e12, 75e12),
            120..=129 => (170, 1536, 99, 1.6e12, 100e12),
            _ => {
                let help = "use sm_75, sm_80, sm_86, sm_89, sm_90, sm_100 or sm_120";
                return Err(Error::new(format!("sm_{arch} is not a supported architecture")).help(help));
            }
        };
        let (shared_bytes, cache_bytes) = (shared_kib * 1024, if matches!(arch, 75 | 86) { 4 << 20 } else { 48 << 20 });
        Ok(Target {
            arch,
            multiprocessors,
            threads_per_multiprocessor,
            shared_bytes,
            cache_bytes,
            bandwidth,
            flops,
            cublaslt: true,
            cudnn: true,
            float_atomics: true,
            cusolver: true,
            tf32: arch >= 80,
        })
    }

    /// The GPU that the `emulated` device stands in for: no libraries, clusters or tensor cores, and so few
    /// multiprocessors that small tensors reach the same kernels as large ones do on a real card.
    #[doc(hidden)]
    pub fn emulated() -> Target {
        Target {
            arch: 75,
            multiprocessors: 4,
            threads_per_multiprocessor: 1024,
            shared_bytes: 48 * 1024,
            cache_bytes: 96 * 1024,
            bandwidth: 0.3e12,
            flops: 8e12,
            cublaslt: false,
            cudnn: false,
            float_atomics: true,
            cusolver: false,
            tf32: false,
        }
    }

    /// The GPU that `emulated` stands in for when it is asked for the kernels of `sm_80`.
    #[doc(hidden)]
    pub fn emulated_with_tensor_cores() -> Target {
        Target { arch: 80, shared_bytes: 99 * 1024, tf32: true, ..Target::emulated() }
    }

    /// The most blocks that can share their shared memory.
    pub(crate) fn largest_cluster(&self) -> u32 {
        if (90..120).contains(&self.arch) { 8 } else { 1 }
    }

    /// The peak of the tensor cores, for halves summed in `f32`. Where an architecture's cards differ, it is the best's.
    pub(crate) fn tensor_flops(&self) -> f64 {
        self.flops
            * match self.arch {
                75 => 8.0,
                80 | 90 => 16.0,
                100..=110 => 32.0,
                _ => 4.0,
            }
    }

    /// The peak in `f64`, for which only `libraries` use the tensor cores.
    pub(crate) fn double_flops(&self, libraries: bool) -> f64 {
        self.flops
            / match self.arch {
                80 | 90 if libraries => 1.0,
                80 | 90 | 100 => 2.0,
                75 => 32.0,
                _ => 64.0,
            }
    }

    /// How many threads the whole GPU holds at once.
    pub(crate) fn threads(&self) -> u64 {
        u64::from(self.multiprocessors) * u64::from(self.threads_per_multiprocessor)
    }
}
