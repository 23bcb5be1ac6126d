#include "kernels.h"

#include <cxxabi.h>

#include <cstdio>
#include <cstring>

#include "memory.h"
#include "races.h"

namespace gpusim {
namespace {

constexpr size_t kMostArgumentBytes = 32764;

std::vector<char> pack_arguments(const ptx::Kernel& kernel, void** arguments) {
  std::vector<char> packed;
  for (const ptx::Variable& parameter : kernel.parameters) {
    const size_t offset = parameter.address - ptx::kArgumentWindow;
    packed.resize(offset + parameter.bytes);
    std::memcpy(&packed[offset], *arguments++, parameter.bytes);
  }
  if (packed.size() > kMostArgumentBytes)
    throw Error{cudaErrorInvalidValue, "too many bytes of arguments"};
  return packed;
}

void execute(const ptx::Launch& launch, const Stream& stream) {
  if (has_deferred_error()) return;
  ++gpusim_counters.launches;
  const std::string name = demangled(launch.kernel->name);
  static const bool trace = std::getenv("GPUSIM_TRACE");
  if (trace) {
    std::fprintf(stderr, "%s <<<%u, %u>>>\n", name.c_str(), launch.grid[0], launch.block[0]);
  }
  try {
    auto [read, written] = ptx::run(launch);
    for (auto [start, end] : read.spans()) note_read(stream, (void*)start, end - start, name);
    for (auto [start, end] : written.spans()) note_write(stream, (void*)start, end - start, name);
  } catch (const ptx::Fault& fault) {
    defer({cudaErrorIllegalAddress, fault.what() + (" in " + name)});
  }
}

}  // namespace

std::string demangled(const std::string& name) {
  const std::unique_ptr<char, void (*)(void*)> text(abi::__cxa_demangle(name.c_str(), 0, 0, 0),
                                                    std::free);
  return text ? text.get() : name;
}

const ptx::Module& load_module(std::string_view text) {
  try {
    return ptx::parse(text);
  } catch (const std::exception& error) {
    throw Error{cudaErrorInvalidPtx, error.what()};
  }
}

void launch(const ptx::Kernel& kernel, dim3 grid, dim3 block, size_t shared_bytes, void** arguments,
            cudaStream_t handle) {
  const uint32_t threads = block.x * block.y * block.z;
  if (!grid.x || !grid.y || !grid.z || !threads || threads > 1024) {
    throw Error{cudaErrorInvalidConfiguration, "an empty grid, or too large a block"};
  }
  Stream& stream = stream_of(handle);
  const int device = current_device();
  if (stream.device != device) {
    throw Error{cudaErrorInvalidResourceHandle, "a launch on a stream of another device"};
  }
  const ptx::Launch prepared{
      &kernel,
      {grid.x, grid.y, grid.z},
      {block.x, block.y, block.z},
      uint32_t(shared_bytes),
      pack_arguments(kernel, arguments),
      [=](uint64_t address, uint32_t bytes) { return find_allocation(device, address, bytes); }};
  submit(stream, [=](const Stream& on) { execute(prepared, on); });
}

}  // namespace gpusim
