//! The GPU that a plan is made for.
//!
//! Hardware is data: a [`Target`] has one card's figures, and its [`Architecture`] says what cards of that compute
//! capability can do. Other code asks for a capability, and never tests the number.

use serde::{Deserialize, Serialize};

use crate::dtype::DType;
use crate::error::{Error, Result};

/// The threads of a warp.
pub const WARP: u32 = 32;

/// What the compiler knows of a GPU. Every choice of kernel is made from this, from the options and from sizes.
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
    /// The size of its memory in bytes.
    pub memory_bytes: u64,
    /// The size of the L2 cache in bytes.
    pub cache_bytes: u64,
    /// Bytes a second to or from device memory.
    pub bandwidth: f64,
    /// `f32` operations a second outside the tensor cores. A multiply-add counts 2.
    pub flops: f64,
    /// Whether cuBLASLt is installed.
    pub cublaslt: bool,
    /// Whether cuDNN is installed.
    pub cudnn: bool,
    /// Whether cuSOLVER and cuBLAS are installed.
    pub cusolver: bool,
    /// Whether cuFFT is installed.
    pub cufft: bool,
    /// Whether the tensor cores can multiply `f32` as TF32.
    pub tf32: bool,
}

/// What the cards of a range of compute capabilities have in common.
#[derive(Debug)]
#[doc(hidden)]
pub struct Architecture {
    /// The first compute capability of the range, and the last.
    range: [u32; 2],
    typical: Card,
    /// The instructions that generated kernels multiply with on the tensor cores, the preferred first.
    pub matrix_instructions: &'static [MatrixInstruction],
    /// The most blocks that can share their shared memory.
    pub largest_cluster: u32,
    /// The same for a kernel that needs more. Few clusters of that size fit the GPU at once.
    pub widest_cluster: u32,
    /// Whether a kernel may start before those that it follows have finished.
    pub has_dependent_launch: bool,
    /// What follows the number in the name that NVRTC builds for: `sm_90a` has `wgmma`, and `sm_90` does not.
    pub name_suffix: &'static str,
    /// The workspace that NVIDIA recommends for cuBLASLt, in bytes.
    pub cublaslt_workspace: u64,
    /// The multiply-adds of `f32` that a multiprocessor makes in a cycle.
    pub f32_lanes: u32,
    /// The peak of the tensor cores, for halves summed in `f32`, over that of `f32`. Where cards differ, it is the best's.
    pub tensor_core_ratio: f64,
    /// The peak of `f64` over that of `f32`.
    pub f64_ratio: f64,
    /// The same for NVIDIA's libraries, which use the tensor cores for `f64` where they can.
    pub library_f64_ratio: f64,
    /// What the cost model takes for its speed.
    pub calibration: Calibration,
}

/// The figures of one card.
#[derive(Debug)]
struct Card {
    multiprocessors: u32,
    threads_per_multiprocessor: u32,
    shared_kib: u32,
    memory_gib: u64,
    cache_mib: u64,
    bandwidth: f64,
    flops: f64,
}

/// A tensor-core instruction that sums in `f32`.
#[derive(Debug)]
#[doc(hidden)]
pub struct MatrixInstruction {
    /// How it is issued.
    pub family: InstructionFamily,
    /// The types of operand that it takes. `F32` stands for TF32.
    pub operands: &'static [DType],
    /// Those of one byte. It sums integers in `I32`.
    pub byte_operands: &'static [DType],
}

/// A way to drive the tensor cores. Each has its own main loops for matmul and attention.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[doc(hidden)]
pub enum InstructionFamily {
    /// `mma.sync`: a warp multiplies fragments in registers, of tiles that `cp.async` has brought to shared memory.
    MmaSync,
    /// `wgmma`: a warpgroup multiplies asynchronously from shared memory, which TMA fills.
    Wgmma,
}

impl InstructionFamily {
    /// Whether its kernels load their tiles with the Tensor Memory Accelerator.
    pub fn has_tma(self) -> bool {
        self == InstructionFamily::Wgmma
    }
}

/// The constants of the cost model that are measured, and not read from a data sheet.
#[derive(Debug)]
#[doc(hidden)]
pub struct Calibration {
    /// The seconds that a launch adds to a CUDA graph.
    pub launch_seconds: f64,
    /// The cycles in a second of tensor-core work, which the power limit holds below the boost clock.
    pub clock: f64,
    /// The share of the tensor cores' peak that cuBLASLt reaches on large matmuls, if it is known.
    pub library_peak_share: Option<f64>,
    /// Those that fusion prices a kernel by.
    pub kernel: KernelRates,
}

