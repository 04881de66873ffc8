// What common/async_copy and common/mma_sync do in PTX, for the emulated device. It follows helpers.cuh.

// No place in shared memory has the address 0.
HELPER u32 shared_address(const void* at) { return (const u8*)at - dynamic_shared() + 1024; }
template <class T> HELPER T* shared_at(u32 address) { return (T*)(dynamic_shared() + (address - 1024)); }

namespace emulator {

struct Barrier { u16 arrivals, pending; u32 phase; };

// A copy arrives as late as it may. Until then its 16 bytes say what it is, and lead to the thread's copy before it.
struct Copy { const void* from; u32 earlier, group; };

// Finishes the copies of this thread whose groups are at least `age` old.
static inline void finish_copies(u32 age) {
  auto& own = current->copies[current->thread];
  for (u32* link = &own.newest; *link;) {
    Copy& copy = *shared_at<Copy>(*link);
    if (own.groups - copy.group < age) {
      link = &copy.earlier;
    } else {
      *link = copy.earlier;
      *(Word<16>*)&copy = copy.from ? *checked_aligned((const Word<16>*)copy.from) : Word<16>{};
    }
  }
}

// `sums += a * b`, where `term` multiplies what a word of `a` and a word of `b` hold.
template <class Term> static inline void multiply(f32* sums, const u32* a, const u32* b, Term term) {
  u32 (*words)[6] = current->fragments[current->round % 2];
  __builtin_memcpy(words[lane()], a, 16);
  __builtin_memcpy(words[lane()] + 4, b, 8);
  wait_for(WARP);
  for (int at = 0; at < 4; ++at) {
    const int row = lane() / 4;
    const int column = lane() % 4 * 2 + at % 2;
    for (int word = 0; word < 8; ++word) {
      sums[at] += term(words[row * 4 + word % 4][word / 4 * 2 + at / 2], words[column * 4 + word % 4][4 + word / 4]);
    }
  }
}

}  // namespace emulator

HELPER void mbarrier_init(u32 barrier, u32 arrivals) {
  *shared_at<emulator::Barrier>(barrier) = {(u16)arrivals, (u16)arrivals, 0};
}

HELPER void mbarrier_arrive(u32 barrier) {
  emulator::Barrier& it = *shared_at<emulator::Barrier>(barrier);
  if (--it.pending == 0) it.pending = it.arrivals, it.phase ^= 1;
}

// A kernel that waits this way has passed its last __syncthreads, which is then a way to let the other warps run.
HELPER void mbarrier_wait(u32 barrier, u32 parity) {
  emulator::Stop& stop = emulator::current->job->stop;
  for (int turns = 0; shared_at<emulator::Barrier>(barrier)->phase == parity && !stop.name; ++turns) {
    if (turns == 1000) stop = {"a barrier that nothing arrives at", threadIdx, blockIdx, 0, -1};
    __syncthreads();
  }
}

HELPER void cp_async_16(u32 to, const void* from, bool wanted) {
  auto& own = emulator::current->copies[emulator::current->thread];
  *shared_at<emulator::Copy>(to) = {wanted ? from : nullptr, own.newest, own.groups};
  own.newest = to;
}

template <bool = false> HELPER void cp_async_evict_first(u32 to, const void* from, bool wanted) { cp_async_16(to, from, wanted); }
HELPER void cp_async_commit_group() { ++emulator::current->copies[emulator::current->thread].groups; }
template <int PENDING> HELPER void cp_async_wait_group() { emulator::finish_copies(PENDING + 1); }
HELPER void cp_async_mbarrier_arrive(u32 barrier) {
  emulator::finish_copies(0);
  mbarrier_arrive(barrier);
}

template <bool TRANSPOSED> HELPER void ldmatrix(u32* to, u32 address) {
  const u64* rows = emulator::exchange((u64)address);
  const int line = emulator::lane() / 4;
  const int pair = emulator::lane() % 4 * 2;
  for (int at = 0; at < 4; ++at, rows += 8) {
    auto half = [&](int side) -> u32 {
      return TRANSPOSED ? shared_at<u16>(rows[pair + side])[line] : shared_at<u16>(rows[line])[pair + side];
    };
    to[at] = half(0) | half(1) << 16;
  }
}

HELPER void mma_sync(f16, f32* sums, const u32* a, const u32* b) {
  emulator::multiply(sums, a, b, [](u32 x, u32 y) {
    return f16_to_f32(x) * f16_to_f32(y) + f16_to_f32(x >> 16) * f16_to_f32(y >> 16);
  });
}

HELPER void mma_sync(bf16, f32* sums, const u32* a, const u32* b) {
  emulator::multiply(sums, a, b, [](u32 x, u32 y) {
    return __uint_as_float(x << 16) * __uint_as_float(y << 16) +
           __uint_as_float(x & ~0xffffu) * __uint_as_float(y & ~0xffffu);
  });
}

HELPER void mma_sync(f32, f32* sums, const u32* a, const u32* b) {
  emulator::multiply(sums, a, b, [](u32 x, u32 y) {
    return __uint_as_float(x & ~0x1fffu) * __uint_as_float(y & ~0x1fffu);
  });
}

HELPER int __reduce_min_sync(u32, int value) { return reduce_team<1, 32>(value, min<int>); }
HELPER int __reduce_max_sync(u32, int value) { return reduce_team<1, 32>(value, max<int>); }

// The sum of one instruction's products of bytes is exact in an f32.
template <class Left, class Right> HELPER void mma_sync_bytes(i32* sums, const u32* a, const u32* b) {
  f32 added[4] = {};
  emulator::multiply(added, a, b, [](u32 x, u32 y) {
    i32 sum = 0;
    for (int byte = 0; byte < 32; byte += 8) sum += (Left)(x >> byte) * (Right)(y >> byte);
    return (f32)sum;
  });
  for (int at = 0; at < 4; ++at) sums[at] += (i32)added[at];
}

// What common/decode does in PTX.
template <class Half> HELPER u32 fma_pairs(Half, u32 a, u32 b, u32 c) {
  auto half = [](u32 word, int shift) -> f64 { return widen(Half{(u16)(word >> shift)}); };
  auto result = [&](int shift) { return to_odd(fma(half(a, shift), half(b, shift), half(c, shift))); };
  return narrow_pair((Half*)0, result(0), result(16));
}

HELPER u32 insert_bits(u32 bits, u32 mask, u32 rest) { return (bits & mask) | rest; }

HELPER u32 spread_half(u32 word, int half) { return (word >> 16 * half & 0xff) | (word >> 16 * half & 0xff00) << 8; }

HELPER void prefetch_to_l1(const void*) {}

template <int BYTES, bool = false> HELPER void cp_async_bytes(u32 to, const void* from, bool wanted) {
  if (BYTES == 16) return cp_async_16(to, from, wanted);
  __builtin_memset(shared_at<u8>(to), 0, BYTES);
  if (wanted) __builtin_memcpy(shared_at<u8>(to), checked_aligned((const Word<BYTES>*)from), BYTES);
}
