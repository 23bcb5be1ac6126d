// Gradients may share memory, and each element must still be written once.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "table.h"

namespace gradnorm {

struct Start {
  uintptr_t address;
  uint32_t row;
};

// A stable radix sort, in linear time. Addresses differ in few bits, and only those cost a pass.
inline std::vector<Start> by_address(const std::vector<Row>& rows) {
  constexpr int kBits = 8, kMask = (1 << kBits) - 1;
  std::vector<Start> starts(rows.size()), spare(rows.size());
  uintptr_t differing = 0;
  for (uint32_t i = 0; i < rows.size(); ++i) {
    starts[i] = {reinterpret_cast<uintptr_t>(rows[i].data), i};
    differing |= starts[i].address ^ starts[0].address;
  }
  while (differing) {
    const int shift = __builtin_ctzll(differing);
    differing &= ~(uintptr_t{kMask} << shift);
    uint32_t next[kMask + 2] = {};
    for (const Start& start : starts) ++next[(start.address >> shift & kMask) + 1];
    for (int digit = 0; digit < kMask; ++digit) next[digit + 1] += next[digit];
    for (const Start& start : starts) spare[next[start.address >> shift & kMask]++] = start;
    starts.swap(spare);
  }
  return starts;
}

inline bool has_overlap(const std::vector<Row>& rows) {
  uintptr_t end = 0;
  for (const Start& start : by_address(rows)) {
    if (start.address < end) return true;
    end = start.address + rows[start.row].bytes;
  }
  return false;
}

// Trims the rows until no two share a byte. Returns the number of chunks that remain.
inline uint32_t remove_overlap(std::vector<Row>& rows) {
  const Row* furthest = nullptr;
  for (const Start& start : by_address(rows)) {
    Row& row = rows[start.row];
    const auto end = furthest ? reinterpret_cast<uintptr_t>(furthest->data) + furthest->bytes : 0;
    if (start.address < end) {
      if (row.dtype() != furthest->dtype()) {
        throw std::invalid_argument("gradients " + std::to_string(furthest->slot()) + " and " +
                                    std::to_string(row.slot()) +
                                    " share memory but differ in dtype; clone one of them");
      }
      const int64_t shared = std::min<int64_t>(end - start.address, row.bytes);
      row.data += shared;
      row.bytes -= shared;
    }
    if (row.bytes) furthest = &row;
  }
  std::erase_if(rows, [](const Row& row) { return !row.bytes; });
  uint32_t chunks = 0;
  for (Row& row : rows) {
    row.first_chunk = chunks;
    chunks = row.end_chunk();
  }
  return chunks;
}

}  // namespace gradnorm
