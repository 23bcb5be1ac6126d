// Stage 3, join: packs and unpacks the float64 buffer of the all-reduce.
// The structs are rows of 8-byte words, which gradnorm/backends/structs.py fills in this order.
#pragma once

#include <string.h>

#include "threads.h"

namespace gradnorm {

// The buffer is a header, the total, a fault code for each name and, with `per_name`, a count of
// gradients and a norm for each name. Ranks add it up or, with the inf-norm, take its maximum.
struct Wire {
  double p;
  // A sum of powers can overflow or vanish, so a norm is sent in several units, the powers of two
  // from `first_exponent` on. A maximum needs just one, and has a step of 0.
  int64_t units;
  double first_exponent, exponent_step;
  int64_t names, per_name;

  GRADNORM_INLINE bool by_maximum() const { return exponent_step == 0; }
};

// Each of these survives both a sum and a maximum, so it is read right even if ranks differ in p.
enum Header {
  kFailed,                   // the codes of the ranks that have failed
  kHasFp64,                  // nonzero if any rank has an fp64 gradient
  kHasAny,                   // nonzero if any rank has a gradient
  kSumRanks,                 // how many ranks add up
  kMaxRanks,                 // nonzero if any rank takes the maximum
  kAbsent,                   // a hash of the missing DTensor gradients, and its mirror image
  kSignature = kAbsent + 2,  // two halves of a hash of the settings, each with a check value
  kHeaderSize = kSignature + 4
};
constexpr double kMirror = 0x1p50;

enum class Status { ok, failed, settings_differ, gradients_differ };

GRADNORM_INLINE Status status_of(const double* header) {
  if (header[kFailed] != 0) return Status::failed;
  const double ranks = header[kSumRanks];
  if (ranks != 0 && header[kMaxRanks] != 0) return Status::settings_differ;
  for (int at = kSignature; at < kHeaderSize; at += 2) {
    // Numbers are equal if their variance is 0, or if the largest is also the smallest.
    const double mean = header[at] / (ranks != 0 ? ranks : 1);
    const bool equal = ranks != 0 ? mean == floor(mean) && header[at + 1] == ranks * mean * mean
                                  : header[at] + header[at + 1] == kMirror;
    if (!equal) return Status::settings_differ;
  }
  const bool balanced = header[kAbsent] + header[kAbsent + 1] == (ranks != 0 ? 0 : kMirror);
  return balanced ? Status::ok : Status::gradients_differ;
}

struct PackArguments {
  Wire wire;
  double* buffer;
  int64_t size;            // of the buffer, whose unused end is zeroed
  const double* total;     // null to send the header alone
  const double* norms;     // by slot, -0.0 without a gradient
  const int32_t* sources;  // by name: twice its slot, plus 1 if this copy counts; or -1
  double rank_code;
  int64_t failed, has_fp64, has_any;
  double absent;
  uint64_t signature;
  Scalar limit, loss_scale;  // these enter the signature here, since the host may not know them
};

GRADNORM_DEVICE uint64_t bits_of(double x) {
  uint64_t bits;
  memcpy(&bits, &x, sizeof bits);
  return bits;
}

// A slot without a gradient has the norm -0.0.
GRADNORM_DEVICE bool is_present(double norm) { return bits_of(norm) != uint64_t{1} << 63; }

// x times 2^exponent, in two steps, because that power alone may be denormal or overflow.
GRADNORM_DEVICE double shifted(double x, double exponent) {
  const double half = exp2(exponent / 2);
  return x * half * half;
}

GRADNORM_DEVICE double encode_norm(const Wire& wire, double norm, int64_t unit) {
  // Only a positive NaN has bits above inf's, and a GPU's fabs leaves a NaN its sign.
  if (wire.by_maximum()) return norm == norm ? fabs(norm) : NAN;
  const double x = shifted(fabs(norm), -(wire.first_exponent + unit * wire.exponent_step));
  return wire.p == 1 ? x : wire.p == 2 ? x * x : pow(x, wire.p);
}

// From the smallest unit that has not overflowed.
GRADNORM_DEVICE double decode_norm(const Wire& wire, const double* sums) {
  if (wire.by_maximum()) return *sums;
  double norm = INFINITY;
  for (int64_t unit = 0; unit < wire.units && norm == INFINITY; ++unit) {
    norm = shifted(root(sums[unit], wire.p), wire.first_exponent + unit * wire.exponent_step);
  }
  return norm;
}

GRADNORM_DEVICE void pack_header(const PackArguments& in) {
  double* header = in.buffer;
  const bool by_maximum = in.wire.by_maximum();
  header[kFailed] = in.failed ? in.rank_code : 0;
  header[kHasFp64] = double(in.has_fp64);
  header[kHasAny] = double(in.has_any);
  header[kSumRanks] = !by_maximum;
  header[kMaxRanks] = by_maximum;
  header[kAbsent] = in.absent;
  header[kAbsent + 1] = by_maximum ? kMirror - in.absent : 0;
  uint64_t hash = mix(mix(in.signature + bits_of(in.limit.read())) + bits_of(in.loss_scale.read()));
  // 16 bits at a time, so that the sum of squares is exact on a million ranks.
  for (int at = kSignature; at < kHeaderSize; at += 2, hash >>= 16) {
    const double part = double(hash & 0xffff);
    header[at] = part;
    header[at + 1] = by_maximum ? kMirror - part : part * part;
  }
}

template <class Threads>
GRADNORM_DEVICE void pack(const PackArguments& in, Threads threads) {
  const Wire& wire = in.wire;
  if (threads.index() == 0) pack_header(in);
  double* const totals = in.buffer + kHeaderSize;
  const int64_t used = wire.units + wire.names * (wire.per_name ? 2 + wire.units : 1);
  for (int64_t at = (in.total ? used : 0) + threads.index(); kHeaderSize + at < in.size;
       at += Threads::kCount) {
    totals[at] = 0;
  }
  if (!in.total) return;
  for (int64_t unit = threads.index(); unit < wire.units; unit += Threads::kCount) {
    totals[unit] = encode_norm(wire, *in.total, unit);
  }
  double* const faults = totals + wire.units;
  for (int64_t name = threads.index(); name < wire.names; name += Threads::kCount) {
    const int32_t source = in.sources[name];
    const double norm = source < 0 ? -0.0 : in.norms[source / 2];
    faults[name] = is_finite(norm) ? 0 : in.rank_code;
    if (!wire.per_name) continue;
    faults[wire.names + name] = is_present(norm);
    // A copy that another rank counts adds nothing, but its NaN or inf still shows.
    const double share = source & 1 || !is_finite(norm) ? norm : 0;
    double* const sums = faults + 2 * wire.names + name * wire.units;
    for (int64_t unit = 0; unit < wire.units; ++unit) sums[unit] = encode_norm(wire, share, unit);
  }
}

// NaN after a fault on any rank, which the host may learn of only some steps later.
GRADNORM_DEVICE double joined_total(const Wire& wire, const double* buffer) {
  return status_of(buffer) == Status::ok ? decode_norm(wire, buffer + kHeaderSize) : NAN;
}

GRADNORM_DEVICE double joined_norm(const Wire& wire, const double* buffer, int64_t name) {
  const double* const holders = buffer + kHeaderSize + wire.units + wire.names;
  return holders[name] == 0 ? -0.0 : decode_norm(wire, holders + wire.names + name * wire.units);
}

// For the drop-in functions. A Clipper unpacks in its decide kernel.
struct UnpackArguments {
  Wire wire;
  const double* buffer;
  double* total;
  float* rounded;
};

template <class Threads>
GRADNORM_DEVICE void unpack(const UnpackArguments& in, Threads threads) {
  if (threads.index()) return;
  const double total = joined_total(in.wire, in.buffer);
  // A drop-in has no step to skip. After a fault, inf makes it zero the gradients.
  *in.total = status_of(in.buffer) == Status::ok ? total : INFINITY;
  *in.rounded = float(*in.total);
}

}  // namespace gradnorm
