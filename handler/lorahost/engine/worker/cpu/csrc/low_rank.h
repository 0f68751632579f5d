// The low-rank term of a Linear: hidden = x A^T for a block of rows, and then sums += hidden B for each tile.

// The rows of A whose sums with a tile's rows fill the registers.
#define RANKS (LANES / 4)
// A thread takes the products of this many rows with this many rows of A at a time.
#define PIECE_ROWS (4 * TILE)
#define PIECE_RANKS 16

// hidden[t][r] = x[t] . a[r], for up to RANKS rows of A. Past `ranks` the last row stands in.
TARGET INLINE void NAME(shrink_tile)(float *hidden, int64_t hidden_step, Rows x, int count, const char *a, int ranks,
                                     int inputs, Type type) {
    const char *own[RANKS];
    UNROLL for (int r = 0; r < RANKS; r++) own[r] = a + (int64_t)MIN(r, ranks - 1) * inputs * width_of(type);
    Floats sums[TILE][RANKS];
    UNROLL for (int t = 0; t < count; t++) UNROLL for (int r = 0; r < RANKS; r++) sums[t][r] = (Floats){0};
    int k = 0;
#if HAS_DOT
    for (; k + 2 * LANES <= inputs; k += 2 * LANES) {
        Words pairs[RANKS];
        UNROLL for (int r = 0; r < RANKS; r++) pairs[r] = *(const Words *)(own[r] + 2 * k);
        UNROLL for (int t = 0; t < count; t++)
            UNROLL for (int r = 0; r < RANKS; r++)
                sums[t][r] = NAME(add_dot)(sums[t][r], pairs[r], *(const Words *)(row_of(x, t) + 2 * k));
    }
#else
    for (; k + LANES <= inputs; k += LANES) {
        Floats weights[RANKS];
        UNROLL for (int r = 0; r < RANKS; r++) weights[r] = NAME(load)(own[r], k, type);
        // A's rows are too short for the processor to foresee. Those of the tile after the next are read here.
        if (count == 1) __builtin_prefetch(a + (2 * (int64_t)inputs + k) * RANKS * width_of(type));
        UNROLL for (int t = 0; t < count; t++) {
            Floats values = NAME(load)(row_of(x, t), k, type);
            UNROLL for (int r = 0; r < RANKS; r++) sums[t][r] += values * weights[r];
        }
    }
#endif
    UNROLL for (int t = 0; t < count; t++)
        UNROLL for (int r = 0; r < RANKS; r++) hidden[t * hidden_step + r] = NAME(sum)(sums[t][r]);
    for (; k < inputs; k += LANES)
        for (int t = 0; t < count; t++)
            for (int r = 0; r < MIN(ranks, RANKS); r++)
                hidden[t * hidden_step + r] += NAME(sum)(NAME(load_until)(row_of(x, t), k, inputs, type) *
                                                         NAME(load_until)(own[r], k, inputs, type));
}

TARGET INLINE void NAME(shrink_piece)(float *hidden, int64_t hidden_step, Rows x, int rows, const char *a, int ranks,
                                      int inputs, Type type) {
    for (int r = 0; r < ranks; r += RANKS)
        for (int row = 0; row < rows; row += TILE)
            FOR_COUNT(rows - row,
                      NAME(shrink_tile)(hidden + row * hidden_step + r, hidden_step, (Rows){row_of(x, row), x.step},
                                        count, a + (int64_t)r * inputs * width_of(type), ranks - r, inputs, type))
}

// Fills hidden [rows, projections, rank_step] for the rows from `first` on. Ranks differ between rows, so each
// thread takes the next piece when it is free.
TARGET INLINE void NAME(shrink)(const Linear *call, float *hidden, int first, int rows, Thread thread, Type type) {
    const Pool *pool = call->pool;
    const int32_t *slots = call->slots + first;
    int64_t step = pool->projections * rank_step(pool), a_row = (int64_t)call->inputs * width_of(type);
    int piece = 0, taken = thread.number;
    for (int row = 0, stop; row < rows; row = stop) {
        for (stop = row + 1; stop < MIN(rows, row + PIECE_ROWS) && slots[stop] == slots[row];) stop++;
        if (slots[row] < 0) continue;
        const char *a = pool->a + slots[row] * pool->a_step;
        for (int p = 0; p < pool->projections; p++) {
            int rank = pool->ranks[slots[row] * pool->projections + p];
            for (int r = 0; r < rank; r += PIECE_RANKS) {
                if (piece++ != taken) continue;
                NAME(shrink_piece)(hidden + row * step + p * rank_step(pool) + r, step,
                                   (Rows){row_of(call->x, first + row), call->x.step}, stop - row, a + r * a_row,
                                   MIN(PIECE_RANKS, rank - r), call->inputs, type);
                taken = thread.count + __atomic_fetch_add(thread.next_piece, 1, __ATOMIC_RELAXED);
            }
            a += rank * a_row;
        }
    }
}

