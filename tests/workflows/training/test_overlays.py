"""What a MONAI user does with the training configs: attach stock handlers, edit blocks and replace objects."""

import logging
import os
import re
import signal
from functools import partial

import pytest
import torch
import yaml
from ignite.engine import Events
from monai.engines import Evaluator, Trainer
from monai.engines.utils import IterationEvents

from monai_ext.data import LatentDataset
from monai_ext.networks import AutoencoderKlMaisi
from monai_ext.workflows import encode
from tests.manual import blocks
from tests.workflows import tiny
from tests.workflows.configs import FIXTURES, start
from tests.workflows.tiny import curve, saved_weights

WEIGHTS = FIXTURES / "autoencoder_v1"
PLAIN = {"augmentation": [], "mr_augmentation": [], "accumulation_steps": 1, "patch_size": 8, "max_steps": 4}


@pytest.fixture(scope="module")
def datalist(tmp_path_factory):
    return tiny.write_scans(tmp_path_factory.mktemp("scans"))


@pytest.fixture(scope="module")
def cache(datalist):
    encode(tiny.add_labels(datalist), WEIGHTS, datalist.with_name("cache"))
    return datalist.with_name("cache")


@pytest.fixture
def build(datalist, tmp_path):
    """Gives `get_parsed_content` of the autoencoder's config, with an epoch of three steps."""

    def build(**keys):
        keys = {**PLAIN, "datalist": datalist, "output_dir": tmp_path, **keys}
        return start("train+tiny", **keys).parser.get_parsed_content

    return build


def inputs_of(config, datalist, cache):
    frozen = {"diffusion_weights": FIXTURES / "diffusion_v1"} if config == "train_controlnet" else {}
    return {"datalist": datalist} if config == "train" else {"cache_dir": cache, **frozen}


def refusal(function, *args):
    with pytest.raises(RuntimeError) as failure:
        function(*args)
    return str(failure.value.__cause__)


def scheduler(name, epoch_level=False, handler=(), **arguments):
    block = {"_target_": f"torch.optim.lr_scheduler.{name}", "optimizer": "@network_optimizer", **arguments}
    return [{"_target_": "LrScheduleHandler", "lr_scheduler": block, "epoch_level": epoch_level, **dict(handler)}]


def sigterm_after(step):
    return tiny.AfterStep(lambda engine: engine.state.iteration == step and os.kill(os.getpid(), signal.SIGTERM))


@pytest.mark.parametrize(
    "config", ["train", "train_diffusion", pytest.param("train_controlnet", marks=pytest.mark.slow)]
)
def test_the_ids_name_the_objects_that_train(config, datalist, cache, tmp_path):
    keys = inputs_of(config, datalist, cache)
    saver = {"_target_": "CheckpointSaver", "save_dir": "@output_dir", "save_final": True, "final_filename": "last.pt"}
    saver["save_dict"] = {"model": "@network", "optimizer": "@network_optimizer"}
    workflow = start(f"{config}+tiny", output_dir=tmp_path, max_steps=1, handlers=[saver], **keys)
    get = workflow.parser.get_parsed_content
    trainer, [folder] = get("trainer"), workflow.run()

    assert isinstance(trainer, Trainer) and isinstance(get("evaluator"), Evaluator)
    assert isinstance(get("dataloader"), torch.utils.data.DataLoader)
    assert (trainer.network, trainer.optimizer) == (get("network"), get("network_optimizer"))
    assert trainer.data_loader is get("dataloader") and get("dataloader").dataset is get("dataset")
    assert next(iter(get("dataloader")))["image"].shape[:2] == (1, 1 if config == "train" else 4)
    saved = torch.load(tmp_path / "last.pt")
    torch.testing.assert_close(dict(saved["model"]), saved_weights(folder), rtol=0, atol=0)
    assert {int(state["step"]) for state in saved["optimizer"]["state"].values()} == {1}


@pytest.mark.parametrize(
    ("handlers", "factors"),
    [
        (scheduler("StepLR", step_size=1, gamma=0.5), [1, 0.5, 0.25, 0.125, 0.0625]),
        (scheduler("StepLR", epoch_level=True, step_size=1, gamma=0.5), [1, 1, 1, 0.5, 0.5]),
        (
            scheduler("ReduceLROnPlateau", patience=1, factor=0.5, handler={"step_transform": "$lambda engine: 1.0"}),
            [1, 1, 1, 0.5, 0.5],
        ),
    ],
)
@pytest.mark.slow
def test_a_scheduler_of_the_users_sets_the_rate_and_resumes_after_sigterm(handlers, factors, build, tmp_path):
    def trainer(**keys):
        return build(handlers=handlers, max_steps=5, lr_schedule="$lambda step: 7.0", **keys)("trainer")

    whole = trainer(output_dir=tmp_path / "whole").run()
    stopped = trainer()
    sigterm_after(3).attach(stopped)
    with pytest.raises(SystemExit, match="143"):
        stopped.run()
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert torch.load(tmp_path / "checkpoints" / "autoencoder.pt")["step"] == 3
    resumed = trainer().run()
    assert curve(tmp_path, "autoencoder", "learning_rate") == pytest.approx([0.01 * factor for factor in factors])
    torch.testing.assert_close(saved_weights(resumed), saved_weights(whole), rtol=0, atol=0)


