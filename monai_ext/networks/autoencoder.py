"""The drop-ins for MONAI's `AutoencoderKlMaisi` and `AutoencoderKL`."""

from __future__ import annotations

import os
from collections.abc import Sequence

import torch.distributed as dist

from monai_ext.execution.settings import Settings
from monai_ext.networks.architecture import Level, MaisiDecoder, MaisiEncoder
from monai_ext.networks.arguments import checked_architecture
from monai_ext.networks.autoencoder_base import Autoencoder
from monai_ext.networks.blocks import LayerFactory
from monai_ext.networks.weights.state_dicts import PLAIN
from monai_ext.utils.arguments import flag


class AutoencoderKlMaisi(Autoencoder):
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

    Example:
        >>> import torch
        >>> autoencoder = AutoencoderKlMaisi(3, 1, 1, 1, (32, 32), (False, False), latent_channels=4, num_splits=2)
        >>> mu, sigma = autoencoder.encode(torch.rand(1, 1, 16, 16, 8))
        >>> autoencoder.decode(mu).shape
        torch.Size([1, 1, 16, 16, 8])
    """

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
        config = checked_architecture(locals(), "num_channels")
        self._execution = Settings(spatial_dims, num_splits, dim_split, spatial_group, max_memory, scratch_dir)
        self._execution.print_info = print_info
        # The parent's encoder and decoder are replaced below. MONAI's class draws their weights too, so a seed gives
        # both classes the same initial weights.
        inherited = {"channels" if name == "num_channels" else name: value for name, value in config.items()}
        super().__init__(**inherited, use_checkpoint=flag("use_checkpointing", use_checkpointing))

        norm = (norm_num_groups, norm_eps, flag("norm_float16", norm_float16))
        make = LayerFactory(spatial_dims, *norm, include_fc, use_combined_linear, use_flash_attention)
        levels = list(map(Level, config["num_channels"], config["num_res_blocks"], config["attention_levels"]))
        encoder = MaisiEncoder(make, levels, in_channels, latent_channels, with_encoder_nonlocal_attn)
        decoder = MaisiDecoder(
            make, levels, latent_channels, out_channels, with_decoder_nonlocal_attn, use_convtranspose
        )
        self.add_module("encoder", encoder)
        self.add_module("decoder", decoder)
        self._use_engine(config)


class AutoencoderKL(Autoencoder):
    """MONAI's plain `AutoencoderKL`, which it extends, with all that `AutoencoderKlMaisi` adds.

    It has the arguments, defaults, weights and results of MONAI's class. `use_checkpoint` recomputes block by block.
    `num_splits` and the arguments after it are those of `AutoencoderKlMaisi`, and attributes too.

    Example:
        >>> import torch
        >>> autoencoder = AutoencoderKL(3, channels=(32, 32), attention_levels=(False, False), num_res_blocks=1)
        >>> autoencoder.max_memory = "1GB"
        >>> with torch.no_grad():
        ...     autoencoder.reconstruct(torch.rand(1, 1, 16, 16, 8)).shape
        torch.Size([1, 1, 16, 16, 8])
    """

    saved_as = PLAIN

    def __init__(
        self,
        spatial_dims: int,
        in_channels: int = 1,
        out_channels: int = 1,
        num_res_blocks: Sequence[int] | int = (2, 2, 2, 2),
        channels: Sequence[int] = (32, 64, 64, 64),
        attention_levels: Sequence[bool] = (False, False, True, True),
        latent_channels: int = 3,
        norm_num_groups: int = 32,
        norm_eps: float = 1e-6,
        with_encoder_nonlocal_attn: bool = True,
        with_decoder_nonlocal_attn: bool = True,
        use_checkpoint: bool = False,
        use_convtranspose: bool = False,
        include_fc: bool = True,
        use_combined_linear: bool = False,
        use_flash_attention: bool = False,
        *,
        num_splits: int = 1,
        dim_split: int = 0,
        spatial_group: dist.ProcessGroup | None = None,
        max_memory: int | str | None = None,
        scratch_dir: str | os.PathLike | None = None,
    ) -> None:
        config = checked_architecture(locals(), "channels")
        self._execution = Settings(spatial_dims, num_splits, dim_split, spatial_group, max_memory, scratch_dir)
        super().__init__(**config, use_checkpoint=use_checkpoint)
        self._use_engine(config)
