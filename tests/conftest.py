import hypothesis
import pytest

# The same examples on every run, however slow the machine.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def built(monkeypatch):
    """The algorithms that learners in this process build."""
    from paceline_learner import learner

    algorithms, build = [], learner.build_algorithm
    monkeypatch.setattr(
        learner, "build_algorithm", lambda *a: algorithms.append(build(*a)) or algorithms[-1]
    )
    return algorithms
