// Functions for every device. `library.py` says how they are named and chosen.

// The mask changes nothing, but keeps LLVM from computing in half, which x86 does a lane at a time.
INLINE float widen_half(ushort bits) {
  const half *a = (const half *)&bits;
  return NATIVE(as_float(as_uint(__builtin_load_halff(a)) & 0xffffe000), vload_half(0, a));
}

INLINE ushort narrow_half(float a) {
  ushort bits;
  NATIVE(__builtin_store_halff(a, (half *)&bits), vstore_half_rte(a, 0, (half *)&bits));
  return bits;
}

INLINE float widen_bfloat(ushort bits) { return as_float((uint)bits << 16); }

INLINE ushort narrow_bfloat(float a) {
  uint bits = as_uint(a);
  return (a != a ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Rounds to the neighbour whose last bit is odd, so that rounding again to 16 bits is as if once.
INLINE float round_to_odd_double(double a) {
  float nearest = a;
  uint toward_zero = as_uint(nearest) - (fabs((double)nearest) > fabs(a));
  return as_float(toward_zero | (nearest != a));
}

INLINE float round_to_odd_T(T a) {
  ulong size = a < 0 ? -(ulong)a : a;
  ulong lost = size >> 24 ? ~0UL >> (NATIVE(__builtin_clzl, clz)(size) + 24) : 0;
  float rounded = (size | (size & lost ? lost + 1 : 0)) & ~lost;
  return a < 0 ? -rounded : rounded;
}

INLINE T quotient_T(T a, T b) {
  bool negates = b < 0 && b == (T)-1;
  T whole = a / (b == 0 || negates ? 1 : b);
  return b == 0 ? 0 : negates ? -(U)a : whole;
}

// What `divide_by` needs. NaN stands for a divisor so large or small that the shortcut could fail.
INLINE float inverse_float(float b) {
  return fabs(b) > 0x1p-40f && fabs(b) < 0x1p40f ? 1 / b : NAN;
}

// `a / b`, for a `b` that many share. With a correctly rounded inverse, one correction rounds
// correctly, short of underflow, and of overflow, which gives NaN.
INLINE float close_quotient_float(float a, float b, float inverse) {
  return fma(-fma(b, a * inverse, -a), inverse, a * inverse);
}

// A zero keeps its sign only through a positive divisor.
INLINE bool is_exact_float(float close, float a, float inverse) {
  return (fabs(close) > 0x1p-60f) | (a == (inverse > 0 ? 0 : NAN));
}

INLINE float divide_by_float(float a, float b, float inverse) {
  const float close = close_quotient(a, b, inverse);
  if (fabs(close) > 0x1p-60f) return close;
  return a == 0 && inverse == inverse ? a * inverse : a / b;
}

// Adds to a total, and what that rounds away to `error` (Knuth's two-sum).
INLINE void accumulate_T(T *total, T *error, T a) {
  T sum = *total + a, added = sum - *total;
  *error += (*total - (sum - added)) + (a - added);
  *total = sum;
}

// After an infinity the error is NaN, and the total is right.
INLINE T settle_T(T total, T error) { return error - error == 0 ? total + error : total; }

// `a` as the work-item whose number differs by the bit `gap` has it. The whole group must call.
INLINE T exchange_T(T a, uint gap, local ulong *mailboxes) {
#ifdef __NV_CL_C_VERSION
  if (gap < 32) {
    union { T value; uint words[2]; } parcel = {a};
    UNROLL for (int i = 0; i < (sizeof(T) + 3) / 4; i++)
      asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(parcel.words[i]) : "r"(gap));
    return parcel.value;
  }
#endif
  local T *boxes = (local T *)mailboxes;
  barrier(CLK_LOCAL_MEM_FENCE);
  boxes[get_local_id(0)] = a;
  barrier(CLK_LOCAL_MEM_FENCE);
  return boxes[get_local_id(0) ^ gap];
}
