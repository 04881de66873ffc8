// Portable helpers, compiled as they are for the GPU and for the emulated device.

template <class To, class From> HELPER To bit_cast(From from) {
  union { From from; To to; } both = {from};
  return both.to;
}

// ---- Conversions ----

template <class T> HELPER T widen(T value) { return value; }
HELPER f32 widen(f16 value) { return f16_to_f32(value.bits); }
HELPER f32 widen(bf16 value) { return __uint_as_float((u32)value.bits << 16); }

HELPER u32 narrow_pair(f16*, f32 low, f32 high) { return f32_to_f16x2(low, high); }
HELPER u32 narrow_pair(bf16*, f32 low, f32 high) { return f32_to_bf16x2(low, high); }
template <class Half> HELPER Half narrow(f32 value) { return Half{(u16)narrow_pair((Half*)0, value, 0.0f)}; }

// The nearest half, still held as an f32.
template <class Half> HELPER f32 round_to(f32 value) { return widen(narrow<Half>(value)); }
template <> HELPER f32 round_to<bf16>(f32 value) { return __uint_as_float(f32_to_bf16x2(0.0f, value)); }

// The last bits of 1.5 * 2^23 count in ones, and adding to them is quicker than a conversion.
HELPER f32 byte_to_f32(i32 value) { return __uint_as_float(0x4b400000 + value) - 12582912.0f; }

// FP8 rounds to nearest, ties to even, and saturates. From sm_89 the hardware converts it.
template <int MANTISSA, int BIAS, u32 GREATEST> HELPER u8 round_to_fp8(f32 value) {
  const u32 sign = __float_as_uint(value) >> 24 & 0x80;
  const u32 rest = __float_as_uint(value) & 0x7fffffff;
  if (rest > 0x7f800000) return 0x7f;
  // The last bit of this is worth the least subnormal, so adding it rounds to one.
  const u32 coarse = (151 - BIAS - MANTISSA) << 23;
  if (rest < (128 - BIAS) << 23) return sign | (__float_as_uint(__uint_as_float(rest) + __uint_as_float(coarse)) - coarse);
  const u32 dropped = 23 - MANTISSA;
  const u32 bits = (rest - ((127 - BIAS) << 23) + (1 << (dropped - 1)) - 1 + (rest >> dropped & 1)) >> dropped;
  return sign | (bits < GREATEST ? bits : GREATEST);
}
#if __CUDA_ARCH__ < 890
HELPER u8 f32_to_f8e4m3(f32 value) { return round_to_fp8<3, 7, 0x7e>(value); }
HELPER u8 f32_to_f8e5m2(f32 value) { return round_to_fp8<2, 15, 0x7b>(value); }
HELPER f32 f8e4m3_to_f32(u8 bits) {
  return f16_to_f32((bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7) * 256.0f;
}
#endif
HELPER f32 f8e5m2_to_f32(u8 bits) { return f16_to_f32(bits << 8); }

// Rounds to odd: the last bit of the f32 says whether anything was lost, so that going on to a half rounds only once.
template <class T> HELPER f32 to_odd(T value) {
  const f32 near = (f32)value;
  const u32 bits = __float_as_uint(near);
  const bool overflows = (T)0.5 == 0 && fabsf(near) >= ((T)-1 < 0 ? 1.0f : 2.0f) * (f32)(1ull << (8 * sizeof(T) - 1));
  if (overflows) return value < 0 && (T)near == value ? near : __uint_as_float((bits - 1) | 1);
  const T back = (T)near;
  if (back == value || value != value) return near;
  return __uint_as_float((bits - ((back > value) == (value > 0))) | 1);
}

// A float as an integer: truncated and saturated, with NaN giving 0.
template <class T, class Float> HELPER T saturate(Float value) {
  constexpr bool is_signed = (T)-1 < 0;
  constexpr T most = (T)(~0ull >> (64 - 8 * sizeof(T) + is_signed));
  constexpr T least = is_signed ? -most - 1 : 0;
  return value != value ? 0 : value >= (Float)most ? most : value <= (Float)least ? least : (T)value;
}

// ---- Memory ----

template <int BYTES> struct Word;
template <> struct Word<1> { u8 bits; };
template <> struct Word<2> { u16 bits; };
template <> struct Word<4> { u32 bits; };
template <> struct alignas(8) Word<8> { u32 low, high; };
template <> struct alignas(16) Word<16> { u32 x, y, z, w; };

// N adjacent elements, moved in the widest words that fit and kept packed in registers.
template <class T, int N> union Vector {
  static constexpr int BYTES = sizeof(T) * N < 16 ? sizeof(T) * N : 16;
  Word<BYTES> words[sizeof(T) * N / BYTES];
  T elements[N];
  u32 pairs[(sizeof(T) * N + 3) / 4];
};

// An element, as it is computed with. A bf16 is widened straight from its word, by a shift or a mask.
template <class T, int N> HELPER auto element_of(const Vector<T, N>& vector, int element) {
  return widen(vector.elements[element]);
}

template <int N> HELPER f32 element_of(const Vector<bf16, N>& vector, int element) {
  if constexpr (N == 1) return widen(vector.elements[0]);
  return __uint_as_float(element % 2 ? vector.pairs[element / 2] & 0xffff0000 : vector.pairs[element / 2] << 16);
}

// Reads N elements from an address that is a multiple of their size, or gives zeros if they are not wanted.
template <int N, class T> HELPER Vector<T, N> load(const T* from, bool wanted = true) {
  Vector<T, N> vector = {};
  if (wanted) {
#pragma unroll
    for (int i = 0; i < sizeof(T) * N / vector.BYTES; ++i)
      vector.words[i] = checked_aligned((const Word<Vector<T, N>::BYTES>*)from)[i];
  }
  return vector;
}

// Starts to copy N elements into shared memory. This thread may read them after `cp_async_wait_all`.
template <int N, class T> HELPER void cp_async_vector(Vector<T, N>& to, const T* from) {
#pragma unroll
  for (int i = 0; i < sizeof(T) * N / to.BYTES; ++i)
    cp_async(&to.words[i], checked_aligned((const Word<Vector<T, N>::BYTES>*)from) + i);
}

template <class T> HELPER void store(T* to, T value) { *to = value; }
HELPER void store(f16* to, f32 value) { *to = narrow<f16>(value); }
HELPER void store(bf16* to, f32 value) { *to = narrow<bf16>(value); }

// Writes N elements to an address that is a multiple of their size. Halves are rounded two at a time.
template <class T, class Wide, int N> HELPER void store(T* to, const Wide (&values)[N]) {
  Vector<T, N> vector;
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if constexpr (sizeof(T) == sizeof(Wide)) vector.elements[i] = values[i];
    else if (i % 2) vector.pairs[i / 2] = narrow_pair(to, values[i - 1], values[i]);
  }
#pragma unroll
  for (int i = 0; i < sizeof(T) * N / vector.BYTES; ++i)
    checked_aligned((Word<Vector<T, N>::BYTES>*)to)[i] = vector.words[i];
}

