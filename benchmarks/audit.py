"""Recall of injected label noise (5% of 1,000 labels) among the top 50 suspects: `sppcls audit` against cleanlab."""

import json
from pathlib import Path
from random import Random
from unittest import mock

import numpy as np
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict
from sklearn.neighbors import KNeighborsClassifier

from benchmarks.harness import BenchmarkContext
from sppcls.cli import main
from sppcls.data.sources.directory import list_image_files, list_subdirectories
from sppcls.tasks.classification import audit_job as audit

IMAGE_COUNT, NOISY_COUNT, SEEDS = 1_000, 50, range(3)
BASELINES = {  # cleanlab ranks the out-of-fold scores of a user-supplied model
    **{f"logistic, C={c}": LogisticRegression(alpha=1 / c, max_iter=500) for c in (1, 10, 100)},
    "10 neighbors": KNeighborsClassifier(10),
}


def run(bench: BenchmarkContext) -> None:
    classes = [directory.name for directory in list_subdirectories(bench.data)]
    files = Random(0).sample(
        [(name, file) for name in classes for file in list_image_files(bench.data / name)], IMAGE_COUNT
    )
    true_positives: dict[str, list[int]] = {}
    for seed in SEEDS:
        random, root, output_dir = Random(seed), bench.make_directory(), bench.make_directory()
        noisy_indices = set(random.sample(range(IMAGE_COUNT), NOISY_COUNT))
        for index, (name, file) in enumerate(files):
            label = random.choice([other for other in classes if other != name]) if index in noisy_indices else name
            (root / label).mkdir(exist_ok=True)
            (root / label / f"{index}{file.suffix}").symlink_to(file)
        with mock.patch.object(audit, "_find_label_errors", wraps=audit._find_label_errors) as spy:
            main(["audit", f"data.root={root}", f"output_dir={output_dir}", f"cache_dir={bench.scratch}/cache"])
        features, split, task, *_ = spy.call_args.args
        rankings = {"sppcls": [x["path"] for x in json.loads((output_dir / "audit.json").read_bytes())["suspects"]]}
        for name, model in BASELINES.items():
            scores = cross_val_predict(model, features.numpy(), task.get_targets(split), method="predict_proba")
            for method in ("self_confidence", "normalized_margin"):
                quality = get_label_quality_scores(task.get_targets(split), scores, method=method)
                rankings[f"cleanlab, {name}, {method}"] = list(map(split.get_path, np.argsort(quality)))
        for name, paths in rankings.items():
            true_positives.setdefault(name, []).append(
                sum(int(Path(path).stem) in noisy_indices for path in paths[:NOISY_COUNT])
            )
    for name, counts in true_positives.items():
        print(f"  {name:<50} recall {np.mean(counts) / NOISY_COUNT:6.1%}   {counts} of {NOISY_COUNT}")
