// Stage 4, decide: all that surrounds a policy's rule. It takes the loss scale off the norms, tests
// for NaN and inf, works out the factors, counts skips, and fills the report and the history.
// The structs are rows of 8-byte words, which gradnorm/backends/structs.py fills in this order.
#pragma once

#include "join.h"

namespace gradnorm {

enum class OnNonfinite : int64_t { skip, raise, poison };

struct Counters {
  int64_t skips, skips_in_a_row, steps, heavy_in_a_row;
};

// A step is heavy if a learnt threshold leaves less than this share of its gradients.
constexpr double kHeavyCoefficient = 0.25;
constexpr int kIdleSteps = 7;  // a prime, so that no cycle of tasks keeps step with it

// A row of the history is each name's norm, and then these.
enum HistoryColumn { kTotal, kLimit, kCoefficient, kLossScale, kSkipped, kHistoryColumns };

// What stays the same from step to step. It lives in the device's memory.
struct DecideTables {
  Wire wire;
  int64_t slots, groups;
  const int32_t* slot_of_name;  // -1 for a name of another rank
  // Group g adds up the names members[group_starts[g]] to members[group_starts[g + 1] - 1].
  const int32_t* group_starts;
  const int32_t* members;
  OnNonfinite on_nonfinite;
  Counters* counters;
  double* factors;  // what the gradients are multiplied by: one, or one for each slot
  uint8_t* state;   // the policy's
  const uint8_t* initial_state;
  int64_t state_bytes;
  int64_t restart_after;  // more heavy steps than light ones, or 0
  float* history;
  int64_t history_length;
};

// A step has one threshold, one for each group, or one for each name.
struct Thresholds {
  int64_t count;
  int64_t first_norm;            // where in `figures` the norms start that they apply to
  const int32_t* index_of_slot;  // null with one threshold
  const int32_t* adaptive;       // whether each follows the policy's state
};

enum Phase : int64_t { kPrepare = 1, kConclude = 2 };  // a policy's rule runs between the two

struct DecideArguments {
  const DecideTables* tables;
  int64_t phases;
  double* figures;  // unscaled norms: the total, each group's and each name's
  Scalar loss_scale;

  // To prepare: the all-reduce's buffer or, if that is null, this rank's own norms.
  const double* buffer;
  const double* total;
  const double* norms;

