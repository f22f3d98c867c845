// Passes over one row of embeddings or of logits. Rows of logits are padded with kAbsent.
#pragma once

#include "cpu/api.h"
#include "cpu/simd.h"
#include "row_rule.h"

namespace uota::cpu {
namespace {

// A second thread pays for itself from about this many multiply-adds.
constexpr int64_t kWorkPerThread = 200000;
constexpr int64_t kWorkPerPass = 16;  // what an element of a memory-bound pass costs, in multiply-adds

// Longer sums go in blocks, or their small terms would be rounded away.
constexpr int kLongestSum = 512;

UOTA_SHARED int threads_for(int64_t work, int threads) {
  return work / kWorkPerThread < threads ? static_cast<int>(work / kWorkPerThread) + (work < kWorkPerThread) : threads;
}

inline void prepare_row(const Rows& rows, int row, const Units& units) {
  const char* source = row_address(rows, row);
  const Dtype dtype = rows.dtype;
  const int features = units.features, length = padded(features);
  float* unit = units.values + row * unit_stride(features);
  float inverse = 1.f;
  if (units.normalise) {
    Floats even{}, odd{};
    for (int at = 0; at < features; at += 2 * kLanes) {
      const Floats first = read_row(source, dtype, at, features),
                   second = read_row(source, dtype, at + kLanes, features);
      even += first * first;
      odd += second * second;
    }
    inverse = inverse_length(sum(even + odd));
  }
  for (int at = 0; at < length; at += kLanes) store(unit + at, read_row(source, dtype, at, features) * inverse);
  units.inverse[row] = inverse;
}

inline void pad(float* logits, int count) {
  for (int j = count; j < padded(count); ++j) logits[j] = kAbsent;
}

inline int argmax(const float* logits, int count) {
  constexpr int kBlock = 256;
  Floats best = splat(kAbsent);
  for (int j = 0; j < count; j += kLanes) best = larger(load(logits + j), best);
  const float top = largest(best);
  Floats first = splat(kAbsent);  // minus the index, so that the largest is the first
  int found = 0;
  // Floats count exactly only to 2^24, so the search restarts in blocks.
  for (; found < count; found += kBlock) {
    for (int j = found; j < least(found + kBlock, count); j += kLanes) {
      first = larger(load(logits + j) == top ? -__builtin_convertvector(lanes_from(j - found), Floats) : first, first);
    }
    if (largest(first) > kAbsent) return least(found - static_cast<int>(largest(first)), count - 1);
  }
  return 0;
}

inline Split split_at(const float* logits, int count, int label) {
  auto others = [&](int j) { return lanes_from(j) == label ? splat(kAbsent) : load(logits + j); };
  Floats best = splat(kAbsent);
  for (int j = 0; j < count; j += kLanes) best = larger(others(j), best);
  const float top = largest(best);
  double total = 0, moment = 0;
  for (int first = 0; first < count; first += kLongestSum) {
    Floats totals{}, moments{};
    for (int j = first; j < least(first + kLongestSum, count); j += kLanes) {
      const Floats below = others(j) - top, weight = exp(below);
      totals += weight;
      moments += weight * below;
    }
    total += sum(totals);
    moment += sum(moments);
  }
  return {label, logits[label], top + logf(static_cast<float>(total)), top + static_cast<float>(moment / total)};
}

inline Split split_at_peak(const float* logits, int count) { return split_at(logits, count, argmax(logits, count)); }

struct Judged {
  Split split;
  Lesson lesson;
};

// Both views of one image: rows `row` and `row + 1`, whose logits lie one after the other.
inline void judge_pair(const float* logits, int classes, int row, const Rule& rule, Judged judged[2]) {
  Vote votes[2];
  for (int view = 0; view < 2; ++view) {
    const Split peak = judged[view].split = split_at_peak(logits + view * padded(classes), classes);
    const float sureness = confidence(peak);
    votes[view] = vote(rule, classes, row, peak.label, sureness);
    if (is_in(sureness, rule.in.delta)) __atomic_fetch_add(rule.in.count + peak.label, 1, __ATOMIC_RELAXED);
    if (is_out(sureness, rule.out.delta)) __atomic_fetch_add(rule.out.count + peak.label, 1, __ATOMIC_RELAXED);
  }
  for (int view = 0; view < 2; ++view) {
    const Vote& told = votes[1 - view];
    Split& split = judged[view].split;
    if (teaches(told) && told.label != split.label)
      split = split_at(logits + view * padded(classes), classes, told.label);
    judged[view].lesson = learn(split, told.in, told.out);
  }
}

// Subnormal numbers slow some processors' products a hundredfold.
UOTA_SHARED Floats flushed(Floats weight) { return weight < 1e-32f && weight > -1e-32f ? splat(0.f) : weight; }

}  // namespace
}  // namespace uota::cpu
