"""Tables that are more than a row per slide with its patient and its label."""

from datetime import date, timedelta

import polars as pl
import pytest
import xlsxwriter

from milbench.cohort import readings, variants
from milbench.cohort.cohort import load_cohort
from milbench.cohort.dataset import Columns, Dataset
from milbench.cohort.splits import FromFile, make_splits
from milbench.errors import Refusal

TABLE = "slide_id,patient_id,label,stain\na1,A,x,HE\na2,A,x,IHC\nb1,B,y,he\nc1,C,y,\n"
NODES = [f"patient_00{patient}_node_{node}" for patient in (0, 1) for node in (0, 1)]


@pytest.fixture
def load(tmp_path):
    def load(text, ids=("a1", "a2", "b1", "c1"), name="labels.csv", **options):
        (tmp_path / "files").mkdir(exist_ok=True)
        for slide in ids:
            (tmp_path / "files" / f"{slide}.svs").touch()
        if text is not None:
            (tmp_path / name).write_text(text)
        return load_cohort(Dataset(labels=tmp_path / name, slides=tmp_path / "files", **options))

    return load


def rows(cohort):
    return cohort.named().drop("site").rows()


def test_a_slide_table_is_joined_to_a_clinical_one_by_patient(load, tmp_path):
    slides = tmp_path / "slides.csv"
    slides.write_text("PATIENT,FILENAME,stain\na,x/a1.h5,HE\nA,a2.h5,IHC\nB,b1.h5,HE\nC,c1.h5,HE\n")
    clinical = "Patient,label,age\nA,x,50\nB,y,60\nB,y,61\nD,x,70\n"
    cohort = load(clinical, slide_table=slides)
    assert rows(cohort) == [("a1", "A", "x"), ("a2", "A", "x"), ("b1", "B", "y")]
    assert cohort.notices == [
        "Without a slide: 1 patient (D).",
        "Taken for one patient: 'A' = 'a'.",
        "Left out for having no label: 1 slide (c1).",
    ]
    assert cohort.column("stain") == {"a1": "HE", "a2": "IHC", "b1": "HE"}
    with pytest.raises(Refusal, match="different values of 'age': b1"):
        cohort.column("age")
    assert rows(load(clinical, slide_table=slides, patient_pattern="^.")) == [
        (slide, patient.lower(), label) for slide, patient, label in rows(cohort)
    ]
    with pytest.raises(
        Refusal, match=r"labels.csv gives a patient different labels: A \(rows 2, 6"
    ):
        load(clinical + "a,y,50\n", slide_table=slides)
    with pytest.raises(Refusal, match="no patient in common"):
        load("Patient,label\nP-A,x\nP-B,y\n", slide_table=slides)
    with pytest.raises(Refusal, match="add a `slide_table`"):
        load(clinical)


def test_tables_are_joined_by_the_column_they_share_and_split_by_person(load, tmp_path):
    (slides := tmp_path / "slides.csv").write_text("slide_id,case_id\na1,1\na2,2\nb1,3\nc1,4\n")
    clinical = "patient_id,case_id,label\n4,1,x\n4,2,x\n1,3,y\n2,4,y\n"
    expected = [("a1", "4", "x"), ("a2", "4", "x"), ("b1", "1", "y"), ("c1", "2", "y")]
    assert rows(load(clinical, slide_table=slides)) == expected
    odd = clinical.replace("patient_id", "Patient UID")
    with pytest.raises(Refusal, match="may name its patients in 'Patient UID'"):
        load(odd, slide_table=slides)
    assert rows(load(odd, slide_table=slides, columns=Columns(patient="Patient UID"))) == expected
    with pytest.raises(Refusal, match="share no column of patients"):
        load(clinical.replace("case_id", "subject"), slide_table=slides)

    cases = "case_id,label\n1,x\n2,x\n3,y\n4,y\n"
    renamed = load(cases.replace("case_id", "PATIENT"), slide_table=slides)
    assert renamed.notices == ["'case_id' of slides.csv is taken for 'PATIENT' of labels.csv."]
    slides.write_text("slide_id,case_id,patient_id\na1,1,4\na2,2,4\nb1,3,1\nc1,4,2\n")
    assert rows(load(cases, slide_table=slides)) == expected


