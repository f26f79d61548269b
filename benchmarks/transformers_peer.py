"""The other side of the GPU's benchmarks of LoRA and of experts: a transformers model, with fused AdamW."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers

Table = Mapping[str, Any]


def with_adapters(base: Any, lora: Table) -> Any:
    import peft  # Only this workload needs it.

    config = peft.LoraConfig(r=lora["rank"], lora_alpha=lora["alpha"], target_modules=lora["targets"])
    return peft.get_peft_model(base, config)


class Trainer:
    """All weights but adapters are in the narrow type. It halves its micro-batch until a step fits."""

    def __init__(self, job: Table, device: torch.device, narrow: torch.dtype) -> None:
        self.sizes, self.device, self.narrow = job["model"], device, narrow
        self.batch = self.micro_batch = job["train"]["batch"]
        names = {"experts": "num_local_experts", "active_experts": "num_experts_per_tok"}
        config = transformers.AutoConfig.for_model(
            self.sizes["family"],
            num_hidden_layers=self.sizes["layers"],
            hidden_size=self.sizes["hidden"],
            num_attention_heads=self.sizes["heads"],
            num_key_value_heads=self.sizes["kv_heads"],
            intermediate_size=self.sizes["mlp"],
            vocab_size=self.sizes["vocab"],
            use_cache=False,
            **{theirs: self.sizes[ours] for ours, theirs in names.items() if ours in self.sizes},
        )
        with device:
            base = transformers.AutoModelForCausalLM.from_config(config, dtype=narrow)
        self.model = (with_adapters(base, job["lora"]) if "lora" in job else base).train()
        self.trained = [weight for weight in self.model.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.trained, lr=job["optimizer"]["lr"], fused=True)
        self.scaler = torch.GradScaler(device.type, enabled=narrow == torch.float16)

    def accumulate(self) -> None:
        for first in range(0, self.batch, self.micro_batch):
            samples = min(self.micro_batch, self.batch - first)
            ids = torch.randint(self.sizes["vocab"], (samples, self.sizes["sequence"]), device=self.device)
            with torch.autocast(self.device.type, self.narrow):
                loss = self.model(input_ids=ids, labels=ids).loss * (samples / self.batch)
            self.scaler.scale(loss).backward()

    def step(self) -> None:
        while True:
            self.optimizer.zero_grad()
            try:
                self.accumulate()
                break
            except torch.OutOfMemoryError:
                if self.micro_batch == 1:
                    raise
                self.micro_batch //= 2
        self.scaler.unscale_(self.optimizer)
        torch.nn.utils.clip_grad_norm_(self.trained, 1.0)
        self.scaler.step(self.optimizer)
        self.scaler.update()
