// What every stand-in for a function of libcudart and libcuda shares: one lock, and errors.
#pragma once

#include <cuda_runtime_api.h>

#include <mutex>
#include <string>

namespace gpusim {

struct Error {
  cudaError_t code;
  std::string why;
};

// For state that must outlive main(), because torch frees memory and events while it exits.
template <class T>
T& forever() {
  return *new T();
}

inline std::recursive_mutex& runtime_lock = forever<std::recursive_mutex>();

// Makes this the thread's last error, and returns its code.
cudaError_t report(const Error& error);

// A kernel's fault shows when the host next waits or asks, and as on a GPU every time after that.
void defer(Error error);
bool has_deferred_error();
void forget_deferred_error();
void throw_deferred_error();

// A fault that a GPU would not report, such as a race, shows once, when the host next waits.
void defer_finding(const std::string& what);
void throw_finding();

cudaError_t api(auto body) {
  const std::lock_guard lock(runtime_lock);
  try {
    body();
    return cudaSuccess;
  } catch (const Error& error) {
    return report(error);
  }
}

// Python reads these through ctypes.
struct Counters {
  long launches;  // of kernels and of torch's operators
  long syncs;
  long transfers;  // between the host and a device
  long collectives;
};
extern "C" Counters gpusim_counters;

// While this is set, the thread's launches and copies do nothing.
extern thread_local bool dry_run;

int device_count();
int current_device();

}  // namespace gpusim
