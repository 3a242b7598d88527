// What differs between the GPU and the CPU. Everything in collectives/ is written over this.
//
// A *thread group* is the threads that serve one channel: some warps of a block, or the one CPU
// thread. A *pack* is what a thread moves at once. A *line* is two 8-byte words, each of them
// atomic.
#pragma once

#ifdef __CUDACC__
#include "platform/gpu.h"
#else
#include "platform/cpu.h"
#endif
