"""scripts/check_gpu, on a tiny shape."""

import sys

from scripts.gpu_check.__main__ import main

NOT_NUMERIC = "base58 blake3 cryptography fastapi hivemind msgpack platformdirs psutil pydantic tomlkit"
TINY = (
    "--layers 1 --width 48 --vocabulary 300 --prompts 1 --group 2 --new-tokens 4 --trained-tokens 8 "
    "--block 2048 --blocks 1"
)


def run(arguments):
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main(arguments))


def check(cluster, parts, *prepare):
    """In a fresh process: one that has opened a GPU, or taken a backward pass, cannot fork the parts."""
    (scratch := cluster.folder / "scratch").mkdir()
    peer = cluster.call(
        run, [*TINY.split(), "--scratch", str(scratch), "--only", *parts.split()], prepare=prepare
    )
    code = peer.wait()
    assert not list(scratch.iterdir())
    return code, peer.log


def test_sampling_and_every_arrangement_pass(cluster, with_gpu):
    code, page = check(cluster, "attention sampling device split host disk", *with_gpu)
    assert code == 0 and page.count(": passed") == 6 and page.count("apply a patch") == 4, page
    assert " GB, sm_" in page and "| 2 | " in page


def plant_the_attention_bug():
    """As pytorch issue 191937 describes it: a broadcast key, a mask, and a length of 1 modulo 32."""
    import torch

    attend = torch.nn.functional.scaled_dot_product_attention

    def faulty(query, key, value, attn_mask=None, **options):
        output = attend(query, key, value, attn_mask=attn_mask, **options)
        if not key.stride(1) and attn_mask is not None and query.shape[2] % 32 == 1:
            output[:, :, -1] = 0
        return output

    torch.nn.functional.scaled_dot_product_attention = faulty


def broadcast_keys_as_transformers_does():
    import pulse_swarm.models.loading as loading

    loading.sdpa_attention.repeat_kv = lambda states, copies: states.expand(-1, copies, -1, -1)


def test_the_attention_bug_is_avoided_and_would_be_caught(cluster):
    code, page = check(cluster, "attention --device cpu", plant_the_attention_bug)
    assert code == 0 and "attention: passed" in page, page
    (cluster.folder / "scratch").rmdir()
    code, page = check(
        cluster, "attention --device cpu", plant_the_attention_bug, broadcast_keys_as_transformers_does
    )
    assert code == 1 and "attention gives wrong logits" in page, page


def spoil_a_kernel():
    from pulse_kernels import triton_outer

    triton_outer.checksum = lambda *_: 0


def test_a_wrong_kernel_fails(cluster, with_triton):
    code, page = check(cluster, "kernels", *with_triton, spoil_a_kernel)
    assert code == 1 and "wrong bits from checksum" in page and "kernels: FAILED" in page, page


def keep_only_the_numeric_packages():
    for name in [name for name in sys.modules if name.startswith(("pulse_swarm.", "pulse_peers"))]:
        del sys.modules[name]
    sys.modules.update(dict.fromkeys(NOT_NUMERIC.split()))


def test_kernels_and_steps_need_only_the_numeric_packages(cluster, with_triton):
    code, page = check(cluster, "kernels host", *with_triton, keep_only_the_numeric_packages)
    assert (
        code == 0 and "kernels: passed" in page and "| quantize | " in page and "host: passed in part" in page
    ), page
    assert "the exchange, which needs blake3 and pydantic. The steps passed" in page
