"""Questions → token ids and images → patches, as transformers' ViltProcessor does, but uint8 and unpadded."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from support.images import ImageSource, open_image

TOKENIZER_CHUNK_SIZE = 4096  # a million encodings at once take gigabytes
FIXED_IMAGE_SETTINGS = {"do_resize": True, "do_rescale": True, "do_normalize": True, "rescale_factor": 1 / 255}
RESAMPLING_MODES = {1: "lanczos", 2: "bilinear", 3: "bicubic"}  # by Pillow's number


class Processor:
    """The backbone's config, tokenizer and image settings."""

    def __init__(self, config: Any, tokenizer: Any, image_processor: Any) -> None:
        self.config = config
        self.tokenizer = tokenizer
        self.image_processor = image_processor

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # it is never modified, so copies of a model share it

    def check_settings(self) -> None:
        """Raise ValueError for a setting of the backbone that `load_patches` or the forward pass cannot follow."""
        for name in ("hidden_dropout_prob", "attention_probs_dropout_prob"):
            if value := getattr(self.config, name):
                raise ValueError(f"{name} is {value} in config.json, and this model has no dropout: set it to 0")
        token_count = max(self.tokenizer.get_vocab().values()) + 1
        if token_count > self.config.vocab_size:
            raise ValueError(
                f"its tokenizer has {token_count} tokens, but vocab_size is {self.config.vocab_size}: "
                "call resize_token_embeddings and save the model again"
            )
        settings = self.image_processor.to_dict()
        is_supported = {name: settings.get(name) == value for name, value in FIXED_IMAGE_SETTINGS.items()}
        is_supported["size"] = bool(self.image_processor.size.get("shortest_edge"))
        is_supported["size_divisor"] = bool(self.image_processor.size_divisor)
        is_supported["resample"] = settings["resample"] in RESAMPLING_MODES
        for name in is_supported:
            if not is_supported[name]:
                raise ValueError(f"{name}: {settings.get(name)} in preprocessor_config.json is not supported")

    def save(self, directory: Path) -> None:
        for component in (self.config, self.tokenizer, self.image_processor):
            component.save_pretrained(directory)

    def tokenize_questions(self, questions: Sequence[str]) -> tuple[Tensor, Tensor]:
        """Return token ids (N, 40), truncated to ViLT's 40 positions with [SEP] kept, and untruncated lengths (N,)."""
        max_token_count = self.config.max_position_embeddings
        token_ids = np.zeros((len(questions), max_token_count), np.int32)
        lengths: list[int] = []
        for chunk in itertools.batched(questions, TOKENIZER_CHUNK_SIZE):
            texts = [question.encode(errors="replace").decode() for question in chunk]  # replaces lone surrogates
            for ids in self.tokenizer(texts, split_special_tokens=True, verbose=False).input_ids:
                token_ids[len(lengths), : len(ids)] = ids[:-1][: max_token_count - 1] + ids[-1:]
                lengths.append(len(ids))
        return torch.from_numpy(token_ids), torch.tensor(lengths)

    def compute_resized_size(self, height: int, width: int) -> list[int]:
        """ViLT's rule: the short side becomes 384 unless the long side would exceed 639, then multiples of 32."""
        shortest_edge = self.image_processor.size["shortest_edge"]
        size_divisor = self.image_processor.size_divisor
        short_side = min(height, width)
        sides = [shortest_edge if side == short_side else shortest_edge / short_side * side for side in (height, width)]
        scale_factor = min(1, int(1333 / 800 * shortest_edge) / max(sides))
        rounded_sides = [int(scale_factor * side + 0.5) // size_divisor * size_divisor for side in sides]
        return [max(side, size_divisor, self.config.patch_size) for side in rounded_sides]

    def load_patches(self, image: ImageSource) -> Tensor:
        """Decode and resize an image. Returns (height, width, p, p, 3) uint8, with the first two in patches."""
        pixels = torch.from_numpy(np.array(open_image(image)))  # (height, width, 3)
        size = self.compute_resized_size(*pixels.shape[:2])
        if size != list(pixels.shape[:2]):  # on uint8 this is several times faster than Pillow's resize
            mode = RESAMPLING_MODES[self.image_processor.resample]
            resized = F.interpolate(pixels[None].permute(0, 3, 1, 2), size, mode=mode, antialias=True)
            pixels = resized[0].permute(1, 2, 0)
        p = self.config.patch_size
        return pixels.unfold(0, p, p).unfold(1, p, p).permute(0, 1, 3, 4, 2).contiguous()
