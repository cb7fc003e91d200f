"""A worker's simulators, over real streams, with permits that the test makes up."""

import contextlib
import math
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from paceline_actors.acting import Actor
from paceline_actors.rollouts import Place
from paceline_actors.simulators import patience, rollouts
from paceline_actors.simulators.messages import declared_spaces
from paceline_actors.simulators.server import Endpoint
from paceline_core.data.fragment import Ending
from paceline_core.policy.policy import Policy
from paceline_core.roles.heartbeat import Heartbeat, Meter
from paceline_core.rpc.transport import Credentials
from paceline_core.settings.resolve import resolve
from paceline_protos.v1 import learner_pb2, simulator_pb2
from running import tiny, wait_for
from simulators import HELLO, RawStream

TOKEN = "a-token-for-tests"


class Served:
    def __init__(self, stack, algorithm, context=0, hello=HELLO, **settings):
        settings = resolve(tiny(algorithm, env="external", **settings))
        spaces = declared_spaces(simulator_pb2.Hello(**hello))
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.heartbeat, self._stack, self._hello, self._serial = Heartbeat(), stack, hello, 0
        place = Place(learner_pb2.WorkerId(), settings, self.heartbeat)
        endpoint = Endpoint("127.0.0.1", self.port, Credentials(TOKEN))
        self.rollouts = rollouts.SimulatorRollouts(place, spaces, endpoint)
        stack.callback(self.rollouts.close)
        self.rollouts.begin([Actor(Policy(settings.policy_spec(spaces)))], context)
        self._thread = stack.enter_context(ThreadPoolExecutor(1))

    def stream(self, token=TOKEN):
        stream = RawStream(f"127.0.0.1:{self.port}", token)
        return self._stack.enter_context(contextlib.closing(stream))

    def simulator(self, name):
        """One that has sent its reset. It observes [name, step], and step t pays t + 1."""
        (stream := self.stream()).ask(hello=self._hello)
        stream.send(reset={"observation": {"numbers": [name, 0]}})
        stream.name = name
        return stream

    def collect(self, version=1):
        """A future of the experience, or of None."""
        self._serial += 1
        acting = {"weights_version": version, "exploration": {"level": 0.5}}
        permit = learner_pb2.AcquirePermitResponse(serial=self._serial, policies=[acting])

        def work():
            wait_for(self.rollouts.wants_permit)
            parts = self.rollouts.collect(permit, lambda: False)
            return parts[0].experience if parts else None

        return self._thread.submit(work)

    def meters(self):
        return {key: reading[-1] for key, reading in self.heartbeat.meters.drain().items()}


def answer(stream, number, **others):
    observation = {"numbers": [stream.name, number]}
    stream.send(step={"number": number, "observation": observation, "reward": number} | others)


def play(stream, steps):
    for _ in range(steps):
        answer(stream, stream.receive().action.number)


def slices_of(experience):
    """Each as (simulator, first step, length, context, ending, return); checks the rows too."""
    table, obs, found = experience.slices, experience.observations["obs"], []
    rewards = np.split(experience.steps["reward"], np.cumsum(table.step_rows)[:-1])
    for at, rows in enumerate(np.split(obs, np.cumsum(table.step_rows + 1)[:-1])):
        first, length, context = table.first_step[at], table.length[at], table.context[at]
        steps = list(range(first - context, first + length + 1))
        assert rows.tolist() == [[rows[0, 0], step] for step in steps]
        assert rewards[at].tolist() == steps[1:]
        found.append(
            (rows[0, 0], first, length, context, table.ending[at], table.episode_return[at])
        )
    return found


@pytest.fixture
def served(monkeypatch):
    """Its permits never run out of time, unless a test says so."""
    monkeypatch.setattr(patience, "_USUAL_HOLD_S", 30)
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **settings: Served(stack, *arguments, **settings)


def test_a_simulator_that_drops_between_fragments_still_truncates_its_episode(served):
    worker = served("dqn", context=2)
    simulator, first = worker.simulator(7), worker.collect()
    play(simulator, 5)
    assert slices_of(first.result()) == [(7, 0, 4, 0, Ending.UNFINISHED, 10)]
    simulator.close()
    assert slices_of(worker.collect().result()) == [(7, 4, 1, 2, Ending.TRUNCATED, 15)]
    assert not worker.rollouts.wants_permit()
    wait_for(lambda: (Meter.SIMULATORS, "dropped") in worker.meters())


def test_a_permit_gets_no_fragment_if_its_only_simulator_goes_before_a_step(served):
    worker = served("ppo")
    simulator, fragment = worker.simulator(7), worker.collect()
    simulator.receive()
    simulator.close()
    assert fragment.result() is None


def test_a_permit_is_not_kept_for_a_simulator_that_has_gone_quiet(served, monkeypatch):
    monkeypatch.setattr(patience, "_USUAL_HOLD_S", 0.01)
    worker = served("ppo")
    worker.simulator(7)
    assert worker.collect().result() is None
    assert not worker.rollouts.wants_permit()


