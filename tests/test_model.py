"""Our forward pass against transformers' own."""

import json
import os
import shutil

import pytest
import torch
from helpers import write_image
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import ViltForMaskedLM, ViltProcessor

from data import collate_batch
from model import corrupt_tokens, load_backbone
from support.errors import UserError

IMAGE_SIZES = [(24, 24), (32, 24), (24, 32), (32, 24)]  # none needs resizing, so both sides see the same pixels
QUESTIONS = ["what colour is it", "red", "is any object red or green or blue", ""]


@pytest.fixture
def image_paths(tmp_path):
    return [write_image(tmp_path / f"{i}.png", size, seed=i) for i, size in enumerate(IMAGE_SIZES)]


def build_batch(model, image_paths, questions=QUESTIONS):
    images = [model.processor.load_patches(path) for path in image_paths]
    return collate_batch(torch.arange(len(image_paths)), *model.processor.tokenize_questions(questions), images).to(
        model.device
    )


@pytest.fixture
def stock_inputs(model_directory, image_paths, model):
    return ViltProcessor.from_pretrained(model_directory)(
        [Image.open(p) for p in image_paths], QUESTIONS, padding=True, return_tensors="pt"
    ).to(model.device)


@pytest.fixture(params=[0, 10**9], ids=["one sample at a time", "all at once"])
def attention_mode(request, monkeypatch):
    monkeypatch.setattr("support.attention.PER_SAMPLE_ATTENTION_THRESHOLD", request.param)


def test_features_and_gradients_match_stock(model, image_paths, stock_inputs, attention_mode):
    actual, expected = model(build_batch(model, image_paths)), model.vilt(**stock_inputs).pooler_output
    torch.testing.assert_close(actual, expected)
    direction, parameters = torch.randn_like(actual), [p for p in model.parameters() if p.requires_grad]
    torch.testing.assert_close(
        *(torch.autograd.grad(f, parameters, direction) for f in (actual, expected)), atol=1e-4, rtol=1e-4
    )


def test_counterfactual_matches_stock_on_zero_pixels(model, image_paths, stock_inputs):
    stock_inputs["pixel_values"].zero_()
    torch.testing.assert_close(model(build_batch(model, image_paths), True), model.vilt(**stock_inputs).pooler_output)


def test_attention_row_and_corrupted_feature_match_stock(model, image_paths, stock_inputs, monkeypatch, attention_mode):
    # Disable stock's shuffling of patches.
    monkeypatch.setattr(torch, "multinomial", lambda p, n, replacement=False: torch.arange(n, device=p.device) % len(p))
    tokens = model.embed_batch(build_batch(model, image_paths))
    attention = model.encode(tokens)[1]
    torch.testing.assert_close(
        attention, model.vilt(**stock_inputs, output_attentions=True).attentions[-1][:, :, 0].mean(1)
    )

    corrupted, L = corrupt_tokens(tokens, attention, 3), stock_inputs["input_ids"].shape[1]
    image = model.vilt.embeddings.visual_embed(stock_inputs["pixel_values"], stock_inputs["pixel_mask"], -1)[0]
    mask = corrupted.attention_mask.long()
    expected = model.vilt(stock_inputs["input_ids"], mask[:, :L], image_embeds=image, pixel_mask=mask[:, L:])
    torch.testing.assert_close(model.encode(corrupted)[0], expected.pooler_output)


@pytest.mark.parametrize("top_k", [0, 3, 11, 1000])
def test_corruption_removes_top_words_and_patches_only(model, image_paths, top_k):
    batch = build_batch(model, image_paths)
    tokens = model.embed_batch(batch)
    assert tokens.content_mask.sum(1).tolist() == [4 + 9, 1 + 12, 8 + 12, 0 + 12]
    # Special tokens and padding score highest.
    scores = torch.rand(tokens.attention_mask.shape).to(model.device) + 5 * ~tokens.content_mask
    corrupted = corrupt_tokens(tokens, scores, top_k)
    for i, length in enumerate(batch.text_lengths):
        assert corrupted.attention_mask[i, [0, length - 1, batch.token_ids.shape[1]]].all()
        removed = scores[i, tokens.attention_mask[i] & ~corrupted.attention_mask[i]]
        assert sorted(removed, reverse=True) == sorted(scores[i, tokens.content_mask[i]], reverse=True)[:top_k]
    assert corrupted.token_counts == corrupted.attention_mask.sum(dim=1).tolist()
    assert model.encode(corrupted)[0].isfinite().all()


