// A small problem in one call forwards and one backwards, with all its logits in the workspace.
#pragma once

#include <new>

#include "cpu/products.h"

#ifdef _OPENMP
#include <omp.h>
#endif

namespace uota::cpu {
namespace {

// Aligned to cache lines, which a vector then never straddles.
class Scratch {
 public:
  explicit Scratch(int64_t floats) : values(static_cast<float*>(operator new(floats * sizeof(float), kAlignment))) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() { operator delete(values, kAlignment); }
  float* const values;

 private:
  static constexpr std::align_val_t kAlignment{kPadding * sizeof(float)};
};

inline float* column_units(const Problem& p, const Workspace& w) {
  return w.units + p.rows.count * unit_stride(p.features);
}

inline const float* copy_column(const Problem& p, const Workspace& w, int column, float* copy) {
  for (int i = 0; i < p.rows.count; ++i) copy[i] = w.cross_logits[i * padded(p.columns.count) + column];
  pad(copy, p.rows.count);
  return copy;
}

inline void judge_match(const float* logits, int count, int label, const Pulls& pulls, int row, float* shares,
                        bool contrast) {
  const Split split = split_at(logits, count, label);
  const Lesson lesson = learn(split, 1.f, 0.f);
  remember(pulls, row, split, lesson);
  share(shares, lesson, contrast);
}

// Shares its work among the enclosing team of threads.
inline void judge_rows(const Problem& p, const Rule& rule, const Workspace& w) {
  const int rows = p.rows.count, columns = p.columns.count, step = p.cross == Cross::open_set ? 2 : 1;
  auto shares = [&](int task) { return w.shares + int64_t{2} * kParts * task; };
#pragma omp for schedule(static) nowait
  for (int row = 0; row < row_tasks(p); row += step) {
    float* logits = w.cross_logits + row * padded(columns);
    if (p.cross == Cross::open_set) {
      Judged pair[2];
      judge_pair(logits, columns, row, rule, pair);
      for (int view = 0; view < 2; ++view) {
        remember(w.row_pulls, row + view, pair[view].split, pair[view].lesson);
        share(shares(row + view), pair[view].lesson, false);
      }
    } else {
      judge_match(logits, columns, row + p.offset, w.row_pulls, row, shares(row), false);
    }
  }
  if (column_tasks(p)) {
    const Scratch copy(padded(rows));
#pragma omp for schedule(static) nowait
    for (int j = 0; j < columns; ++j) {
      judge_match(copy_column(p, w, j, copy.values), rows, j, w.column_pulls, j, shares(rows + j), false);
    }
  }
#pragma omp for schedule(static) nowait
  for (int row = 0; row < self_tasks(p); ++row) {
    float* own_shares = shares(row_tasks(p) + column_tasks(p) + row);
    judge_match(w.self_logits + row * padded(rows), rows, row ^ 1, w.self_pulls, row, own_shares, true);
  }
}

inline void update_side(const Side& side, const Rule& rule, int classes) {
  if (!side.running) return;
  float most = 0.f;
  for (int c = 0; c < classes; ++c) {
    side.running[c] = running_count(side.running[c], rule.keep, side.count[c]);
    most = side.running[c] > most ? side.running[c] : most;
  }
  if (rule.gamma < 0.f) return;
  for (int c = 0; c < classes; ++c) side.threshold[c] = class_threshold(side.delta, side.running[c], most, rule.gamma);
}

inline int64_t work_in(const Problem& p) {
  const int64_t rows = p.rows.count, columns = p.columns.count;
  return (rows * (columns + self_tasks(p)) + kWorkPerPass * (rows + columns)) * p.features;
}

// With no backward pass to keep units for, the longer side goes through the cache a few rows at a time.
inline void classify(const Problem& p, const Results& results, const Workspace& w, int threads) {
  constexpr int kPassing = kDotRows * kDotColumns;
  const int rows = p.rows.count, columns = p.columns.count;
  const bool rows_pass = rows >= columns;
  const Rows &kept = rows_pass ? p.columns : p.rows, &passing = rows_pass ? p.rows : p.columns;
  const int64_t stride = padded(columns);
#pragma omp parallel num_threads(threads_for(work_in(p), threads))
  {
#pragma omp for schedule(static)
    for (int row = 0; row < kept.count; ++row) prepare_row(kept, row, {w.units, w.row_inverse, p.features, true});
    const Scratch units(kPassing * unit_stride(p.features));
#pragma omp for schedule(static)
    for (int first = 0; first < passing.count; first += kPassing) {
      const Rows some{row_address(passing, first),
                      nullptr,
                      passing.first_stride,
                      0,
                      least(kPassing, passing.count - first),
                      passing.dtype};
      float inverse[kPassing];
      for (int row = 0; row < some.count; ++row) prepare_row(some, row, {units.values, inverse, p.features, true});
      const Product product = rows_pass ? Product{units.values,
                                                  w.units,
                                                  some.count,
                                                  columns,
                                                  p.features,
                                                  read(p.scale),
                                                  w.cross_logits + first * stride,
                                                  stride}
                                        : Product{w.units,       units.values,           rows,  some.count, p.features,
                                                  read(p.scale), w.cross_logits + first, stride};
      for (int task = 0; task < product.tasks(); ++task) compute_logits(product, task);
    }
#pragma omp for schedule(static) nowait
    for (int row = 0; row < rows; ++row) {
      pad(w.cross_logits + row * stride, columns);
      const Split peak = split_at_peak(w.cross_logits + row * stride, columns);
      results.label[row] = peak.label;
      results.confidence[row] = confidence(peak);
    }
  }
}

void forward(const Problem& p, const Rule& rule, const Results& results, const Workspace& w, int threads) {
  if (p.cross == Cross::classify) return classify(p, results, w, threads);
  const int rows = p.rows.count, columns = p.columns.count;
  const Units row_set{w.units, w.row_inverse, p.features, p.normalise};
  const Units column_set{column_units(p, w), w.column_inverse, p.features, p.normalise};
  if (p.cross == Cross::open_set) {
    for (int c = 0; c < columns; ++c) rule.in.count[c] = rule.out.count[c] = 0;
  }
#pragma omp parallel num_threads(threads_for(work_in(p), threads))
  {
#pragma omp for schedule(static) nowait
    for (int row = 0; row < rows; ++row) {
      prepare_row(p.rows, row, row_set);
      pad(w.cross_logits + row * padded(columns), columns);
      if (p.contrast) pad(w.self_logits + row * padded(rows), rows);
    }
#pragma omp for schedule(static)
    for (int column = 0; column < columns; ++column) prepare_row(p.columns, column, column_set);
    compute_logits(
        {w.units, column_set.values, rows, columns, p.features, read(p.scale), w.cross_logits, padded(columns)});
    compute_logits(
        {w.units, w.units, self_tasks(p), rows, p.features, 1.f / read(p.temperature), w.self_logits, padded(rows)});
#pragma omp barrier
    judge_rows(p, rule, w);
  }
  float summed[2 * kParts];
  for (int i = 0; i < 2 * kParts; ++i) {
    double total = 0;
    for (int64_t task = 0; task < all_tasks(p); ++task) total += w.shares[task * 2 * kParts + i];
    summed[i] = static_cast<float>(total);
  }
  publish(p, results, w, summed);
  update_side(rule.in, rule, columns);
  update_side(rule.out, rule, columns);
}

// One matrix of logits, seen from the side whose gradient is wanted.
struct Term {
  const Pulls *own, *other;  // null where that side takes no softmax
  int count;                 // on the other side
  float upstream_in, upstream_out, scale;
};

// Writes every kMixRows-th weight, and returns the gradient's component along the row itself.
inline float weigh(const Term& term, int row, const float* logits, float* weights) {
  Floats along{};
  for (int j = 0; j < term.count; j += kLanes) {
    const Floats logit = load(logits + j);
    Floats weight{};
    if (const Pulls* own = term.own) {
      weight = strength(own->in[row], own->out[row], term.upstream_in, term.upstream_out) *
               direction(lanes_from(j) == own->label[row], exp(logit - own->rest[row]));
    }
    if (const Pulls* other = term.other) {
      weight += strength(load(other->in + j), load(other->out + j), term.upstream_in, term.upstream_out) *
                direction(load<Ints>(other->label + j) == row, exp(logit - load(other->rest + j)));
    }
    weight = lanes_from(j) < term.count ? flushed(weight) : splat(0.f);
    along += weight * logit;
    weight *= term.scale;
    for (int lane = 0; lane < least(kLanes, term.count - j); ++lane) weights[(j + lane) * kMixRows] = weight[lane];
  }
  return sum(along);
}

// One tile of a gradient, from row `top` and feature `at` on.
UOTA_SHARED void mix_into(const Rows& target, const Units& own, int top, int at, const float* weights,
                          const float* along, const float* sources, int count) {
  const int features = own.features;
  const int64_t stride = unit_stride(features);
  // A row shorter than the tile is followed by other memory of the workspace; a longer one overlaps itself.
  const int from = at > 0 ? least(at, padded(features) - kMixFeatures) : 0;
  Floats sums[kMixRows][kMixVectors];
  mix_tile<false>(weights, sources + from, least(kLongestSum, count), stride, sums);
  for (int64_t first = kLongestSum; first < count; first += kLongestSum) {
    mix_tile<true>(weights + first * kMixRows, sources + first * stride + from, least(kLongestSum, count - first),
                   stride, sums);
  }
  for (int i = 0; i < least(kMixRows, target.count - top); ++i) {
    char* gradient = row_address(target, top + i);
    const float inverse = own.inverse[top + i], component = along[i];
    for (int v = 0; v < kMixVectors; ++v) {
      const Floats unit = load(own.values + (top + i) * stride + from + v * kLanes);
      write_row(gradient, target.dtype, from + v * kLanes, features, (sums[i][v] - unit * component) * inverse);
    }
  }
}

// The gradient of `target`, as a mix of the `count` rows at `sources`. Shares its work among the team of threads.
template <class Weigh>
void mix(const Rows target, const Units own, const float* sources, int count, Weigh weigh_row) {
  constexpr int kMostGroups = 8;  // of kMixRows rows, which take turns at one band of the sources
  constexpr int kBandFloats = 48 << 10;
  int team = 1;
#ifdef _OPENMP
  team = omp_get_num_threads();
#endif
  if (!target.count) return;
  const int all_groups = (target.count + kMixRows - 1) / kMixRows;
  const int turns = (all_groups + team * kMostGroups - 1) / (team * kMostGroups) * team;
  const int features = own.features;
  const int64_t group_size = int64_t{count} * kMixRows;
  // Writing along rows keeps a core's prefetcher out of the next core's rows. A band of the sources fits its cache.
  const int band = (kBandFloats / kMixFeatures / count + 1) * kMixFeatures;
  const Scratch weights(group_size * kMostGroups);
#pragma omp for schedule(static) nowait
  for (int turn = 0; turn < turns; ++turn) {
    const int top = int64_t{all_groups} * turn / turns * kMixRows;
    const int height = int64_t{all_groups} * (turn + 1) / turns * kMixRows - top;
    float along[kMostGroups * kMixRows];
    for (int i = 0; i < height; ++i) {
      const float component =
          weigh_row(least(top + i, target.count - 1), weights.values + i / kMixRows * group_size + i % kMixRows);
      along[i] = own.normalise ? component : 0.f;
    }
    for (int left = 0; left < features; left += band) {
      for (int group = 0; group < height; group += kMixRows) {
        for (int at = left; at < least(left + band, features); at += kMixFeatures) {
          mix_into(target, own, top + group, at, weights.values + group * int64_t{count}, along + group, sources,
                   count);
        }
      }
    }
  }
}

void backward(const Problem& p, const Gradients& g, const Workspace& w, int threads) {
  const int rows = p.rows.count, columns = p.columns.count;
  const Pulls* column_pulls = column_tasks(p) ? &w.column_pulls : nullptr;
  const float in = upstream(p, g, kIn), out = upstream(p, g, kOut), scale = read(p.scale);
  const Term by_rows{&w.row_pulls, column_pulls, columns, in, out, scale};
  const Term by_columns{column_pulls, &w.row_pulls, rows, in, out, scale};
  const Term self{
      &w.self_pulls, &w.self_pulls, self_tasks(p), upstream(p, g, kContrast), 0.f, 1.f / read(p.temperature)};
  const Units row_set{w.units, w.row_inverse, p.features, p.normalise};
  const Units column_set{column_units(p, w), w.column_inverse, p.features, p.normalise};
#pragma omp parallel num_threads(threads_for(work_in(p), threads))
  {
    // The columns' units follow the rows', so one product serves both terms.
    mix(g.rows, row_set, p.contrast ? w.units : column_set.values, self.count + columns, [&](int row, float* weights) {
      const float along = p.contrast ? weigh(self, row, w.self_logits + row * padded(rows), weights) : 0.f;
      return along + weigh(by_rows, row, w.cross_logits + row * padded(columns), weights + self.count * kMixRows);
    });
    const Scratch copy(padded(rows));
    mix(g.columns, column_set, w.units, rows, [&](int column, float* weights) {
      return weigh(by_columns, column, copy_column(p, w, column, copy.values), weights);
    });
  }
  scalar_gradients(p, g, w);
}

}  // namespace
}  // namespace uota::cpu
