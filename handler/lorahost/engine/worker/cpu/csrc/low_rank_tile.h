// The low-rank term of one tile, for the instruction set that low_rank.c has just described.

#define Floats NAME(Floats)
#define Bits NAME(Bits)
#define Block NAME(Block)
#define UNROLL _Pragma("GCC unroll 8")

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(2), may_alias));

// 2 * LANES consecutive values. Of bfloat16 they are the even and the odd ones, which takes no shuffle.
typedef struct {
    Floats first, second;
} Block;

TARGET INLINE Block NAME(load)(const char *values, int64_t index, bool is_bfloat16) {
    const char *at = values + index * width_of(is_bfloat16);
    if (!is_bfloat16) return (Block){((const Floats *)at)[0], ((const Floats *)at)[1]};
    Bits pairs = *(const Bits *)at;
    return (Block){(Floats)(pairs << 16), (Floats)(pairs & 0xffff0000)};
}

TARGET INLINE void NAME(store)(char *values, int64_t index, Block block, bool is_bfloat16) {
    char *at = values + index * width_of(is_bfloat16);
    if (is_bfloat16) *(Bits *)at = ROUNDED((Bits)block.first) >> 16 | (ROUNDED((Bits)block.second) & 0xffff0000);
    else ((Floats *)at)[0] = block.first, ((Floats *)at)[1] = block.second;
}

TARGET INLINE float NAME(sum)(Floats values) {
    typedef float Four __attribute__((vector_size(16)));
    union {
        Floats whole;
        Four parts[LANES / 4];
    } split = {values};
    Four four = split.parts[0];
    UNROLL for (int part = 1; part < LANES / 4; part++) four += split.parts[part];
    four += (Four){four[2], four[3], four[0], four[1]};
    return four[0] + four[1];
}

// hidden[t][r] = x[t] . a[r]
TARGET INLINE void NAME(shrink)(float hidden[][MAX_RANK + RANKS], Rows rows, int count, const char *a, int rank,
                                int inputs, bool is_bfloat16) {
    int whole = inputs - inputs % (2 * LANES);
    for (int start = 0; start < rank; start += RANKS) {
        // Past the rank, the last row stands in, and its sums are never read.
        const char *own[RANKS];
        UNROLL for (int r = 0; r < RANKS; r++)
            own[r] = a + (int64_t)(start + r < rank ? start + r : rank - 1) * inputs * width_of(is_bfloat16);
        Floats sums[TILE][RANKS] = {0};
        for (int k = 0; k < whole; k += 2 * LANES) {
            Block weights[RANKS];
            UNROLL for (int r = 0; r < RANKS; r++) weights[r] = NAME(load)(own[r], k, is_bfloat16);
            UNROLL for (int t = 0; t < count; t++) {
                Block x = NAME(load)(rows.x + t * rows.x_step, k, is_bfloat16);
                UNROLL for (int r = 0; r < RANKS; r++) sums[t][r] += x.first * weights[r].first;
                UNROLL for (int r = 0; r < RANKS; r++) sums[t][r] += x.second * weights[r].second;
            }
        }
        UNROLL for (int t = 0; t < count; t++)
            UNROLL for (int r = 0; r < RANKS; r++) hidden[t][start + r] = NAME(sum)(sums[t][r]);
        for (int k = whole; k < inputs; k++)
            for (int t = 0; t < count; t++)
                for (int r = 0; r < RANKS; r++)
                    hidden[t][start + r] +=
                        load_one(rows.x + t * rows.x_step, k, is_bfloat16) * load_one(own[r], k, is_bfloat16);
    }
}

// y[t] += hidden[t] b, for some blocks of columns from `column` on.
TARGET INLINE void NAME(expand_blocks)(float hidden[][MAX_RANK + RANKS], Rows rows, int count, const char *b,
                                       int rank, int size, int column, int blocks, bool is_bfloat16) {
    Block sums[TILE][BLOCKS];
    UNROLL for (int t = 0; t < count; t++)
        UNROLL for (int j = 0; j < blocks; j++)
            sums[t][j] = NAME(load)(rows.y + t * rows.y_step, column + j * 2 * LANES, is_bfloat16);
    for (int r = 0; r < rank; r++)
        UNROLL for (int j = 0; j < blocks; j++) {
            Block weights = NAME(load)(b, (int64_t)r * size + column + j * 2 * LANES, is_bfloat16);
            UNROLL for (int t = 0; t < count; t++) {
                sums[t][j].first += hidden[t][r] * weights.first;
                sums[t][j].second += hidden[t][r] * weights.second;
            }
        }
    UNROLL for (int t = 0; t < count; t++)
        UNROLL for (int j = 0; j < blocks; j++)
            NAME(store)(rows.y + t * rows.y_step, column + j * 2 * LANES, sums[t][j], is_bfloat16);
}

TARGET INLINE void NAME(expand)(float hidden[][MAX_RANK + RANKS], Rows rows, int count, const char *b, int rank,
                                int size, bool is_bfloat16) {
    int column = 0;
    for (; column + BLOCKS * 2 * LANES <= size; column += BLOCKS * 2 * LANES)
        NAME(expand_blocks)(hidden, rows, count, b, rank, size, column, BLOCKS, is_bfloat16);
    for (; column + 2 * LANES <= size; column += 2 * LANES)
        NAME(expand_blocks)(hidden, rows, count, b, rank, size, column, 1, is_bfloat16);
    for (; column < size; column++)
        for (int t = 0; t < count; t++) {
            char *y = rows.y + t * rows.y_step;
            float sum = load_one(y, column, is_bfloat16);
            for (int r = 0; r < rank; r++)
                sum += hidden[t][r] * load_one(b, (int64_t)r * size + column, is_bfloat16);
            store_one(y, column, sum, is_bfloat16);
        }
}

TARGET INLINE void NAME(add_rows)(Rows rows, int count, const Pool *pool, int slot, bool is_bfloat16) {
    float hidden[TILE][MAX_RANK + RANKS];
    const char *a = pool->a + slot * pool->a_step, *b = pool->b + slot * pool->b_step;
    int64_t width = width_of(is_bfloat16);
    for (int p = 0; p < pool->projections; p++) {
        int rank = pool->ranks[slot * pool->projections + p], size = pool->sizes[p];
        if (rank) {
            NAME(shrink)(hidden, rows, count, a, rank, pool->inputs, is_bfloat16);
            NAME(expand)(hidden, rows, count, b, rank, size, is_bfloat16);
        }
        a += width * rank * pool->inputs, b += width * rank * size, rows.y += width * size;
    }
}

// Each call has a constant count and type, for which the compiler keeps all sums in registers.
TARGET static void NAME(add_tile)(Rows rows, const Pool *pool, int slot) {
    if (rows.count == TILE) {
        if (pool->is_bfloat16) NAME(add_rows)(rows, TILE, pool, slot, true);
        else NAME(add_rows)(rows, TILE, pool, slot, false);
        return;
    }
    for (int t = 0; t < rows.count; t++, rows.y += rows.y_step, rows.x += rows.x_step)
        if (pool->is_bfloat16) NAME(add_rows)(rows, 1, pool, slot, true);
        else NAME(add_rows)(rows, 1, pool, slot, false);
}

#undef NAME
#undef TARGET
#undef LANES
#undef RANKS
#undef BLOCKS
