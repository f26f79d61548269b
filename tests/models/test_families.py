"""What Qwen3, Gemma, Phi-3, Granite and the kinds of RoPE scaling add to the comparisons of every family."""

import json
import re
import shutil

import pytest
import torch
import transformers
from conftest import BRAID, IS_LONG, long_case, run
from hub import ONE_RANK, export, first_samples, load, loss_of
from safetensors.torch import load_file, save_file
from small_models import (
    GEMMA_3,
    LONGROPE,
    YARN,
    compare_with_transformers,
    edit,
    far_from_initial,
    make_small,
    settings_for,
)

LETTERS = (111, 60, 9)
PHI_3_CODE = dict(
    AutoConfig="configuration_phi3.Phi3Config",
    AutoModelForCausalLM="microsoft/Phi-3-mini-4k-instruct--modeling_phi3.Phi3ForCausalLM",
    AutoTokenizer="Xenova/gpt-4o",
)
FACTORS = dict(short_factor=LONGROPE["short_factor"], long_factor=LONGROPE["long_factor"])
OLD_GEMMA_3 = dict(
    rope_parameters=None,
    layer_types=None,
    sliding_window_pattern=3,
    rope_theta=400,
    rope_local_base_freq=20,
    rope_scaling=dict(rope_type="linear", factor=8.0),
)

# Each has a small model, and the keys that replace its config's.
SPELLINGS = {
    "yarn as Qwen documents it": (
        "qwen3",
        dict(
            rope_parameters=None,
            rope_theta=90,
            rope_scaling=dict(type="yarn", factor=4.0, original_max_position_embeddings=64),
        ),
    ),
    "yarn with every option": (
        "mistral",
        dict(rope_parameters=YARN | dict(beta_fast=3, beta_slow=0.5, truncate=False, attention_factor=1.7)),
    ),
    "yarn as DeepSeek gives it": (
        "granite",
        dict(
            max_position_embeddings=160,
            rope_parameters=YARN | dict(factor=None, mscale=2.0, mscale_all_dim=0.5),
        ),
    ),
    "longrope within its original positions": ("phi3", dict(original_max_position_embeddings=140)),
    "longrope in Llama": (
        "llama-3.1",
        dict(
            rope_parameters=LONGROPE | dict(rope_theta=50.0, factor=3.0, original_max_position_embeddings=139)
        ),
    ),
    "Phi-4-mini": (
        "phi3",
        dict(
            rope_parameters=None,
            rope_theta=300.0,
            rope_scaling=dict(type="longrope", **FACTORS),
            partial_rotary_factor=0.5,
            auto_map=PHI_3_CODE,
            full_attn_mod=1,
            interpolate_factor=1,
            lm_head_bias=False,
        ),
    ),
    "Gemma 2 without caps": (
        "gemma2",
        dict(layer_types=None, attn_logit_softcapping=None, final_logit_softcapping=None),
    ),
    "Gemma 3 before layer_types": ("gemma3", OLD_GEMMA_3),
    "Gemma 3 with yarn": (
        "gemma3",
        dict(rope_parameters=GEMMA_3["rope_parameters"] | dict(full_attention=YARN)),
    ),
}


def respelled(job, name, keys):
    folder = make_small(job, name)
    edit(folder / "config.json", **keys)
    edit(
        folder / "config.json",
        remove=[key for key in ("rope_parameters", "layer_types") if keys.get(key, 1) is None],
    )
    return folder


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_each_spelling_gives_transformers_loss_and_gradients(job, spelling):
    folder = respelled(job, *SPELLINGS[spelling])
    compare_with_transformers(job, folder, settings_for(job, folder, 140, LETTERS))


