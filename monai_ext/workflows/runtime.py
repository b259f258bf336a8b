"""The options that every command and config shares: where, in which precision and in how many pieces to run."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch
from torch import Tensor
from tqdm import tqdm

from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.networks.blocks import MaisiResBlock
from monai_ext.parallel import init_layout
from monai_ext.parallel.ranks import all_gather
from monai_ext.utils.arguments import flag, integer
from monai_ext.utils.hardware import cpu_flags, free_memory
from monai_ext.utils.sizes import format_size, parse_size
from monai_ext.workflows.compilation import Compiler

logger = logging.getLogger(__name__)

PRECISIONS = ("float32", "tf32", "bfloat16", "float16")

# The instruction sets of x86 and Arm that compute in each 16-bit type.
_NATIVE = {"bfloat16": {"avx512_bf16", "amx_bf16", "bf16"}, "float16": {"avx512_fp16", "amx_fp16", "asimdhp"}}
# The rest is for reading and writing scans meanwhile, and for other programs.
_SHARE_OF_FREE_MEMORY = 0.7
_LONG_PASS_SECONDS = 10


class Runtime:
    """Runs the autoencoder as the user asked. Under `torchrun`, making one joins the other processes.

    Args:
        num_splits: the network's `num_splits`.
        max_memory: the network's `max_memory`. By default, a share of the memory that is free when a pass starts.
        precision: `float32`; `tf32`, which is float32 with CUDA's TensorFloat-32; `bfloat16` or `float16`, by autocast.
        ranks_per_volume: how many processes share a volume. By default, `gcd(num_splits, number of processes)`.
        device: by default this rank's GPU if there is one, otherwise the CPU.
        compile: whether to run inference through `torch.compile`.
        scratch_dir: where activations that don't fit in `max_memory` are parked.
    """

    def __init__(
        self,
        num_splits: int = 1,
        max_memory: int | str | None = None,
        precision: str = "float32",
        ranks_per_volume: int | None = None,
        device: torch.device | str | None = None,
        compile: bool = False,
        scratch_dir: str | os.PathLike | None = None,
    ) -> None:
        self.num_splits = integer("num_splits", num_splits, None)
        self.max_memory = None if max_memory is None else parse_size(max_memory)
        self.device = _choose_device(device)
        self.precision = _check_precision(precision, self.device)
        if scratch_dir is not None and not os.path.isdir(scratch_dir):
            raise ValueError(f"scratch_dir is {scratch_dir}, which isn't a folder. Make it first.")
        self.scratch_dir = scratch_dir
        self._compiler = Compiler() if flag("compile", compile) else None
        self.layout = init_layout(self.num_splits, ranks_per_volume, self.device)
        if self.device.type == "cuda":  # For the whole process, because backward passes must obey it too.
            torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision != "float32"

    def load(self, weights: str | os.PathLike) -> AutoencoderKlMaisi:
        """The autoencoder with these weights, ready for `encode` and `decode`."""
        return self.place(AutoencoderKlMaisi.from_pretrained(weights, norm_float16=True))

    def place(self, vae: AutoencoderKlMaisi) -> AutoencoderKlMaisi:
        """Move `vae` to the device, and give it the split."""
        vae.num_splits, vae.spatial_group, vae.scratch_dir = self.num_splits, self.layout.group, self.scratch_dir
        return vae.to(self.device)

    def autocast(self) -> torch.autocast:
        """The context in which to compute in the chosen precision."""
        if self.precision in _NATIVE:
            return torch.autocast(self.device.type, getattr(torch, self.precision))
        return torch.autocast(self.device.type, enabled=False)

    def encode(self, vae: AutoencoderKlMaisi, image: Tensor) -> tuple[Tensor, Tensor]:
        """μ and σ of a batch of images, as float32 on the CPU."""
        mu, sigma = self._infer(vae, "encode", image)
        return mu.float().cpu(), sigma.float().cpu()

    def decode(self, vae: AutoencoderKlMaisi, latent: Tensor) -> Tensor:
        """The images of a batch of latents, as float32 on the CPU."""
        return self._infer(vae, "decode", latent).float().cpu()

    def _infer(self, vae: AutoencoderKlMaisi, step: Literal["encode", "decode"], x: Tensor) -> Any:
        x = x.as_subclass(Tensor).to(self.device, torch.float32)
        method: Callable = getattr(vae, step)
        with torch.no_grad(), self.autocast(), self._budget(vae, step, x):
            if self._compiler is not None and vae.max_memory is None and self.layout.group is None:
                return self._compiler.run(method, x)
            with self._progress(vae.encoder if step == "encode" else vae.decoder, step):
                return method(x)

    @contextmanager
    def _budget(self, vae: AutoencoderKlMaisi, step: Literal["encode", "decode"], x: Tensor) -> Iterator[None]:
        before = vae.max_memory
        budget = self.max_memory or before
        if budget is None and (free := self._least_free_memory()) is not None:
            allowed = int(free * _SHARE_OF_FREE_MEMORY)
            if (estimate := vae.estimate_memory(x.shape, step)).peak > allowed:
                budget = max(allowed, estimate.minimum)
                logger.info(f"A volume of {tuple(x.shape)} doesn't fit, so it streams through {format_size(budget)}.")
        vae.max_memory = budget
        try:
            yield
        finally:
            vae.max_memory = before

    def _least_free_memory(self) -> int | None:
        """Of the ranks that share a volume. They must all choose one budget, and it must suit each."""
        free = free_memory(self.device)
        if self.layout.group is None:
            return free
        known = all_gather(torch.tensor([-1 if free is None else free], device=self.device), self.layout.group)
        return min((size for size in known.flatten().tolist() if size >= 0), default=None)

    @contextmanager
    def _progress(self, coder: torch.nn.Module, step: str) -> Iterator[None]:
        """A bar over the residual blocks, which appears only if the pass is long."""
        blocks = [block for block in coder.modules() if isinstance(block, MaisiResBlock)]
        hidden = None if self.layout.is_main else True
        bar = tqdm(desc=step, total=len(blocks), unit="block", leave=False, delay=_LONG_PASS_SECONDS, disable=hidden)

        def advance(*_: object) -> None:
            bar.update()

        with bar, ExitStack() as hooks:
            for block in blocks:
                hooks.enter_context(block.register_forward_hook(advance))
            yield


def _choose_device(name: torch.device | str | None) -> torch.device:
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError):
        raise ValueError(f"device is {name!r}, but it must be like 'cpu', 'cuda' or 'cuda:1'.") from None
    if device.type == "cpu":
        return torch.device("cpu")
    accelerator = torch.accelerator.current_accelerator()
    count = torch.accelerator.device_count() if accelerator is not None and accelerator.type == device.type else 0
    index = int(os.environ.get("LOCAL_RANK", 0)) if device.index is None else device.index
    if index >= count:
        raise ValueError(
            f"The device {device.type}:{index} is needed, but PyTorch sees {count} of that kind. Start no more "
            "processes on a machine than it has GPUs, or use the device 'cpu'."
        )
    return torch.device(device.type, index)


def _check_precision(precision: str, device: torch.device) -> str:
    if precision not in PRECISIONS:
        raise ValueError(f"precision is {precision!r}, but it must be one of {', '.join(PRECISIONS)}.")
    if precision == "tf32" and device.type != "cuda":
        raise ValueError(f"The precision tf32 exists only on CUDA, but the device is {device}. Use float32.")
    if device.type == "cuda":
        emulated = precision == "bfloat16" and torch.cuda.get_device_capability(device)[0] < 8
    else:
        flags = cpu_flags() if device.type == "cpu" else None
        emulated = precision in _NATIVE and flags is not None and not flags & _NATIVE[precision]
    if emulated:
        logger.warning(f"This processor only emulates {precision}: it saves memory, but float32 is faster.")
    return precision