def test_no_other_column_divides_or_contradicts_the_one_that_joins(load, tmp_path):
    def patients(clinical, header, *cells, **columns):
        lines = (f"{slide},{own}" for slide, own in zip(["a1", "a2", "b1"], cells, strict=True))
        (tmp_path / "s.csv").write_text("\n".join([f"slide_id,{header}", *lines]))
        cohort = load(clinical, slide_table=tmp_path / "s.csv", columns=Columns(**columns))
        assert cohort.named()["label"].to_list() == ["x", "x", "y"]
        return "".join(cohort.slides["patient_id"])

    cases = "case_id,label\nA,x\nB,y\n"
    assert patients(cases, "case_id,PID", "A,1", "A,2", "B,3") == "AAB"
    assert (
        patients(cases, "case_id,patient_name", "A,Anonymous", "A,Anonymous", "B,Anonymous")
        == "AAB"
    )
    with pytest.raises(Refusal, match="'PID' cannot be the patient"):
        patients(cases, "case_id,PID", "A,1", "A,2", "B,3", patient="PID")
    with pytest.raises(Refusal, match="may name its patients in 'case_id'"):
        load("slide_id,case_id,PID,label\na1,A,1,x\na2,A,2,x\nb1,B,3,y\n")

    people = "patient_id,label,case\nA,x,1\nB,y,2\n"
    assert patients(people, "PATIENT,case", "A,1", "A,1", "B,2") == "AAB"
    assert patients(people, "PATIENT,case_id", "A,2", "A,2", "B,1") == "AAB"
    with pytest.raises(Refusal, match="differ in 'patient_id' and 'PATIENT'"):
        patients(people, "PATIENT,case", "A,2", "A,2", "B,1")


@pytest.mark.parametrize(
    ("column", "people", "asks"),
    [
        *((name, 6, True) for name in ("patient_hash", "Patientennummer", "anon person", "MRN_x")),
        ("patient_hash", 12, False),
        ("patient_sex", 2, False),
        ("PatientAge", 6, False),
    ],
)
def test_cases_do_not_stand_in_for_people_who_have_several(load, column, people, asks):
    lines = [
        f"slide_id,case_id,{column},label",
        *(f"{n},c{n},{n % people},{n % 2}" for n in range(12)),
    ]
    if asks:
        with pytest.raises(Refusal, match=f"may name its patients in '{column}'"):
            load("\n".join(lines), range(12))
    else:
        assert load("\n".join(lines), range(12)).slides["patient_id"].n_unique() == 12


def test_a_patient_is_known_across_datasets_by_the_slides_ids(load, tmp_path):
    ids = [f"TCGA-AA-100{patient}-01Z-DX{n}" for n in (1, 2) for patient in (0, 1)]
    first = load(f"slide_id,case_id,label\n{ids[0]},u0,x\n{ids[1]},u1,y\n", ids)
    second = load(f"slide_id,label\n{ids[2]},x\n{ids[3]},y\n", ids)
    external = Dataset(labels=tmp_path / "labels.csv", slides=tmp_path / "files", external_for="a")
    with pytest.raises(Refusal, match="shares 2 patients"):
        load_cohort(external, first)
    with pytest.raises(Refusal, match="u0 and TCGA-AA-1000, u1 and TCGA-AA-1001"):
        variants.unite({"a": first, "b": second})


def labelled(*labels):
    return "slide_id,label\n" + "".join(f"{n},{label}\n" for n, label in enumerate(labels))


@pytest.mark.parametrize(
    "order",
    ["-1 1", "-1 +1", "ER- ER+", "- +", "- ++", "-2 -1 0 2 10", "- 1+ 2+", "+/- +", "- +/- + ++"],
)
def test_minus_comes_first_and_plus_last(load, order):
    labels = order.split()
    found = load(labelled(*labels[::-1]), range(5)).classes
    assert (found[0], found[-1], len(found)) == (labels[0], labels[-1], len(labels))


def test_a_minus_is_a_class_or_missing_whatever_rows_are_kept(load):
    text, where = labelled("-", "+", "++", "x"), {"label": ["-", "++"]}
    assert load(text, range(4), where=where).classes == ["-", "++"]
    assert variants.filtered(load(text, range(4)), where).classes == ["-", "++"]
    assert load(labelled("-", "0", "1+", "#REF!"), range(4)).classes == ["0", "1+"]
    signs = load(labelled("-", "pos", "neg"), range(3), label_map={"pos": "+", "neg": "-"})
    assert signs.named()["slide_id", "label"].rows() == [("1", "+"), ("2", "-")]


