// What the user's own kernels have besides CUDA: the types that they may take, and what tells the runtime their
// parameters.

namespace symfuse {

// An index, which the emulated device checks.
HELPER i64 within(i64 index, i64 len, const char* name) {
#ifndef __CUDACC_RTC__
  if (index < 0 || index >= len) emulator::stop(name, index, len);
#endif
  return index;
}

// Adjacent elements, and their number.
template <class T> struct Span {
  T* data;
  i64 len;
  HELPER T& operator[](i64 index) const { return data[within(index, len, "a span")]; }
};

// Elements along RANK axes. Strides count elements.
template <class T, int RANK> struct Strided {
  T* data;
  i64 shape[RANK];
  i64 strides[RANK];
  template <class... Index> HELPER T& operator()(Index... index) const {
    static_assert(sizeof...(Index) == RANK, "a view takes one index for each axis");
    i64 offset = 0;
    int axis = 0;
    ((offset += within(index, shape[axis], "an axis of a view") * strides[axis], ++axis), ...);
    return data[offset];
  }
};

// ---- Signatures. The runtime's `Parameter` has the same layout and codes. ----

namespace signature {

enum Form : u32 { VALUE, POINTER, SPAN, STRIDED };
enum Class : u32 { OTHER, INTEGER, FLOAT, BRAIN_FLOAT };

struct Parameter { u32 bytes, form, rank, item_bytes, item_class, is_const; };

template <class T> struct Item { enum : u32 { BYTES = sizeof(T), CLASS = OTHER, IS_CONST = 0 }; };
template <class T> struct Item<const T> : Item<T> { enum : u32 { IS_CONST = 1 }; };
template <class T> struct Item<volatile T> : Item<T> {};
template <class T> struct Item<const volatile T> : Item<const T> {};
template <> struct Item<void> { enum : u32 { BYTES = 0, CLASS = OTHER, IS_CONST = 0 }; };
#define SYMFUSE_ITEM(T, class) \
  template <> struct Item<T> { enum : u32 { BYTES = sizeof(T), CLASS = class, IS_CONST = 0 }; };
SYMFUSE_ITEM(bool, INTEGER) SYMFUSE_ITEM(char, INTEGER) SYMFUSE_ITEM(long, INTEGER) SYMFUSE_ITEM(unsigned long, INTEGER)
SYMFUSE_ITEM(i8, INTEGER) SYMFUSE_ITEM(i16, INTEGER) SYMFUSE_ITEM(i32, INTEGER) SYMFUSE_ITEM(i64, INTEGER)
SYMFUSE_ITEM(u8, INTEGER) SYMFUSE_ITEM(u16, INTEGER) SYMFUSE_ITEM(u32, INTEGER) SYMFUSE_ITEM(u64, INTEGER)
SYMFUSE_ITEM(f16, FLOAT) SYMFUSE_ITEM(bf16, BRAIN_FLOAT) SYMFUSE_ITEM(f32, FLOAT) SYMFUSE_ITEM(f64, FLOAT)
#undef SYMFUSE_ITEM

template <class T, u32 IS, u32 AXES = 0> struct Holds : Item<T> { enum : u32 { FORM = IS, RANK = AXES }; };
template <class T> struct Of : Holds<T, VALUE> {};
template <class T> struct Of<T*> : Holds<T, POINTER> {};
template <class T> struct Of<Span<T>> : Holds<T, SPAN> {};
template <class T, int AXES> struct Of<Strided<T, AXES>> : Holds<T, STRIDED, AXES> {};

template <class Kernel> struct Table;
template <class... P> struct Table<void (*)(P...)> {
  Parameter parameters[sizeof...(P) + 1] = {
      {sizeof(P), Of<P>::FORM, Of<P>::RANK, Of<P>::BYTES, Of<P>::CLASS, Of<P>::IS_CONST}...};
};

}  // namespace signature

// ---- The arguments of a kernel in a graph, which become whatever it takes ----

// Elements in row-major order.
template <class T, int RANK> struct Tensor {
  T* data;
  i64 shape[RANK + 1];

  template <class U> HELPER operator U*() const {
    typedef signature::Item<T> Held;
    typedef signature::Item<U> Taken;
    static_assert(Taken::IS_CONST || !Held::IS_CONST, "the kernel must take an input as const");
    constexpr bool is_same = (u32)Taken::CLASS == (u32)Held::CLASS && (u32)Taken::BYTES == (u32)Held::BYTES;
    static_assert(is_same || (u32)Taken::CLASS == signature::OTHER, "the kernel takes another dtype than the tensor's");
    return (U*)data;
  }

  template <class U> HELPER operator Span<U>() const {
    Span<U> span = {*this, 1};
    for (int axis = 0; axis < RANK; ++axis) span.len *= shape[axis];
    return span;
  }

  template <class U, int AXES> HELPER operator Strided<U, AXES>() const {
    static_assert(AXES == RANK, "the kernel takes another number of axes than the tensor's");
    Strided<U, AXES> view = {*this};
    i64 stride = 1;
    for (int axis = RANK - 1; axis >= 0; --axis) {
      view.shape[axis] = shape[axis];
      view.strides[axis] = stride;
      stride *= shape[axis];
    }
    return view;
  }
};

// A struct.
template <int COUNT> struct Bytes {
  u8 bytes[COUNT];

  template <class U> HELPER operator U() const {
    static_assert(sizeof(U) == COUNT, "the kernel takes a struct of another size");
    return bit_cast<U>(*this);
  }
};

}  // namespace symfuse
