// The few CUDA runtime calls that the launchers make, for a device with one multiprocessor.
#include "cuda_on_host.h"

int shim::launches = 0;

static int current_device = 0;

extern "C" int shim_launches() { return shim::launches; }
extern "C" int shim_device() { return current_device; }

cudaError_t cudaGetDevice(int* device) {
  *device = current_device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  current_device = device;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  *value = 1;
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, const void*) { return cudaSuccess; }

const char* cudaGetErrorString(cudaError_t) { return "refused by the host shim"; }
