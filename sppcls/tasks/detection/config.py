"""The config of a detector's training run."""

from typing import Self

from pydantic import model_validator

from sppcls.config.schema import NonEmptyList, ProposalsConfig, RunConfig, Size, UserPath
from sppcls.tasks.detection.recipe import DetectorRecipe


class DetectorRunConfig(RunConfig):
    checkpoint: UserPath | None
    scales: NonEmptyList[Size] | None
    proposals: ProposalsConfig
    recipe: DetectorRecipe

    out_of_memory_hint = "Lower scales, spp.levels or model.hidden."

    @model_validator(mode="after")
    def _check_compatibility(self) -> Self:
        if self.spp.bins != "adaptive":
            raise ValueError("spp.bins=caffe leaves bins of small RoIs empty, so a detector cannot use it")
        if self.search_setting and (self.proposals.method == "learned" or self.recipe.blocks):
            key = "recipe.blocks" if self.recipe.blocks else "proposals.method=learned"
            raise ValueError(f"{self.search_setting} works on selective search, so it cannot be combined with {key}")
        if self.init and self.checkpoint:
            raise ValueError("init and checkpoint both provide a backbone. Set only one")
        return self

    @property
    def search_setting(self) -> str | None:
        """A setting that requires selective search, as key=value, or None."""
        proposals, recipe = self.proposals, self.recipe
        settings = {
            "proposals.method=search": proposals.method == "search",
            f"proposals.density={proposals.density}": proposals.density != "auto",
            "recipe.scoring=svm": recipe.scoring == "svm",
            "recipe.regressor=ridge": recipe.regressor == "ridge",
            f"spp.pool={self.spp.pool}": self.spp.pool not in ("auto", "avg"),
        }
        return next((setting for setting, applies in settings.items() if applies), None)
