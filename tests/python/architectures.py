"""Tiny random transformers models of architectures that have no built-in family."""

import copy

import torch
import transformers

VOCAB, POSITIONS, IMAGE_SIZE = 272, 64, 32
TOKENS = dict(vocab_size=VOCAB, bos_token_id=1, eos_token_id=2, pad_token_id=0)
# Six heads divide unevenly among four and five tensor ranks.
LAYERS = dict(hidden_size=48, num_hidden_layers=2, num_attention_heads=6)
SHAPE = TOKENS | LAYERS | dict(max_position_embeddings=POSITIONS)
WIDE = SHAPE | dict(intermediate_size=80)
GROUPED = WIDE | dict(num_key_value_heads=2)
EXPERTS = GROUPED | dict(num_experts_per_tok=2)
IMAGES = dict(image_size=IMAGE_SIZE, num_labels=10)
PATCHES = IMAGES | LAYERS | dict(patch_size=8, intermediate_size=80)

ARCHITECTURES = {
    "gpt_neox": ("GPTNeoXForCausalLM", WIDE | dict(rotary_pct=0.5)),
    "falcon": ("FalconForCausalLM", SHAPE | dict(new_decoder_architecture=True, num_kv_heads=2)),
    "bloom": ("BloomForCausalLM", TOKENS | LAYERS),
    "olmo2": ("Olmo2ForCausalLM", GROUPED),
    "starcoder2": ("Starcoder2ForCausalLM", GROUPED | dict(sliding_window=9)),
    "distilbert": ("DistilBertForSequenceClassification", SHAPE | dict(hidden_dim=80, num_labels=3)),
    "vit": ("ViTForImageClassification", PATCHES),
    "falcon-multi-query": ("FalconForCausalLM", SHAPE),
    "falcon-alibi": (
        "FalconForCausalLM",
        SHAPE | dict(alibi=True, multi_query=False, parallel_attn=False, bias=True),
    ),
    "gpt_neox-classifier": ("GPTNeoXForSequenceClassification", WIDE | dict(num_labels=3)),
    "distilbert-masked": ("DistilBertForMaskedLM", SHAPE | dict(hidden_dim=80)),
    "gptj": ("GPTJForCausalLM", SHAPE | dict(rotary_dim=4)),
    "codegen": ("CodeGenForCausalLM", SHAPE | dict(hidden_size=64, num_attention_heads=8, rotary_dim=4)),
    "phi": ("PhiForCausalLM", WIDE),
    "stablelm": ("StableLmForCausalLM", GROUPED | dict(partial_rotary_factor=0.5, use_qkv_bias=True)),
    "cohere": ("CohereForCausalLM", GROUPED),
    "olmo": ("OlmoForCausalLM", GROUPED | dict(clip_qkv=1.5)),
    "mpt": ("MptForCausalLM", TOKENS | LAYERS | dict(max_seq_len=POSITIONS)),
    "gpt_bigcode": ("GPTBigCodeForCausalLM", SHAPE),
    "gemma": ("GemmaForCausalLM", GROUPED | dict(head_dim=10)),
    "vaultgemma": (
        "VaultGemmaForCausalLM",
        GROUPED | dict(head_dim=10, query_pre_attn_scalar=7, sliding_window=9, attn_logit_softcapping=0.7),
    ),
    "glm": ("GlmForCausalLM", GROUPED | dict(head_dim=8)),
    "nemotron": ("NemotronForCausalLM", GROUPED),
    "persimmon": ("PersimmonForCausalLM", WIDE),
    "xglm": ("XGLMForCausalLM", SHAPE | dict(ffn_dim=80)),
    "biogpt": ("BioGptForCausalLM", WIDE),
    "smollm3": ("SmolLM3ForCausalLM", GROUPED | dict(no_rope_layer_interval=2)),
    "helium": ("HeliumForCausalLM", GROUPED | dict(head_dim=8)),
    "exaone4": ("Exaone4ForCausalLM", GROUPED | dict(sliding_window=9, sliding_window_pattern=2)),
    "ernie4_5": ("Ernie4_5ForCausalLM", GROUPED | dict(head_dim=8)),
    "arcee": (
        "ArceeForCausalLM",
        GROUPED | dict(rope_parameters=dict(rope_type="dynamic", rope_theta=500.0, factor=2.0)),
    ),
    "mamba": ("MambaForCausalLM", TOKENS | dict(hidden_size=48, num_hidden_layers=2, state_size=4)),
    "mixtral": ("MixtralForCausalLM", EXPERTS | dict(num_local_experts=4)),
    "gpt_oss": ("GptOssForCausalLM", EXPERTS | dict(num_local_experts=4, head_dim=8, sliding_window=9)),
    "electra": ("ElectraForMaskedLM", WIDE | dict(embedding_size=20)),
    "albert": ("AlbertForMaskedLM", WIDE | dict(embedding_size=20)),
    "mpnet": ("MPNetForMaskedLM", WIDE | dict(pad_token_id=1)),
    "modernbert": (
        "ModernBertForMaskedLM",
        WIDE | dict(local_attention=8, global_attn_every_n_layers=2, cls_token_id=1, sep_token_id=2),
    ),
    "deberta_v2": (
        "DebertaV2ForSequenceClassification",
        WIDE
        | dict(relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"])
        | dict(pooler_hidden_size=48, num_labels=3),
    ),
    "deit": ("DeiTForImageClassification", PATCHES),
    "dinov2": ("Dinov2ForImageClassification", IMAGES | LAYERS | dict(patch_size=8)),
    "swin": (
        "SwinForImageClassification",
        IMAGES | dict(embed_dim=12, depths=[2, 2], num_heads=[2, 4], window_size=4),
    ),
    "convnext": (
        "ConvNextForImageClassification",
        IMAGES | dict(num_stages=2, hidden_sizes=[12, 24], depths=[2, 2]),
    ),
    "resnet": (
        "ResNetForImageClassification",
        IMAGES | dict(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 2]),
    ),
}


def is_rate(key, value):
    return "drop" in key and "layerdrop" not in key and type(value) in (int, float)


def make_model(name, dropout=0.0, **keys):
    """Every dropout has that rate, and `keys` replace those of its config. No bias is zero, nor norm one."""
    class_name, settings = ARCHITECTURES[name]
    model_class = getattr(transformers, class_name)
    defaults = model_class.config_class().to_dict()
    rates = {key: float(dropout) for key, value in defaults.items() if is_rate(key, value)}
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(settings | rates | keys)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def save_model(name, folder, dropout=0.0, **keys):
    make_model(name, dropout, **keys).save_pretrained(folder)
    return folder
