// The parts of CUDA that only the user's own kernels need, for the emulated device. It follows the prelude.

#define __constant__
#define __noinline__
#define __grid_constant__

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
#define NULL nullptr
extern "C" int printf(const char*, ...);

// The loader finds this, and the runtime finds every other variable from it.
extern "C" { __attribute__((visibility("default"))) char emulator_origin; }

namespace emulator {

// Ends this thread, and after its block the launch.
[[noreturn]] __attribute__((noinline)) static void stop(const char* name, i64 index, i64 len) {
  if (!current->job->stop.name) current->job->stop = {name, threadIdx, blockIdx, index, len};
  Context finished;
  jump(&finished, &current->scheduler);
  __builtin_unreachable();
}

// What the runtime puts in the place of an `extern __shared__` array. It is as large as the device allows.
alignas(1024) static thread_local u8 dynamic_bytes[48 << 10];
struct Dynamic { template <class T> operator T*() const { return (T*)dynamic_bytes; } };

}  // namespace emulator

HELPER void __trap() { emulator::stop("a trap", 0, -1); }
#define assert(claim) ((claim) ? (void)0 : emulator::stop("the failed assertion `" #claim "`", 0, -1))
HELPER void __threadfence_block() {}

// ---- Vectors ----

#define VECTORS(name, T)                                                                           \
  struct alignas(2 * sizeof(T)) name##2 { typedef T Channel; T x, y; };                            \
  struct name##3 { typedef T Channel; T x, y, z; };                                                \
  struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { typedef T Channel; T x, y, z, w; }; \
  HELPER name##2 make_##name##2(T x, T y) { return {x, y}; }                                       \
  HELPER name##3 make_##name##3(T x, T y, T z) { return {x, y, z}; }                               \
  HELPER name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
VECTORS(char, i8) VECTORS(short, i16) VECTORS(int, i32) VECTORS(longlong, i64)
VECTORS(uchar, u8) VECTORS(ushort, u16) VECTORS(uint, u32) VECTORS(ulonglong, u64)
VECTORS(float, f32) VECTORS(double, f64)
#undef VECTORS

// ---- More atomics and maths ----

template <class T> HELPER T atomicSub(T* at, typename emulator::Same<T>::Type value) { return atomicAdd(at, -value); }
template <class T> HELPER T atomicXor(T* at, typename emulator::Same<T>::Type value) {
  return emulator::atomic(at, [=](T old) -> T { return old ^ value; });
}
HELPER u32 atomicInc(u32* at, u32 most) {
  return emulator::atomic(at, [=](u32 old) { return old >= most ? 0 : old + 1; });
}
HELPER u32 atomicDec(u32* at, u32 most) {
  return emulator::atomic(at, [=](u32 old) { return old == 0 || old > most ? most : old - 1; });
}

template <class A, class B> HELPER auto min(A a, B b) { return min<decltype(a + b)>(a, (decltype(a + b))b); }
template <class A, class B> HELPER auto max(A a, B b) { return max<decltype(a + b)>(a, (decltype(a + b))b); }
template <class T> HELPER T abs(T x) { return x <= 0 ? 0 - x : x; }
template <class T> HELPER void sincos(T x, T* sine, T* cosine) { *sine = sin(x), *cosine = cos(x); }
HELPER void sincosf(f32 x, f32* sine, f32* cosine) { sincos(x, sine, cosine); }
HELPER f32 __saturatef(f32 x) { return fminf(fmaxf(x, 0), 1); }
HELPER int __popcll(u64 x) { return __builtin_popcountll(x); }
// The C library has these names for itself.
#define __sinf sinf
#define __cosf cosf
#define __powf powf
#define __sincosf sincosf

// ---- Textures ----

typedef u64 cudaTextureObject_t;

namespace emulator {

enum Border : u32 { CLAMP, ZERO, WRAP, MIRROR };

// What a handle points to. The runtime's `Texture` has the same layout.
struct Texture {
  const u8* texels;
  i64 extents[3];
  Border borders[3];
  u32 channels, channel_bytes;
  bool is_float, is_signed, linear, unit_coordinates, unit_values;

  // Where position `at` of `axis` is found, or -1 if it is in a border of zeros.
  i64 inside(int axis, i64 at) const {
    const i64 extent = extents[axis];
    const i64 period = borders[axis] == MIRROR ? 2 * extent : extent;
    if (borders[axis] == CLAMP) return max(min(at, extent - 1), 0ll);
    if (borders[axis] == ZERO) return at < 0 || at >= extent ? -1 : at;
    const i64 rest = (at % period + period) % period;
    return rest < extent ? rest : period - 1 - rest;
  }

  f64 value(i64 texel, u32 channel) const {
    u32 bits = 0;
    __builtin_memcpy(&bits, texels + (texel * channels + channel) * channel_bytes, channel_bytes);
    if (is_float) return channel_bytes == 2 ? symfuse::f16_to_f32(bits) : __uint_as_float(bits);
    const u32 spare = 32 - 8 * channel_bytes;
    const f64 whole = is_signed ? (f64)((i32)(bits << spare) >> spare) : (f64)bits;
    return unit_values ? fmax(whole / (~0u >> (spare + is_signed)), -1.0) : whole;
  }

  f64 sample(int axes, const f32* point, u32 channel) const {
    f64 total = -0.0;
    for (int corner = 0; corner < (linear ? 1 << axes : 1); ++corner) {
      f64 weight = 1;
      i64 texel = 0;
      for (int axis = axes - 1; axis >= 0; --axis) {
        const f64 scaled = point[axis] != point[axis] ? 0 : (f64)point[axis] * (unit_coordinates ? extents[axis] : 1);
        const f64 at = fmin(fmax(scaled, -0x1p40), 0x1p40) - (linear ? 0.5 : 0);
        const f64 below = floor(at);
        const f64 fraction = linear ? floor((at - below) * 256 + 0.5) / 256 : 0;
        const int above = corner >> axis & 1;
        const i64 found = inside(axis, (i64)below + above);
        weight *= found < 0 ? 0 : above ? fraction : 1 - fraction;
        texel = texel * extents[axis] + found;
      }
      total += weight == 0 || channel >= channels ? 0 : weight * value(texel, channel);
    }
    return total;
  }
};

template <class T> typename T::Channel channel_of(T*);
template <class T> T channel_of(...);

template <class T, int AXES> static T fetch(cudaTextureObject_t handle, const f32 (&point)[AXES]) {
  typedef decltype(channel_of<T>(nullptr)) Channel;
  T result;
  for (u32 at = 0; at < sizeof(T) / sizeof(Channel); ++at)
    ((Channel*)&result)[at] = ((Texture*)handle)->sample(AXES, point, at);
  return result;
}

}  // namespace emulator

template <class T> HELPER T tex1D(cudaTextureObject_t texture, f32 x) { return emulator::fetch<T>(texture, {x}); }
template <class T> HELPER T tex2D(cudaTextureObject_t texture, f32 x, f32 y) {
  return emulator::fetch<T>(texture, {x, y});
}
template <class T> HELPER T tex3D(cudaTextureObject_t texture, f32 x, f32 y, f32 z) {
  return emulator::fetch<T>(texture, {x, y, z});
}
