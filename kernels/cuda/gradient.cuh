// The backward launch. With W the loss's derivative by the logits z, s the scale and hats for unit length,
//   dx[i] = (sum over j of W[i, j] * s * y^[j]  -  x^[i] * sum over j of W[i, j] * z[i, j]) / |x[i]|,
// so a tile of the gradient needs nothing from its neighbours. W is rebuilt in the lanes that multiply it.
#pragma once

#include "cuda/fragments.cuh"

namespace uota::cuda {

constexpr int kGradientRows = 16, kGradientFeatures = 64;

// One matrix of logits, seen from the side whose gradient is wanted.
struct Term {
  const float* logits;
  int64_t own_step, other_step;
  Pulls own, other;
  bool has_own, has_other;  // whether that side takes a softmax
  const float* other_inverse;
  float upstream_in, upstream_out, scale;
};

struct Pull {
  float strength, rest;
  int label;
};

__device__ __forceinline__ Pull read_pull(const Term& term, const Pulls& pulls, bool present, int index) {
  const float in = present ? __ldg(pulls.in + index) : 0.f, out = present ? __ldg(pulls.out + index) : 0.f;
  return {strength(in, out, term.upstream_in, term.upstream_out), present ? __ldg(pulls.rest + index) : -kAbsent,
          present ? __ldg(pulls.label + index) : -1};
}

// A lane's part of a tile: rows g and g + 8. Product n covers the features n, n + 8, n + 16 and so on, which lets a
// lane read eight consecutive ones.
struct LaneSums {
  float mixed[8][4];
  float along[2];
};

// The warps share out the other side's rows, eight at a time.
template <bool kPrecise, class Reader>
__device__ __forceinline__ void add_term(const Term& term, int top, int own_count, const Rows& others,
                                         int first_feature, int features, LaneSums& sums) {
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  int row[2];
  Pull own[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    row[i] = min(top + g + 8 * i, own_count - 1);
    own[i] = read_pull(term, term.own, term.has_own, row[i]);
  }

  struct Loaded {
    Reader source;
    Pull pull;
    float inverse, logit[2];
  };
  auto load = [&](Loaded(&loaded)[2], int first) {
#pragma unroll
    for (int k = 0; k < 2; ++k) {
      const int j = min(first + t + 4 * k, others.count - 1);
      loaded[k].source.load(row_address(others, j), others.dtype, first_feature + 8 * g, features);
      loaded[k].pull = read_pull(term, term.other, term.has_other, j);
      loaded[k].inverse = __ldg(term.other_inverse + j);
#pragma unroll
      for (int i = 0; i < 2; ++i)
        loaded[k].logit[i] = __ldg(term.logits + row[i] * term.own_step + j * term.other_step);
    }
  };

  Loaded next[2];
  load(next, 8 * warp);
  for (int first = 8 * warp; first < others.count; first += 8 * kWarps) {
    const Loaded now[2] = {next[0], next[1]};
    load(next, first + 8 * kWarps);
    Fragment<4, kPrecise> weights;
#pragma unroll
    for (int place = 0; place < 4; ++place) {
      const int i = place % 2, k = place / 2, j = first + t + 4 * k;
      const float logit = now[k].logit[i];
      const Pull& other = now[k].pull;
      const float both = own[i].strength * direction(j == own[i].label, expf(logit - own[i].rest)) +
                         other.strength * direction(row[i] == other.label, expf(logit - other.rest));
      const float weight = j < others.count ? both : 0.f;
      sums.along[i] += weight * logit;
      weights.set(place, weight * term.scale * now[k].inverse, false);
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      Fragment<2, Reader::kSplit> sources;
      sources.set(0, now[0].source[n], !Reader::kSplit);
      sources.set(1, now[1].source[n], !Reader::kSplit);
      multiply(sums.mixed[n], weights, sources);
    }
  }
}

struct BlockSums {
  float mixed[kWarps][kGradientRows][kGradientFeatures + 1];
  float along[kWarps][kGradientRows];
};

__device__ __forceinline__ void write_tile(const Problem& p, const Rows& input, const float* inverse,
                                           const Rows& target, int top, int first_feature, const LaneSums& own,
                                           BlockSums& sums) {
  constexpr int kStep = kThreads / kGradientFeatures, kSteps = kGradientRows / kStep;
  const int warp = threadIdx.x / 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const int first_row = threadIdx.x / kGradientFeatures, d = threadIdx.x % kGradientFeatures;
  float value[kSteps], row_inverse[kSteps];
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int row = min(top + first_row + step * kStep, input.count - 1);
    value[step] = read_one(row_address(input, row), input.dtype, min(first_feature + d, p.features - 1));
    row_inverse[step] = inverse[row];
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    const int n = i / 4, c = i % 4;
    sums.mixed[warp][g + 8 * (c / 2)][8 * (2 * t + c % 2) + n] = own.mixed[n][c];
  }
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    const float along = warp_sum(own.along[i], 4);
    if (t == 0) sums.along[warp][g + 8 * i] = along;
  }
  __syncthreads();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int i = first_row + step * kStep;
    if (top + i >= target.count || first_feature + d >= p.features) continue;
    float mixed = 0.f, along = 0.f;
