"""Scripts with no backward pass, and training scripts that begin like them."""

import contextlib
import json
import shutil
import subprocess
import sys
import tempfile
import threading

import offplan
import pytest
import torch
from harness import DEVICE, MIB, Stages, assert_on_plan, digest, execute, placed
from inferring import Decoder, Pipeline, Stack, Tagger, generate
from models import Net, batch, train
from offplan import _native
from offplan._memory import devices

pytestmark = pytest.mark.any_device

MODEL = "distilbert/distilgpt2"


def prompts(*requests, mode=torch.no_grad, **options):
    """A script that generates so many tokens from prompts of such lengths."""

    def script(see):
        model = Decoder()
        with mode():
            for length, count in requests:
                generate(see, model, length, count, **options)

    return script


def pictures(*requests):
    def script(see):
        pipeline = Pipeline()
        with torch.inference_mode():
            for options in requests:
                pipeline(see, **options)

    return script


def recorded(script):
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        stages = Stages(folder)
        messages = stages.record(script).messages
        assert stages.profile.exists(), messages
        yield stages


@pytest.fixture(scope="module")
def decoder():
    yield from recorded(prompts((8, 5)))


@pytest.fixture(scope="module")
def pipeline():
    yield from recorded(pictures({}))


def weight_bytes(stages):
    return stages.query("SELECT sum(size_bytes) FROM buffers")[0][0]


def exact(stages, script, share=0.4):
    """Runs the script under a plan, and checks what holds however it departs from the recording."""
    stages.generate(stages.between(share))
    run, plain = stages.run(script), execute(script)
    assert run.seen == plain.seen and plain.seen
    assert run.peak <= run.stats["limit_bytes"], run.messages
    assert 0 < run.stats["stored_bytes"]["parameter"] <= weight_bytes(stages), "a weight was written back"
    return run


def test_generation_is_one_cycle_of_any_length(decoder):
    assert decoder.query("SELECT count(*), count(DISTINCT tick) FROM calls") == [(5, 1)]
    run = exact(decoder, prompts((8, 6), (3, 1), (5, 9), mode=torch.inference_mode))
    plan = json.loads(decoder.plan.read_text())
    assert_on_plan(run)
    assert (run.stats["steps"], run.stats["jumps"]) == (16, 0)
    assert {action for tick in plan["ticks"] for action, _ in tick.get("actions", ())} == {"release", "fetch", "wait"}
    assert run.stats["fetched_bytes"]["parameter"] < 16 * 0.9 * weight_bytes(decoder), "nothing was kept"
    assert run.stats["unplanned_fetches"] <= 2


def test_a_weight_that_is_used_outside_its_module_is_found(decoder):
    assert decoder.query("SELECT count(*) FROM uses JOIN buffers ON id = buffer WHERE name = 'embed.weight'") == [(2,)]


def test_a_cache_that_outgrows_the_plan_takes_the_room_of_weights(decoder):
    run = exact(decoder, prompts((8, 24), batch=64), share=1.0)
    assert run.stats["buffers_shed"] > 0
    assert run.messages.count("needs more memory") == 1


def test_skipped_layers_are_jumps(decoder):
    run = exact(decoder, prompts((8, 6), skip=lambda index: (index, 3) if index % 2 else ()))
    assert run.stats["jumps"] >= 3 and run.stats["steps_off_plan"] == 0


def test_no_grad_is_not_needed(stages, decoder):
    script = prompts((8, 5), mode=contextlib.nullcontext)
    stages.record(script)
    ticks = "SELECT kind, label FROM ticks"
    assert stages.query(ticks) == decoder.query(ticks)
    assert exact(stages, script).stats["jumps"] == 0


def test_generation_on_another_thread(decoder):
    def script(see):
        thread = threading.Thread(target=torch.no_grad()(generate), args=(see, Decoder(), 8, 4))
        thread.start()
        thread.join()

    assert exact(decoder, script).stats["steps"] == 4


