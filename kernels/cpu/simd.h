// Vectors of UOTA_LANES floats, through the vector extension of GCC and Clang.
#pragma once

#include <cstring>

#include "job.h"

namespace uota::cpu {
namespace {

constexpr int kLanes = UOTA_LANES;
using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

UOTA_SHARED int least(int a, int b) { return a < b ? a : b; }

template <class Vector = Floats>
UOTA_SHARED Vector load(const void* address) {
  Vector vector;
  std::memcpy(&vector, address, sizeof vector);
  return vector;
}

template <class Vector>
UOTA_SHARED void store(void* address, Vector vector) {
  std::memcpy(address, &vector, sizeof vector);
}

UOTA_SHARED Floats splat(float value) { return value - Floats{}; }

UOTA_SHARED Ints lanes_from(int first) {
  static const int32_t lane[kPadding] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Ints>(lane) + first;
}

// A NaN in `value` is passed over.
UOTA_SHARED Floats larger(Floats value, Floats best) { return value > best ? value : best; }

template <class Combine>
UOTA_SHARED float reduce(Floats vector, Combine combine) {
  using Four = float __attribute__((vector_size(16)));
  Four quarters[kLanes / 4];
  std::memcpy(quarters, &vector, sizeof vector);
  for (int i = 1; i < kLanes / 4; ++i) quarters[0] = combine(quarters[0], quarters[i]);
  return combine(combine(quarters[0][0], quarters[0][2]), combine(quarters[0][1], quarters[0][3]));
}

UOTA_SHARED float sum(Floats vector) {
  return reduce(vector, [](auto a, auto b) { return a + b; });
}

UOTA_SHARED float largest(Floats vector) {
  return reduce(vector, [](auto a, auto b) { return a > b ? a : b; });
}

// Within 2 units in the last place; 0 below -80, where products would turn subnormal; finite above.
UOTA_SHARED Floats exp(Floats x) {
  constexpr float kRound = 12582912.f;  // adding 1.5 * 2^23 leaves the nearest integer in the low bits
  const Floats bounded = x < -80.f ? splat(0.f) : x > 80.f ? splat(80.f) : x;
  const Floats shifted = bounded * 1.44269504f + kRound, twos = shifted - kRound;
  const Floats r = bounded - twos * 0.693359375f + twos * 2.12194440e-4f;
  Floats series = splat(1.f / 5040);
  const float coefficients[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f};
  for (const float coefficient : coefficients) series = series * r + coefficient;
  return x < -80.f ? splat(0.f) : series * (Floats)(((Bits)shifted + 127) << 23);
}

UOTA_SHARED Floats widen(Halves halves, Dtype dtype) {
  const Bits bits = __builtin_convertvector(halves, Bits);
  if (dtype == Dtype::bf16) return (Floats)(bits << 16);
  const Bits magnitude = (bits & 0x7fff) << 13;
  const Bits finite = (Bits)((Floats)magnitude * 0x1p112f);
  return (Floats)((magnitude >= 0x0f800000 ? magnitude | 0x7f800000 : finite) | (bits & 0x8000) << 16);
}

// Rounds to the nearest, ties to even.
UOTA_SHARED Halves narrow(Floats value, Dtype dtype) {
  const Bits bits = (Bits)value, magnitude = bits & 0x7fffffff;
  Bits result;
  if (dtype == Dtype::bf16) {
    result = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  } else {
    const Bits normal = (magnitude - 0x38000000 + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Bits subnormal = (Bits)((Floats)magnitude + 0.5f) - 0x3f000000;
    result = magnitude >= 0x47800000 ? Bits{} + 0x7c00 : magnitude < 0x38800000 ? subnormal : normal;
    result |= bits >> 16 & 0x8000;
  }
  return __builtin_convertvector(magnitude > 0x7f800000 ? Bits{} + 0x7fff : result, Halves);
}

UOTA_SHARED int width(Dtype dtype) { return dtype == Dtype::f32 ? 4 : 2; }

// Elements [at, at + kLanes) of a row of `length`, with zeros past its end.
UOTA_SHARED Floats read_row(const char* row, Dtype dtype, int at, int length) {
  const char* source = row + int64_t{at} * width(dtype);
  if (at + kLanes <= length) return dtype == Dtype::f32 ? load(source) : widen(load<Halves>(source), dtype);
  char tail[sizeof(Floats)] = {};
  if (at < length) std::memcpy(tail, source, (length - at) * width(dtype));
  return dtype == Dtype::f32 ? load(tail) : widen(load<Halves>(tail), dtype);
}

UOTA_SHARED void write_row(char* row, Dtype dtype, int at, int length, Floats value) {
  char* target = row + int64_t{at} * width(dtype);
  if (at + kLanes <= length) return dtype == Dtype::f32 ? store(target, value) : store(target, narrow(value, dtype));
  char tail[sizeof(Floats)];
  dtype == Dtype::f32 ? store(tail, value) : store(tail, narrow(value, dtype));
  if (at < length) std::memcpy(target, tail, (length - at) * width(dtype));
}

}  // namespace
}  // namespace uota::cpu
