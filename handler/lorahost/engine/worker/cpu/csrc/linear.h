// A linear layer. A tile of rows and a group of outputs get the weight's product, their low-rank terms and the
// bias in one pass, and are rounded once.

// A group's panels, and where to prefetch the next group's from.
typedef struct {
    const char *panels, *scales, *ahead;
    int64_t panel_bytes, scale_bytes;
    // The bytes that `ahead` moves on for each cache line read. The tiles of a block share the prefetching,
    // so that memory is busy during them all.
    int ahead_step, inputs, scaled_inputs;
} NAME(Group);

TARGET INLINE NAME(Group) NAME(group_at)(const Linear *call, int column, int tile, int tiles) {
    Weight weight = *call->weight;
    int64_t panel = column / PANEL, bytes = weight.panel_bytes, scale_bytes = 0;
    if (weight.scales) scale_bytes = call->inputs / weight.scaled_inputs * 2 * PANEL * width_of(call->call.type);
    const char *panels = weight.panels + panel * bytes;
    return (NAME(Group)){.panels = panels,
                         .scales = weight.scales + panel * scale_bytes,
                         .ahead = panels + GROUP / PANEL * bytes + bytes * tile / tiles,
                         .panel_bytes = bytes,
                         .scale_bytes = scale_bytes,
                         .ahead_step = PARTS(CACHE_LINE, tiles),
                         .inputs = call->inputs,
                         .scaled_inputs = weight.scaled_inputs};
}

// A 4-bit level stands for level * factor + offset.
typedef struct {
    Floats factor, offset;
} NAME(Scale);

// For the vector of outputs from `column` on, and for that run of scaled_inputs inputs.
TARGET INLINE NAME(Scale) NAME(load_scale)(const NAME(Group) * group, int column, int run, Type type) {
    const char *scales = group->scales + column / PANEL * group->scale_bytes;
    int index = run * 2 * PANEL + column % PANEL;
    Floats factor = NAME(load)(scales, index, type);
    return (NAME(Scale)){factor, -factor * NAME(load)(scales, index + PANEL, type)};
}

TARGET INLINE Floats NAME(dequantise)(Words words, int place, NAME(Scale) scale) {
    return __builtin_convertvector((Integers)(words >> 4 * place & 15), Floats) * scale.factor + scale.offset;
}

// Writes a group of INT4 as one of FLOAT32.
TARGET INLINE void NAME(unpack)(char *to, const NAME(Group) * group, Type type) {
    for (int column = 0; column < GROUP; column += LANES) {
        const char *from = group->panels + column / PANEL * group->panel_bytes + column % PANEL * 4;
        char *line = to + (int64_t)column / PANEL * group->inputs * CACHE_LINE + column % PANEL * 4;
        for (int run = 0; run < group->inputs / group->scaled_inputs; run++) {
            NAME(Scale) scale = NAME(load_scale)(group, column, run, type);
            for (int k = 0; k < group->scaled_inputs; k += 8, from += CACHE_LINE)
                UNROLL for (int j = 0; j < 8; j++, line += CACHE_LINE)
                    *(Floats *)line = NAME(dequantise)(*(const Words *)from, j, scale);
        }
    }
}

#define EACH_VECTOR UNROLL for (int v = 0; v < vectors; v++)
#define EACH_ROW UNROLL for (int t = 0; t < count; t++)
// The panel of vector v, and where that vector starts among the panel's outputs.
#define PANEL_OF(v) ((v)*LANES / PANEL)
#define PLACE_OF(v) ((v)*LANES % PANEL)

