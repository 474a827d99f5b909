"""The words that name a split in directory names, file names and cells."""

import functools
import re

WHOLE = "all"  # the one split of a source that names none

_NAMES = {
    "trainval": "train(ing)?val(id(ation)?)?",
    "train": "train(ing)?",
    "val": "val(id(ation|ate)?)?",
    "test": "test(ing)?",
}
_NOUNS = "((data)?set|data|images|imgs|list|labels)?"


def parse_split_name(name: str) -> str | None:
    """Return the split whose plain name is `name`, such as "Validation", or None."""
    return next((split for split, pattern in _NAMES.items() if re.fullmatch(pattern, name.strip(), re.I)), None)


@functools.lru_cache(maxsize=4096)
def find_split_word(text: str) -> str | None:
    """Return the split of the last word in `text` that names one: seg_train, TestSet, instances_val2017.json."""
    words = re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", re.sub("(?i)(train(?:ing)?)[_ -]?val", r"\1val", text))
    return next(filter(None, (parse_split_name(re.sub(f"(?i){_NOUNS}$", "", word)) for word in reversed(words))), None)
