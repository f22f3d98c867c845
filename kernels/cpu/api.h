// The CPU kernels. They are compiled once for each instruction set; dispatch.cpp chooses at run time.
#pragma once

#include "job.h"

namespace uota::cpu {

// Rows [start, start + rows) by columns [first_column, first_column + columns) of a matrix too large to hold.
struct Strip {
  float* values;  // [rows, padded(columns)]
  int start, rows, first_column, columns;
};

// A cross-entropy whose labels are known in advance. Its arrays are padded.
struct Pairing {
  bool contrast, both_ways;
  int offset;
  float* matched;  // [rows]: each row's logit at its label
  float *row_rest, *column_rest;
  float *row_pull, *column_pull;
};

// Embeddings in fp32, at unit length if they are normalised.
struct Units {
  float* values;   // [rows, unit_stride(features)]
  float* inverse;  // [rows]: 1 / length
  int features;
  bool normalise;
};

// From the sums of weighted columns to the gradient of the embeddings as they came.
struct Finish {
  const float* sums;                // laid out like the units
  const float *pull_in, *pull_out;  // [rows], or null for 1 and 0
  float upstream_in, upstream_out, scale;
  Rows gradient;
};

struct Kernels {
  const char* name;
  // Small problems, whole.
  void (*forward)(const Problem&, const Rule&, const Results&, const Workspace&, int threads);
  void (*backward)(const Problem&, const Gradients&, const Workspace&, int threads);
  // The steps between a library's matrix products, for large ones.
  void (*prepare)(const Rows&, const Units&, int threads);
  void (*classify_strip)(const Strip&, float scale, int64_t* label, float* confidence, int threads);
  void (*open_set_strip)(const Strip&, float scale, const Rule&, float* lessons, int all_rows, int threads);
  void (*rest_strip)(const Strip&, float scale, const Pairing&, int threads);
  void (*weigh_strip)(const Strip&, float scale, const Pairing&, float* slopes, int threads);
  void (*finish)(const Units&, const Finish&, int threads);
};

const Kernels& kernels();

// Switches to the named instruction set, unless this processor or this build lacks it.
bool use_instructions(const char* name);

}  // namespace uota::cpu
