"""Writes episodes as a local Minari dataset, through Minari's library."""

import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import Space, spaces
from gymnasium.envs.registration import EnvSpec

from paceline.datasets.episodes import Episodes
from paceline.datasets.minari_reader import check_id, is_minari_dataset
from paceline.datasets.progress import progress_bar
from paceline_core.data.fragment import LIFE_LOST, REWARD, Ending
from paceline_core.errors import InputError
from paceline_core.spaces.codec import MASK, SpaceCodec
from paceline_core.spaces.columns import Array, take
from paceline_core.spaces.leaves import Box, Discrete, Leaf
from paceline_core.spaces.nesting import Branch


def place_for(dataset_id: str, overwrite: bool) -> Path:
    """The directory of the dataset. Raises `InputError` if that is not free."""
    from minari.storage import get_dataset_path

    check_id(dataset_id)
    path: Path = get_dataset_path(dataset_id).absolute()
    if path.exists() and not is_minari_dataset(path):
        raise InputError(f"{path} is in the way, and is no dataset")
    if path.exists() and not overwrite:
        raise InputError(f"it exists, in {path}; choose another version, or ask to overwrite it")
    return path


def write_minari(
    episodes: Episodes,
    chosen: Array,
    dataset_id: str,
    overwrite: bool,
    env_spec: EnvSpec | None,
    metadata: Mapping[str, Any],
) -> Path:
    """Writes the episodes with the indices `chosen`. The dataset appears only once it is whole."""
    import minari
    from minari.dataset.minari_storage import MinariStorage
    from minari.namespace import create_namespace, list_local_namespaces
    from minari.storage import get_dataset_path

    declared = [_space(each) for each in (episodes.spaces.observation, episodes.spaces.action)]
    # Minari's own `create_dataset_from_buffers` would write in place, and build the env.
    with (
        tempfile.TemporaryDirectory(prefix=".partial-", dir=get_dataset_path()) as hidden,
        progress_bar("Writing the dataset") as show,
    ):
        (partial := Path(hidden, "new")).mkdir()
        storage = MinariStorage.new(partial / "data", *declared, env_spec, jpeg_encoding=False)
        identity = {"dataset_id": dataset_id, "minari_version": minari.__version__}
        storage.update_metadata({**metadata, **identity})

        def buffers() -> Iterator[Any]:
            for done, fields in enumerate(_fields(episodes, chosen)):
                show(done / len(chosen))
                yield minari.data_collector.EpisodeBuffer(**fields)

        storage.update_episodes(buffers())
        storage.update_episode_metadata({"unfinished": not e} for e in episodes.ending[chosen])
        path, namespace = place_for(dataset_id, overwrite), dataset_id.rpartition("/")[0]
        if namespace and namespace not in list_local_namespaces():
            create_namespace(namespace)
        _replace(path, partial, Path(hidden, "old"))
    return path


def _replace(path: Path, new: Path, aside: Path) -> None:
    try:
        if path.exists():
            path.rename(aside)
        new.rename(path)
    finally:
        if aside.exists() and not path.exists():
            aside.rename(path)


def _fields(episodes: Episodes, chosen: Array) -> Iterator[dict[str, Any]]:
    """An unfinished episode is marked as truncated, as Minari's own collector does."""
    codecs, stops = episodes.spaces, np.cumsum(episodes.length)
    for index in chosen:
        length, ending = episodes.length[index], Ending(int(episodes.ending[index]))
        steps = take(episodes.steps, slice(stops[index] - length, stops[index]))
        seen = {
            name: np.concatenate([steps[name], finals[index : index + 1]])
            for name, finals in episodes.finals.items()
        }
        # There is an info for each observation, so the first is that of the reset.
        infos = {MASK: seen[MASK]} if codecs.mask_source == "info" else {}
        if LIFE_LOST in steps:
            infos[LIFE_LOST] = np.append(False, steps[LIFE_LOST])
        last = np.arange(length) == length - 1
        yield {
            "observations": codecs.observation.unflatten(seen),
            "actions": codecs.action.unflatten(steps),
            "rewards": steps[REWARD],
            "terminations": last & (Ending.TERMINATED in ending),
            "truncations": last & (ending != Ending.TERMINATED),
            "infos": infos,
        }


def _space(codec: SpaceCodec, part: Branch | str | None = None) -> Space[Any]:
    """The gymnasium space that the codec, or that part of it, describes."""
    part = part or codec.nesting or next(iter(codec.leaves))
    if isinstance(part, str):
        return _leaf_space(codec.leaves[part])
    parts = [_space(codec, each) for each in part.parts]
    if part.keys is None:
        return spaces.Tuple(parts)
    for key in part.keys:
        if not isinstance(key, str) or "/" in key or key in ("", "."):
            raise InputError(f"Minari cannot store the key {key!r} of a Dict space")
    return spaces.Dict(list(zip(map(str, part.keys), parts, strict=True)))  # a dict would be sorted


def _leaf_space(leaf: Leaf) -> Space[Any]:
    """A recording does not tell a MultiBinary from any other int8 array of zeros and ones."""
    dtype = np.dtype(leaf.dtype).type
    if isinstance(leaf, Discrete):
        return spaces.Discrete(leaf.size, start=leaf.start, dtype=dtype)
    low, high = (each.reshape(leaf.shape) for each in leaf.bounds())
    if dtype is np.int8 and leaf.shape and (low == 0).all() and (high == 1).all():
        return spaces.MultiBinary(leaf.shape if len(leaf.shape) > 1 else leaf.shape[0])
    if isinstance(leaf, Box):
        return spaces.Box(_as_bounds(low, dtype), _as_bounds(high, dtype), leaf.shape, dtype)
    return spaces.MultiDiscrete(high - low + 1, dtype, start=low)


def _as_bounds(bounds: Array, dtype: Any) -> Array:
    """As a float64, the largest int64 is one too large."""
    if not np.issubdtype(dtype, np.integer):
        return bounds.astype(dtype)
    at_limit = bounds >= (limit := np.iinfo(dtype).max)
    return np.where(at_limit, dtype(limit), np.where(at_limit, 0, bounds).astype(dtype))
