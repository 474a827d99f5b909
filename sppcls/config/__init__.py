"""The config schema, its composition by Hydra, and migrations of saved configs."""
