// Copies. One to or from pinned memory stays in flight until the host has waited for it.
#include <algorithm>
#include <cstring>

#include "memory.h"
#include "races.h"

namespace gpusim {
namespace {

struct Transfer {
  const Stream* stream;
  long position;  // in the stream
  char* host;
  std::string bytes;
  bool to_host, captured;
};

auto& in_flight = forever<std::vector<Transfer>>();

void finish(const Transfer& transfer) {
  if (transfer.to_host) {
    transfer.bytes.copy(transfer.host, transfer.bytes.size());
  } else if (transfer.bytes != std::string_view(transfer.host, transfer.bytes.size())) {
    defer_finding("pinned memory changed before the host waited for a copy from it");
  }
}

void finish_if(auto is_done) {
  const auto done = std::ranges::stable_partition(in_flight, std::not_fn(is_done));
  std::ranges::for_each(done, finish);
  in_flight.erase(done.begin(), done.end());
}

// The device sees what earlier copies will write to the host. Returns whether there were any.
bool overlay_transfers(char* to, const char* host, size_t count) {
  bool any = false;
  for (const Transfer& transfer : in_flight) {
    const char* start = std::max<const char*>(host, transfer.host);
    const char* end = std::min<const char*>(host + count, transfer.host + transfer.bytes.size());
    if (!transfer.to_host || start >= end) continue;
    transfer.bytes.copy(to + (start - host), end - start, start - transfer.host);
    any = true;
  }
  return any;
}

void copy_now(const Stream& stream, char* to, const char* from, size_t count) {
  note_read(stream, from, count, "a copy");
  note_write(stream, to, count, "a copy");
  const bool to_host = !is_on_device(to);
  char* const host = to_host ? to : const_cast<char*>(from);
  if (!to_host) std::memmove(contents(to), contents(from), count);
  if (is_on_device(host)) return;
  ++gpusim_counters.transfers;
  if (!is_pinned(host)) {
    if (to_host) std::memmove(to, contents(from), count);
  } else if (to_host || !overlay_transfers(contents(to), host, count)) {
    in_flight.push_back({&stream, stream.progress.at(&stream), host,
                         std::string(contents(from), count), to_host, !stream.capture.expired()});
  }
}

}  // namespace

void finish_transfers(const Progress& progress) {
  finish_if([&](const Transfer& transfer) {
    return includes(progress, {transfer.stream, transfer.position});
  });
}

void finish_all_transfers() {
  finish_if([](const Transfer&) { return true; });
}
void drop_captured_transfers() {
  std::erase_if(in_flight, [](auto& transfer) { return transfer.captured; });
}

extern "C" {

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t count, cudaMemcpyKind,
                            cudaStream_t handle) {
  return api([&] {
    if (dry_run) return;
    Stream& stream = stream_of(handle);
    // A copy to pageable memory returns only when it is done.
    const bool blocks = !is_on_device(to) && !is_pinned(to) && stream.capture.expired();
    if (blocks) finish_transfers(stream.progress);
    submit(stream, [=](const Stream& on) { copy_now(on, (char*)to, (const char*)from, count); });
    if (blocks) host_sees(stream.progress);
  });
}

cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t count,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, count, cudaMemcpyDefault, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t count, cudaMemcpyKind kind) {
  const cudaError_t code = cudaMemcpyAsync(to, from, count, kind, nullptr);
  return code ? code : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t count, cudaStream_t stream) {
  return api([&] {
    if (dry_run) return;
    submit(stream_of(stream), [=](const Stream& on) {
      note_write(on, to, count, "a memset");
      std::memset(contents(to), value, count);
    });
  });
}

}  // extern "C"
}  // namespace gpusim
