// Stream capture. A graph is its Capture, which is never freed.

#include "standin.h"

static uint64_t captures;
static __thread enum cudaStreamCaptureMode thread_mode;

cudaError_t invalidate(Capture* capture, cudaError_t error) {
  capture->invalid = 1;
  return fail(error);
}

cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode* mode) {
  enum cudaStreamCaptureMode old = thread_mode;
  thread_mode = *mode;
  *mode = old;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t h, enum cudaStreamCaptureMode mode) {
  LOCKED;
  Stream* s = stream_of(h);
  if (s == streams) return fail(cudaErrorStreamCaptureUnsupported);
  if (s->capture) return fail(cudaErrorIllegalState);
  s->capture = calloc(1, sizeof(Capture));
  *s->capture = (Capture){.id = ++captures};
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t h, cudaGraph_t* graph) {
  LOCKED;
  Capture* c = stream_of(h)->capture;
  if (!c) return fail(cudaErrorIllegalState);
  for (size_t i = 0; i < stream_count; i++)
    if (streams[i].capture == c) streams[i].capture = NULL;
  *graph = c->invalid ? NULL : (cudaGraph_t)c;
  return c->invalid ? fail(cudaErrorStreamCaptureInvalidated) : cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t h, enum cudaStreamCaptureStatus* status) {
  Capture* c = stream_of(h)->capture;
  *status = !c           ? cudaStreamCaptureStatusNone
            : c->invalid ? cudaStreamCaptureStatusInvalidated
                         : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t h, enum cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** deps,
#if CUDART_VERSION >= 13000
                                     const cudaGraphEdgeData** edges,
#endif
                                     size_t* ndeps) {
  Capture* c = stream_of(h)->capture;
  if (id) *id = c ? c->id : 0;
  if (graph) *graph = (cudaGraph_t)c;
  if (deps) *deps = NULL;
#if CUDART_VERSION >= 13000
  if (edges) *edges = NULL;
#endif
  if (ndeps) *ndeps = 0;
  return cudaStreamIsCapturing(h, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t g, cudaGraphNode_t* nodes, size_t* n) {
  *n = nodes ? 0 : ((Capture*)g)->nodes;
  return cudaSuccess;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* out, cudaGraph_t g,
                                          unsigned long long flags) {
  *out = (cudaGraphExec_t)g;
  return cudaSuccess;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t g, cudaStream_t s) { return enqueue(s); }
cudaError_t cudaGraphDestroy(cudaGraph_t g) { return cudaSuccess; }
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t g) { return cudaSuccess; }
