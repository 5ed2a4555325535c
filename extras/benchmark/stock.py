"""SCD written directly from the paper on stock transformers: what the benchmark compares with.

It uses ViltProcessor and ViltModel unchanged, four passes a step, a DataLoader and default AdamW.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

import losses
from data import Split
from model import VQAModel

StockBatch = dict[str, Tensor]


class StockDataset(Dataset[StockBatch]):
    """Each item is a whole batch."""

    def __init__(self, split: Split, backbone_directory: Path, answers: list[str]) -> None:
        self.split = split
        self.answers = answers
        self.processor: Any = transformers.ViltProcessor.from_pretrained(backbone_directory)

    def __len__(self) -> int:
        return len(self.split.records)

    def __getitem__(self, sample_indices: Sequence[int]) -> StockBatch:
        records = [self.split.records[index] for index in sample_indices]
        images = [Image.open(self.split.path_by_image[record.image]).convert("RGB") for record in records]
        questions = [record.question for record in records]
        inputs = self.processor(images, questions, padding=True, truncation=True, max_length=40, return_tensors="pt")
        labels = torch.tensor([self.answers.index(record.votes[0]) for record in records])
        return {**inputs, "labels": labels}

    def iterate_batches(
        self, batch_indices: Sequence[Tensor], device: torch.device, worker_count: int
    ) -> Iterator[StockBatch]:
        loader = DataLoader(
            self,
            batch_size=None,
            sampler=[indices.tolist() for indices in batch_indices],
            num_workers=worker_count,
            pin_memory=device.type == "cuda",
            multiprocessing_context="fork" if worker_count and sys.platform == "linux" else None,  # the fastest start
        )
        for batch in loader:
            yield {key: tensor.to(device, non_blocking=True) for key, tensor in batch.items()}


class StockSCD:
    """Uses only the transformers ViltModel and the two heads inside each VQAModel."""

    def __init__(self, student: VQAModel, teacher: VQAModel) -> None:
        self.student = student
        self.teacher = teacher
        self.autocast = torch.autocast(student.device.type, torch.bfloat16, enabled=student.use_bf16)
        self.optimizer = torch.optim.AdamW(student.parameters(), lr=1e-4)

    @torch.no_grad()
    def run_teacher(self, batch: StockBatch) -> tuple[Tensor, Tensor, Tensor]:
        """Return f̂, α and β."""
        inputs = {key: tensor for key, tensor in batch.items() if key != "labels"}
        blank_inputs = inputs | {"pixel_values": torch.zeros_like(inputs["pixel_values"])}
        with self.autocast:
            f_hat = self.teacher.vilt(**inputs).pooler_output
            b_hat = self.teacher.vilt(**blank_inputs).pooler_output
        return f_hat, *losses.self_critical_temperatures(f_hat, b_hat)

    def compute_loss(self, batch: StockBatch) -> Tensor:
        vilt = self.student.vilt
        token_ids = batch["input_ids"]
        text_mask = batch["attention_mask"]
        B, L = token_ids.shape
        f_hat, alpha, beta = self.run_teacher(batch)
        with self.autocast:
            # ViltModel shuffles the patches in every call, so both student passes must share one embedding.
            image, image_mask, _ = vilt.embeddings.visual_embed(batch["pixel_values"], batch["pixel_mask"], -1)
            output = vilt(token_ids, text_mask, image_embeds=image, pixel_mask=image_mask, output_attentions=True)
            f = output.pooler_output

            mask = torch.cat([text_mask, image_mask], dim=1)
            is_special = mask == 0
            is_special[:, [0, L]] = True
            is_special[torch.arange(B), text_mask.sum(dim=1) - 1] = True
            top_indices = output.attentions[-1][:, :, 0].mean(dim=1).masked_fill(is_special, -1).topk(10).indices
            mask = mask.scatter(1, top_indices, 0)
            f_dot = vilt(token_ids, mask[:, :L], image_embeds=image, pixel_mask=mask[:, L:]).pooler_output

            ce = F.cross_entropy(self.student.heads[1](f), batch["labels"])
            scdl = losses.scdl_loss(self.student.heads[0](f), self.teacher.heads[0](f_hat), alpha, beta)
            return ce + scdl + 0.5 * (losses.scdf_loss(f, f_hat, f_dot) + losses.scdc_loss(f, f_hat, f_dot))

    def train_batches(self, batches: Iterable[StockBatch]) -> None:
        for batch in batches:
            self.compute_loss(batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    @torch.no_grad()
    def count_correct(self, batches: Iterable[StockBatch]) -> int:
        correct_count = 0
        for batch in batches:
            labels = batch.pop("labels")
            with self.autocast:
                logits = self.student.heads[1](self.student.vilt(**batch).pooler_output)
            correct_count += int((logits.argmax(dim=1) == labels).sum())
        return correct_count
