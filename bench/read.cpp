// The limit for the CPU's norm: a threaded read that computes next to nothing.
#include <cstdint>

typedef uint64_t Line __attribute__((vector_size(64)));

// Reads `streams` places at once, asking for the line `ahead` lines on. Neither is best everywhere.
extern "C" uint64_t plain_read(const Line* data, int64_t bytes, int threads, int streams,
                               int ahead) {
  constexpr int64_t kPiece = 1 << 14;
  const int64_t lines = bytes / sizeof(Line), stride = kPiece / streams;
  uint64_t result = 0;
#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(| : result)
  for (int64_t piece = 0; piece < lines / kPiece; ++piece) {
    Line seen{};
    for (int64_t at = piece * kPiece; at < piece * kPiece + stride; ++at) {
      for (int64_t line = at; line < at + kPiece; line += stride) {
        if (ahead) __builtin_prefetch(data + line + ahead, 0, 2);
        seen |= data[line];
      }
    }
    for (int lane = 0; lane < 8; ++lane) result |= seen[lane];
  }
  return result;
}