// ---- Arithmetic, as NumPy does it ----

template <class T> HELPER T minimum(T a, T b) { return a < b ? a : b; }
template <class T> HELPER T maximum(T a, T b) { return a > b ? a : b; }

// NaN if either operand is NaN, and -0 is less than +0.
HELPER f64 minimum(f64 a, f64 b) {
  return a != a || b != b ? a + b : a == b ? bit_cast<f64>(bit_cast<u64>(a) | bit_cast<u64>(b)) : a < b ? a : b;
}

HELPER f64 maximum(f64 a, f64 b) { return -minimum(-a, -b); }

template <class T> HELPER T sign(T x) { return x != x ? x : (T)((x > 0) - (x < 0)); }

// a * b + c. Floats round once, and integers wrap.
template <class T> HELPER T multiply_add(T a, T b, T c) { return (T)((u64)a * (u64)b + (u64)c); }
HELPER f32 multiply_add(f32 a, f32 b, f32 c) { return fmaf(a, b, c); }
HELPER f64 multiply_add(f64 a, f64 b, f64 c) { return fma(a, b, c); }

// Integer division never traps: a divisor of 0 gives 0, and the least value over -1 wraps.
template <class T> HELPER T int_div(T a, T b) { return b == 0 ? 0 : (T)-1 < 0 && b == (T)-1 ? (T)(0 - (u64)a) : a / b; }
template <class T> HELPER T int_fmod(T a, T b) { return b == 0 || ((T)-1 < 0 && b == (T)-1) ? 0 : a % b; }

