// Reading embeddings straight into tensor-core fragments.
//
// One instruction, the tf32 product, serves every dtype: bf16 and fp16 fit into tf32 exactly, and an fp32 value is
// split into two tf32 values, which keeps 22 bits of it.
#pragma once

#include "cuda/hardware.cuh"
#include "row_rule.h"

namespace uota::cuda {

constexpr int kWarps = 8, kThreads = 32 * kWarps;
constexpr unsigned kWholeWarp = 0xffffffffu;

UOTA_SHARED int64_t blocks_of(int64_t count, int size) { return (count + size - 1) / size; }

__device__ __forceinline__ float warp_sum(float value, int lanes = 32) {
#pragma unroll
  for (int apart = 1; apart < lanes; apart *= 2) value += __shfl_xor_sync(kWholeWarp, value, apart);
  return value;
}

__device__ __forceinline__ float warp_max(float value) {
#pragma unroll
  for (int apart = 1; apart < 32; apart *= 2) value = fmaxf(value, __shfl_xor_sync(kWholeWarp, value, apart));
  return value;
}

__device__ __forceinline__ float widen(uint32_t half_bits, Dtype dtype) {
  if (dtype == Dtype::bf16) return __uint_as_float(half_bits << 16);
  return __half2float(__ushort_as_half(static_cast<unsigned short>(half_bits)));
}

__device__ __forceinline__ float read_one(const char* row, Dtype dtype, int at) {
  if (dtype == Dtype::f32) return reinterpret_cast<const float*>(row)[at];
  return widen(reinterpret_cast<const uint16_t*>(row)[at], dtype);
}

__device__ __forceinline__ void write_one(char* row, Dtype dtype, int at, float value) {
  if (dtype == Dtype::f32) {
    reinterpret_cast<float*>(row)[at] = value;
  } else {
    reinterpret_cast<uint16_t*>(row)[at] = dtype == Dtype::bf16 ? __bfloat16_as_ushort(__float2bfloat16_rn(value))
                                                                : __half_as_ushort(__float2half_rn(value));
  }
}

// Eight consecutive features, zero past the row's end, in 16-byte loads. They are widened only when used, so that
// many loads can be in flight.
template <Dtype kDtype>
struct Aligned {
  static constexpr bool kSplit = kDtype == Dtype::f32;
  uint4 words[kSplit ? 2 : 1];

  __device__ __forceinline__ void load(const char* row, Dtype, int at, int features) {
#pragma unroll
    for (int i = 0; i < (kSplit ? 2 : 1); ++i) {
      words[i] = at < features ? __ldg(reinterpret_cast<const uint4*>(row) + (kSplit ? at / 4 + i : at / 8)) : uint4{};
    }
  }

  __device__ __forceinline__ float operator[](int i) const {
    const uint4& four = words[kSplit ? i / 4 : 0];
    const int place = kSplit ? i % 4 : i / 2;
    const uint32_t word = place == 0 ? four.x : place == 1 ? four.y : place == 2 ? four.z : four.w;
    return kSplit ? __uint_as_float(word) : widen(i % 2 ? word >> 16 : word & 0xffffu, kDtype);
  }
};

// The same for any dtype, width and address.
struct Unaligned {
  static constexpr bool kSplit = true;
  float values[8];

  __device__ __forceinline__ void load(const char* row, Dtype dtype, int at, int features) {
#pragma unroll
    for (int i = 0; i < 8; ++i) values[i] = at + i < features ? read_one(row, dtype, at + i) : 0.f;
  }

  __device__ __forceinline__ float operator[](int i) const { return values[i]; }
};

template <int kSize, bool kSplit>
struct Fragment {
  uint32_t high[kSize], low[kSize];

  __device__ __forceinline__ void set(int i, float value, bool fits_tf32) {
    high[i] = fits_tf32 ? __float_as_uint(value) : to_tf32(value);
    if (kSplit) low[i] = to_tf32(value - __uint_as_float(high[i]));
  }
};

template <bool kSplitA, bool kSplitB>
__device__ __forceinline__ void multiply(float (&sums)[4], const Fragment<4, kSplitA>& a,
                                         const Fragment<2, kSplitB>& b) {
  if (!kSplitA && !kSplitB) return mma_tf32(sums, a.high, b.high);
  // Tensor cores truncate as they accumulate, which fp32 would notice: add outside them.
  float step[4] = {};
  if (kSplitA) mma_tf32(step, a.low, b.high);
  if (kSplitB) mma_tf32(step, a.high, b.low);
  mma_tf32(step, a.high, b.high);
#pragma unroll
  for (int i = 0; i < 4; ++i) sums[i] += step[i];
}

}  // namespace uota::cuda
