"""What roles ask of Ray, and what the supervisor does when they do not get it. No cluster here."""

from unittest import mock

import pytest

from paceline.launchers.protocol import Failed, FailureKind, Placed, Ready, Waiting
from paceline.launchers.ray.cluster import _without_runs
from paceline.launchers.ray.placement import (
    PlacementGroups,
    Request,
    cpu_share,
    explain_shortage,
    in_groups,
    needs_of,
)
from paceline.launchers.requirements import machine_faults
from paceline.launchers.roles import role_specs
from paceline.planning.planner import make_plan, plan_from
from paceline.runtime.failures import Failures
from paceline.runtime.supervisor import RestartNeededError, Supervisor
from paceline.system.interrupts import Interrupts
from paceline_core.errors import InputError, RunError
from paceline_core.rpc.transport import Credentials
from paceline_core.settings.resolve import resolve
from running import TINY

RAY = TINY | {"launcher": "ray", "num_workers": 2, "evaluation_interval_steps": 9}


def specs(**settings):
    return role_specs(make_plan(resolve(RAY, settings)), Credentials(""))


@pytest.mark.parametrize(
    ("device", "gpus", "held"), [("auto", 2, 1), ("cuda", 0, 1), ("cpu", 1, 0), ("auto", 0, 0)]
)
def test_only_the_learner_asks_for_a_gpu(device, gpus, held):
    asked = [needs_of(spec, 1, {"GPU": gpus}).get("GPU", 0) for spec in specs(device=device)]
    assert asked == [held, 0, 0, 0, 0]


@pytest.mark.parametrize(("gpus", "held"), [(3, 1), (2, 0)])
def test_all_learners_get_a_gpu_or_none_does(gpus, held):
    learners = specs(device="auto", num_learners=3)[:3]
    assert [needs_of(spec, 1, {"GPU": gpus}).get("GPU", 0) for spec in learners] == [held] * 3


@pytest.mark.parametrize(("cpus", "share"), [(64, 1), (2, 0.333), (0, 1)])
def test_five_roles_fit_any_cluster_that_has_a_cpu(cpus, share):
    assert cpu_share(5, {"CPU": cpus}) == share


def test_the_users_resources_are_laid_over_the_usual_ones():
    given = {"worker_resources": {"num_cpus": 0, "sim": 1}, "shard_resources": {"memory": "8e9"}}
    given |= {"learner_resources": {"gpu": 0.5, "cpu": 4}, "device": "auto"}
    assert [needs_of(spec, 1, {"GPU": 1}) for spec in specs(**given)] == [
        {"CPU": 4, "GPU": 0.5},
        {"CPU": 1, "memory": 8e9},
        *3 * [{"sim": 1}],
    ]


@pytest.mark.parametrize(
    ("nodes", "why"),
    [
        ([{"CPU": 8}], "no node has more than {sim: 0}"),
        ([{"CPU": 8}, {"CPU": 1, "sim": 1}], "no one node has all of that"),
        ([{"CPU": 2, "sim": 1}], "the nodes have too little of that free"),
    ],
)
def test_a_shortage_is_explained(nodes, why):
    explained = explain_shortage(specs()[2], {"CPU": 2, "sim": 1}, nodes)
    assert f"{why}; add a node, or change worker_res" in explained


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"launcher": "local", "worker_resources": {"CPU": 1}}, "no effect under launcher=local"),
        ({"worker_resources": 2}, "must map Ray resources to amounts"),
        ({"worker_resources": {"CPU": -1}}, "worker_resources=.*greater than or equal to 0"),
        ({"worker_resources": {"CPU": 1, "num_cpus": 2}}, "twice"),
        ({"learner_resources": {"GPU": 1.5}}, "whole number of GPUs"),
        ({"shard_resources": {"disk": 1e-9}}, "no less disk than"),
        ({"ray_runtime_env": {"workdir": "."}}, "Ray knows no workdir; .*working_dir"),
        ({"ray_runtime_env": {"env_vars": {"A": 1}}}, "ray_runtime_env=.*env_vars"),
        ({"ray_runtime_env": {"working_dir": "nowhere"}}, "nowhere is not a valid path"),
    ],
)
def test_a_wrong_request_is_refused_before_the_start(wrong, message):
    with pytest.raises(InputError, match=message) as caught:
        plan_from(lambda: resolve(RAY | wrong), machine_faults)
    assert len(caught.value.faults) == 1


def test_runs_are_not_shipped_with_the_code(tmp_path):
    shipped = _without_runs(
        {"working_dir": str(tmp_path), "excludes": ["data"]}, tmp_path / "a/[1]"
    )
    assert shipped["excludes"] == ["/runs/", r"/a/\[1\]/", "data"]


