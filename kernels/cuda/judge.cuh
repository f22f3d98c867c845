// The second launch: a warp judges each row of logits. The last block to finish adds up the losses, in a fixed order,
// and updates the thresholds, which every other block has read by then.
#pragma once

#include "cuda/fragments.cuh"

namespace uota::cuda {

// A row or a column of logits.
struct Line {
  const float* first;
  int64_t step;
  int count;

  __device__ __forceinline__ float operator[](int j) const { return __ldg(first + j * step); }
};

__device__ __forceinline__ int argmax(const Line& line) {
  float best = kAbsent;
  int label = 0;
#pragma unroll 4
  for (int j = threadIdx.x % 32; j < line.count; j += 32) {
    const float logit = line[j];
    if (logit > best) best = logit, label = j;
  }
  return __reduce_min_sync(kWholeWarp, best == warp_max(best) ? label : line.count - 1);
}

__device__ __forceinline__ Split split_at(const Line& line, int label) {
  float top = kAbsent, moment = 0.f;
  double own_total = 0;  // A float would round a long row's small terms away.
  const float logit = line[label];
#pragma unroll 4
  for (int j = threadIdx.x % 32; j < line.count; j += 32) {
    const float other = line[j];
    top = fmaxf(top, j == label ? kAbsent : other);
  }
  top = warp_max(top);
#pragma unroll 4
  for (int j = threadIdx.x % 32; j < line.count; j += 32) {
    const float other = line[j], below = (j == label ? kAbsent : other) - top, weight = expf(below);
    own_total += weight;
    moment += weight * below;
  }
  const float total = warp_sum(static_cast<float>(own_total));
  return {label, logit, top + logf(total), top + warp_sum(moment) / total};
}

__device__ __forceinline__ void count(int64_t* counts, int label) {
  atomicAdd(reinterpret_cast<unsigned long long*>(counts + label), 1ull);
}

// One warp's work. Other blocks wrote the counts, so they are read past this multiprocessor's cache.
__device__ __forceinline__ void update_side(const Side& side, const Rule& rule, int classes) {
  if (!side.running) return;
  float most = 0.f;
  for (int c = threadIdx.x % 32; c < classes; c += 32) {
    const long long seen = __ldcg(reinterpret_cast<const long long*>(side.count + c));
    most = fmaxf(most, side.running[c] = running_count(side.running[c], rule.keep, seen));
  }
  most = warp_max(most);
  if (rule.gamma < 0.f) return;
  for (int c = threadIdx.x % 32; c < classes; c += 32) {
    side.threshold[c] = class_threshold(side.delta, side.running[c], most, rule.gamma);
  }
}

__device__ __forceinline__ void conclude(const Problem& p, const Rule& rule, const Results& results,
                                         const Workspace& w) {
  static_assert(kWarps == 2 * kParts + 2, "a warp for each sum and for each side");
  __shared__ float summed[2 * kParts];
  const int warp = threadIdx.x / 32;
  if (warp < 2 * kParts) {
    float total = 0.f;
    for (int64_t block = threadIdx.x % 32; block < gridDim.x; block += 32)
      total += __ldcg(w.shares + block * 2 * kParts + warp);
    total = warp_sum(total);
    if (threadIdx.x % 32 == 0) summed[warp] = total;
  } else if (warp == 2 * kParts) {
    update_side(rule.in, rule, p.columns.count);
  } else {
    update_side(rule.out, rule, p.columns.count);
  }
  __syncthreads();
  if (threadIdx.x == 0) publish(p, results, w, summed);
}

__global__ void __launch_bounds__(kThreads)
    judge_kernel(const Problem p, const Rule rule, const Results results, const Workspace w) {
  __shared__ Vote votes[kWarps];
  __shared__ float shares[kWarps][2 * kParts];
  __shared__ bool last;
  const int warp = threadIdx.x / 32, task = blockIdx.x * kWarps + warp;
  const int rows = p.rows.count, columns = p.columns.count;
  const bool leader = threadIdx.x % 32 == 0, busy = task < all_tasks(p);
  const bool is_row = task < row_tasks(p), is_self = task >= row_tasks(p) + column_tasks(p);
  const int index = is_row ? task : task - row_tasks(p) - (is_self ? column_tasks(p) : 0);
  const bool by_peak = is_row && (p.cross == Cross::open_set || p.cross == Cross::classify);

  Line line{};
  Split split{};
  if (busy) {
    line = is_row    ? Line{w.cross_logits + index * padded(columns), 1, columns}
           : is_self ? Line{w.self_logits + index * padded(rows), 1, rows}
                     : Line{w.cross_logits + index, padded(columns), rows};
    split = split_at(line, by_peak ? argmax(line) : is_self ? index ^ 1 : index + p.offset);
  }
  if (p.cross == Cross::classify) {
    if (busy && leader) results.label[index] = split.label, results.confidence[index] = confidence(split);
    return;
  }
  if (by_peak && leader) {
    const float sureness = confidence(split);
    votes[warp] = vote(rule, columns, index, split.label, sureness);
    if (is_in(sureness, rule.in.delta)) count(rule.in.count, split.label);
    if (is_out(sureness, rule.out.delta)) count(rule.out.count, split.label);
    __threadfence();
  }
  __syncthreads();

  Lesson lesson{};
  if (busy) {
    const Vote told = by_peak ? votes[warp ^ 1] : Vote{split.label, 1.f, 0.f};
    if (teaches(told) && told.label != split.label) split = split_at(line, told.label);
    lesson = learn(split, told.in, told.out);
    if (leader && is_row) remember(w.row_pulls, index, split, lesson);
    if (leader && is_self) remember(w.self_pulls, index, split, lesson);
    if (leader && !is_row && !is_self) remember(w.column_pulls, index, split, lesson);
  }
  if (leader) share(shares[warp], lesson, is_self);
  __syncthreads();

  if (threadIdx.x == 0) {
#pragma unroll
    for (int i = 0; i < 2 * kParts; ++i) {
      float total = 0.f;
#pragma unroll
      for (int each = 0; each < kWarps; ++each) total += shares[each][i];
      w.shares[int64_t{blockIdx.x} * 2 * kParts + i] = total;
    }
    __threadfence();
    last = atomicAdd(w.finished_blocks, 1u) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (last) conclude(p, rule, results, w);
}

}  // namespace uota::cuda
