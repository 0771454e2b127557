// Functions for CPU devices, whose own are calls that keep a loop from being vectorised.
// None of these branches. The polynomials are minimax or Chebyshev fits.

INLINE T fabs_T(T a) { return NATIVE(BUILTIN(fabs), fabs)(a); }

INLINE T floor_T(T a) { return NATIVE(BUILTIN(floor), floor)(a); }

INLINE T ceil_T(T a) { return NATIVE(BUILTIN(ceil), ceil)(a); }

INLINE T trunc_T(T a) { return NATIVE(BUILTIN(trunc), trunc)(a); }

INLINE T rint_T(T a) { return NATIVE(BUILTIN(rint), rint)(a); }

INLINE T sqrt_T(T a) { return NATIVE(BUILTIN(sqrt), sqrt)(a); }

INLINE T copysign_T(T a, T b) { return NATIVE(BUILTIN(copysign), copysign)(a, b); }

INLINE T fma_T(T a, T b, T c) { return NATIVE(BUILTIN(fma), fma)(a, b, c); }

INLINE T popcount_T(U a) { return NATIVE(__builtin_popcountl, popcount)(a); }

// Keeps a NaN.
INLINE T confine_T(T a, T low, T high) {
  a = a < low ? low : a;
  return a > high ? high : a;
}

// `a`, from a load of `b` too that the compiler can't drop, as it doesn't know `zero`.
INLINE T beside_T(T a, T b, T zero) { return a | b & zero; }

INLINE float beside_float(float a, float b, int zero) {
  return as_float(beside_int(as_int(a), as_int(b), zero));
}

INLINE double beside_double(double a, double b, long zero) {
  return as_double(beside_long(as_long(a), as_long(b), zero));
}

// For limits that a float holds exactly. A NaN gives 0.
INLINE int saturate_T(T a, T low, T high) {
  a = low == 0 || a == a ? a : 0;
  a = a > low ? a : low;
  return a < high ? a : high;
}

// The estimates are a little low, so what is left is never negative, and at last below 2 b.
INLINE ulong long_quotient_T(ulong a, ulong b) {
  const double inverse = (1 - 0x1p-50) / b;
  ulong whole = a * inverse;
  whole += (ulong)((a - whole * b) * inverse);
  return whole + (a - whole * b >= b);
}

// Processors divide vectors of floats but not of integers. With bits to spare, an inverse that is
// a little high gives the exact quotient, and a loop takes that of a shared divisor only once.
INLINE T quotient_T(T a, T b) {
  if (BITS <= 16) return (int)(a * (b == 0 ? 0 : (1 + 0x1p-20f) / b));
  if (BITS == 32) return (long)(a * (b == 0 ? 0 : (1 + 0x1p-45) / b));
  const U whole = long_quotient(a < 0 ? -(U)a : a, b < 0 ? -(U)b : b == 0 ? 1 : b);
  return b == 0 ? 0 : (a < 0) != (b < 0) ? -whole : whole;
}

// Integers in the floats' order, whose maximum compilers do vectorise. `nan` stands for any NaN.
INLINE int rank_float(float a, int nan) {
  int bits = as_int(a);
  return a != a ? nan : bits ^ (bits >> 31 & INT_MAX);
}

INLINE long rank_double(double a, long nan) {
  long bits = as_long(a);
  return a != a ? nan : bits ^ (bits >> 63 & LONG_MAX);
}

INLINE float unrank_float(int a) { return as_float(a ^ (a >> 31 & INT_MAX)); }

INLINE double unrank_double(long a) { return as_double(a ^ (a >> 63 & LONG_MAX)); }

// Exponentials: a = k ln 2 + r, with k whole and |r| <= ln 2 / 2.

INLINE float reduce_float(float a, int *k) {
  float shifted = fma(a, M_LOG2E_F, 0x1.8p23f), whole = shifted - 0x1.8p23f;
  *k = as_uint(shifted) - 0x4b400000;
  return fma(whole, 1.90465430e-9f, fma(whole, -M_LN2_F, a));
}

INLINE double reduce_double(double a, int *k) {
  double shifted = fma(a, M_LOG2E, 0x1.8p52), whole = shifted - 0x1.8p52;
  *k = as_ulong(shifted);
  return fma(whole, -2.3190468138462996e-17, fma(whole, -M_LN2, a));
}

INLINE float small_expm1_float(float r) {
  return fma(r * r, HORNER(r, 0.00138825155, 0.00836653821, 0.0416672006, 0.166665435,
                           0.49999997), r);
}

INLINE double small_expm1_double(double r) {
  return fma(r * r, HORNER(r, 2.091479665457699e-09, 2.5105246725855422e-08,
                           2.755727335284493e-07, 2.7557255328775363e-06, 2.4801587325811654e-05,
                           0.00019841269874876956, 0.0013888888888883653, 0.008333333333326119,
                           0.04166666666666667, 0.1666666666666667, 0.5), r);
}

