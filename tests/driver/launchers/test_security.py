"""The run's token, and TLS."""

import contextlib
import re
import shutil
import subprocess
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path

import grpc
import psutil
import pytest
from cryptography import x509
from cryptography.exceptions import InvalidTag
from grpc_health.v1 import health_pb2, health_pb2_grpc

import paceline
from paceline.launchers.certificates import draw_tls, tls_for
from paceline.launchers.ray.sealing import Recipient, seal
from paceline.runtime.supervisor import Supervisor
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import LOOPBACK, Connection, Credentials, Server
from paceline_core.settings.resolve import resolve
from running import ROOT, TINY, contents, tiny


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """Two self-signed certificates, made by the command that the manual gives."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    (command,) = re.findall(
        r"^openssl (?:.*\\\n)*.*", (ROOT / "docs/deployment.md").read_text(), re.M
    )
    made = []
    for name in ("ours", "theirs"):
        directory = tmp_path_factory.mktemp(name)
        subprocess.run(command, shell=True, check=True, cwd=directory, capture_output=True)
        made.append({"tls_certificate": f"{directory}/run.crt", "tls_key": f"{directory}/run.key"})
    return made


def test_a_run_under_tls_refuses_plain_calls_and_keeps_its_secrets(tmp_path, spy, tls):
    def look(_, supervisor, peers, _rebuild):
        credentials = supervisor._specs["learner"].credentials
        for stranger in (Credentials(credentials.token), replace(credentials, token="")):
            client = LearnerClient(peers.learner, stranger)
            with contextlib.closing(client), pytest.raises(grpc.RpcError) as caught:
                client.status()
            codes.append(caught.value.code())
        children = psutil.Process().children(recursive=True)
        shown = [repr(supervisor._specs), *(f"{c.cmdline()} {c.environ()}" for c in children)]
        return credentials, "".join(shown).encode()

    codes, seen = [], spy(Supervisor, "connect", look)
    settings = {"total_steps": 40, "evaluation_interval_steps": 20}
    assert paceline.train(TINY | tls[0] | settings, tmp_path).summary["updates"] == 8
    assert codes == [grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.UNAUTHENTICATED]
    ((credentials, shown),) = seen
    assert b"paceline.launchers.local.fork_server" in shown
    for secret in (credentials.token.encode(), credentials.tls.key.splitlines()[1]):
        assert not any(secret in data for data in [shown, *contents(tmp_path).values()])


def test_a_run_works_with_a_certificate_that_an_authority_signed_for_another_name(tmp_path, tls):
    authority = tls[1]
    request = "openssl req -newkey rsa:2048 -nodes -subj /CN=trainer -keyout run.key -out run.csr"
    signing = "openssl x509 -req -in run.csr -set_serial 1 -extfile names -out run.crt"
    signer = ["-CA", authority["tls_certificate"], "-CAkey", authority["tls_key"]]
    (tmp_path / "names").write_text("subjectAltName=DNS:trainer.test\n")
    for command in (request.split(), signing.split() + signer):
        subprocess.run(command, check=True, cwd=tmp_path, capture_output=True)

    settings = tiny("sac", tls_certificate=f"{tmp_path}/run.crt", tls_key=f"{tmp_path}/run.key")
    needed = {"tls_authority": authority["tls_certificate"], "tls_name": "trainer.test"}
    for key, value in needed.items():
        with pytest.raises(paceline.InputError, match="CERTIFICATE_VERIFY_FAILED"):
            paceline.train(settings | {key: value}, tmp_path / "run")
    summary = paceline.train(settings | needed, tmp_path / "run").summary
    assert (summary["updates"], summary["restarts"]) == (4, 0)


def test_a_certificate_that_would_not_work_is_refused_before_the_start(tmp_path, tls):
    ours, theirs = tls
    for wrong, cause in [
        ({"tls_key": theirs["tls_key"]}, "KEY_VALUES_MISMATCH"),
        ({"tls_authority": theirs["tls_certificate"]}, "CERTIFICATE_VERIFY_FAILED"),
        ({"tls_name": "other"}, "Hostname mismatch"),
        ({"tls_certificate": __file__}, "PEM"),
    ]:
        with pytest.raises(paceline.InputError, match=f"tls_certificate=.*{cause}"):
            paceline.train(TINY | ours | wrong, tmp_path)
    assert not list(tmp_path.iterdir())


def test_a_certificate_is_drawn_only_for_a_cluster_and_only_if_the_user_has_none(tls):
    cluster = {"ray_address": "head:6379"}
    for here in ({}, {"num_workers": 0}, {"launcher": "ray"}):
        assert tls_for(resolve(TINY | here)) is None
    assert len({tls_for(resolve(TINY | cluster)).key for _ in range(2)}) == 2
    own = tls_for(resolve(TINY | cluster | tls[0]))
    assert own.key == Path(tls[0]["tls_key"]).read_bytes()


def test_a_drawn_certificate_holds_by_any_clock_and_for_its_own_run_alone():
    ours, theirs = (Credentials("token", draw_tls("paceline")) for _ in range(2))
    dates, far = x509.load_pem_x509_certificate(ours.tls.certificate), timedelta(days=50 * 365)
    assert dates.not_valid_before_utc + far < datetime.now(UTC) < dates.not_valid_after_utc - far

    def check(credentials):
        with contextlib.closing(Connection(server.address, credentials)) as connection:
            stub = health_pb2_grpc.HealthStub(connection.channel)
            return stub.Check(health_pb2.HealthCheckRequest()).status

    with contextlib.closing(Server(LOOPBACK, ours, lambda _: "service")) as server:
        assert check(ours) == health_pb2.HealthCheckResponse.SERVING
        with pytest.raises(grpc.RpcError, match="CERTIFICATE_VERIFY_FAILED"):
            check(theirs)


def test_only_its_recipient_can_read_what_is_sealed():
    recipient = Recipient()
    sealed = seal(b"the token", recipient.public_key)
    assert (b"the token" in sealed, recipient.unseal(sealed)) == (False, b"the token")
    with pytest.raises(InvalidTag):
        Recipient().unseal(sealed)
