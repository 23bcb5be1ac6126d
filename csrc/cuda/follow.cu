// Gives masters the values that were written to their half-precision weights.
#include <vector>

#include "pack.cuh"

namespace gradnorm::cuda {
namespace {

struct PairRow : Row {
  char* master;
};

// A pack of weights has two packs of masters. They are stored only if one of them changes.
template <class Format>
__device__ __forceinline__ void follow_pack(const Pack& weight, Pack* master, char* to, int left) {
  float x[Format::kElements];
#pragma unroll
  for (int i = 0; i < Format::kElements; ++i) x[i] = F32::decode(master[i / 4], i % 4);
  Pack rounded;
  uint32_t differs = 0;
#pragma unroll
  for (int word = 0; word < 4; ++word) {
    rounded.words[word] = Format::encode(x, word);
    differs |= rounded.words[word] ^ weight.words[word];
  }
  if (!differs) return;
#pragma unroll
  for (int i = 0; i < Format::kElements; ++i) {
    const float written = Format::decode(weight, i);
    if (Format::decode(rounded, i) != written)
      master[i / 4].words[i % 4] = __float_as_uint(written);
  }
  store_edge<uint32_t>(to, left, master[0]);
  store_edge<uint32_t>(to + 16, left - 16, master[1]);
}

template <class Format>
__device__ __forceinline__ void follow_chunk(const Chunk& weights, char* masters) {
  const bool aligned = is_aligned(weights.data) && is_aligned(masters);
#pragma unroll 1
  for (int at = pack_offset(0, 0); at < weights.bytes; at += kThreads * 16) {
    const int left = weights.bytes - at;
    char* const to = masters + 2 * at;
    Pack weight, master[2];
    if (aligned && left >= 16) {  // without a branch between them, the three loads overlap
      weight = load(weights.data + at), master[0] = load(to), master[1] = load(to + 16);
    } else {
      weight = load_edge<uint16_t>(weights.data + at, left);
      master[0] = load_edge<uint32_t>(to, 2 * left);
      master[1] = load_edge<uint32_t>(to + 16, 2 * left - 16);
    }
    follow_pack<Format>(weight, master, to, 2 * left);
  }
}

template <int Capacity>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    follow_kernel(const __grid_constant__ Batch<Capacity, PairRow> batch) {
  for (uint32_t index = batch.first_chunk + blockIdx.x; index < batch.end_chunk;
       index += gridDim.x) {
    const PairRow& row = batch.rows[find_row(batch.rows, batch.count, index)];
    const Chunk weights = chunk_of(row, index);
    if (row.dtype() == DType::bf16) {
      follow_chunk<BF16>(weights, row.master + 2 * weights.offset);
    } else {
      follow_chunk<F16>(weights, row.master + 2 * weights.offset);
    }
  }
}

template <int Capacity>
void launch_follow(const Batch<Capacity, PairRow>& batch, cudaStream_t stream) {
  launch(follow_kernel<Capacity>, grid_for(batch.end_chunk - batch.first_chunk), stream, batch);
}

}  // namespace

void follow(Rows weights, char* const* masters, cudaStream_t stream) {
  std::vector<PairRow> rows(weights.count);
  for (int i = 0; i < weights.count; ++i) {
    rows[i] = {weights.rows[i], masters[weights.rows[i].slot()]};
  }
  for_each_batch(RowsOf<PairRow>{rows.data(), weights.count},
                 [&](const auto& batch) { launch_follow(batch, stream); });
}

}  // namespace gradnorm::cuda
