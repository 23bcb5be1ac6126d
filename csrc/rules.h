// The rules of the built-in policies, which run between the two phases of decide. Each is the
// `decide` of its class in gradnorm/policies, in one launch. A block takes one group.
// The structs are rows of 8-byte words, which gradnorm/stages/rules.py fills in this order.
#pragma once

#include "threads.h"

namespace gradnorm {

enum class RuleKind : int64_t { fixed, per_tensor, clip_meter, zclip, autoclip, adagc };

// A SkipSpikes, or none if `length` is 0.
struct Spikes {
  int64_t window;  // where in the state it starts
  int64_t length, warmup_steps;
  double sigmas;
};

struct RuleRow {
  RuleKind kind;
  int64_t norm;            // the group's place in `figures`
  int64_t cap;             // its threshold's place in `caps`
  const int32_t* outputs;  // the thresholds that it sets: its own, or those of its names
  int64_t output_count;
  double settings[4];
  int64_t state[3];   // where the rule's tensors start
  Spikes own, outer;  // around this group, and around all
};

struct RulesArguments {
  const RuleRow* rows;
  int64_t count;
  const double* figures;
  const double* name_norms;
  const double* caps;
  const double* state;
  double* next_state;
  double* limits;
  double* coefficients;
  bool* skips;  // by row
};

// Unlike fmin and fmax, these keep a NaN, as torch's do.
GRADNORM_DEVICE double smaller(double x, double y) { return x < y || x != x ? x : y; }
GRADNORM_DEVICE double larger(double x, double y) { return x > y || x != x ? x : y; }

// Exact at both ends.
GRADNORM_DEVICE double between(double from, double to, double weight) {
  return weight < 0.5 ? from + weight * (to - from) : to - (to - from) * (1 - weight);
}

GRADNORM_DEVICE double coefficient_for(double norm, double limit) {
  return Write{Action::clip, {nullptr, false, norm}, {nullptr, false, limit}}.operand(0);
}

// Writes the next state, which is the old one unless the rule learns from this step.
struct NextState {
  const double* old;
  double* next;
  bool learns;

  GRADNORM_DEVICE void set(int64_t at, double value) const { next[at] = learns ? value : old[at]; }

