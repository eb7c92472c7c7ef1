// NVML: one device, which this process alone uses.

#include "standin.h"

#include <unistd.h>

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned* n) {
  *n = 1;
  return 0;
}
int nvmlDeviceGetHandleByPciBusId_v2(const char* id, void** out) {
  *out = dummy_handle;
  return 0;
}
int nvmlSystemGetCudaDriverVersion_v2(int* v) {
  *v = CUDART_VERSION;
  return 0;
}
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return 3; /* not supported */ }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return 3; }
int nvmlDeviceGetGpuFabricInfoV(void* device, void* info) {
  return 0;  // state stays "not supported"
}

int nvmlDeviceGetComputeRunningProcesses(void* device, unsigned* n, void* out) {
  struct {
    unsigned pid;
    unsigned long long bytes;
  } self = {getpid(), used};
  unsigned room = *n;
  *n = 1;
  if (!room) return 7;  // insufficient size
  memcpy(out, &self, sizeof self);
  return 0;
}
