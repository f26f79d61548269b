"""Small random models of each family, and a job to compare with transformers."""

import copy
import json
import shutil

import pytest
import torch
import transformers
from hub import ONE_RANK, assert_close, export, first_samples, load, loss_of

SHAPE = dict(vocab_size=272, hidden_size=48, num_hidden_layers=2, num_attention_heads=6)
WIDE = SHAPE | dict(intermediate_size=70)
GROUPED = WIDE | dict(num_key_value_heads=2)
LLAMA_3 = dict(
    rope_type="llama3",
    rope_theta=50.0,
    factor=8.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=32,
)
YARN = dict(rope_type="yarn", rope_theta=50.0, factor=8.0, original_max_position_embeddings=32)
# For heads of which four pairs turn.
LONGROPE = dict(rope_type="longrope", short_factor=[1.0, 1.1, 1.3, 2.0], long_factor=[1.2, 3.0, 9.0, 30.0])
GEMMA = GROUPED | dict(head_dim=10, query_pre_attn_scalar=7, sliding_window=9, pad_token_id=101)
GEMMA_3 = GEMMA | dict(
    num_hidden_layers=4,
    layer_types=["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
    rope_parameters=dict(
        full_attention=dict(rope_type="linear", rope_theta=500.0, factor=8.0),
        sliding_attention=dict(rope_type="default", rope_theta=30.0),
    ),
)
GRANITE = GROUPED | dict(
    attention_multiplier=0.6, embedding_multiplier=3.0, residual_multiplier=0.4, logits_scaling=0.7
)
# Braid's load-balancing loss is not transformers', so test_experts.py has it.
EXPERTS = dict(num_local_experts=5, num_experts_per_tok=2, router_aux_loss_coef=0.0)
T5 = dict(vocab_size=272, d_model=48, d_kv=5, d_ff=70, num_layers=2, num_decoder_layers=3, num_heads=6)
SMALL = {
    "gpt2": ("GPT2LMHeadModel", SHAPE | dict(bos_token_id=0, eos_token_id=0)),
    "gpt_neo": (
        "GPTNeoForCausalLM",
        SHAPE
        | dict(attention_types=[[["global", "local"], 1]], window_size=9, bos_token_id=0, eos_token_id=0),
    ),
    "opt": ("OPTForCausalLM", SHAPE | dict(ffn_dim=70)),
    "opt-350m": (
        "OPTForCausalLM",
        SHAPE | dict(ffn_dim=70, word_embed_proj_dim=20, do_layer_norm_before=False),
    ),
    "llama-3.1": ("LlamaForCausalLM", GROUPED | dict(rope_parameters=LLAMA_3, pad_token_id=101)),
    "qwen2": (
        "Qwen2ForCausalLM",
        GROUPED
        | dict(
            tie_word_embeddings=True, rope_parameters=dict(rope_type="linear", rope_theta=500.0, factor=2.0)
        ),
    ),
    "mistral": ("MistralForCausalLM", GROUPED | dict(sliding_window=9, head_dim=10)),
    "qwen3": (
        "Qwen3ForCausalLM",
        GROUPED | dict(head_dim=10, rope_parameters=YARN, max_position_embeddings=256),
    ),
    # The caps are low enough to flatten these small scores and logits.
    "gemma2": ("Gemma2ForCausalLM", GEMMA | dict(attn_logit_softcapping=0.7, final_logit_softcapping=1.5)),
    "gemma3": ("Gemma3ForCausalLM", GEMMA_3),
    "phi3": (
        "Phi3ForCausalLM",
        GROUPED
        | dict(
            hidden_size=96, sliding_window=9, pad_token_id=101, eos_token_id=0, max_position_embeddings=256
        )
        | dict(
            rope_parameters=LONGROPE | dict(partial_rotary_factor=0.5), original_max_position_embeddings=32
        ),
    ),
    "granite": ("GraniteForCausalLM", GRANITE),
    "mixtral": ("MixtralForCausalLM", GROUPED | EXPERTS | dict(sliding_window=9)),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        GROUPED
        | dict(head_dim=10, num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3])
        | dict(num_experts=7, num_experts_per_tok=3, moe_intermediate_size=19, router_aux_loss_coef=0.0),
    ),
    "granitemoe": ("GraniteMoeForCausalLM", GRANITE | EXPERTS | dict(tie_word_embeddings=True)),
    "bert-untied": ("BertForMaskedLM", WIDE | dict(tie_word_embeddings=False)),
    "roberta": ("RobertaForMaskedLM", WIDE),
    "t5": ("T5ForConditionalGeneration", T5 | dict(decoder_start_token_id=0)),
}