  template <class Threads>
  GRADNORM_DEVICE void push(int64_t window, int64_t length, double value, Threads threads) const {
    for (int64_t i = threads.index(); i < length; i += Threads::kCount) {
      set(window + i, i + 1 < length ? old[window + i + 1] : value);
    }
  }
};

template <class Threads>
GRADNORM_DEVICE bool skip_spikes(const Spikes& spikes, double norm, NextState state, bool writes,
                                 Threads threads) {
  if (!spikes.length) return false;
  const double* const window = state.old + spikes.window;
  double count = 0, sum = 0, squares = 0;
  for (int64_t i = threads.index(); i < spikes.length; i += Threads::kCount) {
    if (window[i] == window[i]) count += 1, sum += window[i];
  }
  count = threads.sum(count);
  const double mean = threads.sum(sum) / count;
  for (int64_t i = threads.index(); i < spikes.length; i += Threads::kCount) {
    if (window[i] == window[i]) squares += (window[i] - mean) * (window[i] - mean);
  }
  const double bound = mean + spikes.sigmas * sqrt(threads.sum(squares) / count);
  const double entering = bound > 0 ? smaller(norm, 2 * bound) : norm;
  if (writes) state.push(spikes.window, spikes.length, entering, threads);
  return norm > bound * (1 + 1e-12) && window[spikes.length - spikes.warmup_steps] >= 0;
}

// How a window's finite values lie around a bound.
struct Split {
  double count, below, above;  // those up to the bound, the largest of them, and the next
};

// `latest` takes the place of the window's oldest value.
template <class Threads>
GRADNORM_DEVICE Split split_at(double bound, const double* window, int64_t length, double latest,
                               Threads threads) {
  Split split{0, -INFINITY, INFINITY};
  for (int64_t i = threads.index(); i < length; i += Threads::kCount) {
    const double x = i ? window[i] : latest;
    const bool is_below = x <= bound;
    split.count += is_below;
    split.below = is_below && x > split.below ? x : split.below;
    split.above = !is_below && x < split.above ? x : split.above;
  }
  return {threads.sum(split.count), threads.max(split.below), -threads.max(-split.above)};
}

// By bisection, which needs no memory to sort in. Both ends are always values of the window.
template <class Threads>
GRADNORM_DEVICE double percentile_of(const double* window, int64_t length, double latest,
                                     double percentile, Threads threads) {
  const Split all = split_at(0x1.fffffffffffffp1023, window, length, latest, threads);
  if (!all.count) return NAN;
  const double place = (all.count - 1) * percentile / 100, rank = floor(place);
  double low = split_at(-1, window, length, latest, threads).above, high = all.below;
  while (low < high) {
    const double middle = low + (high - low) / 2;
    const Split split = split_at(middle < high ? middle : low, window, length, latest, threads);
    if (split.count > rank) {
      high = split.below;
    } else {
      low = split.above;
    }
  }
  const Split found = split_at(low, window, length, latest, threads);
  return place == rank || found.count > rank + 1 ? low : between(low, found.above, place - rank);
}

template <class Threads>
GRADNORM_DEVICE void rules(const RulesArguments& in, int64_t index, Threads threads) {
  const RuleRow& row = in.rows[index];
  const double norm = in.figures[row.norm], cap = in.caps[row.cap];
  const double *const old = in.state, *const settings = row.settings;
  NextState state{old, in.next_state, true};
  const bool all_skip = skip_spikes(row.outer, in.figures[0], state, index == 0, threads);
  state.learns = norm > 0 && !all_skip;
  const bool skips = skip_spikes(row.own, norm, state, true, threads);
  state.learns &= !skips;
  const bool is_first = threads.index() == 0;
  if (is_first) in.skips[index] = all_skip || skips;

  double limit = cap;
  if (row.kind == RuleKind::clip_meter) {
    const double mom = settings[0], thresh = settings[1];
    const double before = old[row.state[0]] > 0 ? old[row.state[0]] : norm;
    double seen = smaller(norm, before * (1 + thresh));
    if (settings[2]) seen = larger(seen, before * (1 - thresh));
    const double value = between(before, seen, 1 - mom);
    if (is_first) state.set(row.state[0], value);
    limit = settings[3] ? value : value * (1 + thresh);
  } else if (row.kind == RuleKind::zclip) {
    const double steps = old[row.state[0]] + 1, mean = old[row.state[1]];
    const double variance = old[row.state[2]], deviation = sqrt(variance);
    const double z = (norm - mean) / (deviation + 1e-6), z_thresh = settings[1];
    const bool warming = steps <= settings[2];
    const double target =
        z > z_thresh && !warming ? mean + z_thresh * z_thresh * deviation / z : norm;
    const double rate = warming ? 1 / steps : 1 - settings[0];
    const double new_mean = between(mean, target, rate);
    const double square = (target - new_mean) * (target - (warming ? mean : new_mean));
    if (is_first) {
      state.set(row.state[0], steps);
      state.set(row.state[1], new_mean);
      state.set(row.state[2], between(variance, square, rate));
    }
    if (!warming) limit = smaller(target, cap);
  } else if (row.kind == RuleKind::autoclip) {
    limit = percentile_of(old + row.state[0], int64_t(settings[1]), norm, settings[0], threads);
    state.push(row.state[0], int64_t(settings[1]), norm, threads);
  } else if (row.kind == RuleKind::adagc && is_first) {
    state.set(row.state[0], old[row.state[0]] + 1);
  }

  double shared = coefficient_for(norm, limit);
  if (row.kind == RuleKind::zclip) shared = norm <= limit ? 1 : limit / (norm + 1e-6);
  for (int64_t i = threads.index(); i < row.output_count; i += Threads::kCount) {
    const int32_t output = row.outputs[i];
    double own_limit = limit, coefficient = shared;
    if (row.kind == RuleKind::per_tensor) {
      coefficient = coefficient_for(in.name_norms[output], limit);
    } else if (row.kind == RuleKind::adagc) {
      const double own = in.name_norms[output], gamma = old[row.state[1] + i];
      const bool adaptive = gamma > 0 && old[row.state[0]] + 1 > settings[2];
      if (adaptive)
        own_limit = settings[0] * gamma, coefficient = smaller(own_limit / fabs(own), 1);
      const double clipped = coefficient * own;
      const double least = gamma > 0 ? smaller(gamma, clipped) : clipped;
      const double updated = adaptive ? between(gamma, clipped, 1 - settings[1]) : least;
      state.set(row.state[1] + i, own > 0 ? updated : gamma);
    }
    in.limits[output] = own_limit;
    in.coefficients[output] = coefficient;
  }
}

}  // namespace gradnorm
