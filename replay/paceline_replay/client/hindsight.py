"""Hindsight experience replay, by its `future` strategy (Andrychowicz et al. 2017)."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from paceline_core.data.fragment import DISCOUNT, NEXT, REWARD
from paceline_core.data.wire import decode_columns
from paceline_core.spaces.columns import Array, Columns, ColumnType, Layout, put, row_bytes, take
from paceline_replay.client.samplers import STEP_NAME, STEPS, Draw, LookUp


class GoalRules(Protocol):
    """The env's verdicts on N pairs of goals, each given as the leaves of both, [N, ...]."""

    def reward(self, goals: Columns) -> Array: ...

    def terminated(self, goals: Columns) -> Array:
        """All False, if the env does not say."""


@dataclass(frozen=True)
class HindsightSampler:
    """Gives a share of the rows a goal that their episode achieved, after that step or later."""

    transitions: Layout  # of one step each
    stand_ins: dict[str, str]  # for each leaf of the desired goal, that of the achieved one
    rules: GoalRules
    ratio: float
    gamma: float
    clip_rewards: float | None
    frame_stack: int
    rng: np.random.Generator
    steps_per_draw = 1

    @property
    def layout(self) -> Layout:
        return {**self.transitions, **STEP_NAME}

    @property
    def bytes_per_draw(self) -> int:
        return row_bytes(self.layout)

    def sample(self, draw: Draw, look_up: LookUp) -> Columns:
        rows = draw()
        chosen = np.flatnonzero(self.rng.random(len(rows[REWARD])) < self.ratio)
        names = {name: rows.pop(name)[chosen] for name in STEP_NAME}
        if len(chosen):
            self._relabel(rows, chosen, names, look_up)
        return rows

    def _relabel(self, rows: Columns, chosen: Array, names: Columns, look_up: LookUp) -> None:
        newest = np.s_[:, -1] if self.frame_stack > 1 else np.s_[:]
        leaves = (*self.stand_ins, *self.stand_ins.values())
        real = {name: rows[NEXT + name][newest][chosen] for name in leaves}
        future = self._future_goals(names, real, look_up)

        relabelled = dict(real)
        for desired, achieved in self.stand_ins.items():
            relabelled[desired] = goal = future[achieved].astype(real[desired].dtype)
            for name in (desired, NEXT + desired):
                rows[name][chosen] = goal[:, None] if self.frame_stack > 1 else goal

        most = self.clip_rewards or np.inf
        rows[REWARD][chosen] = self.rules.reward(relabelled).clip(-most, most)
        # An episode that ended for another reason than its goal, such as a fall, still ends.
        ended = rows[DISCOUNT][chosen] == 0
        ended[ended] = ~self.rules.terminated(take(real, ended))
        rows[DISCOUNT][chosen] = self.gamma * ~(ended | self.rules.terminated(relabelled))

    def _future_goals(self, names: Columns, real: Columns, look_up: LookUp) -> Columns:
        """Each shard offers one of its own, and is chosen in proportion to how many it has."""
        # A row that was overwritten just now, with all its future, keeps the goal that it reached.
        goals = {name: real[name].copy() for name in self.stand_ins.values()}
        layout = {name: ColumnType(g.dtype.name, g.shape[1:]) for name, g in goals.items()}
        seen = np.zeros(len(next(iter(names.values()))), np.int64)
        for response in look_up(names):
            count = decode_columns(response.answers, {STEPS: ColumnType("int64")}, len(seen))[STEPS]
            held = np.flatnonzero(count)
            offered = decode_columns(response.found, layout, len(held))
            seen += count
            taken = self.rng.integers(seen[held]) < count[held]
            put(goals, held[taken], take(offered, taken))
        return goals
