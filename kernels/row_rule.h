// The arithmetic of one row of logits z, shared by the CPU and the CUDA kernels.
//
// For a label l, let rest = logsumexp of z without z[l], and margin = rest - z[l]. Then p[l] = sigmoid(-margin),
//   -log p[l] = softplus(margin)   and   -log(1 - p[l]) = softplus(-margin),
// which stay exact where p[l] rounds to 0 or 1. Both have a gradient along d margin / dz, which is the softmax
// of the other logits with -1 at l: the row's direction. Only its strength depends on the loss.
#pragma once

#include <math.h>

#include "job.h"

namespace uota {

// Stands in for padding and for a row's logit with itself. Unlike -inf, it gives 0 when multiplied by 0.
constexpr float kAbsent = -1e30f;
constexpr float kShortest = 1e-12f;
constexpr int kAnchorUnknown = -1, kAnchorFree = -2, kAnchorKnown = -3;

// A row of logits, seen from one label.
struct Split {
  int label;
  float logit;
  float rest;
  float mean_rest;  // the other logits' mean under their softmax
};

// What a row tells its partner.
struct Vote {
  int label;
  float in, out;  // 0 or 1, or NaN after an anchor that names no class
};

struct Lesson {
  float loss_in, loss_out;
  float pull_in, pull_out;
  float slope_in, slope_out;
};

UOTA_SHARED float inverse_length(float squares) { return squares < kShortest * kShortest ? 0.f : 1.f / sqrtf(squares); }

UOTA_SHARED float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

UOTA_SHARED float confidence(const Split& peak) { return sigmoid(peak.logit - peak.rest); }

UOTA_SHARED bool is_in(float confidence, float threshold) { return confidence >= threshold; }

UOTA_SHARED bool is_out(float confidence, float threshold) { return 1.f - confidence >= threshold; }

UOTA_SHARED Vote vote(const Rule& rule, int classes, int row, int label, float confidence) {
  const int64_t anchor = rule.anchors ? rule.anchors[row >> 1] : kAnchorFree;
  if (anchor < kAnchorKnown || anchor >= classes) return {label, NAN, NAN};
  if (anchor >= 0) return {static_cast<int>(anchor), 1.f, 0.f};
  const bool in = anchor != kAnchorUnknown && is_in(confidence, rule.in.threshold[label]);
  const bool out = anchor == kAnchorUnknown || (anchor == kAnchorFree && is_out(confidence, rule.out.threshold[label]));
  return {label, in ? 1.f : 0.f, out && classes > 1 ? 1.f : 0.f};
}

UOTA_SHARED bool teaches(const Vote& vote) { return vote.in != 0.f || vote.out != 0.f; }

// The masks multiply, so that a NaN in the row reaches the loss even where they are off.
UOTA_SHARED Lesson learn(const Split& split, float in, float out) {
  const float margin = split.rest - split.logit;
  const float small = expf(-fabsf(margin)), tail = log1pf(small), large = 1.f / (1.f + small);
  const float pull_in = in * (margin > 0.f ? large : small * large);
  const float pull_out = out * (margin > 0.f ? small * large : large);
  const float slope = split.mean_rest - split.logit;
  return {in * (fmaxf(margin, 0.f) + tail),
          out * (fmaxf(-margin, 0.f) + tail),
          pull_in,
          pull_out,
          pull_in * slope,
          -pull_out * slope};
}

UOTA_SHARED void remember(const Pulls& pulls, int row, const Split& split, const Lesson& lesson) {
  pulls.rest[row] = split.rest;
  pulls.label[row] = split.label;
  pulls.in[row] = lesson.pull_in;
  pulls.out[row] = lesson.pull_out;
}

// A task's share of the three losses and the three slopes.
UOTA_SHARED void share(float* shares, const Lesson& lesson, bool contrast) {
  shares[kIn] = contrast ? 0.f : lesson.loss_in;
  shares[kOut] = lesson.loss_out;
  shares[kContrast] = contrast ? lesson.loss_in : 0.f;
  shares[kParts + kIn] = contrast ? 0.f : lesson.slope_in;
  shares[kParts + kOut] = lesson.slope_out;
  shares[kParts + kContrast] = contrast ? lesson.slope_in : 0.f;
}

UOTA_SHARED void publish(const Problem& p, const Results& results, const Workspace& w, const float* summed_shares) {
  float loss = 0.f;
  for (int part = 0; part < kParts; ++part) {
    const float mean = summed_shares[part] / terms_in(p, part);
    if (results.part[part]) *results.part[part] = mean;
    loss += p.weight[part] * mean;
    w.slope[part] = summed_shares[kParts + part];
  }
  if (results.loss) *results.loss = loss;
}

// The gradient that reaches one row's share of a part.
UOTA_SHARED float upstream(const Problem& p, const Gradients& g, int part) {
  return g.upstream[part] ? *g.upstream[part] * p.weight[part] / terms_in(p, part) : 0.f;
}

// These two take a float or a vector of floats.
template <class Real>
UOTA_SHARED Real strength(Real pull_in, Real pull_out, float upstream_in, float upstream_out) {
  return pull_in * upstream_in - pull_out * upstream_out;
}

template <class Real, class Mask>
UOTA_SHARED Real direction(Mask at_label, Real softmax_of_rest) {
  return at_label ? Real{} - 1.f : softmax_of_rest;
}

UOTA_SHARED void scalar_gradients(const Problem& p, const Gradients& g, const Workspace& w) {
  if (g.scale) *g.scale = (upstream(p, g, kIn) * w.slope[kIn] + upstream(p, g, kOut) * w.slope[kOut]) / read(p.scale);
  if (g.temperature) *g.temperature = -upstream(p, g, kContrast) * w.slope[kContrast] / read(p.temperature);
}

UOTA_SHARED float running_count(float before, float keep, int64_t count) {
  return before * keep + static_cast<float>(count);
}

UOTA_SHARED float class_threshold(float delta, float count, float most, float gamma) {
  return most > 0.f ? delta * ((count / most + gamma) / (1.f + gamma)) : delta;
}

}  // namespace uota