template <class T> HELPER T int_rem(T a, T b) {
  const T rest = int_fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> HELPER T int_floor_div(T a, T b) {
  const T rest = int_fmod(a, b);
  return int_div(a, b) - (rest != 0 && (rest < 0) != (b < 0));
}

// For indices that are known not to be negative, which need none of those cases.
template <class T> HELPER T quotient(T a, T b) {
  return b == 0 ? 0 : sizeof(T) == 4 ? (T)((u32)a / (u32)b) : (T)((u64)a / (u64)b);
}

template <class T> HELPER T modulo(T a, T b) { return b == 0 ? 0 : (T)((u64)a - (u64)quotient(a, b) * (u64)b); }

template <class T> HELPER T int_pow(T base, T power) {
  if (power < 0) return base == 1 || base == (T)-1 ? (power & 1 ? base : 1) : 0;
  u64 result = 1;
  u64 square = (u64)base;
  for (u64 rest = (u64)power; rest; rest >>= 1, square *= square) result *= rest & 1 ? square : 1;
  return (T)result;
}

template <class T> HELPER T int_shl(T a, T count) { return (u64)count < 8 * sizeof(T) ? (T)((u64)a << count) : 0; }
template <class T> HELPER T int_shr(T a, T count) { return (u64)count < 8 * sizeof(T) ? a >> count : a < 0 ? -1 : 0; }

template <class T> HELPER T float_rem(T a, T b) {
  const T rest = fmod(a, b);
  return rest == 0 ? copysign((T)0, b) : b != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

template <class T> HELPER T float_floor_div(T a, T b) {
  if (b == 0) return a / b;
  const T rest = fmod(a, b);
  const T quotient = (a - rest) / b - (T)(rest != 0 && (rest < 0) != (b < 0));
  if (quotient == 0) return copysign((T)0, a / b);
  const T whole = floor(quotient);
  return quotient - whole > (T)0.5 ? whole + 1 : whole;
}

template <class T> HELPER T log_add_exp(T a, T b) { return maximum(a, b) + log1p(a == b ? (T)1 : exp(-fabs(a - b))); }

// erf, to within 2^-22 whatever its size, for when 1 is added. The polynomial is a minimax fit of log2(erfc(t)) / t.
HELPER f32 offset_erf(f32 x) {
  const f32 t = minimum(fabsf(x), 4.0f);
  f32 slope = fmaf(t, 1.0022115e-4f, -4.61574644e-4f);
  slope = fmaf(fmaf(fmaf(slope, t, -2.30223127e-3f), t, 2.94525046e-2f), t, -0.14896366f);
  slope = fmaf(fmaf(slope, t, -0.918328643f), t, -1.62791371f);
  return copysignf(1.0f - approx_exp2(slope * t), x);
}

// The 64 bits at `position` in the Philox4x32-10 stream of `key`. Each value of the counter gives two positions.
HELPER u64 philox(u64 position, u64 key) {
  u32 w0 = (u32)(position >> 1);
  u32 w1 = (u32)(position >> 33);
  u32 w2 = 0;
  u32 w3 = 0;
#pragma unroll
  for (u32 round = 0; round < 10; ++round) {
    const u64 a = (u64)0xD2511F53u * w0;
    const u64 b = (u64)0xCD9E8D57u * w2;
    w0 = (u32)(b >> 32) ^ w1 ^ ((u32)key + round * 0x9E3779B9u);
    w1 = (u32)b;
    w2 = (u32)(a >> 32) ^ w3 ^ ((u32)(key >> 32) + round * 0xBB67AE85u);
    w3 = (u32)a;
  }
  return position & 1 ? (u64)w3 << 32 | w2 : (u64)w1 << 32 | w0;
}

// ---- Faults ----

// Records the first fault of a run. The codes are decoded by the compiler's `Fault`.
HELPER void report_fault(i64* status, i64 code, i64 origin, i64 first, i64 second) {
  if (atomicCAS((u64*)status, 0ull, (u64)code) == 0) {
    status[1] = origin;
    status[2] = first;
    status[3] = second;
  }
  if (code != 2) status[4] = 1;  // not a `check_finite`, which updates can be guarded against
}

// An index from the user's data, made non-negative. One out of range gives -1, and a fault if it is `used`.
HELPER i64 checked_index(i64 index, i64 size, bool used, i64* status, i64 origin) {
  if (-size <= index && index < size) return index < 0 ? index + size : index;
  if (used) report_fault(status, 1, origin, index, size);
  return -1;
}

// `value`, after a fault is reported if `failure` is a position and not -1.
template <class T> HELPER T asserted(T value, i64 failure, i64* status, i64 code, i64 origin) {
  if (failure >= 0) report_fault(status, code, origin, failure, 0);
  return value;
}

// Whether a loop must end early, because the run has failed or has been interrupted. After the status come the number of
// interruptions before the run, and the address of their number now.
HELPER bool must_stop(i64* status, i64 origin) {
  if (*(volatile i64*)status[6] > status[5]) report_fault(status, 6, origin, 0, 0);
  return ((volatile i64*)status)[4] != 0;
}

// Counts a turn of a loop in `control[0]`, and decides in `control[1]` whether another follows.
HELPER bool repeats(i64* control, bool is_first, i64 times, const bool* flag, i64* status, i64 origin) {
  const i64 turns = control[0] = is_first ? 0 : control[0] + 1;
  return control[1] = turns < times && (!flag || *flag) && !must_stop(status, origin);
}

// ---- Reductions ----

template <class T> HELPER T shuffle_xor(T value, int stride) {
  if constexpr (sizeof(T) < 4) return (T)__shfl_xor_sync(~0u, (i32)value, stride);
  else return __shfl_xor_sync(~0u, value, stride);
}

// All of a kernel's reductions take turns with this, so that their number does not count against its shared memory.
template <class T, int N> HELPER T* exchange_buffer() {
  __shared__ T values[N];
  return values;
}

// The online log-sum-exp: a total is `peak + log(sum)`. A peak moves only for a term that is well above it, so that
// rescaling is rare, and its errors do not pile up on rising terms. There is one total, or one for each term.
template <int TOTALS, int N> HELPER void add_exponentials(f32* peaks, f32* sums, const f32 (&terms)[N]) {
  bool are_low = true;
#pragma unroll
  for (int i = 0; i < N; ++i) are_low &= terms[i] - peaks[i % TOTALS] <= 4.0f;
  if (__builtin_expect(!are_low, 0)) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const f32 peak = maximum(peaks[i % TOTALS], minimum(terms[i], 3.40282347e38f));
      if (terms[i] - peaks[i % TOTALS] <= 2.0f) continue;
      sums[i % TOTALS] *= approx_exp(peaks[i % TOTALS] - peak);
      peaks[i % TOTALS] = peak;
    }
  }
#pragma unroll
  for (int i = 0; i < N; ++i) sums[i % TOTALS] += approx_exp(terms[i] - peaks[i % TOTALS]);
}

