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

// Processors divide vectors of floats but not of integers. With bits to spare, that is exact.
INLINE T quotient_T(T a, T b) {
  T divisor = b == 0 ? 1 : b, whole;
  if (BITS <= 16) whole = (int)((float)a / divisor);
  else if (BITS == 32) whole = (long)((double)a / divisor);
  else whole = b < 0 && b == (T)-1 ? -(U)a : a / (b < 0 && b == (T)-1 ? 1 : divisor);
  return b == 0 ? 0 : whole;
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

INLINE float sinh_float(float a) {
  double grown = expm1_double(confine(fabs(a), 0, 100));
  return copysign((float)(0.5 * (grown + grown / (grown + 1))), a);
}

INLINE float cosh_float(float a) {
  float root = exp(0.5f * fabs(a));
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

INLINE float log_mantissa_float(float a, float *k) {
  bool tiny = a < FLT_MIN;
  uint bits = as_uint(tiny ? a * 0x1p24f : a) - 0x3f3504f3;
  *k = ((int)bits >> 23) - (tiny ? 24 : 0);
  float f = as_float((bits & 0x7fffff) + 0x3f3504f3) - 1;
  return fma(f * f, HORNER(f, -0.0762478858, 0.129076883, -0.132433951, 0.141813442, -0.166089758,
                           0.200019956, -0.250015885, 0.333333254, -0.499999881), f);
}

INLINE double log_mantissa_double(double a, double *k) {
  bool tiny = a < DBL_MIN;
  ulong bits = as_ulong(tiny ? a * 0x1p54 : a) - 0x3fe6a09e667f3bcd;
  *k = ((int)(bits >> 32) >> 20) - (tiny ? 54 : 0);
  double f = as_double((bits & 0xfffffffffffff) + 0x3fe6a09e667f3bcd) - 1;
  double s = f / (f + 2), z = s * s;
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

// In double, so that powers of ten give whole numbers.
INLINE float log10_float(float a) { return log_double(a) * M_LOG10E; }

INLINE T log1p_T(T a) {
  T sum = 1 + a, lost = (a - (sum - 1)) / sum;
  return sum == 1 ? a : log(sum) + (lost == lost ? lost : 0);
}

INLINE float asinh_float(float a) {
  double size = fabs(a), square = size * size;
  float result = log1p_double(size + square / (1 + sqrt_double(1 + square)));
  return size == INFINITY ? a : copysign(result, a);
}

INLINE float acosh_float(float a) {
  return a < 1 ? NAN : log_double(a + sqrt_double((double)a * a - 1));
}

INLINE T atanh_T(T a) { return copysign(0.5f * log1p(2 * fabs(a) / (1 - fabs(a))), a); }

// Powers

INLINE float pow_float(float a, float b) {
  float size = exp_double(b * log_double(fabs(a)));
  bool whole = rint(b) == b, odd = whole & (rint(0.5f * b) != 0.5f * b);
  size = (b == 0) | (a == 1) | ((a == -1) & whole) ? 1 : size;
  return (a < 0) & (a > -INFINITY) & !whole ? NAN : odd ? copysign(size, a) : size;
}

INLINE float cbrt_float(float a) {
  return copysign((float)exp_double(log_double(fabs(a)) * (1.0 / 3)), a);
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

// Angles

// The angle in turns, less whole ones. 1 / 2 pi comes 29 bits at a time, so products are exact.
INLINE double turns_float(float a) {
  const double pieces[] = {0x1.45f306cp-3,   0x1.c9c882ap-31,  0x1.4fe13a8p-61, 0x1.f47d4d3p-88,
                           0x1.dc0db62p-118, 0x1.2b32788p-147, 0x1.c820ffp-177};
  double sum = 0;
  UNROLL for (int i = 0; i < 7; i++) sum += a * pieces[i] - rint_double(a * pieces[i]);
  return sum;
}

INLINE float sin_of_turns_float(double turns) {
  double halves = rint_double(2 * turns), rest = turns - 0.5 * halves;
  float r = (rint_double(0.5 * halves) == 0.5 * halves ? rest : -rest) * (2 * M_PI), z = r * r;
  return fma(r * z, HORNER(z, 2.60125807e-06, -0.000198078473, 0.00833304692, -0.166666597), r);
}

INLINE float sin_float(float a) { return a == 0 ? a : sin_of_turns(turns(a)); }

INLINE float cos_float(float a) { return a == 0 ? 1 : sin_of_turns(turns(a) + 0.25); }

INLINE float tan_float(float a) { return sin(a) / cos(a); }

INLINE float atan2_float(float a, float b) {
  float rise = fabs(a), run = fabs(b);
  bool steep = rise > run;
  float r = rise == run ? rise != 0 : (steep ? run : rise) / (steep ? rise : run), z = r * r;
  float angle = fma(r * z, HORNER(z, 0.00297454302, -0.016580997, 0.0435532406, -0.07580553,
                                  0.106789291, -0.142142057, 0.199941367, -0.333331674), r);
  angle = steep ? M_PI_2_F - angle : angle;
  return copysign(as_int(b) < 0 ? M_PI_F - angle : angle, a);
}

INLINE float atan_float(float a) { return atan2(a, 1); }

INLINE float asin_float(float a) { return atan2(a, sqrt(fma(a, -a, 1))); }

INLINE float acos_float(float a) { return atan2(sqrt(fma(a, -a, 1)), a); }

// Copies `rows` runs of `columns` elements, `stride` apart, to the columns of a tile.
INLINE void transpose_T(const global T *from, long stride, long rows, long columns, T *tile,
                        long pitch) {
  typedef VECTOR __attribute__((aligned(1))) Loose;
  for (long row = 0; row < rows; row += 16)
    for (long column = 0; column < columns; column += 16) {
      // At an edge, step back over elements already copied.
      long top = LESSER(row, rows - 16), left = LESSER(column, columns - 16);
      if (top < 0 || left < 0) {
        for (long i = row; i < LESSER(row + 16, rows); i++)
          for (long j = column; j < LESSER(column + 16, columns); j++)
            tile[j * pitch + i] = from[i * stride + j];
        continue;
      }
      VECTOR now[16], next[16];
      UNROLL for (int i = 0; i < 16; i++) {
        const global T *run = from + (top + i) * stride + left;
        now[i] = NATIVE(*(const global Loose *)run, vload16(0, run));
      }
      UNROLL for (int pass = 0; pass < 4; pass++) {
        UNROLL for (int i = 0; i < 8; i++) {
          next[i] = (VECTOR)(now[2 * i].even, now[2 * i + 1].even);
          next[i + 8] = (VECTOR)(now[2 * i].odd, now[2 * i + 1].odd);
        }
        UNROLL for (int i = 0; i < 16; i++) now[i] = next[i];
      }
      UNROLL for (int i = 0; i < 16; i++) {
        T *run = tile + (left + i) * pitch + top;
        NATIVE(*(Loose *)run = now[i], vstore16(now[i], 0, run));
      }
    }
}
