"""Draws from one full buffer as a shard does, without the transport that would hide its cost."""

import numpy as np
from random_steps import random_steps
from reporting import Reporter, given_settings

from paceline.plan import make_plan
from paceline.roles import _buffer
from paceline_core.fragment import Fragment
from paceline_core.settings.resolve import resolve
from paceline_core.wire import decode_columns, encode_columns
from paceline_protos.v1.replay_pb2 import SampleRequest
from paceline_replay.client.protocol import ERROR, PRIORITY_LAYOUT, ROW_ID

ROWS = 8 * 256


def main() -> None:
    plan, reporter = make_plan(resolve(given_settings())), Reporter()
    buffer, rng = _buffer(plan, 0, lambda _: None), np.random.default_rng(0)
    fragment = Fragment(0, 0, 0, 0, random_steps(plan, envs=64, length=256))
    while len(buffer.store) < buffer.store.capacity:
        buffer.add(fragment, 1)

    layout = {**plan.settings.drawn_layout(plan.spaces), **PRIORITY_LAYOUT}
    request, rows = SampleRequest(rows=ROWS), 0
    while True:
        response, rows = buffer.sample(request), rows + ROWS
        if plan.settings.priorities.prioritized_replay:
            ids = decode_columns(response.columns, layout, ROWS)[ROW_ID]
            errors = encode_columns({ROW_ID: ids, ERROR: rng.random(ROWS, np.float32)})
            request = SampleRequest(rows=ROWS, errors=errors)
        if reporter.is_due:
            reporter.report(rows=rows)


if __name__ == "__main__":
    main()
