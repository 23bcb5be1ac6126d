// The global memory that a launch has read, or has written.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

namespace gpusim::ptx {

struct Span {
  uint64_t start, end;
};

class Footprint {
 public:
  // The lanes of a warp mostly go on where the last one ended, or a few bytes later.
  void add(uint64_t address, uint32_t bytes) {
    if (address < last_.start || address > last_.end + kLargestGap) {
      if (last_.end) earlier_.push_back(last_);
      last_ = {address, address};
    }
    last_.end = std::max(last_.end, address + bytes);
  }

  // In order, with those that meet joined.
  std::vector<Span> spans() {
    if (last_.end) earlier_.push_back(last_);
    std::ranges::sort(earlier_, {}, &Span::start);
    std::vector<Span> joined;
    for (const Span& span : earlier_) {
      if (joined.empty() || span.start > joined.back().end) joined.push_back(span);
      joined.back().end = std::max(joined.back().end, span.end);
    }
    return joined;
  }

 private:
  static constexpr uint64_t kLargestGap = 15;  // less than a 16-byte load
  Span last_{};
  std::vector<Span> earlier_;
};

struct Footprints {
  Footprint read, written;
};

}  // namespace gpusim::ptx
