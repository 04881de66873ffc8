// Everything that needs inline PTX. The emulated device defines the same functions in portable C++.

// Programmatic dependent launch: lets the next kernel start launching, then waits until those that this one depends on
// have finished. Every thread calls it before it touches global memory.
HELPER void await_predecessors() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The address of a word that is moved in one piece. A GPU checks its alignment itself, and the emulated device here.
template <class T> HELPER T* checked_aligned(T* at) { return at; }

// The shared memory whose size the launch gives.
HELPER u8* dynamic_shared() {
  extern __shared__ __align__(16) u8 dynamic_shared_bytes[];
  return dynamic_shared_bytes;
}

HELPER f32 f16_to_f32(u16 bits) {
  f32 value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// These round two values to nearest, ties to even, and put the first in the low half of the word.
HELPER u32 f32_to_f16x2(f32 low, f32 high) {
  u32 pair;
#if __CUDA_ARCH__ >= 800
  asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
#else
  asm("{ .reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b}; }"
      : "=r"(pair) : "f"(low), "f"(high));
#endif
  return pair;
}

HELPER u32 f32_to_bf16x2(f32 low, f32 high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(pair) : "f"(low), "f"(high));
  return pair;
#else
  const u32 a = __float_as_uint(low);
  const u32 b = __float_as_uint(high);
  return (low != low ? 0x7fff : (a + 0x7fff + (a >> 16 & 1)) >> 16) |
         (high != high ? 0x7fff : (b + 0x7fff + (b >> 16 & 1)) >> 16) << 16;
#endif
}

#if __CUDA_ARCH__ >= 890
HELPER u8 f32_to_f8e4m3(f32 value) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return pair;
}

HELPER u8 f32_to_f8e5m2(f32 value) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %1;" : "=h"(pair) : "f"(value));
  return pair;
}

HELPER f32 f8e4m3_to_f32(u8 bits) {
  u32 pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((u16)bits));
  return f16_to_f32(pair);
}
#endif

// Unlike fminf and fmaxf, these give NaN if either operand is NaN. -0 is less than +0.
HELPER f32 minimum(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || b != b ? a + b : fminf(a, b);
#endif
}

HELPER f32 maximum(f32 a, f32 b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a != a || b != b ? a + b : fmaxf(a, b);
#endif
}

// The hardware's approximations, for results that end up as halves. Their relative errors are about 2^-22, except for
// exp's |x| * 2^-23 and tanh's 2^-11. The exponentials and the reciprocal give 0 for results below 2^-126.
HELPER f32 approx_exp2(f32 x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

HELPER f32 approx_exp(f32 x) { return approx_exp2(x * 1.44269504f); }

HELPER f32 approx_div(f32 a, f32 b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

// `one / x`, where `one` is 1 or -1 and `x` is known not to be subnormal.
HELPER f32 normal_reciprocal(f32 one, f32 x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return one * x;
}

HELPER f32 approx_tanh(f32 x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// rsqrtf of a number that is known not to be subnormal.
HELPER f32 normal_rsqrt(f32 x) {
  asm("rsqrt.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// A mask of the lanes whose `word` has `bit` as this one's does. Written in C++ it takes twice as long.
HELPER u32 lanes_with_same_bit(u32 word, u32 bit) {
  u32 mask;
  asm volatile("{ .reg .pred set; setp.ne.u32 set, %1, 0; vote.sync.ballot.b32 %0, set, -1; @!set not.b32 %0, %0; }"
               : "=r"(mask) : "r"(word & bit));
  return mask;
}

// Starts to bring a line of global memory into the L2 cache.
HELPER void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Copies a word from global to shared memory. The thread may read it after `cp_async_wait_all`.
template <class T> HELPER void cp_async(T* to, const T* from) {
#if __CUDA_ARCH__ >= 800
  const u32 address = (u32)__cvta_generic_to_shared(to);
  if constexpr (sizeof(T) == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(address), "l"(from));
  else if constexpr (sizeof(T) >= 4)
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(address), "l"(from), "n"(sizeof(T)));
  else
#endif
    *to = *from;
}

HELPER void cp_async_wait_all() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
}
