// Vectors of floats, and the arithmetic on single values. Functions with a type V work on a vector and on one float.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")

using Index = int64_t;

#if defined(__AVX512F__)
constexpr Index LANES = 16, REGISTERS = 32;
#elif defined(__AVX2__)
constexpr Index LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr Index LANES = 4, REGISTERS = 32;
#else
constexpr Index LANES = 4, REGISTERS = 16;
#endif
constexpr Index CACHE_LINE = 64;

typedef float Vector __attribute__((vector_size(LANES * 4)));
typedef uint32_t VectorBits __attribute__((vector_size(LANES * 4)));
typedef uint16_t VectorHalves __attribute__((vector_size(LANES * 2)));
template <class V>
using Bits = std::conditional_t<sizeof(V) == sizeof(float), uint32_t, VectorBits>;

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

struct Range {
    Index begin, end;
    Index size() const { return end - begin; }
    // One of `count` even parts, which are cut at multiples of `unit`.
    Range part(Index index, Index count, Index unit = 1) const {
        Index units = ceil_div(size(), unit);
        return {begin + units * index / count * unit, std::min(end, begin + units * (index + 1) / count * unit)};
    }
};

template <class V = Vector>
INLINE V load(const void* from) {
    V value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class V>
INLINE void store(void* to, V value) {
    std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To bit_cast(From value) {
    return load<To>(&value);
}

// The lanes of the lower or the upper halves of two vectors, in turns.
template <int UPPER, int... I>
INLINE Vector interleave(Vector a, Vector b, std::integer_sequence<int, I...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (I / 2 + I % 2 * LANES + UPPER * LANES / 2)...);
#else
    return __builtin_shuffle(a, b, VectorBits{uint32_t(I / 2 + I % 2 * LANES + UPPER * LANES / 2)...});
#endif
}

// Swap the rows and the columns of a square.
INLINE void transpose(Vector (&rows)[LANES]) {
    constexpr std::make_integer_sequence<int, LANES> lanes;
    UNROLL for (Index round = 1; round < LANES; round *= 2) {
        Vector mixed[LANES];
        UNROLL for (Index i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = interleave<0>(rows[i], rows[i + LANES / 2], lanes);
            mixed[2 * i + 1] = interleave<1>(rows[i], rows[i + LANES / 2], lanes);
        }
        UNROLL for (Index i = 0; i < LANES / 2; i++) rows[2 * i] = mixed[2 * i], rows[2 * i + 1] = mixed[2 * i + 1];
    }
}

// Start to bring a line into the second-level cache. The address need not be valid.
INLINE void prefetch(const void* base, Index bytes) {
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + bytes), 0, 2);
}

// Call `body(zero, channel)` with a Vector for as many channels as fill one, and with a float for each of the rest.
template <class Body>
INLINE void for_channels(Index count, Body body) {
    Index channel = 0;
    for (; channel + LANES <= count; channel += LANES) body(Vector{}, channel);
    for (; channel < count; channel++) body(0.0f, channel);
}

// The same with `body(zeros, channel)`, where `zeros` is an array: of four vectors or two, while channels fill them.
template <class Body>
INLINE void for_channel_batches(Index count, Body body) {
    Index first = 0;
    for (; first + 4 * LANES <= count; first += 4 * LANES) body(std::array<Vector, 4>{}, first);
    for (; first + 2 * LANES <= count; first += 2 * LANES) body(std::array<Vector, 2>{}, first);
    for_channels(count - first, [&](auto zero, Index channel) { body(std::array{zero}, first + channel); });
}

template <class V>
INLINE void add_to(double* totals, V value) {
    float lanes[sizeof(V) / sizeof(float)];
    store(lanes, value);
    for (float lane : lanes) *totals++ += lane;
}

// 1 + exp(-x) for each x, to a relative error of about 2e-7. Each step has to wait for the one before, so it pays to
// work on several values in turns.
template <class V, size_t N>
INLINE std::array<V, N> inverse_sigmoid(const std::array<V, N>& x) {
    constexpr float LOG2_E = 1.44269504f, ROUNDER = 12582912.0f + 127;
    constexpr float LOWEST = -89, HIGHEST = 60;  // At these, the result is infinity and 1.
    constexpr float POWER_OF_TWO[] = {0.00132647269f, 0.00967151266f, 0.0555073374f, 0.240222421f, 0.693146978f, 1};
    std::array<V, N> rounded, fraction, result;
    UNROLL for (size_t i = 0; i < N; i++) {
        V clamped = x[i] > LOWEST ? x[i] : V{} + LOWEST;
        clamped = clamped < HIGHEST ? clamped : V{} + HIGHEST;
        rounded[i] = ROUNDER - clamped * LOG2_E;  // Its last bits are the exponent of the nearest power of two.
        fraction[i] = (ROUNDER - rounded[i]) - clamped * LOG2_E;
        result[i] = POWER_OF_TWO[0] * fraction[i] + POWER_OF_TWO[1];
    }
    UNROLL for (int term = 2; term < 6; term++) {
        UNROLL for (size_t i = 0; i < N; i++)
            result[i] = result[i] * fraction[i] + POWER_OF_TWO[term];
    }
    UNROLL for (size_t i = 0; i < N; i++)
        result[i] = 1.0f + result[i] * bit_cast<V>(bit_cast<Bits<V>>(rounded[i]) << 23);
    return result;
}
