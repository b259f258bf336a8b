"""Every scheduler, with the denoiser that is exact for Gaussian latents."""

from functools import partial

import pytest
import torch
from monai.networks.schedulers import DDIMScheduler, DDPMScheduler, PNDMScheduler, RFlowScheduler

from monai_ext.diffusion import DiffusionModel
from tests.denoisers import diffusion_model

MEAN = 0.8
DEVIATION = 0.6
# The same quantiles in every run, so that a result's mean and deviation have no sampling error of their own.
NOISE = torch.special.ndtri((torch.arange(4096) + 0.5) / 4096).reshape(1, 4, 16, 8, 8)
SIZE = NOISE.shape[2:]
COSINE = {"schedule": "cosine"}


def with_denoiser(scheduler, function):
    model = diffusion_model(scheduler=scheduler)
    model.set_scale_factor(1)
    model.denoiser.forward = function
    return model


def shares(scheduler, timestep):
    """The factors of the clean latent and of the noise in a noisy latent."""
    if isinstance(scheduler, RFlowScheduler):
        return 1 - float(timestep) / 1000, float(timestep) / 1000
    kept = scheduler.alphas_cumprod[int(timestep)].item()
    return kept**0.5, (1 - kept) ** 0.5


def gaussian_model(scheduler, error=0.0):
    def exact(x, timesteps):
        signal, noisiness = shares(model.scheduler, timesteps)
        offset = (x.double() - signal * MEAN) / (signal**2 * DEVIATION**2 + noisiness**2)
        clean = MEAN + signal * DEVIATION**2 * offset
        noise = noisiness * offset
        if isinstance(model.scheduler, RFlowScheduler):
            return clean - noise
        targets = {"epsilon": noise, "sample": clean, "v_prediction": signal * noise - noisiness * clean}
        return targets[model.scheduler.prediction_type] * (1 + error)

    model = with_denoiser(scheduler, exact)
    return model


def assert_gaussian(latent, tolerance):
    assert (latent.mean().item(), latent.std().item()) == pytest.approx((MEAN, DEVIATION), abs=tolerance)


@pytest.mark.parametrize("steps", [1, 7, 30, 250, 1000])
@pytest.mark.parametrize("scheduler", ["rflow", RFlowScheduler])
def test_a_velocity_of_1_moves_the_latent_by_1(scheduler, steps):
    model = with_denoiser(scheduler, lambda x, timesteps: torch.ones_like(x))
    torch.testing.assert_close(model.sample(SIZE, {}, steps, noise=NOISE), NOISE + 1, atol=1e-4, rtol=0)


def test_no_step_of_a_large_latent_is_lost_where_float16_makes_timesteps_equal():
    scheduler = diffusion_model().scheduler_for([128, 128, 192], 1000)
    x = torch.zeros((), dtype=torch.float64)
    for timestep in scheduler.timesteps:
        x, _ = scheduler.step(torch.ones_like(x), timestep, x)
    assert x.item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("steps", "tolerance"), [(50, 0.06), *(pytest.param(steps, 0.02, marks=pytest.mark.slow) for steps in (600, 1000))]
)
@pytest.mark.parametrize(
    "scheduler",
    [
        "rflow",
        "ddpm",
        RFlowScheduler,
        DDPMScheduler,
        DDIMScheduler,
        PNDMScheduler,
        partial(DDPMScheduler, variance_type="fixed_large", prediction_type="sample"),
        partial(DDPMScheduler, **COSINE),
        partial(DDIMScheduler, **COSINE, prediction_type="v_prediction"),
    ],
)
def test_the_exact_denoiser_gives_the_datas_distribution(scheduler, steps, tolerance):
    assert_gaussian(gaussian_model(scheduler).sample(SIZE, {}, steps, noise=NOISE), tolerance)


def test_a_cosine_schedule_doesnt_blow_up_a_small_error_in_the_noise():
    model = gaussian_model(partial(DDPMScheduler, **COSINE), error=0.005)
    assert_gaussian(model.sample(SIZE, {}, 50, noise=NOISE), 0.06)


@pytest.mark.parametrize("options", [{}, {"variance_type": "fixed_large", "clip_sample": True}])
def test_ddpm_takes_monais_steps_with_monais_random_numbers(options):
    options = {"num_train_timesteps": 20, "beta_start": 0.01, "beta_end": 0.3, "clip_sample": False, **options}
    model = gaussian_model(partial(DDPMScheduler, **options))
    theirs = DDPMScheduler(**options)
    torch.manual_seed(1)
    x = NOISE
    for timestep in theirs.timesteps:
        x = theirs.step(model.denoiser(x, timestep).float(), timestep, x)[0]
    torch.manual_seed(1)
    torch.testing.assert_close(model.sample(SIZE, {}, noise=NOISE), x, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("scheduler", "cure"),
    [
        (partial(DDIMScheduler, clip_sample=True), "clip_sample=False"),
        (partial(DDPMScheduler, **COSINE), "prediction_type='v_prediction'"),
        (PNDMScheduler, "Train with DDIMScheduler"),
        (partial(RFlowScheduler, steps_offset=1), "Train without it"),
        *((each, "") for each in ("rflow", "ddpm", DDPMScheduler, partial(DDPMScheduler, schedule="sigmoid_beta"))),
    ],
)
def test_only_a_doubtful_scheduler_gets_a_warning_with_its_cure(scheduler, cure, caplog):
    diffusion_model(scheduler=scheduler)
    assert cure in caplog.text
    assert len(caplog.records) == bool(cure)


