// Copies between runs in memory and the columns of a tile, in squares of 16 by 16.
// At an edge, a square steps back over elements already copied.

INLINE void turn_T(VECTOR *square) {
  UNROLL for (int pass = 0; pass < 4; pass++) {
    VECTOR next[16];
    UNROLL for (int i = 0; i < 8; i++) {
      next[2 * i].even = square[i].lo, next[2 * i].odd = square[i + 8].lo;
      next[2 * i + 1].even = square[i].hi, next[2 * i + 1].odd = square[i + 8].hi;
    }
    UNROLL for (int i = 0; i < 16; i++) square[i] = next[i];
  }
}

// How many of the runs go in squares. A run shorter than a square spills into those after it.
INLINE long runs_in_squares(long runs, long length, long stride) {
  if (length < 16) runs = stride < length ? 0 : runs - (16 - length + stride - 1) / stride;
  return runs < 16 ? 0 : runs;
}

// The tile has at least 16 lines.
INLINE void fill_tile_T(const global T *from, long stride, long runs, long length, T *tile,
                        long pitch) {
  typedef VECTOR __attribute__((aligned(1))) Loose;
  const long squared = runs_in_squares(runs, length, stride);
  for (long run = 0; run < squared; run += 16)
    for (long at = 0; at < length; at += 16) {
      const long top = LESSER(run, squared - 16), left = at ? LESSER(at, length - 16) : 0;
      VECTOR square[16];
      UNROLL for (int i = 0; i < 16; i++) {
        const global T *place = from + (top + i) * stride + left;
        square[i] = NATIVE(*(const global Loose *)place, vload16(0, place));
      }
      turn(square);
      UNROLL for (int i = 0; i < 16; i++) {
        T *place = tile + (left + i) * pitch + top;
        NATIVE(*(Loose *)place = square[i], vstore16(square[i], 0, place));
      }
    }
  for (long run = squared; run < runs; run++)
    for (long at = 0; at < length; at++) tile[at * pitch + run] = from[run * stride + at];
}

// The runs have no gaps between them, so what one spills, the next overwrites.
INLINE void empty_tile_T(global T *to, long runs, long length, const T *tile, long pitch) {
  typedef VECTOR __attribute__((aligned(1))) Loose;
  const long squared = runs_in_squares(runs, length, length);
  for (long run = 0; run < squared; run += 16)
    for (long at = 0; at < length; at += 16) {
      const long top = LESSER(run, squared - 16), left = at ? LESSER(at, length - 16) : 0;
      VECTOR square[16];
      UNROLL for (int i = 0; i < 16; i++) {
        const T *place = tile + (left + i) * pitch + top;
        square[i] = NATIVE(*(const Loose *)place, vload16(0, place));
      }
      turn(square);
      UNROLL for (int i = 0; i < 16; i++) {
        global T *place = to + (top + i) * length + left;
        NATIVE(*(global Loose *)place = square[i], vstore16(square[i], 0, place));
      }
    }
  for (long run = squared; run < runs; run++)
    for (long at = 0; at < length; at++) to[run * length + at] = tile[at * pitch + run];
}
