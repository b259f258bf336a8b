// What the direct convolution and Winograd's have in common: their arguments, their weights, and how threads share
// the weight's gradient.
#pragma once

#include "matmul.h"
#include "norm.h"

// target[o] = Σ weight[k] · source[origin + stride · o + k], over the taps k of all three axes.
struct Convolution {
    Source source;
    Target target;  // For the weight's gradient, its volume is the gradient of the result.
    Index origin[3], taps[3], stride, winograd, few_tiles, threads;

    Index inputs() const { return source.volume.channels; }
    Index outputs() const { return target.volume.channels; }
    Index all_taps() const { return taps[0] * taps[1] * taps[2]; }
    // Fewer threads if the work wouldn't pay for waking them.
    Index workers() const {
        Index voxels = target.volume.samples * (target.volume.voxels() + 16);
        return std::min(threads, ceil_div(voxels * all_taps() * inputs() * round_up(outputs(), LANES), 1 << 23));
    }
};

// A weight as the layer holds it, `[outputs, inputs, all taps]`, and which of its taps to use. Strides are in floats.
struct Weight {
    const float* data;
    Index outputs, inputs, taps, output_stride, input_stride, tap_offsets[27];

    // The taps of one input channel, for a vector of output channels from `first` on, with zeros after the last.
    void read(Index input, Index first, Vector (&values)[27]) const {
        const float* from = data + input * input_stride + first * output_stride;
        Index count = std::min(LANES, outputs - first);
        if (count < LANES || !has_dense_taps()) {
            for (Index tap = 0; tap < taps; tap++) {
                values[tap] = Vector{};
                for (Index lane = 0; lane < count; lane++)
                    values[tap][lane] = from[lane * output_stride + tap_offsets[tap]];
            }
            return;
        }
        Vector stored[27], square[LANES];
        for (Index done = 0; done < 27; done += LANES) {
            Index start = std::min(done, 27 - LANES);
            for (Index lane = 0; lane < LANES; lane++) square[lane] = load(from + lane * output_stride + start);
            transpose(square);
            std::copy_n(square, LANES, stored + start);
        }
        for (Index tap = 0; tap < 27; tap++) values[tap] = stored[tap_offsets[tap]];
    }

private:
    // Whether the taps are all within 27 neighbouring floats, the last of which is one of them.
    bool has_dense_taps() const { return taps == 27 && *std::max_element(tap_offsets, tap_offsets + 27) == 26; }
};

// Prepared weights: some matrices `[depth, width]`, each stored as one panel after another.
struct Matrices {
    float* data;
    Index count, depth, width;

    Index panels() const { return ceil_div(width, PANEL); }
    Range columns(Index panel) const { return {panel * PANEL, std::min(width, (panel + 1) * PANEL)}; }
    float* at(Index matrix, Index column) const { return data + (matrix * width + column) * depth; }

    // Multiply `rows` rows of `left` by some whole panels of one matrix, and meanwhile fetch those that come next.
    void mix(Matrix left, Index rows, Index matrix, Range wanted, Matrix out, bool accumulate) const {
        for (Index column = wanted.begin; column < wanted.end; column += PANEL, out.data += PANEL) {
            Index size = std::min(PANEL, wanted.end - column);
            bool last = column + size == wanted.end;
            Upcoming next{last ? at((matrix + 1) % count, wanted.begin) : at(matrix, column + size), size * depth};
            Product<false>{left, {at(matrix, column), size}, out, rows, depth, size, accumulate, next}.run();
        }
    }
};

// The channels of a result that a task computes. They are shared out only if there are fewer parts than workers.
struct Slices {
    Index outputs, count;

    Slices(const Convolution& convolution, Index parts)
        : outputs(convolution.outputs()),
          count(std::clamp<Index>(convolution.workers() / parts, 1, ceil_div(outputs, PANEL))) {}
    Range channels(Index slice) const { return Range{0, outputs}.part(slice, count, PANEL); }
};