def test_clipping_is_turned_off_without_training_again(tmp_path):
    diffusion_model(scheduler=partial(DDPMScheduler, clip_sample=True)).save_pretrained(tmp_path)
    assert DiffusionModel.from_pretrained(tmp_path).scheduler.clip_sample
    cured = partial(DDPMScheduler, clip_sample=False, beta_start=1e-4)
    assert not DiffusionModel.from_pretrained(tmp_path, scheduler=cured).scheduler.clip_sample


def test_nvidias_block_may_spell_out_defaults_but_not_change_them(tmp_path):
    model = diffusion_model()
    model.save_pretrained(tmp_path)
    own = {"use_discrete_timesteps": False, "use_timestep_transform": True, "scale": 1.4}
    block = partial(RFlowScheduler, num_train_timesteps=1000, sample_method="uniform", **own)
    assert DiffusionModel.from_pretrained(tmp_path, scheduler=block).config == model.config
    for other in (partial(block, num_train_timesteps=500), partial(block, sample_method="logit-normal"), "ddpm"):
        with pytest.raises(ValueError, match="was trained with the scheduler"):
            DiffusionModel.from_pretrained(tmp_path, scheduler=other)


@pytest.mark.parametrize("strength", [None, 0.001, 0.33, 1])
@pytest.mark.parametrize("scheduler", ["rflow", "ddpm"])
def test_denoising_starts_at_the_strengths_share_of_the_time(scheduler, strength):
    calls = []
    model = with_denoiser(scheduler, lambda x, timesteps: calls.append((x, timesteps.item())) or torch.zeros_like(x))
    model.set_scale_factor(0.5)
    model.sample(SIZE, {}, 10, noise=NOISE, init=torch.full_like(NOISE, 6), strength=strength)
    first_input, first_time = calls[0]
    assert first_time == pytest.approx(1000 * (strength or 0.5) - (scheduler == "ddpm"))
    signal, noisiness = shares(model.scheduler, first_time)
    torch.testing.assert_close(first_input, 3 * signal + noisiness * NOISE)


@pytest.mark.parametrize(("scheduler", "steps"), [("rflow", 300), ("ddpm", 300), ("ddpm", None)])
def test_a_noised_latent_comes_back_to_the_data_and_keeps_some_of_itself(scheduler, steps):
    model = gaussian_model(scheduler)
    init = MEAN + DEVIATION * NOISE.repeat(1, 1, 2, 2, 2)
    latent = model.sample(init.shape[2:], {}, steps, init=init, strength=0.2)
    assert_gaussian(latent, 0.02)
    assert 0.1 < torch.corrcoef(torch.stack([latent.flatten(), init.flatten()]))[0, 1] < 0.95


@pytest.mark.parametrize("scheduler", ["rflow", "ddpm"])
def test_inpainting_draws_what_the_mask_touches_and_shows_the_rest_at_each_steps_noise(scheduler):
    model = gaussian_model(scheduler)
    init = torch.full_like(NOISE, -5)
    mask = torch.zeros(1, 1, 64, 32, 32)
    mask[:, :, :33, ::4, ::4] = 7
    calls = []
    model.denoiser.register_forward_pre_hook(
        lambda _, x, named: calls.append((*x, named["timesteps"])), with_kwargs=True
    )
    latent = model.sample(SIZE, {}, 20, noise=NOISE, init=init, inpaint=mask)
    for x, timestep in calls:
        signal, noisiness = shares(model.scheduler, timestep)
        torch.testing.assert_close(x[:, :, 9:], noisiness * NOISE[:, :, 9:] - 5 * signal)
    assert torch.equal(latent[:, :, 9:], init[:, :, 9:])
    torch.testing.assert_close(latent[:, :, :9], model.sample(SIZE, {}, 20, noise=NOISE)[:, :, :9], atol=0.05, rtol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"init": NOISE, "strength": each}, "above 0 and at most 1") for each in (0, 1.5, "0.5", float("nan"))),
        ({"strength": 0.5}, "there is none"),
        ({"init": NOISE[:, :2]}, r"`init` has the shape \[1, 2, 16, 8, 8\]"),
        ({"init": NOISE, "inpaint": torch.ones(1, 1, 9, 8, 8)}, "inpaint has the shape"),
        ({"given": NOISE}, "this model takes none"),
    ],
)
def test_what_cant_be_obeyed_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        diffusion_model().sample(SIZE, {}, **options)


def test_multistep_is_of_second_order_on_a_flow_that_is_known_exactly():
    model = gaussian_model(partial(RFlowScheduler, use_discrete_timesteps=False))

    def error(sampler, steps):
        result = model.sample(SIZE, {}, steps, noise=NOISE, sampler=sampler)
        return (result - (MEAN + DEVIATION * NOISE)).abs().max().item()

    assert error("euler", 20) / error("euler", 40) == pytest.approx(2, rel=0.1)
    assert error("multistep", 20) / error("multistep", 40) > 3.5
    assert error("multistep", 10) < error("euler", 30)
    with pytest.raises(ValueError, match="multistep is for rectified flow"):
        gaussian_model("ddpm").scheduler_for(SIZE, sampler="multistep")
