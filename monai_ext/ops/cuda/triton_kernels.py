"""Triton kernels for what lies between the convolutions. They compute in float32 and index with 64 bits.

A program works on tiles of `ROWS` voxels by `COLUMNS` channels. The grid is (voxels, channels, batch). A volume is
passed as a pointer and four strides, along the batch and the three axes, counted in voxels. `nx`, `ny` and `nz` are the
lengths of the volume that the programs walk through. Sizes and switches (0 or 1) are values, not constants, so that one
compiled kernel serves every scan.
"""

# No `from __future__ import annotations`: Triton reads these annotations.
import triton
import triton.language as tl


@triton.jit
def _place(tile: tl.int32, nx: tl.int32, ny: tl.int32, nz: tl.int32, ROWS: tl.constexpr) -> tuple:
    """The coordinates of a tile's voxels as columns, and which of them exist."""
    voxel = tile * ROWS + tl.arange(0, ROWS)[:, None]
    row = voxel // nz
    x = row // ny
    return x, row - x * ny, voxel - row * nz, x < nx


@triton.jit
def _channels(channels: tl.int32, COLUMNS: tl.constexpr) -> tuple:
    """This program's channels as a row, and which of them exist."""
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    return channel, channel < channels


@triton.jit
def _offsets(
    sn: tl.int64,
    sx: tl.int64,
    sy: tl.int64,
    sz: tl.int64,
    x: tl.tensor,
    y: tl.tensor,
    z: tl.tensor,
    channel: tl.tensor,
    channels: tl.int32,
) -> tl.tensor:
    voxel = tl.program_id(2).to(tl.int64) * sn + x.to(tl.int64) * sx + y.to(tl.int64) * sy + z.to(tl.int64) * sz
    return voxel * channels + channel


@triton.jit
def _factor(
    values: tl.tensor, index: tl.constexpr, channel: tl.tensor, channels: tl.int32, mask: tl.tensor, other: tl.constexpr
) -> tl.tensor:
    """This program's row of the `[N, C]` at `values[index]`. A norm's mean, scale and shift are at 0, 2 and 3."""
    row = index * tl.num_programs(2) + tl.program_id(2)
    return tl.load(values + row * channels + channel, mask=mask, other=other)


@triton.jit
def _store_sums(out: tl.tensor, index: tl.constexpr, sums: tl.tensor, channel: tl.tensor, channels: tl.int32) -> None:
    """Write this program's row to `out[index]`, which is `[N, C, programs]`."""
    row = (index * tl.num_programs(2) + tl.program_id(2)).to(tl.int64) * channels + channel
    tl.store(out + row * tl.num_programs(0) + tl.program_id(0), sums, mask=channel < channels)


@triton.jit
def _through_silu(grad: tl.tensor, z: tl.tensor, silu: tl.int32) -> tl.tensor:
    sigmoid = tl.sigmoid(z)
    return tl.where(silu != 0, grad * sigmoid * (1 + z * (1 - sigmoid)), grad)


@triton.jit
def _neighbours(j: tl.tensor, before: tl.int32, length: tl.int32) -> tuple:
    """The nearer and the farther plane from which the upsampled plane j is made, and whether it isn't padding."""
    near = (j + 1) // 2 - before
    far = tl.minimum(tl.maximum(near + 1 - 2 * (j % 2), 0), length - 1)
    return near, far, (near >= 0) & (near < length)


@triton.jit
def _reader(
    i: tl.tensor, tap: tl.int32, before: tl.int32, length: tl.int32, upsampled: tl.int32, far_weight: tl.float32
) -> tuple:
    """One of the four upsampled planes that can read the plane i, and the share that it takes of it."""
    j = 2 * (i + before) - 2 + tap
    near, far, inside = _neighbours(tl.maximum(j, 0), before, length)
    share = tl.where(near == i, 1 - far_weight, 0.0) + tl.where(far == i, far_weight, 0.0)
    return j, tl.where(inside & (j >= 0) & (j < upsampled), share, 0.0)


