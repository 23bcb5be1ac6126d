// Graph capture and replay.
//
// Captured work does run, because torch's CPU kernels need sound inputs to shape their results.
// Its effect on memory is undone when the capture ends.
#include <thread>
#include <utility>

#include "memory.h"
#include "races.h"

namespace gpusim {

using Graph = std::vector<Job>;

struct Capture {
  unsigned long long id;
  cudaStreamCaptureMode mode;
  std::thread::id thread;
  Snapshot memory_before;
  Graph graph;
  Progress work;                                      // the last job of each captured stream
  std::vector<std::pair<const Stream*, Job>> others;  // jobs of streams that are not captured
  std::string spoiled_by;
  bool had_error = has_deferred_error();
};

namespace {

auto& capture = forever<std::shared_ptr<Capture>>();
unsigned long long captures_begun;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;

Graph& graph_of(void* handle) { return *static_cast<Graph*>(handle); }

void undo(const Capture& ended) {
  restore(ended.memory_before);
  if (!ended.had_error) forget_deferred_error();
  forget_captured_accesses();
  repeating_jobs = true;
  for (const auto& [stream, job] : ended.others) job(*stream);
  repeating_jobs = false;
}

}  // namespace

bool is_capturing() { return capture != nullptr; }

void add_to_capture(Stream& stream, const Job& job) {
  if (!capture) return;
  if (stream.capture.expired()) return void(capture->others.emplace_back(&stream, job));
  capture->graph.push_back(job);
  capture->work[&stream] = stream.progress[&stream];
}

void spoil_capture(cudaError_t code, const std::string& why) {
  if (capture && capture->spoiled_by.empty()) capture->spoiled_by = why;
  throw Error{code, why};
}

void forbid_during_capture(const std::string& call) {
  if (!capture || capture->mode == cudaStreamCaptureModeRelaxed) return;
  const bool forbidden =
      capture->thread == std::this_thread::get_id()
          ? thread_mode != cudaStreamCaptureModeRelaxed
          : thread_mode == cudaStreamCaptureModeGlobal && capture->mode == thread_mode;
  if (forbidden) spoil_capture(cudaErrorStreamCaptureUnsupported, call + " during a capture");
}

extern "C" {

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  return api([&] { std::swap(*mode, thread_mode); });
}

cudaError_t cudaStreamBeginCapture(cudaStream_t handle, cudaStreamCaptureMode mode) {
  return api([&] {
    if (capture) throw Error{cudaErrorNotSupported, "two captures at once are not supported"};
    capture.reset(new Capture{++captures_begun, mode, std::this_thread::get_id(), take_snapshot()});
    stream_of(handle).capture = capture;
  });
}

cudaError_t cudaStreamEndCapture(cudaStream_t handle, cudaGraph_t* graph) {
  return api([&] {
    if (!capture) throw Error{cudaErrorIllegalState, "no capture is under way"};
    Capture ended = std::move(*std::exchange(capture, nullptr));
    drop_captured_transfers();
    undo(ended);
    if (!ended.spoiled_by.empty()) throw Error{cudaErrorStreamCaptureInvalidated, ended.spoiled_by};
    for (const auto& [stream, count] : ended.work) {
      if (stream_of(handle).progress[stream] < count) {
        throw Error{cudaErrorStreamCaptureUnjoined,
                    "a capture ends before a side stream has joined it"};
      }
    }
    *graph = cudaGraph_t(new Graph(std::move(ended.graph)));
  });
}

cudaError_t cudaStreamIsCapturing(cudaStream_t handle, cudaStreamCaptureStatus* status) {
  return api([&] {
    *status = stream_of(handle).capture.expired() ? cudaStreamCaptureStatusNone
              : capture->spoiled_by.empty()       ? cudaStreamCaptureStatusActive
                                                  : cudaStreamCaptureStatusInvalidated;
  });
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t handle, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                     size_t* dependencies) {
  return api([&] {
    cudaStreamIsCapturing(handle, status);
    if (dependencies) *dependencies = 0;
    if (*status == cudaStreamCaptureStatusNone) return;
    if (id) *id = capture->id;
    if (graph) *graph = cudaGraph_t(&capture->graph);
  });
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return api([&] { *count = graph_of(graph).size(); });
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* runnable, cudaGraph_t graph,
                                          unsigned long long) {
  return api([&] { *runnable = cudaGraphExec_t(new Graph(graph_of(graph))); });
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  return api([&] {
    for (const Job& job : graph_of(graph)) submit(stream_of(stream), job);
  });
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  return api([&] { delete &graph_of(graph); });
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  return api([&] { delete &graph_of(graph); });
}

}  // extern "C"
}  // namespace gpusim