def test_a_pipeline_has_a_cycle_for_each_loop(pipeline):
    run = exact(pipeline, pictures({}, {}, {}))
    plan = json.loads(pipeline.plan.read_text())
    cycles = [(plan["ticks"][cycle["first"]]["label"], cycle["count"] + 2) for cycle in plan["cycles"]]
    assert cycles == [("Stack#2", 6), ("Stack#3", 5)]
    assert_on_plan(run)
    assert (run.stats["steps"], run.stats["jumps"]) == (3, 0)
    files = [pipeline.plan, pipeline.profile]
    subprocess.run(["offplan", "check", *files], check=True, capture_output=True)
    subprocess.run(
        ["offplan", "report", *files, "--stats", pipeline.folder / "stats.json", "--points", "2"], check=True
    )


def test_a_pipeline_finds_its_place_again(pipeline):
    first = {"encode": False, "rounds": 9}  # Its models are not even first called in the recorded order.
    run = exact(pipeline, pictures(first, {"rounds": 2, "refinements": 0}, {"rounds": 4}, {"rounds": 4}))
    assert_on_plan(run)
    assert run.stats["steps"] == 4 and run.stats["jumps"] >= 3


def test_an_unknown_model_is_served_on_demand(decoder):
    def script(see):
        model, other = Decoder(), Stack(1)
        with torch.no_grad():
            generate(see, model, 8, 2)
            see(other(torch.ones(4, 384, device=DEVICE)))
            generate(see, model, 8, 3)

    decoder.generate(decoder.between(0.4))
    run = decoder.run(script)
    assert run.seen == execute(script).seen
    assert run.stats["steps_off_plan"] == 1 and run.messages.count("departs from the recording") == 1


@pytest.mark.parametrize("entry", ["part", "wrapper"])
def test_a_model_may_first_be_reached_through_a_part_or_a_wrapper(decoder, entry):
    @torch.no_grad()
    def script(see):
        model = Decoder()
        see(model.embed(batch(0, 8)) if entry == "part" else Tagger(model)(batch(0, 8)[None]))
        generate(see, model, 8, 4)

    run = exact(decoder, script)
    assert run.stats["steps_off_plan"] <= 2 and run.stats["unplanned_fetches"] < 18


def test_threads_may_call_the_model_at_once(decoder):
    def script(see):
        model, results = Decoder(), [[] for _ in range(3)]
        threads = [threading.Thread(target=torch.no_grad()(generate), args=(r.append, model, 8, 6)) for r in results]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        see(results)

    decoder.generate("min")
    assert decoder.run(script).seen == execute(script).seen


@pytest.mark.cpu_only  # The mock has no cuDNN, whose kernel would ask.
def test_a_kernel_that_asks_to_write_leaves_a_cast_weight_as_it_was(stages):
    @torch.no_grad()
    def script(see):
        models = [torch.nn.LSTM(384, 384) for _ in range(2)]
        before = digest(models)
        for model in models * 3:
            model(torch.ones(2, 1, 384))
        assert digest(models) == before

    stages.record(script)
    stages.generate("min", "--set", "cast=bfloat16")
    assert "weight_hh_l0:bfloat16" in stages.plan.read_text()
    stages.run(script)


def test_a_plan_for_another_model_is_refused(decoder):
    decoder.generate()
    run = decoder.run(lambda see: generate(see, Decoder(layers=2), 8, 2), fails=True)
    assert "the plan is for another model" in run.error and not run.seen


@pytest.mark.cpu_only
@pytest.mark.parametrize("has_gpu", [False, True])
def test_a_plan_for_a_gpu_says_that_it_goes_unused(decoder, monkeypatch, has_gpu):
    def script(see):
        generate(see, Decoder(layers=2), 8, 2)
        print("generated", file=sys.stderr)

    decoder.generate()
    figures = _native.read_plan(bytes(decoder.plan))[1:]
    monkeypatch.setattr(_native, "read_plan", lambda _: ("cuda", *figures))
    monkeypatch.setattr(devices, "gpu_may_be_used", lambda: has_gpu)
    lines = decoder.run(script).messages.splitlines()
    assert len(lines) == 2
    assert "the plan is for the cuda device, and the model is on cpu" in lines[-1 if has_gpu else 0]


