import pytest

from monai_ext.data.io.discovery import find_scans

ROWS = [
    ["image", "modality", "section", "age", "weight", "id", "region"],
    ["José 1.nii", "CT", "train", "61", "70.5", "007", '"[0, 1]"'],
    ["b.nii", "mri_t1", "Val", "", "80", "12", '"[1, 0]"'],
]


def table(separator=",", end="\n", rows=ROWS):
    return "".join(separator.join(row) + end for row in rows)


SPELLINGS = {
    "plain.csv": table().encode(),
    "tabs.tsv": table("\t").encode(),
    "excel.CSV": table(";", "\r\n").replace("70.5", "70,5").encode("utf-8-sig"),
    "unicode.txt": table("\t", "\r\n").encode("utf-16"),
    "old mac.csv": table(end="\r").encode(),
    "title.csv": f"Image;;\nScans, by image;;\n;;\n\n{table(';')};;;\n\n".encode(),
    "sep.csv": f"sep=;\n{table(';')}".encode(),
    "typed.csv": table(", ").replace("image, modality, section", "Image , MODALITY, Section").encode(),
    "pandas.csv": table(rows=[[index, *row] for index, row in zip(["", "0", "1"], ROWS, strict=True)]).encode(),
    "joined.csv": table(rows=[*ROWS[:2], ROWS[0], ROWS[2]]).encode(),
    "total.csv": table(rows=[*ROWS, ["Total", "", "", "61.0", "150.5", "", "2"]]).encode(),
    "total beside.csv": table(rows=[*(["", *row] for row in ROWS), ["Average:", "", "", "", "61"]]).encode(),
    "missing.csv": table().replace("Val,", "Val,NA").encode(),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_tables_as_spreadsheets_save_them(name, tmp_path):
    (tmp_path / name).write_bytes(SPELLINGS[name])
    scans = find_scans(tmp_path / name)
    assert [(scan.path, scan.checked_modality(), scan.sections, scan.fields) for scan in scans] == [
        (tmp_path / "José 1.nii", "ct", ("training",), {"age": 61, "weight": 70.5, "id": "007", "region": [0, 1]}),
        (tmp_path / "b.nii", "mri_t1", ("validation",), {"weight": 80, "id": "12", "region": [1, 0]}),
    ]
    assert [type(scans[0].fields["age"]), type(scans[1].fields["weight"])] == [int, float]


def read(tmp_path, text):
    (tmp_path / "list.csv").write_text(text)
    return find_scans(tmp_path / "list.csv")


def test_a_single_column_may_hold_any_separator(tmp_path):
    assert [scan.name() for scan in read(tmp_path, 'image\na, b.nii\n"c;d.nii"\n')] == ["a, b", "c;d"]


def test_a_cell_can_list_contrasts(tmp_path):
    (scan,) = read(tmp_path, 'image;modality\n["a.nii", "b.nii"];t1,t2\n')
    assert (scan.names(), scan.checked_modalities()) == (["a", "b"], ["mri_t1", "mri_t2"])


@pytest.mark.parametrize("cells", [["1,250", "12"], ["70,5", "1.066"], ["about 70", "80"]])
def test_a_column_with_an_unclear_number_stays_text_with_a_warning(cells, tmp_path, caplog):
    scans = read(tmp_path, "image;dose\na.nii;{}\nb.nii;{}\n".format(*cells))
    assert [scan.fields["dose"] for scan in scans] == cells
    assert f'"dose" stays text, because {cells[0]!r}' in caplog.text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("file,modality\na.nii,ct\n", 'no column named "image"'),
        ("image,modality\n", "lists no scans"),
        ("image,Image\na.nii,b.nii\n", 'two columns named "image"'),
        ("image,age\na.nii,61\n\n,62\n", "line 4 has no path"),
        ("image,weight\na.nii,70,5\n", "line 2 has 3 cells"),
        ('image,note\na.nii,"5 inch\nb.nii,none\n', "double quote"),
    ],
)
def test_a_broken_table_is_named_with_the_cause(text, cause, tmp_path):
    with pytest.raises(ValueError, match=f"list.csv.*{cause}"):
        read(tmp_path, text)


@pytest.mark.parametrize("mark", ".,")
def test_codes_that_would_become_one_number_stay_apart(mark, tmp_path):
    scans = read(tmp_path, f"image;code\na.nii;250{mark}1\nb.nii;250{mark}10\n")
    assert [scan.fields["code"] for scan in scans] == ["250.1", "250.10"]


def test_unknown_among_numbers_is_missing(tmp_path):
    assert [scan.fields for scan in read(tmp_path, "image;age\na.nii;61,5\nb.nii;Unknown\n")] == [{"age": 61.5}, {}]


def test_headers_equal_the_plain_ones_however_they_are_spaced_or_composed(tmp_path):
    (scan,) = read(tmp_path, "Image\u00a0;Gro\u0308\u00dfe;weight,\u00a0kg\na.nii;170;70\n")
    assert (scan.name(), scan.fields) == ("a", {"Gr\u00f6\u00dfe": 170, "weight, kg": 70})
