"""What `python -m braid import` hands to the exporter, compared with `from_pretrained`."""

import json
import os

import pytest
import torch
import transformers
from architectures import POSITIONS, VOCAB, make_model, save_model
from braid.importer import wrappers
from braid.importer.errors import BadInput
from braid.importer.inputs import resize_preprocessor
from braid.importer.options import Options
from braid.importer.prepare import prepare
from braid.importer.rewrites import StochasticDepth, make_exportable
from braid.importer.source import Source
from braid.importer.tokenizer import Tokenizer
from safetensors.torch import load_file, save_file

transformers.logging.disable_progress_bar()


def prepared(folder, **options):
    return prepare(Source(str(folder)), Options(**options))


def rewrite_tensors(folder, change):
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in change(load_file(file)).items()}
    save_file(tensors, file, metadata={"format": "pt"})


def edit_config(folder, **keys):
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | keys))


def assert_reads_as_from_pretrained(folder, **options):
    streamed = prepared(folder, **options).streamed
    theirs = type(streamed.model).from_pretrained(folder).state_dict()
    assert theirs.keys() == streamed.model.state_dict().keys()
    for name, tensor in theirs.items():
        ours = streamed.read(name)
        assert ours.dtype == tensor.dtype and torch.equal(ours, tensor), name
    return streamed


def with_weights(case):
    """The wrapper, once its placeholders have their values."""
    for name, parameter in case.streamed.model.named_parameters():
        parameter.data = case.streamed.read(name)
    return case.module


def save_word_list(folder):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "rope", "##s", "walk"]
    (folder / "vocab.txt").write_text("\n".join(words))
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')


@pytest.mark.parametrize("name", ["vit", "mixtral", "resnet", "albert"])
def test_renamed_stacked_and_tied_tensors_equal_from_pretrained(tmp_path, name):
    streamed = assert_reads_as_from_pretrained(save_model(name, tmp_path))
    assert load_file(tmp_path / "model.safetensors").keys() != streamed.model.state_dict().keys() or (
        name == "resnet"
    )
    assert not streamed.unused and not streamed.new


def test_parameters_take_no_memory_and_buffers_are_real(tmp_path):
    model = prepared(save_model("olmo2", tmp_path)).streamed.model
    assert all(parameter.untyped_storage().nbytes() == 4 for parameter in model.parameters())
    theirs = dict(make_model("olmo2").named_buffers())
    assert theirs
    torch.testing.assert_close(dict(model.named_buffers()), theirs, rtol=0, atol=0)


