// What kernels.py passes to the kernels. Each structure has its twin there.

#include <stdint.h>

typedef enum { FLOAT32, BFLOAT16, FLOAT16, INT4 } Type;
typedef enum { LINEAR, RMS_NORM, SILU_AND_MUL, ROTARY } Kernel;
typedef enum { NONE, AVX2, AVX512, AVX512_BF16 } InstructionSet;

// A row for each token, with the bytes from one row to the next.
typedef struct {
    char *values;
    int64_t step;
} Rows;

// The outputs in a panel, and those in the four panels that a thread works on at once.
#define PANEL 16
#define GROUP 64

// A weight [outputs, inputs], padded with zeros to whole groups. A panel lists, input by input, the values
// of its outputs. For two types, a 32-bit word holds one output's values for consecutive inputs: two of BFLOAT16,
// or eight of INT4, the first in the lowest bits.
typedef struct {
    const char *panels;
    // For INT4, [panels, inputs / scaled_inputs, 2, PANEL] in the call's type: a scale and a zero point.
    const char *scales;
    int64_t panel_bytes;
    int32_t type, scaled_inputs;
} Weight;

// A LoRAPool. Each slot has its projections' A [rank, inputs] one after another, and so their B [rank, size].
typedef struct {
    const char *a, *b;
    // The bytes from one slot to the next.
    int64_t a_step, b_step;
    // [slots, projections] and [projections]
    const int32_t *ranks, *sizes;
    int32_t projections, max_rank;
} Pool;

// The start of every call. All its values but the weight's are of this type.
typedef struct {
    int32_t kernel, type;
} Call;

// y = x W^T + bias + (x A^T) B, with the A and B of each row's slot. The base's slot is -1.
// Weight, bias and pool may each be null. Without a weight, the terms are added to what y holds.
typedef struct {
    Call call;
    Rows y, x;
    const Weight *weight;
    const char *bias;
    const Pool *pool;
    const int32_t *slots;
    int32_t inputs, outputs;
} Linear;

// sum = x + residual, and y = weight * sum / sqrt(mean(sum^2) + epsilon), for each head of a row.
// Without a residual, `sum` is not written.
typedef struct {
    Call call;
    Rows y, x, sum, residual;
    const char *weight;
    int32_t heads, size;
    float epsilon;
} RmsNorm;

// y = silu(x[:size]) * x[size:]
typedef struct {
    Call call;
    Rows y, x;
    int32_t size;
} SiluAndMul;

// In each head of x, turns values i and half + i by the row's angle i, in place.
typedef struct {
    Call call;
    // A position is an int64, and names a row of `angles`: `half` cosines, then as many sines.
    Rows x, positions;
    const char *angles;
    int32_t heads, size, half;
} Rotary;
