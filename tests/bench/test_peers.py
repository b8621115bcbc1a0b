"""Each peer's set-up trains through bench/train.py on the mock GPU. `make test-peers` installs the peers."""

import contextlib
import functools
import io
import json
import math
from typing import Any
from unittest import mock

import compare
import peers
import pytest
import torch
import train
from harness import Outcome, execute
from sizes import SIZES, Size

pytestmark = [pytest.mark.cuda, pytest.mark.peers]


def weights(model: torch.nn.Module) -> dict[str, torch.Tensor]:
    """FSDP2's are distributed tensors, whose one shard is the whole."""
    named = ((name, parameter.detach()) for name, parameter in model.named_parameters())
    return {name: (each.to_local() if hasattr(each, "to_local") else each).cpu().clone() for name, each in named}


def trained(workload: str, *flags: str) -> dict[str, Any]:
    """The script's figures, with the names of the weights that are to be trained and of those that changed."""

    def script(see: Outcome) -> None:
        build, built = train.build, []

        def keep(size: Size, device: str) -> torch.nn.Module:
            model = build(size, device)
            built.extend((model, weights(model)))
            return model

        words = ["train.py", workload, "--device", "cuda", "--steps", "4", "--repeat-batch", *flags]
        printed = io.StringIO()
        with (
            mock.patch("sys.argv", words),
            mock.patch.object(train, "build", keep),
            contextlib.redirect_stdout(printed),
        ):
            train.main()
        model, before = built
        see.notes |= json.loads(printed.getvalue().splitlines()[-1])
        see.notes["to_train"] = {name for name, parameter in model.named_parameters() if parameter.requires_grad}
        see.notes["changed"] = {name for name, after in weights(model).items() if not after.equal(before[name])}

    return execute(script).notes


plainly = functools.cache(trained)


def assert_learns_as_plain(workload: str, *flags: str) -> None:
    figures, plain = trained(workload, *flags), plainly(workload)
    assert all(map(math.isfinite, figures["losses"]))
    assert 0 < figures["needed_bytes"] <= figures["peak_bytes"]
    # A step of 1e-4 is lost on a norm's weight of 1 in bfloat16, so not all that is trained changes.
    assert set() < plain["changed"] <= figures["changed"] <= plain["to_train"]
    falls = [[each["losses"][0] - loss for loss in each["losses"][1:]] for each in (figures, plain)]
    assert figures["losses"][0] == pytest.approx(plain["losses"][0]) and min(falls[0]) > 0
    # Master weights in float32 keep the parts of updates that bfloat16 rounds away.
    keeps_float32 = peers.deepspeed_precision(SIZES[workload]).get("bf16_master_weights_and_grads") is False
    has_master_weights = "deepspeed" in flags and keeps_float32
    assert falls[0] == pytest.approx(falls[1], rel=0.6 if has_master_weights else 0.01)


@pytest.mark.parametrize("workload", ["gpt-tiny", "llama-tiny", "lora-tiny"])
@pytest.mark.parametrize("peer", compare.PEERS)
def test_a_peer_changes_the_weights_and_its_loss_falls_like_the_plain_one(peer: str, workload: str) -> None:
    assert_learns_as_plain(workload, *compare.flags_for(peer))


@pytest.mark.parametrize("capability", ["AVX2", "AVX512"])
def test_deepspeed_takes_a_tied_embedding_that_is_larger_than_its_bucket(
    capability: str, monkeypatch: pytest.MonkeyPatch
) -> None:
    """As the large workloads' is, in both precisions of its state."""
    monkeypatch.setattr(peers, "LARGEST_BUCKET", 20_000)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: capability)
    assert_learns_as_plain("llama-tiny", "--peer", "deepspeed", "--checkpoint")
