"""`paceline.export_minari`: a run's recording as a Minari dataset."""

import json
import logging
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
from gymnasium.envs.registration import EnvSpec, WrapperSpec, load_env_creator

from paceline.datasets.minari_reader import PREFIX
from paceline.datasets.minari_writer import place_for, write_minari
from paceline.datasets.progress import progress_bar, showing_progress
from paceline.datasets.recorded import read_recording
from paceline.datasets.request import Request
from paceline.planning.code.location import preserving_cwd, using_code_of
from paceline.storage.run_directory import PathLike, RunDirectory
from paceline.system.machine import require
from paceline_actors.envs.source import arguments_for, find_spec, with_its_module
from paceline_core.errors import InputError, as_fault_of
from paceline_core.settings.algorithms.variants import is_atari
from paceline_core.settings.env import EnvSettings, wrapper_parts
from paceline_core.user_code import look_up

_PATH = re.compile(r"/|\\\\|~")  # in JSON

logger = logging.getLogger("paceline")


def export_minari(
    run: PathLike,
    dataset_id: str,
    *,
    finished_only: bool = False,
    overwrite: bool = False,
    description: str | None = None,
    author: str | None = None,
    author_email: str | None = None,
    progress: bool = False,
) -> Path:
    """Writes the steps of a run with `record_transitions=true` as a local Minari dataset.

    Args:
        run: The run directory.
        dataset_id: The id that `minari.load_dataset` will take, such as `pendulum/mixed-v0`.
        finished_only: Leaves out the episodes that had not ended. Otherwise their last steps are
            marked as truncated.
        overwrite: Replaces a dataset that has this id.
        description: For the dataset's metadata.
        author: For its metadata, which otherwise names nobody.
        author_email: Likewise.
        progress: Shows a progress bar also in a notebook or a log.

    Returns:
        The dataset's directory, under `MINARI_DATASETS_PATH` or else `~/.minari/datasets`.

    Raises:
        InputError: If the run has no recording, or the dataset exists or cannot be written.
    """
    require("minari", "export-minari")
    dataset_id = dataset_id.removeprefix(PREFIX)
    with as_fault_of("dataset_id", dataset_id, "cannot be written"):
        place_for(dataset_id, overwrite)  # before the slow part
    settings = (directory := RunDirectory(run)).read_settings()
    with showing_progress(progress), progress_bar("Reading the recording") as show:
        episodes = read_recording(directory, Request(on_progress=show))
    unfinished = episodes.ending == 0
    if not len(chosen := np.flatnonzero(~(unfinished & finished_only))):
        raise InputError(f"{directory.path}: none of its episodes has finished")

    metadata = {
        "algorithm_name": settings.algorithm,
        "description": description,
        "author": author and {author},
        "author_email": author_email and {author_email},
    }
    given = {key: value for key, value in metadata.items() if value}
    env_spec = _env_spec(directory, settings.env)
    with showing_progress(progress), as_fault_of("dataset_id", dataset_id, "cannot be written"):
        path = write_minari(episodes, chosen, dataset_id, overwrite, env_spec, given)
    if count := np.count_nonzero(unfinished):
        fate = "left out" if finished_only else "marked as truncated"
        logger.warning("Unfinished episodes, which are %s: %s.", fate, f"{count:,}")
    return path


def _env_spec(directory: RunDirectory, env: EnvSettings) -> EnvSpec | None:
    """What Minari's `recover_environment` needs, if gymnasium alone can make the same env."""
    try:
        with preserving_cwd(), using_code_of(directory, dict(env), {}):
            return _registered(env)
    except Exception as error:  # the steps are worth having even if the env's code has gone
        logger.warning("The dataset has no env spec: %s", error)
        return None


def _registered(env: EnvSettings) -> EnvSpec:
    if is_atari(env.env):
        raise InputError("Paceline preprocesses Atari games itself")
    if look_up(name := with_its_module(env.env)):
        raise InputError("its env is not one that is registered with gymnasium")
    spec = find_spec(name)
    if not isinstance(spec.entry_point, str):
        raise InputError("its env is not registered with an entry point like module:Class")
    wrappers = [wrapper_parts(entry) for entry in env.env_wrappers]
    if not all(code.startswith("gymnasium.") for code, _ in wrappers):
        raise InputError("it has wrappers that are not gymnasium's")
    added = (WrapperSpec(code.rpartition(":")[2], code, keywords) for code, keywords in wrappers)
    config = dict(env.env_config)
    limit = config.pop("max_episode_steps", None) or spec.max_episode_steps
    keywords = arguments_for(load_env_creator(spec.entry_point), config, 0, 0, spec.kwargs)
    spec = replace(
        spec,
        kwargs=json.loads(json.dumps(spec.kwargs | keywords)),
        max_episode_steps=int(limit) if limit and limit > 0 else None,
        additional_wrappers=(*spec.additional_wrappers, *added),
    )
    if _PATH.search(json.dumps([spec.kwargs, [each.kwargs for each in spec.additional_wrappers]])):
        raise InputError("its env's config may hold a path, which is not for others to see")
    spec.to_json()  # which raises if it cannot be stored
    return spec
