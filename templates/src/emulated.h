// What intrinsics.cuh does in PTX, for the emulated device. It follows emulator.h.

HELPER void await_predecessors() {}
HELPER f32 approx_exp2(f32 x) { return exp2f(x); }
HELPER f32 approx_exp(f32 x) { return approx_exp2(x * 1.44269504f); }
HELPER f32 approx_div(f32 a, f32 b) { return a / b; }
HELPER f32 normal_reciprocal(f32 one, f32 x) { return one / x; }
HELPER f32 approx_tanh(f32 x) { return tanhf(x); }
HELPER f32 normal_rsqrt(f32 x) { return rsqrtf(x); }

HELPER u32 lanes_with_same_bit(u32 word, u32 bit) {
  return __ballot_sync(~0u, word & bit ? 1 : 0) ^ (word & bit ? 0 : ~0u);
}

// A GPU refuses an address that is no multiple of what it moves, and so does this.
template <class T> HELPER T* checked_aligned(T* at) {
  if ((u64)at % sizeof(T)) emulator::current->job->stop = {"a misaligned address", threadIdx, blockIdx, 0, -1};
  return (T*)((u64)at & -sizeof(T));
}

HELPER void prefetch(const void*) {}
template <class T> HELPER void cp_async(T* to, const T* from) { *to = *from; }
HELPER void cp_async_wait_all() {}
HELPER u8* dynamic_shared() { return emulator::current->job->shared; }

inline f32 f16_to_f32(u16 bits) {
  const u32 sign = (u32)(bits & 0x8000) << 16;
  const u32 rest = (u32)(bits & 0x7fff) << 13;
  // Multiplying corrects the exponent's bias, of subnormals too.
  const u32 finite = __float_as_uint(__uint_as_float(rest) * 0x1p112f);
  return __uint_as_float(sign | (rest >= 0x0f800000 ? rest | 0x7f800000 : finite));
}

inline u32 f32_to_f16_bits(f32 value) {
  const u32 sign = __float_as_uint(value) >> 16 & 0x8000;
  const u32 rest = __float_as_uint(value) & 0x7fffffff;
  if (rest > 0x7f800000) return 0x7fff;
  if (rest >= 0x47800000) return sign | 0x7c00;
  // The last bit of 0.5 is worth the least subnormal, so adding it rounds to one.
  if (rest < 0x38800000) return sign | (__float_as_uint(__uint_as_float(rest) + 0.5f) - 0x3f000000);
  return sign | (rest - 0x38000000 + 0xfff + (rest >> 13 & 1)) >> 13;
}

inline u32 f32_to_bf16_bits(f32 value) {
  const u32 bits = __float_as_uint(value);
  return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

HELPER u32 f32_to_f16x2(f32 low, f32 high) { return f32_to_f16_bits(low) | f32_to_f16_bits(high) << 16; }
HELPER u32 f32_to_bf16x2(f32 low, f32 high) { return f32_to_bf16_bits(low) | f32_to_bf16_bits(high) << 16; }

inline f32 minimum(f32 a, f32 b) {
  return a != a || b != b ? a + b : a == b ? __uint_as_float(__float_as_uint(a) | __float_as_uint(b)) : a < b ? a : b;
}

HELPER f32 maximum(f32 a, f32 b) { return -minimum(-a, -b); }
