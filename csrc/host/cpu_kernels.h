// What each build of cpu_entry.cpp exports, and the executor finds in it at run time.
#pragma once

#include "layout.h"

namespace allreduce {

using CpuKernel = void (*)(const Call&);

#pragma GCC visibility push(default)
extern "C" {

// Null if there is no such kernel.
CpuKernel find_kernel(Kernel kernel, const Signature* signature);

// Runs a kernel to its end. In a long wait the calling thread asks whether it `is_interrupted`.
void run_kernel(CpuKernel kernel, const Call* call, u32 thread_groups, bool (*is_interrupted)());
}
#pragma GCC visibility pop

}  // namespace allreduce
