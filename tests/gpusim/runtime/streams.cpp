#include "streams.h"

#include <pthread.h>

#include <algorithm>
#include <deque>

#include "races.h"

namespace gpusim {
namespace {

struct Event {
  Progress progress;  // empty until it is recorded
  std::weak_ptr<Capture> capture;
  bool captured = false;
  long jobs_before = 0;  // of all streams
};

auto& default_streams = forever<std::map<int, Stream>>();
auto& other_streams = forever<std::deque<Stream>>();
Progress& sleeps = forever<Progress>();  // each stream's first sleep that nobody has waited for
Progress& seen_by_host = forever<Progress>();

long jobs;  // of all streams

// The GPU lags behind, but not without end. Work is done once it has been asked for so often, or
// once so many more jobs have been submitted.
constexpr int kPollsUntilReady = 20, kJobsUntilReady = 16;
auto& polls = forever<std::map<Progress, int>>();

Event& event_of(cudaEvent_t handle) { return *reinterpret_cast<Event*>(handle); }

void merge(Progress& into, const Progress& from) {
  for (const auto& [stream, count] : from) into[stream] = std::max(into[stream], count);
}

bool is_seen(const Progress& progress) {
  return std::ranges::all_of(progress, [](auto& job) { return includes(seen_by_host, job); });
}

// NCCL's watchdog polls from a thread of its own, which tells the program nothing.
bool is_watchdog() {
  char name[16] = {};
  pthread_getname_np(pthread_self(), name, sizeof name);
  return std::string_view(name).starts_with("pt_nccl_");
}

// A query that succeeded at once would hide each race that comes after it.
void query(const Progress& progress, long later_jobs) {
  throw_deferred_error();
  if (std::ranges::any_of(sleeps, [&](auto& sleep) { return includes(progress, sleep); })) {
    throw Error{cudaErrorNotReady, "not ready"};
  }
  if (is_watchdog() || is_seen(progress)) return;
  if (later_jobs < kJobsUntilReady && ++polls[progress] < kPollsUntilReady) {
    throw Error{cudaErrorNotReady, "not ready"};
  }
  host_sees(progress);
}

const Progress& progress_for_host(const Stream& stream, const std::string& call) {
  if (!stream.capture.expired()) {
    spoil_capture(cudaErrorStreamCaptureUnsupported, call + " during a capture");
  }
  forbid_during_capture(call);
  return stream.progress;
}

const Progress& progress_for_host(const Event& event, const std::string& call) {
  if (event.captured) spoil_capture(cudaErrorCapturedEvent, call + " on an event of a capture");
  forbid_during_capture(call);
  return event.progress;
}

}  // namespace

bool includes(const Progress& progress, const Progress::value_type& job) {
  const auto found = progress.find(job.first);
  return (found == progress.end() ? 0 : found->second) >= job.second;
}

Stream& stream_of(cudaStream_t handle) {
  if (uintptr_t(handle) > 2) return *reinterpret_cast<Stream*>(handle);
  return default_streams.try_emplace(current_device(), Stream{current_device()}).first->second;
}

void record(Stream& stream, const Job& job) {
  ++stream.progress[&stream], ++jobs;
  add_to_capture(stream, job);
}

void submit(Stream& stream, const Job& job) {
  record(stream, job);
  job(stream);
}

void start_sleeping(Stream& stream) { sleeps.try_emplace(&stream, ++stream.progress[&stream]); }

void host_sees(const Progress& progress) {
  merge(seen_by_host, progress);
  std::erase_if(polls, [](auto& polled) { return is_seen(polled.first); });
  forget_accesses(progress);
  finish_transfers(progress);
}

void wait_for(const Progress& progress) {
  ++gpusim_counters.syncs;
  std::erase_if(sleeps, [&](auto& sleep) { return includes(progress, sleep); });
  host_sees(progress);
  throw_deferred_error();
  throw_finding();
}

void wait_for_device() {
  Progress all = stream_of(nullptr).progress;
  for (const Stream& stream : other_streams) {
    if (stream.device == current_device()) merge(all, stream.progress);
  }
  wait_for(all);
}

extern "C" {

cudaError_t cudaDeviceSynchronize() {
  return api([] {
    if (is_capturing()) {
      spoil_capture(cudaErrorStreamCaptureUnsupported, "cudaDeviceSynchronize during a capture");
    }
    wait_for_device();
  });
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  return api([&] { *least = 0, *greatest = -3; });
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* handle, unsigned, int priority) {
  return api([&] {
    *handle = cudaStream_t(&other_streams.emplace_back(Stream{current_device(), priority}));
  });
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* handle, unsigned flags) {
  return cudaStreamCreateWithPriority(handle, flags, 0);
}

cudaError_t cudaStreamGetPriority(cudaStream_t handle, int* priority) {
  return api([&] { *priority = stream_of(handle).priority; });
}

cudaError_t cudaStreamSynchronize(cudaStream_t handle) {
  return api([&] { wait_for(progress_for_host(stream_of(handle), "cudaStreamSynchronize")); });
}

cudaError_t cudaStreamQuery(cudaStream_t handle) {
  return api([&] { query(progress_for_host(stream_of(handle), "cudaStreamQuery"), 0); });
}

cudaError_t cudaStreamWaitEvent(cudaStream_t handle, cudaEvent_t event_handle, unsigned flags) {
  return api([&] {
    Stream& stream = stream_of(handle);
    const Event& event = event_of(event_handle);
    if (!event.capture.expired()) {
      if (uintptr_t(handle) <= 2) {
        spoil_capture(cudaErrorStreamCaptureImplicit, "the default stream waits for a capture");
      }
      stream.capture = event.capture;
    } else if (!stream.capture.expired() && !event.progress.empty() && !flags) {
      spoil_capture(cudaErrorStreamCaptureIsolation, "a capture waits for work outside it");
    }
    merge(stream.progress, event.progress);
  });
}

cudaError_t cudaEventCreate(cudaEvent_t* handle) {
  return api([&] { *handle = cudaEvent_t(new Event); });
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* handle, unsigned) {
  return cudaEventCreate(handle);
}
cudaError_t cudaEventDestroy(cudaEvent_t handle) {
  return api([&] { delete &event_of(handle); });
}

cudaError_t cudaEventRecord(cudaEvent_t handle, cudaStream_t stream_handle) {
  return api([&] {
    const Stream& stream = stream_of(stream_handle);
    event_of(handle) = {stream.progress, stream.capture, !stream.capture.expired(), jobs};
  });
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t handle, cudaStream_t stream, unsigned flags) {
  return flags ? report({cudaErrorNotSupported, "external events are not supported"})
               : cudaEventRecord(handle, stream);
}

cudaError_t cudaEventSynchronize(cudaEvent_t handle) {
  return api([&] { wait_for(progress_for_host(event_of(handle), "cudaEventSynchronize")); });
}

cudaError_t cudaEventQuery(cudaEvent_t handle) {
  const Event& event = event_of(handle);
  return api([&] { query(progress_for_host(event, "cudaEventQuery"), jobs - event.jobs_before); });
}

// The simulator has no time to give. Trainers and autotuners still need a number to divide by.
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  return api([&] { *milliseconds = 1; });
}

}  // extern "C"
}  // namespace gpusim