@pytest.mark.parametrize("prefix", ["language_model.model.", long_case("model.language_model.")])
def test_a_multimodal_gemma_3_gives_its_language_model(job, prefix):
    vision = dict(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=32
    )
    text = {key: value for key, value in (GEMMA_3 | OLD_GEMMA_3).items() if value is not None}
    torch.manual_seed(0)
    config = transformers.Gemma3Config(text_config=dict(text), vision_config=vision, mm_tokens_per_image=4)
    whole = far_from_initial(transformers.Gemma3ForConditionalGeneration(config)).eval()
    whole.set_attn_implementation("eager")
    folder = job.folder / "model"
    whole.save_pretrained(folder)
    # As in the published files, it has only what differs from the defaults.
    edit(folder / "config.json", text_config=text | dict(model_type="gemma3_text"), eos_token_id=[1, 106])
    (folder / "generation_config.json").unlink()
    weights = {
        re.sub(r"^(language_model\.model|model\.language_model)\.", prefix, name): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    assert f"{prefix}norm.weight" in weights
    save_file(weights, folder / "model.safetensors")

    settings = settings_for(job, folder, 140, LETTERS)
    assert "for which the model has no use" in job.run(**settings, optimizer__lr=0).stdout
    batch = first_samples(job, 3, **settings)
    expected = loss_of(whole, batch).item()
    assert job.events("step")[0]["loss"] == pytest.approx(expected, rel=1e-5)
    exported, unexpected_keys = load(export(job))
    assert (type(exported).__name__, unexpected_keys) == ("Gemma3ForCausalLM", set())
    assert exported.config.eos_token_id[:2] == [1, 106]
    assert loss_of(exported, batch).item() == pytest.approx(expected, rel=1e-5)


SHAPE = "layers=3, hidden=40, heads=10, kv_heads=5, mlp=37, vocab=256, sequence=23"
ROPE_LISTS = "rope_short_factors=[1.5], rope_long_factors=[4]"
# Five key/value heads divide evenly among none of 2, 3 and 4 ranks.
FROM_SCRATCH = {
    "qwen3": "head_size=6, rope_type='yarn', rope_factor=4, rope_original_positions=16, rope_theta=30",
    "gemma2": "window=5, query_scalar=3, attention_cap=0.3, logit_cap=0.9",
    "gemma3": "window=5, global_every=2, head_size=6, rope_local_theta=9, rope_factor=3, logit_cap=2",
    "phi3": f"window=7, rope_fraction=0.5, rope_type='longrope', rope_factor=5, rope_original_positions=9, {ROPE_LISTS}",
    "granite": "attention_multiplier=2, embedding_multiplier=3, residual_multiplier=0.4, logits_scaling=0.5",
}


def from_scratch(family, more=""):
    return f"{{family='{family}', {SHAPE}, {FROM_SCRATCH[family]}{more}}}"


@pytest.mark.parametrize("family", FROM_SCRATCH)
def test_a_model_that_began_here_exports_with_its_loss(job, family):
    settings = ONE_RANK | dict(
        model=from_scratch(family),
        data="{format='jsonl', train='records.jsonl', pack=false, shuffle=false}",
        train="{batch=1, precision='fp32'}",
        optimizer__lr=0.03,
        lr_schedule__type="constant",
    )
    (job.folder / "records.jsonl").write_text(json.dumps(dict(text=job.corpus.read_text()[:23])))
    job.run(**settings, train__steps=4)
    loss = loss_of(load(export(job))[0], first_samples(job, 1, **settings, train__steps=4))
    job.run(**settings, train__steps=5)
    assert job.events("step")[-1]["loss"] == pytest.approx(loss.item(), rel=1e-5)


QUICK = {("qwen3", 3), ("gemma2", 2), ("gemma3", 4), ("phi3", 1), ("granite", 2)}


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        (family, ranks) if (family, ranks) in QUICK else long_case(family, ranks)
        for family in FROM_SCRATCH
        for ranks in range(1, 5)
    ],
)
def test_the_result_does_not_depend_on_the_plan(job, family, ranks):
    trials = 8 if IS_LONG else 1
    printed = job.run(
        f"verify -n {ranks} --trials {trials} --steps 3", model=from_scratch(family, ", dropout=0.1")
    ).stdout
    assert "Verified" in printed


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        (
            "qwen3",
            [
                (dict(attention_bias=True), "attention_bias"),
                (dict(use_sliding_window=True), "use_sliding_window"),
                (dict(auto_map=PHI_3_CODE), "auto_map"),
                (dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
                (dict(rope_parameters=YARN | dict(llama_4_scaling_beta=0.1)), "llama_4_scaling_beta"),
                (dict(rope_parameters=LONGROPE), "4 factors, but 5 pairs"),
                (dict(rope_parameters=LONGROPE | dict(long_factor=[1, "2"])), "a list of numbers above 0"),
            ],
        ),
        (
            "gemma3",
            [
                (dict(attn_logit_softcapping=50.0), "attn_logit_softcapping"),
                (dict(use_bidirectional_attention=True), "use_bidirectional_attention"),
                (dict(layer_types=["full_attention"] + ["sliding_attention"] * 3), "every Nth"),
                (dict(layer_types="full_attention"), "every Nth"),
                (dict(rope_parameters=YARN), "rope_parameters: factor"),
                (dict(rope_parameters=dict(sliding_attention=YARN)), "sliding_attention: rope_type"),
                (dict(model_type="gemma3"), "text_config"),
            ],
        ),
        (
            "phi3",
            [
                (dict(auto_map=dict(AutoModelForCausalLM="own.Phi3ForCausalLM")), "own.Phi3ForCausalLM"),
                (dict(rope_parameters=dict(rope_type="linear", factor=2)), '"linear"'),
                (dict(rope_parameters=LONGROPE | dict(short_mscale=1.2)), "short_mscale"),
                (dict(rope_parameters=dict(partial_rotary_factor=0.2)), "3 of a head's 16 features"),
                (dict(lm_head_bias=True), "lm_head_bias"),
            ],
        ),
    ],
)
def test_what_would_not_be_followed_is_refused(job, name, refused):
    folder = make_small(job, name)
    settings = settings_for(job, folder, 140, LETTERS)
    config = json.loads((folder / "config.json").read_text())
    for keys, words in refused:
        (folder / "config.json").write_text(json.dumps(config | keys))
        assert words in job.run(**settings, status=2).stderr


def test_scaling_that_lacks_its_keys_is_refused(job):
    for keys, words in [
        ("rope_type='yarn'", "needs model.rope_original_positions"),
        ("rope_type='longrope', rope_original_positions=9, rope_long_factors=[1, 2]", "give both lists"),
        ("rope_short_factors=[1, 0]", "model.rope_short_factors"),
    ]:
        assert words in job.run(model=f"{{family='llama', {SHAPE}, {keys}}}", status=2).stderr


def test_an_export_has_the_scaling_that_the_job_added_and_names_no_code(job):
    folder = respelled(job, *SPELLINGS["Phi-4-mini"])
    settings = settings_for(job, folder, 300, (260, 60, 9))
    job.run(**settings, optimizer__lr=0)
    config = json.loads((export(job) / "config.json").read_text())
    # The longer context must not change the attention factor that the original implied.
    assert (config["max_position_embeddings"], config["rope_scaling"]["factor"]) == (300, 8)
    assert "auto_map" not in config
    loss = loss_of(load(job.folder / "export")[0], first_samples(job, 3, **settings))
    assert job.events("step")[0]["loss"] == pytest.approx(loss.item(), rel=1e-5)

    shutil.rmtree(job.folder / "out")
    job.run(**settings, model__rope_type="yarn")
    errors = run([BRAID, "checkpoint", "export", job.folder / "out", job.folder / "refused"], status=2).stderr
    assert 'no such model with model.rope_type = "yarn"' in errors