INLINE float two_to_float(uint k) { return as_float((k + 127) << 23); }

INLINE double two_to_double(uint k) { return as_double((ulong)(k + 1023) << 52); }

// Two factors reach both overflow and the subnormals.
INLINE T scaled_exp_T(T r, int k) {
  T scale = two_to(k >> 1);
  return fma(small_expm1(r), scale, scale) * two_to(k - (k >> 1));
}

INLINE T exp_T(T a) {
  int k;
  T limit = BITS == 32 ? 110 : 750, r = reduce(confine(a, -limit, limit), &k);
  return scaled_exp(r, k);
}

INLINE T exp2_T(T a) {
  T limit = BITS == 32 ? 160 : 1100, near = confine(a, -limit, limit);
  T whole = a == a ? rint(near) : 0;
  return scaled_exp((near - whole) * (T)M_LN2, whole);
}

INLINE T expm1_T(T a) {
  int k;
  T small = small_expm1(reduce(confine(a, -40, BITS == 32 ? 89 : 710), &k));
  T scale = two_to(k - 1u);
  return copysign(k == 0 ? small : 2 * fma(small, scale, scale - 0.5f), a);
}

INLINE T tanh_T(T a) {
  int k;
  T size = fabs(a), small = small_expm1(reduce(size > 20 ? 40 : 2 * size, &k));
  T scale = two_to(k), grown = fma(small, scale, scale - 1);
  return copysign(grown / (grown + 2), a);
}

// From the root of the exponential, which itself overflows too soon.
INLINE T sinh_T(T a) {
  T root = expm1(0.5f * fabs(a)), part = fma(0.5f * root, root, root);
  return copysign(part + (part < 0x1p60f ? part / (2 * part + 1) : 0), a);
}

INLINE T cosh_T(T a) {
  T root = exp(0.5f * fabs(a));
  return fma(0.5f * root, root, 0.5f / (root * root));
}

INLINE float erf_float(float a) {
  float near = confine(a, -4, 4), square = near * near;
  return tanh(near * HORNER(square, ERF_SINGLE));
}

INLINE double erf_double(double a) {
  double size = confine(fabs(a), 0, 6), ratio = size / (size + 3);
  return copysign(expm1(-size * (size + HORNER(ratio, ERF_DOUBLE))), a);
}

// Logarithms: a = 2^k m, with m between the roots of 1/2 and 2.

// Gives m - 1.
INLINE float mantissa_float(float a, float *k) {
  bool tiny = a < FLT_MIN;
  uint bits = as_uint(tiny ? a * 0x1p24f : a) - 0x3f3504f3;
  *k = ((int)bits >> 23) - (tiny ? 24 : 0);
  return as_float((bits & 0x7fffff) + 0x3f3504f3) - 1;
}

INLINE float log_mantissa_float(float a, float *k) {
  float f = mantissa(a, k);
  return fma(f * f, HORNER(f, -0.0762478858, 0.129076883, -0.132433951, 0.141813442, -0.166089758,
                           0.200019956, -0.250015885, 0.333333254, -0.499999881), f);
}

INLINE double mantissa_double(double a, double *k) {
  bool tiny = a < DBL_MIN;
  ulong bits = as_ulong(tiny ? a * 0x1p54 : a) - 0x3fe6a09e667f3bcd;
  *k = ((int)(bits >> 32) >> 20) - (tiny ? 54 : 0);
  return as_double((bits & 0xfffffffffffff) + 0x3fe6a09e667f3bcd) - 1;
}

INLINE double log_mantissa_double(double a, double *k) {
  double f = mantissa(a, k), s = f / (f + 2), z = s * s;
  return fma(s, fma(z, HORNER(z, 0.1461934345351266, 0.1533148723586573, 0.18182896183483085,
                              0.2222221103781659, 0.28571428626570206, 0.3999999999989819,
                              0.666666666666667), -f), f);
}

INLINE T log_or_limit_T(T a, T log) {
  return a < 0 ? NAN : a == 0 ? -INFINITY : a < INFINITY ? log : a;
}

INLINE T log_T(T a) {
  T k, rest = log_mantissa(a, &k);
  return log_or_limit(a, fma(k, M_LN2, rest));
}

INLINE T log2_T(T a) {
  T k, rest = log_mantissa(a, &k);
  return log_or_limit(a, fma(rest, M_LOG2E, k));
}

// The series of 2 atanh s from its third term on, over s^5, for z = s^2.
INLINE float log_tail_float(float z) { return HORNER(z, 0.230499643, 0.28562198, 0.400000151); }

