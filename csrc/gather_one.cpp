// Gather for the common call: plain tensors on one device, in a single pass.
//
// On a list of many small tensors, that pass takes as long as the read that follows it. So on the
// CPU a second thread starts to measure each tensor as soon as it is in the table.
#include <omp.h>
#include <pybind11/stl.h>

#include <atomic>
#include <exception>
#include <memory>
#include <optional>

#include "cpu/kernels.h"
#include "gather.h"
#include "overlap.h"

namespace py = pybind11;

namespace gradnorm {
namespace {

// The first items tell whether the rest are worth waking a thread for.
constexpr size_t kSampleItems = 16, kLeastItems = 128;
constexpr int64_t kLeastBytes = 1 << 20;

struct OneTable : Table {
  TensorList tensors;  // by slot
  size_t missing = 0;
  bool lacks_subclass = false;  // whether a parameter without a gradient may be a DTensor
  std::unique_ptr<Table> trimmed;
  bool is_prepared = false;

  // Trims shared memory from the rows to write, and raises the versions.
  void prepare_write() {
    if (!is_prepared) {
      if (has_overlap(rows)) {
        trimmed = std::make_unique<Table>(Table{device, rows});
        trimmed->chunks = remove_overlap(trimmed->rows);
      }
      tensors.bump_versions();
      is_prepared = true;
    }
  }
};

class Walk {
 public:
  Walk(const py::tuple& items, bool of_parameters, OneTable& out)
      : items_(items),
        of_parameters_(of_parameters),
        out_(out),
        find_(out.tensors.reader()),
        seen_(items.size()) {
    out.tensors.reserve(items.size());
    out.rows.reserve(items.size());  // the other thread reads them, so they must not move
  }

  // False if some tensor needs the general gather.
  bool until(size_t end) {
    for (; slot_ < end; ++slot_) {
      prefetch_ahead(out_.tensors.reader(), items_, slot_, of_parameters_);
      PyObject* const item = PyTuple_GET_ITEM(items_.ptr(), slot_);
      const TensorRef tensor = of_parameters_ ? gradient_once(items_, slot_, find_, seen_)
                                              : TensorRef{Py_NewRef(item), nullptr};
      out_.tensors.adopt(tensor);
      if (tensor.object == Py_None) {
        ++out_.missing;
        out_.lacks_subclass |= !is_plain(item);
        continue;
      }
      DLTensor view;
      Row row;
      DType dtype;
      if (!describe(out_.tensors.reader(), tensor, false, view, row, dtype)) return false;
      if (out_.missing == slot_) out_.device = view.device;
      if (out_.device.device_id != view.device.device_id) return false;
      out_.append(row, slot_, dtype, true);
      listed_.store(out_.rows.size(), std::memory_order_release);
    }
    return true;
  }

  // Runs on another thread, and touches no Python object.
  void measure_until(const std::atomic<bool>& done, const Row* rows, double p) {
    for (size_t at = 0; !done.load(std::memory_order_relaxed);) {
      if (at == listed_.load(std::memory_order_acquire)) continue;
      const uint32_t index = out_.early.size();
      out_.early.push_back(cpu::chunk_norm(rows[at], index, p));
      if (index + 1 == rows[at].end_chunk()) ++at;
    }
  }