  // To conclude.
  const Thresholds* thresholds;
  Scalar limit;
  int64_t limit_stride;
  const double* coefficients;  // null, or negative, for min(limit / (norm + 1e-6), 1)
  const bool* skips;           // any of them skips the step
  int64_t skip_count;
  const uint8_t* next_state;
  const double* caps;  // the thresholds that the user has given to the policy
  int64_t cap_count;
  int64_t unscale;  // whether the factors take the loss scale off
  void* report;     // the total, then each threshold, then each coefficient
  int64_t report_fp64;
  bool* flags;  // found_nonfinite and skipped
};

// A scale on the device cannot be refused without a sync, so a bad one gives a NaN norm.
GRADNORM_DEVICE double checked_scale(const Scalar& loss_scale) {
  const double scale = loss_scale.read();
  return scale > 0 && scale < INFINITY ? scale : NAN;
}

template <class Threads>
GRADNORM_DEVICE double group_norm(const double* norms, const int32_t* members, int count, double p,
                                  Threads threads) {
  double peak = 0, nans = 0;
  for (int i = threads.index(); i < count; i += Threads::kCount) {
    const double norm = norms[members[i]];
    nans += norm != norm;
    peak = norm > peak ? norm : peak;
  }
  peak = threads.max(peak);
  if (threads.sum(nans) != 0) return NAN;
  if (p == INFINITY || peak == 0 || peak == INFINITY) return peak;
  double sum = 0;
  for (int i = threads.index(); i < count; i += Threads::kCount) {
    sum += scaled_power(norms[members[i]], peak, p);
  }
  return peak * root(threads.sum(sum), p);
}

// `in.total` and `in.norms` may be the very memory of `in.figures`.
template <class Threads>
GRADNORM_DEVICE void prepare(const DecideArguments& in, const DecideTables& tables,
                             Threads threads) {
  const Wire& wire = tables.wire;
  const double scale = checked_scale(in.loss_scale);
  if (threads.index() == 0) {
    in.figures[0] = (in.buffer ? joined_total(wire, in.buffer) : *in.total) / scale;
  }
  if (in.buffer && !wire.per_name) return;
  double* const norms = in.figures + 1 + tables.groups;
  const double divisor = scale == scale ? scale : 1;  // a bad scale is no parameter's fault
  for (int64_t name = threads.index(); name < wire.names; name += Threads::kCount) {
    const int32_t slot = tables.slot_of_name[name];
    const double norm = in.buffer  ? joined_norm(wire, in.buffer, name)
                        : slot < 0 ? -0.0
                                   : in.norms[slot];
    norms[name] = norm / divisor;
  }
  threads.sync();
  for (int64_t group = 0; group < tables.groups; ++group) {
    const int first = tables.group_starts[group], count = tables.group_starts[group + 1] - first;
    const double norm = group_norm(norms, tables.members + first, count, wire.p, threads);
    if (threads.index() == 0) in.figures[1 + group] = norm;
  }
}

GRADNORM_DEVICE double coefficient_of(const DecideArguments& in, int64_t index) {
  const Thresholds& thresholds = *in.thresholds;
  if (thresholds.adaptive[index] && in.figures[0] == 0) return 1;
  const Scalar norm{nullptr, false, in.figures[thresholds.first_norm + index]};
  if (in.coefficients && !(in.coefficients[index] < 0)) {
    // A rule that divides by the norm gives inf for zeros, which need no factor. Any other inf
    // becomes NaN, which skips the step.
    if (in.coefficients[index] == INFINITY) return norm.value == 0 ? 1 : NAN;
    return in.coefficients[index];
  }
  const Scalar limit{nullptr, false, in.limit.read(index * in.limit_stride)};
  return Write{Action::clip, norm, limit}.operand(0);
}

// Whether a threshold is the user's own, and not one that the policy has learnt.
GRADNORM_DEVICE bool is_users(const DecideArguments& in, double limit) {
  bool found = in.phases & kPrepare;  // no rule has run between the phases
  for (int64_t at = 0; at < in.cap_count; ++at) found |= in.caps[at] == limit;
  return found;
}

GRADNORM_DEVICE void store_in_report(const DecideArguments& in, int64_t at, double value) {
  if (in.report_fp64) {
    static_cast<double*>(in.report)[at] = value;
  } else {
    static_cast<float*>(in.report)[at] = float(value);
  }
}

template <class Threads>
GRADNORM_DEVICE void conclude(const DecideArguments& in, const DecideTables& tables,
                              Threads threads) {
  const Thresholds& thresholds = *in.thresholds;
  const double total = in.figures[0];
  const bool nonfinite = !is_finite(in.report_fp64 ? total : double(float(total)));
  Counters counters = *tables.counters;

  double invalid = 0, heavy = 0, idle = 0, least_limit = INFINITY, least_coefficient = INFINITY;
  for (int64_t i = threads.index(); i < thresholds.count; i += Threads::kCount) {
    const double coefficient = coefficient_of(in, i), limit = in.limit.read(i * in.limit_stride);
    // A bad threshold or coefficient on the device cannot be refused without a sync.
    invalid += coefficient != coefficient || (limit == 0 && is_users(in, limit));
    heavy += thresholds.adaptive[i] && in.figures[thresholds.first_norm + i] > 0 &&
             coefficient < kHeavyCoefficient && !is_users(in, limit);
    idle += thresholds.adaptive[i] && in.figures[thresholds.first_norm + i] == 0;
    least_limit = fmin(least_limit, limit);
    least_coefficient = fmin(least_coefficient, coefficient);
  }
  invalid = threads.sum(invalid), heavy = threads.sum(heavy), idle = threads.sum(idle);
  least_limit = -threads.max(-least_limit), least_coefficient = -threads.max(-least_coefficient);
  bool skipped = nonfinite || invalid != 0;
  for (int64_t at = 0; at < in.skip_count; ++at) skipped |= in.skips[at];

  // A skipped spike is clipped like any step. NaN and inf get the factor 1, which writes nothing.
  const bool poisons = nonfinite && tables.on_nonfinite == OnNonfinite::poison;
  const bool clips = is_finite(total) && invalid == 0 && !poisons;
  const double unclipped = poisons ? NAN : 1;
  for (int64_t i = threads.index(); i < thresholds.count; i += Threads::kCount) {
    store_in_report(in, 1 + i, in.limit.read(i * in.limit_stride));
    store_in_report(in, 1 + thresholds.count + i, clips ? coefficient_of(in, i) : unclipped);
  }
  const double scale = checked_scale(in.loss_scale);
  const int32_t* const index_of_slot = thresholds.index_of_slot;
  for (int64_t slot = threads.index(); slot < (index_of_slot ? tables.slots : 1);
       slot += Threads::kCount) {
    const double coefficient =
        clips ? coefficient_of(in, index_of_slot ? index_of_slot[slot] : 0) : unclipped;
    // A norm that overflows only once it is unscaled must not make the gradients overflow.
    const bool unscales = in.unscale && (!nonfinite || coefficient < 1);
    tables.factors[slot] = unscales ? coefficient / scale : coefficient;
  }

  if (tables.history_length) {
    const int64_t names = tables.wire.names;
    float* const row =
        tables.history + counters.steps % tables.history_length * (names + kHistoryColumns);
    for (int64_t name = threads.index(); name < names; name += Threads::kCount) {
      row[name] = float(in.figures[1 + tables.groups + name]);
    }
    if (threads.index() == 0) {
      row[names + kTotal] = float(total);
      row[names + kLimit] = float(least_limit);
      row[names + kCoefficient] = float(clips ? least_coefficient : unclipped);
      row[names + kLossScale] = float(scale);
      row[names + kSkipped] = skipped;
    }
  }

  counters.steps += 1;
  if (!nonfinite || tables.on_nonfinite != OnNonfinite::raise) {
    counters.skips += skipped;
    counters.skips_in_a_row = skipped ? counters.skips_in_a_row + 1 : 0;
  }
  if (!skipped && total != 0) {
    // A light step takes one heavy step back. It says little if a starved tensor may be idle in it.
    const bool is_light = heavy == 0 && (idle == 0 || counters.steps % kIdleSteps == 0);
    counters.heavy_in_a_row += (heavy != 0) - (is_light && counters.heavy_in_a_row > 0);
  }
  const bool restart = tables.restart_after && counters.heavy_in_a_row >= tables.restart_after;
  if (restart) counters.heavy_in_a_row = 0;

  threads.sync();  // all have read the counters, and a limit that may be part of the state
  // A threshold that has followed zeros could never grow again.
  if (in.next_state && !nonfinite && total != 0) {
    const uint8_t* const next = restart ? tables.initial_state : in.next_state;
    for (int64_t at = threads.index(); at < tables.state_bytes; at += Threads::kCount) {
      tables.state[at] = next[at];
    }
  }
  if (threads.index() == 0) {
    *tables.counters = counters;
    store_in_report(in, 0, total);
    // A rank's fault is no overflow, and must leave the loss scale alone.
    in.flags[0] = nonfinite && !(in.buffer && status_of(in.buffer) != Status::ok);
    in.flags[1] = skipped;
  }
}

template <class Threads>
GRADNORM_DEVICE void decide(const DecideArguments& in, Threads threads) {
  const DecideTables tables = *in.tables;
  if (in.phases & kPrepare) prepare(in, tables, threads);
  threads.sync();
  if (in.phases & kConclude) conclude(in, tables, threads);
}

}  // namespace gradnorm
