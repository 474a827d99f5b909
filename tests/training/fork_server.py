"""The state of the fork server, which every process that it starts inherits."""

import atexit
import gc
import importlib
import sys

MODULES = ["sppcls.commands.train", "sppcls.commands.train_detector", "sppcls.commands.eval", "timm", "torch._dynamo"]

gc.disable()  # collections during the imports would take a second
sys.modules["cv2"] = None  # so that a test can show that a classifier runs without it
for name in [*MODULES, "tests.training.processes"]:
    importlib.import_module(name)
del sys.modules["cv2"]
gc.freeze()
gc.enable()
atexit.register(gc.unfreeze)  # Triton would otherwise report its objects as leaks at exit
