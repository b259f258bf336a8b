"""The options that every command and config shares: where, in which precision and in how many pieces to run."""

from __future__ import annotations

import copy
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from tqdm import tqdm

from monai_ext.execution.progress import report_progress
from monai_ext.networks.weights.loading import Autoencoder, autoencoder_from_pretrained
from monai_ext.ops.cuda.choice import supports_bfloat16
from monai_ext.parallel import init_layout
from monai_ext.parallel.ranks import all_gather
from monai_ext.runtime.compilation import call_compiled
from monai_ext.runtime.devices import choose_device
from monai_ext.runtime.windows import Direction, Windows, run_in_windows
from monai_ext.settings.shared import RuntimeSettings
from monai_ext.utils.hardware import cpu_flags, free_memory, is_out_of_memory
from monai_ext.utils.sizes import format_size, parse_size

logger = logging.getLogger(__name__)

# The instruction sets of x86 and Arm that compute in each 16-bit type.
_NATIVE = {"bfloat16": {"avx512_bf16", "amx_bf16", "bf16"}, "float16": {"avx512_fp16", "amx_fp16", "asimdhp"}}
# The rest is for reading and writing scans meanwhile, and for other programs.
_FRACTION_OF_FREE_MEMORY = 0.7
_FRACTION_AFTER_RUNNING_OUT = 0.6
_LONG_PASS_SECONDS = 10
_BAR = "{l_bar}{bar}| {elapsed} so far, {remaining} left"


