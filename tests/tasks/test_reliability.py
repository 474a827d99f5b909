import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import LogisticRegression

from sppcls.features import linear_solver
from sppcls.inference import ood
from sppcls.tasks.classification import audit, reliability
from sppcls.tasks.classification.multi_label import MultiLabelTask
from sppcls.tasks.classification.single_label import SingleLabelTask
from tests.features.test_metrics_and_svm import make_clusters


@pytest.mark.parametrize(("task_type", "classes"), [(SingleLabelTask, 5), (SingleLabelTask, 100), (MultiLabelTask, 4)])
@pytest.mark.parametrize("logit_scale", [0.3, 2.5])
def test_calibration_recovers_the_temperature_that_generated_the_labels(task_type, classes, logit_scale):
    torch.manual_seed(0)
    task, logits = task_type(tuple(map(str, range(classes)))), 3 * torch.randn(6000, classes)
    probabilities = task.to_probabilities(logits)
    targets = (
        probabilities.multinomial(1)[:, 0] if task_type is SingleLabelTask else 2 * probabilities.bernoulli().long() - 1
    ).numpy()
    predictions = task.rank_logits(logit_scale * logits)
    temperature, _ = task.fit_temperature(predictions, targets)
    assert temperature == pytest.approx(logit_scale, rel=0.08)
    calibrated = task.apply_temperature(predictions, temperature)
    before, after = (task.compute_calibration_metrics(x, targets)["ece"] for x in (predictions, calibrated))
    assert after < 0.03 < before


def test_a_small_correct_sample_gives_smoothed_confidence():
    task = SingleLabelTask(("a", "b"))
    predictions = task.rank_logits(torch.tensor([[3.0, 0]] * 8))
    calibrated = task.apply_temperature(predictions, task.fit_temperature(predictions, np.zeros(8, int))[0])
    assert calibrated.scores[0, 0] == pytest.approx(0.9, abs=0.01)  # Laplace's rule of succession


@given(st.integers(0, 1000))
def test_reliability_metrics_match_plain_loops_and_scipy(seed):
    generator = np.random.default_rng(seed)
    confidence, correct = generator.random(60), generator.random(60) < 0.7
    bins = [(confidence >= low / 15) & (confidence < (low + 1) / 15) for low in range(15)]
    gaps = [inside.mean() * abs(confidence[inside].mean() - correct[inside].mean()) for inside in bins if inside.any()]
    assert reliability.compute_calibration_error(confidence, correct) == pytest.approx(sum(gaps), abs=1e-4)
    interval = stats.binomtest(int(correct.sum()), 60).proportion_ci(method="wilson")
    assert reliability.compute_wilson_interval(int(correct.sum()), 60) == pytest.approx(tuple(interval), abs=1e-4)
    for row, coverage in zip(
        reliability.compute_selective_accuracy(confidence, correct), (1, 0.9, 0.8, 0.5), strict=True
    ):
        most_confident = confidence.argsort()[-round(60 * row["share"]) :]
        assert 0 <= row["share"] - coverage < 0.02 and row["accuracy"] == correct[most_confident].mean()
        assert row["min_score"] == pytest.approx(confidence[most_confident].min(), abs=1e-4)


@pytest.mark.parametrize("count", [10, 40, 400])
def test_the_ood_threshold_has_the_target_false_positive_rate(count):
    cosines = np.random.default_rng(count).normal(size=(500, count + 100))
    false_positive_rate = np.mean([row[count:] < ood.compute_ood_threshold(row[:count]) for row in cosines])
    assert (0.02 if count > 30 else 0) < false_positive_rate < 0.04


@pytest.mark.parametrize("width", [10, 300])
def test_logistic_regression_matches_scikit_learn(width):
    features, labels = make_clusters(80, width, 1.0)
    basis, padded = linear_solver.PrincipalBasis(features), torch.nn.functional.pad(features, (0, 1), value=1)
    actual = basis.weights(
        linear_solver.fit_logistic(basis.coordinates, basis.variances, labels, SingleLabelTask(tuple("abcd")))
    )
    expected = LogisticRegression(alpha=linear_solver.PENALTY, fit_intercept=False, tol=1e-8, max_iter=10_000).fit(
        padded, labels
    )
    np.testing.assert_allclose(actual.T, expected.coef_, atol=0.03)


@pytest.mark.parametrize("task_type", [SingleLabelTask, MultiLabelTask])
def test_injected_label_errors_rank_first_with_the_true_label_suggested(task_type):
    features, truth = make_clusters(200, 30, 0.4)
    features, task = torch.nn.functional.normalize(features - features.mean(dim=0)), task_type(tuple("abcd"))
    noisy = np.where(np.arange(200) % 21 == 0, (truth + 1) % 4, truth)
    if task_type is MultiLabelTask:
        noisy, truth = map(SingleLabelTask(task.classes).to_signed_multi_hot, (noisy, truth))
    scores = audit.compute_out_of_fold_scores(features, noisy, task, np.arange(200) % 5)
    error_scores, suggested = task.score_label_errors(scores, noisy)
    assert sorted(np.argsort(-error_scores)[:10]) == list(range(0, 200, 21)) and np.array_equal(suggested, truth)