@triton.jit
def _group_tile(
    moments: tl.tensor,
    embedding: tl.tensor,
    has_embedding: tl.int32,
    start: tl.int32,
    width: tl.int32,
    parts: tl.int32,
    BLOCK: tl.constexpr,
) -> tuple:
    """Some of the moments `[3, N, C, parts]` of this program's group of `width` channels, with the embedding added."""
    index = start + tl.arange(0, BLOCK)
    exists = index < width * parts
    first = tl.program_id(0) * width
    place = moments + first.to(tl.int64) * parts + index
    spacing = tl.num_programs(0).to(tl.int64) * width * parts
    means = tl.load(place + spacing, mask=exists, other=0.0)
    means += tl.load(embedding + first + index // parts, mask=index < width * parts * has_embedding, other=0.0)
    return tl.load(place, mask=exists, other=0.0), means, tl.load(place + 2 * spacing, mask=exists, other=0.0)


@triton.jit
def _channel_sums(
    sums: tl.tensor, place: tl.tensor, exists: tl.tensor, spacing: tl.int32, parts: tl.int32, BLOCK: tl.constexpr
) -> tuple:
    """Both totals of `sums`, which is `[2, N, C, parts]`, for a few places in `[N, C]`."""
    plain = tl.zeros([place.shape[0], BLOCK], tl.float32)
    centred = tl.zeros([place.shape[0], BLOCK], tl.float32)
    for start in range(0, parts, BLOCK):
        part = start + tl.arange(0, BLOCK)[None, :]
        first = sums + place[:, None].to(tl.int64) * parts + part
        mask = exists[:, None] & (part < parts)
        plain += tl.load(first, mask=mask, other=0.0)
        centred += tl.load(first + spacing.to(tl.int64) * parts, mask=mask, other=0.0)
    return tl.sum(plain, 1), tl.sum(centred, 1)


# The kernels follow. `monai_ext.ops.cuda.operators` compiles them.
# fmt: off
def norm_factors(
    moments: tl.tensor, weight: tl.tensor, bias: tl.tensor, embedding: tl.tensor, out: tl.tensor,
    has_embedding: tl.int32, groups: tl.int32, width: tl.int32, parts: tl.int32, eps: tl.float32, BLOCK: tl.constexpr,
) -> None:
    """As `monai_ext.ops.norm.norm_factors`. It reads no volume, and has a program for each sample and group."""
    counts = tl.zeros([BLOCK], tl.float32)
    sums = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width * parts, BLOCK):
        own_counts, means, _ = _group_tile(moments, embedding, has_embedding, start, width, parts, BLOCK)
        counts += own_counts
        sums += own_counts * means
    count = tl.sum(counts, 0)
    rough = tl.sum(sums, 0) / count
    # That sum loses digits when the mean is large. The distances from its result are small, and give them back.
    distances = tl.zeros([BLOCK], tl.float32)
    squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, width * parts, BLOCK):
        own_counts, means, own_squares = _group_tile(moments, embedding, has_embedding, start, width, parts, BLOCK)
        distances += own_counts * (means - rough)
        squares += own_squares + own_counts * (means - rough) * (means - rough)
    correction = tl.sum(distances, 0) / count
    rstd = 1 / tl.sqrt(tl.maximum(tl.sum(squares, 0) / count - correction * correction, 0.0) + eps)
    spacing = tl.num_programs(0) * width
    for start in range(0, width, BLOCK):
        index = start + tl.arange(0, BLOCK)
        exists = index < width
        channel = tl.program_id(0) % groups * width + index
        place = tl.program_id(0) * width + index
        mean = rough + correction - tl.load(embedding + place, mask=index < width * has_embedding, other=0.0)
        scale = rstd * tl.load(weight + channel, mask=exists, other=0.0)
        shift = tl.load(bias + channel, mask=exists, other=0.0) - mean * scale
        tl.store(out + place, mean, mask=exists)
        tl.store(out + spacing + place, tl.zeros([BLOCK], tl.float32) + rstd, mask=exists)
        tl.store(out + 2 * spacing + place, scale, mask=exists)
        tl.store(out + 3 * spacing + place, shift, mask=exists)


