"""The space codec: gymnasium spaces as plain data, and their values as columns.

Everything past the envs sees a space as named leaves, one column each: `obs`, or inside a Dict or
a Tuple `obs/camera` and `obs/arms/0`. Likewise `action`, or `action/gear`.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, Self

import gymnasium
import numpy as np

from paceline_core.errors import BadValueError, InputError
from paceline_core.spaces.columns import Array, Columns, ColumnType
from paceline_core.spaces.leaves import Box, Discrete, Leaf, MultiDiscrete, PlainData, inside
from paceline_core.spaces.masks import MASK as MASK
from paceline_core.spaces.masks import allowed_by, leaves_each_an_option, pieces_of
from paceline_core.spaces.nesting import Branch, leaves_of, nested

OBS = "obs"
ACTION = "action"
_MOST_WHOLE_OPTIONS = 1 << 16  # the values, over all its axes, of an integer Box of actions


class SpaceCodec(PlainData):
    """Turns the values of one space into columns and back. Values stay raw, offsets included."""

    leaves: dict[str, Leaf]  # by column name
    nesting: Branch | None = None  # None if the space is one leaf

    @classmethod
    def of(cls, space: gymnasium.Space[Any], name: str) -> Self:
        leaves: dict[str, Leaf] = {}
        root = _describe(space, name, leaves)
        if not any(leaf.size for leaf in leaves.values()):
            raise InputError(f"its {name} space is empty")
        return cls(leaves=leaves, nesting=root if isinstance(root, Branch) else None)

    @property
    def layout(self) -> dict[str, ColumnType]:
        return {name: ColumnType(leaf.dtype, leaf.shape) for name, leaf in self.leaves.items()}

    @property
    def size(self) -> int:
        """How many numbers a network needs for one value, with each choice as one-hot."""
        return sum(leaf.size for leaf in self.leaves.values())

    @property
    def choices(self) -> list[str]:
        """The leaves that are made one-hot."""
        return [name for name, leaf in self.leaves.items() if not isinstance(leaf, Box)]

    @property
    def choice_sizes(self) -> list[int]:
        """How many options each choice has, over all leaves."""
        leaves = self.leaves.values()
        return [size for leaf in leaves if not isinstance(leaf, Box) for size in leaf.sizes]

    @property
    def options(self) -> int:
        """Those of all choices together."""
        return sum(self.choice_sizes)

    @property
    def axes(self) -> int:
        """The numbers of all Boxes together."""
        return self.size - self.options

    def flatten(self, value: Any) -> dict[str, Any]:
        """The leaves of one value, or of a batch of values."""
        if self.nesting is not None:
            return dict(leaves_of(self.nesting, value))
        (name,) = self.leaves
        return {name: value}

    def unflatten(self, leaves: Mapping[str, Any], prefix: str = "") -> Any:
        """The value, or batch of values, with these leaves. Their names may have a prefix."""
        return nested(self.nesting or next(iter(self.leaves)), leaves, prefix)

    def arrays(self, value: Any, *leading: int) -> Columns:
        """A value's leaves as arrays. Refuses what numpy would quietly broadcast, round or wrap."""
        return {
            name: _as_array(name, self.leaves[name], part, leading)
            for name, part in self.flatten(value).items()
        }

    def check_choices(self, columns: Columns) -> None:
        """Checks the discrete leaves of any number of values. A Box's bounds are not enforced."""
        for name in self.choices:
            self.check_choice(name, columns[name])

    def check_choice(self, name: str, values: Array) -> None:
        """Raises if a value is out of range, since it would have no place in a one-hot."""
        if not (within := inside(leaf := self.leaves[name], values)).all():
            stray = values.flat[within.argmin()]
            raise BadValueError(f"{name} holds {stray}, outside the {leaf} that the env declares")


