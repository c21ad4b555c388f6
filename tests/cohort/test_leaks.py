"""Synthetic cohorts that would put a patient on both sides, and ordinary ones that would not."""

import random
import re
from collections import Counter, defaultdict

import pytest

from milbench.cohort.splits import KFold, make_splits
from milbench.cohort.variants import unite
from milbench.errors import Refusal
from tables import cohort_from

PEOPLE = [n // 3 for n in range(60)]
NOISE = random.Random(0).sample(["x", "y"] * 10, 20)
PLAIN = {"slide_id": [f"s{n:03}" for n in range(60)], "label": [NOISE[p] for p in PEOPLE]}


def groups(cohort):
    return sorted(Counter(cohort.slides["patient_id"]).values())


@pytest.mark.parametrize("column", ["participant_code", "donor_no", "Pt ID", "Fall", "患者"])
def test_a_column_that_groups_slides_is_refused_until_the_study_decides(tmp_path, column):
    table = PLAIN | {column: PEOPLE}
    with pytest.raises(Refusal, match=f"60 slides into 20 groups.*patient: {column}}}"):
        cohort_from(tmp_path, table)
    assert groups(cohort_from(tmp_path, table, {"patient": column})) == [3] * 20
    assert groups(cohort_from(tmp_path, table, {"patient": "none"})) == [1] * 60


def test_a_column_named_for_people_needs_no_evidence_from_labels(tmp_path):
    with pytest.raises(Refusal, match="'Pt ID'"):
        cohort_from(tmp_path, PLAIN | {"label": "xy" * 30, "Pt ID": PEOPLE})


@pytest.mark.parametrize(
    "form",
    [
        "H{p}_{s}",
        "B21-{p:04}-{s}-HE",
        "{p}{letter}",
        "K{p}S{s}",
        "{n}_u{p}",
        "img{p} ({s})",
        "{p:03}0{s}",
        "lung_TCGA_AB_{p:04}_{s}",
    ],
)
def test_ids_with_common_stems_are_refused_with_a_pattern_that_works(tmp_path, form):
    ids = [form.format(p=p, s=n % 3 + 1, n=n, letter="abc"[n % 3]) for n, p in enumerate(PEOPLE)]
    table = PLAIN | {"slide_id": ids}
    with pytest.raises(Refusal, match="a part of the ids") as refusal:
        cohort_from(tmp_path, table)
    pattern = re.search(r"patient_pattern: '(.*?)'", str(refusal.value))[1]
    assert groups(cohort_from(tmp_path, table, patient_pattern=pattern)) == [3] * 20


@pytest.mark.parametrize("first", [PLAIN["slide_id"], range(60)])
@pytest.mark.parametrize("named", [None, "patient_id"])
def test_the_coarser_column_has_the_patients(tmp_path, first, named):
    table = PLAIN | {"patient_id": first, "case_id": PEOPLE}
    assert groups(cohort_from(tmp_path, table, {"patient": named})) == [3] * 20


def test_patients_that_each_hospital_numbers_anew_do_not_outrank_a_named_column(tmp_path):
    table = PLAIN | {"key": range(60), "patient_id": [n % 20 for n in range(60)]}
    assert groups(cohort_from(tmp_path, table, {"patient": "key"})) == [1] * 60


def test_a_pattern_may_not_divide_a_patient(tmp_path):
    for column in ("patient_id", "Donor No", "acc_no"):
        with pytest.raises(Refusal, match=f"'{column}'"):
            cohort_from(tmp_path, PLAIN | {column: PEOPLE}, patient_pattern=r"(\d+)")
    table = PLAIN | {"slide_id": [f"TCGA-AB-{p:04}-0{n % 3}Z" for n, p in enumerate(PEOPLE)]}
    with pytest.raises(Refusal, match=r"patient_pattern divides .* TCGA-AB-0000"):
        cohort_from(tmp_path, table, patient_pattern="(.{15})")
    assert groups(cohort_from(tmp_path, table, patient_pattern="(.{12})")) == [3] * 20


def test_patients_that_differ_in_leading_zeros_are_not_merged(tmp_path):
    table = {"slide_id": "abc", "label": "xyx"}
    with pytest.raises(Refusal, match="leading zeros: '01' = '1'"):
        cohort_from(tmp_path, table | {"patient_id": ["01", "1", "2"]})
    cohort = cohort_from(tmp_path, table | {"patient_id": ["p1", "p2", "P1"]})
    assert (groups(cohort), cohort.notices) == ([1, 2], ["Taken for one patient: 'P1' = 'p1'."])


def test_another_dataset_may_not_hold_patients_that_only_one_table_names(tmp_path):
    people = [f"U{p:02}" for p in PEOPLE]
    training = cohort_from(tmp_path / "a", PLAIN | {"patient_id": people})
    for number, own in enumerate(
        [
            {"slide_id": ["s001", "e2"]},
            {"slide_id": ["U07_again", "U99_new"]},
            {"slide_id": ["e1", "e2"], "Kennung": ["U07", "U99"]},
        ]
    ):
        folder, table = tmp_path / str(number), own | {"label": "xy"}
        with pytest.raises(Refusal, match="may share slides or patients"):
            cohort_from(folder, table, training=training)
        with pytest.raises(Refusal, match="may share patients"):
            unite({"a": training, "b": cohort_from(folder, table)})
        assert groups(cohort_from(folder, table, {"patient": "none"}, training)) == [1, 1]


def ordinary_cohort(rng):
    """One slide for each patient, with columns that follow the label as they do in life."""
    size = rng.choice([12, 40, 150])
    labels = [rng.random() < 0.4 for _ in range(size - 2)] + [True, False]
    labels = sorted(labels) if rng.random() < 0.5 else labels
    form = rng.choice(
        ["{n}", "S{n:04}", "{label}_{n:03}", "B{year}-{n}", "batch{tray}_{n}", "{hex}"]
    )
    ids = [
        form.format(
            n=n, label=label, year=rng.randint(10, 24), tray=n // 5, hex=rng.randbytes(8).hex()
        )
        for n, label in enumerate(labels)
    ]
    return {
        "slide_id": ids,
        "label": labels,
        "age": [round(rng.gauss(50 + 15 * label, 10)) for label in labels],
        "sex": rng.choices("mf", k=size),
        "batch": [n // 5 for n in range(size)],
        "scanned": [f"2021-{1 + n // 84:02}-{1 + n // 3 % 28:02}" for n in range(size)],
        "ki67": [rng.randint(0, 19) + 20 * label for label in labels],
        "subtype": [f"{label}{rng.randint(1, 5)}" for label in labels],
        "size_mm": [rng.randint(5, 60) for _ in labels],
    }


def test_ordinary_cohorts_are_not_refused(tmp_path):
    for seed in range(40):
        table = ordinary_cohort(random.Random(seed))
        assert set(groups(cohort_from(tmp_path / str(seed), table))) == {1}


def odd_table(rng, people, style, start):
    """Returns the table, and the person behind each slide. Something in it always shows them."""
    form, column = style
    slides = [(p, s + start) for p, (_, own) in people.items() for s in range(own)]
    rng.shuffle(slides)
    ids = [form.format(p=p, s=s, n=1000 * start + n) for n, (p, s) in enumerate(slides)]
    table = {"slide_id": ids, "label": [people[p][0] for p, _ in slides]}
    if column:
        table[column] = [f"Q{p:03}" for p, _ in slides]
    if column != "patient_id" and rng.random() < 0.3:
        table["patient_id"] = ids
    return table, {slide: p for slide, (p, _) in zip(ids, slides, strict=True)}


def test_no_generated_study_runs_with_a_patient_on_both_sides(tmp_path):
    columns = ["patient_id", "case_id", "Pt ID", "donor_no", "Proband", "who", "col 7", "病例"]
    telling = ["Q{p:03}_{s}", "Q{p:03}.s{s}.he", "TCGA-AB-{p:04}-01Z-00-DX{s}", "R19-{p}-{s}"]
    outcomes = Counter()
    for seed in range(120):
        rng = random.Random(seed)
        style = rng.choice(
            [(rng.choice([*telling, "w{n}"]), rng.choice(columns)), (rng.choice(telling), None)]
        )
        people = {p: (rng.choice("xy"), rng.randint(2, 4)) for p in range(rng.randint(16, 30))}
        table, person = odd_table(rng, people, style, 1)
        strangers = {p: ("xy"[p % 2], 1) for p in range(100, 108)}
        returning = {p: (people[p][0], 1) for p in range(rng.choice([0, 1, 3]))}
        abroad, visitors = odd_table(rng, strangers | returning, style, 6)
        choices = [{}, {}, {"patient_pattern": r"(.+)\d"}, {"columns": {"patient": style[1]}}]
        options = rng.choice(choices[:2] + choices[2:] * bool(style[1]))
        try:
            cohort = cohort_from(tmp_path / f"{seed}", table, **options)
            splits = make_splits(KFold(folds=2), "", cohort, seed)
        except Refusal:
            outcomes["refused"] += 1
            continue
        for parts in splits.values():
            sides = defaultdict(set)
            for slide, part in parts.items():
                sides[person[slide]].add(part)
            assert max(map(len, sides.values())) == 1, (seed, style, options)
        try:
            cohort_from(tmp_path / f"{seed}-external", abroad, training=cohort)
        except Refusal:
            assert returning, (seed, style, options)
            outcomes["external set refused"] += 1
        else:
            assert set(visitors.values()).isdisjoint(people), (seed, style, options)
            outcomes["ran"] += 1
    assert len(outcomes) == 3
    assert min(outcomes.values()) >= 10
