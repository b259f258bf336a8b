"""Features from `transformers`: tiny local models, and the default one, which is downloaded."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.ndimage import gaussian_filter

from monai_ext.settings.scoring import ScoreSettings
from monai_ext.workflows.scoring.features import load_extractor
from tests.manual import run_page
from tests.workflows.scoring.sets import real_cubes, run, texture, write_set

pytestmark = pytest.mark.slow

DEFAULT_MODEL = ScoreSettings.declared()["features"].default
TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
CPU = torch.device("cpu")


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers", reason="needs the extra [score]")


def save(model, folder):
    model.save_pretrained(folder)
    processor = {"image_processor_type": "ViTImageProcessor", "image_mean": [0.1, 0.2, 0.3], "image_std": [0.5] * 3}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(processor))
    return model.eval()


def test_the_manuals_examples(transformers, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save(transformers.Dinov2Model(transformers.Dinov2Config(**TINY)), DEFAULT_MODEL)
    real = write_set(Path("scans"), map(texture, range(3)))
    Path("scans.csv").write_text("image,modality\n" + "".join(f"{path},CT\n" for path in real))
    samples = write_set(Path("synth"), [texture(2), texture(3)])
    run_page("scoring.md")
    assert "Do they copy a patient? Yes: 1 of 2." in capsys.readouterr().out
    for folder in ("report", "report_edges"):
        assert json.loads(Path(folder, "score.json").read_text())["copies"] == [str(samples[0].resolve())]


@torch.no_grad()
def test_a_classifier_gives_the_features_that_it_classifies_by(transformers, tmp_path):
    images = torch.rand(2, 3, 224, 224)
    normalised = (images - torch.tensor([0.1, 0.2, 0.3]).view(3, 1, 1)) / 0.5
    resnet = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1])
    vit = transformers.ViTConfig(**TINY)
    for name, config in {"resnet": resnet, "vit": vit}.items():
        model = save(transformers.AutoModelForImageClassification.from_config(config), tmp_path / name)
        features = load_extractor(tmp_path / name, CPU)(images)
        torch.testing.assert_close(model.classifier(features), model(normalised).logits)


def test_a_model_that_cannot_be_had_gets_advice(transformers, tmp_path):
    with pytest.raises(OSError, match=r"hf download .* give --features DIR"):
        load_extractor(tmp_path, CPU)


def test_dinov2_puts_fresh_cubes_before_blurred_ones_and_those_before_noise(transformers, tmp_path, real_data):
    cubes = real_cubes(real_data, "chest_1p5mm", size=40)
    order = np.random.default_rng(0).permutation(len(cubes))
    fresh = [cubes[index] for index in order[6:10]]
    write_set(tmp_path / "real", [cubes[index] for index in order[:6]])
    sets = {
        "fresh": fresh,
        "blurred": [gaussian_filter(cube, 2) for cube in fresh],
        "noise": [np.random.default_rng(0).normal(cube.mean(), cube.std(), cube.shape) for cube in fresh],
    }
    extractor = load_extractor(DEFAULT_MODEL, CPU)
    assert extractor.revision == "ed25f3a31f01632728cabb09d1542f84ab7b0056"
    known = {}

    def once_for_each_batch(images):
        key = images.numpy().tobytes()
        if key not in known:
            known[key] = extractor(images)
        return known[key]

    results = []
    for name, arrays in sets.items():
        write_set(tmp_path / name, arrays)
        results.append(run(tmp_path, name, features=once_for_each_batch, slices=2))
    for name in ("fid", "kid"):
        assert results[0][name] < results[1][name] < results[2][name]
    assert results[0]["precision"] > 0.5 > results[2]["precision"]
    assert not any(result["copies"] for result in results)
