// The types in which activations are stored. All arithmetic is in float32, and storing rounds to the nearest even.
#pragma once

#include "simd.h"

INLINE uint32_t load_halves(const void* from, float) { return load<uint16_t>(from); }
INLINE VectorBits load_halves(const void* from, Vector) {
    return __builtin_convertvector(load<VectorHalves>(from), VectorBits);
}
INLINE void store_halves(void* to, uint32_t bits) { store(to, uint16_t(bits)); }
INLINE void store_halves(void* to, VectorBits bits) { store(to, __builtin_convertvector(bits, VectorHalves)); }

// Each format's `read` takes a zero of the type to return, and its `write` returns the value as it was stored.
struct Float32 {
    static constexpr Index BYTES = 4;

    template <class V>
    static INLINE V read(const void* from, V) {
        return load<V>(from);
    }
    template <class V>
    static INLINE V write(void* to, V value) {
        store(to, value);
        return value;
    }
};

struct BFloat16 {
    static constexpr Index BYTES = 2;

    template <class V>
    static INLINE V read(const void* from, V zero) {
        return bit_cast<V>(load_halves(from, zero) << 16);
    }
    template <class V>
    static INLINE V write(void* to, V value) {
        auto bits = bit_cast<Bits<V>>(value);
        bits = (value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16;
        store_halves(to, bits);
        return bit_cast<V>(bits << 16);
    }
};

struct Float16 {
    static constexpr Index BYTES = 2;
    static constexpr uint32_t REBIAS = (127 - 15) << 23, INFINITE = 0x7c00, SMALLEST_NORMAL = 0x400;

    // Subnormal numbers are converted by way of 0.5, whose last bit in float32 is worth as much as theirs.
    template <class V>
    static INLINE V read(const void* from, V zero) {
        auto half = load_halves(from, zero), size = half & 0x7fff, bits = (size << 13) + REBIAS;
        bits = size >= INFINITE ? bits + REBIAS : bits;
        bits = size < SMALLEST_NORMAL ? bit_cast<Bits<V>>(bit_cast<V>(size | 0x3f000000) - 0.5f) : bits;
        return bit_cast<V>(bits | (half & 0x8000) << 16);
    }
    template <class V>
    static INLINE V write(void* to, V value) {
        auto bits = bit_cast<Bits<V>>(value), size = bits & 0x7fffffff;
        auto half = (size - REBIAS + 0xfff + (size >> 13 & 1)) >> 13;
        half = half > INFINITE ? Bits<V>{} + INFINITE : half;
        half = size < REBIAS + (SMALLEST_NORMAL << 13) ? bit_cast<Bits<V>>(bit_cast<V>(size) + 0.5f) & 0x7ff : half;
        half = value == value ? half : half | 0x200;
        store_halves(to, half | (bits >> 16 & 0x8000));
        return read(to, value);
    }
};

// The codes are the places in `DTYPES` of library.py.
template <class Body>
INLINE void with_format(Index code, Body body) {
    if (code == 0) body(Float32{});
    else if (code == 1) body(BFloat16{});
    else body(Float16{});
}
