// The norm of one chunk, with its largest magnitude and its counts, from one read.
#pragma once

#include <type_traits>

#include "../statistics.h"
#include "measure.h"

namespace gradnorm::cpu {
namespace {

// Only for a chunk that is known to hold NaN or inf, and is in the cache by now.
template <class Format>
uint32_t count_nonfinite(const char* data, int64_t bytes) {
  uint32_t count = 0;
  for_each_pack(data, bytes, [&](Pack pack, int64_t) {
    for (int part = 0; part < Format::kParts; ++part) {
      const auto x = Format::decode(pack, part);
      for (unsigned lane = 0; lane < kPackBytes / sizeof x[0]; ++lane) count += !is_finite(x[lane]);
    }
  });
  return count;
}

template <class Format>
ChunkStatistics statistics_of(const char* data, int64_t bytes, double p) {
  using Bits = typename Format::Bits;
  using Count = std::make_unsigned_t<Bits>;
  static_assert(kChunkBytes / kPackBytes < 1 << 16, "a lane's count must fit in 16 bits");
  Vector<Bits> peaks{};
  Vector<Count> nonzeros{};
  const auto tally = [&](Pack pack) {
    const auto next = magnitudes<Format>(pack);
    peaks = next > peaks ? next : peaks;
    nonzeros -= Vector<Count>(next > 0);  // true is -1
  };
  double sum = 0;
  if (p == 1) {
    sum = power_sum<Format, 1>(data, bytes, tally);
  } else if (p == 2) {
    sum = power_sum<Format, 2>(data, bytes, tally);
  } else {
    for_each_pack(data, bytes, [&](Pack pack, int64_t) { tally(pack); });
  }
  ChunkStatistics out{};
  out.peak = largest_lane<Format>(peaks);
  out.norm = in_range<typename Format::Real>(sum)
                 ? root(sum, p)
                 : norm_from_peak<Format>(data, bytes, out.peak, p);
  const Vector<Count> counts = nonzeros;  // indexing `nonzeros` would keep it out of a register
  for (unsigned lane = 0; lane < kPackBytes / sizeof(Bits); ++lane) out.nonzeros += counts[lane];
  if (!is_finite(out.peak)) out.nonfinite = count_nonfinite<Format>(data, bytes);
  return out;
}

ChunkStatistics chunk_statistics(const Chunk& chunk, DType dtype, double p) {
  return with_format(dtype, [&](auto format) {
    return statistics_of<decltype(format)>(chunk.data, chunk.bytes, p);
  });
}

}  // namespace
}  // namespace gradnorm::cpu
