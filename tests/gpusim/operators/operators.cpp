#include "operators.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAFunctions.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <unordered_set>

#include "../runtime/memory.h"
#include "../runtime/races.h"

namespace gpusim {
namespace {

using at::Tensor;
using c10::IValue;
using torch::jit::Stack;

auto& real_kernels = forever<std::unordered_map<c10::OperatorName, c10::SafeKernelFunction>>();

bool starts_with_any(std::string_view name, std::initializer_list<std::string_view> prefixes) {
  name.remove_prefix(std::strlen("aten::"));
  return std::ranges::any_of(prefixes, [&](auto prefix) { return name.starts_with(prefix); });
}

IValue map_tensors(const IValue& value, const std::function<Tensor(const Tensor&)>& function) {
  const auto apply = [&](const Tensor& tensor) {
    return tensor.defined() ? function(tensor) : tensor;
  };
  if (value.isTensor()) return apply(value.toTensor());
  if (value.isTensorList()) {
    c10::List<Tensor> mapped;
    for (const Tensor tensor : value.toTensorList()) mapped.push_back(apply(tensor));
    return mapped;
  }
  if (value.isOptionalTensorList()) {
    c10::List<std::optional<Tensor>> mapped;
    for (const std::optional<Tensor> tensor : value.toOptionalTensorList()) {
      mapped.push_back(tensor ? apply(*tensor) : tensor);
    }
    return mapped;
  }
  return value;
}

bool is_number(const Tensor& tensor) { return tensor.unsafeGetTensorImpl()->is_wrapped_number(); }

struct Placement {
  c10::Device device{at::kCUDA};
  bool mixed = false;   // the tensors are on several devices
  bool masked = false;  // one of them indexes by a mask
};

Placement placement_of(const Stack& arguments) {
  Placement found;
  for (const IValue& argument : arguments) {
    if (argument.isDevice() && argument.toDevice().is_cuda()) found.device = argument.toDevice();
    map_tensors(argument, [&](const Tensor& tensor) {
      found.mixed |=
          !is_number(tensor) &&
          (!tensor.is_cuda() || (found.device.has_index() && found.device != tensor.device()));
      found.masked |= argument.isOptionalTensorList() && tensor.scalar_type() == at::kBool;
      if (tensor.is_cuda()) found.device = tensor.device();
      return tensor;
    });
  }
  if (!found.device.has_index()) found.device.set_index(c10::cuda::current_device());
  return found;
}

// Some operators take tensors on several devices. torch's real code judges, and launches nothing.
void check_devices(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack arguments) {
  dry_run = true;
  const auto end_dry_run = c10::make_scope_exit([] { dry_run = false, cudaGetLastError(); });
  try {
    real_kernels.at(op.operator_name()).callBoxed(op, keys, &arguments);
  } catch (const std::exception& error) {
    // Any other error comes from a library, such as cuBLAS, that needs a real GPU.
    const auto* own = dynamic_cast<const c10::Error*>(&error);
    const std::string_view what = own ? own->what_without_backtrace() : "";
    if (own && what.find("CUDA error") == what.npos && what.find("CUBLAS") == what.npos) throw;
  }
}

// The host must know the size of these results, or the result itself.
bool waits_for_device(const std::string& name, const Placement& placement) {
  return placement.masked || name == "aten::nonzero" ||
         starts_with_any(name, {"equal", "masked_select", "unique", "_unique", "bincount"});
}

// Random numbers come from the CPU's generator, seeded from the device's. Seeding that, or
// restoring its state, then has the usual effect, and the CPU's own sequence is left alone.
class DeviceRandomness {
 public:
  DeviceRandomness(c10::Device device, const Stack& arguments) : saved_(host_.get_state()) {
    at::Generator source = at::globalContext().defaultGenerator(device);
    for (const IValue& argument : arguments) {
      if (argument.isGenerator()) source = argument.toGenerator();
    }
    host_.set_current_seed(source.current_seed() * 1000003 + source.get_offset() / 4);
    source.set_offset(source.get_offset() + 4);
  }
  ~DeviceRandomness() { host_.set_state(saved_); }

