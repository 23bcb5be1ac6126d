#include <memory>
#include <numeric>

#include "formats.h"
#include "warp.h"

namespace gpusim::ptx {
namespace {

uint64_t volume(std::array<uint32_t, 3> size) { return uint64_t(size[0]) * size[1] * size[2]; }

std::array<uint64_t, 3> position(uint64_t index, std::array<uint32_t, 3> size) {
  return {index % size[0], index / size[0] % size[1], index / size[0] / size[1]};
}

// Kept between launches and never cleared, since a kernel touches few of its module's registers.
Lanes* register_file(size_t count) {
  static std::unique_ptr<Lanes[]> file;
  static size_t capacity;
  if (count > capacity) file = std::make_unique_for_overwrite<Lanes[]>(capacity = count);
  return file.get();
}

void set_thread_registers(const Launch& launch, int warp, Lanes* registers) {
  std::iota(registers[kLaneIndex].begin(), registers[kLaneIndex].end(), 0);
  for (int lane = 0; lane < kLanes; ++lane) {
    const auto thread = position(warp * kLanes + lane, launch.block);
    for (int axis = 0; axis < 3; ++axis) {
      registers[kThreadIndex + axis][lane] = thread[axis];
      registers[kBlockSize + axis][lane] = launch.block[axis];
      registers[kGridSize + axis][lane] = launch.grid[axis];
    }
  }
}

// Each warp runs as far ahead of the others as the barriers let it.
void run_block(Block& block, std::vector<Warp>& warps) {
  block.shared.reset();
  for (bool waiting = true; waiting;) {
    waiting = false;
    block.votes = block.voters = 0;
    for (Warp& warp : warps) waiting |= warp.run();
    for (Warp& warp : warps) warp.pass_barrier();
    block.shared.pass_barrier();
  }
}

}  // namespace

Footprints run(const Launch& launch) {
  // Every other launch takes blocks and warps in reverse, to show a kernel that needs an order.
  static bool reversed;
  reversed = !reversed;
  const auto nth = [](uint64_t i, uint64_t count) { return reversed ? count - 1 - i : i; };

  const Module& module = *launch.kernel->module;
  const uint64_t blocks = volume(launch.grid), threads = volume(launch.block);
  const uint64_t warp_count = (threads + kLanes - 1) / kLanes;
  Lanes* const file = register_file(warp_count * module.registers);
  std::vector<char> local(warp_count * kLanes * module.local_bytes, char(0xff));
  for (uint64_t w = 0; w < warp_count; ++w) {
    set_thread_registers(launch, w, file + w * module.registers);
  }

  Block block{launch, module, SharedMemory(launch.dynamic_shared_bytes, module.shared_bytes)};
  std::vector<Warp> warps;
  for (uint64_t b = 0; b < blocks; ++b) {
    const auto block_index = position(nth(b, blocks), launch.grid);
    warps.clear();
    for (uint64_t i = 0; i < warp_count; ++i) {
      const uint64_t w = nth(i, warp_count);
      Lanes* const registers = file + w * module.registers;
      for (int axis = 0; axis < 3; ++axis) registers[kBlockIndex + axis].fill(block_index[axis]);
      warps.emplace_back(block, w, low_bits(threads - w * kLanes), registers,
                         local.data() + w * kLanes * module.local_bytes);
    }
    run_block(block, warps);
  }
  return std::move(block.footprints);
}

}  // namespace gpusim::ptx
