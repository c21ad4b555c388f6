"""Synthetic tables in the forms that TCGA, the GDC, scanners and spreadsheets give them."""

from dataclasses import replace

import pytest

from milbench.cohort.cohort import load_cohort
from milbench.cohort.dataset import Columns, Dataset
from milbench.cohort.guessing import guess_columns
from milbench.cohort.splits import FromFile, make_splits
from milbench.cohort.variants import filtered
from milbench.errors import Refusal
from tables import cohort_from, labelled, touch, write_table

BARCODES = [f"TCGA-A{n % 2}-000{n}" for n in range(4)]


@pytest.mark.parametrize(
    "pair",
    [
        *("Mutant|Wild type", "MUT|WT", "IDHmut|IDHwt", "V600E|wild-type", "non-wildtype|wildtype"),
        *(
            "MSI-H|MSS",
            "MSI-H|MSI-L",
            "MSIH|nonMSIH",
            "dMMR|pMMR",
            "high|low",
            "HighGrade|LowGrade",
        ),
        *("cancer|normal", "Primary Tumor|Solid Tissue Normal", "tumor|tumor-free", "LUAD|other"),
        *("methylated|unmethylated", "amplified|not amplified", "ER+|ER-", "+|negative", "1|0"),
        *("0|-1", "yes|no", "abnormal|normal", "unstable|stable", "triple negative|luminal", "b|a"),
    ],
)
def test_the_positive_class_has_what_the_other_lacks(tmp_path, pair):
    positive, negative = pair.split("|")
    cohort = labelled(tmp_path, positive, negative)
    assert cohort.classes[cohort.positive] == positive
    named = labelled(tmp_path, positive, negative, positive=negative)
    assert (named.classes, named.positive) == (cohort.classes, 1 - cohort.positive)


def test_two_classes_that_a_variant_keeps_get_a_positive_one_in_the_same_way(tmp_path):
    pair = filtered(labelled(tmp_path, "mutant", "wild", "fusion"), {"label": ["mutant", "wild"]})
    assert pair.classes[pair.positive] == "mutant"


def test_a_placeholder_is_no_class(tmp_path):
    absent = ["[Discrepancy]", "[Completed]", "'--", "Not Reported", "not_allowed_to_collect"]
    absent += ["[Not Available]|[Unknown]", "Stage X", "Cannot be assessed", "_missing"]
    classes = ["[0-5]", "Not amplified", "Stage I", "Unknown primary"]
    assert sorted(labelled(tmp_path, *absent, *classes).classes) == sorted(classes)
    assert labelled(tmp_path, "[a]", "[b]", "[Not Available]").classes == ["[a]", "[b]"]


def test_labels_whose_case_may_matter_are_kept_apart_by_label_map(tmp_path):
    for labels in (["AA", "Aa", "aa"], ["Rr", "rr", "other"], ["A", "a"]):
        with pytest.raises(Refusal, match=r"may be different classes.*label_map"):
            labelled(tmp_path, *labels)
    cohort = labelled(tmp_path, "AA", "Aa", "aa", label_map={"AA": 2, "Aa": 1, "aa": 0})
    assert cohort.slides["label"].to_list() == [2, 1, 0]
    with pytest.raises(Refusal, match="label_map lacks aa"):
        labelled(tmp_path, "AA", "Aa", "aa", label_map={"AA": 2, "Aa": 1})
    sloppy = labelled(tmp_path, "No", "no", "NO", "yes")
    assert len(sloppy.classes) == 2
    assert "Taken for one label: 'NO' = 'No' = 'no'." in sloppy.notices


def joined(folder, clinical, slides, **options):
    files = touch(folder / "features", (f"{name}.npy" for name in slides["FILENAME"]))
    tables = write_table(folder, clinical, "clinical.tsv"), write_table(folder, slides)
    return load_cohort(Dataset(labels=tables[0], slide_table=tables[1], features=files, **options))


