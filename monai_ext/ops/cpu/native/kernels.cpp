// The functions that library.py calls. operators.py has checked their arguments.
//
// Those that compute return 1 if they ran out of memory, and otherwise 0.

#include "direct.h"
#include "few_tiles.h"
#include "upsampling.h"

#define EXPORT extern "C" __attribute__((visibility("default"))) Index

template <class Body>
static Index guarded(Body body) {
    try {
        body();
        return 0;
    } catch (const std::bad_alloc&) {
        return 1;
    }
}

// 2 for AVX-512, 1 for AVX2, and 0 for neither. Only the portable library may be asked.
EXPORT processor_level() {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return __builtin_cpu_supports("avx512f") ? 2 : 1;
#endif
    return 0;
}

EXPORT use_openmp_in(Index process) { return openmp_process = process; }

EXPORT prepared_floats(Index inputs, Index outputs, Index taps, Index winograd) {
    return (winograd ? ALL_POINTS : taps) * inputs * round_up(outputs, LANES);
}

EXPORT prepare(const Weight* weight, Index winograd, float* prepared, Index threads) {
    threads =
        std::min(threads, ceil_div(prepared_floats(weight->inputs, weight->outputs, weight->taps, winograd), 1 << 17));
    return guarded([&] { (winograd ? Winograd::prepare : Direct::prepare)(*weight, prepared, threads); });
}

EXPORT convolve_scratch(const Convolution* c) {
    if (c->few_tiles) return FewTiles(*c).forward_scratch();
    return c->winograd ? Winograd(*c).scratch_floats() : Direct(*c).forward_scratch();
}

EXPORT convolve(const Convolution* c, float* prepared, float* scratch, double* moments) {
    return guarded([&] {
        c->winograd ? Winograd(*c).forward(prepared, scratch, moments) : Direct(*c).forward(prepared, scratch, moments);
    });
}

EXPORT convolve_few_tiles(const Convolution* c, const Weight* weight, float* scratch, double* moments) {
    return guarded([&] { FewTiles(*c).forward(*weight, scratch, moments); });
}

EXPORT weight_gradient_scratch(const Convolution* c) {
    if (c->few_tiles) return FewTiles(*c).backward_scratch();
    return c->winograd ? WinogradGradient(*c).scratch_floats() : Direct(*c).backward_scratch();
}

EXPORT weight_gradient(const Convolution* c, float* scratch, float* weight, double* bias) {
    return guarded([&] {
        if (c->few_tiles) return FewTiles(*c).backward(scratch, weight, bias);
        c->winograd ? WinogradGradient(*c).backward(scratch, weight, bias) : Direct(*c).backward(scratch, weight, bias);
    });
}

EXPORT upsampling_gradient(const Volume* fine, const Index* origin, const Volume* coarse, Upsampling upsampling,
                           Index threads) {
    return guarded([&] { upsample_backward(*fine, origin, *coarse, far_weight(upsampling), threads); });
}

EXPORT moments(const Volume* x, double* result, Index threads) {
    return guarded([&] { measure(*x, result, threads); });
}

EXPORT norm_sums(const NormGradient* gradient, double* result) {
    return guarded([&] { gradient->sum(result); });
}

EXPORT norm_backward(const NormGradient* gradient, const float* offset, const float* slope) {
    return guarded([&] { gradient->apply(offset, slope); });
}
