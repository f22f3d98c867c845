// Stands in for kernels/cuda/hardware.cuh, so that the CUDA kernels themselves run on the host.
//
// Each thread is a coroutine. A warp runs alone until it reaches a barrier, and the order of blocks, warps and lanes
// follows EMULATION_REVERSED: a missing barrier gives different results in the two orders. A warp that diverges at a
// shuffle or a product, or a misaligned load, is reported as a CUDA error.
#pragma once

#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <utility>
#include <vector>

#define __device__
#define __global__
#define __forceinline__ inline
#define __shared__ static
#define __launch_bounds__(...)

namespace uota::cuda {

using std::min;

struct Index {
  unsigned x;
};
inline Index threadIdx, blockIdx, gridDim;

struct uint4 {
  uint32_t x, y, z, w;
};

using cudaError_t = const char*;
constexpr cudaError_t cudaSuccess = nullptr;
struct cudaFuncAttributes {};

namespace emulation {

enum class State { at_warp, at_barrier, done };

struct Thread {
  ucontext_t context;
  State state;
  int exchanges;
  uint32_t posted[2][6];  // two, since a fast lane posts again before a slow one has read
  char stack[1 << 16];
};

inline std::vector<Thread> threads;
inline ucontext_t scheduler;
inline std::function<void()> body;
inline cudaError_t error;
inline int device;

inline void pause(State state) {
  Thread& self = threads[threadIdx.x];
  self.state = state;
  swapcontext(&self.context, &scheduler);
}

// Posts this lane's words, and returns a reader of any lane's.
inline auto exchange(std::initializer_list<uint32_t> words) {
  Thread& self = threads[threadIdx.x];
  const int turn = self.exchanges++ % 2, first = threadIdx.x / 32 * 32;
  std::copy(words.begin(), words.end(), self.posted[turn]);
  pause(State::at_warp);
  return [=](int lane, int word = 0) { return threads[first + lane].posted[turn][word]; };
}

inline State run_warp(int warp, bool reversed) {
  for (;;) {
    for (int lane = 0; lane < 32; ++lane) {
      threadIdx.x = 32 * warp + (reversed ? 31 - lane : lane);
      if (threads[threadIdx.x].state != State::done) swapcontext(&scheduler, &threads[threadIdx.x].context);
    }
    const State state = threads[32 * warp].state;
    for (int lane = 1; lane < 32; ++lane) {
      if (threads[32 * warp + lane].state != state) return error = "a warp diverged", State::done;
    }
    if (state != State::at_warp) return state;
  }
}

inline void run_block(bool reversed) {
  for (Thread& thread : threads) {
    getcontext(&thread.context);
    thread.context.uc_stack = {thread.stack, 0, sizeof thread.stack};
    thread.state = State::at_warp;
    thread.exchanges = 0;
    makecontext(&thread.context, [] { body(), pause(State::done); }, 0);
  }
  const int warps = threads.size() / 32;
  for (int finished = 0; !finished && !error;) {
    for (int warp = 0; warp < warps; ++warp)
      finished += run_warp(reversed ? warps - 1 - warp : warp, reversed) == State::done;
    if (finished % warps) error = "some warps skipped a barrier";
  }
}

}  // namespace emulation

template <class... Parameters, class... Arguments>
void launch(void (*kernel)(Parameters...), int64_t blocks, int threads, void*, const Arguments&... arguments) {
  const bool reversed = std::getenv("EMULATION_REVERSED");
  if (blocks < 1) emulation::error = "an empty grid";
  emulation::threads.resize(threads);
  emulation::body = [&] { kernel(arguments...); };
  gridDim.x = blocks;
  for (int64_t block = 0; block < blocks; ++block) {
    blockIdx.x = reversed ? blocks - 1 - block : block;
    emulation::run_block(reversed);
  }
}

inline cudaError_t cudaGetDevice(int* device) { return *device = emulation::device, cudaSuccess; }
inline cudaError_t cudaSetDevice(int device) { return emulation::device = device, cudaSuccess; }
inline cudaError_t cudaGetLastError() { return std::exchange(emulation::error, cudaSuccess); }
inline const char* cudaGetErrorString(cudaError_t error) { return error; }
template <class Kernel>
void cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {}

template <class To, class From>
To reinterpret(From value) {
  To result;
  std::memcpy(&result, &value, sizeof result);
  return result;
}

inline float __uint_as_float(uint32_t bits) { return reinterpret<float>(bits); }
inline uint32_t __float_as_uint(float value) { return reinterpret<uint32_t>(value); }
inline _Float16 __ushort_as_half(uint16_t bits) { return reinterpret<_Float16>(bits); }
inline uint16_t __half_as_ushort(_Float16 value) { return reinterpret<uint16_t>(value); }
inline float __half2float(_Float16 value) { return value; }
inline _Float16 __float2half_rn(float value) { return static_cast<_Float16>(value); }
inline uint16_t __bfloat16_as_ushort(uint16_t bits) { return bits; }
inline uint16_t __float2bfloat16_rn(float value) {
  const uint32_t bits = __float_as_uint(value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

template <class T>
T __ldg(const T* address) {
  if (reinterpret_cast<uintptr_t>(address) % sizeof(T)) return emulation::error = "a misaligned load", T{};
  return *address;
}

template <class T>
T __ldcg(const T* address) {
  return __ldg(address);
}

template <class T>
T atomicAdd(T* address, T value) {
  return std::exchange(*address, *address + value);
}

inline void __threadfence() {}
inline void __syncthreads() { emulation::pause(emulation::State::at_barrier); }

inline float __shfl_xor_sync(unsigned, float value, int apart) {
  const int lane = threadIdx.x % 32;
  return __uint_as_float(emulation::exchange({__float_as_uint(value)})(lane ^ apart));
}

inline int __reduce_min_sync(unsigned, int value) {
  const auto posted = emulation::exchange({static_cast<uint32_t>(value)});
  for (int lane = 0; lane < 32; ++lane) value = min(value, static_cast<int>(posted(lane)));
  return value;
}

inline uint32_t to_tf32(float value) {
  return std::isnan(value) ? 0x7fffe000 : (__float_as_uint(value) + 0x1000) & 0xffffe000;
}

// Like the hardware, it ignores the low 13 bits of its operands and truncates its sums.
inline void mma_tf32(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2]) {
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  const auto posted = emulation::exchange({a[0], a[1], a[2], a[3], b[0], b[1]});
  auto value = [&](int lane, int word) -> double { return __uint_as_float(posted(lane, word) & 0xffffe000); };
  for (int i = 0; i < 4; ++i) {
    double sum = c[i];
    for (int k = 0; k < 8; ++k)
      sum += value(4 * g + k % 4, i / 2 + k / 4 * 2) * value(4 * (2 * t + i % 2) + k % 4, 4 + k / 4);
    c[i] = static_cast<float>(sum);
    if (std::isfinite(c[i]) && std::fabs(c[i]) > std::fabs(sum)) c[i] = std::nextafter(c[i], 0.f);
  }
}

}  // namespace uota::cuda