@pytest.mark.parametrize(("version", "kept"), [(1, (7, 0, 4, 0, 0, 10)), (2, (7, 1, 4, 1, 0, 15))])
def test_on_policy_a_late_step_counts_only_under_the_weights_that_chose_it(served, version, kept):
    worker = served("ppo", context=1, frame_stack=2)
    slow, fragment = worker.simulator(7), worker.collect()
    slow.receive()
    play(quick := worker.simulator(8), 4)
    assert slices_of(fragment.result()) == [(8, 0, 4, 0, 0, 10)]
    quick.close()

    fragment = worker.collect(version)
    answer(slow, 1)
    play(slow, kept[1] + 3)
    assert slices_of(fragment.result()) == [kept]
    assert worker.meters().get((Meter.STALE_STEPS, ""), 0) == version - 1


def late(worker):
    """A simulator whose first action is still under way after the first fragment."""
    slow, fragment = worker.simulator(7), worker.collect()
    slow.receive()
    play(quick := worker.simulator(8), 4)
    fragment.result()
    quick.close()
    return slow


def test_on_policy_an_episodes_last_step_is_kept_however_late(served):
    slow = late(worker := served("ppo"))
    answer(slow, 1, terminated=True)
    slow.receive()
    slow.close()
    assert slices_of(worker.collect(version=9).result(20)) == [(7, 0, 1, 0, Ending.TERMINATED, 1)]


@pytest.mark.parametrize(("version", "first"), [(3, 0), (4, 1)])
def test_a_late_step_is_kept_within_the_lag_that_the_algorithm_allows(served, version, first):
    slow = late(worker := served("impala", train_batch_size=4, max_lead_steps=8))
    fragment = worker.collect(version)
    answer(slow, 1)
    play(slow, 2)
    slow.receive()
    slow.close()
    assert slices_of(fragment.result()) == [(7, first, 3 - first, 0, Ending.TRUNCATED, 6)]


def test_a_simulator_whose_steps_are_all_left_out_is_named_once(served, monkeypatch, caplog):
    monkeypatch.setattr(patience, "_USUAL_HOLD_S", 0)
    monkeypatch.setattr(patience, "_MOST_HOLD_S", 0)
    worker = served("ppo")
    slow = worker.simulator(7)
    for version in range(1, 30):
        assert worker.collect(version).result() is None
        play(slow, 1)
    assert caplog.text.count("steps in a row were left out") == 1


def test_a_simulator_that_sends_and_never_reads_is_dropped(served, monkeypatch):
    monkeypatch.setattr("paceline_actors.simulators.server._WATCH_S", 0.05)
    hello = HELLO | {"action_space": {"box": {"shape": [20_000], "low": [0], "high": [1]}}}
    worker = served("sac", hello=hello, env_timeout_s=0.5, rollout_fragment_length=10_000)
    deaf, fragment = worker.simulator(7), worker.collect()
    for number in range(1, 2000):
        answer(deaf, number)
    ((_, _, length, _, ending, _),) = slices_of(fragment.result(10))
    assert (length < 1999, ending) == (True, Ending.TRUNCATED)


def test_whole_episodes_are_sent_without_waiting_for_one_that_goes_on(served):
    worker = served("dqn", batch_mode="complete_episodes")
    slow, fragment = worker.simulator(7), worker.collect()
    play(slow, 2)
    play(quick := worker.simulator(8), 4)
    answer(quick, quick.receive().action.number, terminated=True)
    assert slices_of(fragment.result()) == [(8, 0, 5, 0, Ending.TERMINATED, 15)]
    fragment = worker.collect()
    play(slow, 1)
    answer(slow, slow.receive().action.number, truncated=True)
    assert slices_of(fragment.result()) == [(7, 0, 4, 0, Ending.TRUNCATED, 10)]


def test_an_episode_that_outgrows_memory_is_truncated(served, monkeypatch):
    monkeypatch.setattr(rollouts, "_MOST_HELD_BYTES", 7000)
    worker = served("dqn", batch_mode="complete_episodes")
    simulator, fragment = worker.simulator(7), worker.collect()
    play(simulator, 5)
    assert slices_of(fragment.result()) == [(7, 0, 5, 0, Ending.TRUNCATED, 15)]
    code, details = simulator.ending()
    assert (code, "use truncate_episodes" in details) == ("RESOURCE_EXHAUSTED", True)


