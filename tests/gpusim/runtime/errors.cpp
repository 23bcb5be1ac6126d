#include <map>
#include <optional>
#include <utility>

#include "api.h"

namespace gpusim {
namespace {

thread_local cudaError_t last_error;
auto& deferred = forever<std::optional<Error>>();
auto& finding = forever<std::optional<Error>>();
auto& messages = forever<std::map<cudaError_t, std::string>>();

}  // namespace

Counters gpusim_counters;
thread_local bool dry_run;

cudaError_t report(const Error& error) {
  const std::lock_guard lock(runtime_lock);
  messages[error.code] = "on the simulated GPU: " + error.why;
  return last_error = error.code;
}

int refuse_cuda(const std::string& why) { return report({cudaErrorNotSupported, why}); }

void defer(Error error) { deferred = deferred.value_or(error); }
bool has_deferred_error() { return deferred.has_value(); }
void forget_deferred_error() { deferred.reset(); }

void throw_deferred_error() {
  if (deferred) throw *deferred;
}

void defer_finding(const std::string& what) {
  finding = finding.value_or(Error{cudaErrorUnknown, what});
}

void throw_finding() {
  if (finding) throw *std::exchange(finding, std::nullopt);
}

extern "C" {

// For tests that plant a fault. A GPU has no such way back.
void gpusim_recover() { api(forget_deferred_error); }

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
const char* cudaGetErrorName(cudaError_t) { return "cudaErrorSimulated"; }

// Says why that error last came up, which is more than CUDA does.
const char* cudaGetErrorString(cudaError_t code) {
  const std::lock_guard lock(runtime_lock);
  return messages[code].c_str();
}

}  // extern "C"
}  // namespace gpusim
