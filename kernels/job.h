// One call's arguments and working memory, as both the CPU and the CUDA kernels see them.
#pragma once

#include <cstdint>

// Static, because the CPU kernels are compiled once for each instruction set and must not share copies.
#ifdef __CUDACC__
#define UOTA_SHARED static __host__ __device__ __forceinline__
#else
#define UOTA_SHARED static inline __attribute__((always_inline))
#endif

namespace uota {

enum class Dtype : int { f32, bf16, f16 };

// A matrix, or two views of a batch with their rows interleaved, so that row r's partner is row r ^ 1.
struct Rows {
  char *first, *second;
  int64_t first_stride, second_stride;  // bytes
  int count;                            // of both views together
  Dtype dtype;
};

// A number given by value, or by address when it lives in a tensor.
struct Scalar {
  const float* address;
  float value;
};

// What is done with the logits of the rows against the columns.
enum class Cross : int { none, classify, open_set, one_way, both_ways };

// The loss has up to three parts. A paired loss is part kIn.
enum Part { kIn, kOut, kContrast, kParts };

struct Problem {
  Rows rows, columns;
  int features;
  Cross cross;
  bool contrast;  // NT-Xent among the rows
  bool normalise;
  int offset;  // in a paired loss, row i matches column i + offset
  Scalar scale, temperature;
  float weight[kParts];
};

// One side, in or out, of the open-set rule.
struct Side {
  float* threshold;  // [K]
  float delta;
  int64_t* count;  // [K], or null to count in the workspace
  float* running;  // [K], or null to leave the running counts alone
};

struct Rule {
  Side in, out;
  const int64_t* anchors;  // [B], or null
  float keep;              // the running counts' decay
  float gamma;             // negative where the thresholds are fixed
};

// Any of these may be null.
struct Results {
  float* loss;  // the weighted sum of the parts
  float* part[kParts];
  int64_t* label;
  float* confidence;
};

struct Gradients {
  const float* upstream[kParts];  // null counts as zero
  Rows rows, columns;             // with no rows where none is wanted
  float *scale, *temperature;
};

// For each row of logits, what its gradient needs: see `direction` and `strength` in row_rule.h.
struct Pulls {
  float *rest, *in, *out;
  int* label;
};

// What the forward pass leaves for the backward pass.
struct Workspace {
  float* slope;  // [kParts]: each part's derivative by the logarithm of its scale
  unsigned* finished_blocks;
  int64_t* counts;  // [2, K]
  float* shares;    // [tasks, 2 * kParts]: losses, then slopes
  float *row_inverse, *column_inverse;
  Pulls row_pulls, column_pulls, self_pulls;
  float *cross_logits, *self_logits;  // [rows, padded(columns)], [rows, padded(rows)]
  float* units;  // CPU only: [rows + columns, unit_stride(features)], or the shorter side to classify
  int64_t floats;
};

constexpr int kPadding = 16;  // floats in the widest vector

UOTA_SHARED int64_t padded(int64_t count) { return (count + kPadding - 1) / kPadding * kPadding; }

// An odd number of cache lines, so that consecutive rows fall into different cache sets.
UOTA_SHARED int64_t unit_stride(int features) { return padded(features) | kPadding; }

UOTA_SHARED char* row_address(const Rows& rows, int row) {
  if (!rows.second) return rows.first + row * rows.first_stride;
  return row & 1 ? rows.second + (row >> 1) * rows.second_stride : rows.first + (row >> 1) * rows.first_stride;
}

UOTA_SHARED float read(const Scalar& scalar) { return scalar.address ? *scalar.address : scalar.value; }

// A task is one row of logits to judge: first the rows, then the columns, then the rows among themselves.
UOTA_SHARED int row_tasks(const Problem& p) { return p.cross == Cross::none ? 0 : p.rows.count; }
UOTA_SHARED int column_tasks(const Problem& p) { return p.cross == Cross::both_ways ? p.columns.count : 0; }
UOTA_SHARED int self_tasks(const Problem& p) { return p.contrast ? p.rows.count : 0; }
UOTA_SHARED int all_tasks(const Problem& p) { return row_tasks(p) + column_tasks(p) + self_tasks(p); }

// How many rows of logits a part is the mean of.
UOTA_SHARED float terms_in(const Problem& p, int part) {
  return static_cast<float>(p.rows.count + (part == kContrast ? 0 : column_tasks(p)));
}

// With a null `memory`, only `floats` means anything.
static inline Workspace lay_out(const Problem& p, float* memory, bool with_units) {
  Workspace w{};
  auto take = [&](int64_t count) {
    float* start = memory ? memory + w.floats : nullptr;
    w.floats += padded(count);
    return start;
  };
  auto pulls = [&](int count) {
    return Pulls{take(count), take(count), take(count), reinterpret_cast<int*>(take(count))};
  };
  const int64_t rows = p.rows.count, columns = p.columns.count;
  w.slope = take(kParts);
  w.finished_blocks = reinterpret_cast<unsigned*>(take(1));
  w.counts = reinterpret_cast<int64_t*>(take(p.cross == Cross::open_set ? 4 * columns : 0));
  w.shares = take(int64_t{2} * kParts * all_tasks(p));
  w.row_inverse = take(rows);
  w.column_inverse = take(columns);
  w.row_pulls = pulls(row_tasks(p));
  w.column_pulls = pulls(column_tasks(p));
  w.self_pulls = pulls(self_tasks(p));
  w.cross_logits = take(rows * padded(columns));
  w.self_logits = take(self_tasks(p) * padded(rows));
  const int64_t units = p.cross != Cross::classify ? rows + columns : rows < columns ? rows : columns;
  w.units = take(with_units ? units * unit_stride(p.features) + kPadding : 0);
  return w;
}

static inline Rule with_counts(Rule rule, const Problem& p, const Workspace& w) {
  if (p.cross == Cross::open_set && !rule.in.count) {
    rule.in.count = w.counts;
    rule.out.count = w.counts + p.columns.count;
  }
  return rule;
}

}  // namespace uota
