// Trigonometry for CPU devices, without branches, like `cpu_functions.cl`.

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

// The angle in right angles, modulo 4, is `*whole` and the result, which is in radians.
// 2 / pi comes 48 bits at a time. Those that give only multiples of 4 are shifted out.
INLINE double reduce_angle_double(double a, int *whole) {
  double digits[36] = {0xa2f9836e4e44p0, 0x1529fc2757d1p0, 0xf534ddc0db62p0, 0x95993c439041p0,
      0xfe5163abdebbp0, 0xc561b7246e3ap0, 0x424dd2e00649p0, 0x2eea09d1921cp0, 0xfe1deb1cb129p0,
      0xa73ee88235f5p0, 0x2ebb4484e99cp0, 0x7026b45f7e41p0, 0x3991d6398353p0, 0x39f49c845f8bp0,
      0xbdf9283b1ff8p0, 0x97ffde05980fp0, 0xef2f118b5a0ap0, 0x6d1f6d367ecfp0, 0x27cb09b74f46p0,
      0x3f669e5fea2dp0, 0x7527bac7ebe5p0, 0xf17b3d0739f7p0, 0x8a5292ea6bfbp0, 0x5fb11f8d5d08p0,
      0x56033046fc7bp0};
  const long exponent = (long)(as_ulong(a) >> 52 & 0x7ff) - 1023 - 54;
  const long skipped = exponent < 0 ? 0 : exponent * 1366 >> 16;  // Divided by 48.
  UNROLL for (int shift = 16; shift; shift /= 2) {
    UNROLL for (int i = 0; i < 20; i++) {
      const double kept = digits[i], moved = digits[i + shift];
      digits[i] = skipped & shift ? moved : kept;
    }
  }
  double scaled = as_double(as_ulong(a) - (48 * skipped << 52));
  double total = 0, error = a - a, count = 0;  // An infinity gives NaN.
  UNROLL for (int i = 0; i < 5; i++) {
    scaled *= 0x1p-48;
    const double high = scaled * digits[i], terms[] = {high, fma(scaled, digits[i], -high)};
    UNROLL for (int j = 0; j < 2; j++) {
      const int place = 2 * i + j;  // Later terms are smaller, and need less care.
      if (place > 6) error += terms[j];
      else accumulate(&total, &error, terms[j] - (place < 3 ? 4 * rint(terms[j] / 4) : 0));
      if (place < 5) count += rint(total), total -= rint(total);
    }
  }
  *whole = as_ulong(count + 0x1.8p52);
  return fabs(a) < 0.75 ? a : fma(total, M_PI_2, fma(error, M_PI_2, total * 6.123233995736766e-17));
}

// The sine of `r` plus so many right angles.
INLINE double sin_turned_double(double r, int whole) {
  const double z = r * r;
  const double sine = fma(r * z, HORNER(z, 1.5917412836707387e-10, -2.5051121875169608e-08,
      2.755731605459391e-06, -0.0001984126983666588, 0.008333333333330887, -0.16666666666666666),
      r);
  const double cosine = fma(z, HORNER(z, -1.1367476269782768e-11, 2.087587785361131e-09,
      -2.7557315510146373e-07, 2.4801587293531266e-05, -0.0013888888888880567, 0.04166666666666664,
      -0.5), 1);
  const double size = whole & 1 ? cosine : copysign(sine, r);
  return whole & 2 ? -size : size;
}

INLINE double sin_double(double a) {
  int whole;
  const double r = reduce_angle(a, &whole);
  return sin_turned(r, whole);
}

INLINE double cos_double(double a) {
  int whole;
  const double r = reduce_angle(a, &whole);
  return sin_turned(r, whole + 1u);
}

INLINE T tan_T(T a) { return sin(a) / cos(a); }

// For `r` from 0 to 1.
INLINE float small_atan_float(float r) {
  const float z = r * r;
  return fma(r * z, HORNER(z, 0.00297454302, -0.016580997, 0.0435532406, -0.07580553, 0.106789291,
                           -0.142142057, 0.199941367, -0.333331674), r);
}

INLINE double small_atan_double(double r) {
  const bool is_wide = r > M_SQRT2 - 1;
  const double s = is_wide ? (r - 1) / (r + 1) : r, z = s * s;
  return (is_wide ? M_PI_4 : 0) + fma(s * z, HORNER(z, -0.019174543572021332, 0.03922974453661223,
      -0.05085383488842831, 0.058581362519061465, -0.06664509989818045, 0.07692183087342026,
      -0.0909090457366906, 0.11111111015146714, -0.1428571428466518, 0.19999999999995513,
      -0.3333333333333333), s);
}

INLINE T atan2_T(T a, T b) {
  T rise = fabs(a), run = fabs(b);
  bool steep = rise > run;
  T angle = small_atan(rise == run ? rise != 0 : (steep ? run : rise) / (steep ? rise : run));
  angle = steep ? (T)M_PI_2 - angle : angle;
  return copysign(copysign(1, b) < 0 ? (T)M_PI - angle : angle, a);
}

INLINE T atan_T(T a) { return atan2(a, 1); }

INLINE T asin_T(T a) { return atan2(a, sqrt(fma(a, -a, 1))); }

INLINE T acos_T(T a) { return atan2(sqrt(fma(a, -a, 1)), a); }
