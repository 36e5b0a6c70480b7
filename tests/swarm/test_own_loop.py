import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import pulse_swarm
from tests.swarm import loops, saboteurs
from tests.swarm.inspection import commits, contributors, folder_digest


@pytest.fixture
def small(cluster):
    cluster.model = cluster.folder / "start.safetensors"
    save_file(dict(loops.network().named_parameters()), cluster.model)
    return cluster


def printed(peer):
    return [json.loads(line) for line in peer.log.splitlines() if line[0] in "[{"]


def plain_diloco(seeds, rounds, inner_steps):
    """DiLoCo in plain torch: FP32 masters behind BF16 models, and Nesterov SGD on the mean change."""
    theta = [p.detach().float() for p in loops.network().parameters()]
    outer = torch.optim.SGD(theta, lr=0.7, momentum=0.9, nesterov=True)
    masters = [[t.clone() for t in theta] for _ in seeds]
    inners = [torch.optim.SGD(own, lr=0.01, momentum=0.5) for own in masters]
    model = loops.network()
    for round in range(rounds):
        for seed, own, inner in zip(seeds, masters, inners, strict=True):
            torch._foreach_copy_(own, theta)
            for step in range(round * inner_steps, (round + 1) * inner_steps):
                for parameter, master in zip(model.parameters(), own, strict=True):
                    parameter.data.copy_(master)
                gradients = torch.autograd.grad(loops.loss_of(model, 1000 * seed + step), model.parameters())
                for master, gradient in zip(own, gradients, strict=True):
                    master.grad = gradient.float()
                inner.param_groups[0]["lr"] = 0.01 * 0.9**step
                inner.step()
        for weight, *trained in zip(theta, *masters, strict=True):
            weight.grad = weight - torch.stack(trained).mean(0)
        outer.step()
    return dict(zip(dict(model.named_parameters()), theta, strict=True))


def test_two_bf16_loops_end_where_plain_diloco_does(small):
    small.init(
        exchange="dense", rounds=4, inner_steps=3, start_trainers=2, slack_seconds=60.0, min_round_seconds=0.0
    )
    small.bootstrap()
    outs = {seed: small.folder / f"out{seed}.safetensors" for seed in (1, 2)}
    peers = [
        small.call(loops.train_in_bf16, small.join, small.folder / f"home{seed}", seed, out)
        for seed, out in outs.items()
    ]
    assert [peer.wait() for peer in peers] == [0, 0], [peer.log for peer in peers]
    (first,), (second,) = map(printed, peers)
    assert first == second == {"round": 4, "steps": 12, "digest": small.status()["digest"]}

    start, result = load_file(small.model), load_file(outs[1])
    for name, expected in plain_diloco((1, 2), 4, 3).items():
        moved = (expected - start[name]).norm()
        assert (result[name].float() - expected.bfloat16()).norm() < 0.05 * moved

    assert "own loop" in small.failure("train", small.join, "--home", small.folder / "stock")
    with pytest.raises(pulse_swarm.PulseError, match="--exchange publish"):
        pulse_swarm.Publisher(loops.network(), small.join, home=small.folder / "publisher")


def test_a_gradient_scaler_works_through_the_wrapper_and_a_moved_module_is_refused(small):
    small.init()
    small.bootstrap()
    peer = small.call(loops.train_with_a_scaler, small.join, small.folder / "home")
    assert peer.wait() == 0, peer.log
    assert printed(peer) == [[0], [pytest.approx(0.5)]]


def test_what_goes_wrong_after_the_last_step_is_raised_once(small):
    small.init(rounds=1)
    small.bootstrap()
    peer = small.call(loops.end_badly, small.join, small.folder / "home")
    assert peer.wait() == 0, peer.log


def test_the_own_loop_example_learns(cluster):
    cluster.model = cluster.folder / "start.safetensors"
    assert cluster.call(loops.example, "own_loop.py", "--save", cluster.model).wait() == 0
    cluster.command("init", cluster.run, "--model", cluster.model, "--rounds", 30)
    bootstrap = cluster.bootstrap()
    peer = cluster.call(
        loops.example, "own_loop.py", "--join", cluster.join, "--home", cluster.folder / "home"
    )
    assert peer.wait() == 0, peer.log
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", peer.log)]
    assert losses[-1] < losses[0] / 2
    assert [len(contributors(commit)) for commit in commits(bootstrap)] == [1] * 30


def test_followers_track_a_publisher_across_restarts_and_pruning(small, tmp_path):
    small.init(exchange="publish", min_round_seconds=0.0)
    bootstrap = small.bootstrap(prepare=[saboteurs.prune_at_once])
    follower = small.add("follow", "follower", "--out", tmp_path / "live")
    first = small.call(loops.publish, small.join, tmp_path / "first", 1, 12)
    assert first.wait() == 0, first.log
    sealed = {round or 12: digest for round, digest in printed(first)}
    assert list(sealed) == list(range(1, 13))
    oldest = bootstrap.home / "payloads" / commits(bootstrap)[0]["entries"][0]["payload"]["id"].hex()
    small.until(lambda: not oldest.exists())

    with pytest.raises(pulse_swarm.PulseError, match="inference peers only"):  # the code, away from owner.key
        pulse_swarm.Publisher(loops.network(), small.join.read_text().strip(), home=tmp_path / "guest")

    # Another machine takes over with unrelated weights, and its first patch cannot be stored.
    second = small.call(
        loops.publish, small.join, tmp_path / "second", 21, 23, prepare=[saboteurs.fail_to_store_once]
    )
    assert second.wait() == 0 and "cannot be stored" in second.log, second.log
    sealed |= {round or 15: digest for round, digest in printed(second)}
    small.until(lambda: follower.round == 15)
    assert {**small.digests(), 0: None}.items() <= {**sealed, 0: None}.items()
    assert pulse_swarm.digest(load_file(tmp_path / "live" / "model.safetensors")).hex() == sealed[15]
    with pytest.raises(pulse_swarm.PulseError, match="Publisher"):
        model = loops.network()
        pulse_swarm.SwarmOptimizer(
            model, torch.optim.SGD(model.parameters()), small.join, home=tmp_path / "o"
        )


def test_a_server_tracks_trls_trainer_bit_for_bit(cluster, tmp_path):
    cluster.init(exchange="publish", min_round_seconds=0.0)
    cluster.bootstrap()
    server = cluster.add("serve", "server")
    flags = ("--model", cluster.model, "--steps", 4, "--lr", 1e-3, "--out", tmp_path / "trained")
    trainer = cluster.call(loops.example, "publish_trl.py", cluster.join, *flags)
    assert trainer.wait() == 0, trainer.log
    last = int(re.search(r"sealed as round (\d+)", trainer.log)[1])
    cluster.until(lambda: server.round == last)
    digests = cluster.digests()
    assert digests[last] == folder_digest(tmp_path / "trained") != folder_digest(cluster.model)
