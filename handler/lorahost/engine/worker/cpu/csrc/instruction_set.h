// All kernels, for the instruction set that kernels.c has just described.

#include "vectors.h"

#include "low_rank.h"

#include "linear.h"

#if !HAS_DOT
#include "row_kernels.h"

TARGET static void NAME(run)(const Call *call, int rows, Thread thread) {
    if (call->kernel == LINEAR) {
        NAME(linear)((const Linear *)call, rows, thread);
        return;
    }
    int stop = share_start(rows, thread.number + 1, thread.count);
    for (int row = share_start(rows, thread.number, thread.count); row < stop; row++)
        if (call->kernel == RMS_NORM) FOR_TYPE(call->type, NAME(rms_norm), (const RmsNorm *)call, row);
        else if (call->kernel == ROTARY) FOR_TYPE(call->type, NAME(rotary), (const Rotary *)call, row);
        else FOR_TYPE(call->type, NAME(silu_and_mul), (const SiluAndMul *)call, row);
}
#endif

#undef NAME
#undef TARGET
#undef LANES
#undef HAS_DOT
