#include "kernels.h"

#include <omp.h>
#include <pthread.h>

#ifdef __x86_64__
#include <cpuid.h>
#endif

#include <algorithm>
#include <atomic>
#include <bit>
#include <stdexcept>

namespace gradnorm::cpu {

#ifdef __x86_64__
const bool prefers_one_range = (__builtin_cpu_init(), __builtin_cpu_is("amd"));
#endif

std::vector<const ChunkKernels*> supported() {
  std::vector<const ChunkKernels*> sets;
#ifdef __x86_64__
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    sets.push_back(&avx512);
  }
  // clang 16 and older do not know __builtin_cpu_supports("f16c").
  unsigned eax, ebx, ecx, edx;
  const bool f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx & bit_F16C);
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && f16c) {
    sets.push_back(&avx2);
  }
#endif
  sets.push_back(&portable);
  return sets;
}

namespace {

const ChunkKernels* kernels = supported().front();

bool is_forked = (pthread_atfork(nullptr, nullptr, [] { is_forked = true; }), false);

// Below this, waking a second thread costs more than it saves.
constexpr int64_t kParallelBytes = 256 << 10;

int64_t bytes_of(const Row& row) { return row.bytes; }
int64_t bytes_of(const AdvancedRow& row) { return 4 * row.elements * item_size(row.dtype()); }

// Small tensors lie scattered, and each ends before the processor has seen that it is being read.
GRADNORM_INLINE void prefetch_start(const char* data) {
  for (int at = 0; data && at < 256; at += 64) __builtin_prefetch(data + at);
}
GRADNORM_INLINE void prefetch_start(const Row& row) { prefetch_start(row.data); }
GRADNORM_INLINE void prefetch_start(const AdvancedRow& row) {
  prefetch_start(row.parameter), prefetch_start(row.gradient);
  for (const char* state : row.state) prefetch_start(state);
}

// Calls visit(row, chunk) for every chunk from `start` on. A thread begins with its own range, so
// that it writes what its cache has read, and then helps the others, since chunks differ in size
// and cores in speed.
template <class AnyRow, class Visit>
void for_each_chunk(RowsOf<AnyRow> table, int threads, bool backwards, Visit visit,
                    uint32_t start = 0) {
  const auto run = [&](uint32_t chunk, uint32_t end) {
    for (auto row = table.rows + find_row(table.rows, table.count, chunk); chunk < end; ++chunk) {
      for (; chunk == row->end_chunk(); ++row) {
        if (table.rows + table.count - row > 3) prefetch_start(row[3]);
      }
      visit(*row, chunk);
    }
  };
  const int64_t chunks = table.chunks() - start;
  int64_t bytes = 0;
  for (int i = 0; i < table.count && bytes < kParallelBytes; ++i) bytes += bytes_of(table.rows[i]);
  if (!may_use(threads) || bytes < kParallelBytes) return run(start, start + chunks);
  const int64_t runs = std::min<int64_t>(chunks, 32 * threads);
  std::vector<std::atomic<int64_t>> taken(threads);
#pragma omp parallel num_threads(threads)
  for (int turn = 0; turn < threads; ++turn) {
    const int owner = (omp_get_thread_num() + turn) % threads;
    const int64_t first = owner * runs / threads, end = (owner + 1) * runs / threads;
    for (int64_t i; (i = taken[owner].fetch_add(1, std::memory_order_relaxed)) < end - first;) {
      const int64_t at = backwards ? end - 1 - i : first + i;
      run(start + at * chunks / runs, start + (at + 1) * chunks / runs);
    }
  }
}

double finish(const double* norms, int64_t count, double p) {
  if (count == 1) return *norms;
  return kernels->norm(reinterpret_cast<const char*>(norms), count * sizeof(double), DType::f64, p);
}

void finish_norms(Rows table, double p, const Norms& out) {
  store_total(out, finish(out.shares, table.chunks(), p));
  if (!out.per_tensor) return;
  for (const Row* row = table.rows; row < table.rows + table.count; ++row) {
    out.per_tensor[row->slot()] = finish(out.chunk_norms + row->first_chunk, row->chunks(), p);
  }
}

}  // namespace

