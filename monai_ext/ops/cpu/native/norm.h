// GroupNorm's statistics, and the two halves of its backward pass.
#pragma once

#include "threads.h"
#include "volume.h"

// The count, mean and sum of squared distances of each channel. Each part of a sample has its own, and they are merged
// in a fixed order, so the result doesn't depend on which thread took which part.
class Moments {
public:
    // With a null `result`, nothing is measured.
    Moments(const Volume& volume, Index parts, double* result)
        : samples(volume.samples),
          channels(volume.channels),
          parts(parts),
          result(result),
          state(result ? samples * parts * 3 * channels : 0) {}

    void add(Index sample, Index part, Run run) {
        if (!result) return;
        float *counts = of(sample, part) + run.channels.begin, *means = counts + channels, *squares = means + channels;
        float before = counts[0], count = before + run.length, share = 1 / count;
        for_channels(run.channels.size(), [=](auto zero, Index c) {
            using V = decltype(zero);
            // Distances from the mean so far are small, so their squares lose nothing even if the mean is large.
            V centre = load<V>(before ? means + c : run.values + c), sum = zero, square = zero;
            for (Index i = 0; i < run.length; i++) {
                V distance = load<V>(run.values + i * run.pitch + c) - centre;
                sum += distance;
                square += distance * distance;
            }
            store(counts + c, zero + count);
            store(means + c, centre + sum * share);
            store(squares + c, load<V>(squares + c) + (square - sum * (sum * share)));
        });
    }

    // Write the result, `[3, samples, channels]`.
    void finish() {
        for (Index sample = 0; result && sample < samples; sample++) {
            double *count = result + sample * channels, *mean = count + samples * channels;
            double* squares = mean + samples * channels;
            for (Index c = 0; c < channels; c++) count[c] = mean[c] = squares[c] = 0;
            for (Index part = 0; part < parts; part++) {
                const float* own = of(sample, part);
                double share = own[0] / (count[0] + own[0]);
                for (Index c = 0; c < channels; c++) {
                    double distance = own[channels + c] - mean[c];
                    squares[c] += own[2 * channels + c] + distance * distance * count[c] * share;
                    mean[c] += distance * share;
                    count[c] += own[c];
                }
            }
        }
    }

private:
    float* of(Index sample, Index part) { return state.data() + (sample * parts + part) * 3 * channels; }

    Index samples, channels, parts;
    double* result;
    std::vector<float> state;
};

// One pass over a volume, in parts that are worth a thread and runs that fit the first-level cache.
struct Pass {
    const Volume& volume;
    Index threads;
    Index parts = std::min(volume.voxels(), ceil_div(volume.voxels() * volume.channels, 1 << 18));

    // Call `body(first voxel, part, run, other run)`, with two buffers for the run.
    template <class Body>
    void run(Body body) const {
        Index pitch = round_up(volume.channels, LANES), longest = ceil_div(1024, pitch), room = longest * pitch;
        std::vector<Vector> buffers(threads * 2 * room / LANES);
        Index workers = std::min(threads, ceil_div(volume.samples * volume.voxels() * volume.channels, 1 << 18));
        parallel_for(volume.samples * parts, workers, [&](Index task, Index worker) {
            float* buffer = reinterpret_cast<float*>(buffers.data()) + worker * 2 * room;
            Range voxels = Range{0, volume.voxels()}.part(task % parts, parts), channels{0, volume.channels};
            volume.for_runs(task / parts, voxels, longest, [&](Voxel first, Index, Index length) {
                body(first, task % parts, Run{buffer, length, pitch, channels},
                     Run{buffer + room, length, pitch, channels});
            });
        });
    }
};

inline void measure(const Volume& x, double* result, Index threads) {
    Pass pass{x, threads};
    Moments moments(x, pass.parts, result);
    pass.run([&](Voxel first, Index part, Run run, Run) {
        Source{x}.read(first, run);
        moments.add(first.sample, part, run);
    });
    moments.finish();
}

// The norm's backward pass. Both halves take the gradient back through SiLU, which costs less than storing it.
struct NormGradient {
    Volume x, grad;
    const float *mean, *scale, *shift;  // [samples, channels]
    Index has_silu, threads;

    // Add the sums of g and of g·(x − mean) to `result`, which is `[2, samples, channels]`.
    void sum(double* result) const {
        Pass pass{x, threads};
        Index size = x.samples * x.channels;
        std::vector<double> parts(pass.parts * 2 * size);
        pass.run([&](Voxel first, Index part, Run xs, Run grads) {
            read(first, xs, grads);
            Index factors = first.sample * x.channels;
            for_channels(x.channels, [&](auto zero, Index c) {
                using V = decltype(zero);
                V centre = load<V>(mean + factors + c), plain = zero, centred = zero;
                for (Index place = c; place < xs.length * xs.pitch; place += xs.pitch) {
                    plain += load<V>(grads.values + place);
                    centred += load<V>(grads.values + place) * (load<V>(xs.values + place) - centre);
                }
                add_to(&parts[2 * part * size + factors + c], plain);
                add_to(&parts[(2 * part + 1) * size + factors + c], centred);
            });
        });
        for (Index part = 0; part < pass.parts; part++)
            for (Index i = 0; i < 2 * size; i++) result[i] += parts[part * 2 * size + i];
    }

    // Overwrite the gradient with g·scale + offset + slope·(x − mean).
    void apply(const float* offset, const float* slope) const {
        Pass{x, threads}.run([&](Voxel first, Index, Run xs, Run grads) {
            read(first, xs, grads);
            for_channels(x.channels, [=](auto zero, Index c) {
                using V = decltype(zero);
                auto own = [&](const float* factors) { return load<V>(factors + first.sample * x.channels + c); };
                V centre = own(mean), of_grad = own(scale), constant = own(offset), of_x = own(slope);
                for (Index place = c; place < xs.length * xs.pitch; place += xs.pitch) {
                    V through_statistics = constant + of_x * (load<V>(xs.values + place) - centre);
                    store(grads.values + place, of_grad * load<V>(grads.values + place) + through_statistics);
                }
            });
            Target{grad}.write(first, grads);
        });
    }

private:
    // Read x and g.
    void read(Voxel first, Run xs, Run grads) const {
        Source{x}.read(first, xs);
        Source{grad}.read(first, grads);
        if (!has_silu) return;
        const float *scales = scale + first.sample * x.channels, *shifts = shift + first.sample * x.channels;
        for_channel_batches(x.channels, [=](auto inputs, Index c) {
            using V = typename decltype(inputs)::value_type;
            constexpr Index N = inputs.size();
            for (Index place = c; place < xs.length * xs.pitch; place += xs.pitch) {
                UNROLL for (Index n = 0, i = 0; n < N; n++, i += LANES)
                    inputs[n] = load<V>(xs.values + place + i) * load<V>(scales + c + i) + load<V>(shifts + c + i);
                auto divisors = inverse_sigmoid(inputs);
                UNROLL for (Index n = 0; n < N; n++) {
                    V sigmoid = 1.0f / divisors[n], derivative = sigmoid * (1.0f + inputs[n] * (1.0f - sigmoid));
                    store(grads.values + place + n * LANES, load<V>(grads.values + place + n * LANES) * derivative);
                }
            }
        });
    }
};
