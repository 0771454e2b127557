// Leaves this work-item's share of a tile of `left` times `right` in `sums`. While one slab of the
// inner axis is multiplied out of local memory, the next is on its way.
enum { EACH = $EACH, DEPTH = $DEPTH, SIDE = 16 * EACH, RUN = EACH < 4 ? EACH : 4 };
enum { FETCHES = SIDE * DEPTH / 256 };
local $T lefts[2][DEPTH][SIDE + RUN] __attribute__((aligned(32)));
local $T rights[2][DEPTH][SIDE + RUN] __attribute__((aligned(32)));
// Each 32 work-items are 4 by 8, which reads the least local memory.
const uint item = get_local_id(0);
const uint across = item % 8 + item / 32 % 2 * 8, down = item / 8 % 4 + item / 64 * 4;
// In local memory, a work-item's rows and columns come in runs. Its real columns are 16 apart, so
// that stores are coalesced.
#define SPOT(mine, i) ((i) / RUN * 16 * RUN + (mine) * RUN + (i) % RUN)
#define ROW(i) SPOT(down, i)
#define COLUMN(j) (across + 16 * (j))
// The element that a work-item fetches. Neighbours fetch along whichever axis is contiguous.
#define OUT(runs_in, f) (runs_in ? item / DEPTH + (f) * (256 / DEPTH) : item % SIDE)
#define IN(runs_in, f) (runs_in ? item % DEPTH : item / SIDE + (f) * (256 / SIDE))

$T sums[EACH][EACH], next_left[FETCHES], next_right[FETCHES];
UNROLL for (int i = 0; i < EACH; i++) UNROLL for (int j = 0; j < EACH; j++) sums[i][j] = 0;
for (Index base = 0, slab = 0; base < depth + DEPTH; base += DEPTH, slab ^= 1) {
  UNROLL for (int f = 0; f < FETCHES; f++) {
    const Index row = LESSER((Index)OUT($LEFT_RUNS_IN, f), height - 1);
    const Index column = LESSER((Index)OUT($RIGHT_RUNS_IN, f), width - 1);
    const Index k = base + IN($LEFT_RUNS_IN, f), l = base + IN($RIGHT_RUNS_IN, f);
    next_left[f] = k < depth ? left[row * left_out + k * left_in] : 0;
    next_right[f] = l < depth ? right[column * right_out + l * right_in] : 0;
  }
  if (base) {
    UNROLL for (int k = 0; k < DEPTH; k++) {
      $T row[EACH], column[EACH];
      UNROLL for (int i = 0; i < EACH; i++) {
        row[i] = lefts[slab ^ 1][k][SPOT(down, i)];
        column[i] = rights[slab ^ 1][k][SPOT(across, i)];
      }
      UNROLL for (int i = 0; i < EACH; i++) UNROLL for (int j = 0; j < EACH; j++) {
        const $T a = row[i], b = column[j], sum = sums[i][j];
        sums[i][j] = $ADD_PRODUCT;
      }
    }
  }
  UNROLL for (int f = 0; f < FETCHES; f++) {
    const uint column = OUT($RIGHT_RUNS_IN, f);
    lefts[slab][IN($LEFT_RUNS_IN, f)][OUT($LEFT_RUNS_IN, f)] = next_left[f];
    rights[slab][IN($RIGHT_RUNS_IN, f)][SPOT(column % 16, column / 16)] = next_right[f];
  }
  barrier(CLK_LOCAL_MEM_FENCE);
}
