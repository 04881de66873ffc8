// The dtypes. NVRTC has no headers, so they are spelled out.

typedef signed char i8;
typedef short i16;
typedef int i32;
typedef long long i64;
typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef float f32;
typedef double f64;

// Halves are for storage only: all arithmetic on them is done in f32.
struct f16 { u16 bits; };
struct bf16 { u16 bits; };

// FP8 is only moved and cast, so it is held as its bits.
typedef u8 f8e4m3;
typedef u8 f8e5m2;

#define HELPER __device__ __forceinline__
