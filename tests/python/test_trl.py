"""TRL's trainers under `offplan auto`, with dynamic padding, evaluation and rotated checkpoints."""

import os
import random
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from harness import MIB
from offplan._session.session import Session

pytestmark = pytest.mark.frameworks

TEXT = "".join(topics[name] for name in sorted(topics))
STEPS, SETTLED = 40, 20


@pytest.fixture(scope="module", autouse=True)
def libraries():
    """Imported once instead of in every run."""
    from transformers import ByT5Tokenizer, LlamaForCausalLM  # noqa: F401
    from trl import DPOTrainer, SFTTrainer  # noqa: F401


def rows(count, columns, seed):
    from datasets import Dataset

    draw = random.Random(seed)

    def piece():
        start = draw.randrange(len(TEXT) - 1000)
        return TEXT[start : start + draw.randint(10, 150 // len(columns))]

    return Dataset.from_list([{column: piece() for column in columns} for _ in range(count)])


def training(method, folder):
    def script(see):
        import trl
        from transformers import ByT5Tokenizer, LlamaConfig, LlamaForCausalLM, TrainerCallback

        class Listener(TrainerCallback):
            def on_step_end(self, _settings, state, *_, **__):
                if state.global_step == SETTLED and Session.current:
                    see.notes["early"] = Session.current.stats()["steps_off_plan"]

        folder.mkdir()
        os.chdir(folder)
        shape = LlamaConfig(vocab_size=384, hidden_size=128, intermediate_size=512, num_hidden_layers=2)
        shape.num_attention_heads = shape.num_key_value_heads = 4
        shape.head_dim = 32
        LlamaForCausalLM(shape).save_pretrained("base")
        settings = getattr(trl, f"{method}Config")(
            "out",
            max_steps=STEPS,
            per_device_train_batch_size=2,
            per_device_eval_batch_size=2,
            eval_strategy="steps",
            eval_steps=6,
            save_steps=10,
            save_total_limit=2,
            logging_steps=1,
            bf16=False,
            use_cpu=True,
            disable_tqdm=True,
            report_to="none",
        )
        columns = ["text"] if method == "SFT" else ["prompt", "chosen", "rejected"]
        data = {"train_dataset": rows(2 * STEPS, columns, 0), "eval_dataset": rows(8, columns, 1)}
        trainer = getattr(trl, f"{method}Trainer")(
            "base", args=settings, processing_class=ByT5Tokenizer(), callbacks=[Listener()], **data
        )
        trainer.train()
        see([(entry.get("loss"), entry.get("eval_loss")) for entry in trainer.state.log_history], trainer.model)
        files = sorted(path for path in Path("out").rglob("*") if path.is_file())
        see([(str(path), path.read_bytes() if path.suffix == ".safetensors" else None) for path in files])

    return script


@pytest.mark.parametrize("method", ["SFT", "DPO"])
def test_steps_stay_on_plans_within_the_limit(stages, method):
    plain = stages.execute(training(method, stages.folder / "plain"))
    run = stages.auto(training(method, stages.folder / "auto"))
    assert run.seen == plain.seen
    assert run.stats["steps"] == STEPS
    assert run.stats["steps_off_plan"] - run.notes["early"] <= 0.05 * (STEPS - SETTLED), run.messages
    assert run.peak <= run.stats["limit_bytes"], run.messages
    assert run.stats["fetched_bytes"]["state"] > MIB
