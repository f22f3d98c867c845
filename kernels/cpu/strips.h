// What happens to a strip of a large problem between the library's matrix products.
#pragma once

#include "cpu/rows.h"

namespace uota::cpu {
namespace {

// An exponential and the passes around it, in multiply-adds.
inline int strip_threads(const Strip& strip, int threads) {
  return threads_for(2 * kWorkPerPass * strip.rows * strip.columns, threads);
}

inline float* row_of(const Strip& strip, int i) { return strip.values + i * padded(strip.columns); }

// A pass of its own: were the product fused into a later subtraction, a logit would differ from its own maximum.
inline float* scaled_row(const Strip& strip, int i, float scale) {
  float* logits = row_of(strip, i);
  for (int j = 0; j < strip.columns; j += kLanes) store(logits + j, load(logits + j) * scale);
  pad(logits, strip.columns);
  return logits;
}

void prepare(const Rows& rows, const Units& units, int threads) {
#pragma omp parallel for schedule(static) num_threads(threads_for(kWorkPerPass* rows.count* units.features, threads))
  for (int row = 0; row < rows.count; ++row) prepare_row(rows, row, units);
}

void classify_strip(const Strip& strip, float scale, int64_t* label, float* sureness, int threads) {
#pragma omp parallel for schedule(static) num_threads(strip_threads(strip, threads))
  for (int i = 0; i < strip.rows; ++i) {
    const Split peak = split_at_peak(scaled_row(strip, i, scale), strip.columns);
    label[strip.start + i] = peak.label;
    sureness[strip.start + i] = confidence(peak);
  }
}

// Turns dot products into directions, and fills `lessons`: two losses, pulls and slopes by all_rows.
void open_set_strip(const Strip& strip, float scale, const Rule& rule, float* lessons, int all_rows, int threads) {
#pragma omp parallel for schedule(static) num_threads(strip_threads(strip, threads))
  for (int i = 0; i < strip.rows; i += 2) {
    Judged pair[2];
    scaled_row(strip, i + 1, scale);
    judge_pair(scaled_row(strip, i, scale), strip.columns, strip.start + i, rule, pair);
    for (int view = 0; view < 2; ++view) {
      const Split& split = pair[view].split;
      const Lesson& lesson = pair[view].lesson;
      const float found[] = {lesson.loss_in,  lesson.loss_out, lesson.pull_in,
                             lesson.pull_out, lesson.slope_in, lesson.slope_out};
      for (int64_t k = 0; k < 6; ++k) lessons[k * all_rows + strip.start + i + view] = found[k];
      float* logits = row_of(strip, i + view);
      for (int j = 0; j < strip.columns; j += kLanes) {
        store(logits + j, flushed(direction(lanes_from(j) == split.label, exp(load(logits + j) - split.rest))));
      }
    }
  }
}

inline int label_in(const Strip& strip, const Pairing& pairing, int i) {
  return (pairing.contrast ? (strip.start + i) ^ 1 : strip.start + i + pairing.offset) - strip.first_column;
}

// NT-Xent's strip begins with the square of its own rows, which serves as rows and as columns at once.
inline int first_new_column(const Strip& strip, const Pairing& pairing) { return pairing.contrast ? strip.rows : 0; }

inline float log_add(float a, float b) { return (a > b ? a : b) + log1pf(expf(-fabsf(a - b))); }

// Turns dot products into logits, with kAbsent at each label, and adds them to the rests of their rows and columns.
void rest_strip(const Strip& strip, float scale, const Pairing& pairing, int threads) {
  constexpr int kVectors = 64 / kLanes;  // four cache lines of each row at a time
  const int first = first_new_column(strip, pairing), last = pairing.both_ways ? strip.columns : 0;
#pragma omp parallel num_threads(strip_threads(strip, threads))
  {
#pragma omp for schedule(static)
    for (int i = 0; i < strip.rows; ++i) {
      float* logits = scaled_row(strip, i, scale);
      if (pairing.contrast) logits[i] = kAbsent;
      const Split split = split_at(logits, strip.columns, label_in(strip, pairing, i));
      logits[split.label] = kAbsent;
      pairing.matched[strip.start + i] = split.logit;
      pairing.row_rest[strip.start + i] = log_add(pairing.row_rest[strip.start + i], split.rest);
    }
#pragma omp for schedule(static)
    for (int left = first / kLanes * kLanes; left < last; left += kVectors * kLanes) {
      const int vectors = least(kVectors, (last - left + kLanes - 1) / kLanes);
      Floats top[kVectors], total[kVectors] = {};
      for (Floats& each : top) each = splat(kAbsent);
      for (int i = 0; i < strip.rows; ++i) {
        for (int v = 0; v < vectors; ++v) top[v] = larger(load(row_of(strip, i) + left + v * kLanes), top[v]);
      }
      for (int i = 0; i < strip.rows; ++i) {
        for (int v = 0; v < vectors; ++v) total[v] += exp(load(row_of(strip, i) + left + v * kLanes) - top[v]);
      }
      for (int k = left < first ? first - left : 0; k < least(kVectors * kLanes, last - left); ++k) {
        float& rest = pairing.column_rest[strip.first_column + left + k];
        rest = log_add(rest, top[k / kLanes][k % kLanes] + logf(total[k / kLanes][k % kLanes]));
      }
    }
  }
}

// Turns dot products into the loss's derivatives by the logits. By now the rests include the labels.
// For a strip kept from rest_strip, the scale is 1.
void weigh_strip(const Strip& strip, float scale, const Pairing& pairing, float* slopes, int threads) {
  const float* column_total = pairing.column_rest + strip.first_column;
  const float* column_pull = pairing.column_pull + strip.first_column;
#pragma omp parallel for schedule(static) num_threads(strip_threads(strip, threads))
  for (int i = 0; i < strip.rows; ++i) {
    float* logits = scale == 1.f ? row_of(strip, i) : scaled_row(strip, i, scale);
    const float total = pairing.row_rest[strip.start + i], pull = pairing.row_pull[strip.start + i];
    const int label = label_in(strip, pairing, i), columns = strip.columns;
    const bool both_ways = pairing.both_ways;
    const int first_new = first_new_column(strip, pairing);
    logits[label] = kAbsent;
    if (pairing.contrast) logits[i] = kAbsent;
    Floats slope{};
    for (int j = 0; j < columns; j += kLanes) {
      const Floats logit = load(logits + j);
      Floats weight = exp(logit - total);
      slope += weight * (logit - total);
      if (both_ways) {
        const Floats below = logit - load(column_total + j), other = exp(below);
        slope += lanes_from(j) >= first_new ? other * below : splat(0.f);
        weight += other;
      }
      store(logits + j, flushed(weight));
    }
    slopes[i] = sum(slope);
    logits[label] = -pull - (both_ways ? column_pull[label] : 0.f);
  }
}

void finish(const Units& units, const Finish& job, int threads) {
  const int rows = job.gradient.count, features = units.features;
  const Dtype dtype = job.gradient.dtype;
#pragma omp parallel for schedule(static) num_threads(threads_for(kWorkPerPass * rows * features, threads))
  for (int row = 0; row < rows; ++row) {
    const float* unit = units.values + row * unit_stride(features);
    const char* sums = reinterpret_cast<const char*>(job.sums + row * unit_stride(features));
    const float pull = job.pull_in ? strength(job.pull_in[row], job.pull_out[row], job.upstream_in, job.upstream_out)
                                   : job.upstream_in;
    Floats dots{};
    for (int at = 0; at < features; at += kLanes) dots += load(unit + at) * read_row(sums, Dtype::f32, at, features);
    const float along = units.normalise ? sum(dots) : 0.f, factor = pull * job.scale * units.inverse[row];
    char* gradient = row_address(job.gradient, row);
    for (int at = 0; at < features; at += kLanes) {
      const Floats value = (read_row(sums, Dtype::f32, at, features) - load(unit + at) * along) * factor;
      write_row(gradient, dtype, at, features, value);
    }
  }
}

}  // namespace
}  // namespace uota::cpu