/// The constants that `bench-layers` fits.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct KernelRates {
    /// What a byte that comes unwanted with a sector costs, beside one that is needed. The caches serve many of them.
    pub wasted_byte: f64,
    /// The flops that take as long as one scalar expression, with its share of the index arithmetic.
    pub flops_per_expression: f64,
    /// The share of the GPU's threads that is enough to reach its peak.
    pub saturating_share: f64,
}

const H100: Calibration = Calibration {
    launch_seconds: 1e-6,
    clock: 1.7e9,
    library_peak_share: Some(0.75),
    kernel: KernelRates { wasted_byte: 0.7, flops_per_expression: 3.0, saturating_share: 0.5 },
};
/// For the architectures of which no card has been measured.
const UNMEASURED: Calibration = Calibration { library_peak_share: None, ..H100 };

const OPERANDS: &[DType] = &[DType::F16, DType::BF16, DType::F32];
const WGMMA: MatrixInstruction = MatrixInstruction {
    family: InstructionFamily::Wgmma,
    operands: OPERANDS,
    byte_operands: &[DType::I8, DType::U8, DType::F8E4M3, DType::F8E5M2],
};
const MMA_SYNC_WITH_FP8: MatrixInstruction = MatrixInstruction { family: InstructionFamily::MmaSync, ..WGMMA };
const MMA_SYNC: MatrixInstruction = MatrixInstruction { byte_operands: &[DType::I8, DType::U8], ..MMA_SYNC_WITH_FP8 };

/// Turing's tensor cores have neither `cp.async` nor `mma.m16n8k16`, so only libraries use them.
const TURING: Architecture = Architecture {
    range: [75, 75],
    typical: Card {
        multiprocessors: 40,
        threads_per_multiprocessor: 1024,
        shared_kib: 64,
        memory_gib: 16,
        cache_mib: 4,
        bandwidth: 0.3e12,
        flops: 8e12,
    },
    matrix_instructions: &[],
    largest_cluster: 1,
    widest_cluster: 1,
    has_dependent_launch: false,
    name_suffix: "",
    cublaslt_workspace: 4 << 20,
    f32_lanes: 64,
    tensor_core_ratio: 8.0,
    f64_ratio: 1.0 / 32.0,
    library_f64_ratio: 1.0 / 32.0,
    calibration: UNMEASURED,
};

const AMPERE: Architecture = Architecture {
    range: [80, 80],
    typical: Card {
        multiprocessors: 108,
        threads_per_multiprocessor: 2048,
        shared_kib: 163,
        memory_gib: 80,
        cache_mib: 48,
        bandwidth: 1.8e12,
        flops: 19e12,
    },
    matrix_instructions: &[MMA_SYNC],
    tensor_core_ratio: 16.0,
    f64_ratio: 0.5,
    library_f64_ratio: 1.0,
    ..TURING
};

const AMPERE_GEFORCE: Architecture = Architecture {
    range: [86, 88],
    typical: Card {
        multiprocessors: 82,
        threads_per_multiprocessor: 1536,
        shared_kib: 99,
        memory_gib: 24,
        cache_mib: 4,
        bandwidth: 0.9e12,
        flops: 35e12,
    },
    f32_lanes: 128,
    tensor_core_ratio: 4.0,
    f64_ratio: 1.0 / 64.0,
    library_f64_ratio: 1.0 / 64.0,
    ..AMPERE
};

const ADA: Architecture = Architecture {
    range: [89, 89],
    typical: Card { cache_mib: 48, ..AMPERE_GEFORCE.typical },
    matrix_instructions: &[MMA_SYNC_WITH_FP8],
    ..AMPERE_GEFORCE
};

const HOPPER: Architecture = Architecture {
    range: [90, 90],
    typical: Card { multiprocessors: 132, shared_kib: 227, bandwidth: 3.0e12, flops: 67e12, ..AMPERE.typical },
    matrix_instructions: &[WGMMA, MMA_SYNC],
    largest_cluster: 8,
    widest_cluster: 16,
    has_dependent_launch: true,
    name_suffix: "a",
    cublaslt_workspace: 32 << 20,
    f32_lanes: 128,
    calibration: H100,
    ..AMPERE
};

const BLACKWELL: Architecture = Architecture {
    range: [100, 100],
    typical: Card { multiprocessors: 148, memory_gib: 180, bandwidth: 7.0e12, flops: 75e12, ..HOPPER.typical },
    matrix_instructions: &[MMA_SYNC_WITH_FP8],
    name_suffix: "",
    tensor_core_ratio: 32.0,
    library_f64_ratio: 0.5,
    calibration: UNMEASURED,
    ..HOPPER
};

