//! Schedules matmuls and convolutions with their epilogues.
//!
//! | Strategy | For |
//! | --- | --- |
//! | `tensor_core` | halves, TF32 and BF16x6, with any views of the operands and any epilogue |
//! | `gemv` | halves with few rows, whose time is that of reading the right operand |
//! | `decoding_gemv` | the same where that is decoded as it is loaded |
//! | `simt` | any other dtype |
//! | `cublaslt`, `cudnn` | large plain matmuls and convolutions, where the libraries are installed |

pub mod bf16x6;
mod cublaslt;
mod cublaslt_epilogue;
mod cudnn;
pub mod decode;
mod decoding_gemv;
mod gemv;
mod gemv_prologue;
pub mod matrices;
mod operand;
mod simt;
mod split_k;
mod tensor_core;
pub mod warpgroup;

use std::collections::HashMap;

pub use cublaslt::strided_operand;

use super::{Builder, Job, Task};
use crate::cost::{Costs, GEMV_ROWS, MatmulExtents};
use crate::dtype::DType;
use crate::fuse::MatmulProblem;

/// Symbolic rows fall into ranges, each of which has at most two kernels. These are samples of each, which ends at its
/// greatest. The first sample is typical.
const ROW_RANGES: [&[f64]; 5] = [
    &[GEMV_ROWS],
    &[128.0, 64.0, 256.0],
    &[640.0, 384.0, 1024.0, 1536.0],
    &[8192.0, 2048.0, 2560.0, 3072.0, 4096.0, 5120.0, 6144.0, 7168.0, 10_000.0, 12_288.0, 14_336.0],
    &[100_000.0, 16_384.0, 20_000.0, 25_000.0, 32_768.0, 50_000.0],
];

/// With fewer rows than this, a library's matmul does not repay a decoded copy of the right operand.
const MIN_ROWS_TO_EXPAND_FOR_LIBRARY: f64 = 256.0;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum MatmulStrategy {
    Simt(simt::SimtConfig),
    Gemv(gemv::GemvConfig),
    DecodingGemv(decoding_gemv::DecodingGemvConfig),
    TensorCore(tensor_core::GemmConfig),
    CublasLt,
    Cudnn { channels_last: bool },
}

impl MatmulStrategy {
    /// Whether its epilogue may be an elementwise kernel of its own.
    pub fn has_elementwise_epilogue(&self) -> bool {
        *self == MatmulStrategy::CublasLt
    }
}

/// The candidates found so far at one set of sizes, by signature. Like layers share them, since they are slow to find.
pub type CandidateCache = HashMap<u64, Vec<MatmulStrategy>>;

pub fn candidates(job: Job<'_>, problem: &MatmulProblem, cache: &mut CandidateCache) -> Vec<MatmulStrategy> {
    let as_matmul = cache.entry(job.analysis.signature).or_insert_with(|| match problem.tensor_core_dtype {
        Some(_) if !is_bf16x6(job, problem) => tensor_core_candidates(job, problem),
        Some(_) if job.costs.suits_bf16x6(&typical_extents(problem, job.costs)) => {
            let tiled = tensor_core::candidates(job, problem).configs.into_iter().map(MatmulStrategy::TensorCore);
            tiled.chain(simt_candidates(job, problem)).collect()
        }
        _ => simt_candidates(job, problem),
    });
    let mut cudnn = cudnn::candidates(job, problem).into_iter().peekable();
    let has_tensor_cores = matches!(as_matmul[0], MatmulStrategy::TensorCore(_));
    let first = cudnn.next_if(|_| !has_tensor_cores && cudnn::is_default(job, problem));
    first.into_iter().chain(as_matmul.iter().cloned()).chain(cudnn).collect()
}

/// Whether the tensor cores would take the operands of `problem` in pieces.
fn is_bf16x6(job: Job<'_>, problem: &MatmulProblem) -> bool {
    problem.tensor_core_dtype == Some(DType::F32) && job.costs.allows_bf16x6()
}

