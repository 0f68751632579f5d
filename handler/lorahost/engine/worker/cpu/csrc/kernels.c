// The CPU's kernels, compiled once for each instruction set. They check nothing: the Python that describes a
// call has checked its types and shapes. Sums are float32, and no row's values meet another's.

#include <immintrin.h>
#include <omp.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

#include "calls.h"

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define PARTS(whole, part) (((whole) + (part)-1) / (part))

#define CACHE_LINE 64
// The rows of x that share each read of a weight into registers.
#define TILE 6
// The rows of x that share each read of a weight from memory.
#define BLOCK (32 * TILE)
// With fewer multiplications than this, waking other threads takes longer than the work.
#define FEW_PRODUCTS 100000

// One thread of those that run a list of calls, and what they share.
typedef struct {
    int number, count;
    // A Linear's working memory: see scratch_bytes.
    char *scratch;
    // The next piece of low-rank work that no thread has taken.
    int *next_piece;
} Thread;

INLINE int width_of(Type type) { return type == FLOAT32 ? 4 : 2; }

INLINE char *row_of(Rows rows, int64_t row) { return rows.values + row * rows.step; }

// Where a thread's equal share of some items starts. It ends where the next thread's starts.
INLINE int share_start(int items, int number, int threads) { return (int64_t)items * number / threads; }

// The bytes of a row of inputs in the scratch memory: an odd number of cache lines, so that the rows of a tile
// do not compete for one set of the cache.
INLINE int64_t input_step(const Linear *call) { return (PARTS(4 * call->inputs, CACHE_LINE) | 1) * CACHE_LINE; }

// The floats that hold a row's products with one projection's A.
INLINE int rank_step(const Pool *pool) { return PARTS(pool->max_rank, 16) * 16; }

// Whether each thread unpacks a group of 4-bit weights once for all tiles, rather than in registers for each.
INLINE bool unpacks(const Linear *call, int rows) {
    return call->weight && call->weight->type == INT4 && rows > 2 * TILE;
}

// A block's inputs, its products with A, and then each thread's unpacked group.
static int64_t scratch_bytes(const Linear *call, int rows, int threads) {
    int64_t hidden = call->pool ? 4 * call->pool->projections * rank_step(call->pool) : 0;
    int64_t unpacked = unpacks(call, rows) ? (int64_t)4 * GROUP * call->inputs : 0;
    return MIN(rows, BLOCK) * (input_step(call) + hidden) + threads * unpacked;
}

// Each call of `body` has a constant type, for which the compiler makes a loop of its own.
#define FOR_TYPE(type, body, ...)                                                                                \
    ((type) == BFLOAT16  ? body(__VA_ARGS__, BFLOAT16)                                                           \
     : (type) == FLOAT32 ? body(__VA_ARGS__, FLOAT32)                                                            \
                         : body(__VA_ARGS__, FLOAT16))

// Runs a statement with `count` as a constant, for which the compiler keeps a tile's sums in registers.
#define FOR_COUNT(rows, statement)                                                                               \
    switch (rows) {                                                                                              \
    case 1: { enum { count = 1 }; statement; break; }                                                            \
    case 2: { enum { count = 2 }; statement; break; }                                                            \
    case 3: { enum { count = 3 }; statement; break; }                                                            \
    case 4: { enum { count = 4 }; statement; break; }                                                            \
    case 5: { enum { count = 5 }; statement; break; }                                                            \
    default: { enum { count = TILE }; statement; }                                                               \
    }

#define NAME(name) name##_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define LANES 8
#define HAS_DOT 0
#include "instruction_set.h"

#define NAME(name) name##_avx512
#define TARGET __attribute__((target("avx512f,avx512dq,avx512vl,avx512bw,avx2,fma,f16c")))
#define LANES 16
#define HAS_DOT 0
#include "instruction_set.h"

// This one multiplies pairs of bfloat16 without widening them, and is given nothing else.
#define NAME(name) name##_avx512_bf16
#define TARGET __attribute__((target("avx512bf16,avx512f,avx512dq,avx512vl,avx512bw,avx2,fma,f16c")))
#define LANES 16
#define HAS_DOT 1
#include "instruction_set.h"

InstructionSet best_instruction_set(void) {
#define HAS __builtin_cpu_supports
    // Every processor with AVX2 and FMA also has F16C.
    if (!HAS("avx2") || !HAS("fma")) return NONE;
    if (!HAS("avx512dq") || !HAS("avx512vl") || !HAS("avx512bw")) return AVX2;
    return HAS("avx512bf16") ? AVX512_BF16 : AVX512;
}

static void run_one(const Call *call, int rows, Thread thread, InstructionSet instructions) {
    const Linear *linear = call->kernel == LINEAR ? (const Linear *)call : NULL;
    bool is_all_bfloat16 = linear && call->type == BFLOAT16 && (!linear->weight || linear->weight->type != INT4);
    if (instructions == AVX512_BF16 && is_all_bfloat16) linear_avx512_bf16(linear, rows, thread);
    else (instructions == AVX2 ? run_avx2 : run_avx512)(call, rows, thread);
}

// Runs the calls in order, on their first rows. False means that there was no memory, and nothing ran.
bool run(const Call *const *calls, int call_count, int rows, int threads, InstructionSet instructions) {
    // The other kernels take about as long for a row as this many multiplications.
    int64_t products = (int64_t)call_count * rows * 4000, bytes = CACHE_LINE;
    for (int number = 0; number < call_count; number++)
        if (calls[number]->kernel == LINEAR) {
            const Linear *call = (const Linear *)calls[number];
            // Low-rank terms alone are counted at a usual rank.
            int64_t inputs = call->inputs, outputs = call->outputs;
            products += rows * (call->weight ? inputs * outputs : 16 * (inputs + outputs));
            if (scratch_bytes(call, rows, threads) > bytes) bytes = scratch_bytes(call, rows, threads);
        }
    char *memory = malloc(bytes + CACHE_LINE);
    if (!memory) return false;
    int next_piece = 0;
#pragma omp parallel num_threads(products < FEW_PRODUCTS ? 1 : threads)
    {
        Thread thread = {omp_get_thread_num(), omp_get_num_threads(), memory + -(uintptr_t)memory % CACHE_LINE,
                         &next_piece};
        for (int number = 0; number < call_count; number++) {
            if (number) {
#pragma omp barrier
            }
            run_one(calls[number], rows, thread, instructions);
        }
    }
    free(memory);
    return true;
}
