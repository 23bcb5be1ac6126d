// Streams, and what the host may see of their work.
//
// Work runs as soon as it is submitted. What stays asynchronous is the part that the host could
// notice: a copy to pinned memory arrives only when the host has waited for it, and an
// event is not ready when it is first asked.
#pragma once

#include <functional>
#include <map>
#include <memory>
#include <vector>

#include "api.h"

namespace gpusim {

struct Stream;
struct Capture;
// A job is told its stream, because a graph may be replayed on any.
using Job = std::function<void(const Stream&)>;

// For each stream, the number of its jobs that are known to come before some point.
using Progress = std::map<const Stream*, long>;

bool includes(const Progress& progress, const Progress::value_type& job);

struct Stream {
  int device, priority = 0;
  Progress progress;
  std::weak_ptr<Capture> capture;
};

// The handles 0, 1 and 2 all stand for the current device's default stream.
Stream& stream_of(cudaStream_t handle);

// Runs a job, and records it if the stream is being captured.
void submit(Stream& stream, const Job& job);
// Only counts and records a job, which the caller runs if it should.
void record(Stream& stream, const Job& job);

// Keeps the stream busy until the host waits for it, as torch.cuda._sleep asks.
void start_sleeping(Stream& stream);
// The host has learnt that these jobs are done.
void host_sees(const Progress& progress);
void wait_for(const Progress& progress);
void wait_for_device();

// transfers.cpp
void finish_transfers(const Progress& progress);
void finish_all_transfers();
void drop_captured_transfers();

// graphs.cpp
bool is_capturing();
void add_to_capture(Stream& stream, const Job& job);
// Throws for a call that CUDA forbids in this thread while any stream is being captured.
void forbid_during_capture(const std::string& call);
[[noreturn]] void spoil_capture(cudaError_t code, const std::string& why);

}  // namespace gpusim
