from pathlib import Path

from monai_ext.data import Preprocessing
from monai_ext.data.record import as_recorded, grids_record, preprocessing_record, usual_grid
from monai_ext.data.scan import Scan


def test_the_commonest_modality_is_known_beyond_the_grids_that_are_kept():
    grids = [{"modality": name, "size": [8, 8, 8], "spacing": [1, 1, 1]} for name in ["ct"] * 300 + ["mri"] * 400]
    kept = grids_record(grids)["grids"]
    assert len(kept) == 512
    assert usual_grid(kept)["modality"] == usual_grid(kept, "pet")["modality"] == "mri"


def test_two_contrasts_of_one_modality_keep_their_own_ranges():
    scans = [Scan(Path("/a.nii"), Path("/"), "mr", other_paths=(Path("/b.nii"),))]
    record = preprocessing_record(Preprocessing(intensity_range=[0, 100, 5, 900]).describe(), scans)
    assert as_recorded(Preprocessing(), record, scans).intensity_range == [0, 100, 5, 900]
    alone = {**record, "intensity_ranges": {"mri": [0, 100], "mri_t2": [0, 7]}}
    assert as_recorded(Preprocessing(), alone, scans).intensity_range == [0, 100]
