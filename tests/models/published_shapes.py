"""The shapes of the published models that presets are named after."""

SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
)
TIED = dict(tie_word_embeddings=True)
GRANITE = TIED | dict(vocab_size=49159)
GRANITE_MOE = TIED | dict(vocab_size=49152)
SMALL_GEMMA_3 = dict(vocab_size=262144)

# Each has its `model_type`, those sizes, and any other keys that change its number of weights.
PUBLISHED = {
    "qwen3-0.6b": ("qwen3", (28, 1024, 16, 8, 3072), TIED),
    "qwen3-1.7b": ("qwen3", (28, 2048, 16, 8, 6144), TIED),
    "qwen3-4b": ("qwen3", (36, 2560, 32, 8, 9728), TIED),
    "qwen3-8b": ("qwen3", (36, 4096, 32, 8, 12288), {}),
    "qwen3-14b": ("qwen3", (40, 5120, 40, 8, 17408), {}),
    "qwen3-32b": ("qwen3", (64, 5120, 64, 8, 25600), {}),
    "gemma-2-2b": ("gemma2", (26, 2304, 8, 4, 9216), {}),
    "gemma-2-9b": ("gemma2", (42, 3584, 16, 8, 14336), {}),
    "gemma-2-27b": ("gemma2", (46, 4608, 32, 16, 36864), dict(head_dim=128)),
    "gemma-3-270m": ("gemma3_text", (18, 640, 4, 1, 2048), SMALL_GEMMA_3),
    "gemma-3-1b": ("gemma3_text", (26, 1152, 4, 1, 6912), SMALL_GEMMA_3),
    "gemma-3-4b": ("gemma3_text", (34, 2560, 8, 4, 10240), {}),
    "gemma-3-12b": ("gemma3_text", (48, 3840, 16, 8, 15360), {}),
    "gemma-3-27b": ("gemma3_text", (62, 5376, 32, 16, 21504), dict(head_dim=128)),
    "phi-3-mini": ("phi3", (32, 3072, 32, 32, 8192), {}),
    "phi-3-medium": ("phi3", (40, 5120, 40, 10, 17920), {}),
    "phi-4": ("phi3", (40, 5120, 40, 10, 17920), dict(vocab_size=100352)),
    "phi-4-mini": ("phi3", (32, 3072, 24, 8, 8192), TIED | dict(vocab_size=200064)),
    "granite-3.3-2b": ("granite", (40, 2048, 32, 8, 8192), GRANITE),
    "granite-3.3-8b": ("granite", (40, 4096, 32, 8, 12800), GRANITE),
    "mixtral-8x7b": ("mixtral", (32, 4096, 32, 8, 14336), {}),
    "mixtral-8x22b": ("mixtral", (56, 6144, 48, 8, 16384), {}),
    "qwen3-30b-a3b": ("qwen3_moe", (48, 2048, 32, 4, 6144), dict(head_dim=128)),
    "qwen3-235b-a22b": (
        "qwen3_moe",
        (94, 4096, 64, 4, 12288),
        dict(head_dim=128, moe_intermediate_size=1536),
    ),
    "granite-3.1-1b-a400m": ("granitemoe", (24, 1024, 16, 8, 512), GRANITE_MOE | dict(num_local_experts=32)),
    "granite-3.1-3b-a800m": ("granitemoe", (32, 1536, 24, 8, 512), GRANITE_MOE | dict(num_local_experts=40)),
}