#pragma unroll
    for (int each = 0; each < kWarps; ++each) mixed += sums.mixed[each][i][d], along += sums.along[each][i];
    // Multiplying by zero still lets an infinite input show in its gradient, which loss scalers rely on.
    mixed = (mixed - value[step] * row_inverse[step] * (p.normalise ? along : 0.f)) * row_inverse[step];
    write_one(row_address(target, top + i), target.dtype, first_feature + d, mixed);
  }
}

// The rows' tiles, then the columns', then one block for the scale and the temperature.
UOTA_SHARED int64_t gradient_blocks(const Problem& p, const Gradients& g) {
  return blocks_of(p.features, kGradientFeatures) *
             (blocks_of(g.rows.count, kGradientRows) + blocks_of(g.columns.count, kGradientRows)) +
         1;
}

template <class A, class B>
__global__ void __launch_bounds__(kThreads) gradient_kernel(const Problem p, const Gradients g, const Workspace w) {
  __shared__ BlockSums block_sums;
  if (blockIdx.x == gridDim.x - 1) {
    if (threadIdx.x == 0) scalar_gradients(p, g, w);
    return;
  }
  const int rows = p.rows.count, columns = p.columns.count;
  const unsigned across = blocks_of(p.features, kGradientFeatures), row_tiles = blocks_of(g.rows.count, kGradientRows);
  const unsigned tile = blockIdx.x / across;
  const int first_feature = blockIdx.x % across * kGradientFeatures;
  const bool both_ways = p.cross == Cross::both_ways;
  const float in = upstream(p, g, kIn), out = upstream(p, g, kOut), scale = read(p.scale);
  // An fp32 gradient needs the weights to more than tf32's precision.
  constexpr bool kPreciseRows = A::kSplit, kPreciseColumns = B::kSplit;
  LaneSums sums{};
  if (tile < row_tiles) {
    const int top = tile * kGradientRows;
    if (columns) {
      const Term term{w.cross_logits, padded(columns),  1,  w.row_pulls, w.column_pulls, true,
                      both_ways,      w.column_inverse, in, out,         scale};
      add_term<kPreciseRows, B>(term, top, rows, p.columns, first_feature, p.features, sums);
    }
    if (p.contrast) {
      const Term term{w.self_logits,
                      padded(rows),
                      1,
                      w.self_pulls,
                      w.self_pulls,
                      true,
                      true,
                      w.row_inverse,
                      upstream(p, g, kContrast),
                      0.f,
                      1.f / read(p.temperature)};
      add_term<kPreciseRows, A>(term, top, rows, p.rows, first_feature, p.features, sums);
    }
    write_tile(p, p.rows, w.row_inverse, g.rows, top, first_feature, sums, block_sums);
  } else {
    const int top = (tile - row_tiles) * kGradientRows;
    const Term term{
        w.cross_logits, 1, padded(columns), w.column_pulls, w.row_pulls, both_ways, true, w.row_inverse, in, out,
        scale};
    add_term<kPreciseColumns, A>(term, top, columns, p.rows, first_feature, p.features, sums);
    write_tile(p, p.columns, w.column_inverse, g.columns, top, first_feature, sums, block_sums);
  }
}

}  // namespace uota::cuda
