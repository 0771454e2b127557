// Leaves a tile of `left` times `right` in `sums`. It copies `right` a panel at a time: `span`
// lines of one of the tile's `strips`. Each pass over that holds HELD rows of sums in registers.
enum { VECTORS = $VECTORS, HELD = $HELD, WIDTH = 16 * VECTORS, DEPTH = $DEPTH, BURST = 16 };
enum { TRANSPOSED = $TRANSPOSED, RUN_LINES = (TRANSPOSED ? DEPTH : WIDTH) * sizeof($T) / 64 };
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
  // No processor foresees the short runs of the panel below, so the passes share out fetching them.
  const Index next = base + span < depth ? span * right_in
                                         : strips * WIDTH * right_out - base * right_in;
  const Index pace = (TRANSPOSED ? right_out : right_in) * sizeof($T);
  const uint lines = depth < 64 ? 0 : (TRANSPOSED ? WIDTH : LESSER(span, depth)) * RUN_LINES;
  const uint bursts = (height + HELD - 1) / HELD * ((count + BURST - 1) / BURST);
  const uint share = (lines + bursts - 1) / bursts;
  uint line = 0;
  for (Index row = 0; row < height; row += HELD) {
    Vector held[HELD][VECTORS];
    const global $T *from[HELD];
    UNROLL for (int i = 0; i < HELD; i++) {
      from[i] = left + LESSER(row + i, height - 1) * left_out + base * left_in;
      UNROLL for (int j = 0; j < VECTORS; j++)
        held[i][j] = base ? sums[(row + i) * strips + strip][j] : 0;
    }
    // The first pass over a plain panel copies it on the way, while the arithmetic hides the wait.
    const bool copies = !TRANSPOSED && right_out == 1 && columns == WIDTH && row == 0;
    for (Index k = 0; k < count;) {
      SCALAR for (const uint stop = LESSER(line + share, lines); line < stop; line++)
        FETCH((size_t)corner + next * sizeof($T) + line / RUN_LINES * pace + line % RUN_LINES * 64);
      SCALAR for (const Index stop = LESSER(k + BURST, count); k < stop; k++)
        UNROLL for (int j = 0; j < VECTORS; j++) {
          #pragma OPENCL FP_CONTRACT ON
          const global $T *place = corner + k * right_in + 16 * j;
          if (copies) panel[k][j] = NATIVE(*(const global Loose *)place, vload16(0, place));
          UNROLL for (int i = 0; i < HELD; i++) held[i][j] += from[i][k * left_in] * panel[k][j];
        }
    }
    UNROLL for (int i = 0; i < HELD; i++)
      UNROLL for (int j = 0; j < VECTORS; j++) sums[(row + i) * strips + strip][j] = held[i][j];
  }
}