def test_rows_are_filtered_before_their_files_and_labels_matter(load):
    cohort = load(TABLE + "ghost,G,z,PAS\n", where={"stain": ["HE", None]})
    assert rows(cohort) == [("a1", "A", "x"), ("b1", "B", "y"), ("c1", "C", "y")]
    assert cohort.left_out == {"a2", "ghost"}
    with pytest.raises(Refusal, match="Did you mean 'IHC'"):
        load(TABLE, where={"stain": "IHCC"})


def test_a_pattern_finds_patients_and_must_match_every_id(load):
    text = TABLE.replace("patient_id", "age")
    assert load(text, patient_pattern=r"^(\w)\d").slides["patient_id"].to_list() == list("aabc")
    with pytest.raises(Refusal, match="no patient in 1 slide id: a2"):
        load(text, patient_pattern="(.)1")
    with pytest.raises(Refusal, match="not a regular expression"):
        load(text, patient_pattern="(")


@pytest.mark.parametrize("patient", [None, "patient"])
def test_camelyon17s_table_does_not_leak(load, patient):
    text = "patient,stage\npatient_000.zip,pN0\n"
    text += "".join(f"{slide}.tif,{slide[-1]}\n" for slide in NODES)
    columns = Columns(slide="patient", label="stage", patient=patient)
    with pytest.raises(Refusal, match=r"patient_000.zip \(row 2\).*missing: skip"):
        load(text, NODES, columns=columns)
    cohort = load(text, NODES, columns=columns, missing="skip")
    assert cohort.slides["patient_id"].to_list() == [slide[:11] for slide in NODES]
    assert cohort.classes == ["0", "1"]


def test_a_patient_column_cannot_hide_the_patients_that_ids_show(load):
    def table(patients):
        lines = (f"{s},{p},{s[-1]}\n" for s, p in zip(NODES, patients, strict=True))
        return "slide_id,case_id,label\n" + "".join(lines)

    assert load(table(NODES), NODES).slides["patient_id"].n_unique() == 2
    with pytest.raises(Refusal, match="whose ids name the same one: patient_000, patient_001"):
        load(table(range(4)), NODES)
    with pytest.raises(Refusal, match="`patient: none` would leak"):
        load(table(NODES), NODES, columns=Columns(patient="none"))
    assert "only repeat" in load("slide_id,case_id,label\na1,a1,x\nb1,b1,y\n").notices[-1]


def test_ids_may_be_paths_but_two_never_become_one(load):
    text, columns = "0,label\ndatasets/x/a1.csv,0\n..\\b1.csv,1\n", Columns(slide="0")
    assert rows(load(text, columns=columns)) == [("a1", "a1", "0"), ("b1", "b1", "1")]
    with pytest.raises(Refusal, match=r"different folders: a1 \(rows 2, 4\)"):
        load(text + "datasets/y/a1.csv,0\n", columns=columns)


def test_a_sheet_can_be_chosen(load, tmp_path):
    table = pl.read_csv(TABLE.encode())
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        book.add_worksheet("notes").write(0, 0, "Slide")
        table.write_excel(book, "old")
        table.tail(3).write_excel(book, "2024")
    first = load(None, name="a.xlsx")
    assert (len(first.slides), len(load(None, name="a.xlsx", sheet="2024").slides)) == (4, 3)
    assert "Only the sheet 'old' of a.xlsx is read, not 2024." in first.notices
    with pytest.raises(Refusal, match="Did you mean '2024'"):
        load(None, name="a.xlsx", sheet="2025")
    with pytest.raises(Refusal, match="not a workbook"):
        load(TABLE, sheet="old")


def test_a_hidden_sheet_is_read_only_by_name(load, tmp_path):
    table = pl.read_csv(TABLE.encode())
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        table.write_excel(book, "old")
        table.tail(3).with_columns(day=date(2020, 1, 31)).write_excel(book, "new")
        book.get_worksheet_by_name("new").activate()
        book.get_worksheet_by_name("old").hide()
    assert len(load(None, name="a.xlsx", where={"day": date(2020, 1, 31)}).slides) == 3
    assert len(load(None, name="a.xlsx", sheet="old").slides) == 4


def test_parquet_may_hold_columns_that_are_no_text_and_ids_as_floats(load, tmp_path):
    pl.DataFrame({"slide_id": [1.0, 20.0], "label": ["x", "y"]}).with_columns(
        wait=timedelta(days=3), picture=pl.lit(b"\xff")
    ).write_parquet(tmp_path / "a.parquet")
    assert rows(load(None, [1, 20], "a.parquet")) == [("1", "1", "x"), ("20", "20", "y")]