const BLACKWELL_ULTRA: Architecture =
    Architecture { range: [101, 110], f64_ratio: 1.0 / 64.0, library_f64_ratio: 1.0 / 64.0, ..BLACKWELL };

const BLACKWELL_GEFORCE: Architecture = Architecture {
    range: [120, 129],
    typical: Card { multiprocessors: 170, memory_gib: 32, bandwidth: 1.6e12, flops: 100e12, ..ADA.typical },
    has_dependent_launch: true,
    cublaslt_workspace: 32 << 20,
    ..ADA
};

/// From the oldest.
const ARCHITECTURES: &[Architecture] =
    &[TURING, AMPERE, AMPERE_GEFORCE, ADA, HOPPER, BLACKWELL, BLACKWELL_ULTRA, BLACKWELL_GEFORCE];

impl Architecture {
    /// That of the compute capability `arch`. One that lies between two known ones counts as the older.
    pub fn of(arch: u32) -> &'static Architecture {
        ARCHITECTURES.iter().rfind(|it| it.range[0] <= arch).unwrap_or(&ARCHITECTURES[0])
    }
}

impl Target {
    /// A typical card of the architecture `arch`, such as 90, with NVIDIA's libraries installed.
    pub fn typical(arch: u32) -> Result<Target> {
        let Some(architecture) = ARCHITECTURES.iter().find(|it| (it.range[0]..=it.range[1]).contains(&arch)) else {
            let help = "use sm_75, sm_80, sm_86, sm_89, sm_90, sm_100 or sm_120";
            return Err(Error::new(format!("sm_{arch} is not a supported architecture")).help(help));
        };
        Ok(Target::of(arch, architecture))
    }

    fn of(arch: u32, architecture: &Architecture) -> Target {
        let card = &architecture.typical;
        Target {
            arch,
            multiprocessors: card.multiprocessors,
            threads_per_multiprocessor: card.threads_per_multiprocessor,
            shared_bytes: card.shared_kib << 10,
            memory_bytes: card.memory_gib << 30,
            cache_bytes: card.cache_mib << 20,
            bandwidth: card.bandwidth,
            flops: card.flops,
            cublaslt: true,
            cudnn: true,
            cusolver: true,
            cufft: true,
            tf32: architecture.matrix_instructions.iter().any(|it| it.operands.contains(&DType::F32)),
        }
    }

    /// The GPU that the `emulated` device stands in for: no libraries, clusters or tensor cores, and so few
    /// multiprocessors that small tensors reach the same kernels as large ones do on a real card.
    #[doc(hidden)]
    pub fn emulated() -> Target {
        Target {
            multiprocessors: 4,
            shared_bytes: 48 << 10,
            memory_bytes: 4 << 30,
            cache_bytes: 96 << 10,
            cublaslt: false,
            cudnn: false,
            cusolver: false,
            cufft: false,
            ..Target::of(75, &TURING)
        }
    }

    /// The GPU that `emulated` stands in for when it is asked for the kernels of `sm_80`.
    #[doc(hidden)]
    pub fn emulated_with_tensor_cores() -> Target {
        Target { arch: 80, shared_bytes: 99 << 10, tf32: true, ..Target::emulated() }
    }

    /// What its compute capability can do.
    #[doc(hidden)]
    pub fn architecture(&self) -> &'static Architecture {
        Architecture::of(self.arch)
    }

    /// The same card, with only the features that the compute capability `newest` has too.
    pub(crate) fn limited_to(&self, newest: u32) -> Target {
        Target { arch: self.arch.min(newest), ..self.clone() }
    }

    /// The preferred way to multiply matrices of `operands` on the tensor cores, if there is one.
    pub(crate) fn instruction_family(&self, operands: DType) -> Option<InstructionFamily> {
        let instructions = self.architecture().matrix_instructions;
        instructions.iter().find(|it| it.operands.contains(&operands)).map(|it| it.family)
    }

    /// The same for integers or FP8 of one byte.
    pub(crate) fn byte_instruction_family(&self, operands: DType) -> Option<InstructionFamily> {
        let instructions = self.architecture().matrix_instructions;
        instructions.iter().find(|it| it.byte_operands.contains(&operands)).map(|it| it.family)
    }

    /// Whether generated kernels can use its tensor cores.
    pub(crate) fn has_tensor_cores(&self) -> bool {
        !self.architecture().matrix_instructions.is_empty()
    }

    /// How many threads the whole GPU holds at once.
    pub(crate) fn threads(&self) -> u64 {
        u64::from(self.multiprocessors) * u64::from(self.threads_per_multiprocessor)
    }
}