def test_a_bad_step_ends_its_stream_and_is_not_stored(served):
    good = {"number": 2, "observation": {"numbers": [7, 2]}}
    values = {
        "has 3 numbers, and its Box": {"numbers": [1, 2, 3]},
        "has 0 numbers": {},
        "has 7 bytes": {"data": b"1234567"},
        "holds nan": {"numbers": [1, math.nan]},
        "holds inf": {"data": np.float32([math.inf, 0]).tobytes()},
        "holds 1e+30": {"numbers": [1e30, 0]},
        "no parts": {"numbers": [1, 2], "parts": [{}]},
    }
    invalid = {text: {"step": good | {"observation": value}} for text, value in values.items()}
    invalid["the reward is nan"] = {"step": good | {"reward": math.nan}}
    invalid["declared no action_masks"] = {"step": good | {"action_mask": [True] * 3}}
    disordered = {
        "for action 2, and got 1": {"step": good | {"number": 1}},
        "expected a step, and got a reset": {"reset": {"observation": good["observation"]}},
        "expected a step, and got a hello": {"hello": HELLO},
        "got nothing": {},
    }
    huge = {"larger than max": {"step": good | {"observation": {"data": bytes(17 << 20)}}}}
    worker = served("ppo")
    for status, cases in [
        ("INVALID_ARGUMENT", invalid),
        ("FAILED_PRECONDITION", disordered),
        ("RESOURCE_EXHAUSTED", huge),
    ]:
        for text, request in cases.items():
            simulator, fragment = worker.simulator(7), worker.collect()
            play(simulator, 1)
            simulator.receive()
            simulator.send(**request)
            code, details = simulator.ending()
            assert (code, text in details) == (status, True), details
            assert slices_of(fragment.result()) == [(7, 0, 1, 0, Ending.TRUNCATED, 1)]


def test_a_bad_hello_is_told_what_is_wrong(served):
    one = {"discrete": {"n": 2}}
    malformed = {
        "missing, or of no kind": {},
        "from 1 to 4,194,304": {"box": {"shape": [1 << 31, 1 << 31]}},
        "more than a request": {"box": {"shape": [1 << 21], "dtype": "float64"}},
        "numbers or options": {"discrete": {"n": 0}},
        "dtype must be one of": {"box": {"shape": [2], "dtype": "object"}},
        "0, 1 or 2 numbers": {"box": {"shape": [2], "low": [0, 0, 0]}},
        "a bound is NaN": {"box": {"shape": [2], "low": [math.nan]}},
        "less than or equal": {"box": {"shape": [2], "low": [1], "high": [0]}},
        "obs space is malformed": {"multi_discrete": {"n": [2, 0]}},
        "a key of its own": {"dict": {"parts": [one, one], "keys": ["a", "a"]}},
        "at most 256 parts": {"tuple": {"parts": [one] * 256}},
    }
    unlike = {
        "(2,), float32), and is now Box(-inf, inf, (3,)": {"box": {"shape": [3]}},
        "float64": {"box": {"shape": [2], "dtype": "float64"}},
    }
    worker = served("ppo")
    for status, cases in [("INVALID_ARGUMENT", malformed), ("FAILED_PRECONDITION", unlike)]:
        for text, space in cases.items():
            (stream := worker.stream()).send(hello=HELLO | {"observation_space": space})
            code, details = stream.ending()
            assert (code, text in details) == (status, True), details
    (stream := worker.stream("another-token")).send(hello=HELLO)
    assert stream.ending()[0] == "UNAUTHENTICATED"
    assert worker.meters() == {(Meter.SIMULATORS, "refused"): len(malformed) + len(unlike) + 1}


def test_a_mask_must_be_there_and_allow_an_action(served):
    worker = served("ppo", hello=(hello := HELLO | {"action_masks": True}))
    for text, mask in {"lacks an": [], "has 2 entries": [1, 1], "no action": [0, 0, 0]}.items():
        (stream := worker.stream()).ask(hello=hello)
        stream.send(reset={"observation": {"numbers": [0, 0]}, "action_mask": map(bool, mask)})
        assert text in stream.ending()[1]


def test_one_simulator_too_many_is_refused_until_a_silent_one_is_dropped(served, monkeypatch):
    monkeypatch.setattr(rollouts, "MOST_SIMULATORS", 1)
    monkeypatch.setattr("paceline_actors.simulators.server._WATCH_S", 0.05)
    worker = served("ppo", env_timeout_s=1)
    silent = worker.simulator(7)  # which waits for its action, and so is not silent yet
    (extra := worker.stream()).send(hello=HELLO)
    assert extra.ending()[0] == "RESOURCE_EXHAUSTED"
    assert worker.collect().result() is None
    silent.receive()
    assert silent.ending()[0] == "CANCELLED"
    assert worker.stream().ask(hello=HELLO).HasField("welcome")


def test_a_worker_that_others_overtake_keeps_its_permits_for_less_and_less_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(patience, "time", type("Clock", (), {"monotonic": lambda: now[0]}))

    def holds(serials):
        for serial in serials:
            with limit.holding(serial, workers=2) as deadline:
                yield deadline - now[0]
                now[0] = deadline

    limit = patience.PermitTime()
    assert list(holds([1, 3, 5, 9, 20, 30])) == [0.25, 0.5, 1, 0.5, 0.25, 0.125]
