// A block is a few dozen tiles that one thread takes through Winograd's convolution at a time.
//
// Its values at all 216 points would not fit the cache. So it is first transformed along X alone, which gives six
// *planes*, one for each point. Then one plane at a time is transformed along Y and Z to a *layer*, which has a matrix
// `[tiles, channels]` for each of its 36 points.
#pragma once

#include "threads.h"
#include "transforms.h"
#include "volume.h"

// Buffers of one size, a fixed number of floats apart.
struct Buffers {
    float* data;
    Index spacing;

    float* operator[](Index index) const { return data + index * spacing; }
    Buffers from(Index index) const { return {(*this)[index], spacing}; }
};

// The transforms go through more buffers at once than the processor fetches ahead by itself.
INLINE Vector load_and_fetch(const float* from, Index ahead) {
    prefetch(from, ahead * CACHE_LINE);
    return load(from);
}

INLINE void store_and_fetch(float* to, Vector value, Index ahead) {
    prefetch(to, ahead * CACHE_LINE);
    store(to, value);
}

struct Block {
    Index sample;
    Range x, y, z;  // In tiles.

    Index tiles() const { return x.size() * y.size() * z.size(); }
    // The voxels of a row along Z, and of a plane, if each tile reads `size` of them along an axis.
    Index row(Index size) const { return TILE * z.size() + size - TILE; }
    Index rows(Index size) const { return TILE * y.size() + size - TILE; }
    Index plane(Index size) const { return x.size() * rows(size) * row(size); }

    // Fill the six planes. `read(first voxel, values, length)` gives a row, and `ring` has room for six of those.
    template <class Transform, class Read>
    void to_planes(Read read, Index pitch, Buffers ring, Buffers planes) const {
        constexpr Index SIZE = Transform::SIZE;
        Index floats = row(SIZE) * pitch;
        for (Index j = 0; j < rows(SIZE); j++)
            for (Index tile = 0; tile < x.size(); tile++) {
                const float* from[SIZE];
                for (Index i = 0; i < SIZE; i++) {
                    float* values = ring[(TILE * tile + i) % SIZE];
                    if (tile == 0 || i >= SIZE - TILE)  // The others are left from the tile before.
                        read(Voxel{sample, TILE * (x.begin + tile) + i, TILE * y.begin + j, TILE * z.begin}, values,
                             row(SIZE));
                    from[i] = values;
                }
                Index start = (tile * rows(SIZE) + j) * floats;
                for (Index place = 0; place < floats; place += LANES) {
                    Vector in[SIZE], out[POINTS];
                    UNROLL for (Index i = 0; i < SIZE; i++)
                        in[i] = load(from[i] + place);
                    Transform::apply(in, out);
                    UNROLL for (Index p = 0; p < POINTS; p++)
                        store_and_fetch(planes[p] + start + place, out[p], 8);
                }
            }
    }

    template <class Transform>
    void to_layer(const float* plane, Index pitch, Buffers layer) const {
        constexpr Index SIZE = Transform::SIZE;
        Index next_row = row(SIZE) * pitch;
        for_tiles(SIZE, pitch, [=](Index in_plane, Index in_matrix) {
            Vector in[SIZE], out[POINTS], half[POINTS][SIZE];
            UNROLL for (Index k = 0; k < SIZE; k++) {
                UNROLL for (Index j = 0; j < SIZE; j++)
                    in[j] = load(plane + in_plane + j * next_row + k * pitch);
                Transform::apply(in, out);
                UNROLL for (Index p = 0; p < POINTS; p++)
                    half[p][k] = out[p];
            }
            float* to = layer.data + in_matrix;
            UNROLL for (Index p = 0; p < POINTS; p++) {
                Transform::apply(half[p], out);
                UNROLL for (Index q = 0; q < POINTS; q++, to += layer.spacing)
                    store_and_fetch(to, out[q], 2);
            }
        });
    }