def norm_terms(
    sums: tl.tensor, factors: tl.tensor, of_weight: tl.tensor, of_bias: tl.tensor, terms: tl.tensor, slopes: tl.tensor,
    batch: tl.int32, width: tl.int32, parts: tl.int32, share: tl.float32, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:
    """As `monai_ext.ops.norm.finish_norm_backward`. A group has a program for each sample, and one for the weights."""
    channels = tl.num_programs(0) * width
    spacing = batch * channels
    first = tl.program_id(0) * width
    rows = tl.arange(0, ROWS)
    if tl.program_id(1) == batch:
        for start in range(0, width, ROWS):
            exists = start + rows < width
            weight = tl.zeros([ROWS], tl.float32)
            bias = tl.zeros([ROWS], tl.float32)
            for sample in range(batch):
                place = sample * channels + first + start + rows
                plain, centred = _channel_sums(sums, place, exists, spacing, parts, BLOCK)
                weight += centred * tl.load(factors + spacing + place, mask=exists, other=0.0)
                bias += plain
            tl.store(of_weight + first + start + rows, weight, mask=exists)
            tl.store(of_bias + first + start + rows, bias, mask=exists)
    else:
        places = tl.program_id(1) * channels + first + rows
        term = tl.zeros([ROWS], tl.float32)
        slope = tl.zeros([ROWS], tl.float32)
        for start in range(0, width, ROWS):
            exists = start + rows < width
            plain, centred = _channel_sums(sums, places + start, exists, spacing, parts, BLOCK)
            rstd = tl.load(factors + spacing + places + start, mask=exists, other=0.0)
            scale = tl.load(factors + 2 * spacing + places + start, mask=exists, other=0.0) * -share
            term += plain * scale
            slope += centred * rstd * scale * rstd
        zeros = tl.zeros([ROWS], tl.float32)
        for start in range(0, width, ROWS):
            tl.store(terms + places + start, zeros + tl.sum(term, 0), mask=start + rows < width)
            tl.store(slopes + places + start, zeros + tl.sum(slope, 0), mask=start + rows < width)


def activate(
    source: tl.tensor, sn: tl.int64, sx: tl.int64, sy: tl.int64, sz: tl.int64,
    out: tl.tensor, on: tl.int64, ox: tl.int64, oy: tl.int64, oz: tl.int64,
    factors: tl.tensor, has_norm: tl.int32, silu: tl.int32,
    mx: tl.int32, my: tl.int32, mz: tl.int32, px: tl.int32, py: tl.int32, pz: tl.int32,
    nx: tl.int32, ny: tl.int32, nz: tl.int32, channels: tl.int32, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    """Norm, SiLU and padding. The source has the lengths m, and starts at p in the result."""
    x, y, z, exists = _place(tl.program_id(0), nx, ny, nz, ROWS)
    channel, wanted = _channels(channels, COLUMNS)
    inside = (x >= px) & (x < px + mx) & (y >= py) & (y < py + my) & (z >= pz) & (z < pz + mz)
    offsets = _offsets(sn, sx, sy, sz, x - px, y - py, z - pz, channel, channels)
    values = tl.load(source + offsets, mask=inside & wanted, other=0.0).to(tl.float32)
    values *= _factor(factors, 2, channel, channels, channel < channels * has_norm, 1.0)
    values += _factor(factors, 3, channel, channels, channel < channels * has_norm, 0.0)
    values = tl.where(silu != 0, values * tl.sigmoid(values), values)
    offsets = _offsets(on, ox, oy, oz, x, y, z, channel, channels)
    tl.store(out + offsets, tl.where(inside, values, 0.0), mask=exists & wanted)


def upsample(
    source: tl.tensor, sn: tl.int64, sx: tl.int64, sy: tl.int64, sz: tl.int64,
    out: tl.tensor, on: tl.int64, ox: tl.int64, oy: tl.int64, oz: tl.int64,
    mx: tl.int32, my: tl.int32, mz: tl.int32, bx: tl.int32, by: tl.int32, bz: tl.int32, far_weight: tl.float32,
    nx: tl.int32, ny: tl.int32, nz: tl.int32, channels: tl.int32, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    """Upsampling and padding. The source has the lengths m, and b says where it starts at a border."""
    x, y, z, exists = _place(tl.program_id(0), nx, ny, nz, ROWS)
    channel, wanted = _channels(channels, COLUMNS)
    near_x, far_x, inside_x = _neighbours(x, bx, mx)
    near_y, far_y, inside_y = _neighbours(y, by, my)
    near_z, far_z, inside_z = _neighbours(z, bz, mz)
    near_weight = 1 - far_weight
    mask = exists & inside_x & inside_y & inside_z & wanted
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for i in tl.static_range(2):
        for j in tl.static_range(2):
            for k in tl.static_range(2):
                at_x, at_y, at_z = far_x if i else near_x, far_y if j else near_y, far_z if k else near_z
                offsets = _offsets(sn, sx, sy, sz, at_x, at_y, at_z, channel, channels)
                share = (far_weight if i else near_weight) * (far_weight if j else near_weight)
                share *= far_weight if k else near_weight
                # Triton's interpreter can't `&` a mask with a comparison of scalar floats.
                is_read = tl.where(share > 0, mask, False)
                total += share * tl.load(source + offsets, mask=is_read, other=0.0).to(tl.float32)
    tl.store(out + _offsets(on, ox, oy, oz, x, y, z, channel, channels), total, mask=exists & wanted)


def upsample_backward(
    grad: tl.tensor, sn: tl.int64, sx: tl.int64, sy: tl.int64, sz: tl.int64,
    out: tl.tensor, on: tl.int64, ox: tl.int64, oy: tl.int64, oz: tl.int64,
    mx: tl.int32, my: tl.int32, mz: tl.int32, bx: tl.int32, by: tl.int32, bz: tl.int32, far_weight: tl.float32,
    nx: tl.int32, ny: tl.int32, nz: tl.int32, channels: tl.int32, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    """The adjoint of `upsample`. Each voxel gathers from the 4 × 4 × 4 that read it, so no sum needs atomics."""
    x, y, z, exists = _place(tl.program_id(0), nx, ny, nz, ROWS)
    channel, wanted = _channels(channels, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for taps in range(16):
        at_x, share_x = _reader(x, taps // 4, bx, nx, mx, far_weight)
        at_y, share_y = _reader(y, taps % 4, by, ny, my, far_weight)
        for tap in tl.static_range(4):
            at_z, share_z = _reader(z, tap, bz, nz, mz, far_weight)
            share = share_x * share_y * share_z
            offsets = _offsets(sn, sx, sy, sz, at_x, at_y, at_z, channel, channels)
            total += share * tl.load(grad + offsets, mask=exists & (share > 0) & wanted, other=0.0).to(tl.float32)
    tl.store(out + _offsets(on, ox, oy, oz, x, y, z, channel, channels), total, mask=exists & wanted)


def finish(
    source: tl.tensor, sn: tl.int64, sx: tl.int64, sy: tl.int64, sz: tl.int64,
    residual: tl.tensor, rn: tl.int64, rx: tl.int64, ry: tl.int64, rz: tl.int64,
    out: tl.tensor, on: tl.int64, ox: tl.int64, oy: tl.int64, oz: tl.int64,
    bias: tl.tensor, moments: tl.tensor, has_residual: tl.int32, stores: tl.int32, measures: tl.int32,
    nx: tl.int32, ny: tl.int32, nz: tl.int32, channels: tl.int32, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    """Add the bias and the residual, and take the moments of what is stored. Either may be switched off."""
    channel, wanted = _channels(channels, COLUMNS)
    added = tl.load(bias + channel, mask=channel < channels * stores, other=0.0)
    # Welford's running moments, for each row of the tile.
    counts = tl.zeros([ROWS, 1], tl.float32)
    means = tl.zeros([ROWS, COLUMNS], tl.float32)
    squares = tl.zeros([ROWS, COLUMNS], tl.float32)
    tile = tl.program_id(0)
    while tile * ROWS < nx * ny * nz:
        x, y, z, exists = _place(tile, nx, ny, nz, ROWS)
        mask = exists & wanted
        values = tl.load(source + _offsets(sn, sx, sy, sz, x, y, z, channel, channels), mask=mask, other=0.0)
        offsets = _offsets(rn, rx, ry, rz, x, y, z, channel, channels)
        others = tl.load(residual + offsets, mask=exists & (channel < channels * has_residual), other=0.0)
        values = (values.to(tl.float32) + added + others.to(tl.float32)).to(out.dtype.element_ty)
        offsets = _offsets(on, ox, oy, oz, x, y, z, channel, channels)
        tl.store(out + offsets, values, mask=exists & (channel < channels * stores))
        counts += exists.to(tl.float32)
        distances = tl.where(exists, values.to(tl.float32) - means, 0.0)
        steps = distances * (1 / tl.maximum(counts, 1.0))
        means += steps
        squares += distances * (distances - steps)
        tile += tl.num_programs(0)
    if measures != 0:
        count = tl.sum(counts, 0, keep_dims=True)
        mean = tl.sum(means * counts, 0, keep_dims=True) / count
        # That sum loses digits when the mean is large. The distances from its result are small, and give them back.
        mean += tl.sum((means - mean) * counts, 0, keep_dims=True) / count
        square = tl.sum(squares + counts * (means - mean) * (means - mean), 0, keep_dims=True)
        _store_sums(moments, 0, tl.broadcast_to(count, [1, COLUMNS]), channel, channels)
        _store_sums(moments, 1, mean, channel, channels)
        _store_sums(moments, 2, square, channel, channels)


def norm_sums(
    source: tl.tensor, sn: tl.int64, sx: tl.int64, sy: tl.int64, sz: tl.int64,
    grad: tl.tensor, gn: tl.int64, gx: tl.int64, gy: tl.int64, gz: tl.int64,
    factors: tl.tensor, sums: tl.tensor, silu: tl.int32,
    nx: tl.int32, ny: tl.int32, nz: tl.int32, channels: tl.int32, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    """The sums of g and of g · (x − mean), where g is the gradient taken back through SiLU."""
    channel, wanted = _channels(channels, COLUMNS)
    mean = _factor(factors, 0, channel, channels, wanted, 0.0)
    scale = _factor(factors, 2, channel, channels, wanted, 0.0)
    shift = _factor(factors, 3, channel, channels, wanted, 0.0)
    plain = tl.zeros([ROWS, COLUMNS], tl.float32)
    centred = tl.zeros([ROWS, COLUMNS], tl.float32)
    tile = tl.program_id(0)
    while tile * ROWS < nx * ny * nz:
        x, y, z, exists = _place(tile, nx, ny, nz, ROWS)
        offsets = _offsets(sn, sx, sy, sz, x, y, z, channel, channels)
        values = tl.load(source + offsets, mask=exists & wanted, other=0.0).to(tl.float32)
        offsets = _offsets(gn, gx, gy, gz, x, y, z, channel, channels)
        g = tl.load(grad + offsets, mask=exists & wanted, other=0.0).to(tl.float32)
        g = _through_silu(g, values * scale + shift, silu)
        plain += g
        centred += g * (values - mean)
        tile += tl.num_programs(0)
    _store_sums(sums, 0, tl.sum(plain, 0, keep_dims=True), channel, channels)
    _store_sums(sums, 1, tl.sum(centred, 0, keep_dims=True), channel, channels)


def norm_backward(
    source: tl.tensor, sn: tl.int64, sx: tl.int64, sy: tl.int64, sz: tl.int64,
    grad: tl.tensor, gn: tl.int64, gx: tl.int64, gy: tl.int64, gz: tl.int64,
    factors: tl.tensor, terms: tl.tensor, slopes: tl.tensor, silu: tl.int32,
    nx: tl.int32, ny: tl.int32, nz: tl.int32, channels: tl.int32, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:
    """Overwrite the gradient with `g * scale + term + slope * (x − mean)`. It computes g again, to save a store."""
    x, y, z, exists = _place(tl.program_id(0), nx, ny, nz, ROWS)
    channel, wanted = _channels(channels, COLUMNS)
    scale = _factor(factors, 2, channel, channels, wanted, 0.0)
    offsets = _offsets(sn, sx, sy, sz, x, y, z, channel, channels)
    values = tl.load(source + offsets, mask=exists & wanted, other=0.0).to(tl.float32)
    offsets = _offsets(gn, gx, gy, gz, x, y, z, channel, channels)
    g = tl.load(grad + offsets, mask=exists & wanted, other=0.0).to(tl.float32)
    g = _through_silu(g, values * scale + _factor(factors, 3, channel, channels, wanted, 0.0), silu)
    result = g * scale + _factor(terms, 0, channel, channels, wanted, 0.0)
    centred = values - _factor(factors, 0, channel, channels, wanted, 0.0)
    result += _factor(slopes, 0, channel, channels, wanted, 0.0) * centred
    tl.store(grad + offsets, result, mask=exists & wanted)
# fmt: on
