"""Counts torch's optimiser steps in any process that has this folder on its PYTHONPATH.

Each step of each optimiser adds one byte to a file of its own in $OPTIMISER_STEPS_DIR.
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def count(optimiser, args, kwargs):
    name = f"{os.getpid()}-{id(optimiser)}"
    with Path(os.environ["OPTIMISER_STEPS_DIR"], name).open("ab") as file:
        file.write(b".")


class HookOnImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "torch.optim.optimizer":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_hook(module):
            execute(module)
            module.register_optimizer_step_post_hook(count)

        spec.loader.exec_module = execute_and_hook
        return spec


sys.meta_path.insert(0, HookOnImport)