// sums[t] = x[t] W^T, for as many of the group's outputs from `column` on as the registers hold.
TARGET INLINE void NAME(multiply_part)(float (*sums)[GROUP], Rows x, int count, NAME(Group) group, int column,
                                       Type weight_type, Type type) {
    const char *line = group.panels + column / PANEL * group.panel_bytes;
    const char *ahead = group.ahead + column / PANEL * group.panel_bytes;
    int vectors = NAME(vectors_for)(count);
    Floats own[TILE][8];
#if !HAS_DOT
    NAME(Scale) scales[8] = {0};
    int scaled = 0;
#endif
    EACH_ROW EACH_VECTOR own[t][v] = (Floats){0};
    int64_t in_line = weight_type == INT4 ? 8 : weight_type == FLOAT32 ? 1 : 2;
    for (int64_t k = 0; k < group.inputs; k += in_line, line += CACHE_LINE, ahead += group.ahead_step) {
        EACH_VECTOR if (!PLACE_OF(v)) __builtin_prefetch(ahead + PANEL_OF(v) * group.panel_bytes, 0, 2);
#define WORDS(v) (*(const Words *)(line + PANEL_OF(v) * group.panel_bytes + 4 * PLACE_OF(v)))
#if HAS_DOT
        Words pairs[8];
        EACH_VECTOR pairs[v] = WORDS(v);
        EACH_ROW {
            Words values = (Words){0} + *(const uint32_t *)(row_of(x, t) + 2 * k);
            EACH_VECTOR own[t][v] = NAME(add_dot)(own[t][v], pairs[v], values);
        }
#else
        if (weight_type == INT4 && k == scaled * group.scaled_inputs) {
            EACH_VECTOR scales[v] = NAME(load_scale)(&group, column + v * LANES, scaled, type);
            scaled++;
        }
        UNROLL for (int j = 0; j < in_line; j++) {
            Floats weights[8];
            EACH_VECTOR {
                if (weight_type == INT4) weights[v] = NAME(dequantise)(WORDS(v), j, scales[v]);
                else if (weight_type == BFLOAT16)
                    weights[v] = j ? (Floats)(WORDS(v) & 0xffff0000) : (Floats)(WORDS(v) << 16);
                else weights[v] = NAME(load)(line + PANEL_OF(v) * group.panel_bytes, j * PANEL + PLACE_OF(v), type);
            }
            EACH_ROW {
                Floats value = ((const float *)row_of(x, t))[k + j] - (Floats){0};
                EACH_VECTOR own[t][v] = NAME(add_product)(own[t][v], value, weights[v]);
            }
            // Without this the compiler widens the next input's weights early, and runs out of registers.
            __asm__ volatile("" ::: "memory");
        }
#endif
    }
    EACH_ROW EACH_VECTOR *(Floats *)&sums[t][column + v * LANES] = own[t][v];
}

TARGET INLINE void NAME(multiply_as)(float (*sums)[GROUP], Rows x, int rows, NAME(Group) group, Type weight_type,
                                     Type type) {
    FOR_COUNT(rows, for (int column = 0; column < GROUP; column += NAME(vectors_for)(count) * LANES)
                        NAME(multiply_part)(sums, x, count, group, column, weight_type, type))
}

// Not inlined, so that its loops have every register.
TARGET static __attribute__((noinline)) void NAME(multiply)(float (*sums)[GROUP], Rows x, int rows,
                                                            const NAME(Group) * group, Type weight_type, Type type) {
    if (HAS_DOT || weight_type == BFLOAT16) NAME(multiply_as)(sums, x, rows, *group, BFLOAT16, BFLOAT16);
    else if (weight_type == FLOAT32) NAME(multiply_as)(sums, x, rows, *group, FLOAT32, FLOAT32);
    else if (weight_type == FLOAT16) NAME(multiply_as)(sums, x, rows, *group, FLOAT16, FLOAT16);
    else NAME(multiply_as)(sums, x, rows, *group, INT4, type);
}

// Copies a row of x as `multiply` reads it, with zeros after its end: as floats, or as it is with HAS_DOT.
TARGET INLINE void NAME(copy_inputs)(char *to, const char *x, int inputs, Type type) {
#if HAS_DOT
    memcpy(to, x, 2 * inputs);
    memset(to + 2 * inputs, 0, 2);
#else
    for (int k = 0; k < inputs; k += LANES) NAME(store)(to, k, NAME(load_until)(x, k, inputs, type), FLOAT32);
#endif
}

