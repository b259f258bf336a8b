import shutil

import nibabel as nib
import numpy as np
import pytest
import torch

from monai_ext.data import CacheError, LatentCache, Preprocessing
from monai_ext.workflows import FailedInputsError, decode, export_cache, reconstruct
from tests.encoding import encode, saved_autoencoder, weights
from tests.scans import AFFINE, ct_image, flip_bit, voxels, write_json, write_scan, write_scans

UNUSABLE = {"4d_time_series.nii", "5d_vector.nii.gz", "rgb.nii"}


def outputs(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_both_ways_give_monais_reconstruction_on_the_sources_grid(tmp_path):
    orientation = [[2, -1], [0, 1], [1, -1]]
    source = nib.Nifti1Image(voxels(), AFFINE).as_reoriented(orientation)
    write_scan(tmp_path / "scans/site 1/a.b.nii", np.asarray(source.dataobj), source.affine)
    encode(tmp_path / "scans", tmp_path, flips=["x"])
    decode(weights(tmp_path), tmp_path / "cache", tmp_path / "decoded")
    reconstruct(tmp_path / "scans", weights(tmp_path), tmp_path / "direct", modality="ct")

    with torch.no_grad():
        image = saved_autoencoder(tmp_path).reconstruct(torch.from_numpy(ct_image(voxels()))[None])
    expected = nib.apply_orientation(image[0, 0, :20, :17, :9].numpy(), orientation) * 2000 - 1000
    for folder in (tmp_path / "decoded", tmp_path / "direct"):
        assert outputs(folder) == ["site 1/a.b.nii.gz"]
        result = nib.load(folder / "site 1/a.b.nii.gz")
        np.testing.assert_allclose(result.get_fdata(), expected, atol=1e-4 * 2000 * image.abs().max())
        np.testing.assert_array_equal(result.affine, source.affine)


def test_other_weights_are_refused(tmp_path):
    encode(write_scan(tmp_path / "a.nii"), tmp_path)
    with pytest.raises(CacheError, match="was encoded with the weights"):
        decode(weights(tmp_path, seed=1), tmp_path / "cache", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_damaged_entries_fail_alone(tmp_path):
    encode(write_scans(tmp_path / "scans"), tmp_path)
    first, second, _ = LatentCache(tmp_path / "cache").files()
    first.write_bytes(b"")
    flip_bit(second, -1)
    with pytest.raises(FailedInputsError, match="2 of 3"):
        decode(weights(tmp_path), tmp_path / "cache", tmp_path / "out")
    assert outputs(tmp_path / "out") == ["scan_2.nii.gz"]


def test_an_input_is_never_overwritten(tmp_path):
    scans = tmp_path / "scans"
    before = [path.read_bytes() for path in write_scans(scans)]
    encode(scans, tmp_path)
    (tmp_path / "link").symlink_to(scans)
    for folder in (scans, tmp_path / "link"):
        with pytest.raises(ValueError, match="would overwrite"):
            reconstruct(scans, weights(tmp_path), folder, modality="ct")
        with pytest.raises(ValueError, match="would overwrite"):
            decode(weights(tmp_path), tmp_path / "cache", folder)
    moved = shutil.move(scans, tmp_path / "moved")
    with pytest.raises(ValueError, match="would overwrite"):
        decode(weights(tmp_path), tmp_path / "cache", moved)
    assert [path.read_bytes() for path in sorted(moved.iterdir())] == before


def test_a_moved_source_is_kept_although_it_has_our_mark(tmp_path):
    reconstruct(write_scan(tmp_path / "a.nii"), weights(tmp_path), tmp_path / "scans", modality="ct")
    encode(tmp_path / "scans", tmp_path, preprocessing=Preprocessing(intensity_range=(-1000, 1000)))
    moved = shutil.move(tmp_path / "scans", tmp_path / "moved")
    with pytest.raises(ValueError, match="would overwrite a scan"):
        decode(weights(tmp_path), tmp_path / "cache", moved)


def test_clashing_names_are_refused_before_any_work(tmp_path):
    for name in ("a.nii", "b.nii", "b.nii.gz"):
        write_scan(tmp_path / "scans" / name)
    with pytest.raises(ValueError, match=r"b\.nii and .*b\.nii\.gz would both be written"):
        reconstruct(tmp_path / "scans", weights(tmp_path), tmp_path / "out", modality="ct")
    assert not (tmp_path / "out").exists()


def test_an_image_that_is_not_finite_is_not_written(tmp_path):
    vae = saved_autoencoder(tmp_path, ours=True)
    vae.post_quant_conv.conv.weight.data.fill_(3e38)
    vae.save_pretrained(tmp_path / "broken")
    with pytest.raises(FailedInputsError):
        reconstruct(write_scan(tmp_path / "a.nii"), tmp_path / "broken", tmp_path / "out", modality="ct")
    assert not outputs(tmp_path / "out")


@pytest.mark.slow
def test_every_real_format_goes_back_onto_its_grid(real_data, tmp_path):
    sitk = pytest.importorskip("SimpleITK")
    with pytest.raises(FailedInputsError) as failure:
        encode(real_data / "formats", tmp_path, modality="mr", preprocessing=Preprocessing(spacing=4))
    report = failure.value.report
    assert set(report.failed) == {str(real_data / "formats" / name) for name in UNUSABLE}
    decode(weights(tmp_path), tmp_path / "cache", tmp_path / "out")

    assert report.done.pop(str(real_data / "formats/int64.nii.gz")) == "passed over"  # It is a mask.
    for path in report.done:
        name = path.split("/")[-1].split(".")[0]
        if path.endswith((".mha", ".nrrd")):
            sitk.WriteImage(sitk.ReadImage(path), twin := str(tmp_path / "twin.nii"))
        else:
            twin = real_data / "volumes/ct/shoulder.nii.gz" if name.startswith("dicom") else path
        source, result = nib.load(twin), nib.load(tmp_path / "out" / f"{name}.nii.gz")
        assert result.shape == source.shape[:3]
        np.testing.assert_allclose(result.affine, source.affine, atol=1e-3)


def test_a_label_map_is_never_overwritten(tmp_path):
    for folder in ("images", "labels"):
        write_scan(tmp_path / folder / "a.nii.gz")
    datalist = write_json(tmp_path / "list.json", [{"image": "images/a.nii.gz", "label": "labels/a.nii.gz"}])
    with pytest.raises(ValueError, match=r"would overwrite the input .*labels"):
        reconstruct(datalist, weights(tmp_path), tmp_path / "labels", modality="ct")


def test_all_commands_draw_the_same_sample_from_a_seed(tmp_path):
    for name in "ab":
        write_scan(tmp_path / f"scans/{name}.nii")
    encode(tmp_path / "scans", tmp_path)
    state = torch.get_rng_state()
    for seed in (3, 4):
        export_cache(tmp_path / "cache", tmp_path / f"emb_{seed}", sample=True, seed=seed)
    assert torch.equal(torch.get_rng_state(), state)
    decode(weights(tmp_path), tmp_path / "cache", tmp_path / "decoded", sample=True, seed=3)
    reconstruct(tmp_path / "scans/b.nii", weights(tmp_path), tmp_path / "direct", modality="ct", sample=True, seed=3)

    cache = LatentCache(tmp_path / "cache")
    _, mu, sigma = cache.read(cache.files()[1])
    latents = [
        torch.tensor(nib.load(tmp_path / f"{name}_emb.nii.gz").get_fdata()).float().permute(3, 0, 1, 2)
        for name in ("emb_3/b", "emb_3/a", "emb_4/b")
    ]
    noises = np.array([((latent - mu) / sigma).flatten().numpy() for latent in latents])
    np.testing.assert_allclose(noises @ noises.T / mu.numel(), np.eye(3), atol=0.12)
    with torch.no_grad():
        expected = saved_autoencoder(tmp_path).decode(latents[0][None])[0, 0, :20, :17, :9] * 2000 - 1000
    for folder in ("decoded", "direct"):
        np.testing.assert_allclose(nib.load(tmp_path / folder / "b.nii.gz").get_fdata(), expected, atol=0.2)


@pytest.mark.parametrize("obstacle", ["out", "out/site", "out/site/a.nii.gz/file"])
def test_an_output_that_cant_be_written_is_refused_before_any_work(obstacle, tmp_path):
    write_scan(tmp_path / "scans/site/a.nii")
    encode(tmp_path / "scans", tmp_path)
    (tmp_path / obstacle).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / obstacle).touch()
    with pytest.raises(OSError, match="another output folder"):
        decode(weights(tmp_path), tmp_path / "cache", tmp_path / "out")


def test_a_rerun_clears_what_a_killed_one_left(tmp_path):
    write_scan(tmp_path / "scans/site/a.nii")
    encode(tmp_path / "scans", tmp_path)
    write_scan(tmp_path / "out/site/.partial-0123abcd-a.nii.gz")
    decode(weights(tmp_path), tmp_path / "cache", tmp_path / "out")
    assert outputs(tmp_path / "out") == ["site/a.nii.gz"]
