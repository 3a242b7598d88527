// The functions of the elementwise ops.
#pragma once

#include "ops/elements.h"

namespace allreduce::ops {

struct Add {
  static INLINE float of(float a, float b) { return a + b; }
};

struct Subtract {
  static INLINE float of(float a, float b) { return a - b; }
};

struct Multiply {
  static INLINE float of(float a, float b) { return a * b; }
};

struct Divide {
  static INLINE float of(float a, float b) { return a / b; }
};

// Comparisons let NaN through, which fminf and fmaxf would drop.
struct Clamp {
  static INLINE float of(float x, float low, float high) {
    return x < low ? low : x > high ? high : x;
  }
};

struct Relu {
  static INLINE float of(float x) { return x < 0 ? 0 : x; }
};

struct Exp {
  static INLINE float of(float x) { return expf(x); }
};

struct Sqrt {
  static INLINE float of(float x) { return sqrtf(x); }
};

struct Tanh {
  static INLINE float of(float x) { return tanhf(x); }
};

// An exact division would keep 16-bit arrays from the speed of memory.
struct Sigmoid {
  static INLINE float of(float x) {
    float inverse;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(1 + expf(-x)));
    return inverse;
  }
};

struct Silu {
  static INLINE float of(float x) { return x * Sigmoid::of(x); }
};

struct Gelu {
  static INLINE float of(float x) { return x * fmaf(erff(x * 0.70710678f), 0.5f, 0.5f); }
};

// (1 + tanh(z)) / 2 is sigmoid(2z).
struct GeluTanh {
  static INLINE float of(float x) {
    return x * Sigmoid::of(x * fmaf(0.044715f * x, x, 1) * 1.59576912f);
  }
};

template <class Activation>
struct Gated {
  static INLINE float of(float gate, float up) { return Activation::of(gate) * up; }
};

}  // namespace allreduce::ops
