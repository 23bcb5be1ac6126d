// The Python bindings of a set of kernels, the same for the CPU and CUDA.
#pragma once

#include <pybind11/pybind11.h>

#include <string_view>
#include <tuple>

#include "arithmetic.h"
#include "statistics.h"

namespace gradnorm {

// `context` is the stream for CUDA and the thread count for the CPU. Other integers are addresses.
template <class Context>
void bind_kernels(pybind11::module_& module, void (*measure)(Rows, double, Norms, Context),
                  void (*statistics)(Rows, double, Norms, Tally*, Context),
                  void (*apply)(Rows, Write, Context),
                  void (*fingerprint)(Rows, uint64_t*, Context),
                  void (*follow)(Rows, char* const*, Context)) {
  using Bytes = std::string_view;
  using Number = std::tuple<uintptr_t, bool, double>;
  using Unlocked = pybind11::call_guard<pybind11::gil_scoped_release>;
  static constexpr auto rows_of = [](Bytes bytes) {
    return Rows{reinterpret_cast<const Row*>(bytes.data()), int(bytes.size() / sizeof(Row))};
  };
  static constexpr auto scalar_of = [](const Number& number) {
    const auto [address, is_fp64, value] = number;
    return Scalar{reinterpret_cast<const void*>(address), is_fp64, value};
  };
  using Outputs = std::tuple<uintptr_t, uintptr_t, uintptr_t>;
  static constexpr auto norms_of = [](const Outputs& norms, uintptr_t scratch, Rows rows) {
    const auto [total, per_tensor, rounded] = norms;
    if (!total || !scratch) throw pybind11::value_error("real gradients under a fake mode");
    Norms out{};
    out.total = reinterpret_cast<double*>(total);
    out.per_tensor = reinterpret_cast<double*>(per_tensor);
    out.rounded = reinterpret_cast<float*>(rounded);
    out.use_scratch(reinterpret_cast<double*>(scratch), rows);
    return out;
  };

  module.def(
      "measure",
      [=](Bytes bytes, double p, Outputs norms, uintptr_t scratch, uintptr_t context) {
        const Rows rows = rows_of(bytes);
        measure(rows, p, norms_of(norms, scratch, rows), Context(context));
      },
      Unlocked());
  module.def(
      "statistics",
      [=](Bytes bytes, double p, Outputs norms, uintptr_t scratch, uintptr_t tallies,
          uintptr_t context) {
        const Rows rows = rows_of(bytes);
        statistics(rows, p, norms_of(norms, scratch, rows), reinterpret_cast<Tally*>(tallies),
                   Context(context));
      },
      Unlocked());
  module.def(
      "apply",
      [=](Bytes bytes, std::tuple<int, Number, Number> write, uintptr_t context) {
        const auto [action, value, limit] = write;
        apply(rows_of(bytes), {Action(action), scalar_of(value), scalar_of(limit)},
              Context(context));
      },
      Unlocked());
  module.def(
      "fingerprint",
      [=](Bytes bytes, uintptr_t out, uintptr_t context) {
        fingerprint(rows_of(bytes), reinterpret_cast<uint64_t*>(out), Context(context));
      },
      Unlocked());
  module.def(
      "follow",
      [=](Bytes bytes, Bytes masters, uintptr_t context) {
        follow(rows_of(bytes), reinterpret_cast<char* const*>(masters.data()), Context(context));
      },
      Unlocked());
}

}  // namespace gradnorm
