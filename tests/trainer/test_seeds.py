from pulse_peers.trainer.lifetime import seed_for_start


def test_no_two_trainers_and_no_two_starts_share_a_seed(tmp_path):
    def starts(seed, peer, home):
        (tmp_path / home).mkdir()
        return [seed_for_start(seed, peer, tmp_path / home) for _ in range(3)]

    first = starts(7, b"a", "first")
    assert starts(7, b"a", "a copy") == first
    others = starts(7, b"b", "other peer") + starts(8, b"a", "other seed") + starts(None, b"a", "no seed")
    assert len({*first, *others}) == 12
