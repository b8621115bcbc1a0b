"""A Hugging Face Llama from safetensors, on a host that can pin only a part of it."""

import pytest
import torch
from harness import MIB, TRANSFERS_ONLY, Stages, assert_on_plan

pytestmark = [pytest.mark.cuda, pytest.mark.any_version, pytest.mark.frameworks]

HOST_LIMIT_BYTES = 4 * MIB


@pytest.fixture(scope="module")
def base(folder):
    """Weights of 27 MiB. The libraries are imported once instead of in every run."""
    import peft  # noqa: F401
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(
        vocab_size=512,
        hidden_size=512,
        intermediate_size=1024,
        num_hidden_layers=5,
        num_attention_heads=8,
        use_cache=False,
    )
    Stages(folder).execute(lambda _: LlamaForCausalLM(config).bfloat16().save_pretrained(folder / "base"))
    return folder / "base"


def compare(stages, base, with_lora):
    def script(see):
        import peft
        from transformers import LlamaForCausalLM

        model = LlamaForCausalLM.from_pretrained(base, dtype=torch.bfloat16, device_map="cuda").train()
        if with_lora:
            model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"]))
        optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], fused=True)
        for _ in range(4):
            tokens = torch.randint(512, (1, 8)).cuda()
            loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            see(loss)
        with torch.no_grad():
            see(model.merge_and_unload() if with_lora else model)

    stages.record(script, steps=1)
    stages.generate("min", *TRANSFERS_ONLY, "--host-limit", str(HOST_LIMIT_BYTES))
    plain, planned = stages.execute(script), stages.run(script)
    assert planned.seen == plain.seen
    assert_on_plan(planned)
    assert 0 < planned.stats["host_bytes"] <= HOST_LIMIT_BYTES
    assert planned.peak <= planned.stats["limit_bytes"]
    return planned.stats


def test_lora_reads_its_base_from_the_checkpoint(stages, base):
    stats = compare(stages, base, with_lora=True)
    assert stats["file_bytes"] > HOST_LIMIT_BYTES > stats["disk_bytes"]


def test_full_training_keeps_the_rest_on_the_disk(stages, base):
    stats = compare(stages, base, with_lora=False)
    assert stats["disk_bytes"] > 2 * 27 * MIB  # More than all the state.
