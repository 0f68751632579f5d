// y += (x A^T) B for each run of rows that has one adapter, in one call for a layer. kernels.py is its
// only caller, and cpu/punica.py has the same arithmetic in torch. Sums are float32 in either type.

#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
// As LARGEST_RANK in settings/schema.py.
#define MAX_RANK 512
// The rows of x that share each read of A and B.
#define TILE 4
// With fewer multiplications than this, waking other threads takes longer than the work.
#define FEW_PRODUCTS 200000

// A LoRAPool. Each slot has its projections' A [rank, inputs] one after another, and so their B [rank, size].
typedef struct {
    const char *a, *b;
    // The bytes from one slot to the next.
    int64_t a_step, b_step;
    // [slots, projections] and [projections]
    const int32_t *ranks, *sizes;
    int32_t projections, inputs, is_bfloat16;
} Pool;

// Rows `start` to `stop` use this slot.
typedef struct {
    int32_t slot, start, stop;
} Run;

// Up to TILE rows of y and x, with the bytes from one row to the next.
typedef struct {
    char *y;
    const char *x;
    int64_t y_step, x_step;
    int count;
} Rows;

INLINE int width_of(bool is_bfloat16) { return is_bfloat16 ? 2 : 4; }

INLINE float load_one(const char *values, int64_t index, bool is_bfloat16) {
    if (!is_bfloat16) return ((const float *)values)[index];
    uint32_t bits = (uint32_t)((const uint16_t *)values)[index] << 16;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

// Rounds a float's bits to the nearest bfloat16, a tie to even, and leaves that in their upper half.
// A NaN stays one: it came from a bfloat16 or from the processor, so its lower half is zero.
#define ROUNDED(bits) ((bits) + 0x7fff + ((bits) >> 16 & 1))

INLINE void store_one(char *values, int64_t index, float value, bool is_bfloat16) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    if (is_bfloat16) ((uint16_t *)values)[index] = ROUNDED(bits) >> 16;
    else ((float *)values)[index] = value;
}

// The same source, once for each instruction set. RANKS and BLOCKS fill its registers with sums.
#define NAME(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma")))
#define LANES 8
#define RANKS 2
#define BLOCKS 1
#include "low_rank_tile.h"

#define NAME(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512dq,avx512vl,avx2,fma")))
#define LANES 16
#define RANKS 4
#define BLOCKS 2
#include "low_rank_tile.h"

// As InstructionSet in kernels.py: 2 is AVX-512, 1 is AVX2, and 0 is neither.
int best_instruction_set(void) {
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
    return 1 + (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"));
}

void add_low_rank(char *y, int64_t y_step, const char *x, int64_t x_step, const Pool *pool, const Run *runs,
                  int run_count, int threads, int instruction_set) {
    int64_t products = 0;
    for (const Run *run = runs; run < runs + run_count; run++)
        for (int p = 0; p < pool->projections; p++)
            products += (int64_t)(run->stop - run->start) * pool->ranks[run->slot * pool->projections + p] *
                        (pool->inputs + pool->sizes[p]);
    if (!products) return;
    int team = products < FEW_PRODUCTS ? 1 : threads;
    // Each thread takes the same share of every run, as ranks differ between runs. A run of one tile goes
    // to each thread in turn.
#pragma omp parallel for num_threads(team) schedule(static)
    for (int thread = 0; thread < team; thread++)
        for (int number = 0; number < run_count; number++) {
            Run run = runs[number];
            int64_t tiles = (run.stop - run.start + TILE - 1) / TILE, share = (thread + number) % team;
            for (int64_t tile = tiles * share / team; tile < tiles * (share + 1) / team; tile++) {
                int64_t row = run.start + tile * TILE;
                int count = run.stop - row < TILE ? run.stop - row : TILE;
                Rows rows = {y + row * y_step, x + row * x_step, y_step, x_step, count};
                (instruction_set == 2 ? add_tile_avx512 : add_tile_avx2)(rows, pool, run.slot);
            }
        }
}
