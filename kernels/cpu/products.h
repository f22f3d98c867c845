// Matrix products for problems so small that calling a library would cost as much as computing them.
#pragma once

#include "cpu/rows.h"

namespace uota::cpu {
namespace {

// Both tiles keep twelve accumulators, which fills AVX2's sixteen registers.
constexpr int kDotRows = 4, kDotColumns = 3;
constexpr int kMixRows = 6, kMixVectors = 2, kMixFeatures = kMixVectors * kLanes;
constexpr int kPanel = 96;  // columns that stay in the second-level cache

__attribute__((noinline)) void dot_tile(const float* const* rows, const float* const* columns, int length,
                                        float (&dots)[kDotRows][kDotColumns]) {
  Floats sums[kDotRows][kDotColumns] = {};
  for (int at = 0; at < length; at += kLanes) {
    Floats column[kDotColumns];
#pragma GCC unroll 8
    for (int j = 0; j < kDotColumns; ++j) column[j] = load(columns[j] + at);
#pragma GCC unroll 8
    for (int i = 0; i < kDotRows; ++i) {
      Floats row = load(rows[i] + at);
#ifdef __AVX2__
      asm("" : "+v"(row));  // or the compiler loads it again for each column
#endif
#pragma GCC unroll 8
      for (int j = 0; j < kDotColumns; ++j) sums[i][j] += row * column[j];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kDotRows; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kDotColumns; ++j) dots[i][j] = sum(sums[i][j]);
  }
}

struct Product {
  const float *rows, *columns;  // units; the same for logits of the rows among themselves
  int row_count, column_count, features;
  float scale;
  float* logits;
  int64_t logit_stride;

  int tasks() const { return groups() * ((column_count + kPanel - 1) / kPanel); }
  int groups() const { return (row_count + kDotRows - 1) / kDotRows; }
};

// One group of rows against one panel of columns.
inline void compute_logits(const Product& p, int task) {
  const bool symmetric = p.rows == p.columns;
  const int64_t stride = unit_stride(p.features);
  const int top = task % p.groups() * kDotRows, panel = task / p.groups() * kPanel;
  const float *row[kDotRows], *column[kDotColumns];
  for (int i = 0; i < kDotRows; ++i) row[i] = p.rows + least(top + i, p.row_count - 1) * stride;
  for (int left = panel; left < least(panel + kPanel, p.column_count); left += kDotColumns) {
    if (symmetric && left + kDotColumns <= top) continue;
    for (int j = 0; j < kDotColumns; ++j) column[j] = p.columns + least(left + j, p.column_count - 1) * stride;
    float dots[kDotRows][kDotColumns];
    dot_tile(row, column, padded(p.features), dots);
    for (int i = top; i < least(top + kDotRows, p.row_count); ++i) {
      for (int j = left; j < least(left + kDotColumns, p.column_count); ++j) {
        if (symmetric && j < i) continue;
        const float logit = symmetric && i == j ? kAbsent : p.scale * dots[i - top][j - left];
        p.logits[i * p.logit_stride + j] = logit;
        if (symmetric) p.logits[j * p.logit_stride + i] = logit;
      }
    }
  }
}

// Shares its work among the enclosing team of threads, and does not wait for them.
inline void compute_logits(const Product& p) {
  // Other cores wrote many of the columns. Asking for them all at once hides most of the wait.
  const int64_t early = p.row_count ? least(p.column_count, kPanel) * unit_stride(p.features) : 0;
  for (int64_t at = 0; at < early; at += kPadding) __builtin_prefetch(p.columns + at, 0, 2);
  if (p.rows == p.columns) {  // A triangle is dealt out in turns.
#pragma omp for schedule(static, 1) nowait
    for (int task = 0; task < p.tasks(); ++task) compute_logits(p, task);
    return;
  }
  // Each thread takes the rows that it prepared, which are in its own cache.
  for (int first = 0; first < p.tasks(); first += p.groups()) {
#pragma omp for schedule(static) nowait
    for (int task = first; task < first + p.groups(); ++task) compute_logits(p, task);
  }
}

// result[i] = the sum over j of weights[j][i] * units[j], for kMixFeatures features; += if kAdd.
template <bool kAdd>
__attribute__((noinline)) void mix_tile(const float* weights, const float* units, int count, int64_t stride,
                                        Floats (&result)[kMixRows][kMixVectors]) {
  Floats sums[kMixRows][kMixVectors] = {};
  for (int j = 0; j < count; ++j, weights += kMixRows, units += stride) {
    Floats unit[kMixVectors];
#pragma GCC unroll 8
    for (int v = 0; v < kMixVectors; ++v) unit[v] = load(units + v * kLanes);
#pragma GCC unroll 8
    for (int i = 0; i < kMixRows; ++i) {
#pragma GCC unroll 8
      for (int v = 0; v < kMixVectors; ++v) sums[i][v] += weights[i] * unit[v];
    }
  }
#pragma GCC unroll 8
  for (int i = 0; i < kMixRows; ++i) {
#pragma GCC unroll 8
    for (int v = 0; v < kMixVectors; ++v) result[i][v] = kAdd ? result[i][v] + sums[i][v] : sums[i][v];
  }
}

}  // namespace
}  // namespace uota::cpu