@pytest.mark.slow
def test_a_checkpoint_holds_the_step_that_a_scheduler_took_at_its_end(build, tmp_path):
    def trainer():
        handlers = scheduler("StepLR", epoch_level=True, step_size=1, gamma=0.5)
        return build(handlers=handlers, max_steps=5, checkpoint_every=3)("trainer")

    tiny.kill_after(4).attach(killed := trainer())
    with pytest.raises(KeyboardInterrupt):
        killed.run()
    trainer().run()
    assert curve(tmp_path, "autoencoder", "learning_rate") == pytest.approx([0.01, 0.01, 0.01, 0.005, 0.005])


def test_a_rate_that_a_handler_sets_stays(build, tmp_path):
    trainer = build()("trainer")
    trainer.add_event_handler(
        Events.ITERATION_COMPLETED(once=2), lambda: trainer.optimizer.param_groups[0].update(lr=0.5)
    )
    trainer.run()
    assert curve(tmp_path, "autoencoder", "learning_rate") == pytest.approx([0.01 / 6, 0.02 / 6, 0.5, 0.5])


def test_events_stats_and_checkpoints_by_epoch(build, tmp_path, caplog):
    saver = {"_target_": "CheckpointSaver", "save_dir": "$@output_dir + '/mine'", "save_interval": 1}
    handlers = [{"_target_": "StatsHandler", "name": None}, {**saver, "save_dict": {"model": "@network"}}]
    trainer, events = build(handlers=handlers)("trainer"), []
    for event in (*IterationEvents, Events.ITERATION_COMPLETED):
        trainer.add_event_handler(event, partial(lambda name: events.append(name), event.name.split("_")[0]))
    with caplog.at_level(logging.INFO, "monai_ext"):
        trainer.run()
    assert events == ["FORWARD", "LOSS", "BACKWARD", "MODEL", "ITERATION"] * 4
    lines = re.findall(r"Epoch: (\d)/2, Iter: (\d)/3 --.* loss: ([\d.]+)", caplog.text)
    assert [epoch + step for epoch, step, _ in lines] == ["11", "12", "13", "21"]
    assert [float(loss) for *_, loss in lines] == pytest.approx(curve(tmp_path, "autoencoder", "loss"), abs=1e-4)
    assert sorted(os.listdir(tmp_path / "mine")) == ["model_epoch=1.pt", "model_epoch=2.pt"]


def test_validation_and_early_stopping(build, tmp_path):
    score = "$lambda engine: -engine.state.metrics['validation_loss']"
    get = build(
        handlers=[{"_target_": "ValidationHandler", "validator": "@evaluator", "interval": 2, "epoch_level": False}],
        val_handlers=[{"_target_": "EarlyStopHandler", "patience": 2, "score_function": score, "min_delta": 10.0}],
        max_steps=50,
        checkpoint_every=5,
    )
    folder = get("trainer").run()
    logged = tiny.logged(tmp_path, "autoencoder").Scalars("validation_loss")
    assert [event.step for event in logged] == [2, 4, 6]
    assert torch.load(tmp_path / "checkpoints" / "autoencoder.pt")["step"] == 6
    torch.testing.assert_close(saved_weights(folder), dict(get("network").state_dict()), rtol=0, atol=0)
    image = get("val_dataset")[0]["image"][None]
    assert logged[-1].value == pytest.approx((get("network").reconstruct(image) - image).abs().mean().item(), rel=1e-4)
    assert get("evaluator").state.best_metric == pytest.approx(min(event.value for event in logged))


def test_another_evaluator_runs_at_each_checkpoint(build):
    evaluator = {"_target_": "SupervisedEvaluator", "device": "cpu", "network": "@network", "decollate": False}
    evaluator |= {"val_data_loader": {"_target_": "DataLoader", "dataset": "@val_dataset"}}
    get, steps = build(evaluator=evaluator, checkpoint_every=2), []
    get("evaluator").add_event_handler(Events.COMPLETED, lambda: steps.append(get("trainer").state.iteration))
    get("trainer").run()
    assert steps == [2, 4]


