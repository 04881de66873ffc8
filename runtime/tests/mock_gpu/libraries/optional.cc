// cuBLASLt, cuDNN, cuBLAS and cuSOLVER in one, computing nothing. The functions that MOCK_FAILING lists fail, and
// cuBLASLt has no algorithm for a result of 1000 columns. With UNRESOLVED it wants a function that nothing has.

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

static int status(const char* function) { return getenv("MOCK_FAILING") && strstr(getenv("MOCK_FAILING"), function); }

#define ANSWERS(name) int name() { return status(#name); }
#define ANSWERS_TWICE(start, end) ANSWERS(start##S##end) ANSWERS(start##D##end)

extern "C" {
#ifdef UNRESOLVED
int absent();
int cublasLtCreate() { return absent(); }
#else
ANSWERS(cublasLtCreate)
#endif

// A layout is its number of rows, which are the columns of a row-major matrix.
int cublasLtMatrixLayoutCreate(uint64_t* layout, int, uint64_t rows) { *layout = rows; return 0; }
int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, uint64_t result, void*, void*, int, void*, int* found) {
    *found = result != 1000;
    return status("cublasLtMatmulAlgoGetHeuristic");
}
ANSWERS(cublasLtMatmulDescCreate) ANSWERS(cublasLtMatmulDescSetAttribute) ANSWERS(cublasLtMatmulDescDestroy)
ANSWERS(cublasLtMatrixLayoutSetAttribute) ANSWERS(cublasLtMatrixLayoutDestroy) ANSWERS(cublasLtMatmulPreferenceCreate)
ANSWERS(cublasLtMatmulPreferenceSetAttribute) ANSWERS(cublasLtMatmulPreferenceDestroy)
int cublasLtMatmul() { return 0; }

const char* cudnnGetErrorString() { return "MOCK_STATUS"; }
ANSWERS(cudnnCreate) ANSWERS(cudnnSetStream) ANSWERS(cudnnCreateTensorDescriptor) ANSWERS(cudnnSetTensorNdDescriptor)
ANSWERS(cudnnDestroyTensorDescriptor) ANSWERS(cudnnCreateFilterDescriptor) ANSWERS(cudnnSetFilterNdDescriptor)
ANSWERS(cudnnDestroyFilterDescriptor) ANSWERS(cudnnCreateConvolutionDescriptor) ANSWERS(cudnnSetConvolutionNdDescriptor)
ANSWERS(cudnnSetConvolutionGroupCount) ANSWERS(cudnnSetConvolutionMathType) ANSWERS(cudnnDestroyConvolutionDescriptor)
ANSWERS(cudnnGetConvolutionForwardWorkspaceSize) ANSWERS(cudnnConvolutionForward)
ANSWERS(cudnnGetConvolutionBackwardFilterWorkspaceSize) ANSWERS(cudnnConvolutionBackwardFilter)

ANSWERS(cublasCreate_v2) ANSWERS(cublasDestroy_v2) ANSWERS(cublasSetStream_v2) ANSWERS(cublasSetWorkspace_v2)
ANSWERS_TWICE(cublas, trsv_v2) ANSWERS_TWICE(cublas, trsm_v2)

ANSWERS(cusolverDnCreate) ANSWERS(cusolverDnSetStream) ANSWERS_TWICE(cusolverDn, potrf) ANSWERS_TWICE(cusolverDn, getrf)
ANSWERS_TWICE(cusolverDn, potrf_bufferSize) ANSWERS_TWICE(cusolverDn, getrf_bufferSize)
ANSWERS_TWICE(cusolverDn, syevd) ANSWERS_TWICE(cusolverDn, syevd_bufferSize)
ANSWERS_TWICE(cusolverDn, gesvd) ANSWERS_TWICE(cusolverDn, gesvd_bufferSize)
ANSWERS_TWICE(cusolverDn, geqrf) ANSWERS_TWICE(cusolverDn, geqrf_bufferSize)
ANSWERS_TWICE(cusolverDn, orgqr) ANSWERS_TWICE(cusolverDn, orgqr_bufferSize)
}