def test_training_under_a_plan_for_inference_is_exact(decoder):
    def script(see):
        model = Decoder()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(2):
            with torch.no_grad():
                generate(see, model, 8, 2)
            model(batch(0, 8)[None], [[] for _ in model.layers]).sum().backward()
            optimizer.step()
        see(model)

    decoder.generate(decoder.between(0.4))
    run = decoder.run(script)
    assert run.seen == execute(script).seen
    assert "it trains, and the plan is for inference" in run.messages


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_cast_weights_are_rounded_in_calls_and_nowhere_else(decoder, dtype):
    figures = decoder.generate(decoder.between(0.4), "--set", f"cast={dtype}")
    buffers = json.loads(decoder.plan.read_text())["buffers"]
    cast = {buffers[buffer["cast"]["of"]]["name"] for buffer in buffers if "cast" in buffer}
    plan = shutil.copy(decoder.plan, decoder.folder / "cast.plan")

    def rounded(model):
        copy = Decoder()
        for name, weight in model.named_parameters():
            copy.get_parameter(name).copy_(weight.to(getattr(torch, dtype)) if name in cast else weight)
        return copy

    @torch.no_grad()
    def script(see, planned=True):
        runtime = offplan.load(plan, spill_dir=decoder.folder) if planned else None
        model = Decoder()
        for _ in range(2):
            generate(see, model if planned else rounded(model), 8, 3)
            see(model)
            for weight in model.parameters():
                weight.data.mul_(1.5)
        if planned:
            see.notes.update(runtime.stats())
            runtime.close()
        see(model)

    run = execute(script)
    assert cast and run.seen == execute(lambda see: script(see, planned=False)).seen
    assert run.seen[0] != execute(prompts((8, 1))).seen[0]
    assert run.notes["steps_off_plan"] == 0 and figures["predicted_peak_bytes"] <= figures["limit_bytes"]


def test_training_that_begins_with_a_long_evaluation_is_recorded_as_training(stages):
    def script(see):
        model = Net()
        with torch.no_grad():
            for step in range(40):
                see(model(batch(step)))
        train(see, model)

    run = stages.compare(script, timed_steps=1)
    assert stages.query("SELECT count(*) FROM calls") == [(0,)]
    assert stages.query("SELECT count(*) FROM ticks WHERE kind = 'update'") > [(0,)]
    assert_on_plan(run)
    assert "--calls" in run.notes["recording"]


@pytest.mark.cpu_only
def test_a_script_that_fails_in_its_evaluation_gives_no_profile(tmp_path):
    code = "import torch; torch.nn.Linear(256, 256)(torch.ones(256)); raise SystemExit(3)"
    done = subprocess.run(["offprof", "record", "--", sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.returncode == 1 and b"failed with exit status 3" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_recording_can_stop_an_endless_script(stages):
    settings = {"mode": "record", "output": str(stages.profile), "steps": 3, "command": "test", "calls": 4}
    run = execute(prompts((8, 10**9)), {**settings, "spill_dir": str(stages.folder)})
    assert len(run.seen) == 4 and stages.query("SELECT count(*) FROM calls") == [(4,)]


@pytest.mark.frameworks
def test_generate_with_a_pretrained_model(stages):
    from transformers import AutoTokenizer, GPT2LMHeadModel

    def texts(*requests):
        def script(see):
            tokenizer, model = AutoTokenizer.from_pretrained(MODEL), placed(GPT2LMHeadModel.from_pretrained(MODEL))
            for prompt, count in requests:
                options = {"max_new_tokens": count, "output_logits": True, "return_dict_in_generate": True}
                result = model.generate(**placed(tokenizer(prompt, return_tensors="pt")), do_sample=True, **options)
                see(tokenizer.decode(result.sequences[0]), result.logits)

        return script

    execute(lambda _: (GPT2LMHeadModel.from_pretrained(MODEL), AutoTokenizer.from_pretrained(MODEL)))  # Downloads it.
    stages.record(texts(("The river was wide, and", 3)))
    run = exact(stages, texts(("The river was wide, and", 3), ("A map", 8)), share=0.5)
    assert run.stats["jumps"] == run.stats["releases_refused"] == 0
    # The libraries may take more workspace for the new prompt's shapes, at the expense of weights.
    assert run.stats["steps_off_plan"] == 0 or "needs more memory" in run.messages
    assert not run.stats["left_in_place_bytes"]
    assert run.stats["limit_bytes"] < stages.generate("100%")["limit_bytes"] - 60 * MIB
