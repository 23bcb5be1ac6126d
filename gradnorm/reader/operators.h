// Tells whether a program ran an operator that could have written a gradient. A write through
// `.data` raises no version counter, so only the dispatcher sees it. Part of the linked reader.
#pragma once

#include <ATen/record_function.h>

#include <atomic>
#include <thread>

namespace gradnorm {
namespace {

std::atomic<std::thread::id> watched_thread;  // none, once it has run such an operator

// Scripts test and sum a norm after their clip, so operators on single numbers are let through,
// unless one writes to memory that another tensor shares.
bool may_write_gradient(const c10::IValue& input, bool is_in_place) {
  if (input.isTensorList()) return !input.toListRef().empty();
  if (!input.isTensor()) return false;
  const c10::TensorImpl* impl = input.unsafeToTensorImpl();
  if (impl->has_symbolic_sizes_strides() || impl->numel() > 1) return true;
  return is_in_place && impl->has_storage() && impl->unsafe_storage().use_count() > 1;
}

at::CallbackHandle callback();

std::unique_ptr<at::ObserverContext> before_operator(const at::RecordFunction& call) {
  if (watched_thread.load() != std::this_thread::get_id()) return nullptr;
  const bool is_in_place = std::string_view(call.name()).ends_with('_');
  for (const c10::IValue& input : call.inputs()) {
    if (!may_write_gradient(input, is_in_place)) continue;
    watched_thread = std::thread::id();
    at::disableCallback(callback());  // no step may come to end the watch
    break;
  }
  return nullptr;
}

// It is global, because autograd replaces a thread's own callbacks as it sees fit.
at::CallbackHandle callback() {
  static const at::CallbackHandle handle =
      at::addGlobalCallback(at::RecordFunctionCallback(before_operator)
                                .needsInputs(true)
                                .scopes({at::RecordScope::FUNCTION}));
  return handle;
}

}  // namespace

// Begins or ends a watch. Returns whether this thread was being watched, and ran no such operator.
extern "C" __attribute__((visibility("default"))) int gradnorm_watch_operators(int begins) {
  const std::thread::id own = std::this_thread::get_id();
  const std::thread::id before = watched_thread.exchange(begins ? own : std::thread::id());
  if (begins) at::reenableCallback(callback());
  if (!begins && before != std::thread::id()) at::disableCallback(callback());
  return before == own && at::isRecordFunctionEnabled();
}

}  // namespace gradnorm