 private:
  const py::tuple& items_;
  const bool of_parameters_;
  OneTable& out_;
  GradientFinder find_;
  IdentitySet seen_;
  size_t slot_ = 0;
  alignas(64) std::atomic<size_t> listed_ = 0;
};

// Null, with nothing changed, unless the kernels take every tensor and all are on one device.
std::unique_ptr<OneTable> gather_one(const py::tuple& items, bool of_parameters, bool write,
                                     double p, int threads) {
  const size_t count = items.size();
  if (count > kMaxTensors) return {};
  auto out = std::make_unique<OneTable>();
  Walk walk(items, of_parameters, *out);
  if (!walk.until(std::min(count, kSampleItems))) return {};
  int64_t sampled = 0;
  for (const Row& row : out->rows) sampled += row.bytes;

  bool fits = false;
  if (!cpu::may_use(threads) || count < kLeastItems ||
      sampled * count / kSampleItems < kLeastBytes || out->device.device_type != kDLCPU) {
    fits = walk.until(count);
  } else {
    std::exception_ptr error;
    std::atomic<bool> done = false;
    const Row* const rows = out->rows.data();
    // With all threads, because OpenMP would end those that a smaller team leaves out.
#pragma omp parallel num_threads(threads)
    if (omp_get_thread_num() == 0) {
      try {
        fits = walk.until(count);
        // Now, while the tensors' objects are still in the cache.
        if (fits && write && !out->lacks_subclass) out->prepare_write();
      } catch (...) {
        error = std::current_exception();
      }
      done = true;
    } else if (omp_get_thread_num() == 1) {
      walk.measure_until(done, rows, p);
    }
    if (error) std::rethrow_exception(error);
  }
  return fits && out->chunks ? std::move(out) : nullptr;
}

// cpu::measure, with scratch memory of its own and without the chunks that have been read.
void measure(const Table& table, double p, std::tuple<uintptr_t, uintptr_t, uintptr_t> norms,
             int threads) {
  const auto [total, per_tensor, rounded] = norms;
  if (!total) throw py::value_error("real gradients under a fake mode");
  const Rows rows{table.rows.data(), int(table.rows.size())};
  Norms out{};
  out.total = reinterpret_cast<double*>(total);
  out.per_tensor = reinterpret_cast<double*>(per_tensor);
  out.rounded = reinterpret_cast<float*>(rounded);
  const std::unique_ptr<double[]> scratch(new double[Norms::scratch_size(rows, per_tensor)]);
  out.use_scratch(scratch.get(), rows);
  cpu::measure_rest(rows, p, out, table.early, threads);
}

// cpu::apply for one float64 factor, without the copy of the table that Python would make.
void scale(const Table& table, uintptr_t factor, int threads) {
  const Write write{Action::scale, {reinterpret_cast<const void*>(factor), true, 0}, {}};
  cpu::apply({table.rows.data(), int(table.rows.size())}, write, threads);
}

// Measures, and clips if there is a limit. It is one function because, with cold caches, each call
// from Python costs as much as a kernel on a short list. `norm` is a double if any gradient is.
void clip_on_cpu(OneTable& table, double p, uintptr_t norm,
                 std::optional<std::tuple<uintptr_t, bool, double>> limit, int threads) {
  double exact = 0;
  const bool is_rounded = norm && !table.has_fp64;  // a fake `norm` is null, which measure refuses
  const uintptr_t total = is_rounded ? reinterpret_cast<uintptr_t>(&exact) : norm;
  if (limit) table.prepare_write();
  const py::gil_scoped_release released;
  measure(table, p, {total, 0, is_rounded ? norm : 0}, threads);
  if (!limit) return;
  const auto [address, is_fp64, value] = *limit;
  const Write write{Action::clip,
                    {reinterpret_cast<const void*>(total), true, 0},
                    {reinterpret_cast<const void*>(address), is_fp64, value}};
  const std::vector<Row>& rows = table.trimmed ? table.trimmed->rows : table.rows;
  cpu::apply({rows.data(), int(rows.size())}, write, threads);
}

// Writes the norm of one CPU tensor to `total`, or returns false if no kernel takes it. A hook
// calls this for each gradient, where a table's Python object would cost more than the rest.
bool measure_on_cpu(py::handle tensor, double p, uintptr_t total, int threads) {
  const auto table = gather_one(py::make_tuple(tensor), false, false, p, 1);
  if (!table || table->device.device_type != kDLCPU) return false;
  const py::gil_scoped_release released;
  measure(*table, p, {total, 0, 0}, threads);
  return true;
}

}  // namespace

void bind_gather_one(py::module_& module) {
  py::class_<OneTable, Table>(module, "OneTable")
      .def_readonly("tensors", &OneTable::tensors)
      .def_readonly("missing", &OneTable::missing)
      .def_readonly("lacks_subclass", &OneTable::lacks_subclass)
      .def("writable", [](py::object self) {
        auto& table = self.cast<OneTable&>();
        table.prepare_write();
        return table.trimmed ? py::cast(*table.trimmed) : self;
      });
  module.def("gather_one", gather_one);
  module.def("clip_on_cpu", clip_on_cpu);
  module.def("measure_on_cpu", measure_on_cpu);
  module.def("scale", scale, py::call_guard<py::gil_scoped_release>());
  module.def("measure", measure, py::prepend(), py::call_guard<py::gil_scoped_release>());
}

}  // namespace gradnorm
