// The weight's gradient for Winograd's convolution. At each point, it is the product of the inputs and the result's
// gradient, summed over the tiles.
#pragma once

#include "winograd.h"

// Fill the planes of a block with the task's channels of the result's gradient, and add those to the bias's.
inline void read_grad_planes(const Volume& grad, const Block& block, const WeightGradient::Task& task, Buffers ring,
                             Buffers planes) {
    Index width = padded(task.outputs).size();
    if (width > task.outputs.size()) std::fill(ring[0], ring[POINTS], 0.0f);
    auto read = [&](Voxel first, float* values, Index length) {
        Run run{values, length, width, task.outputs};
        Source{grad}.read(first, run);
        task.add_to_bias(run);
    };
    block.to_planes<FromGradients>(read, width, ring, planes);
}

// Gᵀ on all three axes, for the layer `x` of a strip.
template <Index FLOATS>
void add_layer_to_taps(Index x, Buffers layer, Index floats, float (&taps)[27][FLOATS]) {
    alignas(CACHE_LINE) float along_y[9][FLOATS];
    for (Index i = 0; i < floats; i += LANES) {
        Vector totals[3][3] = {};
        const float* from = layer.data + i;
        UNROLL for (Index y = 0; y < POINTS; y++) {
            Vector along_z[3] = {};
            UNROLL for (Index z = 0; z < POINTS; z++, from += layer.spacing) {
                prefetch(from, 4 * CACHE_LINE);
                UNROLL for (Index k = 0; k < 3; k++)
                    if (FILTER[z][k] != 0) along_z[k] += FILTER[z][k] * load(from);
            }
            UNROLL for (Index j = 0; j < 3; j++) {
                UNROLL for (Index k = 0; k < 3; k++)
                    if (FILTER[y][j] != 0) totals[j][k] += FILTER[y][j] * along_z[k];
            }
        }
        for (Index tap = 0; tap < 9; tap++) store(along_y[tap] + i, totals[tap / 3][tap % 3]);
    }
    for (Index tap = 0; tap < 27; tap++)
        for (Index i = 0; i < floats; i += LANES)
            store(taps[tap] + i, load(taps[tap] + i) + FILTER[x][tap / 9] * load(along_y[tap % 9] + i));
}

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
        read_grad_planes(box, block, task, ring, grad_planes);
        for (Index x = 0; x < POINTS; x++) {
            block.to_layer<FromInputs>(input_planes[x], pitch, inputs);
            block.to_layer<FromGradients>(grad_planes[x], width, grads);
            for (Index point = 0; point < LAYER; point++)
                for (Index column = 0; column < width; column += PANEL) {
                    Index size = std::min(PANEL, width - column);
                    Matrix left{inputs[point], pitch}, right{grads[point] + column, width};
                    Matrix panel{sums[x * LAYER + point] + column * rows, size};
                    Upcoming next{panel.data + rows * size, rows * size};
                    Product<true>{left, right, panel, rows, block.tiles(), size, accumulate, next}.run();
                }
        }
    }

    void to_taps(const WeightGradient::Task& task) const {
        Buffers sums = sum_room.in(task.scratch);
        Index rows = task.inputs.size(), width = padded(task.outputs).size();
        for (Index column = 0; column < width; column += PANEL)
            for (Index row = 0; row < rows; row += STRIP_ROWS) {
                Index size = std::min(PANEL, width - column), count = std::min(STRIP_ROWS, rows - row);
                alignas(CACHE_LINE) float taps[27][STRIP] = {};
                Buffers strip{sums.data + column * rows + row * size, sums.spacing};
                for (Index x = 0; x < POINTS; x++) add_layer_to_taps(x, strip.from(x * LAYER), count * size, taps);
                for (Index tap = 0; tap < 27; tap++)
                    for (Index i = 0; i < count; i++)
                        std::copy_n(taps[tap] + i * size, size,
                                    task.weight + (tap * gradient.inputs + row + i) * gradient.width + column);
            }
    }

    Index slice(Index channels) const { return std::min(gradient.slice_channels, round_up(channels, LANES)); }

    const Convolution& convolution;
    const Volume& box;
    Blocks blocks{box, BLOCK_TILES, WeightGradient{convolution, convolution.threads}.shares};
    WeightGradient gradient{convolution, box.samples * blocks.per_sample()};
    Index most_inputs = slice(convolution.inputs()), most_outputs = slice(convolution.outputs());
    Block largest = blocks.largest();
    Layout layout;
    Room ring_room{layout, POINTS, largest.row(FromInputs::SIZE) * std::max(most_inputs, most_outputs)};
    Room input_plane_room{layout, POINTS, largest.plane(FromInputs::SIZE) * most_inputs};
    Room grad_plane_room{layout, POINTS, largest.plane(TILE) * most_outputs};
    Room input_room{layout, LAYER, largest.tiles() * most_inputs};
    Room grad_room{layout, LAYER, largest.tiles() * most_outputs};
    Room sum_room{layout, ALL_POINTS, most_inputs * most_outputs};
};
