"""The `compile` setting: gives an algorithm's captured functions their fast form, if that pays."""

import hashlib
import json
import math
import os
import platform
import shutil
import sys
import threading
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from paceline_core.errors import RunError
from paceline_core.policy.spec import BUILT_IN_ENCODERS, PolicySpec
from paceline_core.settings.resolved import Settings
from paceline_learner.parallel.share import ALONE, Share
from paceline_learner.training.capture import libraries
from paceline_learner.training.capture.captured import Captured

Wait = Callable[[Future[int]], object]  # until that is done, or the run has ended

_BUILD_IN_BENCHMARKS = 150_000  # a build takes about this many times the benchmark in `_pays`
_USUAL_OPERATIONS = 1000  # a longer update's build takes longer in proportion
_MOST_EAGER_IN_A_ROW = 2  # for a run to count as compiled, such as those of a short last round


class _CannotCompileError(Exception):
    """Its message gives the reason, as a clause that follows "since" or "but"."""


class Compiler:
    """Records, builds and loads the fast forms. The training thread drives it between updates."""

    def __init__(
        self,
        functions: Sequence[Captured[Any]],
        settings: Settings,
        spec: PolicySpec,
        device: torch.device,
        notify: Callable[[str], None],
        peers: Sequence["Compiler"] = (),
        share: Share = ALONE,
    ) -> None:
        """`peers` are those of all policies. One builds at a time, and may serve the others."""
        self._peers = peers
        self._share = share
        self._learners = settings.compute.num_learners
        self._undecided: list[Captured[Any]] = []  # by the learners together
        self._eager_in_a_row = math.inf
        self._fast_calls = 0
        self._functions = functions
        self._notify = notify
        self._required = (wanted := settings.compute.compile) is True
        self._obstacle = settings.why_not_capturable
        self._most_threads = max(os.cpu_count() or 1, settings.compute.num_threads or 1)
        self._recipes: dict[Captured[Any], str] = {}  # of the functions that were looked up
        self._build: libraries.Build | None = None
        self._building: list[Captured[Any]] = []
        self._build_s: float | None = None
        # `auto` leaves out convolutions, which gain nothing, and runs that must repeat, whose
        # rounding would change at no fixed update.
        gains = device.type == "cpu" and not (spec.images and spec.encoder in BUILT_IN_ENCODERS)
        unasked = wanted == "auto" and gains and not settings.must_repeat
        self._active = self._required or unasked
        self._graphs = self._required and device.type == "cuda"
        # Other threads hold this while they use the GPU, which none may do during a capture.
        own_lock = threading.Lock() if self._graphs else nullcontext()
        self.gpu_lock: AbstractContextManager[Any] = peers[0].gpu_lock if peers else own_lock
        if self._active and not self._obstacle:
            for function in functions:
                if self._graphs:
                    function.use_cuda_graph(self.gpu_lock)
                else:
                    function.record_next_call()
                    if not share.is_whole:
                        function.is_held_back = True
                        self._undecided.append(function)

    @property
    def compiled(self) -> bool:
        return self._eager_in_a_row <= _MOST_EAGER_IN_A_ROW

    @property
    def is_building(self) -> bool:
        return self._build is not None and not self._build.ended.done()

    @property
    def has_begun(self) -> bool:
        """Whether it has a fast form or is building one, so that other learners should too."""
        return self._build is not None or any(each.is_fast for each in self._functions)

    def agree(self) -> None:
        """Precedes each update. Learners take a fast form all at once, as it rounds otherwise."""
        if not (recorded := [each for each in self._undecided if each.recording]):
            return
        active, *ready = self._share.count([self._active, *(each.is_fast for each in recorded)])
        for function, count in zip(recorded, ready, strict=True):
            if count == self._learners:
                function.is_held_back = False
                self._undecided.remove(function)
        if active < self._learners:
            if self._active:
                self._notify("The learners train without compiling, since one of them cannot.")
            self._undecided = []
            self.close()

    def advance(self, seconds_left: float, wait: Wait) -> bool:
        """Follows each update, and returns whether `compiled` has changed.

        `seconds_left` is what the run's other updates would take as they are now, or 0.
        """
        before, calls = self.compiled, sum(each.fast_calls for each in self._functions)
        self._eager_in_a_row = 0 if calls > self._fast_calls else self._eager_in_a_row + 1
        self._fast_calls = calls
        try:
            if self._active and not self._graphs:
                self._advance(seconds_left, wait)
        except (_CannotCompileError, OSError) as error:
            self.close()
            if self._required:
                raise RunError(f"compile=true, but {error}") from error
            self._notify(f"The learner trains without compiling, since {error}.")
        return self.compiled != before

    def close(self) -> None:
        self._active = False
        self._end_build()

    def _advance(self, seconds_left: float, wait: Wait) -> None:
        for function in self._functions:
            if function.recording and function not in self._recipes:
                self._obstacle = self._obstacle or function.recording.obstacle
                self._recipes[function] = self._recipe_for(function.recording.program)
                if problem := self._load(function):
                    self._notify(f"The learner has removed a compiled update, since {problem}.")
        if not (self._build or any(each.is_building for each in self._peers)):
            missing = [each for each in self._recipes if not each.is_fast]
            if (missing or self._obstacle) and (self._required or self._pays(seconds_left)):
                self._begin_build(missing)
        if self._build and self._required:
            wait(self._build.ended)
        if self._build and self._build.ended.done():
            self._take_build(self._build)

    def _recipe_for(self, program: str) -> str:
        """All that a library depends on. The program holds its shapes and constant settings."""
        builder = Path(__file__).with_name("aot.py").read_bytes()
        recipe = {
            "program": program,
            "most_threads": self._most_threads,
            "builder": hashlib.sha256(builder).hexdigest(),
            "torch": [torch.__version__, torch.version.git_version],
            "system": [sys.platform, platform.libc_ver()],
            "processor": dict(torch.cpu.get_capabilities()),
        }
        return json.dumps(recipe, sort_keys=True)

    def _load(self, function: Captured[Any]) -> str | None:
        """Loads its library, if the cache has it. Removes a bad one, and returns what was wrong."""
        library = libraries.path_for(self._recipes[function])
        try:
            if libraries.is_cached(library):
                function.use_library(library)
                if not function.is_held_back:
                    self._eager_in_a_row = 0
        except (OSError, RuntimeError, ValueError) as error:
            library.unlink(missing_ok=True)
            return f"{library} cannot be loaded: {error}"
        return None

    def _pays(self, seconds_left: float) -> bool:
        if self._build_s is None:  # a build is mostly Python, so it follows Python's speed here
            benchmark = timeit.repeat(lambda: sorted(map(str, range(1000))), number=1, repeat=10)
            self._build_s = _BUILD_IN_BENCHMARKS * min(benchmark)
        largest = max(
            each.recording.operations if each.recording else 0 for each in self._functions
        )
        return seconds_left > self._build_s * max(1, largest / _USUAL_OPERATIONS)

    def _begin_build(self, functions: list[Captured[Any]]) -> None:
        if self._obstacle:
            raise _CannotCompileError(self._obstacle)
        if len(self._peers) > 1:
            for function in functions:
                self._load(function)
            if not (functions := [each for each in functions if not each.is_fast]):
                return
        compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
        if shutil.which(compiler) is None:  # the one that torch will call
            raise _CannotCompileError(f"it finds no C++ compiler; install {compiler}, or set CXX")
        recipes, self._building = [self._recipes[each] for each in functions], functions
        self._build = libraries.Build(recipes)

    def _take_build(self, build: libraries.Build) -> None:
        status, log = build.ended.result(), build.log
        self._end_build()
        for function in self._building:
            if problem := self._load(function):
                raise _CannotCompileError(problem)
        if not all(function.is_fast for function in self._building):
            print(log, file=sys.stderr)  # the learner's own log
            cause = log.rpartition("\n")[2] if status > 0 else f"it ended with status {status}"
            raise _CannotCompileError(f"the build failed: {cause}")

    def _end_build(self) -> None:
        build, self._build = self._build, None
        if build:
            build.close()
