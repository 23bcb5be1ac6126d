// Runs a kernel, one block after another.
#pragma once

#include "footprint.h"
#include "program.h"

namespace gpusim::ptx {

struct Allocation {
  uint64_t start, end;  // device addresses
  char* data;           // where the host finds `start`
};

struct Launch {
  const Kernel* kernel;
  std::array<uint32_t, 3> grid, block;
  uint32_t dynamic_shared_bytes;
  std::vector<char> arguments;
  // Returns the allocation that holds these bytes, or throws a Fault.
  std::function<Allocation(uint64_t address, uint32_t bytes)> find_allocation;
};

// Throws a Fault if the kernel does something that a GPU forbids or leaves undefined.
Footprints run(const Launch& launch);

}  // namespace gpusim::ptx
