#include "cuda/api.h"
#include "cuda/gradient.cuh"
#include "cuda/judge.cuh"
#include "cuda/logits.cuh"

namespace uota::cuda {
namespace {

const char* message(cudaError_t error) { return error == cudaSuccess ? nullptr : cudaGetErrorString(error); }

template <class Work>
const char* on_device(int device, Work work) {
  int before = device;
  cudaError_t error = cudaGetDevice(&before);
  if (error == cudaSuccess && before != device) error = cudaSetDevice(device);
  if (error == cudaSuccess) work();
  error = cudaGetLastError();
  if (before != device) cudaSetDevice(before);
  return message(error);
}

bool aligned(const Rows& rows) {
  const auto addresses = reinterpret_cast<uintptr_t>(rows.first) | reinterpret_cast<uintptr_t>(rows.second);
  return (addresses | rows.first_stride | rows.second_stride) % 16 == 0;
}

// Calls `work` with the readers of the rows and of the columns.
template <class Work>
void with_readers(const Problem& p, Work work) {
  using F32 = Aligned<Dtype::f32>;
  using Bf16 = Aligned<Dtype::bf16>;
  using F16 = Aligned<Dtype::f16>;
  const Dtype rows = p.rows.dtype, columns = p.columns.count ? p.columns.dtype : rows;
  if (p.features % 8 || !aligned(p.rows) || !aligned(p.columns) || (columns != rows && columns != Dtype::f32)) {
    return work(Unaligned{}, Unaligned{});
  }
  if (rows == Dtype::f32) return work(F32{}, F32{});
  if (rows == Dtype::bf16) return columns == rows ? work(Bf16{}, Bf16{}) : work(Bf16{}, F32{});
  return columns == rows ? work(F16{}, F16{}) : work(F16{}, F32{});
}

}  // namespace

const char* forward(const Problem& p, const Rule& rule, const Results& results, const Workspace& w, Queue queue) {
  return on_device(queue.device, [&] {
    with_readers(p, [&](auto a, auto b) {
      launch(logits_kernel<decltype(a), decltype(b)>, logit_tiles(p), kThreads, queue.stream, p, rule, w);
    });
    launch(judge_kernel, blocks_of(all_tasks(p), kWarps), kThreads, queue.stream, p, rule, results, w);
  });
}

const char* backward(const Problem& p, const Gradients& g, const Workspace& w, Queue queue) {
  return on_device(queue.device, [&] {
    with_readers(p, [&](auto a, auto b) {
      launch(gradient_kernel<decltype(a), decltype(b)>, gradient_blocks(p, g), kThreads, queue.stream, p, g, w);
    });
  });
}

const char* check(int device) {
  return on_device(device, [] {
    cudaFuncAttributes attributes;
    cudaFuncGetAttributes(&attributes, judge_kernel);
  });
}

}  // namespace uota::cuda