 private:
  at::Generator host_ = at::detail::getDefaultCPUGenerator();
  Tensor saved_;
};

IValue argument_on_host(const IValue& argument) {
  if (argument.isDevice()) return c10::Device(at::kCPU);
  if (argument.isGenerator()) return {};
  return map_tensors(argument, [](const Tensor& tensor) {
    // A kernel takes a CPU scalar by value, so a graph does not see it change.
    return tensor.is_cpu() && !tensor.dim() && !is_number(tensor) ? tensor.clone()
                                                                  : on_host(tensor);
  });
}

Stack call_on_host(const c10::OperatorHandle& op, Stack arguments) {
  const at::AutoDispatchBelowADInplaceOrView below_autograd;
  try {
    op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CPU), &arguments);
  } catch (const c10::Error& error) {
    if (op.operator_name().name != "aten::_assert_async") throw;
    const std::lock_guard lock(runtime_lock);
    defer({cudaErrorAssert,
           std::string("a device-side assertion: ") + error.what_without_backtrace()});
    return {};
  }
  return arguments;
}

Tensor empty_on(c10::Device device, const Tensor& like) {
  const at::TensorOptions options = like.options().device(device);
  return like.is_non_overlapping_and_dense()
             ? at::empty_strided(like.sizes(), like.strides(), options)
             : at::empty(like.sizes(), options);
}

// The position of the argument that a result is, as in `add_`.
std::optional<size_t> aliased_argument(const c10::FunctionSchema& schema, size_t result) {
  const c10::AliasInfo* alias = schema.returns()[result].alias_info();
  for (size_t i = 0; alias && i < schema.arguments().size(); ++i) {
    const c10::AliasInfo* other = schema.arguments()[i].alias_info();
    if (other && *other == *alias) return i;
  }
  return std::nullopt;
}

void run_operator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (dry_run) return real_kernels.at(op.operator_name()).callBoxed(op, keys, stack);
  const c10::FunctionSchema& schema = op.schema();
  const Stack given = torch::jit::pop(*stack, schema.arguments().size());
  const Placement placement = placement_of(given);
  const c10::Device device = placement.device;
  if (placement.mixed) check_devices(op, keys, given);
  if (waits_for_device(schema.name(), placement))
    c10::cuda::getCurrentCUDAStream(device.index()).synchronize();
  std::optional<DeviceRandomness> randomness;
  if (op.hasTag(at::Tag::nondeterministic_seeded) && !is_capturing())
    randomness.emplace(device, given);

  // An empty `out=` is resized by the kernel, which needs host memory of its own for that.
  Stack arguments;
  std::vector<size_t> resized;
  for (size_t i = 0; i < given.size(); ++i) {
    const bool grows =
        schema.arguments()[i].is_out() && given[i].isTensor() && !given[i].toTensor().numel();
    if (grows) resized.push_back(i);
    arguments.push_back(grows ? at::empty({0}, given[i].toTensor().options().device(at::kCPU))
                              : argument_on_host(given[i]));
  }
  const Stack results = call_on_host(op, arguments);

  // Give each new result its place on the device.
  Stack places(results.size());
  for (size_t r = 0; r < results.size(); ++r) {
    const auto argument = aliased_argument(schema, r);
    stack->push_back(argument ? given[*argument] : map_tensors(results[r], [&](const Tensor& t) {
      return empty_on(device, t);
    }));
    if (argument && !std::ranges::count(resized, *argument)) continue;
    if (argument) given[*argument].toTensor().resize_(results[r].toTensor().sizes());
    places[r] = map_tensors(stack->back(), on_host);
  }
  const auto deliver = [places](const Stack& values) {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    for (size_t r = 0; r < values.size(); ++r) {
      std::vector<Tensor> targets;
      map_tensors(places[r], [&](const Tensor& target) { return targets.emplace_back(target); });
      if (targets.empty()) continue;
      auto target = targets.begin();
      map_tensors(values[r], [&](const Tensor& value) { return target++->copy_(value); });
    }
  };
  deliver(results);

  std::vector<Use> uses;
  const auto add_uses = [&](const IValue& value, bool writes) {
    map_tensors(value, [&](const Tensor& t) { return uses.emplace_back(t, writes), t; });
  };
  for (size_t i = 0; i < given.size(); ++i) {
    const c10::AliasInfo* alias = schema.arguments()[i].alias_info();
    add_uses(given[i], alias && alias->isWrite());
  }
  for (const IValue& result : torch::jit::last(*stack, results.size())) add_uses(result, true);
  record_operator(device, schema.name(), uses, [=] { deliver(call_on_host(op, arguments)); });
}

