// Leaves a tile of `left` times `right` in `sums`. HELD rows at a time stay in registers.
enum { VECTORS = $VECTORS, HELD = $HELD, WIDTH = 16 * VECTORS, DEPTH = 128 };
enum { LINE = 64 / sizeof($T), LINES = WIDTH / LINE };
typedef ${T}16 Vector;
Vector sums[$ROWS][VECTORS], panel[DEPTH][VECTORS];
for (Index base = 0; base < depth; base += DEPTH) {
  const Index count = LESSER(DEPTH, depth - base);
  const global $T *corner = right + base * right_in;
  if (width == WIDTH && right_out == 1) {
    for (Index k = 0; k < count; k++)
      for (int j = 0; j < WIDTH; j++) (($T *)panel[k])[j] = corner[k * right_in + j];
  } else {
    for (Index k = 0; k < count; k++) for (int j = 0; j < VECTORS; j++) panel[k][j] = 0;
    for (Index j = 0; j < width; j++) {
      #pragma unroll 1
      for (Index k = 0; k < count; k++) (($T *)panel[k])[j] = corner[k * right_in + j * right_out];
    }
  }
  // No processor foresees the next panel's short rows, so the first passes fetch them meanwhile.
  const Index next = base + DEPTH < depth ? (base + DEPTH) * right_in : WIDTH * right_out;
  const Index lines_each = height > HELD * (LINES - 1) ? 1 : 2;
  for (Index row = 0, line = 0; row < height; row += HELD, line += lines_each) {
    Vector held[HELD][VECTORS];
    const global $T *from[HELD];
    UNROLL for (int i = 0; i < HELD; i++) {
      from[i] = left + LESSER(row + i, height - 1) * left_out + base * left_in;
      UNROLL for (int j = 0; j < VECTORS; j++) held[i][j] = base ? sums[row + i][j] : 0;
    }
    size_t ahead = (size_t)right + (next + line * LINE) * sizeof($T);
    const Index pace = line < LINES ? right_in * sizeof($T) : 0;
    for (Index k = 0; k < count; k++, ahead += pace) {
      #pragma OPENCL FP_CONTRACT ON
      PREFETCH(ahead, 1);
      PREFETCH(ahead + 64 * (lines_each - 1), 1);
      UNROLL for (int i = 0; i < HELD; i++)
        UNROLL for (int j = 0; j < VECTORS; j++) held[i][j] += from[i][k * left_in] * panel[k][j];
    }
    UNROLL for (int i = 0; i < HELD; i++)
      UNROLL for (int j = 0; j < VECTORS; j++) sums[row + i][j] = held[i][j];
  }
}
