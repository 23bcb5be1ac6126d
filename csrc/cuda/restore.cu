// Saves or restores a model's buffers. A block takes one span.
#include "decide.h"
#include "pack.cuh"

namespace gradnorm::cuda {
namespace {

__global__ void __launch_bounds__(kThreads) restore_kernel(RestoreArguments in) {
  const SavedSpan span = in.spans[blockIdx.x];
  const bool restores = in.skipped && *in.skipped;
  if (in.skipped && !restores && span.width) return keep_sound_values(span, threadIdx.x, kThreads);
  const char* const from = restores ? span.saved : span.live;
  char* const to = restores ? span.live : span.saved;
  const int bytes = span.bytes, whole = is_aligned(from) && is_aligned(to) ? bytes / 16 * 16 : 0;
  for (int at = threadIdx.x * 16; at < whole; at += kThreads * 16) store(to + at, load(from + at));
  for (int at = whole + threadIdx.x; at < bytes; at += kThreads) to[at] = from[at];
}

}  // namespace

void restore(const RestoreArguments& in, cudaStream_t stream) {
  launch(restore_kernel, in.count, stream, in);
}

}  // namespace gradnorm::cuda
