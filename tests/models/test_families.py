"""What Qwen3, Gemma, Phi-3, Granite and the kinds of RoPE scaling add to the comparisons of every family."""

import json
import re
import shutil

import family_tokenizers
import pytest
import torch
import transformers
from conftest import BRAID, IS_LONG, long_case, references, run
from hub import ONE_RANK, export, first_samples, load, loss_of
from published_shapes import PUBLISHED, SIZES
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
QUICK_SPELLINGS = (
    "yarn with every option",
    "longrope within its original positions",
    "Gemma 3 before layer_types",
)


def respelled(job, name, keys):
    folder = make_small(job, name)
    edit(folder / "config.json", **keys)
    edit(
        folder / "config.json",
        remove=[key for key in ("rope_parameters", "layer_types") if keys.get(key, 1) is None],
    )
    return folder


@pytest.mark.parametrize(
    "spelling", [name if name in QUICK_SPELLINGS else long_case(name) for name in SPELLINGS]
)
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
LONGROPE_KEYS = "rope_type='longrope', rope_short_factors=[1.5], rope_long_factors=[4]"
# Five key/value heads divide evenly among none of 2, 3 and 4 ranks.
FROM_SCRATCH = {
    "qwen3": "head_size=6, rope_type='yarn', rope_factor=4, rope_original_positions=16, rope_theta=30",
    "gemma2": "window=5, query_scalar=3, attention_cap=0.3, logit_cap=0.9",
    "gemma3": "window=5, global_every=2, head_size=6, rope_local_theta=9, rope_factor=3, logit_cap=2",
    "phi3": f"window=7, rope_fraction=0.5, rope_factor=5, rope_original_positions=9, {LONGROPE_KEYS}",
    "granite": "attention_multiplier=2, embedding_multiplier=3, residual_multiplier=0.4, logits_scaling=0.5",
}


def from_scratch(family, more=""):
    return f"{{family='{family}', {SHAPE}, {FROM_SCRATCH[family]}{more}}}"


@pytest.mark.parametrize("family", ["gemma3", "phi3", *map(long_case, ("qwen3", "gemma2", "granite"))])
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


QUICK_RANKS = {("qwen3", 3), ("phi3", 2)}  # The equality suite has the other families.


@pytest.mark.parametrize(
    ("family", "ranks"),
    [
        (family, ranks) if (family, ranks) in QUICK_RANKS else long_case(family, ranks)
        for family in FROM_SCRATCH
        for ranks in range(1, 5)
    ],
)
def test_the_result_does_not_depend_on_the_plan(job, family, ranks):
    trials = 4 if IS_LONG else 1
    printed = job.run(
        f"verify -n {ranks} --trials {trials} --steps 3", model=from_scratch(family, ", dropout=0.1")
    ).stdout
    assert "Verified" in printed


def test_a_config_that_would_not_be_followed_is_bad_input(job):
    folder = respelled(job, "qwen3", dict(rope_parameters=LONGROPE))
    assert "4 factors, but 5 pairs" in job.run(**settings_for(job, folder, 140, LETTERS), status=2).stderr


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


CHAT = [
    dict(role="user", content="Who's at the ropeWalk, où?"),
    dict(role="assistant", content="The mate,  in 1887."),
    dict(role="user", content="And then?\n"),
    dict(role="assistant", content="HE'LL sail 😀"),
]


@pytest.mark.parametrize(
    ("template", "make_tokenizer", "family", "end_of_turn"),
    [
        long_case("qwen3", family_tokenizers.qwen3, "qwen3", "<|im_end|>"),
        long_case("gemma", family_tokenizers.gemma, "gemma2", "<end_of_turn>"),
        ("gemma3", family_tokenizers.gemma, "gemma3", "<end_of_turn>"),
        ("phi3", family_tokenizers.phi3, "phi3", "<|end|>"),
        long_case("phi4_mini", family_tokenizers.phi4_mini, "phi3", "<|end|>"),
    ],
)
def test_a_chat_has_transformers_ids_and_its_export_stops_at_the_end_of_a_turn(
    job, template, make_tokenizer, family, end_of_turn
):
    folder = make_small(job, family, keys=dict(vocab_size=600))
    backend, specials = make_tokenizer(job.corpus.read_text()[:8000])
    source = (references() / f"trl/chat_templates/{template}.jinja").read_text()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, chat_template=source, **specials
    )
    tokenizer.save_pretrained(folder)
    (job.folder / "chat.jsonl").write_text(json.dumps(dict(messages=CHAT)))
    job.file.write_text(
        '[model]\nfrom = "model"\nsequence = 128\n[data]\ntrain = "chat.jsonl"\n'
        '[train]\nsteps = 1\nbatch = 1\n[parallel]\nmicro_batch = 1\n[output]\ndir = "out"\n'
    )

    (sample,) = job.samples(1)
    count = max(place for place, target in enumerate(sample["targets"]) if target >= 0) + 1
    ids = [*sample["tokens"][:count], sample["targets"][count - 1]]
    assert ids == tokenizer.apply_chat_template(CHAT)["input_ids"][: count + 1]
    answers = tokenizer.decode([target for target in sample["targets"] if target >= 0]).split(end_of_turn)
    expected = [CHAT[1]["content"], CHAT[3]["content"]]
    assert [answer.split("</think>")[-1].strip() for answer in answers[:-1]] == expected
    assert answers[-1].strip() in ("", specials["eos_token"])

    job.run()
    ends = transformers.GenerationConfig.from_pretrained(export(job)).eos_token_id
    assert backend.token_to_id(end_of_turn) in (ends if isinstance(ends, list) else [ends])


QUICK_PRESETS = ("qwen3-0.6b", "gemma-2-2b", "gemma-3-270m", "phi-4-mini", "granite-3.3-2b", "qwen3-30b-a3b")
CLUSTER = '[[nodes]]\ndevice = "H100"\ncount = {}\ndevices = 8\nnetwork = "400Gbit/s"\n'


@pytest.mark.parametrize("preset", [name if name in QUICK_PRESETS else long_case(name) for name in PUBLISHED])
def test_a_preset_has_a_plan_and_transformers_number_of_parameters(tmp_path, preset):
    kind, sizes, others = PUBLISHED[preset]
    config = transformers.AutoConfig.for_model(kind, **dict(zip(SIZES, sizes, strict=True)), **others)
    with torch.device("meta"):
        expected = transformers.AutoModelForCausalLM.from_config(config).num_parameters()

    (tmp_path / "job").write_text(
        f'[model]\npreset = "{preset}"\n[train]\nbatch = 16\n[parallel]\npipeline = 1\n'
    )
    (tmp_path / "cluster").write_text(CLUSTER.format(2 if expected < 50e9 else 8))
    printed = run([BRAID, "plan", tmp_path / "job", "--cluster", tmp_path / "cluster"]).stdout
    assert re.search(r"\(([\d,]+) param", printed)[1] == f"{expected:,}"
