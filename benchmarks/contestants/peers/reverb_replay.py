"""The replay case on Reverb, with its server in a process of its own.

It pays by the column, so each transition is packed into one. Two streams of samples are faster than
one. The structured writer makes its items in C++, and the usual one in Python.
"""

import functools
import multiprocessing
from collections.abc import Iterator
from multiprocessing.connection import Connection

import numpy as np
import reverb
import tensorflow as tf
from replay_phases import Settings, random_rows, run_phases
from reporting import given_settings
from reverb import structured_writer

TABLE = "replay"
STREAMS = 2
ROWS_PER_FLUSH = 256


def packed_rows(settings: Settings) -> np.ndarray:
    return np.concatenate(list(random_rows(settings).values()), axis=1)


def serve(settings: Settings, port: Connection) -> None:
    table = reverb.Table(
        TABLE,
        sampler=reverb.selectors.Prioritized(settings["alpha"]),
        remover=reverb.selectors.Fifo(),
        max_size=settings["capacity"],
        rate_limiter=reverb.rate_limiters.MinSize(1),
        signature={"row": tf.TensorSpec(packed_rows(settings).shape[1:])},
    )
    server = reverb.Server([table])  # it listens on every interface, and has no setting for that
    port.send(server.port)
    server.wait()


def measure(settings: Settings, address: str) -> None:
    client, rng = reverb.Client(address), np.random.default_rng(settings["seed"])
    steps = [{"row": row} for row in packed_rows(settings)[:ROWS_PER_FLUSH]]
    pattern = {"row": structured_writer.create_reference_step(steps[0])["row"][-1]}
    writer = client.structured_writer([structured_writer.create_config(pattern, TABLE)])
    count = settings["batch_size"] * settings["batches_per_call"]

    def insert() -> int:
        for step in steps:
            writer.append(step)
        writer.flush(block_until_num_items=len(steps))
        return len(steps)

    trajectories = client.trajectory_writer(num_keep_alive_refs=1)

    def insert_from_python() -> int:
        for step in steps:
            trajectories.append(step)
            trajectories.create_item(TABLE, 1.0, {"row": trajectories.history["row"][-1]})
        trajectories.flush(block_until_num_items=len(steps))
        return len(steps)

    def stream(_: tf.Tensor) -> tf.data.Dataset:
        rows = reverb.TrajectoryDataset.from_table_signature(
            address, TABLE, max_in_flight_samples_per_worker=2 * count
        )
        return rows.batch(count)

    @functools.cache  # not before the inserts are over, since it reads ahead
    def batches() -> Iterator[reverb.ReplaySample]:
        mixed = tf.data.Dataset.range(STREAMS).interleave(
            stream, STREAMS, num_parallel_calls=STREAMS, deterministic=False
        )
        return iter(mixed.prefetch(2))

    def sample() -> int:
        keys = next(batches()).info.key.numpy().tolist()
        client.mutate_priorities(TABLE, dict(zip(keys, rng.random(count).tolist(), strict=True)))
        return count

    run_phases(settings, insert if settings["structured"] else insert_from_python, sample)


def main() -> None:
    settings, context = given_settings(), multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    context.Process(target=serve, args=(settings, theirs), daemon=True).start()
    theirs.close()  # so that `recv` fails if the server dies
    measure(settings, f"127.0.0.1:{ours.recv()}")


if __name__ == "__main__":
    main()
