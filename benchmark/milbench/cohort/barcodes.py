"""What the slide ids of TCGA, CPTAC and CAMELYON17 say of a slide."""

import re

# As published, where they begin with the patient's id.
KNOWN_IDS = r"(?i)^(?:(TCGA-\w\w-\w{4})|(C3[LN]-\d{5})|(patient_\d+)_node_\d)"
# Also after a prefix, and with the dots or underscores that other programs put for hyphens.
TCGA = re.compile(
    r"TCGA[-_.](?P<site>[A-Z\d]{2})[-_.](?P<participant>[A-Z\d]{4})(?:[-_.](?P<sample>\d\d)(?!\d))?",
    re.IGNORECASE,
)
NORMAL_SAMPLES = range(10, 20)


def patient_in(slide: str) -> str | None:
    if barcode := TCGA.search(slide):
        return f"TCGA-{barcode['site']}-{barcode['participant']}".upper()
    known = re.search(KNOWN_IDS, slide)
    return known and next(filter(None, known.groups()))


def tissue_source_site(slide: str) -> str | None:
    barcode = TCGA.search(slide)
    return barcode["site"].upper() if barcode else None


def is_normal_tissue(slide: str) -> bool:
    barcode = TCGA.search(slide)
    return bool(barcode and barcode["sample"] and int(barcode["sample"]) in NORMAL_SAMPLES)