inline Range padded(Range channels) { return {channels.begin, round_up(channels.end, LANES)}; }

// Add each of the first `count` lanes of some taps to a row of its own, whose taps lie side by side.
INLINE void add_taps(const Vector (&values)[27], Index taps, Index count, float* rows, Index pitch) {
    Index tap = 0;
    for (Vector square[LANES]; tap + LANES <= taps; tap += LANES) {
        std::copy_n(values + tap, LANES, square);
        transpose(square);
        for (Index lane = 0; lane < count; lane++)
            store(rows + lane * pitch + tap, load(rows + lane * pitch + tap) + square[lane]);
    }
    for (Index lane = 0; lane < count; lane++)
        for (Index rest = tap; rest < taps; rest++) rows[lane * pitch + rest] += values[rest][lane];
}

// The gradients of the weight and the bias. A task takes a slice of the input channels, a slice of the output channels
// and a fixed share of the box. Each share has its own sums, which are added in a fixed order.
struct WeightGradient {
    const Convolution& convolution;
    Index parts;
    Index inputs = convolution.inputs(), outputs = convolution.outputs(), width = round_up(outputs, LANES);
    // Narrow slices repeat more of the reading, but each worker then needs a quarter of the memory for its sums.
    Index slice_channels = convolution.workers() > 4 ? 64 : 128;
    Index input_slices = ceil_div(inputs, slice_channels), output_slices = ceil_div(outputs, slice_channels);
    Index slices = output_slices * input_slices;
    Index shares = std::min(parts, ceil_div(convolution.workers(), slices));
    Index workers = std::min(convolution.workers(), shares* slices);
    Index share_floats = convolution.all_taps() * inputs * width;

    struct Task {
        Range parts, inputs, outputs;
        float* weight;  // [taps, all inputs, width], from the task's first channels on. The task overwrites it.
        double* bias;   // From its first output channel on, or null if another task sums those.
        float* scratch;

        void add_to_bias(Run run) const {
            if (bias)
                for_channels(outputs.size(), [&](auto sum, Index c) {
                    for (Index i = 0; i < run.length; i++) sum += load<decltype(sum)>(run.values + i * run.pitch + c);
                    add_to(bias + c, sum);
                });
        }
    };

    Index scratch_floats(Index per_worker) const { return workers * per_worker + shares * share_floats; }

    // Run `body(task)` for every task, and add the sums to `weight`, `[outputs, inputs, taps]`, and to `bias`.
    template <class Body>
    void run(float* scratch, Index per_worker, float* weight, double* bias, Body body) const {
        std::vector<double> biases(shares * outputs);
        float* sums = scratch + workers * per_worker;
        parallel_for(shares * slices, workers, [&](Index task, Index worker) {
            Index share = task % shares, slice = task / shares;
            Range in = Range{0, inputs}.part(slice / output_slices, input_slices, LANES);
            Range out = Range{0, outputs}.part(slice % output_slices, output_slices, LANES);
            body(Task{Range{0, parts}.part(share, shares), in, out,
                      sums + share * share_floats + in.begin * width + out.begin,
                      in.begin ? nullptr : &biases[share * outputs + out.begin], scratch + worker * per_worker});
        });
        Index taps = convolution.all_taps();
        parallel_for(width / LANES, std::min(workers, ceil_div(share_floats, 1 << 17)), [&](Index vector, Index) {
            Index first = vector * LANES, count = std::min(LANES, outputs - first);
            for (Index input = 0; input < inputs; input++) {
                Vector totals[27] = {};
                for (Index share = 0; share < shares; share++)
                    for (Index tap = 0; tap < taps; tap++)
                        totals[tap] += load(sums + share * share_floats + (tap * inputs + input) * width + first);
                add_taps(totals, taps, count, weight + (first * inputs + input) * taps, inputs * taps);
            }
        });
        for (Index i = 0; i < shares * outputs; i++) bias[i % outputs] += biases[i];
    }
};
