// The mixing of channels: products of small matrices, summed in registers.
#pragma once

#include "simd.h"

// ROWS × VECTORS sums stay in registers, beside one row of the right factor and a value of the left.
constexpr int VECTORS = REGISTERS / 8;
#ifdef __aarch64__
constexpr int ROWS = 5;  // There, compilers load all the values of the left at once.
#else
constexpr int ROWS = 6;
#endif
// Weights are stored in panels of this many output channels, each of them `[input channels, PANEL]`.
constexpr Index PANEL = VECTORS * LANES;

struct Matrix {
    float* data;
    Index pitch;  // The floats from one row to the next.
};

// Memory that will be needed next. It is fetched line by line during a product, which hides the wait for it.
struct Upcoming {
    const float* data;
    Index floats;
};

// out = left · right, or out += left · right.
template <bool TRANSPOSED>
struct Product {
    Matrix left;                 // [rows, depth], or [depth, rows] if it is TRANSPOSED
    Matrix right;                // [depth, columns], and dense unless the left is TRANSPOSED
    Matrix out;                  // [rows, columns]
    Index rows, depth, columns;  // The columns are whole vectors, and at most a PANEL.
    bool accumulate;
    Upcoming upcoming{right.data, 0};

    void run() const {
        if (!TRANSPOSED && !accumulate && depth == LANES && columns == LANES) return multiply_by_square();
        Index passes = ceil_div(rows, ROWS), pace = std::min(ceil_div(upcoming.floats * 4, passes * depth), CACHE_LINE);
        for (Index pass = 0, row = 0; pass < passes; pass++) {
            // The last two passes share their rows, because a pass with very few can't keep the processor busy.
            Index count = pass == passes - 2 ? (rows - row + 1) / 2 : std::min<Index>(ROWS, rows - row);
            choose<ROWS, VECTORS>(count, row, pass * depth * pace, pace);
            row += count;
        }
    }

private:
    // The whole right factor stays in registers. Its few rows would not pay for setting up a pass.
    void multiply_by_square() const {
        Vector factors[LANES];
        for (Index i = 0; i < LANES; i++) factors[i] = load(right.data + i * LANES);
        const float* from = left.data;
        float* to = out.data;
        Index count = rows, next_from = left.pitch, next_to = out.pitch;
        for (Index row = 0; row < count; row++, from += next_from, to += next_to) {
            Vector even = from[0] * factors[0], odd = from[1] * factors[1];
            UNROLL for (Index i = 2; i < LANES; i += 2)
                even += from[i] * factors[i], odd += from[i + 1] * factors[i + 1];
            store(to, even + odd);
        }
    }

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
        Index next_left = TRANSPOSED ? left.pitch : 1, next_right = TRANSPOSED ? right.pitch : V * LANES;
        Index next_row = TRANSPOSED ? 1 : left.pitch, offsets[R];
        UNROLL for (int r = 0; r < R; r++) {
            offsets[r] = r * next_row;
            if (r && !TRANSPOSED) asm("" : "+r"(offsets[r]));  // Or GCC makes up more than it has registers for.
        }
        const float *lefts = left.data + row * next_row, *rights = right.data, *end = rights + depth * next_right;
        auto step = [&]() __attribute__((always_inline)) {
            Vector factors[V];
            UNROLL for (int v = 0; v < V; v++)
                factors[v] = load(rights + v * LANES);
            UNROLL for (int r = 0; r < R; r++) {
                UNROLL for (int v = 0; v < V; v++)
                    sums[r][v] += lefts[offsets[r]] * factors[v];
            }
            lefts += next_left, rights += next_right;
        };
        if (depth % 2) step();
        for (; rights != end; fetched += 2 * pace) {
            prefetch(upcoming.data, fetched);
            step();
            if (PANEL * 4 > CACHE_LINE) prefetch(upcoming.data, fetched + pace);
            step();
        }
        float* to = out.data + row * out.pitch;
        Index pitch = out.pitch;
        bool add = accumulate;
        UNROLL for (int r = 0; r < R; r++, to += pitch) {
            UNROLL for (int v = 0; v < V; v++)
                store(to + v * LANES, add ? sums[r][v] + load(to + v * LANES) : sums[r][v]);
        }
    }
};
