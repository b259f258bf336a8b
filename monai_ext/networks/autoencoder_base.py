"""What our two autoencoders add to MONAI's: the engine, its settings, and memory estimates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any, Literal

import torch
from monai.data import MetaTensor
from monai.networks.nets import AutoencoderKL
from torch import Tensor, nn

from monai_ext.execution import modes
from monai_ext.execution.settings import Settings
from monai_ext.networks.sequence import PlannedSequence, plan_passes_of
from monai_ext.networks.weights.pretrained import PretrainedMixin
from monai_ext.parallel.agreement import check_settings
from monai_ext.parallel.budget import MemoryEstimate
from monai_ext.parallel.ranks import broadcast_, with_one_gradient


def _setting(name: str) -> Any:
    """An attribute of the network that lives in its `Settings`."""
    return property(lambda self: getattr(self._execution, name), lambda self, v: setattr(self._execution, name, v))


def _described_like(image: Tensor, source: Tensor) -> Tensor:
    """A reconstruction lies on its source's grid, so it gets the source's affine and other metadata, if any."""
    return MetaTensor(image).copy_meta_from(source) if isinstance(source, MetaTensor) else image


def _largest_activation(channels: Sequence[int], dims: int) -> int:
    """A bound on the elements of any activation for each voxel of the latent. `channels` starts with the image's."""
    levels = len(channels) - 1
    # A level's channels also appear one level finer, between the upsampling and the next block.
    return max(max(channels[i : i + 3]) << dims * (levels - 1 - i) for i in range(levels))


class Autoencoder(PretrainedMixin, AutoencoderKL):
    """The base of `AutoencoderKlMaisi` and `AutoencoderKL`. Their constructors end by calling `_use_engine`."""

    encoder: PlannedSequence
    decoder: PlannedSequence
    _execution: Settings

    num_splits = _setting("num_splits")
    dim_split = _setting("dim_split")
    spatial_group = _setting("spatial_group")
    max_memory = _setting("max_memory")
    scratch_dir = _setting("scratch_dir")
    use_checkpoint = _setting("use_checkpoint")

    def _use_engine(self, config: dict[str, Any]) -> None:
        """Put the engine under the encoder and the decoder that `config` describes."""
        self.config = config
        widths = config.get("num_channels") or config["channels"]
        inputs = config["in_channels"]
        latent = config["latent_channels"]
        dims = config["spatial_dims"]
        largest = _largest_activation([inputs, *widths], dims)
        plan_passes_of(self.encoder, self._execution, inputs, latent, 2 ** (len(widths) - 1), largest)
        largest = _largest_activation([config["out_channels"], *widths], dims)
        plan_passes_of(self.decoder, self._execution, latent, latent, 1, largest)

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
        noise = torch.randn_like(z_sigma)
        group = self._execution.group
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
            encode = self.encoder.make_pass(shape)
            decode = self.decoder.make_pass(self._latent_shape(shape))
            encode.check_budget(and_then=decode)
