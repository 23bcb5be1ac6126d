// The state of a running block, and of each of its warps.
#pragma once

#include <bit>

#include "launch.h"
#include "shared_memory.h"

namespace gpusim::ptx {

struct Block {
  const Launch& launch;
  const Module& module;
  SharedMemory shared;
  Allocation last_allocation{};    // the next global access is most likely in it too
  uint32_t votes = 0, voters = 0;  // at the barrier that threads are arriving at
  Footprints footprints{};         // of all blocks so far
};

enum class Space { kGeneric, kGlobal, kShared };
enum class Access { kLoad, kStore, kAtomic };

void for_each_lane(Mask lanes, auto visit) {
  for (; lanes; lanes &= lanes - 1) visit(std::countr_zero(lanes));
}

class Warp {
 public:
  Warp(Block& block, int index, Mask lanes, Lanes* registers, char* local_memory);

  // Runs until every lane has ended or waits at a barrier. Returns whether any waits.
  bool run();
  void pass_barrier();

  const Lanes& read(Operand operand) const {
    return operand.constant ? block.module.constants[operand.index] : registers[operand.index];
  }
  void write(Operand operand, const Lanes& value, Mask active);
  Mask where_true(Operand predicate) const;

  // Checks an access of one lane, and returns where the host finds those bytes.
  char* locate(uint64_t address, uint32_t bytes, Space space, Access access, int lane) {
    const Allocation& last = block.last_allocation;
    if (address >= last.start && address + bytes <= last.end && !(address & (bytes - 1))) {
      note(address, bytes, access);
      return last.data + (address - last.start);
    }
    return search(address, bytes, space, access, lane);
  }

  Block& block;
  const int index;
  Lanes* const registers;

 private:
  // Lanes that are at the same instruction.
  struct Path {
    uint32_t at;
    Mask lanes;
    enum { kReady, kWaitsForWarp, kWaitsForBlock } state = kReady;
  };

  char* search(uint64_t address, uint32_t bytes, Space space, Access access, int lane);
  void note(uint64_t address, uint32_t bytes, Access access) {
    (access == Access::kLoad ? block.footprints.read : block.footprints.written)
        .add(address, bytes);
  }
  void add(Path path);
  void follow(Path& path);
  void jump(const Instruction& instruction, Mask lanes);
  void execute(const Instruction& instruction, Mask active);

  char* const local_memory_;
  Mask alive_;
  std::vector<Path> paths_;
};

}  // namespace gpusim::ptx
