"""The LightningModule and what drives it: recipes, optimisers, checkpoints and interruptions."""