def test_sample_does_not_depend_on_its_batch(model, image_paths):
    def encode_first_sample(batch):
        tokens = model.embed_batch(batch)
        features, attention = model.encode(tokens)
        return features[0], corrupt_tokens(tokens, attention, 3).attention_mask[0, tokens.attention_mask[0]]

    torch.testing.assert_close(
        encode_first_sample(build_batch(model, image_paths[:1], QUESTIONS[:1])),
        encode_first_sample(build_batch(model, image_paths)),
    )


def test_bf16_gives_close_float32_features(model_directory, model, image_paths, attention_mode):
    features = load_backbone(model_directory, "bf16")(build_batch(model, image_paths))
    expected = model(build_batch(model, image_paths))
    assert not torch.equal(features, expected)
    torch.testing.assert_close(features, expected, atol=0.03, rtol=0)


def test_tensors_are_created_on_model_device(model, image_paths):
    """With "meta" as the default device, a tensor made without naming one would not mix with the rest."""
    batch = build_batch(model, image_paths)
    with torch.device("meta"):
        tokens = model.embed_batch(batch)
        features = model.encode(corrupt_tokens(tokens, model.encode(tokens)[1], 2))[0]
    assert features.isfinite().all()


def test_mlm_checkpoint_in_bin_file_loads(model_directory, model, tmp_path):
    """A masked language model in a .bin file, with the older spelling of the image size."""
    directory = shutil.copytree(model_directory, tmp_path / "mlm")
    (directory / "model.safetensors").unlink()
    mlm = ViltForMaskedLM(model.vilt.config)
    torch.save(mlm.state_dict(), directory / "pytorch_model.bin")
    image_settings = {"feature_extractor_type": "ViltFeatureExtractor", "size": 32, "size_divisor": 8}
    (directory / "preprocessor_config.json").write_text(json.dumps(image_settings))
    loaded = load_backbone(directory)
    torch.testing.assert_close(loaded.vilt.state_dict(), mlm.vilt.state_dict(), check_device=False)
    assert loaded.processor.load_patches(write_image(tmp_path / "x.png")).shape == (4, 4, 8, 8, 3)


def test_incomplete_backbone_is_refused(model_directory, tmp_path):
    directory = shutil.copytree(model_directory, tmp_path / "broken")
    state = load_file(model_directory / "model.safetensors")
    del state["pooler.dense.weight"]
    save_file(state, directory / "model.safetensors")
    with pytest.raises(UserError, match="--backbone .* missing, such as pooler.dense.weight"):
        load_backbone(directory)
    for file in directory.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="--backbone .*tokenizer"):
        load_backbone(directory)


def test_safetensors_conversion_download_is_disabled(model_directory, monkeypatch):
    monkeypatch.delenv("DISABLE_SAFETENSORS_CONVERSION", raising=False)
    load_backbone(model_directory)
    assert os.environ["DISABLE_SAFETENSORS_CONVERSION"] == "1"


@pytest.mark.parametrize(
    "name, value",
    [
        ("do_normalize", False),
        ("do_resize", False),
        ("do_rescale", False),
        ("rescale_factor", 1),
        ("size", {"height": 24, "width": 24}),
        ("resample", 0),
    ],
)
def test_unsupported_image_setting_is_refused_by_name(model_directory, tmp_path, name, value):
    path = shutil.copytree(model_directory, tmp_path / "backbone") / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {name: value}))
    with pytest.raises(UserError, match=f"--backbone .*: {name}: .* is not supported"):
        load_backbone(path.parent)