def test_shards_keep_their_type(tmp_path):
    make_model("mixtral").bfloat16().save_pretrained(tmp_path, max_shard_size="20kB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 5
    assert assert_reads_as_from_pretrained(tmp_path).read("lm_head.weight").dtype == torch.bfloat16


def test_tensors_need_not_be_aligned_in_their_file(tmp_path):
    file = save_model("bloom", tmp_path) / "model.safetensors"
    content = file.read_bytes()
    size = int.from_bytes(content[:8], "little")
    file.write_bytes((size + 1).to_bytes(8, "little") + content[8 : 8 + size] + b" " + content[8 + size :])
    streamed = prepared(tmp_path).streamed
    for name, tensor in make_model("bloom").state_dict().items():
        assert streamed.read(name).data_ptr() % 4 == 0 and torch.equal(streamed.read(name), tensor)


def test_a_base_model_without_the_prefix_gets_its_tied_head(tmp_path):
    make_model("bloom").base_model.save_pretrained(tmp_path)
    model = assert_reads_as_from_pretrained(tmp_path, task="causal_lm").model
    assert model.lm_head.weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("stored", ["only the head", "both, equal", "both, different"])
def test_tensors_are_tied_when_from_pretrained_ties_them(tmp_path, stored):
    def change(tensors):
        name = "transformer.word_embeddings.weight"
        table = tensors.pop(name) if stored == "only the head" else tensors[name]
        return tensors | {"lm_head.weight": table + ("different" in stored)}

    rewrite_tensors(save_model("bloom", tmp_path), change)
    model = assert_reads_as_from_pretrained(tmp_path).model
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == ("different" not in stored)


@pytest.mark.parametrize("is_zip", [True, False])
def test_pytorchs_own_files_are_read(tmp_path, is_zip):
    model = make_model("bloom")
    model.save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    assert_reads_as_from_pretrained(tmp_path)


def test_a_pickle_that_holds_a_call_is_refused_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (save_model("bloom", tmp_path) / "model.safetensors").unlink()
    torch.save({"weight": MakesFolder()}, tmp_path / "pytorch_model.bin")
    with pytest.raises(BadInput, match="holds more than tensors"):
        prepared(tmp_path)
    assert not (tmp_path / "made").exists()


def test_a_new_head_is_seeded_and_the_rest_is_the_stored_model(tmp_path):
    save_model("electra", tmp_path)
    first, again, other = (
        prepared(tmp_path, task="sequence_classification", labels=["a", "b", "c"], seed=seed)
        for seed in (0, 0, 1)
    )
    assert first.config.id2label == {0: "a", 1: "b", 2: "c"}
    assert first.config.architectures == ["ElectraForSequenceClassification"]
    assert first.streamed.new == [
        f"classifier.{layer}.{kind}" for layer in ("dense", "out_proj") for kind in ("weight", "bias")
    ]
    weight, same, different = (
        case.streamed.read("classifier.out_proj.weight") for case in (first, again, other)
    )
    assert weight.shape == (3, 48) and torch.equal(weight, same) and not torch.equal(weight, different)
    assert weight.std().item() == pytest.approx(first.config.initializer_range, rel=0.2)
    for name, tensor in make_model("electra").electra.state_dict().items():
        assert torch.equal(first.streamed.read(f"electra.{name}"), tensor)


def test_a_pooler_that_the_stored_class_lacks_is_part_of_the_new_head(tmp_path):
    new = prepared(save_model("albert", tmp_path), task="sequence_classification").streamed.new
    assert new == ["albert.pooler.weight", "albert.pooler.bias", "classifier.weight", "classifier.bias"]


def test_other_classes_replace_only_the_last_layer(tmp_path):
    save_model("distilbert", tmp_path)
    assert prepared(tmp_path, classes=5).streamed.new == ["classifier.weight", "classifier.bias"]
    assert not prepared(tmp_path, classes=3).streamed.new


@pytest.mark.parametrize(
    ("name", "absent", "options"),
    [
        ("gpt_neox", "embed_out.weight", {}),
        ("distilbert", "classifier.weight", {}),
        ("distilbert", "distilbert.transformer.layer.1.ffn.lin1.bias", dict(classes=5)),
        ("resnet", "resnet.embedder.embedder.normalization.running_mean", {}),
    ],
)
def test_a_missing_tensor_is_refused(tmp_path, name, absent, options):
    rewrite_tensors(
        save_model(name, tmp_path), lambda tensors: {key: tensors[key] for key in tensors.keys() - {absent}}
    )
    with pytest.raises(BadInput, match=f"files lack {absent}, which"):
        prepared(tmp_path, **options)


@pytest.mark.parametrize(
    ("name", "keys", "options", "message"),
    [
        ("olmo2", dict(quantization_config=dict(quant_method="gptq")), {}, "is quantized"),
        ("olmo2", dict(is_encoder_decoder=True), {}, "is an encoder-decoder model"),
        ("olmo2", dict(model_type="new", auto_map={"AutoConfig": "a.B"}), {}, "which Braid never runs"),
        ("olmo2", dict(model_type="new"), {}, "model_type is 'new', which transformers .* lacks"),
        ("olmo2", dict(model_type="wav2vec2"), {}, "no wav2vec2 model for any of the tasks"),
        ("olmo2", dict(hidden_size="wide"), {}, "transformers cannot read .*hidden_size"),
        ("olmo2", dict(intermediate_size=81), {}, r"shape \[80, 48\], but the config gives it \[81, 48\]"),
        ("olmo2", {}, dict(task="masked_lm"), "no such olmo2 model; choose --task causal_lm"),
        ("olmo2", {}, dict(classes=3), "need a classification task"),
        ("olmo2", {}, dict(image_size=8), "--image-size is for images"),
        ("olmo2", {}, dict(sequence=POSITIONS + 1), f"the model has {POSITIONS} positions"),
        ("olmo2", {}, dict(settings=dict(dropuot=0)), "no such key; it has .*attention_dropout"),
        ("olmo2", {}, dict(settings=dict(attention_dropout="high")), "--set attention_dropout: "),
        ("vit", {}, dict(sequence=8), "--sequence is for text"),
        ("electra", dict(architectures=["ElectraForQuestionAnswering"]), {}, "does not settle the task"),
        ("electra", {}, dict(task="causal_lm"), "sees the next one.* --set is_decoder=true"),
        ("distilbert", dict(problem_type="multi_label_classification"), {}, "head is for multi_label"),
        ("mixtral", dict(output_router_logits=True), {}, "--set output_router_logits=false"),
        ("gpt_neox-classifier", dict(pad_token_id=None, eos_token_id=None), {}, "--set pad_token_id=ID"),
    ],
)
def test_a_model_that_would_train_wrongly_is_refused(tmp_path, name, keys, options, message):
    edit_config(save_model(name, tmp_path), **keys)
    with pytest.raises(BadInput, match=message):
        prepared(tmp_path, **options)


def test_quantized_tensors_are_refused_even_if_the_config_is_silent(tmp_path):
    for dtype in (torch.int8, torch.float8_e4m3fn):
        head = {"lm_head.weight": torch.zeros(VOCAB, 48, dtype=dtype)}
        rewrite_tensors(save_model("olmo2", tmp_path), lambda tensors, head=head: tensors | head)
        with pytest.raises(BadInput, match=r"lm_head.weight has the type .* not quantized"):
            prepared(tmp_path)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "[]", "is not a JSON object"),
        ("model.safetensors", None, "has no weights"),
        ("model.safetensors", "short", "is damaged"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "git lfs pull"),
        ("model.safetensors.index.json", "{}", "has no weight_map"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "b"}}', "'b', which is not there"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "files in its own folder"),
    ],
)
def test_damaged_files_are_refused(tmp_path, file, content, message):
    (save_model("olmo2", tmp_path) / file.removesuffix(".index.json")).unlink()
    if content:
        (tmp_path / file).write_text(content)
    with pytest.raises(BadInput, match=message):
        prepared(tmp_path)


