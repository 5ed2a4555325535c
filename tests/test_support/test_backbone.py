"""A backbone of which some part would be ignored is refused by name."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from model import load_backbone
from support.errors import UserError


@pytest.fixture
def own_backbone(model_directory, tmp_path):
    return shutil.copytree(model_directory, tmp_path / "backbone")


def add_weight(backbone_directory, prefix, name):
    path = backbone_directory / "model.safetensors"
    weights = {prefix + key: weight for key, weight in load_file(path).items()}
    save_file(weights | {name: torch.zeros(2)}, path, metadata={"format": "pt"})


@pytest.mark.parametrize(
    "prefix, name",
    [("", "encoder.layer.0.output.lora_A"), ("vilt.", "vilt.encoder.layer.1.adapter.weight"), ("vilt.", "vilt.prompt")],
)
def test_unmerged_adapter_weight_is_refused(own_backbone, prefix, name):
    add_weight(own_backbone, prefix, name)
    with pytest.raises(UserError, match=f"--backbone .* would be dropped, such as {name}: merge"):
        load_backbone(own_backbone)


@pytest.mark.parametrize(
    "name", ["mlm_score.bias", "classifier.0.bias", "vilt.embeddings.text_embeddings.position_ids"]
)
def test_task_head_and_old_buffer_are_dropped(own_backbone, model, name):
    add_weight(own_backbone, "vilt.", name)
    torch.testing.assert_close(load_backbone(own_backbone).state_dict(), model.state_dict())


def test_weights_are_aligned_and_independent_of_their_file(own_backbone, model):
    """Otherwise a first domain could round differently from its resumption, whose weights are allocated."""
    loaded_model = load_backbone(own_backbone)
    assert {parameter.data_ptr() % 64 for parameter in loaded_model.parameters()} == {0}
    path = own_backbone / "model.safetensors"
    path.write_bytes(bytes(path.stat().st_size))
    torch.testing.assert_close(loaded_model.state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors"])
def test_adapter_file_is_refused(own_backbone, name):
    (own_backbone / name).write_text("{}")
    with pytest.raises(UserError, match=f"its {name} would be ignored"):
        load_backbone(own_backbone)


@pytest.mark.parametrize("name", ["hidden_dropout_prob", "attention_probs_dropout_prob"])
def test_dropout_is_refused(own_backbone, name):
    path = own_backbone / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {name: 0.1}))
    with pytest.raises(UserError, match=f"{name} is 0.1 in config.json.*set it to 0"):
        load_backbone(own_backbone)


@pytest.mark.parametrize("pattern", ["tokenizer*", "preprocessor*"])
def test_missing_processor_files_are_named_and_remedy_works(own_backbone, backbone_directory, run_training, pattern):
    for path in own_backbone.glob(pattern):
        path.unlink()
    with pytest.raises(UserError, match=rf"it has no .*{pattern[:-1]}.*ViltProcessor.from_pretrained\(ORIGINAL\).save"):
        load_backbone(own_backbone)
    transformers.ViltProcessor.from_pretrained(backbone_directory).save_pretrained(own_backbone)
    assert (run_training("--backbone", own_backbone, "--order", "a") / "1-a.pt").exists()


def test_tokenizer_larger_than_embedding_table_is_refused_before_any_write(run_training, own_backbone, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(own_backbone)
    tokenizer.add_tokens(["radiograph"])
    tokenizer.save_pretrained(own_backbone)
    with pytest.raises(UserError, match=f"has {len(tokenizer)} tokens, but vocab_size is {len(tokenizer) - 1}"):
        run_training("--backbone", own_backbone)
    assert not (tmp_path / "run").exists()
