// Collectives, and send and recv. Each is an exchange of whole buffers, done before it returns.
#include <numeric>
#include <utility>

#include "../runtime/memory.h"
#include "../runtime/races.h"
#include "communicator.h"
#include "reductions.h"

namespace gpusim {
namespace {

using nccl::size_of;
using Buffers = std::vector<std::string>;

// The scalars of ncclRedOpCreatePreMulSum. Their operations are numbered after the built-in ones.
auto& factors = forever<Buffers>();

char* checked(int device, const void* buffer, size_t bytes) {
  if (bytes) find_allocation(device, uint64_t(buffer), bytes);
  return contents(buffer);
}

// A capture only records the job, since the other ranks need not be capturing just now.
void enqueue(cudaStream_t handle, const Job& job) {
  Stream& stream = stream_of(handle);
  if (!stream.capture.expired()) return record(stream, job);
  if (is_capturing()) throw std::runtime_error("a collective beside a capture is not supported");
  submit(stream, job);
}

// Every rank gets every rank's input, and `combine` makes this rank's output of them. NCCL would
// hang or return nonsense where ranks disagree on the call, and this says so.
ncclResult_t collective(const std::string& name, const void* input, size_t count,
                        ncclDataType_t type, void* output, ncclComm_t comm, cudaStream_t stream,
                        std::function<std::string(const Buffers&)> combine) {
  const std::string call =
      name + " of " + std::to_string(count) + " elements of type " + std::to_string(type);
  const size_t bytes = input ? count * size_of(type) : 0;
  return nccl_api([&] {
    enqueue(stream, [=, peers = comm->peers, device = comm->device](const Stream& on) {
      ++gpusim_counters.collectives;
      for (const std::string& other : peers->all_gather(call)) {
        if (other != call)
          throw std::runtime_error("this rank calls " + call + ", and another " + other);
      }
      const std::string result = combine(peers->all_gather({checked(device, input, bytes), bytes}));
      result.copy(checked(device, output, result.size()), result.size());
      note_read(on, input, bytes, "NCCL's " + name);
      note_write(on, output, result.size(), "NCCL's " + name);
    });
  });
}

auto reduction(ncclDataType_t type, ncclRedOp_t op) {
  const std::string factor = op < ncclNumOps ? "" : factors.at(op - ncclNumOps);
  return [=](const Buffers& inputs) { return nccl::reduce(inputs, type, op, factor); };
}

std::string joined(const Buffers& parts) {
  return std::accumulate(parts.begin(), parts.end(), std::string());
}

// This rank's share of each input.
Buffers shares(Buffers inputs, int rank) {
  const size_t bytes = inputs[0].size() / inputs.size();
  for (std::string& input : inputs) input = input.substr(rank * bytes, bytes);
  return inputs;
}

// Sends and receives wait for the end of their group, and then go together.
struct PointToPoint {
  bool sends;
  const void* buffer;
  size_t bytes;
  int peer;
  ncclComm comm;
  cudaStream_t stream;
};

thread_local int open_groups;
thread_local std::vector<PointToPoint> grouped;

void exchange(const std::vector<PointToPoint>& calls, const Stream& stream) {
  const ncclComm& comm = calls[0].comm;
  std::vector<nccl::Message> outgoing;
  std::vector<int> sources;
  for (const PointToPoint& call : calls) {
    if (call.comm.peers != comm.peers) {
      throw std::runtime_error("send and recv on two communicators in one group are not supported");
    }
    const char* const data = checked(comm.device, call.buffer, call.bytes);
    (call.sends ? note_read : note_write)(stream, call.buffer, call.bytes, "NCCL's send or recv");
    call.sends ? outgoing.push_back({call.peer, {data, call.bytes}}) : sources.push_back(call.peer);
  }
  const Buffers received = comm.peers->exchange(outgoing, sources);
  auto next = received.begin();
  for (const PointToPoint& call : calls) {
    if (call.sends) continue;
    if (next->size() != call.bytes) throw std::runtime_error("send and recv differ in size");
    next++->copy(contents(call.buffer), call.bytes);
  }
}

ncclResult_t add_to_group(PointToPoint call) {
  ncclGroupStart();
  grouped.push_back(call);
  return ncclGroupEnd();
}

}  // namespace

extern "C" {

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective("all-reduce", input, count, type, output, comm, stream, reduction(type, op));
}

ncclResult_t ncclReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return collective("reduce", input, count, type, output, comm, stream,
                    [reduce = reduction(type, op), is_root = comm->peers->rank == root](
                        const Buffers& inputs) { return is_root ? reduce(inputs) : ""; });
}

ncclResult_t ncclReduceScatter(const void* input, void* output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return collective("reduce-scatter", input, count * comm->peers->size, type, output, comm, stream,
                    [reduce = reduction(type, op), rank = comm->peers->rank](
                        const Buffers& inputs) { return reduce(shares(inputs, rank)); });
}

ncclResult_t ncclAllGather(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  return collective("all-gather", input, count, type, output, comm, stream, joined);
}

ncclResult_t ncclAlltoAll(const void* input, void* output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return collective(
      "all-to-all", input, count * comm->peers->size, type, output, comm, stream,
      [rank = comm->peers->rank](const Buffers& inputs) { return joined(shares(inputs, rank)); });
}

ncclResult_t ncclBroadcast(const void* input, void* output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return collective("broadcast from " + std::to_string(root),
                    comm->peers->rank == root ? input : nullptr, count, type, output, comm, stream,
                    [=](const Buffers& inputs) { return inputs[root]; });
}

ncclResult_t ncclBcast(void* buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t* op, void* scalar, ncclDataType_t type,
                                      ncclScalarResidence_t, ncclComm_t) {
  return nccl_api([&] {
    *op = ncclRedOp_t(ncclNumOps + factors.size());
    factors.emplace_back(contents(scalar), size_of(type));
  });
}

ncclResult_t ncclRedOpDestroy(ncclRedOp_t, ncclComm_t) { return ncclSuccess; }

ncclResult_t ncclSend(const void* buffer, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return add_to_group({true, buffer, count * size_of(type), peer, *comm, stream});
}

ncclResult_t ncclRecv(void* buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return add_to_group({false, buffer, count * size_of(type), peer, *comm, stream});
}

ncclResult_t ncclGroupStart() {
  return nccl_api([] { ++open_groups; });
}

ncclResult_t ncclGroupEnd() {
  return nccl_api([] {
    if (--open_groups || grouped.empty()) return;
    const auto calls = std::exchange(grouped, {});
    enqueue(calls[0].stream, [=](const Stream& on) { exchange(calls, on); });
  });
}

ncclResult_t ncclGather(const void* input, void* output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream) {
  return collective("gather", input, count, type, output, comm, stream,
                    [is_root = comm->peers->rank == root](const Buffers& inputs) {
                      return is_root ? joined(inputs) : "";
                    });
}

}  // extern "C"
}  // namespace gpusim
