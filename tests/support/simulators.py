"""Simulators for tests. As a script it runs one until training has finished:

    PYTHONPATH=tests/support/toys python tests/support/simulators.py RUN [ENV] [--delay SECONDS]

RUN is the run directory, which need not exist yet. ENV is a gymnasium id or `module:Class`.
"""

import argparse
import pkgutil
import queue
import time

import grpc
import gymnasium

from paceline_protos.v1 import simulator_pb2 as pb
from paceline_protos.v1.simulator_pb2_grpc import SimulatorServiceStub
from paceline_simulator import serve

HELLO = {"observation_space": {"box": {"shape": [2]}}, "action_space": {"discrete": {"n": 3}}}


def make(name, delay_s=0.0):
    env = pkgutil.resolve_name(name)() if ":" in name else gymnasium.make(name)
    return Slow(env, delay_s) if delay_s else env


class Slow(gymnasium.Wrapper):
    def __init__(self, env, delay_s):
        super().__init__(env)
        self._delay_s = delay_s

    def step(self, action):
        time.sleep(self._delay_s)
        return self.env.step(action)


class RawStream:
    """A stream that sends what it is told to, right or wrong. Requests are given as dicts."""

    def __init__(self, address, token):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self._channel, self._requests = grpc.insecure_channel(address, options), queue.SimpleQueue()
        self._call = SimulatorServiceStub(self._channel).Play(
            iter(self._requests.get, None), metadata=[("paceline-token", token)]
        )

    def send(self, **request):
        self._requests.put(pb.PlayRequest(**request))

    def receive(self):
        return next(self._call)

    def ask(self, **request):
        self.send(**request)
        return self.receive()

    def ending(self):
        """Waits for the stream's end. The name of its status, and the details."""
        return self._call.code().name, self._call.details()

    def close(self):
        self._requests.put(None)
        self._channel.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("run")
    parser.add_argument("env", nargs="?", default="toy_envs:Counter")
    parser.add_argument("--delay", type=float, default=0.0)
    arguments = parser.parse_args()
    serve(make(arguments.env, arguments.delay), arguments.run)
