// The transforms of Winograd's convolution F(4, 3) along one axis (Lavin and Gray, 2016).
//
// Four outputs of a filter g with three taps on six inputs d are Aᵀ((G g) ⊙ (Bᵀ d)). The six factors are the values of
// polynomials at the points 0, ±P, ±Q and infinity. The textbook's ±1 and ±2 round much worse than these.
#pragma once

#include "simd.h"

constexpr Index TILE = 4, POINTS = 6;
constexpr float P = 0.625f, Q = 1.5f, P2 = P * P, Q2 = Q * Q;

// G, which also holds the divisors of Bᵀ.
constexpr float AT_0 = 1 / (P2 * Q2), AT_P = 1 / (2 * P2 * (P2 - Q2)), AT_Q = 1 / (2 * Q2 * (Q2 - P2));
constexpr float FILTER[POINTS][3] = {
    {AT_0, 0, 0},
    {AT_P, AT_P * P, AT_P * P2},
    {AT_P, AT_P * -P, AT_P * P2},
    {AT_Q, AT_Q * Q, AT_Q * Q2},
    {AT_Q, AT_Q * -Q, AT_Q * Q2},
    {0, 0, 1},
};

// Bᵀ: from a tile's inputs to the points.
struct FromInputs {
    static constexpr Index SIZE = 6;

    static INLINE void apply(const Vector* d, Vector* m) {
        Vector even_p = d[4] - Q2 * d[2], odd_p = d[3] - Q2 * d[1], even_q = d[4] - P2 * d[2], odd_q = d[3] - P2 * d[1];
        m[0] = d[4] - (P2 + Q2) * d[2] + (P2 * Q2) * d[0];
        m[1] = even_p + P * odd_p;
        m[2] = even_p - P * odd_p;
        m[3] = even_q + Q * odd_q;
        m[4] = even_q - Q * odd_q;
        m[5] = d[5] - (P2 + Q2) * d[3] + (P2 * Q2) * d[1];
    }
};

// A: from the gradient of a tile's outputs to the points.
struct FromGradients {
    static constexpr Index SIZE = 4;

    static INLINE void apply(const Vector* g, Vector* m) {
        Vector even_p = g[0] + P2 * g[2], odd_p = g[1] + P2 * g[3], even_q = g[0] + Q2 * g[2], odd_q = g[1] + Q2 * g[3];
        m[0] = g[0];
        m[1] = even_p + P * odd_p;
        m[2] = even_p - P * odd_p;
        m[3] = even_q + Q * odd_q;
        m[4] = even_q - Q * odd_q;
        m[5] = g[3];
    }
};

// Aᵀ: from the points to a tile's outputs.
INLINE void to_outputs(const Vector* m, Vector* y) {
    Vector even_p = m[1] + m[2], odd_p = m[1] - m[2], even_q = m[3] + m[4], odd_q = m[3] - m[4];
    y[0] = m[0] + even_p + even_q;
    y[1] = P * odd_p + Q * odd_q;
    y[2] = P2 * even_p + Q2 * even_q;
    y[3] = m[5] + (P2 * P) * odd_p + (Q2 * Q) * odd_q;
}
