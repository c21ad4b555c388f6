import pytest

from milbench.cohort.subgroups import subgroups


def sizes(cells, patients=None, **options):
    slides = [f"s{number}" for number in range(len(cells))]
    found = subgroups(
        dict(zip(slides, map(str, cells), strict=True)),
        dict(zip(slides, patients or slides, strict=True)),
        **options,
    )
    return [(name, len(own)) for name, own in found.items()]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["M", "m", "M", "F", "", "NA"], [("F", 1), ("M", 3), ("(missing)", 2)]),
        ([4, 2, 3, 2], [("2", 2), ("3", 1), ("4", 1)]),
        (range(5, 14), [("5 to 7", 3), ("8 to 10", 3), ("11 to 13", 3)]),
        ([*range(9), ">89"], [("0 to 2", 3), ("3 to 5", 3), ("6 to 8", 3), (">89", 1)]),
        ([0] * 30 + [0.5, 1, 2, 3, 4, 5], [("0", 30), ("0.5 to 5", 6)]),
        (["", ""], [("(missing)", 2)]),
    ],
)
def test_values_become_groups_and_measurements_bands(cells, expected):
    assert sizes(cells) == expected


def test_bands_count_patients():
    found = sizes([*range(9), *[8] * 20], [*"abcdefghi", *"i" * 20])
    assert found == [("0 to 2", 3), ("3 to 5", 3), ("6 to 8", 23)]


def test_codes_are_not_banded_and_the_rarest_go_together():
    found = sizes([*range(20), 19], codes=True)
    assert (len(found), found[-2:]) == (12, [("19", 2), ("(all others)", 9)])
