"""The run's token, and TLS."""

import contextlib
import re
import shutil
import subprocess
from dataclasses import replace

import grpc
import psutil
import pytest

import paceline
from paceline.runtime.supervisor import Supervisor
from paceline_core.rpc.learner_client import LearnerClient
from paceline_core.rpc.transport import Credentials
from running import ROOT, TINY, contents, tiny


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """Two self-signed certificates, made by the command that the manual gives."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    (command,) = re.findall(
        r"^openssl (?:.*\\\n)*.*", (ROOT / "docs/recovery.md").read_text(), re.M
    )
    made = []
    for name in ("ours", "theirs"):
        directory = tmp_path_factory.mktemp(name)
        subprocess.run(command, shell=True, check=True, cwd=directory, capture_output=True)
        made.append({"tls_certificate": f"{directory}/run.crt", "tls_key": f"{directory}/run.key"})
    return made


def test_a_run_under_tls_refuses_plain_calls_and_keeps_its_secrets(tmp_path, spy, tls):
    def look(_, supervisor, peers):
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
