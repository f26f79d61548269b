"""The peak resident memory of `python -m braid import`, on a model of Llama 3 8B's shape in bf16.

The source is one sparse file of zeros. The result takes 16 GB of disk, until the run ends.
Exits 1 if the peak, which counts mapped pages of files too, reaches 6 GiB.
"""

import argparse
import json
import math
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PACKAGE_PATH = Path(__file__).resolve().parent.parent / "python"
GIBIBYTE = 2**30
LIMIT = 6 * GIBIBYTE
VOCAB, HIDDEN, MLP, HEADS, KV_HEADS = 128256, 4096, 14336, 32, 8


def shapes_of(layers: int) -> dict[str, list[int]]:
    keys = HIDDEN * KV_HEADS // HEADS
    layer = {
        "input_layernorm": [HIDDEN],
        "self_attn.q_proj": [HIDDEN, HIDDEN],
        "self_attn.k_proj": [keys, HIDDEN],
        "self_attn.v_proj": [keys, HIDDEN],
        "self_attn.o_proj": [HIDDEN, HIDDEN],
        "post_attention_layernorm": [HIDDEN],
        "mlp.gate_proj": [MLP, HIDDEN],
        "mlp.up_proj": [MLP, HIDDEN],
        "mlp.down_proj": [HIDDEN, MLP],
    }
    shapes = {"model.embed_tokens": [VOCAB, HIDDEN], "model.norm": [HIDDEN], "lm_head": [VOCAB, HIDDEN]}
    shapes |= {f"model.layers.{index}.{name}": layer[name] for index in range(layers) for name in layer}
    return {f"{name}.weight": shape for name, shape in shapes.items()}


def write_model(folder: Path, layers: int) -> int:
    """Returns the number of parameters."""
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": VOCAB,
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": layers,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 8192,
        "dtype": "bfloat16",
    }
    (folder / "config.json").write_text(json.dumps(config))
    entries, end = {}, 0
    for name, shape in shapes_of(layers).items():
        start, end = end, end + 2 * math.prod(shape)
        entries[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
    header = json.dumps(entries).encode()
    with (folder / "model.safetensors").open("wb") as file:
        file.write(len(header).to_bytes(8, "little") + header)
        file.truncate(8 + len(header) + end)
    return end // 2


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--dir", help="where to put the temporary files; it must be a disk, and not tmpfs")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory(dir=arguments.dir) as folder:
        parameters = write_model(Path(folder), arguments.layers)
        command = [sys.executable, "-m", "braid", "import", folder, f"{folder}/imported"]
        start = time.monotonic()
        subprocess.run(command, check=True, env=os.environ | {"PYTHONPATH": str(PACKAGE_PATH)})
        seconds = time.monotonic() - start
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024
    print(f"{parameters / 1e9:.2f} billion parameters, {seconds:.0f} s, peak {peak / GIBIBYTE:.2f} GiB")
    sys.exit(0 if peak < LIMIT else 1)


if __name__ == "__main__":
    main()
