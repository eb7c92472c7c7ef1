// Streams and events.

#include "standin.h"

#define FIRST_HANDLE 0x10000ull
#define HANDLE_STEP 0x100ull

typedef struct {
  Stream* stream;
  uint64_t position;
  Capture* capture;
  unsigned flags;
} Event;

Stream streams[MAX_STREAMS];
size_t stream_count = 1;

Stream* stream_of(const void* handle) {
  if ((uint64_t)handle < FIRST_HANDLE) return &streams[0];
  return &streams[((uint64_t)handle - FIRST_HANDLE) / HANDLE_STEP];
}

cudaError_t enqueue(const void* stream) {
  LOCKED;
  Stream* s = stream_of(stream);
  if (s->capture)
    s->capture->nodes++;
  else
    s->enqueued++;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) {
  LOCKED;
  for (size_t i = 0; i < stream_count; i++)
    if (streams[i].capture)
      return invalidate(streams[i].capture, cudaErrorStreamCaptureUnsupported);
  waits++;
  for (size_t i = 0; i < stream_count; i++) streams[i].completed = streams[i].enqueued;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned flags, int priority) {
  LOCKED;
  if (stream_count == MAX_STREAMS) return fail(cudaErrorMemoryAllocation);
  streams[stream_count].priority = priority;
  *out = (cudaStream_t)(FIRST_HANDLE + HANDLE_STEP * stream_count);
  stream_count++;
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned flags) {
  return cudaStreamCreateWithPriority(out, flags, 0);
}
cudaError_t cudaStreamCreate(cudaStream_t* out) { return cudaStreamCreateWithPriority(out, 0, 0); }
cudaError_t cudaStreamDestroy(cudaStream_t h) { return cudaSuccess; }
cudaError_t cudaStreamGetPriority(cudaStream_t h, int* out) {
  *out = stream_of(h)->priority;
  return cudaSuccess;
}

cudaError_t cudaStreamQuery(cudaStream_t h) {
  LOCKED;
  Stream* s = stream_of(h);
  if (s->capture) return invalidate(s->capture, cudaErrorStreamCaptureUnsupported);
  return s->completed == s->enqueued ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamSynchronize(cudaStream_t h) {
  LOCKED;
  Stream* s = stream_of(h);
  if (s->capture) return invalidate(s->capture, cudaErrorStreamCaptureUnsupported);
  waits++;
  s->completed = s->enqueued;
  return cudaSuccess;
}

// Joins a capture. Outside a capture the dependency is not modelled.
cudaError_t cudaStreamWaitEvent(cudaStream_t h, cudaEvent_t event, unsigned flags) {
  LOCKED;
  Event* e = (Event*)event;
  if (e->capture && e->stream->capture == e->capture) stream_of(h)->capture = e->capture;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned flags) {
  Event* e = calloc(1, sizeof *e);
  e->flags = flags;
  *out = (cudaEvent_t)e;
  return cudaSuccess;
}
cudaError_t cudaEventCreate(cudaEvent_t* out) { return cudaEventCreateWithFlags(out, 0); }
cudaError_t cudaEventDestroy(cudaEvent_t e) {
  free(e);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t h) {
  LOCKED;
  Event* e = (Event*)event;
  e->stream = stream_of(h);
  e->position = e->stream->enqueued;
  e->capture = e->stream->capture;
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t e, cudaStream_t h, unsigned flags) {
  return cudaEventRecord(e, h);
}

static int ready(const Event* e) { return !e->stream || e->stream->completed >= e->position; }

cudaError_t cudaEventQuery(cudaEvent_t event) {
  LOCKED;
  Event* e = (Event*)event;
  if (e->capture) return invalidate(e->capture, cudaErrorCapturedEvent);
  return ready(e) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  LOCKED;
  Event* e = (Event*)event;
  if (e->capture) return invalidate(e->capture, cudaErrorCapturedEvent);
  waits++;
  if (!ready(e)) e->stream->completed = e->position;
  return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  Event *a = (Event*)start, *b = (Event*)end;
  if (!a || !b || !a->stream || !b->stream || (a->flags | b->flags) & cudaEventDisableTiming)
    return fail(cudaErrorInvalidResourceHandle);
  if (!ready(a) || !ready(b)) return cudaErrorNotReady;
  *ms = 0;
  return cudaSuccess;
}