def far_from_initial(model):
    """So that no bias is zero and attention is far from uniform."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model


def make_small(job, name, keys=None, **options):
    """`keys` replace those of its config, and `options` go to `save_pretrained`."""
    class_name, settings = SMALL[name]
    torch.manual_seed(0)
    model_class = getattr(transformers, class_name)
    model = far_from_initial(model_class(model_class.config_class(**copy.deepcopy(settings | (keys or {})))))
    model.save_pretrained(job.folder / "model", **options)
    return job.folder / "model"


def edit(path, remove=(), **keys):
    config = {key: value for key, value in json.loads(path.read_text()).items() if key not in remove} | keys
    path.write_text(json.dumps(config))
    return config


def settings_for(job, folder, sequence, letters):
    """Three records of which the first fills the sequence, and the others leave padding."""
    kind = json.loads((folder / "config.json").read_text())["model_type"]
    text = " ".join(job.corpus.read_text().split())
    records = [
        (text[start : start + size], text[-start - size // 4 :][: size // 4])
        for start, size in zip((50, 900, 1500), letters, strict=True)
    ]
    if kind in ("bert", "roberta"):
        lines = [dict(text=prompt + answer) for prompt, answer in records]
    elif (folder / "tokenizer_config.json").exists() and "chat_template" in (
        folder / "tokenizer_config.json"
    ).read_text():
        lines = [
            dict(
                messages=[
                    dict(role="user", content=prompt[:40]),
                    dict(role="assistant", content=prompt + answer),
                ]
            )
            for prompt, answer in records
        ]
    else:
        lines = [dict(prompt=prompt, completion=answer) for prompt, answer in records]
    (job.folder / "records.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return ONE_RANK | dict(
        model=f"{{from='{folder}', sequence={sequence}, dropout=0}}",
        data="{format='jsonl', train='records.jsonl', pack=false, shuffle=false}",
        train="{steps=1, batch=3, precision='fp32', clip=0}",
        checkpoint="{}",
    )


def compare_with_transformers(job, folder, settings):
    """One step of plain SGD, at so large a rate that each weight changes by its gradient alone."""
    rate = 2**16
    batch = first_samples(job, 3, **settings)
    lengths = batch.get("length", (batch["targets"] >= 0).cumsum(1).argmax(1) + 1)
    assert lengths.min() < lengths.max(), "the batch must have padding"
    job.run(**settings, optimizer=f"{{type='sgd', lr={rate}}}")
    after, unexpected_keys = load(export(job))
    assert not unexpected_keys

    model, _ = load(folder)
    loss = loss_of(model, batch)
    loss.backward()
    (step,) = job.events("step")
    assert step["loss"] == pytest.approx(loss.item(), rel=1e-4)
    assert step["tokens"] == (batch["targets"] >= 0).sum()
    used = {name: weight for name, weight in model.named_parameters() if weight.grad is not None}
    assert (
        len(used) >= len(dict(model.named_parameters())) - 1
    )  # An untied BERT has a bias that it never reads.
    with torch.no_grad():
        ours = {name: (weight - after.get_parameter(name)) / rate for name, weight in used.items()}
    worst = assert_close(ours, {name: weight.grad for name, weight in used.items()}, 1e-4)
    # With the same weights, the export's config must describe the same model.
    after.load_state_dict(model.state_dict())
    with torch.no_grad():
        assert loss_of(after, batch).item() == pytest.approx(loss.item(), rel=1e-6)
    for large in ("out", "export"):
        shutil.rmtree(job.folder / large)
    return worst
