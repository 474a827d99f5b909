"""The model that `sppcls.load` returns."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from torch import Tensor, nn

from sppcls.data.decoding.image_input import ImageInput
from sppcls.inference.predictor import InferenceOptions
from sppcls.inference.views import View
from sppcls.models.sppnet import SPPBase

if TYPE_CHECKING:
    from sppcls.tasks.base import Prediction


class Model(nn.Module):
    """A trained `network` of any task, with the same attributes and `state_dict` names.

    A classifier maps RGB in [0, 1] to logits. The methods take paths of files or directories, PIL images, arrays,
    tensors and the bytes of files.
    """

    network: SPPBase

    def __init__(self, network: SPPBase) -> None:
        super().__init__()
        # Registering `network` as a submodule would prefix the `state_dict` names, so its registries are shared.
        shared = ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set", "training")
        vars(self).update({name: vars(network)[name] for name in shared}, network=network)
        self._predictors: dict[object, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_predictors": {}}  # a copy builds its own, for its device and process

    def __getattr__(self, name: str) -> Any:
        if name == "network" or name.startswith("_"):
            return super().__getattr__(name)
        return getattr(self.network, name)

    @property
    def spec(self) -> SimpleNamespace:
        """The fields of the checkpoint's `spec`: the architecture, the classes and the calibration."""
        return SimpleNamespace(**vars(self.network.spec), **vars(self.network.calibration))

    def train(self, mode: bool = True) -> Self:
        self.training = self.network.train(mode).training
        return self

    def forward(self, inputs: Tensor) -> Any:
        return self.network(inputs)

    def predict(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        top_k: int = 5,
        view: View | None = None,
        min_score: float | None = None,
        precision: str = "auto",
    ) -> list["Prediction"]:
        """Return the records that `sppcls predict` writes for `images`, in order. The other parameters are its keys.

        `path` is None for an image without one. An unreadable image has `path` and `error` only.
        """
        return list(self._get_predictor(InferenceOptions(precision, top_k, view, min_score)).predict(images))

    def embed(self, images: ImageInput | Iterable[ImageInput], precision: str = "auto") -> Tensor:
        """Return a classifier's (N, D) pre-logits of the full `images`, on the CPU. Raises for an unreadable one."""
        return self._get_predictor(InferenceOptions(precision)).embed(images)

    def heat_map(self, image: ImageInput, label: str | None = None) -> np.ndarray:
        """Return a classifier's (H, W) evidence in `image` for `label`, or else for the top class, from 0 to 1."""
        return self._get_predictor(InferenceOptions()).compute_heat_map(image, label)

    def _get_predictor(self, options: InferenceOptions) -> Any:
        if (key := (options, self.network.device)) not in self._predictors:
            self._predictors[key] = self.network.task.build_predictor([self.network], options)
        return self._predictors[key]