fn simt_candidates(job: Job<'_>, problem: &MatmulProblem) -> Vec<MatmulStrategy> {
    let mut library = cublaslt::is_worthwhile(job, problem).then_some(MatmulStrategy::CublasLt);
    // A thin matmul takes as long as reading its large operand, and so gains nothing that would repay a copy of that.
    let MatmulExtents { m, n, .. } = typical_extents(problem, job.costs);
    let large = job.fused.core[problem.nodes[0]].args[usize::from(m < n)];
    let is_slower = (m.min(n) <= GEMV_ROWS && strided_operand(job, large).is_none())
        || (problem.has_decoder && m < MIN_ROWS_TO_EXPAND_FOR_LIBRARY);
    let first = library.take_if(|_| !simt::is_small(job, problem) && !is_slower);
    first
        .into_iter()
        .chain(simt::candidates(job, problem).into_iter().map(MatmulStrategy::Simt))
        .chain(library)
        .collect()
}

fn tensor_core_candidates(job: Job<'_>, problem: &MatmulProblem) -> Vec<MatmulStrategy> {
    let mut generated: Vec<_> = gemv::candidates(job, problem).into_iter().map(MatmulStrategy::Gemv).collect();
    if problem.has_decoder {
        generated.extend(decoding_gemv::candidates(job, problem).into_iter().map(MatmulStrategy::DecodingGemv));
    }
    if problem.prologue.is_some() {
        return generated;
    }
    let gemvs = generated.len();
    let tiled = tensor_core::candidates(job, problem);
    generated.extend(tiled.configs.into_iter().map(MatmulStrategy::TensorCore));
    // A wide matmul has tiles enough for the whole GPU, and those read the left operand less often.
    let MatmulExtents { m, n, .. } = typical_extents(problem, job.costs);
    if m > 8.0 && !problem.has_decoder && n * problem.nodes.len() as f64 >= f64::from(job.per_multiprocessor(96)) {
        generated.rotate_left(gemvs);
    }

    let is_plain = problem.nodes.len() == 1 && Some(cublaslt::operand_dtype(job, problem)) == problem.tensor_core_dtype;
    let mut library = (is_plain && cublaslt::is_worthwhile(job, problem)).then_some(MatmulStrategy::CublasLt);
    let first =
        library.take_if(|_| gemvs == 0 && !tiled.sums_operand && cublaslt::is_quicker(job, problem, tiled.seconds));
    first.into_iter().chain(generated).chain(library).collect()
}

pub fn build(builder: Builder<'_>, problem: &MatmulProblem, strategy: &MatmulStrategy) -> Vec<Task> {
    match strategy {
        MatmulStrategy::Simt(config) => simt::build(builder, problem, config),
        MatmulStrategy::Gemv(config) => gemv::build(builder, problem, config),
        MatmulStrategy::DecodingGemv(config) => decoding_gemv::build(builder, problem, config),
        MatmulStrategy::TensorCore(config) => tensor_core::build(builder, problem, config),
        MatmulStrategy::CublasLt => cublaslt::build(builder, problem),
        MatmulStrategy::Cudnn { channels_last } => cudnn::build(builder, problem, *channels_last),
    }
}

/// The numbers of rows at which a kernel should do well, the typical one first.
fn likely_rows(problem: &MatmulProblem, costs: Costs<'_>) -> Vec<f64> {
    let m = costs.count(&problem.extents.m);
    if problem.extents.m.symbols().is_empty() {
        return vec![m];
    }
    ROW_RANGES.into_iter().find(|rows| rows.iter().any(|&most| m <= most)).unwrap_or(ROW_RANGES[4]).to_vec()
}

/// The extents that a kernel is chosen by.
fn typical_extents(problem: &MatmulProblem, costs: Costs<'_>) -> MatmulExtents<f64> {
    MatmulExtents { m: likely_rows(problem, costs)[0], ..problem.extents.map(|size| costs.count(size)) }
}
