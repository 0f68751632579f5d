// The kernels that work on one row at a time. They round where vLLM's layers do in torch.

TARGET INLINE void NAME(rms_norm)(const RmsNorm *call, int row, Type type) {
    int size = call->size;
    for (int head = 0; head < call->heads; head++) {
        int64_t start = (int64_t)head * size * width_of(type);
        const char *x = row_of(call->x, row) + start;
        const char *residual = call->residual.values ? row_of(call->residual, row) + start : NULL;
#define SUM(i)                                                                                                   \
    (NAME(load_until)(x, i, size, type) + (residual ? NAME(load_until)(residual, i, size, type) : (Floats){0}))
        Floats squares = {0};
        for (int i = 0; i < size; i += LANES) {
            Floats sum = SUM(i);
            squares += sum * sum;
        }
        float scale = 1 / _mm_sqrt_ss(_mm_set_ss(NAME(sum)(squares) / size + call->epsilon))[0];
        for (int i = 0; i < size; i += LANES) {
            Floats sum = SUM(i), weight = NAME(load_until)(call->weight, i, size, type);
            if (residual) NAME(store_until)(row_of(call->sum, row) + start, i, size, sum, type);
            NAME(store_until)(row_of(call->y, row) + start, i, size, NAME(round)(sum * scale, type) * weight, type);
        }
    }
}

// e^x for x <= 0, to within a few units in the last place, and 0 below -87.
// x = n ln 2 + r, and e^r is its Taylor series.
TARGET INLINE Floats NAME(exp_of_negative)(Floats x) {
    // Adding this leaves the nearest whole number in a float's lowest bits.
    const float shift = 0x1.8p23f;
    Floats shifted = x * 1.44269504f + shift, n = shifted - shift;
    // ln 2 in two parts, of which the first is short enough for an exact product.
    Floats r = x - n * 0.693145752f - n * 1.42860682e-6f, series = (Floats){0} + 1;
    UNROLL for (int power = 7; power; power--) series = series * (r * (1.0f / power)) + 1;
    Floats two_to_n = (Floats)(((Words)shifted + 127) << 23);
    return NAME(select)(x < -87, (Floats){0}, series * two_to_n);
}

TARGET INLINE void NAME(silu_and_mul)(const SiluAndMul *call, int row, Type type) {
    const char *gates = row_of(call->x, row), *values = gates + (int64_t)call->size * width_of(type);
    for (int i = 0; i < call->size; i += LANES) {
        Floats gate = NAME(load_until)(gates, i, call->size, type);
        Floats small = NAME(exp_of_negative)((Floats)((Words)gate | 0x80000000));
        Floats silu = NAME(round)(NAME(select)(gate < 0, gate * small, gate) / (1 + small), type);
        NAME(store_until)(row_of(call->y, row), i, call->size, silu * NAME(load_until)(values, i, call->size, type), type);
    }
}

TARGET INLINE void NAME(rotary)(const Rotary *call, int row, Type type) {
    int half = call->half, half_bytes = half * width_of(type);
    const char *angles = call->angles + *(const int64_t *)row_of(call->positions, row) * 2 * half_bytes;
    for (int i = 0; i < half; i += LANES) {
        Floats cosine = NAME(load_until)(angles, i, half, type);
        Floats sine = NAME(load_until)(angles + half_bytes, i, half, type);
        for (int head = 0; head < call->heads; head++) {
            char *x = row_of(call->x, row) + (int64_t)head * call->size * width_of(type);
            Floats first = NAME(load_until)(x, i, half, type), second = NAME(load_until)(x + half_bytes, i, half, type);
            NAME(store_until)(x, i, half, first * cosine - second * sine, type);
            NAME(store_until)(x + half_bytes, i, half, second * cosine + first * sine, type);
        }
    }
}
