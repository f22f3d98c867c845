// The first launch: lengths and logits. A block takes a tile, and its warps share out the features, because at
// training batch sizes there are few tiles and latency is all that counts.
#pragma once

#include "cuda/fragments.cuh"

namespace uota::cuda {

constexpr int kTile = 32;
constexpr int kFeatureStep = 32;  // a lane reads 8 features of each of 4 rows and 4 columns

struct TileSums {
  float dots[kWarps][kTile][kTile + 1];
  float squares[kWarps][2 * kTile];  // the rows', then the columns'
  float inverse[2 * kTile];
};

template <class Reader>
struct TileSide {
  Reader part[4];

  __device__ __forceinline__ void load(const Rows& rows, int first, int at, int features) {
#pragma unroll
    for (int i = 0; i < 4; ++i)
      part[i].load(row_address(rows, min(first + 8 * i, rows.count - 1)), rows.dtype, at, features);
  }

  __device__ __forceinline__ void add_squares(float* squares) const {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
#pragma unroll
      for (int k = 0; k < 8; ++k) squares[i] = fmaf(part[i][k], part[i][k], squares[i]);
    }
  }
};

// A dot product does not mind the order of the features, so each lane feeds the tensor core the ones it has.
template <class A, class B>
__device__ __forceinline__ void multiply_sides(float (&dots)[2][4][4], const TileSide<A>& rows,
                                               const TileSide<B>& columns) {
#pragma unroll
  for (int k = 0; k < 8; k += 2) {
    Fragment<4, A::kSplit> a[2];
#pragma unroll
    for (int i = 0; i < 8; ++i) a[i / 4].set(i % 4, rows.part[i / 4 * 2 + i % 2][k + i % 4 / 2], !A::kSplit);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      Fragment<2, B::kSplit> b;
      b.set(0, columns.part[n][k], !B::kSplit);
      b.set(1, columns.part[n][k + 1], !B::kSplit);
      multiply(dots[0][n], a[0], b);
      multiply(dots[1][n], a[1], b);
    }
  }
}

template <class A, class B>
__device__ __forceinline__ void sum_tile(const Rows& rows, int top, const Rows& columns, int left, int features,
                                         TileSums& sums) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  float dots[2][4][4] = {}, squares[8] = {};
  TileSide<A> next_rows;
  TileSide<B> next_columns;
  next_rows.load(rows, top + g, warp * kFeatureStep + 8 * t, features);
  next_columns.load(columns, left + g, warp * kFeatureStep + 8 * t, features);
  for (int at = warp * kFeatureStep; at < features; at += kWarps * kFeatureStep) {
    const TileSide<A> these_rows = next_rows;
    const TileSide<B> these_columns = next_columns;
    next_rows.load(rows, top + g, at + kWarps * kFeatureStep + 8 * t, features);
    next_columns.load(columns, left + g, at + kWarps * kFeatureStep + 8 * t, features);
    these_rows.add_squares(squares);
    these_columns.add_squares(squares + 4);
    multiply_sides(dots, these_rows, these_columns);
  }
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    const float total = warp_sum(squares[i], 4);
    if (t == 0) sums.squares[warp][8 * i + g] = total;
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int m = i / 16, n = i / 4 % 4, c = i % 4;
    sums.dots[warp][16 * m + 8 * (c / 2) + g][8 * n + 2 * t + c % 2] = dots[m][n][c];
  }
}

// Tiles of the rows against the columns come first, then those of the rows among themselves.
UOTA_SHARED int64_t logit_tiles(const Problem& p) {
  return blocks_of(p.rows.count, kTile) * (blocks_of(p.columns.count, kTile) + blocks_of(self_tasks(p), kTile));
}

template <class A, class B>
__global__ void __launch_bounds__(kThreads) logits_kernel(const Problem p, const Rule rule, const Workspace w) {
  __shared__ TileSums sums;
  const int thread = threadIdx.x, rows = p.rows.count;
  if (blockIdx.x == 0 && thread == 0) *w.finished_blocks = 0;
  if (p.cross == Cross::open_set) {
    for (int64_t c = int64_t{blockIdx.x} * kThreads + thread; c < p.columns.count; c += int64_t{gridDim.x} * kThreads) {
      rule.in.count[c] = rule.out.count[c] = 0;
    }
  }

  const unsigned down = blocks_of(rows, kTile), cross_across = blocks_of(p.columns.count, kTile);
  const bool self = blockIdx.x / down >= cross_across;
  const int top = blockIdx.x % down * kTile, left = (blockIdx.x / down - (self ? cross_across : 0)) * kTile;
  if (self && left < top) return;  // the tile across the diagonal writes this one too
  const float scale = self ? 1.f / read(p.temperature) : read(p.scale);
  if (self) {
    sum_tile<A, A>(p.rows, top, p.rows, left, p.features, sums);
  } else {
    sum_tile<A, B>(p.rows, top, p.columns, left, p.features, sums);
  }
  __syncthreads();

  const int columns = self ? rows : p.columns.count;
  if (thread < 2 * kTile) {
    float squares = 0.f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) squares += sums.squares[warp][thread];
    const float inverse = sums.inverse[thread] = p.normalise ? inverse_length(squares) : 1.f;
    const bool first_of_row = self ? cross_across == 0 && left == top : left == 0;
    if (thread < kTile && first_of_row && top + thread < rows) w.row_inverse[top + thread] = inverse;
    const int column = left + thread - kTile;
    if (thread >= kTile && !self && top == 0 && column < columns) w.column_inverse[column] = inverse;
  }
  __syncthreads();

  float* logits = self ? w.self_logits : w.cross_logits;
  const int j = thread % kTile, column = left + j;
#pragma unroll
  for (int step = 0; step < kTile / kWarps; ++step) {
    const int i = thread / kTile + step * kWarps, row = top + i;
    if (row >= rows || column >= columns || (self && column < row)) continue;
    float dot = 0.f;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) dot += sums.dots[warp][i][j];
    const float logit = self && row == column ? kAbsent : dot * sums.inverse[i] * sums.inverse[kTile + j] * scale;
    logits[row * padded(columns) + column] = logit;
    if (self) logits[column * padded(columns) + row] = logit;
  }
}

}  // namespace uota::cuda
