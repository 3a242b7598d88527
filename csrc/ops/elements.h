// The element types, under the names that Python gives them, and packs of them.
#pragma once

#include "platform/gpu_basics.h"

namespace allreduce::ops {

// An element type that is moved bit for bit.
template <class Integer>
struct Raw {
  using Bits = Integer;
  using Value = Integer;

  static INLINE Value widen(Bits bits) { return bits; }
  static INLINE Bits narrow(Value value) { return value; }
};

using uint8 = Raw<u8>;
using uint16 = Raw<u16>;
using int32 = Raw<i32>;
using int64 = Raw<i64>;

using float32 = Raw<float>;

struct float16 {
  using Bits = u16;
  using Value = float;

  static INLINE float widen(u16 bits) { return widen_float16(bits); }
  static INLINE u16 narrow(float value) { return narrow_float16(value); }

  static INLINE u32 narrow(float low, float high) {
#if __CUDA_ARCH__ >= 800
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
#else
    return narrow(low) | u32{narrow(high)} << 16;
#endif
  }
};

struct bfloat16 {
  using Bits = u16;
  using Value = float;

  static INLINE float widen(u16 bits) { return bit_cast<float>(u32{bits} << 16); }
  static INLINE u16 narrow(float value) { return narrow(value, 0); }

  static INLINE u32 narrow(float low, float high) {
    return narrow_bfloat16(bit_cast<u32>(low), bit_cast<u32>(high));
  }
};

template <class First, class Second>
constexpr bool kIsSame = false;

template <class Type>
constexpr bool kIsSame<Type, Type> = true;

template <class Type>
constexpr int kSizeOf = sizeof(typename Type::Bits);

template <int kCount>
using Floats = Several<float, kCount>;

template <int kCount, class Function>
INLINE auto generate(Function function) {
  Several<decltype(function(0)), kCount> results;
  UNROLL
  for (int i = 0; i < kCount; ++i)
    results[i] = function(i);
  return results;
}

// Every bit set, which in each float type is a NaN.
template <class Value>
INLINE Value missing() {
  return bit_cast<Value>(generate<sizeof(Value)>([](int) { return u8{0xFF}; }));
}

INLINE float infinity() {
  return bit_cast<float>(0x7F800000);
}

// Bytes that are moved in as few instructions as can be.
template <int kBytes>
struct alignas(kBytes < kGpuPackBytes ? kBytes : kGpuPackBytes) Chunk {
  using Word =
      typename Choose<kBytes % 4 == 0, u32, typename Choose<kBytes == 2, u16, u8>::Type>::Type;

  Word words[kBytes / sizeof(Word)];
};

// Consecutive elements, as they lie in memory.
template <class Type, int kWidth>
struct Pack : Chunk<kWidth * kSizeOf<Type>> {
  using Values = Several<typename Type::Value, kWidth>;

  INLINE Values widen() const {
    if constexpr (kIsSame<Type, bfloat16> && kWidth > 1) {
      return generate<kWidth>([&](int i) {
        return bit_cast<float>(i % 2 ? this->words[i / 2] & 0xFFFF0000 : this->words[i / 2] << 16);
      });
    } else {
      const auto elements = bit_cast<Several<typename Type::Bits, kWidth>>(*this);
      return generate<kWidth>([&](int i) { return Type::widen(elements[i]); });
    }
  }

  static INLINE Pack of(const Values& values) {
    if constexpr (kIsSame<typename Type::Bits, typename Type::Value> || kWidth == 1) {
      return bit_cast<Pack>(generate<kWidth>([&](int i) { return Type::narrow(values[i]); }));
    } else {
      return bit_cast<Pack>(generate<kWidth / 2>(
          [&](int i) { return Type::narrow(values[2 * i], values[2 * i + 1]); }));
    }
  }
};

// The values as they would come back from memory.
template <class Type, int kWidth>
INLINE Floats<kWidth> rounded(const Floats<kWidth>& values) {
  return Pack<Type, kWidth>::of(values).widen();
}

template <class Type, int kWidth>
INLINE auto load(const u8* address) {
  return read<Pack<Type, kWidth>>(address).widen();
}

template <class Type>
INLINE auto load(const u8* address) {
  return load<Type, 1>(address)[0];
}

template <class Type, int kWidth>
INLINE void store(u8* address, const Several<typename Type::Value, kWidth>& values) {
  write(address, Pack<Type, kWidth>::of(values));
}

template <class Type>
INLINE void store(u8* address, typename Type::Value value) {
  store<Type, 1>(address, {value});
}

// An integer that orders as the float does, with -0.0 equal to 0.0, and every NaN above inf.
INLINE u32 ordered(float value) {
  const u32 bits = bit_cast<u32>(value + 0.0f);
  return value != value ? ~0u : bits ^ (i32(bits) >> 31 | 0x80000000);
}

INLINE float fast_exp2(float power) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(power));
  return result;
}

constexpr float kLog2E = 1.44269504f;
constexpr float kLowestFloat = -0x1.fffffep127f;

}  // namespace allreduce::ops
