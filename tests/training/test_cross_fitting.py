"""Estimates that must stay at chance although the scored images select an epoch, a view or a threshold."""

from types import SimpleNamespace

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import f1_score

from sppcls.data.annotations.records import Annotation
from sppcls.tasks.classification import reliability
from sppcls.tasks.classification.multi_label import MultiLabelTask
from sppcls.tasks.classification.single_label import SingleLabelTask
from sppcls.tasks.classification.task import TopKPredictions
from sppcls.tasks.classification.validator import choose_default_view
from sppcls.training.cross_fitting import estimate_best_epoch_score, score_halves


def make_predictions(predicted):
    return TopKPredictions(np.array(predicted, int)[:, None], np.ones((len(predicted), 1)), np.ones(len(predicted)))


def make_epochs(halves):
    return [{"cross_fitting": {"whole": np.mean(pair), "halves": list(pair)}} for pair in halves]


def test_each_half_scores_the_epoch_that_the_other_half_selects():
    assert estimate_best_epoch_score(make_epochs([(0.9, 0.3), (0.5, 0.8), (0.1, 0.1)])) == pytest.approx(0.4)
    assert estimate_best_epoch_score(make_epochs([(0.5, 0.6), (0.9, 0.8), (0.1, 0.1)])) == pytest.approx(0.85)
    assert estimate_best_epoch_score([]) is estimate_best_epoch_score([*make_epochs([(1, 1)]), {}]) is None


def test_a_half_without_the_rare_class_does_not_raise_the_estimate():
    """A constant prediction has a balanced accuracy of 1 on that half."""
    assert estimate_best_epoch_score([{"cross_fitting": {"whole": 0.5, "halves": [1, 0.5]}}] * 3) == 0.5


def test_early_stopping_on_random_predictions_scores_chance():
    generator, results = np.random.default_rng(0), []
    for halves in generator.binomial(20, 0.5, (1000, 20, 2)) / 20:
        scores = halves.mean(axis=1)
        count = next((count for count in range(1, 20) if count - 1 - scores[:count].argmax() >= 2), 20)
        results.append(
            [scores[:count].max(), scores[count - 1], estimate_best_epoch_score(make_epochs(halves[:count]))]
        )
    best, last, cross_fitted = np.mean(results, axis=0)
    assert best > 0.55 and last < 0.48 and cross_fitted == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize(("group_ids", "expected"), [([1, 2, 1, 2], [[0, 2], [1, 3]]), ([1, 1, 1, 1], [])])
def test_halves_keep_each_group_together(group_ids, expected):
    split = SimpleNamespace(group_ids=np.array(group_ids), samples=[SimpleNamespace(annotations=[Annotation("a")])] * 4)
    assert sorted(score_halves(split, ["a"], np.ndarray.tolist)) == expected


def test_cross_validated_f1_matches_an_exhaustive_search_on_the_other_folds():
    generator = np.random.default_rng(0)
    scores, is_present, fold_indices = generator.random((60, 2)), generator.random((60, 2)) < 0.4, np.arange(60) % 3
    predicted = np.zeros_like(is_present)
    for label, fold in np.ndindex(2, 3):
        held_out = fold_indices == fold
        tuning_scores, tuning_labels = scores[~held_out, label], is_present[~held_out, label]
        edges = np.sort([0, *tuning_scores])[::-1]
        f1_by_threshold = {
            threshold: 2 * (tuning_labels & (tuning_scores >= threshold)).sum() / (count + tuning_labels.sum())
            for count, threshold in enumerate((edges[1:] + edges[:-1]) / 2, start=1)
        }
        predicted[held_out, label] = scores[held_out, label] >= max(f1_by_threshold, key=f1_by_threshold.get)
    top_k = TopKPredictions(np.tile([0, 1], (60, 1)), scores, np.ones(60))
    actual = MultiLabelTask(("a", "b")).cross_validate_thresholds(top_k, np.where(is_present, 1, -1), fold_indices)
    assert actual == {"f1": pytest.approx(f1_score(is_present, predicted, average="macro"))}


@pytest.mark.parametrize(("gained", "lost"), [(0, 1), (0, 5), (6, 0), (3, 3), (40, 61), (900, 1000)])
def test_mcnemars_p_value_is_scipys_binomial_test(gained, lost):
    expected = stats.binomtest(gained, gained + lost).pvalue
    assert reliability.compute_mcnemar_p_value(gained, lost) == pytest.approx(expected)


def test_of_seven_images_six_must_favor_the_center_crop():
    task, targets = SingleLabelTask(("a", "b")), np.zeros(7, int)
    predictions = [make_predictions(np.arange(7) < error_count) for error_count in range(8)]
    views = [choose_default_view(task, {"center": predictions[0], "full": top_k}, targets) for top_k in predictions]
    assert views == ["full"] * 6 + ["center"] * 2
    assert choose_default_view(task, {"center": predictions[7], "full": predictions[0]}, targets) == "full"


def test_a_center_crop_that_misses_the_rare_class_is_not_the_default_view():
    targets = (np.arange(100) < 4).astype(int)
    predictions = {"center": make_predictions(np.zeros(100)), "full": make_predictions(np.arange(100) < 24)}
    assert choose_default_view(SingleLabelTask(("a", "b")), predictions, targets) == "full"


@pytest.mark.parametrize(
    ("recalls", "image_counts"), [([0.99, 0.6], [95, 5]), ([0.5, 0.5], [4, 3]), ([0.9] * 50, [5] * 50)]
)
def test_the_balanced_accuracy_interval_covers_the_true_value(recalls, image_counts):
    counts = np.array(image_counts)
    observed = np.random.default_rng(0).binomial(counts, recalls, (1000, len(counts))) / counts
    low, high = np.array([reliability.compute_balanced_accuracy_interval(row, counts) for row in observed]).T
    assert 0.92 < np.mean((low <= np.mean(recalls)) & (np.mean(recalls) <= high)) < 0.995
