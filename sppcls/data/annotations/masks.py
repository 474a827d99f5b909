"""Segmentation masks that are stored among the photographs which they belong to."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from itertools import compress
from pathlib import Path

import torch
import xxhash

from sppcls.data.annotations.matching import get_parent, strip_image_suffix
from sppcls.data.annotations.records import DatasetManifest
from sppcls.data.annotations.words import MASK_WORD, split_words
from sppcls.data.decoding.decoder import is_mask, read_dimensions
from sppcls.data.sources.base import ImageSource, SourceFile
from sppcls.data.tensor_cache import TensorCache
from sppcls.runtime.prefetch import prefetch_map

MIN_PAIRS = 2  # that follow one naming rule
SAMPLED_PAIRS = 12  # of each rule
MIN_AGREEMENT = 0.75  # the fraction of those in which one file must look like a mask, and the other not
MIN_CACHED_PAIRS = 200  # fewer are verified in about a second
MASK_REASON = "it is the mask of another image; data.screen=false keeps it"

Rule = tuple[object, ...]
Masks = dict[str, str]  # the photograph of each mask


def find_masks(source: ImageSource, files: list[str], cache_dir: Path | None) -> Masks:
    """Return the masks among the `files` of `source`. A large set's result is cached in `cache_dir`.

    A mask's path is its photograph's with words added or changed: x_mask.png, masks/x.png. A sample of pairs
    selects the naming rules. Each mask must then be a label map, with the dimensions of its photograph.
    """
    is_mask_file = cache(lambda file: is_mask(SourceFile(source, file)))
    candidates = [pair for pairs in _list_pairs(files).values() if _is_mask_rule(pairs, is_mask_file) for pair in pairs]

    def verify_pair(pair: tuple[str, str]) -> bool:
        mask_size, photograph_size = (read_dimensions(SourceFile(source, file)) for file in pair)
        return mask_size == photograph_size and is_mask_file(pair[0])

    def verify_all() -> torch.Tensor:
        return torch.tensor(list(prefetch_map(verify_pair, candidates)))

    if cache_dir is None or len(candidates) < MIN_CACHED_PAIRS:
        return dict(compress(candidates, verify_all().tolist()))
    fingerprints = [SourceFile(source, file).hash_fingerprint() for pair in candidates for file in pair]
    results = TensorCache(cache_dir, "masks", 0, str(source.root.resolve()), ())
    is_verified = results.get(xxhash.xxh3_64_intdigest(repr(fingerprints).encode()), verify_all)
    return dict(compress(candidates, is_verified.tolist()))


def select_named_masks(masks: Masks) -> Masks:
    """Return the `masks` whose paths tell them from their photographs, by a word such as "gt" or "images"."""
    return {mask: photograph for mask, photograph in masks.items() if _is_named_as_mask(mask, photograph)}


def _is_named_as_mask(mask: str, photograph: str) -> bool:
    mask_words, photograph_words = set(split_words(mask)), set(split_words(photograph))
    return "images" in photograph_words - mask_words or any(map(MASK_WORD.fullmatch, mask_words - photograph_words))


def drop_masks_within_classes(manifest: DatasetManifest, masks: Masks) -> None:
    """Move the `masks` that have their photograph's label to `listing.ignored`. Others may be a class of drawings."""
    for split, samples in manifest.splits.items() if masks else ():
        labels = {sample.file: sample.annotations for sample in samples}
        dropped = {mask: MASK_REASON for mask in masks if mask in labels and labels[mask] == labels.get(masks[mask])}
        manifest.splits[split] = [sample for sample in samples if sample.file not in dropped]
        manifest.ignored |= dropped


def _is_mask_rule(pairs: list[tuple[str, str]], is_mask_file: Callable[[str], bool]) -> bool:
    """Return whether a sample of `pairs` are a label map and a photograph. Stops early, as each test decodes."""
    if len(pairs) < MIN_PAIRS:
        return False
    sampled, failure_count = pairs[:: -(-len(pairs) // SAMPLED_PAIRS)], 0
    for mask, photograph in sampled:
        failure_count += not is_mask_file(mask) or is_mask_file(photograph)
        if failure_count > (1 - MIN_AGREEMENT) * len(sampled):
            return False
    return True


def _list_pairs(files: list[str]) -> dict[Rule, list[tuple[str, str]]]:
    """Return the possible (mask, photograph) pairs among `files`, for each naming rule."""
    by_stem: dict[str, list[str]] = defaultdict(list)
    for file in files:
        by_stem[strip_image_suffix(file)].append(file)
    by_context: dict[tuple[str, str], list[tuple[str, str]]] = defaultdict(list)  # all but one word
    pairs: dict[Rule, list[tuple[str, str]]] = defaultdict(list)
    for stem, same_name_files in by_stem.items():
        for mask in same_name_files:
            for other in (other for other in same_name_files if other != mask):
                pairs["suffix", mask[len(stem) :]].append((mask, other))
        for rule, shorter in _list_shortened_stems(stem):
            for mask in same_name_files if shorter in by_stem else []:
                pairs[rule].append((mask, by_stem[shorter][0]))
        for match in re.finditer("[A-Za-z]+", stem):
            by_context[stem[: match.start()], stem[match.end() :]].append((match[0], same_name_files[0]))
    for members in by_context.values():
        named = [member for member in members if MASK_WORD.fullmatch(member[0].lower())]
        for word, mask in members if len(members) == 2 else named[:1]:
            for other_word, other in (member for member in members if member[0] != word):
                pairs["changed", word, other_word].append((mask, other))
    by_name: dict[str, list[str]] = defaultdict(list)
    for stem, same_name_files in by_stem.items():
        by_name[stem.rpartition("/")[2]].append(same_name_files[0])
    for same_name_files in (same_name_files for same_name_files in by_name.values() if len(same_name_files) == 2):
        for mask, other in (same_name_files, same_name_files[::-1]):
            if _is_named_as_mask(mask, other):
                pairs["elsewhere", get_parent(mask)].append((mask, other))
    return pairs


def _list_shortened_stems(stem: str) -> Iterator[tuple[Rule, str]]:
    """Yield `stem` without the end or the start of its name, or without its last directory, each with its rule."""
    directory, slash, name = stem.rpartition("/")
    for mark in re.finditer(r"[ _.-]", name):
        yield ("ends", re.sub(r"[\W\d_]+$", "", name[mark.start() :])), stem[: len(directory + slash) + mark.start()]
        yield ("starts", name[: mark.end()]), directory + slash + name[mark.end() :]
    above, slash, last = directory.rpartition("/")
    yield ("in", last), above + slash + name
