"""Decoding, resizing, the loader's threads and the cache."""

import io
import multiprocessing
import os
import struct
import sys
import threading
import zlib

import numpy as np
import psutil
import pytest
import torch
from helpers import assert_same_run, read_split, write_image, write_jsonl
from PIL import Image, PngImagePlugin
from transformers import ViltImageProcessorPil

from data import build_samples
from support import loader
from support.errors import UserError
from support.images import open_image
from support.processor import Processor


@pytest.fixture
def save_and_open(tmp_path):
    def save_and_open(image, name="x.png", **options):
        image.save(tmp_path / name, **options)
        return open_image(tmp_path / name)

    return save_and_open


@pytest.mark.parametrize("size", [(480, 320), (700, 400), (968, 1296), (10, 13), (500, 500), (1000, 120), (333, 500)])
def test_resize_matches_stock_processor(tmp_path, model, size):
    model.processor.config.patch_size = 32
    stock_processor = ViltImageProcessorPil()
    path = write_image(tmp_path / "x.jpg", size)
    patches = Processor(model.processor.config, None, stock_processor).load_patches(path)
    actual = patches.permute(4, 0, 2, 1, 3).flatten(3, 4).flatten(1, 2).float()
    expected = 127.5 * (stock_processor(Image.open(path), return_tensors="pt").pixel_values[0] + 1)
    torch.testing.assert_close(actual, expected, atol=2.01, rtol=0)
    assert (actual - expected).abs().mean() < 0.05


def test_all_modes_and_shapes_share_batch(model, tmp_path):
    modes = ["1", "L", "P", "LA", "RGBA", "CMYK", "I", "F", "YCbCr", "LAB"]
    paths = [write_image(tmp_path / f"{mode}.tiff", mode=mode) for mode in modes]
    paths += [write_image(tmp_path / f"{size[0]}.png", size) for size in ((2, 2), (900, 2), (1, 700))]
    write_jsonl(tmp_path / "test.jsonl", [{"image": path.name, "question": "q", "answer": "a"} for path in paths])
    (batch,) = build_samples(read_split(tmp_path, "test"), model.processor).iterate_shard("test")
    assert model(batch).isfinite().all() and len(batch.token_ids) == 13


def test_transparency_is_composited_on_white(save_and_open):
    assert save_and_open(Image.new("RGBA", (2, 2), (0, 0, 0, 0))).getpixel((0, 0)) == (255, 255, 255)
    assert save_and_open(Image.new("RGBA", (2, 2), (1, 2, 3, 255))).getpixel((0, 0)) == (1, 2, 3)
    assert save_and_open(Image.new("LA", (2, 2), (0, 128))).getpixel((0, 0)) == (127, 127, 127)
    assert save_and_open(Image.new("P", (2, 2), 0), transparency=0).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize(
    "name, values, expected",
    [
        *[(name, np.uint16([95, 895, 4095]), [0, 51, 255]) for name in ("x.png", "x.tiff", "x.pgm")],
        ("x.tiff", np.int32([-1000, 0, 4000]), [0, 51, 255]),
        ("x.tiff", np.float32([-1, 0, 4, np.nan, np.inf]), [0, 51, 255, 0, 0]),
        ("x.png", np.uint16([7, 7]), [0, 0]),
    ],
)
def test_deep_image_is_stretched_from_minimum_to_maximum(save_and_open, name, values, expected):
    assert np.array(save_and_open(Image.fromarray(values[None]), name))[0, :, 0].tolist() == expected


def test_16_bit_color_png_is_stretched(tmp_path):
    pixel_row = b"\0" + struct.pack(">6H", 0, 0, 0, 4095, 768, 0)
    chunks = [
        (b"IHDR", struct.pack(">2I5B", 2, 1, 16, 2, 0, 0, 0)),
        (b"IDAT", zlib.compress(pixel_row)),
        (b"IEND", b""),
    ]
    with (tmp_path / "x.png").open("wb") as file:
        file.write(b"\x89PNG\r\n\x1a\n")
        for chunk_type, content in chunks:
            PngImagePlugin.putchunk(file, chunk_type, content)
    image = Image.open(tmp_path / "x.png")
    for source in (tmp_path / "x.png", image, image):
        assert np.array(open_image(source)).tolist() == [[[0, 0, 0], [255, 51, 0]]]


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.webp", "x.tiff", "x.gif", "x.bmp"])
def test_lazy_pillow_image_stays_undecoded_and_usable(tmp_path, name):
    path = write_image(tmp_path / name)
    expected = open_image(path).tobytes()
    for image in (Image.open(path), Image.open(io.BytesIO(path.read_bytes()))):
        assert open_image(image).tobytes() == expected and image._im is None
        assert image.convert("RGB").tobytes() == expected


