"""The other side of the GPU's LoRA benchmark: transformers' Llama with PEFT's adapters, and fused AdamW."""

from collections.abc import Mapping
from typing import Any

import peft
import torch
import transformers

Table = Mapping[str, Any]


class Trainer:
    """The base weights are in the narrow type. It halves its micro-batch until a step fits."""

    def __init__(self, job: Table, device: torch.device, narrow: torch.dtype) -> None:
        self.sizes, self.device, self.narrow = job["model"], device, narrow
        self.batch = self.micro_batch = job["train"]["batch"]
        config = transformers.AutoConfig.for_model(
            "llama",
            num_hidden_layers=self.sizes["layers"],
            hidden_size=self.sizes["hidden"],
            num_attention_heads=self.sizes["heads"],
            num_key_value_heads=self.sizes["kv_heads"],
            intermediate_size=self.sizes["mlp"],
            vocab_size=self.sizes["vocab"],
            use_cache=False,
        )
        with device:
            base = transformers.AutoModelForCausalLM.from_config(config, dtype=narrow)
        lora = job["lora"]
        adapters = peft.LoraConfig(r=lora["rank"], lora_alpha=lora["alpha"], target_modules=lora["targets"])
        self.model = peft.get_peft_model(base, adapters).train()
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
