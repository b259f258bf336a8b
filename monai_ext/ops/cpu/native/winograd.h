// Winograd's convolution F(4, 3) on all three axes: a tile of 64 voxels costs 216 channel mixings instead of 1728.
#pragma once

#include "blocks.h"
#include "convolution.h"

constexpr Index LAYER = POINTS * POINTS, ALL_POINTS = POINTS * LAYER;
// With fewer tiles in a block, the mixing waits for the weights. With more, the layers drop out of the cache.
constexpr Index BLOCK_TILES = 40;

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
        constexpr Index STRIP = 512, STRIP_ROWS = STRIP / PANEL, HUGE_PAGE = 1 << 19;
        Matrices all = matrices(data, weight.inputs, weight.outputs);
        // Every strip reaches into every page. Threads that touched a new page at once would all wait for it.
        parallel_for(ALL_POINTS * all.depth * all.width / HUGE_PAGE, threads,
                     [&](Index page, Index) { data[page * HUGE_PAGE] = 0; });
        Index strips = ceil_div(weight.inputs, STRIP_ROWS);
        parallel_for(all.panels() * strips, threads, [&](Index task, Index) {
            Range columns = all.columns(task / strips), rows = Range{0, weight.inputs}.part(task % strips, strips);
            alignas(CACHE_LINE) float taps[27][STRIP], along_x[9][STRIP], along_y[3][STRIP];
            for (Index row = 0; row < rows.size(); row++)
                for (Index tap = 0; tap < 27; tap++)
                    weight.copy_row(tap, rows.begin + row, columns, taps[tap] + row * columns.size());
            auto evaluate = [&](Index point, const float* first, Index spacing, float* to) {
                float a = FILTER[point][0], b = FILTER[point][1], c = FILTER[point][2];
                for (Index i = 0; i < rows.size() * columns.size(); i += LANES)
                    store(to + i,
                          a * load(first + i) + b * load(first + spacing + i) + c * load(first + 2 * spacing + i));
            };
            for (Index x = 0, point = 0; x < POINTS; x++) {
                for (Index tap = 0; tap < 9; tap++) evaluate(x, taps[tap], 9 * STRIP, along_x[tap]);
                for (Index y = 0; y < POINTS; y++) {
                    for (Index tap = 0; tap < 3; tap++) evaluate(y, along_x[tap], 3 * STRIP, along_y[tap]);
                    for (Index z = 0; z < POINTS; z++, point++)
                        evaluate(z, along_y[0], STRIP, all.at(point, columns.begin) + rows.begin * columns.size());
                }
            }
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
                    all.mix(layer[point + 1], pitch, block.tiles(), x * LAYER + point, padded(channels), layer[point],
                            width, false);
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
    Index pitch = round_up(convolution.inputs(), LANES),
          widest = std::max(pitch, round_up(convolution.outputs(), LANES));
    Blocks blocks{box, BLOCK_TILES, convolution.workers()};
    Slices slices{convolution, box.samples * blocks.per_sample()};
    Index tasks = box.samples * blocks.per_sample() * slices.count, workers = std::min(tasks, convolution.workers());
    Block largest = blocks.largest();
    Layout layout;
    Room ring_room{layout, POINTS, largest.row(FromInputs::SIZE) * widest};
    Room plane_room{layout, POINTS, std::max(largest.plane(FromInputs::SIZE) * pitch, largest.plane(TILE) * widest)};
    Room layer_room{layout, LAYER + 1, largest.tiles() * widest};
};

// At each point, the weight's gradient is the product of the inputs and the result's gradient, summed over the tiles.
class WinogradGradient {
public:
    explicit WinogradGradient(const Convolution& convolution)
        : convolution(convolution), box(convolution.target.volume) {}

    Index scratch_floats() const { return gradient.scratch_floats(layout.size); }

    void backward(float* scratch, float* weight, double* bias) const {
        gradient.run(scratch, layout.size, weight, bias, [&](const WeightGradient::Task& task) {
            for (Index part = task.parts.begin; part < task.parts.end; part++)
                add_block(task, blocks[part], part > task.parts.begin);
            to_taps(task);
        });
    }

private:
    void add_block(const WeightGradient::Task& task, const Block& block, bool accumulate) const {
        Buffers ring = ring_room.in(task.scratch), sums = sum_room.in(task.scratch);
        Buffers input_planes = input_plane_room.in(task.scratch), inputs = input_room.in(task.scratch);
        Buffers grad_planes = grad_plane_room.in(task.scratch), grads = grad_room.in(task.scratch);
        Index rows = task.inputs.size(), pitch = padded(task.inputs).size(), width = padded(task.outputs).size();
        read_planes(convolution, block, task.inputs, ring, input_planes);
        if (width > task.outputs.size()) std::fill(ring[0], ring[POINTS], 0.0f);
        auto read = [&](Voxel first, float* values, Index length) {
            Run run{values, length, width, task.outputs};
            Source{box}.read(first, run);
            task.add_to_bias(run);
        };
        block.to_planes<FromGradients>(read, width, ring, grad_planes);
        for (Index x = 0; x < POINTS; x++) {
            block.to_layer<FromInputs>(input_planes[x], pitch, inputs);
            block.to_layer<FromGradients>(grad_planes[x], width, grads);
            for (Index point = 0; point < LAYER; point++)
                for (Index column = 0; column < width; column += PANEL) {
                    Index size = std::min(PANEL, width - column);
                    float* panel = sums[x * LAYER + point] + column * rows;
                    Product<true>{inputs[point],
                                  pitch,
                                  grads[point] + column,
                                  width,
                                  panel,
                                  size,
                                  rows,
                                  block.tiles(),
                                  size,
                                  accumulate,
                                  panel + rows * size,
                                  rows * size * 4}
                        .run();
                }
        }
    }

    // Gᵀ on all three axes, for a strip of a few rows of a panel at a time.
    void to_taps(const WeightGradient::Task& task) const {
        constexpr Index STRIP = 512, STRIP_ROWS = STRIP / PANEL;
        Buffers sums = sum_room.in(task.scratch);
        Index rows = task.inputs.size(), width = padded(task.outputs).size();
        for (Index column = 0; column < width; column += PANEL)
            for (Index row = 0; row < rows; row += STRIP_ROWS) {
                Index size = std::min(PANEL, width - column), count = std::min(STRIP_ROWS, rows - row);
                alignas(CACHE_LINE) float taps[27][STRIP] = {};
                for (Index x = 0; x < POINTS; x++) {
                    alignas(CACHE_LINE) float along_y[9][STRIP];
                    for (Index i = 0; i < count * size; i += LANES) {
                        Vector totals[3][3] = {};
                        const float* from = sums[x * LAYER] + column * rows + row * size + i;
                        UNROLL for (Index y = 0; y < POINTS; y++) {
                            Vector along_z[3] = {};
                            UNROLL for (Index z = 0; z < POINTS; z++, from += sums.spacing) {
                                prefetch(from, 4 * CACHE_LINE);
                                UNROLL for (Index k = 0; k < 3; k++)
                                    along_z[k] += FILTER[z][k] * load(from);
                            }
                            UNROLL for (Index j = 0; j < 3; j++) {
                                UNROLL for (Index k = 0; k < 3; k++)
                                    totals[j][k] += FILTER[y][j] * along_z[k];
                            }
                        }
                        for (Index tap = 0; tap < 9; tap++) store(along_y[tap] + i, totals[tap / 3][tap % 3]);
                    }
                    for (Index tap = 0; tap < 27; tap++)
                        for (Index i = 0; i < count * size; i += LANES)
                            store(taps[tap] + i, load(taps[tap] + i) + FILTER[x][tap / 9] * load(along_y[tap % 9] + i));
                }
                for (Index tap = 0; tap < 27; tap++)
                    for (Index i = 0; i < count; i++)
                        std::copy_n(taps[tap] + i * size, size,
                                    task.weight + (tap * gradient.inputs + row + i) * gradient.width + column);
            }
    }

    static Index slice(Index channels) { return std::min(WeightGradient::SLICE, round_up(channels, LANES)); }

    const Convolution& convolution;
    const Volume& box;
    Index most_inputs = slice(convolution.inputs()), most_outputs = slice(convolution.outputs());
    Blocks blocks{box, BLOCK_TILES, WeightGradient{convolution, convolution.threads}.shares};
    WeightGradient gradient{convolution, box.samples * blocks.per_sample()};
    Block largest = blocks.largest();
    Layout layout;
    Room ring_room{layout, POINTS, largest.row(FromInputs::SIZE) * std::max(most_inputs, most_outputs)};
    Room input_plane_room{layout, POINTS, largest.plane(FromInputs::SIZE) * most_inputs};
    Room grad_plane_room{layout, POINTS, largest.plane(TILE) * most_outputs};
    Room input_room{layout, LAYER, largest.tiles() * most_inputs},
        grad_room{layout, LAYER, largest.tiles() * most_outputs};
    Room sum_room{layout, ALL_POINTS, most_inputs * most_outputs};
};
