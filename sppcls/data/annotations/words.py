"""Tokenization of headers, file names and directory names, and the vocabularies that they are compared with."""

import re


def _parse_words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Entities that several images share. Any other noun needs one of ID_WORDS to be an identifier, as in tile_id.
ENTITY_WORDS = _parse_words(
    "patient pid patientid mrn lesion subject participant person individual identity donor video clip sequence "
    "session recording study series exam case slide specimen scan volume track writer signer serial group"
)
ID_WORDS = frozenset({"id", "uid", "uuid", "identifier"})
ID_QUALIFIERS = ID_WORDS | {"no", "nr", "num", "number", "name", "code", "key", "index", "idx", "instance"}
# Written by labeling tools and scripts, and never the target.
BOOKKEEPING_WORDS = _parse_words("annotator labeler labeller rater annotation created updated timestamp fold kfold")
COVARIATE_WORDS = BOOKKEEPING_WORDS | _parse_words(
    "sex gender age race ethnicity site localization localisation location hospital center centre institution "
    "country view frontal lateral laterality projection ap scanner device camera date time year width height "
    "source license licence"
)
LABEL_WORDS = _parse_words(
    "label labels class classes category categories target targets tag tags truth groundtruth gt attr attributes"
)
TARGET_WORDS = frozenset({"dx", "diagnosis", "disease", "defect", "species", "breed", "finding", "grade", "choice"})
# Names of splits that are too common as class names to count for directories.
HELD_OUT_SPLITS = {"dev": "val", "eval": "val", "holdout": "test", "heldout": "test"}
IMAGE_WORDS = frozenset({"image", "images", "img", "imgs", "jpeg", "jpg", "png"})
MASK_WORD = re.compile("masks?|gt|(ground)?truth|labels?|annotations?|segs?|segment(ed|ations?)|trimaps?|mattes?")


def split_words(text: str) -> list[str]:
    """Return the lowercase words of `text`, without digits: "PatientID_2" gives ["patient", "id"]."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", text)]
