"""The drop-in for MONAI's `AutoencoderKlMaisi`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, Literal

import torch
import torch.distributed as dist
from monai.data import MetaTensor
from monai.networks.nets import AutoencoderKL
from torch import Tensor, nn

from monai_ext.execution import modes
from monai_ext.execution.settings import Settings
from monai_ext.networks.architecture import Level, MaisiDecoder, MaisiEncoder
from monai_ext.networks.arguments import checked_architecture
from monai_ext.networks.blocks import LayerFactory
from monai_ext.networks.weights.pretrained import PretrainedMixin
from monai_ext.parallel.agreement import check_settings
from monai_ext.parallel.budget import MemoryEstimate
from monai_ext.parallel.ranks import broadcast_, with_one_gradient
from monai_ext.utils.arguments import flag

__all__ = ["AutoencoderKlMaisi"]


def _setting(name: str) -> Any:
    """An attribute of the network that lives in its `Settings`."""
    return property(lambda self: getattr(self._execution, name), lambda self, v: setattr(self._execution, name, v))


def _described_like(image: Tensor, source: Tensor) -> Tensor:
    """A reconstruction lies on its source's grid, so it gets the source's affine and other metadata, if any."""
    return MetaTensor(image).copy_meta_from(source) if isinstance(source, MetaTensor) else image


class AutoencoderKlMaisi(PretrainedMixin, AutoencoderKL):
    """The MAISI autoencoder, with the arguments, weights and results of MONAI's class of the same name.

    `num_splits`, `dim_split`, `spatial_group`, `max_memory` and `scratch_dir` say how a volume is run, and never
    change what comes out beyond rounding. They are attributes too, and may be set between calls.

    Args:
        spatial_dims: the number of spatial axes: 3, 2 or 1.
        in_channels: the channels of the image.
        out_channels: the channels of the reconstruction.
        num_res_blocks: the residual blocks at each level, or one number for all.
        num_channels: the channels at each level. Every level after the first halves each axis.
        attention_levels: whether attention follows each residual block, for each level.
        latent_channels: the channels of the latent.
        norm_num_groups: the groups of every GroupNorm.
        norm_eps: the epsilon of every GroupNorm.
        with_encoder_nonlocal_attn: whether the encoder ends with attention between two residual blocks.
        with_decoder_nonlocal_attn: whether the decoder starts with the same.
        include_fc: whether attention has an output projection.
        use_combined_linear: whether attention's query, key and value come from one layer.
        use_flash_attention: whether MONAI's attention block uses PyTorch's fused kernel.
        use_checkpointing: whether residual and attention blocks are recomputed in the backward pass.
        use_convtranspose: whether to upsample by transposed convolution instead of interpolation.
        num_splits: into how many slabs to cut a volume; fewer if the axis is too short. 1 or less is the fast path.
        dim_split: the spatial axis along which the ranks of `spatial_group` share a volume.
        norm_float16: whether norms give float16, not float32, under float16 autocast. No effect in other precisions.
        print_info: whether to log the plan of each pass that has one.
        save_mem: accepted for MONAI's configs. It has no effect: emptying CUDA's cache doesn't lower the peak.
        spatial_group: ranks that share each volume when `num_splits` > 1. Each passes the same whole input, holds
            only its share of the activations, and gets the whole output and the whole gradients.
        max_memory: a bound on what one inference call adds to the device's peak memory, its output included, in bytes
            or as text such as `"8GB"`. Activations that don't fit are recomputed or, as a last resort, offloaded.
        scratch_dir: the folder for offloaded activations. By default, the system's temporary folder.
    """

    encoder: MaisiEncoder
    decoder: MaisiDecoder

    num_splits = _setting("num_splits")
    dim_split = _setting("dim_split")
    spatial_group = _setting("spatial_group")
    max_memory = _setting("max_memory")
    scratch_dir = _setting("scratch_dir")
    use_checkpoint = _setting("use_checkpoint")

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int,
        out_channels: int,
        num_res_blocks: Sequence[int] | int,
        num_channels: Sequence[int],
        attention_levels: Sequence[bool],
        latent_channels: int = 3,
        norm_num_groups: int = 32,
        norm_eps: float = 1e-6,
        with_encoder_nonlocal_attn: bool = False,
        with_decoder_nonlocal_attn: bool = False,
        include_fc: bool = False,
        use_combined_linear: bool = False,
        use_flash_attention: bool = False,
        use_checkpointing: bool = False,
        use_convtranspose: bool = False,
        num_splits: int = 1,
        dim_split: int = 0,
        norm_float16: bool = False,
        print_info: bool = False,
        save_mem: bool = True,
        *,
        spatial_group: dist.ProcessGroup | None = None,
        max_memory: int | str | None = None,
        scratch_dir: str | os.PathLike | None = None,
    ) -> None:
        config = checked_architecture(
            spatial_dims=spatial_dims,
            in_channels=in_channels,
            out_channels=out_channels,
            num_res_blocks=num_res_blocks,
            num_channels=num_channels,
            attention_levels=attention_levels,
            latent_channels=latent_channels,
            norm_num_groups=norm_num_groups,
            norm_eps=norm_eps,
            with_encoder_nonlocal_attn=with_encoder_nonlocal_attn,
            with_decoder_nonlocal_attn=with_decoder_nonlocal_attn,
            include_fc=include_fc,
            use_combined_linear=use_combined_linear,
            use_flash_attention=use_flash_attention,
            use_convtranspose=use_convtranspose,
        )
        self._execution = execution = Settings(spatial_dims, num_splits, dim_split, spatial_group)
        self.max_memory, self.scratch_dir, execution.print_info = max_memory, scratch_dir, print_info
        execution.check_group()
        # The parent's encoder and decoder are replaced below. MONAI's class draws their weights too, so a seed gives
        # both classes the same initial weights.
        inherited = {"channels" if name == "num_channels" else name: value for name, value in config.items()}
        super().__init__(**inherited, use_checkpoint=flag("use_checkpointing", use_checkpointing))

        norm = (norm_num_groups, norm_eps, flag("norm_float16", norm_float16))
        make = LayerFactory(spatial_dims, *norm, include_fc, use_combined_linear, use_flash_attention)
        levels = list(map(Level, config["num_channels"], config["num_res_blocks"], config["attention_levels"]))
        self.encoder = MaisiEncoder(make, levels, in_channels, latent_channels, with_encoder_nonlocal_attn, execution)
        self.decoder = MaisiDecoder(
            make, levels, latent_channels, out_channels, with_decoder_nonlocal_attn, use_convtranspose, execution
        )
        self.config = config

    @property
    def downsampling(self) -> int:
        """How many times shorter each axis of the latent is than the image's."""
        return self.encoder.stride

    def encode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean μ and the standard deviation σ of the latent.

        Args:
            x: `[N, in_channels, X, Y, Z]`.

        Returns:
            Two tensors `[N, latent_channels, X // f, Y // f, Z // f]`, where f is `downsampling`.
        """
        h = self.encoder(x)
        log_variance = self._on_every_rank(self.quant_conv_log_sigma, h).clamp(-30.0, 20.0)
        # Contiguous, because the layout decides which voxel gets which random number.
        return self._on_every_rank(self.quant_conv_mu, h).contiguous(), (0.5 * log_variance).exp().contiguous()

    def sampling(self, z_mu: Tensor, z_sigma: Tensor) -> Tensor:
        """A draw of μ + σ·ε. All ranks of a `spatial_group` get the same ε."""
        noise, group = torch.randn_like(z_sigma), self._execution.group
        if group is not None and not modes.capturing():
            check_settings({"the sample": (*noise.shape, noise.dtype)}, group, noise.device)
            noise = broadcast_(noise.contiguous(), 0, group)
        return z_mu + z_sigma * noise

    def decode(self, z: Tensor) -> Tensor:
        """The image of a latent.

        Args:
            z: `[N, latent_channels, X, Y, Z]`.

        Returns:
            `[N, out_channels, X·f, Y·f, Z·f]`, where f is `downsampling`.
        """
        return self.decoder(self._on_every_rank(self.post_quant_conv, self.decoder.check_input(z))).contiguous()

    def reconstruct(self, x: Tensor) -> Tensor:
        """The image decoded from μ."""
        self._check_round_trip(x)
        return _described_like(super().reconstruct(x), x)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The image decoded from a sample of the latent, with μ and σ."""
        self._check_round_trip(x)
        image, mu, sigma = super().forward(x)
        return _described_like(image, x), mu, sigma

    def enable_gradient_checkpointing(self) -> None:
        """Keep only the input of each residual and attention block, and recompute the rest in the backward pass."""
        self.use_checkpoint = True

    def disable_gradient_checkpointing(self) -> None:
        """Undo `enable_gradient_checkpointing`."""
        self.use_checkpoint = False

    def estimate_memory(
        self, shape: Sequence[int], step: Literal["encode", "decode", "reconstruct"] = "reconstruct"
    ) -> MemoryEstimate:
        """What an inference call would need, with the present settings, device and precision. Nothing is run.

        Args:
            shape: of the call's input, `[N, C, X, Y, Z]`: the latent's for `"decode"`, otherwise the image's.
            step: the method that would be called.
        """
        if step not in ("encode", "decode", "reconstruct"):
            raise ValueError(f"step is {step!r}, but it must be 'encode', 'decode' or 'reconstruct'.")
        if step != "reconstruct":
            return (self.encoder if step == "encode" else self.decoder).make_pass(shape).estimate()
        encode = self.estimate_memory(shape, "encode")
        decode = self.estimate_memory(self._latent_shape(shape), "decode")
        return MemoryEstimate(*map(max, astuple(encode), astuple(decode)))

    def _on_every_rank(self, layer: nn.Module, x: Tensor) -> Tensor:
        """Call one of the 1×1×1 convolutions around the latent, which the ranks of a group all compute whole."""
        group = self._execution.group
        if group is None or not torch.is_grad_enabled() or modes.capturing():
            return layer(x)
        weights = {name: with_one_gradient(weight, group) for name, weight in layer.named_parameters()}
        return torch.func.functional_call(layer, weights, x)

    def _latent_shape(self, shape: Sequence[int]) -> list[int]:
        return [shape[0], self.latent_channels, *(length // self.downsampling for length in shape[2:])]

    def _check_round_trip(self, x: Tensor) -> None:
        """Refuse a budget or a disk that the decoder would refuse, before the encoder has done its work."""
        if self.max_memory is not None and not torch.is_grad_enabled() and not torch.compiler.is_compiling():
            shape = self.encoder.check_input(x).shape
            encode, decode = self.encoder.make_pass(shape), self.decoder.make_pass(self._latent_shape(shape))
            encode.check_budget(and_then=decode)
