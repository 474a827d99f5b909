import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as sk
from sklearn.svm import LinearSVC

from sppcls.features import linear_solver, svm
from sppcls.features.svm import fit_svms
from sppcls.tasks.classification.multi_label import MultiLabelTask
from sppcls.tasks.classification.single_label import SingleLabelTask, compute_paired_difference
from sppcls.tasks.classification.task import TopKPredictions


def compute_metrics(task, scores, targets):
    return task.compute_metrics(TopKPredictions.from_tensor(task.select_top_k(torch.from_numpy(scores))), targets)


def fit_model(features, targets, classes, candidates):
    task = (SingleLabelTask if targets.ndim == 1 else MultiLabelTask)(tuple("abcd"[:classes]))
    return fit_svms(features, targets, task, candidates, np.arange(len(targets)) % 3)


@pytest.mark.filterwarnings("ignore")
@given(st.integers(0, 1000))
def test_accuracies_match_scikit_learn(seed):
    generator, names = np.random.default_rng(seed), list("abcdefgh")
    scores, labels = generator.random((30, 8)), generator.integers(0, 7, 30)
    actual, predicted = compute_metrics(SingleLabelTask(tuple(names)), scores, labels), scores.argmax(axis=1)
    assert actual["top1"] == pytest.approx(sk.accuracy_score(labels, predicted))
    assert actual["top5"] == pytest.approx(sk.top_k_accuracy_score(labels, scores, k=5, labels=range(8)))
    assert actual["mean_per_class"] == pytest.approx(sk.balanced_accuracy_score(labels, predicted))
    expected = sk.precision_recall_fscore_support(labels, predicted, labels=range(8), zero_division=np.nan)
    for key, column in zip(("precision", "recall"), expected, strict=False):
        np.testing.assert_allclose(np.array([actual["per_class"][name][key] for name in names], float), column)


def test_the_paired_interval_has_95_percent_coverage():
    probabilities = [0.80, 0.05, 0.03, 0.12]  # correct: both, first, second, neither
    outcomes = np.random.default_rng(0).choice(4, (2000, 400), p=probabilities)
    intervals = [
        compute_paired_difference(np.isin(run, [0, 1]), np.isin(run, [0, 2]))["interval_95"] for run in outcomes
    ]
    assert 0.935 < np.mean([low <= 0.02 <= high for low, high in intervals]) < 0.965


@given(st.integers(0, 1000))
def test_average_precision_is_eleven_point_and_excludes_ignored_labels(seed):
    generator = np.random.default_rng(seed)
    scores, labels = generator.random(50), np.append(generator.integers(-1, 2, 49), 1)
    precision, recall, _ = sk.precision_recall_curve(labels[labels != 0], scores[labels != 0])
    expected = np.mean([precision[:-1][recall[:-1] >= tenths / 10 - 1e-9].max() for tenths in range(11)])
    assert compute_metrics(MultiLabelTask(("a",)), scores[:, None], labels[:, None])["map"] == pytest.approx(expected)


def make_clusters(count, width, noise_std):
    generator, labels = np.random.default_rng(0), np.arange(count) % 4
    features = np.abs(generator.normal(size=(4, width)))[labels] + noise_std * generator.normal(size=(count, width))
    return torch.nn.functional.normalize(torch.tensor(features, dtype=torch.float32)), labels


@pytest.mark.parametrize("width", [10, 300], ids=["more images", "more features"])
@pytest.mark.parametrize("c", [0.1, 10])
def test_svm_weights_match_liblinear(width, c):
    features, labels = make_clusters(80, width, 1.0)
    actual = fit_model(features, labels, 4, [c])
    expected = LinearSVC(C=c, tol=1e-8, max_iter=100_000).fit(features, labels)
    np.testing.assert_allclose(actual.weight, expected.coef_, atol=5e-3)
    np.testing.assert_allclose(actual.bias, expected.intercept_, atol=5e-3)


def test_an_ignored_label_does_not_affect_its_class():
    features, labels = make_clusters(60, 20, 1.0)
    signs = np.where(labels[:, None] == [0, 1], 1, -1)
    signs[:20, 0] = 0
    expected = LinearSVC(C=1, tol=1e-8).fit(features[20:], signs[20:, 0])
    np.testing.assert_allclose(fit_model(features, signs, 2, [1]).weight[0], expected.coef_[0], atol=5e-3)


def test_c_is_selected_and_scores_are_calibrated_on_the_training_images():
    features, labels = make_clusters(2400, 30, 1.6)
    model = fit_model(features[:400], labels[:400], 4, [1e-6, 1])
    best = ((features[400:] @ model.weight.T + model.bias) / model.temperature).softmax(dim=1).max(dim=1)
    assert model.c == 1
    assert best.values.mean().item() == pytest.approx((best.indices.numpy() == labels[400:]).mean(), abs=0.05)


def test_a_large_problem_is_solved_memory_mapped_in_chunks_with_a_truncated_basis(monkeypatch):
    for name, value in {
        "MAX_EXACT_ROWS": 20,
        "TRUNCATED_RANK": 8,
        "ROW_CHUNK_SIZE": 30,
        "MAX_MEMORY_FRACTION": 0,
    }.items():
        monkeypatch.setattr(linear_solver, name, value)
    monkeypatch.setattr(svm, "CLASS_CHUNK_SIZE", 3)
    features, labels = make_clusters(80, 60, 1.0)
    expected = LinearSVC(C=10, tol=1e-8, max_iter=100_000).fit(features, labels)
    np.testing.assert_allclose(fit_model(features, labels, 4, [10]).weight, expected.coef_, atol=5e-3)


def test_c_is_selected_on_a_bounded_subset_of_many_classes():
    labels = np.arange(30_000) % 3000
    rows, task, targets = SingleLabelTask(tuple(map(str, range(3000)))).subsample_problem(labels, svm.TUNING_SIZE)
    assert len(rows) * len(task.classes) < 1.5 * svm.TUNING_SIZE
    assert [task.classes[target] for target in targets] == list(map(str, labels[rows]))


@given(st.integers(0, 1000))
def test_each_threshold_maximizes_f1(seed):
    generator = np.random.default_rng(seed)
    scores = generator.integers(1, 20, (60, 2)) / 20
    targets = np.where(generator.random((60, 2)) < scores, 1, -1)
    task = MultiLabelTask(("a", "b"))
    tuned = task.tune_thresholds(TopKPredictions.from_tensor(task.select_top_k(torch.from_numpy(scores))), targets)
    curves = [sk.precision_recall_curve(targets[:, i], scores[:, i])[:2] for i in range(2)]
    expected = np.mean([np.max(2 * p * r / (p + r + 1e-12)) for p, r in curves])
    assert compute_metrics(tuned, scores, targets)["f1"] == pytest.approx(expected)