// The vectors of outputs that the registers have room for, with that many rows.
INLINE int NAME(vectors_for)(int count) { return LANES == 16 || count == 2 ? 4 : count == 1 ? 8 : 2; }

// sums[t] += hidden[t] b, for a whole group of outputs.
TARGET INLINE void NAME(expand_group)(float (*sums)[GROUP], const float *hidden, int64_t hidden_step, int count,
                                      Rows b, int rank, Type type) {
    int vectors = NAME(vectors_for)(count);
    for (int column = 0; column < GROUP; column += vectors * LANES) {
        Floats own[TILE][8];
        UNROLL for (int t = 0; t < count; t++)
            UNROLL for (int v = 0; v < vectors; v++) own[t][v] = *(Floats *)&sums[t][column + v * LANES];
        for (int r = 0; r < rank; r++)
            UNROLL for (int v = 0; v < vectors; v++) {
                Floats weights = NAME(load)(row_of(b, r), column + v * LANES, type);
                UNROLL for (int t = 0; t < count; t++) own[t][v] += hidden[t * hidden_step + r] * weights;
            }
        UNROLL for (int t = 0; t < count; t++)
            UNROLL for (int v = 0; v < vectors; v++) *(Floats *)&sums[t][column + v * LANES] = own[t][v];
    }
}

// The same for one row and any outputs, where a projection starts or ends within a group.
TARGET INLINE void NAME(expand_part)(float *sums, const float *hidden, Rows b, int rank, int columns, Type type) {
    for (int column = 0; column < columns; column += LANES) {
        Floats own = NAME(load_until)((char *)sums, column, columns, FLOAT32);
        for (int r = 0; r < rank; r++) own += hidden[r] * NAME(load_until)(row_of(b, r), column, columns, type);
        NAME(store_until)((char *)sums, column, columns, own, FLOAT32);
    }
}

// Adds the low-rank terms of a tile's rows to their sums for the group of outputs from `column` on.
TARGET INLINE void NAME(expand)(const Pool *pool, float (*sums)[GROUP], const float *hidden, const int32_t *slots,
                                int rows, int column, Type type) {
    int64_t step = pool->projections * rank_step(pool);
    for (int row = 0, stop; row < rows; row = stop) {
        for (stop = row + 1; stop < rows && slots[stop] == slots[row];) stop++;
        if (slots[row] < 0) continue;
        const char *matrix = pool->b + slots[row] * pool->b_step;
        for (int p = 0, start = 0; p < pool->projections; start += pool->sizes[p++]) {
            int rank = pool->ranks[slots[row] * pool->projections + p], size = pool->sizes[p];
            int from = column > start ? column : start, columns = MIN(column + GROUP, start + size) - from;
            Rows b = {(char *)matrix + (int64_t)(from - start) * width_of(type), (int64_t)size * width_of(type)};
            const float *own = hidden + row * step + p * rank_step(pool);
            matrix += rank * b.step;
            if (!rank || columns <= 0) continue;
            // The next group's part of B. Its rows are too far apart for the processor to foresee.
            for (int r = 0; r < rank; r++)
                UNROLL for (int byte = 0; byte < GROUP * width_of(type); byte += CACHE_LINE)
                    __builtin_prefetch(row_of(b, r) + GROUP * width_of(type) + byte, 0, 2);
            if (columns == GROUP) FOR_COUNT(stop - row, NAME(expand_group)(sums + row, own, step, count, b, rank, type))
            else
                for (int t = row; t < stop; t++)
                    NAME(expand_part)(&sums[t][from - column], own + (t - row) * step, b, rank, columns, type);
        }
    }
}