// Views, and operators that only allocate or transfer, work on the simulated runtime as they are.
bool needs_replacing(const c10::OperatorHandle& op) {
  const std::string& name = op.operator_name().name;
  if (!name.starts_with("aten::") || !op.hasSchema() ||
      !op.hasKernelForDispatchKey(c10::DispatchKey::CUDA) ||
      !op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
    return false;
  }
  const bool is_view = std::ranges::any_of(op.schema().returns(), [](const c10::Argument& result) {
    return result.alias_info() && !result.alias_info()->isWrite();
  });
  return !is_view && !starts_with_any(name, {"empty", "resize_", "_resize_output_", "set_",
                                             "is_set_to", "record_stream", "_local_scalar_dense",
                                             "_pin_memory", "is_pinned", "_efficientzerotensor",
                                             "_to_sparse", "_nested", "_fused_sdp_choice"});
}

// A graph's pool is left out, since replays rightly use what was freed during the capture.
void follow_allocator(const c10::cuda::CUDACachingAllocator::TraceEntry& entry) {
  if (entry.mempool_.first || entry.mempool_.second) return;
  if (entry.action_ == entry.ALLOC) note_tensor(entry.addr_, entry.size_);
  if (entry.action_ == entry.FREE_REQUESTED) forget_tensor(entry.addr_);
}

struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning&) override {}
};

}  // namespace

Tensor on_host(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  at::DataPtr data(contents(tensor.storage().data()), at::kCPU);
  c10::Storage storage({}, tensor.storage().nbytes(), std::move(data), nullptr, false);
  Tensor view = at::detail::make_tensor<c10::TensorImpl>(
      std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU), tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(),
                                                    tensor.storage_offset());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

Use::Use(const Tensor& tensor, bool writes) : device(tensor.device()), writes(writes) {
  if (!tensor.is_cuda() || tensor.layout() != at::kStrided || !tensor.numel()) return;
  int64_t last = 0;
  for (int dim = 0; dim < tensor.dim(); ++dim) last += (tensor.size(dim) - 1) * tensor.stride(dim);
  start = tensor.const_data_ptr(), bytes = (last + 1) * tensor.element_size();
}

void record_operator(c10::Device device, const std::string& name, const std::vector<Use>& uses,
                     std::function<void()> again) {
  const auto record_on = [&](c10::Device where, std::function<void()> work) {
    const cudaStream_t stream = c10::cuda::getCurrentCUDAStream(where.index()).stream();
    const c10::DeviceGuard guard(where);
    const std::lock_guard lock(runtime_lock);
    const auto note = [=](const Stream& on) {
      ++gpusim_counters.launches;
      for (const Use& use : uses) {
        if (use.device != where) continue;
        (use.writes ? note_write : note_read)(on, use.start, use.bytes, name);
      }
    };
    record(stream_of(stream), [=](const Stream& on) { note(on), work(); });
    note(stream_of(stream));
  };
  record_on(device, again);
  // A foreach operator launches on each device that its tensors are on.
  std::unordered_set<c10::Device> done{device};
  for (const Use& use : uses) {
    if (use.bytes && done.insert(use.device).second) record_on(use.device, [] {});
  }
}

extern "C" void gpusim_replace_operators() {
  c10::cuda::CUDACachingAllocator::init(device_count());
  c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker(follow_allocator);

  IgnoreWarnings ignore;  // torch warns when a kernel is replaced
  const c10::WarningUtils::WarningHandlerGuard quiet(&ignore);
  auto& library =
      *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::CUDA, __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const auto op = dispatcher.findOp(name);
    if (!op || !needs_replacing(*op)) continue;
    real_kernels.emplace(name, op->getComputedKernelForDispatchKey(c10::DispatchKey::CUDA));
    library.impl(c10::toString(name).c_str(),
                 torch::CppFunction::makeFromBoxedFunction<run_operator>());
  }
  library.impl("copy_", TORCH_FN(copy));
}

}  // namespace gpusim