class Spaces(PlainData):
    """What one env, or each agent of one policy, observes and accepts."""

    observation: SpaceCodec
    action: SpaceCodec
    mask_source: Literal["obs", "info"] | None = None  # where it says which actions are allowed
    marks_lost_lives: bool = False  # whether each of its steps says if it cost a life
    actions_inferred: bool = False  # from a dataset, so that its env may take more
    agents: tuple[str, ...] = ()  # in a multi-agent env, those that have these spaces
    state_size: int = 0  # the numbers of the global state that a central critic reads

    @classmethod
    def of(cls, observation: gymnasium.Space[Any], action: gymnasium.Space[Any]) -> Self:
        spaces = cls(
            observation=SpaceCodec.of(observation, OBS), action=SpaceCodec.of(action, ACTION)
        )
        for name, leaf in spaces.action.leaves.items():
            if not leaf.size:
                raise InputError(f"its {name} space is empty; leave that part out")
        in_obs = isinstance(observation, gymnasium.spaces.Dict) and MASK in observation.spaces
        if in_obs and spaces.can_be_masked:
            return spaces.model_copy(update={"mask_source": "obs"})
        return spaces

    def given(self, info: Mapping[str, Any]) -> Self:
        """These spaces, for an env whose `reset` gives this info."""
        if self.mask_source is None and self.can_be_masked and MASK in info:
            return self.model_copy(update={"mask_source": "info"})
        return self

    def declared_alike(self, other: "Spaces") -> bool:
        return (self.observation, self.action) == (other.observation, other.action)

    def declared_difference(self, earlier: "Spaces") -> str | None:
        """Why a policy for `earlier` cannot act in an env that declares these spaces."""
        new, old = (each.observation.leaves | each.action.leaves for each in (self, earlier))
        for name in new | old:
            was, now = old.get(name), new.get(name)
            fits = earlier._actions_fit if name in self.action.leaves else _read_alike
            if not (was and now and fits(now, was)):
                return f"{name} was {was or 'absent'}, and is now {now or 'absent'}"
        if self.action.nesting != earlier.action.nesting:  # the order is that of a flat mask
            return "the parts of the action are arranged differently"
        return None

    def _actions_fit(self, env: Leaf, own: Leaf) -> bool:
        if (
            self.actions_inferred
            and not self.mask_source
            and (env.kind, env.shape) == (own.kind, own.shape)
        ):
            return bool(inside(env, np.array(own.bounds())).all())
        return env == own

    def env_difference(self, earlier: "Spaces") -> str | None:
        """As `declared_difference`, but it also compares where the masks come from."""
        if change := self.declared_difference(earlier):
            return change
        if self.mask_source != earlier.mask_source:
            return f"the {MASK} {'is new' if self.mask_source else 'has gone'}"
        return None

    def why_incompatible(self, earlier: "Spaces") -> str | None:
        """Why a policy for these spaces cannot take the weights or steps of one for `earlier`."""
        if change := self.env_difference(earlier.model_copy(update={"actions_inferred": False})):
            return change
        if self.observation.nesting != earlier.observation.nesting:
            return "the parts of the obs are arranged differently"
        return None

    @property
    def mask_leaves(self) -> list[str]:
        """The leaves of the observation that its mask consists of, if it has one."""
        leaves = self.observation.leaves if self.mask_source == "obs" else ()
        return [name for name in leaves if f"{name}/".startswith(f"{OBS}/{MASK}/")]

    @property
    def mask_pieces(self) -> list[tuple[list[str], int]]:
        """For a mask in the observation, in the flat mask's order: leaves, and their options.

        A piece with no leaves is a part of the action that the mask leaves out.
        """
        names = self.observation.unflatten({name: name for name in self.observation.leaves})
        pieces = pieces_of(names[MASK], self.action.nesting or ACTION, self.action.leaves)
        return [(_in_tuples(each.given or ()), each.options) for each in pieces if each.options]

    @property
    def action_leaf(self) -> Leaf:
        """The whole action space, if that is no Dict or Tuple."""
        return self.action.leaves[ACTION]

    @property
    def why_untrainable(self) -> str | None:
        """Why no algorithm can learn these actions."""
        for name, leaf in self.action.leaves.items():
            if isinstance(leaf, Box) and not leaf.dtype.startswith("float"):
                return (
                    f"its {name} is a {leaf}, with over {_MOST_WHOLE_OPTIONS:,} values to choose "
                    "from; narrow its bounds, or wrap the env to take floats and round them"
                )
        return None

    @property
    def can_be_masked(self) -> bool:
        return bool(self.action.choices)

    @property
    def observation_layout(self) -> dict[str, ColumnType]:
        """The leaves, and the mask in one form wherever it came from."""
        mask = {MASK: ColumnType("bool", (self.action.options,))} if self.mask_source else {}
        return self.observation.layout | mask

    def each_action(self, actions: Columns) -> Iterable[Any]:
        """The rows as members of the action space, and copies that an env may keep or change."""
        codec = self.action
        if codec.nesting is None:
            return _members(actions[ACTION], codec.leaves[ACTION])
        columns = [_members(actions[name], leaf) for name, leaf in codec.leaves.items()]
        rows = zip(*columns, strict=True)
        return [codec.unflatten(dict(zip(codec.leaves, row, strict=True))) for row in rows]

    def some_action(self, obs: Columns) -> Columns:
        """For a batch of one: the numbers nearest to zero, and the first options allowed."""
        allowed = obs[MASK][0] if MASK in obs else np.ones(self.action.options, bool)
        choices, action = iter(np.split(allowed, np.cumsum(self.action.choice_sizes))), {}
        for name, leaf in self.action.leaves.items():
            if isinstance(leaf, Box):
                values = np.clip(0, *leaf.bounds())
            else:
                values = np.array([start + next(choices).argmax() for start in leaf.starts])
            action[name] = values.astype(leaf.dtype).reshape(1, *leaf.shape)
        return action


