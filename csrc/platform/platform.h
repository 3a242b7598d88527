// What differs between the GPU and the CPU. Everything in collectives/ is written over this.
//
// A *thread group* is the threads that serve one channel: some warps of a block, or one CPU thread.
// A *lane* is a thread's index in its thread group.
// A *pack* is what a thread moves at once.
// A *line* is two 8-byte words, each of them atomic. LL moves its data in lines.
#pragma once

#ifdef __CUDACC__
#include "platform/gpu.h"
#else
#include "platform/cpu.h"
#endif
