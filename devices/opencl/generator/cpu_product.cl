// Leaves a tile of `left` times `right` in `sums`. Four rows at a time stay in registers.
enum { VECTORS = $VECTORS, WIDTH = 16 * VECTORS, DEPTH = 128 };
typedef ${T}16 Vector;
Vector sums[$ROWS][VECTORS], panel[DEPTH][VECTORS];
for (Index base = 0; base < depth; base += DEPTH) {
  const Index count = LESSER(DEPTH, depth - base);
  for (Index k = 0; k < count; k++) {
    const global $T *from = right + (base + k) * right_in;
    $T *to = ($T *)panel[k];
    if (width == WIDTH && right_out == 1) for (int j = 0; j < WIDTH; j++) to[j] = from[j];
    else for (int j = 0; j < WIDTH; j++) to[j] = j < width ? from[j * right_out] : 0;
  }
  for (Index row = 0; row < height; row += 4) {
    Vector held[4][VECTORS];
    const global $T *from[4];
    UNROLL for (int i = 0; i < 4; i++) {
      from[i] = left + LESSER(row + i, height - 1) * left_out + base * left_in;
      UNROLL for (int j = 0; j < VECTORS; j++) held[i][j] = base ? sums[row + i][j] : 0;
    }
    for (Index k = 0; k < count; k++) {
      #pragma OPENCL FP_CONTRACT ON
      UNROLL for (int i = 0; i < 4; i++)
        UNROLL for (int j = 0; j < VECTORS; j++) held[i][j] += from[i][k * left_in] * panel[k][j];
    }
    UNROLL for (int i = 0; i < 4; i++)
      UNROLL for (int j = 0; j < VECTORS; j++) sums[row + i][j] = held[i][j];
  }
}