def _in_tuples(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else [n for part in names for n in _in_tuples(part)]


def _members(column: Array, leaf: Leaf) -> Iterable[Any]:
    if column.ndim > 1 or isinstance(leaf, Discrete):
        return column.copy()
    return map(np.array, column)  # a Box of no axes holds arrays, and not numbers


def _describe(space: gymnasium.Space[Any], name: str, leaves: dict[str, Leaf]) -> Branch | str:
    """Adds its leaves to `leaves`."""
    if isinstance(space, gymnasium.spaces.Tuple):
        keys, parts = None, dict[Any, Any](enumerate(space.spaces))
    elif isinstance(space, gymnasium.spaces.Dict):
        keys, parts = tuple(space.spaces), space.spaces
        if not all(isinstance(key, str | int) for key in keys):
            raise InputError(f"the keys of its {name} space must be text or whole numbers")
    else:
        if name in leaves:
            raise InputError(f"two parts of its space would both be called {name}; rename a key")
        leaves[name] = _leaf(space, name)
        return name
    described = [_describe(part, f"{name}/{key}", leaves) for key, part in parts.items()]
    return Branch(keys=keys, parts=tuple(described))


def _leaf(space: gymnasium.Space[Any], name: str) -> Box | Discrete | MultiDiscrete:
    dtype, kinds = str(space.dtype), gymnasium.spaces
    if isinstance(space, kinds.Discrete):
        return Discrete(dtype=dtype, size=int(space.n), start=int(space.start))
    if isinstance(space, kinds.MultiDiscrete):
        sizes, starts = (tuple(each.ravel().tolist()) for each in (space.nvec, space.start))
        return MultiDiscrete(dtype=dtype, shape=space.shape, sizes=sizes, starts=starts)
    is_action = name.partition("/")[0] == ACTION
    if isinstance(space, kinds.MultiBinary) and is_action:
        bits = int(np.prod(space.shape))
        return MultiDiscrete(dtype=dtype, shape=space.shape, sizes=(2,) * bits, starts=(0,) * bits)
    if isinstance(space, kinds.MultiBinary):
        return Box(dtype=dtype, shape=space.shape, low=(0,), high=(1,))
    if isinstance(space, kinds.Box):
        low, high = _compact(space.low), _compact(space.high)
        box = Box(dtype=dtype, shape=space.shape, low=low, high=high)
        return (is_action and _as_choices(space)) or box
    advice = "wrap the env so that it gives a padded Box in its place"
    raise InputError(f"its {name} space is a {type(space).__name__}, of no fixed size; {advice}")


def _as_choices(box: gymnasium.spaces.Box) -> MultiDiscrete | None:
    """A choice for each axis of a Box of whole numbers, unless it has too many values."""
    if box.low.dtype.kind == "f":
        return None
    low, high = ([*map(int, bounds.flat)] for bounds in (box.low, box.high))  # which cannot wrap
    sizes = tuple(last - first + 1 for first, last in zip(low, high, strict=True))
    if sum(sizes) > _MOST_WHOLE_OPTIONS or max(high, default=0) > np.iinfo(np.int64).max:
        return None
    return MultiDiscrete(dtype=str(box.dtype), shape=box.shape, sizes=sizes, starts=tuple(low))


def _compact(bounds: Array) -> tuple[float, ...]:
    flat = bounds.astype(np.float64).ravel()
    return tuple((flat[:1] if (flat == flat[:1]).all() else flat).tolist())


def _as_array(name: str, leaf: Leaf, value: Any, leading: tuple[int, ...]) -> Array:
    """In its own dtype, which converts to the leaf's with no loss but a float's precision."""
    try:
        array = np.asarray(value)
        if array.dtype.kind == "O":  # as a row of a table with mixed columns is
            array = np.array(array.tolist())
    except ValueError as error:
        raise BadValueError(f"{name} is not one array of numbers: {error}") from None
    if array.shape != (declared := leading + leaf.shape):
        raise BadValueError(f"{name} has shape {array.shape}, but the env declares {declared}")
    if array.dtype != leaf.dtype and not _fits(array, leaf.dtype):
        raise BadValueError(
            f"{name} does not fit the {leaf.dtype} that the env declares: {array!r:.80}"
        )
    return array


def _fits(array: Array, dtype: str) -> bool:
    if array.dtype.kind not in "biuf":
        return False
    if dtype.startswith("float"):  # one that overflows is found among the numbers not finite
        return True
    with np.errstate(invalid="ignore"):
        return not np.count_nonzero(array.astype(dtype) != array)


def _as_policy_reads(leaf: Leaf) -> Leaf:
    """A leaf of an observation, less what a policy never looks at."""
    if not isinstance(leaf, Box):
        return leaf.model_copy(update={"dtype": "int64"})
    dtype = "float32" if leaf.dtype == "float64" else leaf.dtype
    return leaf.model_copy(update={"low": (), "high": (), "dtype": dtype})


def _read_alike(new: Leaf, old: Leaf) -> bool:
    """Bounds may differ, unless pixels went from 0-255 to 0-1 or back: a policy scales by those."""
    highs = {leaf.high for leaf in (new, old) if isinstance(leaf, Box)}
    rescaled = len(new.shape) > 1 and highs == {(1.0,), (255.0,)}
    return _as_policy_reads(new) == _as_policy_reads(old) and not rescaled


def observation_columns(
    spaces: Spaces, obs: Any, info: Mapping[str, Any], final: bool = False
) -> Columns:
    """One observation's leaves, and its mask as bool [options]. A `final` one needs no mask."""
    columns = spaces.observation.arrays(obs)
    if spaces.mask_source is None:
        if MASK in info and spaces.can_be_masked:
            raise BadValueError(
                f"this info has an {MASK}, so that of every reset must have one too; and a policy "
                "that is trained from a dataset without masks needs this env from the run's start"
            )
        return columns
    given = (obs if spaces.mask_source == "obs" else info).get(MASK)
    if given is None and not final:
        raise BadValueError(f"the env gave an {MASK} at first, so it must give one at every step")
    action = spaces.action
    sizes = action.choice_sizes
    if action.nesting is None:
        mask = allowed_by(given, sum(sizes))
    else:
        pieces = pieces_of(given, action.nesting, action.leaves)
        mask = np.concatenate([allowed_by(*piece) for piece in pieces])
    if not final and not leaves_each_an_option(mask, sizes):
        raise BadValueError(f"{MASK} allows no action, though the episode goes on")
    return columns | {MASK: mask}
