// Vectors of LANES floats, and their way from and to each type in memory.

#define Floats NAME(Floats)
#define Words NAME(Words)
#define Integers NAME(Integers)
#define Halves NAME(Halves)

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint32_t Words __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef int32_t Integers __attribute__((vector_size(4 * LANES), aligned(2), may_alias));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES), aligned(2), may_alias));

// Of each lane, `yes` where the comparison held and else `no`.
TARGET INLINE Floats NAME(select)(Integers held, Floats yes, Floats no) {
    return (Floats)(((Integers)yes & held) | ((Integers)no & ~held));
}

TARGET INLINE Floats NAME(widen)(Halves halves, Type type) {
#if LANES == 16
    if (type == FLOAT16) return _mm512_cvtph_ps((__m256i)halves);
    return (Floats)((Words)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#else
    if (type == FLOAT16) return _mm256_cvtph_ps((__m128i)halves);
    return (Floats)((Words)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#endif
}

// Rounds to the nearest, and a tie to even.
TARGET INLINE Halves NAME(narrow)(Floats values, Type type) {
    Words bits = (Words)values;
    // Rounding could carry a NaN's bits over into a zero's.
    Floats rounded = (Floats)(bits + 0x7fff + (bits >> 16 & 1));
    bits = (Words)NAME(select)(values == values, rounded, values) >> 16;
#if LANES == 16
    if (type == FLOAT16) return (Halves)_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    return (Halves)_mm512_cvtepi32_epi16((__m512i)bits);
#else
    if (type == FLOAT16) return (Halves)_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
    return (Halves)_mm_packus_epi32(_mm256_castsi256_si128((__m256i)bits), _mm256_extracti128_si256((__m256i)bits, 1));
#endif
}

// The values as that type would hold them.
TARGET INLINE Floats NAME(round)(Floats values, Type type) {
    return type == FLOAT32 ? values : NAME(widen)(NAME(narrow)(values, type), type);
}

TARGET INLINE Floats NAME(load)(const char *values, int64_t index, Type type) {
    const char *at = values + index * width_of(type);
    return type == FLOAT32 ? *(const Floats *)at : NAME(widen)(*(const Halves *)at, type);
}

TARGET INLINE void NAME(store)(char *values, int64_t index, Floats vector, Type type) {
    char *at = values + index * width_of(type);
    if (type == FLOAT32) *(Floats *)at = vector;
    else *(Halves *)at = NAME(narrow)(vector, type);
}

// As `load`, with zeros for the values from `stop` on, which it does not read.
TARGET INLINE Floats NAME(load_until)(const char *values, int64_t index, int64_t stop, Type type) {
    if (__builtin_expect(index + LANES <= stop, 1)) return NAME(load)(values, index, type);
    char padded[4 * LANES] = {0};
    memcpy(padded, values + index * width_of(type), (stop - index) * width_of(type));
    return NAME(load)(padded, 0, type);
}

TARGET INLINE void NAME(store_until)(char *values, int64_t index, int64_t stop, Floats vector, Type type) {
    if (__builtin_expect(index + LANES <= stop, 1)) {
        NAME(store)(values, index, vector, type);
        return;
    }
    char padded[4 * LANES];
    NAME(store)(padded, 0, vector, type);
    memcpy(values + index * width_of(type), padded, (stop - index) * width_of(type));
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

// sum + left * right. With AVX2 it stays in the register of `sum`: given the choice, the compiler moves a tile's
// sums between the sixteen registers, and then keeps some in memory.
TARGET INLINE Floats NAME(add_product)(Floats sum, Floats left, Floats right) {
#if LANES == 16
    return sum + left * right;
#else
    __asm__("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(left), "x"(right));
    return sum;
#endif
}

#if HAS_DOT
// Adds, in each lane, the products of two pairs of bfloat16.
TARGET INLINE Floats NAME(add_dot)(Floats sums, Words left, Words right) {
    return _mm512_dpbf16_ps(sums, (__m512bh)left, (__m512bh)right);
}
#endif
