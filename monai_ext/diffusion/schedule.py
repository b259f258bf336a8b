"""The timesteps at which a sample is denoised, and the step from each to the next."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from monai.networks.schedulers import DDIMScheduler, DDPMScheduler, PNDMScheduler, RFlowScheduler

from monai_ext.diffusion.definitions import Definition, arguments_of, class_of
from monai_ext.settings.kinds import SAMPLER
from monai_ext.utils.arguments import integer

Step = tuple[torch.Tensor, torch.Tensor]  # the latent at the next timestep, and an estimate of the clean one

_RFLOW_STEPS = {"euler": 30, "multistep": 10}
# A clean latent is estimated from the predicted noise by dividing by the root of `alphas_cumprod`, which magnifies the
# denoiser's error. Sampling starts no later than where that falls to this. MONAI's linear schedule ends at twice this.
_LEAST_SIGNAL = 2e-5


def build_scheduler(definition: Definition) -> Any:
    """The scheduler of a definition. It clips only if asked to: MONAI's default is meant for images, not latents."""
    scheduler = class_of(definition)(**arguments_of(definition))
    if isinstance(scheduler, DDPMScheduler | DDIMScheduler) and "clip_sample" not in definition:
        scheduler.clip_sample = False
    return scheduler


def scheduler_warnings(scheduler: Any) -> Iterator[str]:
    """Yield each reason why this scheduler's samples may be wrong, with its cure."""
    if getattr(scheduler, "clip_sample", False):
        yield (
            "The scheduler has clip_sample=True, which cuts off latents and so distorts the scans. Give the same "
            "`scheduler` with clip_sample=False. The model needs no new training."
        )
    if _is_monais_diffusion(scheduler) and _usable_timesteps(scheduler) < scheduler.num_train_timesteps:
        yield (
            "The scheduler's schedule ends with almost no signal, where a predicted noise says little about the scan. "
            "Sampling skips those timesteps, but may still be poor. Train with prediction_type='v_prediction'."
        )
    if type(scheduler).step is PNDMScheduler.step:
        yield (
            "PNDMScheduler's steps miss its own timesteps for most numbers of steps, so samples are drawn with DDIM. "
            "Train with DDIMScheduler to get the same without this warning."
        )
    if isinstance(scheduler, RFlowScheduler) and scheduler.steps_offset:
        yield "The scheduler's steps_offset makes rectified flow miss the clean latent. Train without it."


def draw_timesteps(scheduler: Any, latents: torch.Tensor) -> torch.Tensor:
    """Draw a timestep for each latent of a training batch."""
    if isinstance(scheduler, RFlowScheduler):
        return scheduler.sample_timesteps(latents)
    return torch.randint(scheduler.num_train_timesteps, (len(latents),))


def training_target(scheduler: Any, clean: torch.Tensor, noise: torch.Tensor, timesteps: torch.Tensor) -> torch.Tensor:
    """Return what the denoiser is to predict from `clean` latents to which `noise` was added."""
    if isinstance(scheduler, RFlowScheduler):
        return clean - noise
    if scheduler.prediction_type == "v_prediction":
        return scheduler.get_velocity(clean, noise, timesteps)
    return clean if scheduler.prediction_type == "sample" else noise


def inference_scheduler(
    definition: Definition, size: Sequence[int], steps: int | None, strength: float, sampler: str
) -> Any:
    """Return a scheduler that is set up for one sample. `DiffusionModel.scheduler_for` describes the arguments."""
    scheduler = build_scheduler(definition)
    total = scheduler.num_train_timesteps
    if steps is not None and integer("inference_steps", steps) > total:
        raise ValueError(f"inference_steps is {steps}, but this model has only {total} timesteps. Ask for fewer.")
    if isinstance(strength, bool) or not isinstance(strength, int | float) or not 0 < strength <= 1:
        raise ValueError(f"strength is {strength!r}, but it must be above 0 and at most 1.")
    if SAMPLER.check("sampler", sampler) == "multistep" and not takes_plain_flow_steps(scheduler):
        raise ValueError(f"The sampler multistep is for rectified flow, not for {type(scheduler).__name__}. Use euler.")
    if isinstance(scheduler, RFlowScheduler):
        return _FlowScheduler(scheduler, steps or min(_RFLOW_STEPS[sampler], total), size, strength, sampler)
    if _is_monais_diffusion(scheduler):
        return _DiffusionScheduler(scheduler, steps or total, strength)
    if strength < 1:
        raise ValueError(
            f"strength is {strength}, but {type(scheduler).__name__} takes steps of its own, which can only start from "
            "pure noise. Set the strength to 1."
        )
    scheduler.set_timesteps(steps or total)
    return scheduler


