"""What a reader of datasets is asked for."""

from dataclasses import dataclass

from paceline.datasets.progress import OnProgress
from paceline_core.errors import InputError
from paceline_core.spaces.codec import Spaces


@dataclass(frozen=True)
class Request:
    """What a source must fit, and whom to tell how far the reading is."""

    spaces: Spaces | None = None  # the env's, if there is one
    room: int | None = None  # the most steps that replay can take
    reads_last_obs: bool = False  # whether even a terminated episode's must be the true one
    needs_masks: bool = True  # if the env gives them in its info
    on_progress: OnProgress = lambda _: None

    def admit(self, steps: int) -> None:
        """Call this as soon as the number of steps is known."""
        if not steps:
            raise InputError("it holds no step")
        if self.room is not None and steps > self.room:
            advice = f"raise replay_capacity by {steps - self.room:,}"
            raise InputError(f"its {steps:,} steps do not fit; {advice}")

    def spaces_given(self, declared: Spaces) -> Spaces:
        """The spaces to read into, for a source that declares its own."""
        if self.spaces is None:
            return declared
        wanted = self.spaces if declared.mask_source else self.without_masks(self.spaces)
        if change := wanted.why_incompatible(declared):
            raise InputError(f"its env has other spaces: {change}")
        return wanted

    def without_masks(self, spaces: Spaces) -> Spaces:
        """The spaces to read into, for a source that has no masks."""
        is_excused = spaces.mask_source == "info" and not self.needs_masks
        return spaces.model_copy(update={"mask_source": None}) if is_excused else spaces
