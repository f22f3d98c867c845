// The CUDA kernels: two launches forwards, one backwards. Each function returns null, or what went wrong.
#pragma once

#include "job.h"

namespace uota::cuda {

struct Queue {
  int device;
  void* stream;
};

const char* forward(const Problem&, const Rule&, const Results&, const Workspace&, Queue);
const char* backward(const Problem&, const Gradients&, const Workspace&, Queue);

// Whether the driver can run these kernels on that device.
const char* check(int device);

}  // namespace uota::cuda
