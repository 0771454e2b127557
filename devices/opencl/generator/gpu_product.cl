// Leaves this work-item's share of a tile of `left` times `right` in `sums`. While one slab of the
// inner axis is multiplied out of local memory, the next is on its way.
enum { ROWS = $ROWS, COLUMNS = $COLUMNS, DEPTH = $DEPTH, RUN = COLUMNS < 4 ? COLUMNS : 4 };
// A slice of SIDE by SIDE work-items covers the tile, for its share of the inner axis.
enum { SIDE = $SIDE, SLICES = 256 / (SIDE * SIDE), TALL = SIDE * ROWS, WIDE = SIDE * COLUMNS };
enum { LEFTS = TALL * DEPTH / 256, RIGHTS = WIDE * DEPTH / 256 };
local $T lefts[2][DEPTH][TALL + RUN] __attribute__((aligned(32)));
local $T rights[2][DEPTH][WIDE + RUN] __attribute__((aligned(32)));
// Each 32 work-items are 4 by 8, which reads the least local memory.
const uint item = get_local_id(0), mate = item % (SIDE * SIDE);
const uint slice = SLICES > 1 ? item / (SIDE * SIDE) : 0;
const uint across = SIDE < 16 ? mate % SIDE : item % 8 + item / 32 % 2 * 8;
const uint down = SIDE < 16 ? mate / SIDE : item / 8 % 4 + item / 64 * 4;
// In local memory, a work-item's rows and columns come in runs. Its real columns are SIDE apart, so
// that stores are coalesced.
#define SPOT(mine, i) ((i) / RUN * SIDE * RUN + (mine) * RUN + (i) % RUN)
#define ROW(i) SPOT(down, i)
#define COLUMN(j) (across + SIDE * (j))
// The element that a work-item fetches. Neighbours fetch along whichever axis is contiguous.
#define OUT(runs_in, side, f) (runs_in ? item / DEPTH + (f) * (256 / DEPTH) : item % side)
#define IN(runs_in, side, f) (runs_in ? item % DEPTH : item / side + (f) * (256 / side))

#define FETCH(base, is_whole) \
  UNROLL for (int f = 0; f < LEFTS; f++) { \
    const Index row = LESSER((Index)OUT($LEFT_RUNS_IN, TALL, f), height - 1); \
    const Index k = base + IN($LEFT_RUNS_IN, TALL, f); \
    next_left[f] = is_whole || k < depth ? left[row * left_out + k * left_in] : 0; \
  } \
  UNROLL for (int f = 0; f < RIGHTS; f++) { \
    const Index column = LESSER((Index)OUT($RIGHT_RUNS_IN, WIDE, f), width - 1); \
    const Index k = base + IN($RIGHT_RUNS_IN, WIDE, f); \
    next_right[f] = is_whole || k < depth ? right[column * right_out + k * right_in] : 0; \
  }
#define SHARE(slab) \
  UNROLL for (int f = 0; f < LEFTS; f++) \
    lefts[slab][IN($LEFT_RUNS_IN, TALL, f)][OUT($LEFT_RUNS_IN, TALL, f)] = next_left[f]; \
  UNROLL for (int f = 0; f < RIGHTS; f++) { \
    const uint column = OUT($RIGHT_RUNS_IN, WIDE, f); \
    rights[slab][IN($RIGHT_RUNS_IN, WIDE, f)][SPOT(column % SIDE, column / SIDE)] = next_right[f]; \
  } \
  barrier(CLK_LOCAL_MEM_FENCE);
// Every other row goes backwards, so that each product shares a register with the one before.
#define MULTIPLY(slab) \
  UNROLL for (int k = 0; k < DEPTH; k += SLICES) { \
    $T row[ROWS], column[COLUMNS]; \
    UNROLL for (int i = 0; i < ROWS; i++) row[i] = lefts[slab][k + slice][SPOT(down, i)]; \
    UNROLL for (int j = 0; j < COLUMNS; j++) column[j] = rights[slab][k + slice][SPOT(across, j)]; \
    UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int step = 0; step < COLUMNS; step++) { \
      const int j = i % 2 ? COLUMNS - 1 - step : step; \
      const $T a = row[i], b = column[j], sum = sums[i][j]; \
      sums[i][j] = $ADD_PRODUCT; \
    } \
  }

$T sums[ROWS][COLUMNS], next_left[LEFTS], next_right[RIGHTS];
UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int j = 0; j < COLUMNS; j++) sums[i][j] = 0;
// The last slab may be ragged. It goes first, so that the loop checks no bounds.
const Index last = (depth - 1) / DEPTH * DEPTH;
Index slab = 0;
FETCH(last, false)
SHARE(slab)
for (Index base = 0; base < last; base += DEPTH) {
  FETCH(base, true)
  MULTIPLY(slab)
  slab ^= 1;
  SHARE(slab)
}
MULTIPLY(slab)
// The first slice adds up the others' sums, which take the place of the slabs.
if (SLICES > 1) {
  local $T *shares = (local $T *)lefts;
#define SHARE_OF(slice, i, j) shares[(((slice - 1) * ROWS + i) * COLUMNS + j) * SIDE * SIDE + mate]
  barrier(CLK_LOCAL_MEM_FENCE);
  UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int j = 0; j < COLUMNS; j++)
    if (slice) SHARE_OF(slice, i, j) = sums[i][j];
  barrier(CLK_LOCAL_MEM_FENCE);
  if (slice) return;
  UNROLL for (int other = 1; other < SLICES; other++)
    UNROLL for (int i = 0; i < ROWS; i++) UNROLL for (int j = 0; j < COLUMNS; j++)
      sums[i][j] += SHARE_OF(other, i, j);
}