def test_tables_past_the_limits_are_refused(load, tmp_path):
    with xlsxwriter.Workbook(tmp_path / "a.xlsx") as book:
        pl.read_csv(TABLE.encode()).write_excel(book, "a")
        book.get_worksheet_by_name("a").write("XFD10000", "stray")
    with pytest.raises(Refusal, match="10,000 rows and 16,384 columns"):
        load(None, name="a.xlsx")
    with pytest.raises(Refusal, match="2,000,005 rows"):
        load(TABLE + "a,b\n" * readings.MAX_ROWS)
    pl.select(slide_id=pl.repeat("a", readings.MAX_ROWS + 1)).write_parquet(tmp_path / "a.parquet")
    with pytest.raises(Refusal, match="2,000,001 rows"):
        load(None, name="a.parquet")


def test_other_slides_need_no_label(load):
    cohort = load("slide_id\na1\nb1\n", other_for="main")
    assert (cohort.classes, cohort.slides["label"].to_list()) == (["Other"], [0, 0])
    assert load(TABLE, other_for="main").classes == ["Other"]


def test_a_patients_bag_has_one_label(load):
    cohort = load(TABLE, bags="patient")
    assert variants.filtered(cohort, {"stain": "HE"}).patient_bags
    assert variants.unite({"a": cohort, "b": cohort}).patient_bags
    with pytest.raises(Refusal, match="same `bags`"):
        variants.unite({"a": cohort, "b": load(TABLE)})
    with pytest.raises(Refusal, match="several for 1 patient: A"):
        load(TABLE.replace("a2,A,x", "a2,A,y"), bags="patient")


def test_a_pathobench_task_gives_names_positive_class_bags_and_folds(load, tmp_path):
    config = "task_col: M\nsample_col: case_id\nlabel_dict: {0: wildtype, 1: mutant}\n"
    (tmp_path / "config.yaml").write_text(config)
    text = "case_id slide_id M fold_10 fold_2\nA a1 0 train train\nA a2 0 train -1\n"
    text = (text + "B b1 1 train test\nC c1 1.0 test train\n").replace(" ", "\t")
    cohort = load(text, name="k=all.tsv")
    assert (cohort.classes[cohort.positive], cohort.patient_bags) == ("mutant", True)
    assert cohort.named()["label"].to_list() == ["wildtype"] * 2 + ["mutant"] * 2
    renamed = load(None, name="", label_map={"wildtype": "WT", "mutant": "MUT"})
    assert renamed.classes[renamed.positive] == "MUT"
    assert not load(None, name="", bags="slide").patient_bags
    assert list(make_splits(FromFile(path=tmp_path), "", cohort, 0).items()) == [
        ("fold_2", {"a1": "train", "a2": "train", "b1": "test", "c1": "train"}),
        ("fold_10", {"a1": "train", "a2": "train", "b1": "train", "c1": "test"}),
    ]
    (tmp_path / "config.yaml").write_text(config.replace("M", "OS"))
    with pytest.raises(Refusal, match="a survival task"):
        load(None, name="")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"types": {"a": None}}, "needs each slide's type"),
        ({"type_classifier": "x"}, "at least two `types`"),
        ({"other_for": "a", "hidden": ["x"], "splits": {}}, "`hidden`, `splits` can have no"),
        ({"patient_pattern": "a", "columns": Columns(patient="b")}, "give either"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(load, options, message):
    with pytest.raises(Refusal, match=message):
        load(TABLE, **options)


def test_the_public_tables(load, real_data):
    tables = real_data / "tables"
    task = tables / "pathobench_bap1"
    cohort = load(None, pl.read_csv(task / "k=all.tsv", separator="\t")["slide_id"], task)
    assert cohort.slides["patient_id"].n_unique() == 103  # as its config.yaml says
    assert len(make_splits(FromFile(path=task), "", cohort, 0)) == 50

    nodes = [f"patient_{p:03}_node_{n}" for p in range(100) for n in range(5)]
    columns = Columns(slide="patient", label="stage")
    stages = load(
        None, nodes, tables / "camelyon17_stage_labels.csv", columns=columns, missing="skip"
    )
    assert stages.classes == ["itc", "macro", "micro", "negative"]
    assert stages.slides["patient_id"].value_counts()["count"].to_list() == [5] * 100

    ids = pl.read_csv(tables / "ubc_ocean.csv")["slide_id"]
    assert len(load(None, ids, tables / "ubc_ocean.csv").slides) == len(ids)
