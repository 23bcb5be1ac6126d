// torch's own CUDA operators, computed by its CPU kernels on the simulated device's memory.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/cuda/CUDAStream.h>

#include "../runtime/streams.h"

namespace gpusim {

// A CPU tensor on the memory of a CUDA tensor. Like a kernel's pointer, it keeps nothing alive.
at::Tensor on_host(const at::Tensor& tensor);

// The memory that an operator uses of one tensor, from its first element to its last.
struct Use {
  Use(const at::Tensor& tensor, bool writes);
  const void* start = nullptr;
  size_t bytes = 0;
  c10::Device device;
  bool writes;
};

// Counts and checks work that has just been done on a device, and records it if a capture is under
// way.
void record_operator(c10::Device device, const std::string& name, const std::vector<Use>& uses,
                     std::function<void()> again);

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking);

}  // namespace gpusim