def test_room_is_asked_for_kind_by_kind_and_a_lacking_evaluator_steps_aside(monkeypatch):
    asked = []
    monkeypatch.setattr("paceline.launchers.ray.placement._SHORTAGE_NOTICE_S", -1)
    monkeypatch.setattr("ray.nodes", list)
    monkeypatch.setattr(
        "ray.util.placement_group", lambda bundles, **_: asked.extend(bundles[0]) or mock.Mock()
    )
    (reservations := PlacementGroups()).request(
        [Request([spec], {spec.name: 1}) for spec in specs()]
    )
    for expected in ("learner", "shard-0"):
        assert asked[-1] == expected
        assert [spec.name for spec, *_ in reservations.granted(reservations.waitables)] == [
            expected
        ]
    assert asked[2:] == [waiting.name for waiting in reservations.shortages()] == ["evaluator"]
    assert not list(reservations.granted([]))
    assert asked[3:] == ["worker-0", "worker-1"]


def test_learners_are_packed_and_a_lost_shard_leaves_its_bundle_to_its_successor(monkeypatch):
    made, removed, reservations = [], [], PlacementGroups()
    monkeypatch.setattr("ray.util.remove_placement_group", removed.append)
    monkeypatch.setattr(
        "ray.util.placement_group",
        lambda bundles, strategy: made.append((len(bundles), strategy)) or mock.Mock(),
    )

    def place(roles):
        reservations.request([Request(group, {"CPU": 1}) for group in in_groups(roles)])
        return {
            spec.name: (where.placement_group, where.placement_group_bundle_index)
            for _ in roles
            for spec, _, where in reservations.granted(reservations.waitables)
        }

    roles = specs(num_learners=2, num_replay_shards=3)[:5]
    first = place(roles)
    reservations.release(["shard-1"])
    assert place([roles[3]]) == {"shard-1": first["shard-1"]}
    reservations.release(["shard-0", "shard-2"])
    assert (made, removed) == ([(2, "PACK"), (3, "SPREAD")], [])
    reservations.release(["shard-1"])
    assert removed == [first["shard-1"][0]]
    assert place([roles[3]]) != {"shard-1": first["shard-1"]}


def started(*unplaced, too_large=False, timeout_s=999):
    """A supervisor whose launcher has room for all but these."""
    launcher, roles = mock.Mock(), specs(placement_timeout_s=timeout_s)
    first = [
        Waiting(s.name, "no room", too_large) if s.name in unplaced else Ready(s.name, "", 0, "a")
        for s in roles
    ]
    launcher.poll.side_effect = lambda _: [first.pop() for _ in range(len(first))]
    supervisor = Supervisor(launcher, roles, Failures(3, lambda: None), Interrupts(), mock.Mock())
    supervisor.connect(supervisor.start())
    return supervisor, launcher, first


@pytest.mark.parametrize(
    "names", [["learner"], ["shard-0"], ["evaluator"], ["worker-0", "worker-1"]]
)
def test_a_run_cannot_start_without(names):
    with pytest.raises(RunError, match=f"{names[0]} failed: Ray had no room .*: no room"):
        started(*names, timeout_s=1e-9)


def test_a_spare_worker_may_come_later():
    supervisor, launcher, events = started("worker-1")
    assert [worker.index for worker in supervisor.workers_to_dismiss] == [1]
    events += [Ready("worker-1", "", 0, None), Placed("worker-1")]
    supervisor.watch(0)
    assert launcher.connect.call_args.args[0] == "worker-1"


def test_an_evaluator_unplaced_holds_nothing_up_and_gets_the_workers_at_the_end():
    supervisor, launcher, events = started()
    events.append(Waiting("evaluator", "no room"))
    supervisor.watch(0)
    assert not launcher.end.called
    supervisor.end_sampling()
    supervisor.watch(0)
    assert launcher.end.call_args.args[0] == ["worker-0", "worker-1"]


def test_a_cluster_that_has_shrunk_is_shared_anew(monkeypatch):
    monkeypatch.setattr("paceline.runtime.supervisor._CAUSE_DEADLINE_S", 0)
    started("worker-1", too_large=True)
    with pytest.raises(RestartNeededError):
        started("worker-0", "worker-1", too_large=True)


def test_while_a_failed_run_is_saved_only_the_learners_own_failure_matters():
    supervisor, _, events = started()
    supervisor.give_up()
    events += [Failed("shard-0", "killed"), Failed("learner", "misses it", FailureKind.LOST_PEER)]
    supervisor.watch(0)
    events.append(Failed("learner", "killed"))
    with pytest.raises(RunError, match="learner failed: killed"):
        supervisor.watch(0)
