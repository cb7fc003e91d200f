"""Counts the calls of torch's Adam kernel in any process that has this folder on its PYTHONPATH.

Each step of each optimiser adds one byte to a file of its own in $OPTIMISER_STEPS_DIR.
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path


def counting(kernel):
    def step(weights, *arguments, **options):
        name = f"{os.getpid()}-{id(weights[0])}"
        with Path(os.environ["OPTIMISER_STEPS_DIR"], name).open("ab") as file:
            file.write(b".")
        return kernel(weights, *arguments, **options)

    return step


class HookOnImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name != "torch":
            return None
        spec = PathFinder.find_spec(name, path)
        execute = spec.loader.exec_module

        def execute_and_hook(module):
            execute(module)
            module._fused_adam_ = counting(module._fused_adam_)

        spec.loader.exec_module = execute_and_hook
        return spec


sys.meta_path.insert(0, HookOnImport)