def test_the_overlays_of_the_manual(build, datalist, tmp_path, monkeypatch):
    handlers, preset, dataset = (yaml.safe_load(text) for _, text in blocks("bundle.md", "yaml"))
    monkeypatch.chdir(datalist.parent)
    folder = build(**handlers, **preset, **dataset, max_steps=2)("trainer").run()
    assert AutoencoderKlMaisi.from_pretrained(folder).latent_channels == 8
    assert curve(tmp_path, "autoencoder", "learning_rate") == pytest.approx([0.01, 0.005])
    assert len(curve(tmp_path, "autoencoder", "validation_loss")) == len(os.listdir(tmp_path / "mine")) == 1


@pytest.mark.parametrize("config", ["train", "train_diffusion", "train_controlnet"])
def test_on_a_gpu_auto_trains_in_float16_and_resumes(config, cuda, datalist, cache, tmp_path):
    keys = {**inputs_of(config, datalist, cache), "output_dir": tmp_path, "device": str(cuda)}
    if config == "train":
        keys |= {"adversarial_weight": 0.1, "discriminator::channels": 2, "discriminator::num_layers_d": 1}
    for steps in (1, 2):
        trainer = start(f"{config}+tiny", max_steps=steps, **keys).parser.get_parsed_content("trainer")
        folder = trainer.run()
    assert (trainer.runtime.precision, next(trainer.network.parameters()).device.type) == ("float16", "cuda")
    assert torch.load(tmp_path / "checkpoints" / f"{folder.name}.pt", "cpu")["loss_scaler"]["scale"] > 0
    if config != "train":  # The noise comes from the device, so the losses are only alike.
        start(f"{config}+tiny", max_steps=2, **keys | {"output_dir": tmp_path / "cpu", "device": "cpu"}).run()
        assert curve(tmp_path, folder.name, "loss") == pytest.approx(
            curve(tmp_path / "cpu", folder.name, "loss"), rel=0.2
        )
    assert {(each.dtype, bool(each.isfinite().all())) for each in saved_weights(folder).values()} == {
        (torch.float32, True)
    }


def test_handlers_for_an_evaluator_without_examples_are_refused(build):
    get = build(val_dataset=[], val_handlers=[{"_target_": "StatsHandler"}])
    assert "no examples to validate on" in refusal(get, "trainer")


@pytest.mark.parametrize("loader", [None, {"_target_": "DataLoader", "dataset": "@dataset", "batch_size": 2}])
@pytest.mark.slow
def test_a_dataset_network_and_loader_of_the_users(loader, build, datalist, tmp_path):
    steps = [
        {"_target_": "LoadImaged", "keys": "image", "ensure_channel_first": True},
        {"_target_": "ScaleIntensityd", "keys": "image"},
        {"_target_": "RandSpatialCropd", "keys": "image", "roi_size": [8, 8, 12]},
    ]
    data = [{"image": str(datalist.with_name(f"{name}.nii.gz"))} for name in "ac"]
    network = {"_target_": "monai_ext.networks.AutoencoderKlMaisi", **tiny.AUTOENCODER.keywords}

    def run(folder, max_steps):
        dataset = {"_target_": "CacheDataset", "data": data, "transform": {"_target_": "Compose", "transforms": steps}}
        keys = {"dataset": dataset, "network": network, "num_splits": 2, **({"dataloader": loader} if loader else {})}
        trainer = build(datalist=None, output_dir=folder, max_steps=max_steps, **keys)("trainer")
        tiny.AfterStep(lambda engine: seen.extend(engine.state.batch[0][0])).attach(trainer)
        assert trainer.network.num_splits == 2
        return saved_weights(trainer.run())

    seen = []
    whole = run(tmp_path / "whole", 3)
    assert {(item["source"], item["image"].shape) for item in seen} == {(each["image"], (1, 8, 8, 12)) for each in data}
    assert len({item["image"].sum().item() for item in seen}) == len(seen) == (6 if loader else 3)
    if not loader:
        run(tmp_path, 1)
        torch.testing.assert_close(run(tmp_path, 3), whole, rtol=0, atol=0)


@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_values_in_blocks_are_obeyed(weights, build):
    edits = {"autoencoder::num_splits": 3, "autoencoder::dim_split": 0, "network::use_checkpointing": True}
    edits |= {"network_optimizer::lr": 0.5, "optimizer::weight_decay": 0.25, "dataloader::batch_size": 2}
    get = build(**edits, **{"trainer::warmup_steps": 0}, weights=weights, patch_size=[8, 8, 16], max_steps=1)
    trainer = get("trainer")
    trainer.run()
    assert (trainer.network.num_splits, trainer.network.dim_split, trainer.network.use_checkpoint) == (3, 0, True)
    assert trainer.optimizer.param_groups[0]["weight_decay"] == 0.25
    assert (trainer.state.output["learning_rate"], len(trainer.state.batch[0][0])) == (0.5, 2)