def test_normal_tissue_does_not_inherit_its_patients_label(tmp_path):
    ids = [f"{BARCODES[0]}-{code}A" for code in ("01", "06", "10", "11")] + [f"{BARCODES[1]}-01Z"]
    slides = {"PATIENT": [name[:12] for name in ids], "FILENAME": ids}
    cohort = joined(tmp_path, {"PATIENT": BARCODES[:2], "label": "xy"}, slides)
    assert cohort.left_out == set(ids[2:4])
    assert f"2 slides ({ids[2]}, {ids[3]})" in cohort.notices[0]
    assert len(cohort_from(tmp_path, {"slide_id": ids, "label": "xxnny"}).slides) == 5


@pytest.mark.parametrize("own", ["PATIENT", "Case ID"])
@pytest.mark.parametrize("where", [{}, {"diagnoses.diagnosis_is_primary_disease": True}])
def test_the_gdcs_clinical_table_gives_the_primary_diagnosis(tmp_path, own, where):
    cases = [0, 0, 1, 1, 2, 2]
    clinical = {
        "cases.case_id": [f"uuid-{n}" for n in cases],
        "cases.submitter_id": [BARCODES[n] for n in cases],
        "diagnoses.diagnosis_is_primary_disease": ["true", "true"] + ["true", "false"] * 2,
        "label": ["I", "I", "II", "IV", "'--", "III"],
    }
    slides = {own: BARCODES[:3], "FILENAME": "abc"}
    cohort = joined(tmp_path, clinical, slides, where=where)
    assert cohort.named()["patient_id", "label"].rows() == [(BARCODES[0], "I"), (BARCODES[1], "II")]


def test_a_patients_labels_are_compared_after_where(tmp_path):
    clinical = {"PATIENT": "AAB", "visit": "121", "label": "xyy"}
    slides = {"PATIENT": "AB", "FILENAME": "ab"}
    with pytest.raises(Refusal, match=r"different labels: A .*`where`"):
        joined(tmp_path, clinical, slides)
    assert joined(tmp_path, clinical, slides, where={"visit": 1}).classes == ["x", "y"]


def test_a_table_without_a_header_is_refused(tmp_path):
    labels = write_table(tmp_path, {"scan_1": ["scan_2", "scan_3"], "ill": ["well", "ill"]})
    files = touch(tmp_path / "features", ["scan_2.npy", "scan_3.npy"])
    dataset = Dataset(labels=labels, features=files, columns=Columns(slide="scan_1", label="ill"))
    with pytest.raises(Refusal, match=r"has no header.*'scan_1'"):
        load_cohort(dataset)
    with pytest.raises(Refusal, match=r"has no header.*'scan_1'"):
        guess_columns(labels, touch(files, ["scan_1.npy"]))


@pytest.mark.parametrize(
    ("columns", "site"),
    [
        ({"tumor_site": "aabb", "Hospital": "NNSS"}, "Hospital"),
        ({"scanner": "aabb", "TissueSourceSite": "NNSS"}, "TissueSourceSite"),
        ({"site": ["Lyon", "Lyon", "Bern", "Bern"]}, "site"),
        ({"site": ["Caecum", "Caecum", "Left colon", "Flexure"]}, None),
        ({"Site of biopsy": "aabb", "days_in_hospital": "1122"}, None),
    ],
)
def test_the_site_is_found_unprompted_and_is_no_place_in_the_body(tmp_path, columns, site):
    cohort = cohort_from(tmp_path, {"slide_id": "abcd", "label": "xyxy"} | columns)
    assert cohort.slides["site"].to_list() == list(columns.get(site, [None] * 4))
    assert guess_columns(tmp_path / "labels.csv", tmp_path / "features").site == site


def test_a_barcode_gives_the_site(tmp_path):
    cohort = cohort_from(tmp_path, {"slide_id": BARCODES, "label": "xyxy"})
    assert cohort.slides["site"].to_list() == ["A0", "A0", "A1", "A1"]


