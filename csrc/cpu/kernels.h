// The CPU kernels. Results do not depend on the number of threads.
#pragma once

#include <string>
#include <vector>

#include "chunk_kernels.h"

namespace gradnorm::cpu {

// Whether to start threads. A forked child has none of OpenMP's, and would wait for them forever.
bool may_use(int threads);

void measure(Rows table, double p, Norms out, int threads);
// The same, given the norms of the first chunks from `chunk_norm`.
void measure_rest(Rows table, double p, Norms out, const std::vector<double>& early, int threads);
double chunk_norm(const Row& row, uint32_t index, double p);
void statistics(Rows table, double p, Norms out, Tally* tallies, int threads);
void follow(Rows weights, char* const* masters, int threads);  // `masters` is by slot
void apply(Rows table, Write write, int threads);
void fingerprint(Rows table, uint64_t* out, int threads);
void update(UpdateRows table, Clip clip, AdvancedRow* scratch, int threads);

// The instruction sets that this processor runs, best first. The first is in use at the start.
std::vector<const ChunkKernels*> supported();
void use_instruction_set(const std::string& name);

}  // namespace gradnorm::cpu
