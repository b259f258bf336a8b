// The mixing of channels: products of small matrices, summed in registers.
#pragma once

#include "simd.h"

// ROWS × VECTORS sums stay in registers, beside one row of the right factor and one value of the left.
constexpr int ROWS = 6, VECTORS = REGISTERS / 8;
// Weights are stored in panels of this many output channels, each of them `[input channels, PANEL]`.
constexpr Index PANEL = VECTORS * LANES;

// out = left · right, or out += left · right. A pitch is the distance from one row of a matrix to the next.
template <bool TRANSPOSED>
struct Product {
    const float* left;  // [rows, depth], or [depth, rows] if it is TRANSPOSED
    Index left_pitch;
    const float* right;  // [depth, columns], and dense unless the left is TRANSPOSED
    Index right_pitch;
    float* out;  // [rows, columns]
    Index out_pitch;
    Index rows, depth, columns;  // The columns are whole vectors, and at most a PANEL.
    bool accumulate;
    // Memory that will be needed next. It is fetched line by line during this product, which hides the wait for it.
    const void* upcoming = right;
    Index upcoming_bytes = 0;

    void run() const {
        Index passes = ceil_div(rows, ROWS), pace = std::min(ceil_div(upcoming_bytes, passes * depth), CACHE_LINE);
        for (Index pass = 0, row = 0; pass < passes; pass++) {
            // The last two passes share their rows, because a pass with very few can't keep the processor busy.
            Index count = pass == passes - 2 ? (rows - row + 1) / 2 : std::min<Index>(ROWS, rows - row);
            choose<ROWS, VECTORS>(count, row, pass * depth * pace, pace);
            row += count;
        }
    }

private:
    template <int R, int V>
    INLINE void choose(Index count, Index row, Index fetched, Index pace) const {
        if constexpr (R > 1)
            if (count < R) return choose<R - 1, V>(count, row, fetched, pace);
        if constexpr (V > 1)
            if (columns < V * LANES) return choose<R, V - 1>(count, row, fetched, pace);
        multiply<R, V>(row, fetched, pace);
    }

    template <int R, int V>
    __attribute__((noinline)) void multiply(Index row, Index fetched, Index pace) const {
        Vector sums[R][V] = {};
        Index next_left = TRANSPOSED ? left_pitch : 1, next_right = TRANSPOSED ? right_pitch : V * LANES;
        const float *lefts[R], *rights = right;
        UNROLL for (int r = 0; r < R; r++) {
            lefts[r] = left + (row + r) * (TRANSPOSED ? 1 : left_pitch);
            if (!TRANSPOSED) asm("" : "+r"(lefts[r]));  // Or GCC makes up more offsets than it has registers for.
        }
        Index at = 0;
        auto step = [&]() __attribute__((always_inline)) {
            Vector factors[V];
            UNROLL for (int v = 0; v < V; v++)
                factors[v] = load(rights + v * LANES);
            UNROLL for (int r = 0; r < R; r++) {
                UNROLL for (int v = 0; v < V; v++)
                    sums[r][v] += lefts[r][at] * factors[v];
            }
            at += next_left, rights += next_right;
        };
        if (depth % 2) step();
        for (Index end = depth * next_left; at < end; fetched += 2 * pace) {
            prefetch(upcoming, fetched);
            step();
            prefetch(upcoming, fetched + pace);
            step();
        }
        float* to = out + row * out_pitch;
        Index pitch = out_pitch;
        bool add = accumulate;
        UNROLL for (int r = 0; r < R; r++, to += pitch) {
            UNROLL for (int v = 0; v < V; v++)
                store(to + v * LANES, add ? sums[r][v] + load(to + v * LANES) : sums[r][v]);
        }
    }
};
