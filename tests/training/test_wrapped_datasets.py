"""Subsets and concatenations of datasets, as for cross-validation, are checked like the datasets inside them."""

import json
from types import SimpleNamespace

import pytest
import torch
from monai.data import Dataset
from torch.utils.data import ConcatDataset, Subset

from monai_ext.data import LatentDataset, LoadAlignedLabeld
from monai_ext.training.label_maps import check_training_labels
from monai_ext.training.latent_checks import check_sizes, unscaled
from monai_ext.workflows import encode
from tests.workflows import tiny
from tests.workflows.configs import FIXTURES


@pytest.fixture(scope="module")
def cache(tmp_path_factory):
    """The scans a, b, c and d, of which c lacks its label map."""
    datalist = tiny.add_labels(tiny.write_scans(tmp_path_factory.mktemp("scans")))
    sections = json.loads(datalist.read_text())
    del sections["training"][2]["label"]
    datalist.write_text(json.dumps(sections))
    encode(datalist, FIXTURES / "autoencoder_v1", datalist.with_name("cache"))
    return datalist.with_name("cache")


def model(multiple=1):
    return SimpleNamespace(scale_factor=torch.tensor(3.0), multiple=multiple)


def test_latents_are_scaled_by_the_model_alone(cache):
    first, second = (LatentDataset(cache, sample=False, scale=3.0) for _ in range(2))
    mixed = Subset(ConcatDataset([Subset(first, [1, 2]), second]), [1, -1])
    result = unscaled(model(), mixed)
    expected = LatentDataset(cache, sample=False, scale=False)
    assert torch.equal(result[0]["image"], expected[2]["image"])
    assert torch.equal(result[1]["image"], expected[3]["image"])
    assert torch.equal(mixed[0]["image"], 3 * expected[2]["image"])


def test_scaling_that_cannot_be_turned_off_is_refused(cache):
    for dataset in (ConcatDataset([LatentDataset(cache, scale=2.0)]), Dataset(LatentDataset(cache, scale=3.0))):
        with pytest.raises(ValueError, match="Give the dataset scale=False"):
            unscaled(model(), dataset)


def test_only_the_sizes_of_the_chosen_items_matter(cache):
    dataset = LatentDataset(cache, scale=False)
    assert dataset.shapes[0] == dataset.shapes[1] == (8, 8, 8)
    chosen = Subset(ConcatDataset([dataset, dataset]), [5])
    check_sizes(model(8), chosen)
    with pytest.raises(ValueError, match=r"b\.nii\.gz has the size \[8, 8, 8\].* multiples of 16"):
        check_sizes(model(16), chosen)


def test_only_the_label_maps_of_the_chosen_items_matter(cache):
    dataset = LatentDataset(cache, transform=LoadAlignedLabeld())
    both = ConcatDataset([dataset, dataset])
    assert check_training_labels(Subset(both, [0, -1]), Subset(dataset, [1]), True) == [0, 1, 5]
    for training, validation in ((Subset(both, [0, 6]), []), (Subset(dataset, [0]), Subset(dataset, [2]))):
        with pytest.raises(ValueError, match=r"c\.nii\.gz has no 'label'"):
            check_training_labels(training, validation, True)


def test_no_labels_are_recorded_if_a_part_does_not_tell_its_own(cache):
    told = Subset(LatentDataset(cache, transform=LoadAlignedLabeld()), [0])
    assert check_training_labels(ConcatDataset([told, LatentDataset(cache)]), [], True) == []