def test_the_longest_sequence_is_the_last_that_the_position_table_has(tmp_path):
    case = prepared(save_model("mpnet", tmp_path))
    assert case.max_positions == POSITIONS - 2
    module = with_weights(case)
    module(torch.full((1, case.max_positions), 5), torch.tensor([3]))
    with pytest.raises(IndexError):
        module(torch.full((1, case.max_positions + 1), 5), torch.tensor([3]))


def test_the_image_size_is_the_preprocessors(tmp_path):
    save_model("resnet", tmp_path)
    sizes = dict(size=dict(shortest_edge=56), crop_size=dict(height=40, width=48))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(sizes))
    assert prepared(tmp_path).sample["images"].shape[1:] == (3, 40, 48)
    assert prepared(tmp_path, image_size=24).sample["images"].shape[1:] == (3, 24, 24)
    resize_preprocessor(tmp_path, 24)
    assert prepared(tmp_path).sample["images"].shape[1:] == (3, 24, 24)


def test_a_pair_of_texts_gets_its_tokenizers_token_types(tmp_path):
    save_word_list(save_model("electra", tmp_path))
    case = prepared(tmp_path, task="sequence_classification")
    module = with_weights(case)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    batch = tokenizer(["one rope", "two"], ["two ropes walk", "walk"], padding=True, return_tensors="pt")
    assert batch["token_type_ids"].any()
    ours = module(batch["input_ids"], batch["attention_mask"].sum(1))
    torch.testing.assert_close(ours, module.model(**batch).logits, rtol=0, atol=0)


def test_a_decoder_classifies_its_last_token_whatever_the_padding(tmp_path):
    case = prepared(save_model("gpt_neox-classifier", tmp_path, pad_token_id=None))
    assert case.pad_token == case.config.pad_token_id == case.config.eos_token_id
    module = with_weights(case)
    tokens = torch.arange(10, 18)[None]
    torch.testing.assert_close(module(tokens, torch.tensor([5])), module.model(tokens[:, :5]).logits)


def test_an_older_tokenizer_gets_a_tokenizer_json(tmp_path):
    save_word_list(save_model("electra", tmp_path / "model"))
    assert "Wrote a tokenizer.json" in Tokenizer(tmp_path / "model").complete(tmp_path)
    written = transformers.PreTrainedTokenizerFast(tokenizer_file=str(tmp_path / "tokenizer.json"))
    assert written("Two ropes")["input_ids"] == [2, 6, 7, 8, 3]

    (tmp_path / "model/vocab.txt").unlink()
    assert "cannot write a tokenizer.json" in Tokenizer(tmp_path / "model").complete(tmp_path / "absent")


@pytest.mark.parametrize("name", ["mixtral", "gpt_oss", "arcee", "xglm", "falcon-alibi"])
def test_rewritten_models_have_the_same_logits_and_gradients(name):
    tokens = torch.randint(VOCAB, (2, POSITIONS), generator=torch.manual_seed(0))
    original, rewritten = make_model(name), make_model(name)
    make_exportable(rewritten)
    results = []
    for model, logits in (
        (original, original(tokens).logits),
        (rewritten, wrappers.CausalLM(rewritten)(tokens)),
    ):
        gradients = torch.autograd.grad(logits.square().mean(), list(model.parameters()))
        results.append((logits, gradients))
    torch.testing.assert_close(*results)


def test_layer_drop_is_refused_unless_its_rate_is_zero(tmp_path):
    case = prepared(save_model("xglm", tmp_path, layerdrop=0.1))
    with pytest.raises(BadInput, match="--set layerdrop=0"):
        case.module(**case.sample)
    prepared(tmp_path, settings=dict(layerdrop=0.0)).module(**case.sample)


def test_stochastic_depth_drops_whole_samples_at_the_models_rates():
    model = make_model("convnext", drop_path_rate=0.75)
    make_exportable(model)
    layers = [module for module in model.modules() if isinstance(module, StochasticDepth)]
    assert [layer.rate for layer in layers] == pytest.approx([0.25, 0.5, 0.75])
    factors = layers[-1](torch.ones(1000, 2, 3)).flatten(1)
    assert (factors == factors[:, :1]).all() and set(factors.unique().tolist()) == {0, 4}
    assert factors.mean().item() == pytest.approx(1, abs=0.2)