    void from_layer(Buffers layer, Index pitch, float* plane) const {
        Index next_row = row(TILE) * pitch;
        for_tiles(TILE, pitch, [=](Index in_plane, Index in_matrix) {
            Vector in[POINTS], out[TILE], half[TILE][POINTS];
            const float* from = layer.data + in_matrix;
            UNROLL for (Index p = 0; p < POINTS; p++) {
                UNROLL for (Index q = 0; q < POINTS; q++, from += layer.spacing)
                    in[q] = load_and_fetch(from, 2);
                to_outputs(in, out);
                UNROLL for (Index k = 0; k < TILE; k++)
                    half[k][p] = out[k];
            }
            UNROLL for (Index k = 0; k < TILE; k++) {
                to_outputs(half[k], out);
                UNROLL for (Index j = 0; j < TILE; j++)
                    store(plane + in_plane + j * next_row + k * pitch, out[j]);
            }
        });
    }

    // Hand the rows that lie within `box` to `write(first voxel, values, length)`.
    template <class Write>
    void from_planes(Buffers planes, Index pitch, Buffers ring, const Volume& box, Write write) const {
        Index length = std::min(row(TILE), box.size[2] - TILE * z.begin);
        for (Index tile = 0; tile < x.size(); tile++)
            for (Index j = 0; j < std::min(rows(TILE), box.size[1] - TILE * y.begin); j++) {
                Index start = (tile * rows(TILE) + j) * row(TILE) * pitch, first = TILE * (x.begin + tile);
                for (Index place = 0; place < length * pitch; place += LANES) {
                    Vector in[POINTS], out[TILE];
                    UNROLL for (Index p = 0; p < POINTS; p++)
                        in[p] = load_and_fetch(planes[p] + start + place, 8);
                    to_outputs(in, out);
                    UNROLL for (Index i = 0; i < TILE; i++)
                        store(ring[i] + place, out[i]);
                }
                for (Index i = 0; i < std::min(TILE, box.size[0] - first); i++)
                    write(Voxel{sample, first + i, TILE * y.begin + j, TILE * z.begin}, ring[i], length);
            }
    }

private:
    // Call `body(place in a plane, place in a layer's matrix)` for each vector of each tile.
    template <class Body>
    INLINE void for_tiles(Index size, Index pitch, Body body) const {
        Index in_matrix = 0;
        for (Index i = 0; i < x.size(); i++)
            for (Index j = 0; j < y.size(); j++)
                for (Index k = 0; k < z.size(); k++) {
                    Index corner = ((i * rows(size) + TILE * j) * row(size) + TILE * k) * pitch;
                    for (Index c = 0; c < pitch; c += LANES, in_matrix += LANES) body(corner + c, in_matrix);
                }
    }
};

// The cut of a box into even blocks.
class Blocks {
public:
    // Each block reads all the weights and a halo, so large ones that are near to cubes cost least. But the workers
    // should get equal shares.
    Blocks(const Volume& box, Index most_tiles, Index workers) {
        for (int axis = 0; axis < 3; axis++) tiles[axis] = ceil_div(box.size[axis], TILE);
        double least = 1e300;
        for (Index i = 1; i <= std::min(tiles[0], most_tiles); i++)
            for (Index j = 1; j <= std::min(tiles[1], most_tiles / i); j++)
                for (Index k = 1; k <= std::min(tiles[2], most_tiles / (i * j)); k++) {
                    Index cuts[3] = {ceil_div(tiles[0], i), ceil_div(tiles[1], j), ceil_div(tiles[2], k)};
                    double x = double(tiles[0]) / cuts[0], y = double(tiles[1]) / cuts[1],
                           z = double(tiles[2]) / cuts[2];
                    double each = 6 + x * y * z + 0.3 * (x + 0.25) * (y + 0.5) * (z + 1);
                    double cost = each * ceil_div(box.samples * cuts[0] * cuts[1] * cuts[2], workers);
                    if (cost < least) least = cost, std::copy_n(cuts, 3, counts);
                }
    }

    Index per_sample() const { return counts[0] * counts[1] * counts[2]; }
    Block largest() const { return {0, longest(0), longest(1), longest(2)}; }
    Block operator[](Index index) const {
        Index row = index / counts[2], plane = row / counts[1];
        return {plane / counts[0], along(0, plane), along(1, row), along(2, index)};
    }

private:
    Range along(int axis, Index index) const { return Range{0, tiles[axis]}.part(index % counts[axis], counts[axis]); }
    Range longest(int axis) const { return {0, ceil_div(tiles[axis], counts[axis])}; }

    Index tiles[3], counts[3];
};