// Combines the values of a team, and gives the same bits to all of it. The team's threads are STRIDE apart, and there
// are SIZE of them. If they span several warps they must span the block. Every thread of the block makes the call.
template <int STRIDE, int SIZE, class T, class Combine> HELPER T reduce_team(T value, Combine combine) {
  constexpr int SPAN = STRIDE * SIZE;
#pragma unroll
  for (int stride = STRIDE; stride < SPAN && stride < 32; stride *= 2)
    value = combine(value, shuffle_xor(value, stride));
  if constexpr (SIZE > 1 && SPAN > 32) {
    constexpr int STEP = STRIDE > 32 ? STRIDE : 32;
    T* partial = exchange_buffer<T, SPAN>();
    partial[threadIdx.x] = value;
    __syncthreads();
    value = partial[threadIdx.x % STEP];
#pragma unroll
    for (int from = STEP; from < SPAN; from += STEP) value = combine(value, partial[from + threadIdx.x % STEP]);
    __syncthreads();
  }
  return value;
}

// The same for several values, with the same bits. Where the team spans warps, each combines some of the values for all.
template <int STRIDE, int SIZE, int N, class T, class Combine> HELPER void reduce_each(T (&values)[N], Combine combine) {
  constexpr int SPAN = STRIDE * SIZE;
  constexpr int STEP = STRIDE > 32 ? STRIDE : 32;
  constexpr int FIT = 8192 / (SPAN * sizeof(T));
  constexpr int BATCH = FIT < SPAN / STEP ? FIT : SPAN / STEP;
  if constexpr (N < 3 || BATCH < 3) {
#pragma unroll
    for (int at = 0; at < N; ++at) values[at] = reduce_team<STRIDE, SIZE>(values[at], combine);
  } else {
    T* const partials = exchange_buffer<T, BATCH * SPAN>();
#pragma unroll
    for (int first = 0; first < N; first += BATCH) {
#pragma unroll
      for (int at = first; at < first + BATCH && at < N; ++at) {
        partials[(at - first) * SPAN + threadIdx.x] = reduce_team<STRIDE, STEP / STRIDE>(values[at], combine);
      }
      __syncthreads();
      if (threadIdx.x / STEP < BATCH && first + threadIdx.x / STEP < N) {
        T* const own = partials + threadIdx.x / STEP * SPAN + threadIdx.x % STEP;
        T total = own[0];
#pragma unroll
        for (int from = STEP; from < SPAN; from += STEP) total = combine(total, own[from]);
        own[0] = total;
      }
      __syncthreads();
#pragma unroll
      for (int at = first; at < first + BATCH && at < N; ++at) {
        values[at] = partials[(at - first) * SPAN + threadIdx.x % STEP];
      }
      __syncthreads();
    }
  }
}

// Combines what the warps of a team have left in shared memory. Every thread gets the same bits.
template <int WARPS, class T, class Combine> HELPER T reduce_warps(const T (&totals)[WARPS], Combine combine) {
  constexpr int LANES = WARPS <= 8 ? 1 : WARPS < 32 ? WARPS : 32;
  T value = totals[threadIdx.x % LANES];
#pragma unroll
  for (int from = LANES; from < WARPS; from += LANES) value = combine(value, totals[from + threadIdx.x % LANES]);
  return reduce_team<1, LANES>(value, combine);
}
