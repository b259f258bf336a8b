// Winograd's convolution F(4, 3) on all three axes: a tile of 64 voxels costs 216 channel mixings instead of 1728.
#pragma once

#include "blocks.h"
#include "convolution.h"

constexpr Index LAYER = POINTS * POINTS, ALL_POINTS = POINTS * LAYER;
// With fewer tiles in a block, the mixing waits for the weights. With more, the layers drop out of the cache.
constexpr Index BLOCK_TILES = 40;
// Weights and their gradients are transformed a strip at a time: a few rows of a panel, with at most this many floats.
constexpr Index STRIP = 512, STRIP_ROWS = STRIP / PANEL;

// Fill the planes of a block with some channels of what the convolution reads.
inline void read_planes(const Convolution& convolution, const Block& block, Range channels, Buffers ring,
                        Buffers planes) {
    Index pitch = padded(channels).size();
    if (pitch > channels.size()) std::fill(ring[0], ring[POINTS], 0.0f);
    auto read = [&](Voxel v, float* values, Index length) {
        const Index* origin = convolution.origin;
        convolution.source.read({v.sample, origin[0] + v.x, origin[1] + v.y, origin[2] + v.z},
                                {values, length, pitch, channels});
    };
    block.to_planes<FromInputs>(read, pitch, ring, planes);
}

// G on all three axes, for a strip of at most FLOATS weights. Each point goes to `place(point)`, and is then `done`.
template <Index FLOATS, class Place, class Done>
void to_points(const Weight& weight, Range rows, Range columns, Place place, Done done) {
    alignas(CACHE_LINE) float taps[27][FLOATS], along_x[9][FLOATS], along_y[3][FLOATS];
    Vector values[27];
    for (Index row = 0; row < rows.size(); row++)
        for (Index column = 0; column < columns.size(); column += LANES) {
            weight.read(rows.begin + row, columns.begin + column, values);
            for (Index tap = 0; tap < 27; tap++) store(taps[tap] + row * columns.size() + column, values[tap]);
        }
    auto evaluate = [floats = rows.size() * columns.size()](Index point, const float* first, Index spacing, float* to) {
        float a = FILTER[point][0], b = FILTER[point][1], c = FILTER[point][2];
        const float *second = first + spacing, *third = second + spacing;
        UNROLL for (Index i = 0, end = floats; i < end; i += LANES)
            store(to + i, a * load(first + i) + b * load(second + i) + c * load(third + i));
    };
    for (Index x = 0, point = 0; x < POINTS; x++) {
        for (Index tap = 0; tap < 9; tap++) evaluate(x, taps[tap], 9 * FLOATS, along_x[tap]);
        for (Index y = 0; y < POINTS; y++) {
            for (Index tap = 0; tap < 3; tap++) evaluate(y, along_x[tap], 3 * FLOATS, along_y[tap]);
            for (Index z = 0; z < POINTS; z++, point++) {
                evaluate(z, along_y[0], FLOATS, place(point));
                done(point);
            }
        }
    }
}

// Room for `count` buffers in each worker's scratch memory.
struct Room {
    Index spacing, start;

    Room(Layout& layout, Index count, Index floats)
        : spacing(Layout::spaced(floats)), start(layout.add(count * spacing)) {}
    Buffers in(float* scratch) const { return {scratch + start, spacing}; }
};

class Winograd {
public:
    explicit Winograd(const Convolution& convolution) : convolution(convolution), box(convolution.target.volume) {}

    static Matrices matrices(float* data, Index inputs, Index outputs) {
        return {data, ALL_POINTS, inputs, round_up(outputs, LANES)};
    }

    static void prepare(const Weight& weight, float* data, Index threads) {
        constexpr Index HUGE_PAGE = 1 << 19;  // In floats.
        Matrices all = matrices(data, weight.inputs, weight.outputs);
        // Every strip reaches into every page. Threads that touched a new page at once would all wait for it.
        parallel_for(ALL_POINTS * all.depth * all.width / HUGE_PAGE, threads,
                     [&](Index page, Index) { data[page * HUGE_PAGE] = 0; });
        Index strips = ceil_div(weight.inputs, STRIP_ROWS);
        parallel_for(all.panels() * strips, threads, [&](Index task, Index) {
            Range columns = all.columns(task / strips), rows = Range{0, weight.inputs}.part(task % strips, strips);
            auto place = [&](Index point) { return all.at(point, columns.begin) + rows.begin * columns.size(); };
            to_points<STRIP>(weight, rows, columns, place, [](Index) {});
        });
    }

    Index scratch_floats() const { return workers * layout.size; }

    void forward(float* weights, float* scratch, double* result) const {
        Matrices all = matrices(weights, convolution.inputs(), convolution.outputs());
        Moments moments(box, blocks.per_sample(), result);
        parallel_for(tasks, workers, [&](Index task, Index worker) {
            float* own = scratch + worker * layout.size;
            Buffers ring = ring_room.in(own), planes = plane_room.in(own), layer = layer_room.in(own);
            Block block = blocks[task / slices.count];
            Range channels = slices.channels(task % slices.count);
            Index width = padded(channels).size();
            read_planes(convolution, block, {0, convolution.inputs()}, ring, planes);
            // Each result takes the place of the values that were used last, which are still in the cache.
            for (Index x = 0; x < POINTS; x++) {
                block.to_layer<FromInputs>(planes[x], pitch, layer.from(1));
                for (Index point = 0; point < LAYER; point++)
                    all.mix({layer[point + 1], pitch}, block.tiles(), x * LAYER + point, padded(channels),
                            {layer[point], width}, false);
                block.from_layer(layer, width, planes[x]);
            }
            block.from_planes(planes, width, ring, box, [&](Voxel first, float* values, Index length) {
                Run run{values, length, width, channels};
                convolution.target.write(first, run);
                moments.add(first.sample, task / slices.count % blocks.per_sample(), run);
            });
        });
        moments.finish();
    }

private:
    const Convolution& convolution;
    const Volume& box;
    Index pitch = round_up(convolution.inputs(), LANES);
    Index widest = std::max(pitch, round_up(convolution.outputs(), LANES));
    Blocks blocks{box, BLOCK_TILES, convolution.workers()};
    Slices slices{convolution, box.samples * blocks.per_sample()};
    Index tasks = box.samples * blocks.per_sample() * slices.count, workers = std::min(tasks, convolution.workers());
    Block largest = blocks.largest();
    Layout layout;
    Room ring_room{layout, POINTS, largest.row(FromInputs::SIZE) * widest};
    Room plane_room{layout, POINTS, std::max(largest.plane(FromInputs::SIZE) * pitch, largest.plane(TILE) * widest)};
    Room layer_room{layout, LAYER + 1, largest.tiles() * widest};
};
