from paceline_core.seeds import Stream, derive_seed


def test_every_seed_for_an_env_fits_a_signed_int_with_room_for_its_index():
    streams = Stream.ENVS, Stream.EVALUATION, Stream.SELECTION
    seeds = [derive_seed(0, stream, place) for stream in streams for place in range(1000)]
    assert 2**30 < max(seeds) < 2**31 - 1_000_000
    assert len(set(seeds)) == len(seeds)
