"""The parts of a classifier that are solved for, not trained by gradient steps: its linear head and its prototypes."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sppcls.data.split import Split
from sppcls.data.splitting import draw_balanced_sample
from sppcls.features.linear_solver import PrincipalBasis, fit_logistic
from sppcls.tasks.classification.calibration import draw_prototype_sample, fit_prototypes
from sppcls.tasks.classification.linear_probe import FeatureExtractor

SAMPLE_SIZE, SAMPLE_SIZE_PER_CLASS = 3_000, 8  # a head is fitted on whichever gives more images


@dataclass(frozen=True)
class HeadFitter:
    extractor: FeatureExtractor
    train: Split
    is_inherited: bool  # whether the head comes from a source model, toward which its fit is then regularized

    @property
    def _sample_size(self) -> int:
        return max(SAMPLE_SIZE, SAMPLE_SIZE_PER_CLASS * len(self.extractor.network.classes))

    @torch.no_grad()
    def fit_head(self) -> Tensor:
        """Fit the last layer by logistic regression. Returns the (N, D) pooled features that it was fitted on."""
        extractor, classifier, task = self.extractor, self.extractor.network.classifier, self.extractor.network.task
        split = self.train.select(draw_balanced_sample(self.train, extractor.network.classes, self._sample_size))
        pooled = extractor.extract_pooled(split)
        if not self.is_inherited:
            extractor.fit_standardization(pooled)
            for parameter in classifier.parameters():
                parameter.zero_()
        features = extractor.to_solver_device(extractor.extract_pre_logits(pooled))
        mean_norm = float(features.norm(dim=1).mean().clamp(min=1e-6))
        logits = features @ classifier.weight.to(features.device).T + classifier.bias.to(features.device)
        basis = PrincipalBasis(features / mean_norm, extractor.cache_dir)
        update = basis.weights(fit_logistic(basis.coordinates, basis.variances, task.get_targets(split), task, logits))
        classifier.weight.add_(update[:-1].T.to(classifier.weight.device) / mean_norm)
        classifier.bias.add_(update[-1].to(classifier.bias.device))
        return pooled

    def finalize_head(self, may_refit: bool) -> None:
        """Fit the prototypes. If `may_refit`, first refit a head trained with patch dropout, if one fit covers all."""
        extractor = self.extractor
        refits = may_refit and extractor.feature_cache is not None and len(self.train) <= self._sample_size
        pooled = self.fit_head() if refits else None
        if extractor.network.spec.prototypes:
            if pooled is None:
                indices = draw_prototype_sample(self.train, extractor.network.classes)
                pooled = extractor.extract_pooled(self.train.select(indices))
            fit_prototypes(extractor, pooled)
