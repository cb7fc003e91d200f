"""What replay holds before a run's first step: its `dataset`, or its `demonstrations`."""

from collections.abc import Iterator, Sequence

from paceline.datasets.dataset import Dataset, open_dataset
from paceline.datasets.episodes import Episodes
from paceline.datasets.progress import progress_bar
from paceline.planning.plan import Plan
from paceline_core.data.fragment import DEMONSTRATION_SERIAL, REWARD, Fragment
from paceline_core.data.moments import Moments
from paceline_core.data.returns import ReturnSizes, by_slice
from paceline_core.data.wire import encode_fragment


def read_demonstrations(plan: Plan) -> list[Dataset]:
    """Raises `InputError` if one does not fit the env, or what is left of replay."""
    replay = plan.settings.replay
    sources, room = [], replay.replay_capacity
    for name in () if plan.spaces.agents else replay.demonstrations:  # the planner refuses those
        sources.append(open_dataset(name, plan.spaces, "demonstrations", room, replay.hindsight))
        room -= sources[-1].num_steps
    return sources


class InitialReplay:
    """Makes the run's first fragments one at a time, and gathers what the learner must know."""

    def __init__(self, plan: Plan, demonstrations: Sequence[Dataset]) -> None:
        self._plan = plan
        self._discounted = plan.settings.training.running_returns()
        self.sources = [plan.dataset] if plan.dataset else demonstrations
        self.rows = sum(each.num_steps for each in self.sources)
        self.fragments_made = 0
        self.moments: Moments | None = None  # for the filter, which demonstrations leave alone

    @property
    def returns(self) -> ReturnSizes | None:
        """If the algorithm scales rewards by them."""
        return self._discounted.sizes if self._discounted else None

    def fragments(self) -> Iterator[tuple[bytes, int]]:
        """Each serialised, with the number of rows that it makes."""
        first_id = -1  # workers' episodes count up from 0
        for source in self.sources:
            episodes, leaves = source.take(), self._plan.policy_spec.filtered_leaves
            if source is self._plan.dataset and leaves:
                self.moments = episodes.moments(leaves)
            yield from self._fragments_of(episodes, first_id)
            first_id -= len(episodes.length)

    def _fragments_of(self, episodes: Episodes, first_id: int) -> Iterator[tuple[bytes, int]]:
        schema, horizon, done = self._plan.policy_spec.fragment_schema, self._plan.horizon, 0
        context = (horizon.n_step - 1) + (horizon.frame_stack - 1)
        with progress_bar("Filling replay") as show:
            for experience in episodes.cut(schema, context, first_id):
                slices = experience.slices
                if self._discounted:
                    reward = experience.steps[REWARD][slices.own_steps()]
                    self._discounted.add(by_slice(reward, slices))
                self.fragments_made += 1
                message = encode_fragment(Fragment(0, 0, DEMONSTRATION_SERIAL, 0, experience))
                yield message.SerializeToString(), int(horizon.starts(slices)[1].sum())
                show((done := done + experience.num_steps) / episodes.num_steps)
