// Winograd's convolution for a box of few tiles, as in a U-Net's deep levels.
//
// There the transformed weights would be larger than the transformed volume, and each would be used a few times only.
// So the roles are swapped: the whole box is transformed first, and the weights go through the cache strip by strip.
#pragma once

#include "winograd_gradient.h"

class FewTiles {
public:
    explicit FewTiles(const Convolution& convolution) : convolution(convolution), box(convolution.target.volume) {}

    Index forward_scratch() const { return shared_floats(workers) + workers * layout.size; }

    void forward(const Weight& weight, float* scratch, double* result) const {
        float* own_rooms = scratch + shared_floats(workers);
        parallel_for(strips, workers, [&](Index strip, Index worker) {
            transform_inputs(strip, scratch, own_rooms + worker * layout.size);
        });
        Moments moments(box, blocks.per_sample(), result);
        parallel_for(panels, workers, [&](Index panel, Index worker) {
            float* own = own_rooms + worker * layout.size;
            Buffers sums = of_panel(scratch, worker), planes = plane_room.in(own);
            Index size = padded(columns(panel)).size();
            for (Index strip = 0; strip < strips; strip++) {
                Buffers inputs = of_strip(scratch, strip);
                Index depth = rows(strip).size(), pitch = padded(rows(strip)).size();
                float* mixer = point_room.in(own)[0];
                auto mix = [&](Index point) {
                    Matrix left{inputs[point], pitch}, out{sums[point], size};
                    Upcoming next{inputs[point + 1], tiles * pitch};
                    Product<false>{left, {mixer, size}, out, tiles, depth, size, strip > 0, next}.run();
                };
                auto place = [&](Index) { return mixer; };
                to_points<DEPTH * PANEL>(weight, rows(strip), padded(columns(panel)), place, mix);
            }
            for_blocks([&](Index index, const Block& block, Index first) {
                for (Index x = 0; x < POINTS; x++) block.from_layer(layer(sums, x, first * size), size, planes[x]);
                block.from_planes(planes, size, ring_room.in(own), box, [&](Voxel voxel, float* values, Index length) {
                    Run run{values, length, size, columns(panel)};
                    convolution.target.write(voxel, run);
                    moments.add(voxel.sample, index % blocks.per_sample(), run);
                });
            });
        });
        moments.finish();
    }

    Index backward_scratch() const { return shared_floats(panels) + workers * layout.size; }

    void backward(float* scratch, float* weight, double* bias) const {
        float* own_rooms = scratch + shared_floats(panels);
        parallel_for(strips + panels, workers, [&](Index task, Index worker) {
            float* own = own_rooms + worker * layout.size;
            task < strips ? transform_inputs(task, scratch, own) : transform_grads(task - strips, scratch, own, bias);
        });
        parallel_for(panels * strips, workers, [&](Index task, Index worker) {
            Range in = rows(task % strips), out = columns(task / strips);
            Buffers inputs = of_strip(scratch, task % strips), grads = of_panel(scratch, task / strips);
            Buffers sums = point_room.in(own_rooms + worker * layout.size);
            Index pitch = padded(in).size(), size = padded(out).size(), all_inputs = convolution.inputs();
            alignas(CACHE_LINE) float taps[27][DEPTH * PANEL] = {};
            for (Index x = 0, point = 0; x < POINTS; x++) {
                for (Index i = 0; i < LAYER; i++, point++) {
                    Matrix left{inputs[point], pitch}, right{grads[point], size};
                    Upcoming next{inputs[point + 1], tiles * pitch};
                    Product<true>{left, right, {sums[i], size}, in.size(), tiles, size, false, next}.run();
                }
                add_layer_to_taps(x, sums, in.size() * size, taps);
            }
            for (Index first = out.begin; first < out.end; first += LANES)
                for (Index row = 0; row < in.size(); row++) {
                    Vector values[27];
                    for (Index tap = 0; tap < 27; tap++) values[tap] = load(taps[tap] + row * size + first - out.begin);
                    float* to = weight + (first * all_inputs + in.begin + row) * 27;
                    add_taps(values, 27, std::min(LANES, out.end - first), to, all_inputs * 27);
                }
        });
    }

private:
    static constexpr Index DEPTH = 32;  // The input channels of a strip.

    Range rows(Index strip) const { return {strip * DEPTH, std::min(convolution.inputs(), (strip + 1) * DEPTH)}; }
    Range columns(Index panel) const { return {panel * width, std::min(convolution.outputs(), (panel + 1) * width)}; }

    // The shared scratch memory has a matrix `[tiles, channels]` for each point of each strip, and then of some panels.
    Index shared_floats(Index count) const { return ALL_POINTS * (strips * strip_spacing + count * panel_spacing); }
    Buffers of_strip(float* scratch, Index strip) const {
        return {scratch + strip * ALL_POINTS * strip_spacing, strip_spacing};
    }
    Buffers of_panel(float* scratch, Index panel) const { return {scratch + shared_floats(panel), panel_spacing}; }
    static Buffers layer(Buffers points, Index x, Index offset) { return {points[x * LAYER] + offset, points.spacing}; }

    // Call `body(index, block, the number of its first tile)`.
    template <class Body>
    void for_blocks(Body body) const {
        for (Index index = 0, first = 0; index < box.samples * blocks.per_sample(); first += blocks[index++].tiles())
            body(index, blocks[index], first);
    }

    void transform_inputs(Index strip, float* scratch, float* own) const {
        Buffers planes = plane_room.in(own);
        Index pitch = padded(rows(strip)).size();
        for_blocks([&](Index, const Block& block, Index first) {
            read_planes(convolution, block, rows(strip), ring_room.in(own), planes);
            for (Index x = 0; x < POINTS; x++)
                block.to_layer<FromInputs>(planes[x], pitch, layer(of_strip(scratch, strip), x, first * pitch));
        });
    }

    void transform_grads(Index panel, float* scratch, float* own, double* bias) const {
        Buffers planes = plane_room.in(own);
        Index size = padded(columns(panel)).size();
        WeightGradient::Task task{{}, {}, columns(panel), nullptr, bias + columns(panel).begin, nullptr};
        for_blocks([&](Index, const Block& block, Index first) {
            read_grad_planes(box, block, task, ring_room.in(own), planes);
            for (Index x = 0; x < POINTS; x++)
                block.to_layer<FromGradients>(planes[x], size, layer(of_panel(scratch, panel), x, first * size));
        });
    }

    const Convolution& convolution;
    const Volume& box;
    Index workers = convolution.workers();
    Index tiles = box.samples * ceil_div(box.size[0], TILE) * ceil_div(box.size[1], TILE) * ceil_div(box.size[2], TILE);
    Index width = std::min(PANEL, round_up(ceil_div(convolution.outputs(), workers), LANES));
    Index strips = ceil_div(convolution.inputs(), DEPTH), panels = ceil_div(convolution.outputs(), width);
    Index strip_spacing = Layout::spaced(tiles * padded(rows(0)).size()), panel_spacing = Layout::spaced(tiles * width);
    Blocks blocks{box, BLOCK_TILES, 1};
    Layout layout;
    Room ring_room{layout, POINTS, blocks.largest().row(FromInputs::SIZE) * std::max(DEPTH, width)};
    Room plane_room{layout, POINTS, blocks.largest().plane(FromInputs::SIZE) * std::max(DEPTH, width)};
    Room point_room{layout, LAYER, DEPTH * width};
};