class Runtime(RuntimeSettings):
    """Runs the autoencoder as the user asked. Under `torchrun`, making one joins the other processes.

    Its arguments are the commands' options for running the networks, with the same defaults.

    Attributes:
        precision: the one in use, so never `auto`.

    Example:
        >>> runtime = Runtime(max_memory="2GB", device="cpu")
        >>> runtime.precision
        'float32'
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim_split not in (None, 0, 1, 2):
            raise ValueError(f"dim_split is {self.dim_split}, but it must be a spatial axis: 0, 1 or 2.")
        if self.scratch_dir is not None and not os.path.isdir(self.scratch_dir):
            raise ValueError(f"scratch_dir is {self.scratch_dir}, which isn't a folder. Make it first.")
        self.max_memory = None if self.max_memory is None else parse_size(self.max_memory)
        self.windows = None if self.window is None else Windows.parse(self.window)
        self.device = choose_device(self.device)
        self._is_auto = self.precision == "auto"
        self.precision = _choose_precision(self.precision, self.device)
        self.layout = init_layout(self.num_splits, self.ranks_per_volume, self.device)
        self._set_tf32()

    @property
    def overflow_cure(self) -> str:
        """The advice for a result that overflowed in float16 on this device, as a sentence without its full stop."""
        return "Use --precision bfloat16 or float32" if supports_bfloat16(self.device) else "Use --precision float32"

    def continuing(self, precision: str) -> Runtime:
        """The runtime for adding to a cache or a training run of this precision. Only `auto` gives way to it."""
        if not self._is_auto or precision == self.precision:
            return self
        if self.layout.is_main:
            logger.info(f"Continuing in {precision}, the precision of the earlier work.")
        runtime = copy.copy(self)
        runtime.precision = _choose_precision(precision, self.device)
        runtime._set_tf32()
        return runtime

    def load(self, weights: str | os.PathLike) -> Autoencoder:
        """The autoencoder with these weights, of whichever class they belong to, ready for `encode` and `decode`."""
        return self.place(autoencoder_from_pretrained(weights, norm_float16=True))

    def place(self, vae: Autoencoder) -> Autoencoder:
        """Move `vae` to the device, and give it the split."""
        vae.num_splits = self.num_splits
        vae.spatial_group = self.layout.group
        vae.scratch_dir = self.scratch_dir
        if self.dim_split is not None:
            vae.dim_split = self.dim_split
        return vae.to(self.device)

    def split_axis(self, size: Sequence[int]) -> int:
        """The `dim_split` for a volume of this spatial size."""
        return list(size).index(max(size)) if self.dim_split is None else self.dim_split

    def autocast(self) -> torch.autocast:
        """The context in which to compute in the chosen precision."""
        self._set_tf32()
        if self.precision in _NATIVE:
            return torch.autocast(self.device.type, getattr(torch, self.precision))
        return torch.autocast(self.device.type, enabled=False)

    def encode(self, vae: Autoencoder, image: Tensor) -> tuple[Tensor, Tensor]:
        """μ and σ of a batch of images `[N, C, X, Y, Z]`, as float32 on the CPU.

        A one-channel autoencoder encodes each of the C contrasts alone, and their latents follow one another along
        the channels.
        """
        contrasts = image.split(1, dim=1) if vae.config["in_channels"] == 1 and image.ndim == 5 else [image]
        means, deviations = zip(*(self._infer(vae, "encode", x).chunk(2, dim=1) for x in contrasts), strict=True)
        return torch.cat(means, dim=1), torch.cat(deviations, dim=1)

    def decode(self, vae: Autoencoder, latent: Tensor) -> Tensor:
        """The images of a batch of latents, as float32 on the CPU. Several contrasts are laid out as by `encode`."""
        if vae.config["in_channels"] > 1 or latent.ndim != 5 or latent.shape[1] <= vae.latent_channels:
            return self._infer(vae, "decode", latent)
        parts = latent.split(vae.latent_channels, dim=1)
        # Filled in place, because concatenating would hold all contrasts twice.
        images = torch.empty(len(latent), len(parts), *(length * vae.downsampling for length in latent.shape[2:]))
        for contrast, x in enumerate(parts):
            images[:, contrast : contrast + 1] = self._infer(vae, "decode", x)
        return images

    def least_memory(self, vae: Autoencoder, step: Direction, size: Sequence[int]) -> int:
        """The smallest `max_memory` with which `encode` or `decode` accepts one input of this spatial size."""
        channels = vae.config["in_channels"] if step == "encode" else vae.latent_channels
        shape = [1, channels, *self._window(vae, step, size)]
        with self.autocast(), self._configured(vae, shape):
            return vae.estimate_memory(shape, step).minimum

    def _set_tf32(self) -> None:
        if self.device.type == "cuda":  # For the whole process, because backward passes must obey it too.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = self.precision != "float32"

    def _window(self, vae: Autoencoder, step: Direction, size: Sequence[int]) -> list[int]:
        return self.windows.size_for(step, size, vae.downsampling) if self.windows else list(size)

    def _infer(self, vae: Autoencoder, step: Direction, x: Tensor) -> Tensor:
        """The decoder's image, or the encoder's μ and σ along the channels."""
        # Converted where it is: a copy to a GPU that is strided or changes the type takes a slow detour.
        x = x.as_subclass(Tensor).detach().float().contiguous()
        window = self._window(vae, step, x.shape[2:])
        if window == list(x.shape[2:]):
            result = self._pass(vae, step, x)
        else:
            result = run_in_windows(partial(self._pass, vae, step), x, window)
        if self.precision == "float16" and not is_finite(result):
            raise ValueError(
                f"The {step}r overflowed in float16, and gave NaN or infinite values. {self.overflow_cure}. "
                "A cache that already holds float16 latents then needs --replace."
            )
        return result

    def _pass(self, vae: Autoencoder, step: Direction, x: Tensor) -> Tensor:
        """One call of the network. A budget that the user didn't set is chosen here, and lowered if it is too large."""
        x = x.contiguous().to(self.device)
        with torch.no_grad(), self.autocast(), self._configured(vae, x.shape):
            if vae.max_memory is not None:
                return self._call(vae, step, x)
            vae.max_memory = self._budget(vae, step, x.shape)
            while True:
                try:
                    return self._call(vae, step, x)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    estimate = vae.estimate_memory(x.shape, step)
                    tried = min(estimate.peak, vae.max_memory or estimate.peak)
                    # The other ranks of a group are in the middle of the pass, and can't start again with this one.
                    if self.layout.group is not None or tried <= estimate.minimum:
                        raise
                # Outside the handler, whose traceback holds on to the activations.
                torch.cuda.empty_cache()
                vae.max_memory = budget = max(int(tried * _FRACTION_AFTER_RUNNING_OUT), estimate.minimum)
                logger.warning(f"{self.device} ran out of memory. Trying again within {format_size(budget)}.")

    def _call(self, vae: Autoencoder, step: Direction, x: Tensor) -> Tensor:
        method: Callable = getattr(vae, step)
        if self.compile and vae.max_memory is None and self.layout.group is None:
            result = call_compiled(method, x)
        else:
            with self._progress(step):
                result = method(x)
        if step == "encode":
            result = torch.cat([part.float() for part in result], dim=1)
        return result.float().contiguous().cpu()

    @contextmanager
    def _configured(self, vae: Autoencoder, shape: Sequence[int]) -> Iterator[None]:
        """Set the network up for an input of this shape, and leave it as it was afterwards."""
        before = vae.max_memory, vae.dim_split
        vae.max_memory = self.max_memory or vae.max_memory
        if vae.num_splits > 1:  # Otherwise the axis means nothing, and changing it would make the compiler start again.
            vae.dim_split = self.split_axis(shape[2:])
        try:
            yield
        finally:
            vae.max_memory, vae.dim_split = before

    def _budget(self, vae: Autoencoder, step: Direction, shape: Sequence[int]) -> int | None:
        """A fraction of the free memory, or None if the pass fits into that anyway."""
        free = self._least_free_memory()
        if free is None:
            return None
        allowed = int(free * _FRACTION_OF_FREE_MEMORY)
        estimate = vae.estimate_memory(shape, step)
        if estimate.peak <= allowed:
            return None
        budget = max(allowed, estimate.minimum)
        logger.info(f"A volume of {tuple(shape)} doesn't fit, so it streams through {format_size(budget)}.")
        return budget

    def _least_free_memory(self) -> int | None:
        """The least free memory among the ranks that share a volume, since one budget must suit them all."""
        free = free_memory(self.device)
        if self.layout.group is None:
            return free
        known = all_gather(torch.tensor([-1 if free is None else free], device=self.device), self.layout.group)
        return min((size for size in known.flatten().tolist() if size >= 0), default=None)

    @contextmanager
    def _progress(self, step: Direction) -> Iterator[None]:
        """A bar with the time that is left, which appears only if the pass is long."""
        hidden = None if self.layout.is_main else True
        bar = tqdm(desc=step, total=1, bar_format=_BAR, leave=False, delay=_LONG_PASS_SECONDS, disable=hidden)
        with bar, report_progress(lambda done, total: bar.update(done / total - bar.n)):
            yield


def is_finite(x: Tensor) -> bool:
    """Whether no value is NaN or infinite. Unlike `torch.isfinite`, this makes no copy of a large image."""
    return bool(x.amin().isfinite() and x.amax().isfinite())


def _choose_precision(precision: str, device: torch.device) -> str:
    if precision == "auto":
        return "float16" if device.type == "cuda" else "float32"
    if precision == "tf32" and device.type != "cuda":
        raise ValueError(f"The precision tf32 exists only on CUDA, but the device is {device}. Use float32.")
    if precision == "bfloat16" and not supports_bfloat16(device):
        major, minor = torch.cuda.get_device_capability(device)
        raise ValueError(
            f"The precision bfloat16 needs a GPU of compute capability 8 or more, but {device} has {major}.{minor}. "
            "Use --precision float16 or float32. To add to a cache or a training that is in bfloat16, use a newer GPU."
        )
    flags = cpu_flags() if device.type == "cpu" else None
    if precision in _NATIVE and flags is not None and not flags & _NATIVE[precision]:
        logger.warning(f"This processor only emulates {precision}: it saves memory, but float32 is faster.")
    return precision