def takes_plain_flow_steps(scheduler: Any) -> bool:
    """Whether a scheduler is for rectified flow, and no subclass with steps of its own. Those draw no noise."""
    return type(scheduler).step is RFlowScheduler.step


class _FlowScheduler:
    """
    Rectified flow with steps that add up to the whole way. MONAI's cuts the next timestep to an integer.

    The sampler `multistep` is the second-order Adams-Bashforth method: it extrapolates the last two velocities to the
    middle of the step.
    """

    def __init__(
        self, scheduler: RFlowScheduler, steps: int, size: Sequence[int], strength: float, sampler: str
    ) -> None:
        scheduler.set_timesteps(steps, input_img_size_numel=math.prod(size))
        times = scheduler.timesteps.float().unique_consecutive()  # They come in float16, so neighbours may be equal.
        if strength < 1:
            start = torch.tensor([strength * scheduler.num_train_timesteps])
            times = torch.cat([start, times[times < start]])
        self.timesteps = times
        self.num_inference_steps = steps
        self.add_noise = scheduler.add_noise
        self._scheduler = scheduler
        self._next = dict(itertools.pairwise([*times.tolist(), 0.0]))
        self._is_multistep = sampler == "multistep"
        self._before: tuple[float, torch.Tensor] | None = None

    def step(self, model_output: torch.Tensor, timestep: Any, sample: torch.Tensor) -> Step:
        now = float(timestep)
        if not takes_plain_flow_steps(self._scheduler):
            return self._scheduler.step(model_output, timestep, sample, self._next[now])  # type: ignore[arg-type]
        velocity = model_output / self._scheduler.num_train_timesteps
        length = now - self._next[now]
        mean = velocity
        if self._before and self._next[self._before[0]] == now:
            earlier, earlier_velocity = self._before
            mean = velocity + (velocity - earlier_velocity) * (length / 2 / (earlier - now))
        self._before = (now, velocity) if self._is_multistep else None
        return sample + mean * length, sample + velocity * now


class _DiffusionScheduler:
    """
    DDIM in any number of steps, spread evenly over the timesteps, or DDPM in all of them.

    MONAI's DDIM goes back by a fixed stride, which is right only if the number of steps divides that of the timesteps.
    So it is given a schedule with only the timesteps that are visited, in which every stride is 1. MONAI's DDPM can't
    skip timesteps, and draws its noise on the latent's device, where a seed gives other numbers than on the CPU.
    """

    def __init__(self, scheduler: Any, steps: int, strength: float) -> None:
        total = scheduler.num_train_timesteps
        usable = _usable_timesteps(scheduler)
        start = torch.tensor([min(max(round(strength * total), 1), usable) - 1])
        times = (torch.arange(steps, 0, -1) * usable // steps - 1).clamp(min=0).unique_consecutive()
        self.timesteps = torch.cat([start, times[times < start]])
        self.num_inference_steps = steps
        self.add_noise = scheduler.add_noise
        self._ddpm = scheduler if isinstance(scheduler, DDPMScheduler) and steps == total else None

        visited = self.timesteps.flip(0)
        self._places = {timestep: place for place, timestep in enumerate(visited.tolist())}
        self._ddim = DDIMScheduler(len(visited), clip_sample=False, prediction_type=scheduler.prediction_type)
        self._ddim.alphas_cumprod = scheduler.alphas_cumprod[visited]
        for name in ("clip_sample", "clip_sample_values", "final_alpha_cumprod"):
            if hasattr(scheduler, name):
                setattr(self._ddim, name, getattr(scheduler, name))

    def step(self, model_output: torch.Tensor, timestep: Any, sample: torch.Tensor) -> Step:
        place = self._places[int(timestep)]
        previous, clean = self._ddim.step(model_output, place, sample)
        if self._ddpm is None or place == 0:
            return previous, clean
        signal_next, signal = self._ddim.alphas_cumprod[place - 1 : place + 1].tolist()
        beta = self._ddpm.betas[place].item()
        noise_kept = (1 - signal_next) / (1 - signal)
        mean = clean * (math.sqrt(signal_next) * beta / (1 - signal)) + sample * (math.sqrt(1 - beta) * noise_kept)
        variance = beta if self._ddpm.variance_type == "fixed_large" else beta * noise_kept
        return mean + math.sqrt(variance) * torch.randn(sample.shape).to(sample.device), clean


def _is_monais_diffusion(scheduler: Any) -> bool:
    return type(scheduler).step in (DDPMScheduler.step, DDIMScheduler.step, PNDMScheduler.step)


def _usable_timesteps(scheduler: Any) -> int:
    if scheduler.prediction_type != "epsilon":
        return int(scheduler.num_train_timesteps)
    return max(int((scheduler.alphas_cumprod >= _LEAST_SIGNAL).sum()), 1)