// This thread's share of a block's tiles and groups. It has whole groups but for its first and last, and so
// reads its own part of the weight, in order.
TARGET INLINE void NAME(write_outputs)(const Linear *call, Rows inputs, const float *hidden, char *unpacked,
                                       int first, int rows, Thread thread, Type type) {
    const Weight *weight = call->weight;
    int tiles = PARTS(rows, TILE), items = PARTS(call->outputs, GROUP) * tiles;
    int start = share_start(items, thread.number, thread.count);
    int stop = share_start(items, thread.number + 1, thread.count);
    for (int item = start; item < stop; item++) {
        int tile = item % tiles, column = item / tiles * GROUP, columns = MIN(GROUP, call->outputs - column);
        int row = share_start(rows, tile, tiles), count = share_start(rows, tile + 1, tiles) - row;
        Rows y = {row_of(call->y, first + row) + (int64_t)column * width_of(type), call->y.step};
        float sums[TILE][GROUP] __attribute__((aligned(CACHE_LINE)));
        if (weight) {
            NAME(Group) group = NAME(group_at)(call, column, tile, tiles);
            bool is_unpacked = unpacks(call, rows);
            if (is_unpacked) {
                if (item == start || !tile) NAME(unpack)(unpacked, &group, type);
                group.panels = group.ahead = unpacked, group.panel_bytes = (int64_t)call->inputs * CACHE_LINE;
            }
            NAME(multiply)(sums, (Rows){row_of(inputs, row), inputs.step}, count, &group,
                           is_unpacked ? FLOAT32 : weight->type, type);
        } else
            for (int t = 0; t < count; t++)
                for (int c = 0; c < columns; c += LANES)
                    *(Floats *)&sums[t][c] = NAME(load_until)(row_of(y, t), c, columns, type);
        if (call->pool)
            NAME(expand)(call->pool, sums, hidden + (int64_t)row * call->pool->projections * rank_step(call->pool),
                         call->slots + first + row, count, column, type);
        for (int c = 0; c < columns; c += LANES) {
            Floats bias = call->bias ? NAME(load_until)(call->bias, column + c, call->outputs, type) : (Floats){0};
            for (int t = 0; t < count; t++)
                NAME(store_until)(row_of(y, t), c, columns, *(Floats *)&sums[t][c] + bias, type);
        }
    }
}

TARGET INLINE void NAME(linear_of)(const Linear *call, int all_rows, Thread thread, Type type) {
    Rows inputs = {thread.scratch, input_step(call)};
    float *hidden = (float *)row_of(inputs, MIN(all_rows, BLOCK));
    char *unpacked = thread.scratch + scratch_bytes(call, all_rows, thread.number);
    int blocks = PARTS(all_rows, BLOCK);
    for (int block = 0; block < blocks; block++) {
        int first = share_start(all_rows, block, blocks), rows = share_start(all_rows, block + 1, blocks) - first;
        if (block) {
#pragma omp barrier
        }
        int stop = call->weight ? share_start(rows, thread.number + 1, thread.count) : 0;
        for (int row = share_start(rows, thread.number, thread.count); row < stop; row++)
            NAME(copy_inputs)(row_of(inputs, row), row_of(call->x, first + row), call->inputs, type);
        if (call->pool) NAME(shrink)(call, hidden, first, rows, thread, type);
#pragma omp barrier
        if (!thread.number) *thread.next_piece = 0;
        NAME(write_outputs)(call, inputs, hidden, unpacked, first, rows, thread, type);
    }
}

TARGET static void NAME(linear)(const Linear *call, int rows, Thread thread) {
    FOR_TYPE(HAS_DOT ? BFLOAT16 : call->call.type, NAME(linear_of), call, rows, thread);
}
