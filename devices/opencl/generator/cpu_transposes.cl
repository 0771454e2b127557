// Copies between runs in memory and the columns of a tile, in squares of 16 by 16.
// At an edge, a square steps back over elements already copied.

// Interleaves the first halves of `a` and `b`, and the second. Clang would split the standard form.
INLINE void zip_T(VECTOR a, VECTOR b, VECTOR *zipped) {
#ifdef X86
  zipped[0] = __builtin_shufflevector(a, b, 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
  zipped[1] = __builtin_shufflevector(a, b, 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30,
                                      15, 31);
#else
  zipped[0].even = a.lo, zipped[0].odd = b.lo, zipped[1].even = a.hi, zipped[1].odd = b.hi;
#endif
}

INLINE void turn_T(VECTOR *square) {
  UNROLL for (int pass = 0; pass < 4; pass++) {
    VECTOR next[16];
    UNROLL for (int i = 0; i < 8; i++) zip(square[i], square[i + 8], next + 2 * i);
    UNROLL for (int i = 0; i < 16; i++) square[i] = next[i];
  }
}

// How many of the runs go in squares. A run shorter than a square spills into those after it.
INLINE long runs_in_squares(long runs, long length, long stride) {
  if (length < 16) runs = stride < length ? 0 : runs - (16 - length + stride - 1) / stride;
  return runs < 16 ? 0 : runs;
}

// The tile has at least 16 lines. With only 8 of a square's `lines` wanted, half its work is saved.
INLINE void fill_tile_T(const global T *from, long stride, long runs, long length, T *tile,
                        long pitch, int lines) {
  typedef VECTOR __attribute__((aligned(1))) Loose;
  const long squared = runs_in_squares(runs, length, stride);
  const long ahead = (length < 32 ? 128 : 32) * stride * sizeof(T);
  for (long run = 0; run < squared; run += 16)
    for (long at = 0; at < length; at += 16) {
      const long top = LESSER(run, squared - 16), left = at ? LESSER(at, length - 16) : 0;
      VECTOR square[16];
      const global T *source = from + top * stride + left;
      UNROLL for (int i = 0; i < 16; i++, source += stride) {
        FETCH((size_t)source + ahead);
        square[i] = NATIVE(*(const global Loose *)source, vload16(0, source));
      }
      turn(square);
      T *target = tile + left * pitch + top;
      UNROLL for (int i = 0; i < lines; i++, target += pitch)
        NATIVE(*(Loose *)target = square[i], vstore16(square[i], 0, target));
    }
  SCALAR for (long run = squared; run < runs; run++)
    SCALAR for (long at = 0; at < length; at++) tile[at * pitch + run] = from[run * stride + at];
}

// The runs have no gaps between them, so what one spills, the next overwrites.
INLINE void empty_tile_T(global T *to, long runs, long length, const T *tile, long pitch) {
  typedef VECTOR __attribute__((aligned(1))) Loose;
  const long squared = runs_in_squares(runs, length, length);
  for (long run = 0; run < squared; run += 16)
    for (long at = 0; at < length; at += 16) {
      const long top = LESSER(run, squared - 16), left = at ? LESSER(at, length - 16) : 0;
      VECTOR square[16];
      const T *source = tile + left * pitch + top;
      UNROLL for (int i = 0; i < 16; i++, source += pitch)
        square[i] = NATIVE(*(const Loose *)source, vload16(0, source));
      turn(square);
      global T *target = to + top * length + left;
      UNROLL for (int i = 0; i < 16; i++, target += length)
        NATIVE(*(global Loose *)target = square[i], vstore16(square[i], 0, target));
    }
  SCALAR for (long run = squared; run < runs; run++)
    SCALAR for (long at = 0; at < length; at++) to[run * length + at] = tile[at * pitch + run];
}
