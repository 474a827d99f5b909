"""Hold-out splits, folds and group ids."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from xxhash import xxh3_64_intdigest

from sppcls.data.splitting import assign_folds, compute_group_ids, hold_out, rebalance_hold_out


def make_digests(count, seed):
    return np.random.default_rng(seed).integers(0, 2**64, count, dtype=np.uint64)


@given(st.integers(0, 1000))
def test_the_automatic_split_is_stratified_and_a_file_keeps_its_side(seed):
    labels = np.arange(3000) % 3
    is_held = hold_out(make_digests(3000, seed), labels, 0.2)
    assert all(0.15 < is_held[labels == label].mean() < 0.25 for label in range(3))
    np.testing.assert_array_equal(hold_out(make_digests(3000, seed)[:300], labels[:300], 0.2), is_held[:300])


@given(st.integers(0, 1000))
def test_a_class_of_two_files_has_one_on_each_side_and_a_single_file_trains(seed):
    is_held = hold_out(make_digests(5, seed), np.array([0, 0, 1, 1, 2]), 0.2)
    assert (is_held[:2].sum(), is_held[2:4].sum(), is_held[4]) == (1, 1, False)


@given(st.integers(0, 1000), st.sampled_from([None, r"patient(\d+)"]))
def test_identical_files_and_groups_stay_on_one_side_of_the_split(seed, pattern):
    generator = np.random.default_rng(seed)
    contents = make_digests(400, seed)[generator.integers(0, 400, 80)]
    patients, labels = generator.integers(0, 40, 80), generator.integers(0, 3, 80)
    is_held = hold_out(compute_group_ids(contents, [pattern and f"patient{p}" for p in patients]), labels, 0.3)
    assert is_held.any()
    for keys in (contents, patients) if pattern else (contents,):
        assert not set(keys[is_held]) & set(keys[~is_held])


@given(st.integers(0, 1000))
def test_large_groups_are_held_out_no_more_often_than_single_images(seed):
    group_ids = compute_group_ids(make_digests(4000, seed), [None] * 4000, [(i, i - i % 4) for i in range(4000)])
    assert len(set(group_ids)) == 1000 and 0.15 < hold_out(group_ids, np.zeros(4000, int), 0.2).mean() < 0.25


@given(st.integers(0, 1000), st.integers(2, 6))
def test_folds_keep_groups_together_and_share_each_class_evenly(seed, count):
    groups = np.random.default_rng(seed).integers(0, 150, 200)
    fold, labels = assign_folds(make_digests(150, seed)[groups], groups % 3, count), groups % 3
    assert all(len(set(fold[groups == group])) == 1 for group in groups)
    assert all(np.ptp(np.bincount(fold[labels == label], minlength=count)) <= 1 for label in range(3))


@given(st.integers(0, 10_000), st.integers(4, 30), st.booleans())
def test_equal_groups_hold_out_about_the_fraction_of_each_class(seed, group_count, spans_classes):
    hashes = np.random.default_rng(seed).integers(0, 2**64, 3 * group_count, dtype=np.uint64)
    index = np.arange(30 * group_count)
    strata, group_ids = index % 3, hashes[index // 30 if spans_classes else index % len(hashes)]
    held = rebalance_hold_out(hold_out(group_ids, strata, 0.2), group_ids, strata, 0.2)
    assert all(0.099 < held[strata == label].mean() < 0.301 for label in range(3))
    assert not set(group_ids[held]) & set(group_ids[~held])


def test_a_group_id_is_the_group_hash_or_the_digest_and_is_rehashed_for_duplicates():
    pairs = zip([2, 4], [3, 5], strict=True)
    group_ids = compute_group_ids(np.array([7, 8, 10, 9, 11, 11], np.uint64), ["a", *[None] * 5], pairs)
    assert group_ids.tolist() == [xxh3_64_intdigest(b"a"), 8, *[xxh3_64_intdigest((9).to_bytes(8))] * 2, 11, 11]
