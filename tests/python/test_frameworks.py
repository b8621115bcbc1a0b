"""The examples for the Hugging Face Trainer and Lightning, unedited, on a small pretrained model."""

import hashlib
import runpy
import sys
from pathlib import Path

import pytest
import torch
from harness import MIB, assert_on_plan, assert_within_limit, execute, status_bytes

pytestmark = pytest.mark.frameworks

EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module", autouse=True)
def libraries():
    """Imported once instead of in every run. The download happens in a child, which keeps its threads to itself."""
    import lightning  # noqa: F401
    import peft  # noqa: F401
    from transformers import AutoTokenizer, GPT2LMHeadModel, Trainer  # noqa: F401

    execute(lambda _: (GPT2LMHeadModel.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)))


def example(name, output, *flags):
    def script(see):
        sys.path.insert(0, str(EXAMPLES))
        sys.argv = [name, "--steps", "4", "--batch", "1", "--length", "16", "--output", str(output), *flags]
        variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        if "module" in variables:
            see(variables["module"].losses)
        else:
            see([(entry.get("loss"), entry.get("grad_norm")) for entry in variables["trainer"].state.log_history])
        (weights,) = output.glob("*.safetensors")
        digest = hashlib.sha256()
        with weights.open("rb") as file:
            while chunk := file.read(MIB):
                digest.update(chunk)
        see(digest.hexdigest())

    return script


@pytest.mark.parametrize(
    "flags",
    ["--checkpointing", *(pytest.param(f, marks=pytest.mark.slow) for f in ("", "--lora", "--lora --checkpointing"))],
)
def test_trainer(stages, flags):
    run = stages.compare(example("hf_trainer.py", stages.folder / "model", *flags.split()), 0.1, timed_steps=1)
    assert_on_plan(run)
    assert_within_limit(run, saving=(50 if "lora" in flags else 500) * MIB)
    assert not run.stats["left_in_place_bytes"]


def test_lightning(stages):
    run = stages.compare(example("lightning_module.py", stages.folder / "model"), 0.1, timed_steps=1)
    assert run.stats["steps_off_plan"] == 1  # The validation at the end.
    assert_within_limit(run, saving=500 * MIB)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["mapped", "converted"])
def test_from_pretrained_never_holds_the_whole_model(stages, dtype):
    def script(see):
        from transformers import GPT2LMHeadModel

        before = status_bytes("VmRSS")
        model = GPT2LMHeadModel.from_pretrained(MODEL, dtype=dtype)
        see.notes["growth"] = status_bytes("VmHWM") - before
        sizes = [parameter.nbytes for parameter in model.parameters()]
        see.notes["bound"] = 1.5 * max(sizes) + 0.15 * sum(sizes)  # The largest weight, and its source if converted.
        assert see.notes["bound"] < sum(sizes)
        assert model.lm_head.weight is model.transformer.wte.weight

    notes = stages.record(script).notes
    assert notes["growth"] < notes["bound"]