def test_ids_match_their_features_whatever_the_slides_format(tmp_path):
    ids = ["a.kfb", "b.iSyntax", "c", "d.newer", "e.newer", "f.sdpc"]
    files = ["a.npy", "b.npy", "c.tmap.npy", "d.npy", "e.npy", "f.sdpc.npy"]
    cohort = cohort_from(tmp_path, {"slide_id": ids, "label": "xyxyxy"}, files=files)
    assert [path.name for path in cohort.files.values()] == files
    assert list(cohort.files) == [*"abcde", "f.sdpc"]
    for others in (["a.kfb", "a.sdpc"], ["a.HE", "b.HE"]):
        with pytest.raises(Refusal, match="2 rows without a file"):
            cohort_from(tmp_path, {"slide_id": others, "label": "xy"}, files=files)


def test_slides_of_a_format_that_is_not_read_are_named(tmp_path):
    labels = write_table(tmp_path, {"slide_id": "abcde", "label": "xyxyx"})
    slides = touch(tmp_path / "slides", ["c.kfb"])
    with pytest.raises(Refusal, match=r"c\.kfb is not read"):
        load_cohort(dataset := Dataset(labels=labels, slides=slides))
    touch(slides, ["a.svs", "b.svs", "d.newer", "e.xml"])
    with pytest.raises(Refusal, match=r"(?s)c\.kfb, d\.newer is not read\. Convert.*1 row without"):
        load_cohort(dataset)
    assert "d.newer is not read" in load_cohort(replace(dataset, missing="skip")).notices[0]


def test_a_byte_that_is_not_utf8_matters_only_in_a_column_that_is_used(tmp_path):
    files = touch(tmp_path / "features", ["a.npy", "b.npy"])
    dataset = Dataset(labels=tmp_path / "labels.csv", features=files)
    dataset.labels.write_text('slide,label,note\na,x,"two\nlines"\nb,y,4 µm\n', "cp1252")
    assert "not UTF-8 in row 3" in load_cohort(dataset).notices[0]
    dataset.labels.write_text("slide,label\na,x\nb,bénin\n", "cp1252")
    with pytest.raises(Refusal, match="not UTF-8 text in row 3 of the column 'label'"):
        load_cohort(dataset)
    dataset.labels.write_text("slide,label\na,x\nb,y\n", "utf-16")
    with pytest.raises(Refusal, match=r"not UTF-8 text. Save it"):
        load_cohort(dataset)


def supplied(folder, text, slides="abcdef", patients="AABCDE", **options):
    table = {"slide_id": slides, "case_id": patients, "label": [*"xxyxy", "NA"]}
    cohort = cohort_from(folder, table)
    (folder / "splits_0.csv").write_text(text)
    (parts,) = make_splits(
        FromFile(path=folder / "splits_0.csv", **options), "", cohort, 0
    ).values()
    return [parts.get(slide) for slide in slides]


@pytest.mark.parametrize(
    "text",
    [
        ",train,val,test\n0,A,C,D\n1,B,,E\n",
        "patient_id,split\nA,train\nB,Train.\nC,val\nD,test\n",
        "case_id,fold_0\nA,train\nB,train\nC,val\nD,test\n",
    ],
)
def test_slides_follow_the_patients_that_a_split_lists(tmp_path, text):
    assert supplied(tmp_path, text) == ["train", "train", "train", "val", "test", None]


def test_numbers_that_could_be_slides_or_patients_need_a_header(tmp_path):
    numbered = {"slides": "123456", "patients": "112345"}
    with pytest.raises(Refusal, match="could be of slides or of patients"):
        supplied(tmp_path, ",train,test\n0,1,3\n1,2,4\n", **numbered)
    parts = supplied(tmp_path, "patient,part\n1,train\n2,train\n3,test\n4,test\n", **numbered)
    assert parts == ["train"] * 3 + ["test"] * 2 + [None]


@pytest.mark.parametrize("text", [",train,val\n0,A,C\n1,B,D\n", "train,val,test\nA,C,C\nB,D,D\n"])
def test_splits_without_a_test_part_are_scored_on_val_on_request(tmp_path, text):
    with pytest.raises(Refusal, match="set `test_on: val`"):
        supplied(tmp_path, text)
    assert supplied(tmp_path, text, test_on="val") == ["train"] * 3 + ["test"] * 2 + [None]
    with pytest.raises(Refusal, match="has a test part"):
        supplied(tmp_path, "train,val,test\nA,C,D\nB,,\n", test_on="val")
