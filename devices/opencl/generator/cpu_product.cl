// Leaves a tile of `left` times `right` in `sums`. It copies `right` a panel at a time, `span` lines
// of one of the tile's `strips`, and passes over that with HELD rows of sums in registers.
enum { VECTORS = $VECTORS, HELD = $HELD, WIDTH = 16 * VECTORS, DEPTH = $DEPTH };
enum { TRANSPOSED = $TRANSPOSED, LINES = WIDTH * sizeof($T) / 64 };
typedef ${T}16 Vector;
typedef Vector __attribute__((aligned(1))) Loose;
Vector sums[$ROWS][VECTORS], panel[DEPTH][VECTORS];
const Index strips = $STRIPS, span = $SPAN;
for (Index base = 0; base < depth; base += span)
for (Index strip = 0; strip * WIDTH < width; strip++) {
  const Index count = LESSER(span, depth - base), columns = LESSER(WIDTH, width - strip * WIDTH);
  const global $T *corner = right + base * right_in + strip * WIDTH * right_out;
  if (columns < WIDTH)
    for (Index k = 0; k < count; k++) UNROLL for (int j = 0; j < VECTORS; j++) panel[k][j] = 0;
  if (TRANSPOSED) {
    $FILL_TILE(corner, right_out, columns, count, ($T *)panel, WIDTH, 16);
  } else if (right_out != 1) {
    for (Index k = 0; k < count; k++)
      SCALAR for (Index j = 0; j < columns; j++)
        (($T *)panel[k])[j] = corner[k * right_in + j * right_out];
  } else if (columns < WIDTH) {
    for (Index k = 0; k < count; k++)
      MASKED(WIDTH) for (int j = 0; j < WIDTH; j++)
        if (j < columns) (($T *)panel[k])[j] = corner[k * right_in + j];
  }
  // No processor foresees the short runs of the panel below, so the first passes fetch them.
  const Index next = base + span < depth ? span * right_in
                                         : strips * WIDTH * right_out - base * right_in;
  const Index lines_each = height > HELD * (LINES - 1) ? 1 : 2;
  for (Index row = 0, line = 0; row < height; row += HELD, line += lines_each) {
    Vector held[HELD][VECTORS];
    const global $T *from[HELD];
    UNROLL for (int i = 0; i < HELD; i++) {
      from[i] = left + LESSER(row + i, height - 1) * left_out + base * left_in;
      UNROLL for (int j = 0; j < VECTORS; j++)
        held[i][j] = base ? sums[(row + i) * strips + strip][j] : 0;
    }
    // The first pass over a plain panel copies it on the way, while the arithmetic hides the wait.
    const bool copies = !TRANSPOSED && right_out == 1 && columns == WIDTH && row == 0;
    // A transposed panel has fewer runs, so a pass fetches several lines of each.
    const Count each = TRANSPOSED ? DEPTH / WIDTH : 1;
    const size_t ahead = (size_t)corner + (line < LINES ? next * sizeof($T) + line * each * 64 : 0);
    const Index pace = line < LINES ? (TRANSPOSED ? right_out : right_in) * sizeof($T) : 0;
    for (Count k = 0; k < count; k++) {
      #pragma OPENCL FP_CONTRACT ON
      FETCH(ahead + k / each * pace + k % each * 64);
      FETCH(ahead + k / each * pace + k % each * 64 + (lines_each - 1) * each * 64);
      UNROLL for (int j = 0; j < VECTORS; j++) {
        const global $T *place = corner + k * right_in + 16 * j;
        if (copies) panel[k][j] = NATIVE(*(const global Loose *)place, vload16(0, place));
        UNROLL for (int i = 0; i < HELD; i++) held[i][j] += from[i][k * left_in] * panel[k][j];
      }
    }
    UNROLL for (int i = 0; i < HELD; i++)
      UNROLL for (int j = 0; j < VECTORS; j++) sums[(row + i) * strips + strip][j] = held[i][j];
  }
}
