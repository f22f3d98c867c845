// Matrix products for problems so small that calling a library would cost as much as computing them.
#pragma once

#include "cpu/rows.h"

namespace uota::cpu {
namespace {

// Both tiles keep twelve accumulators, which fills AVX2's sixteen registers.
constexpr int kDotRows = 4, kDotColumns = 3;
constexpr int kMixRows = 6, kMixVectors = 2;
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

// Shares its work among the enclosing team of threads, and does not wait for them.
inline void compute_logits(const float* rows, int row_count, const float* columns, int column_count, int features,
                           float scale, float* logits) {
  const bool symmetric = rows == columns;
  const int64_t stride = unit_stride(features), logit_stride = padded(column_count);
  const int groups = (row_count + kDotRows - 1) / kDotRows, panels = (column_count + kPanel - 1) / kPanel;
#pragma omp for schedule(static, 1) nowait
  for (int task = 0; task < groups * panels; ++task) {
    const int top = task % groups * kDotRows, panel = task / groups * kPanel;
    const float *row[kDotRows], *column[kDotColumns];
    for (int i = 0; i < kDotRows; ++i) row[i] = rows + least(top + i, row_count - 1) * stride;
    for (int left = panel; left < least(panel + kPanel, column_count); left += kDotColumns) {
      if (symmetric && left + kDotColumns <= top) continue;
      for (int j = 0; j < kDotColumns; ++j) column[j] = columns + least(left + j, column_count - 1) * stride;
      float dots[kDotRows][kDotColumns];
      dot_tile(row, column, padded(features), dots);
      for (int i = top; i < least(top + kDotRows, row_count); ++i) {
        for (int j = left; j < least(left + kDotColumns, column_count); ++j) {
          if (symmetric && j < i) continue;
          const float logit = symmetric && i == j ? kAbsent : scale * dots[i - top][j - left];
          logits[i * logit_stride + j] = logit;
          if (symmetric) logits[j * logit_stride + i] = logit;
        }
      }
    }
  }
}

// result[i] += the sum over j of weights[j][i] * units[j], for kMixVectors vectors of features.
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
    for (int v = 0; v < kMixVectors; ++v) result[i][v] += sums[i][v];
  }
}

}  // namespace
}  // namespace uota::cpu