bool may_use(int threads) { return threads > 1 && !is_forked; }

void use_instruction_set(const std::string& name) {
  for (const ChunkKernels* set : supported()) {
    if (set->name == name) return void(kernels = set);
  }
  throw std::invalid_argument("this processor does not run " + name);
}

double chunk_norm(const Row& row, uint32_t index, double p) {
  const Chunk chunk = chunk_of(row, index);
  return kernels->norm(chunk.data, chunk.bytes, row.dtype(), p);
}

void measure(Rows table, double p, Norms out, int threads) {
  measure_rest(table, p, out, {}, threads);
}

void measure_rest(Rows table, double p, Norms out, const std::vector<double>& early, int threads) {
  const Row* row = table.rows;
  for (uint32_t index = 0; index < early.size(); ++index) {
    if (index == row->end_chunk()) ++row;
    store_chunk_norm(out, *row, index, early[index]);
  }
  const auto visit = [&](const Row& each, uint32_t index) {
    store_chunk_norm(out, each, index, chunk_norm(each, index, p));
  };
  for_each_chunk(table, threads, false, visit, early.size());
  finish_norms(table, p, out);
}

void statistics(Rows table, double p, Norms out, Tally* tallies, int threads) {
  // Kept by chunk, so that threads do not fight over a large tensor's tally.
  std::vector<ChunkStatistics> found(table.chunks());
  for_each_chunk(table, threads, false, [&](const Row& row, uint32_t index) {
    found[index] = kernels->statistics(chunk_of(row, index), row.dtype(), p);
    store_chunk_norm(out, row, index, found[index].norm);
  });
  finish_norms(table, p, out);
  for (const Row* row = table.rows; row < table.rows + table.count; ++row) {
    Tally& tally = tallies[row->slot()];
    tally.zeros = tally.elements = row->bytes / item_size(row->dtype());
    for (uint32_t index = row->first_chunk; index < row->end_chunk(); ++index) {
      tally.peak = std::max(tally.peak, std::bit_cast<unsigned long long>(found[index].peak));
      tally.zeros -= found[index].nonzeros;
      tally.nonfinite += found[index].nonfinite;
    }
  }
}

void follow(Rows weights, char* const* masters, int threads) {
  for_each_chunk(weights, threads, false, [&](const Row& row, uint32_t index) {
    const Chunk chunk = chunk_of(row, index);
    kernels->follow(chunk, row.dtype(), masters[row.slot()] + 2 * chunk.offset);
  });
}

void apply(Rows table, Write write, int threads) {
  const bool each = write.action == Action::scale_each;
  const double shared = each ? 0 : write.operand(0);
  if (!each && write.changes_nothing(shared)) return;
  // Backwards, because what measure read last is still in the cache.
  for_each_chunk(table, threads, true, [&](const Row& row, uint32_t index) {
    const double operand = each ? write.operand(row.slot()) : shared;
    if (write.changes_nothing(operand)) return;
    kernels->apply(chunk_of(row, index), row.dtype(), write.action, operand);
  });
}

void fingerprint(Rows table, uint64_t* out, int threads) {
  for_each_chunk(table, threads, false, [&](const Row& row, uint32_t index) {
    const uint64_t share = kernels->fingerprint(chunk_of(row, index));
    __atomic_fetch_add(out + row.slot(), share, __ATOMIC_RELAXED);
  });
}

void update(UpdateRows table, Clip clip, AdvancedRow* scratch, int threads) {
  if (clip.skips() && !clip.writes_back) return;
  for (int i = 0; i < table.count; ++i) {
    __builtin_prefetch(table.rows[std::min(i + 8, table.count - 1)].step);
    scratch[i] = advance(table.rows[i], clip);
  }
  for_each_chunk(RowsOf<AdvancedRow>{scratch, table.count}, threads, true, kernels->update);
}

}  // namespace gradnorm::cpu
