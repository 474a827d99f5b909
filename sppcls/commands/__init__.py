"""One module for each command, with a `Config` and a `run`. Only this package knows Hydra."""