def test_pillow_image_keeps_its_frame_and_its_edits(tmp_path):
    first_frame, second_frame = (Image.new("RGB", (2, 2), color) for color in ("red", "blue"))
    first_frame.save(tmp_path / "x.tiff", save_all=True, append_images=[second_frame])
    image = Image.open(tmp_path / "x.tiff")
    image.seek(1)
    assert open_image(image).getpixel((0, 0)) == (0, 0, 255)
    image.putpixel((0, 0), (1, 2, 3))
    assert open_image(image).getpixel((0, 0)) == (1, 2, 3)


@pytest.mark.parametrize("name", ["x.jpg", "x.png", "x.webp", "x.tiff", "ascii-resolution.jpg"])
def test_exif_orientation_is_applied(save_and_open, name):
    image = Image.new("RGB", (32, 16), "black")
    image.paste("white", (0, 0, 16, 16))
    exif = Image.Exif()
    exif[0x0112] = 6  # rotate clockwise, which moves the left half to the top
    if name.startswith("ascii"):
        tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
        exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    upright = save_and_open(image, name, exif=exif)
    assert upright.size == (16, 32) and upright.getpixel((8, 4))[0] > 250 > 5 > upright.getpixel((8, 28))[0]


def test_invalid_or_large_metadata_is_ignored(save_and_open):
    png_info = PngImagePlugin.PngInfo()
    png_info.add_text("comment", "x" * 3_000_000, zip=True)
    image = Image.new("RGB", (2, 2), (1, 2, 3))
    assert save_and_open(image, pnginfo=png_info, exif=b"Exif\0\0nonsense").getpixel((0, 0)) == (1, 2, 3)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("limit", [100, 400])  # Pillow itself refuses only twice its limit
def test_image_above_pixel_limit_is_refused(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", limit)
    with pytest.raises(UserError, match="big.png.*exceeds limit"):
        open_image(write_image(tmp_path / "big.png"))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_pixel_limit_applies_only_to_pillow_image_that_is_not_decoded(tmp_path, monkeypatch):
    image = Image.open(write_image(tmp_path / "big.png"))
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 400)
    with pytest.raises(UserError, match="exceeds limit"):
        open_image(image)
    image.load()
    assert open_image(image).tobytes() == image.tobytes()


def test_weights_do_not_depend_on_workers_or_cache(run_training, get_direct_run):
    expected_run = get_direct_run()
    assert_same_run(run_training("--workers", 2, "--cache-gb", 0), expected_run)
    assert_same_run(run_training("--workers", 3, "--cache-gb", 2e-5, out="small cache"), expected_run)


def test_workers_use_no_process_or_shared_memory(data_directory, model):
    thread_count = threading.active_count()
    samples = build_samples(read_split(data_directory / "a", "train"), model.processor, 2)
    batches = loader.map_in_threads(samples.load_batch, torch.arange(20).split(2), samples.worker_count)
    batch = next(batches)  # as the worker built it, before any copy to a GPU
    assert batch.patches.is_cpu and not batch.patches.is_shared() and not multiprocessing.active_children()
    assert threading.active_count() > thread_count
    batches.close()
    assert threading.active_count() == thread_count


def test_cache_stays_within_capacity():
    loaded_paths = []
    cache = loader.ImageCache(lambda path: loaded_paths.append(path) or torch.zeros(10, dtype=torch.uint8), 25)
    for path in "abcabc":
        cache.get_patches(path)
    assert loaded_paths == list("abcc")


def test_inference_decodes_each_image_once_without_cache(tmp_path, model, monkeypatch):
    paths = [write_image(tmp_path / f"{index}.png") for index in range(64)]
    write_jsonl(tmp_path / "test.jsonl", [{"image": path.name, "question": "q", "answer": "a"} for path in paths * 4])
    loaded_paths = []
    monkeypatch.setattr("support.processor.open_image", lambda path: loaded_paths.append(path) or open_image(path))
    batches = list(build_samples(read_split(tmp_path, "test"), model.processor).iterate_shard("test"))
    assert sum(len(batch.token_ids) for batch in batches) == 256 and len(loaded_paths) == 64


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_getaffinity")
def test_default_worker_count_follows_affinity(monkeypatch):
    monkeypatch.setattr(loader, "get_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {5})
    assert loader.get_default_worker_count() == 1
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert loader.get_default_worker_count() == 4


def test_default_cache_respects_cgroup_limit_and_process_count(tmp_path, monkeypatch):
    limit_texts = {
        "job/memory.max": "20000000000",
        "job/step/memory.max": "max",
        "memory/memory.limit_in_bytes": "30000000000",
    }
    for name, text in limit_texts.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n4:memory:/docker/abc\n")
    limits = loader.read_cgroup_limits(tmp_path / "cgroup", tmp_path)
    assert limits == [20 * 10**9, 30 * 10**9]
    memory = psutil.virtual_memory()._replace(available=10**12)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(loader, "read_cgroup_limits", lambda *_: limits)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert loader.get_cache_bytes(None) == 3 * 10**9