INLINE double log_tail_double(double z) {
  return HORNER(z, 0.11725771221811145, 0.11705988156500907, 0.13334813971292003,
                0.15384594791762352, 0.1818181833699257, 0.2222222222164882, 0.2857142857142938,
                0.4);
}

// The logarithm to some ten more bits, which go to `low`. It is k ln 2 + 2 atanh(f / (f + 2)).
INLINE T long_log_T(T a, T *low) {
  const T third = (T)2 / 3, third_low = fma(-3, third, 2) / 3;
  const T ln2 = M_LN2, ln2_low = BITS == 32 ? -1.90465430e-9 : 2.3190468138462996e-17;
  T k, f = mantissa(a, &k), divisor = f + 2, inverse = 1 / divisor;
  T s = f * inverse, s_low = fma(-s, f - (divisor - 2), fma(-s, divisor, f)) * inverse;
  T z = s * s, cube = z * s, cube_low = fma(fma(s, s, -z), s, fma(z, s, -cube));
  T term = cube * third, whole = k * ln2, part = 2 * s + term, sum = whole + part;
  T rest = fma(cube_low, third, fma(cube, third, -term)) + 2 * fma(s_low, z, s_low);
  rest += fma(k, ln2_low, fma(k, ln2, -whole)) + (term - (part - 2 * s)) + (part - (sum - whole));
  rest = fma(cube, fma(z, log_tail(z), third_low), rest);
  *low = rest - (sum + rest - sum);
  return log_or_limit(a, sum + rest);
}

// So close that powers of ten give whole numbers.
INLINE T log10_T(T a) {
  const T scale = M_LOG10E, scale_low = BITS == 32 ? -1.01030501e-08 : 1.098319650216765e-17;
  T low, high = long_log(a, &low);
  return fma(high, scale, fabs(high) < INFINITY ? fma(low, scale, high * scale_low) : 0);
}

INLINE T log1p_T(T a) {
  T sum = 1 + a, lost = (a - (sum - 1)) / sum;
  return sum == 1 ? a : log(sum) + (lost == lost ? lost : 0);
}

// Far out, where squares would overflow, this and `acosh` are the logarithm of 2 a.
INLINE T asinh_T(T a) {
  T size = fabs(a), square = size * size, near = size + square / (1 + sqrt(1 + square));
  return copysign(log1p(size > 0x1p60f ? size : near) + (size > 0x1p60f ? (T)M_LN2 : 0), a);
}

INLINE T acosh_T(T a) {
  T over = a - 1, near = over + sqrt(over * (a + 1));
  return a < 1 ? NAN : log1p(a > 0x1p60f ? a : near) + (a > 0x1p60f ? (T)M_LN2 : 0);
}

INLINE T atanh_T(T a) { return copysign(0.5f * log1p(2 * fabs(a) / (1 - fabs(a))), a); }

// Powers

INLINE T pow_T(T a, T b) {
  int k;
  T low, high = long_log(fabs(a), &low), power = b * high, limit = BITS == 32 ? 110 : 750;
  T lost = fabs(power) < limit ? fma(b, low, fma(b, high, -power)) : 0;
  T r = reduce(confine(power, -limit, limit), &k), size = scaled_exp(r + lost, k);
  bool whole = rint(b) == b, odd = whole & (rint(0.5f * b) != 0.5f * b);
  size = (b == 0) | (a == 1) | ((a == -1) & whole) ? 1 : size;
  return (a < 0) & (a > -INFINITY) & !whole ? NAN : odd ? copysign(size, a) : size;
}

// One step of Newton's method follows the estimate. The scale keeps its cube in range.
INLINE T cbrt_T(T a) {
  T size = fabs(a), scale = size > 1 ? 0.5f : 0x1p20f, root = exp(log(size) * ((T)1 / 3));
  T near = root * scale, square = near * near;
  T excess = fma(square, near, size * -(scale * scale * scale)) + fma(near, near, -square) * near;
  return (size > 0) & (size < INFINITY) ? copysign(root - excess / (3 * square * scale), a) : a;
}

INLINE float hypot_float(float a, float b) {
  float length = sqrt_double((double)a * a + (double)b * b);
  return (fabs(a) == INFINITY) | (fabs(b) == INFINITY) ? INFINITY : length;
}

// Long division, 48 bits of the quotient at a time. Each step is exact.
INLINE float fmod_float(float a, float b) {
  double rest = fabs(a), divisor = fabs(b), inverse = 1 / divisor;
  UNROLL for (int k = 240; k >= 0; k -= 48) {
    double digit = rint_double(rest * (inverse * two_to_double(-k)));
    rest = fma_double(-digit, divisor * two_to_double(k), rest);
  }
  return fabs(a) < fabs(b) ? a : copysign((float)(rest < 0 ? rest + divisor : rest), a);
}
