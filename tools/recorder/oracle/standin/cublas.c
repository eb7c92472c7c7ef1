// cuBLAS: every call succeeds. PyTorch allocates the workspaces itself, so those are real.

#include "standin.h"

#define NOTHING(name) \
  int name(void) { return 0; }
#define KERNEL(name) \
  int name(void** handle) { return enqueue(*handle); }

int cublasCreate_v2(void*** out) {
  *out = calloc(1, sizeof(void*));
  return 0;
}
int cublasSetStream_v2(void** handle, void* stream) {
  *handle = stream;
  return 0;
}
int cublasGetMathMode(void* handle, int* mode) {
  *mode = 0;
  return 0;
}
int cublasGetPointerMode_v2(void* handle, int* mode) {
  *mode = 0;
  return 0;
}
int cublasLtMatmulDescCreate(void** out) {
  *out = dummy_handle;
  return 0;
}
int cublasLtMatrixLayoutCreate(void** out) {
  *out = dummy_handle;
  return 0;
}
int cublasLtMatmulPreferenceCreate(void** out) {
  *out = dummy_handle;
  return 0;
}
int cublasLtMatmulAlgoGetHeuristic(void* lt, void* desc, void* a, void* b, void* c, void* d,
                                   void* preference, int wanted, void* results, int* found) {
  *found = 1;
  return 0;
}
int cublasLtMatmul(void* lt, void* desc, void* alpha, void* a, void* ad, void* b, void* bd,
                   void* beta, void* c, void* cd, void* d, void* dd, void* algo, void* workspace,
                   size_t size, void* stream) {
  return enqueue(stream);
}

NOTHING(cublasDestroy_v2)
NOTHING(cublasSetMathMode)
NOTHING(cublasSetPointerMode_v2)
NOTHING(cublasSetWorkspace_v2)
NOTHING(cublasSetSmCountTarget)
NOTHING(cublasLtMatmulDescDestroy)
NOTHING(cublasLtMatmulDescSetAttribute)
NOTHING(cublasLtMatrixLayoutDestroy)
NOTHING(cublasLtMatrixLayoutSetAttribute)
NOTHING(cublasLtMatmulPreferenceDestroy)
NOTHING(cublasLtMatmulPreferenceSetAttribute)
KERNEL(cublasSgemm_v2)
KERNEL(cublasDgemm_v2)
KERNEL(cublasCgemm_v2)
KERNEL(cublasZgemm_v2)
KERNEL(cublasSgemv_v2)
KERNEL(cublasDgemv_v2)
KERNEL(cublasSdot_v2)
KERNEL(cublasDdot_v2)
KERNEL(cublasDotEx)
KERNEL(cublasGemmEx)
KERNEL(cublasSgemmEx)
KERNEL(cublasGemmStridedBatchedEx)
KERNEL(cublasSgemmStridedBatched)
KERNEL(cublasDgemmStridedBatched)