@pytest.mark.parametrize(("keys", "axis"), [({}, 2), ({"dim_split": 1}, 1)])
def test_the_patch_is_split_along_its_longest_axis_unless_told(keys, axis, build):
    assert build(num_splits=2, patch_size=[8, 8, 16], **keys)("trainer").network.dim_split == axis


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"optimizer::lr": 0.5}, "lr=0.5, which conflicts with learning_rate=0.01"),
        ({"autoencoder::num_splits": 1, "num_splits": 2}, "num_splits=1, which conflicts with the key num_splits=2"),
        ({"autoencoder::num_channels": [4, 4, 4], "weights": WEIGHTS}, "may conflict with the autoencoder's"),
        ({"autoencoder::norm_num_groups": 2, "weights": WEIGHTS}, "has norm_num_groups=1, not 2"),
        ({"job": {"patch_size": 16}}, "no key `job`"),
        ({"loop": {"_target_": "monai_ext.workflows.TrainingLoop", "max_steps": 1}}, "no key `loop`"),
        ({"dataloader::batchsize": 2}, "unexpected keyword argument 'batchsize'"),
    ],
)
def test_conflicts_are_refused(keys, message, build):
    assert message in refusal(lambda: build(**keys)("trainer"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"denoiser::norm_num_groups": 4}, "norm_num_groups=4 conflicts with diffusion_weights"),
        ({"network": {"_target_": "torch.nn.Linear", "in_features": 1, "out_features": 1}}, "of another network"),
        ({"dataset": {"_target_": "monai_ext.data.LatentDataset", "cache_dir": "@cache_dir", "scale": 9.0}}, "by 9"),
    ],
)
def test_conflicts_with_the_diffusion_model_are_refused(keys, message, cache, tmp_path):
    keys = {"cache_dir": cache, "diffusion_weights": FIXTURES / "diffusion_v1", "output_dir": tmp_path, **keys}
    assert message in refusal(start("train_diffusion+tiny", device="cpu", **keys).run)


def test_flash_attention_builds_on_a_cpu_and_changes_no_result(cache, tmp_path):
    results = []
    for flash in (False, True):
        keys = {"denoiser::use_flash_attention": flash, "cache_dir": cache, "output_dir": tmp_path, "device": "cpu"}
        block = start("train_diffusion+tiny", **keys).parser.get_parsed_content("network").middle_block.attention
        assert block.attn.use_flash_attention  # The engine always uses it.
        results.append(block(torch.arange(32.0).sin().view(1, 4, 2, 2, 2)))
    torch.testing.assert_close(*results)


@pytest.mark.slow
def test_a_dataset_that_scales_its_latents_gives_the_same_losses_and_resumes(cache, tmp_path):
    own = {"_target_": "monai_ext.data.LatentDataset", "cache_dir": "@cache_dir", "section": "training"}
    for name, steps, keys in (("packaged", 2, {}), ("own", 1, {"dataset": own}), ("own", 2, {"dataset": own})):
        workflow = start("train_diffusion+tiny", cache_dir=cache, output_dir=tmp_path / name, max_steps=steps, **keys)
        workflow.run()
    assert curve(tmp_path / "own", "diffusion", "loss") == curve(tmp_path / "packaged", "diffusion", "loss")
    assert workflow.parser.get_parsed_content("dataset").scale_factor == LatentDataset(cache).scale_factor != 1


@pytest.mark.slow
def test_a_new_diffusion_run_decays_its_rate_and_drops_labels_and_keeps_to_that(cache, tmp_path):
    def run(**keys):
        keys = {"cache_dir": cache, "output_dir": tmp_path, "warmup_steps": 0, "max_steps": 4, **keys}
        trainer = start("train_diffusion+tiny", checkpoint_every=2, **keys).parser.get_parsed_content("trainer")
        trainer.network.class_embedding.register_forward_pre_hook(
            lambda module, args: labels.extend(args[0].tolist() if module.training else [])
        )
        return trainer

    labels, fresh = [], run(output_dir=tmp_path / "fresh", max_steps=1)
    fresh.run()
    assert fresh.model.label_dropout == 0.1
    labels.clear()
    tiny.kill_after(3).attach(killed := run(label_dropout=1.0))
    with pytest.raises(KeyboardInterrupt):
        killed.run()
    run().run()
    assert labels == [0] * 10

    reference = torch.optim.lr_scheduler.PolynomialLR(
        torch.optim.SGD([torch.zeros(1)], lr=0.01), total_iters=4, power=2
    )
    expected = []
    for _ in range(4):
        expected += reference.get_last_lr()
        reference.optimizer.step()
        reference.step()
    assert curve(tmp_path, "diffusion", "learning_rate") == pytest.approx(expected)
