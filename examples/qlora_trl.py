"""QLoRA: adapters on a base in bitsandbytes' 4 bits, with its 8-bit AdamW, under TRL. Nothing here knows about
offloading.

offplan auto --limit 80% -- python qlora_trl.py
"""

import argparse

import torch
from datasets import Dataset
from peft import LoraConfig
from text import token_windows
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig, set_seed
from trl import SFTConfig, SFTTrainer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output", default="adapters")
for flag, default in {"batch": 2, "length": 128, "rank": 64, "steps": 20}.items():
    parser.add_argument(f"--{flag}", type=int, default=default)
args = parser.parse_args()

set_seed(0)
on_gpu = torch.cuda.is_available()
dtype = torch.bfloat16 if on_gpu else torch.float32
in_4_bits = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype)
model = AutoModelForCausalLM.from_pretrained(args.model, quantization_config=in_4_bits, dtype=dtype)
tokenizer = AutoTokenizer.from_pretrained(args.model)
settings = SFTConfig(
    args.output,
    max_steps=args.steps,
    per_device_train_batch_size=args.batch,
    optim="adamw_8bit",
    bf16=on_gpu,
    use_cpu=not on_gpu,
    logging_steps=1,
    disable_tqdm=True,
    save_strategy="no",
    report_to="none",
)
trainer = SFTTrainer(
    model,
    settings,
    train_dataset=Dataset.from_dict({"input_ids": token_windows(tokenizer, args.length, args.batch * args.steps)}),
    processing_class=tokenizer,
    peft_config=LoraConfig(task_type="CAUSAL_LM", r=args.rank, target_modules="all-linear"),
)
trainer.train()
trainer.save_model()
print("losses", [entry["loss"] for entry in trainer.state.log_history if "loss" in entry])
