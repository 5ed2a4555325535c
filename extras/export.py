"""Write a run's latest encoder and one domain's head as a checkpoint for transformers.

python -m extras.export RUN --domain vizwiz --out DIRECTORY

ViltForQuestionAnswering and ViltProcessor load DIRECTORY, and `config.id2label` has the answers. Its
README.md has an example.
"""

import copy
import inspect
import re
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from model import VQAModel
from storage.checkpoints import load_model
from storage.results import find_domain, read_results
from support.command import build_parser, run_command
from support.errors import UserError
from support.filesystem import convert_write_errors
from support.images import convert_to_rgb, stretch_to_8_bits
from support.markdown import escape_markdown
from support.processor import FIXED_IMAGE_SETTINGS

MODEL_CARD = """---
library_name: transformers
{base_model_field}tags: [vilt, vqa]
---

# ViLT for visual question answering

One domain's model from a lifelong VQA run, fine-tuned from {backbone}.
`config.id2label` has its answers.

Read images with `convert_to_rgb`, as training did. Pillow's `convert("RGB")` clips 16-bit images and ignores
transparency and EXIF orientation, which changes the predictions. `load_image.py` in this directory defines it.

```python
import transformers
from PIL import Image

from load_image import convert_to_rgb

processor = transformers.ViltProcessor.from_pretrained(".")
model = transformers.ViltForQuestionAnswering.from_pretrained(".")


def answer_question(image_path, question):
    inputs = processor(convert_to_rgb(Image.open(image_path)), question, truncation=True, return_tensors="pt")
    return model.config.id2label[model(**inputs).logits.argmax().item()]
```
"""
IMAGE_MODULE_IMPORTS = "from contextlib import suppress\n\nimport numpy as np\nfrom PIL import Image, ImageOps\n"


def format_model_card(backbone: str) -> str:
    """Name the backbone. The hub accepts only one of its own names as `base_model`, and a local path stays private."""
    is_hub_name = re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", backbone, re.ASCII) and not Path(backbone).exists()
    if is_hub_name:
        return MODEL_CARD.format(base_model_field=f"base_model: {backbone}\n", backbone=escape_markdown(backbone))
    return MODEL_CARD.format(
        base_model_field="", backbone=f"the local checkpoint {escape_markdown(Path(backbone).name)}"
    )


def export_model(model: VQAModel, domain: str, backbone: str, output_directory: Path) -> None:
    answers = model.answers_by_domain[domain]
    k = model.get_head_index(domain)
    config = copy.deepcopy(model.processor.config)
    config.id2label = dict(enumerate(answers))
    config.label2id = {answer: label for label, answer in enumerate(answers)}
    config.max_image_length = -1  # use every patch, as training did
    exported_model = transformers.ViltForQuestionAnswering(config)
    with torch.no_grad(), model.apply_offsets(k):
        exported_model.vilt.load_state_dict(model.vilt.state_dict())
    exported_model.classifier.load_state_dict(model.heads[k].state_dict())

    vars(model.processor.image_processor).update(FIXED_IMAGE_SETTINGS)  # what the run did, whatever its files say
    tokenizer = model.processor.tokenizer
    tokenizer.model_max_length = config.max_position_embeddings  # for truncation=True
    tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = True
    with convert_write_errors(output_directory):
        exported_model.save_pretrained(output_directory)
        transformers.ViltProcessor(model.processor.image_processor, tokenizer).save_pretrained(output_directory)
        model.processor.image_processor.save_pretrained(output_directory)  # so that it is also a --backbone
        image_module = [IMAGE_MODULE_IMPORTS, *map(inspect.getsource, (stretch_to_8_bits, convert_to_rgb))]
        (output_directory / "load_image.py").write_text("\n\n".join(image_module), encoding="utf-8")
        (output_directory / "README.md").write_text(format_model_card(backbone), encoding="utf-8")


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--domain", required=True, help="the domain whose head to export")
    parser.add_argument("--out", type=Path, required=True, metavar="DIRECTORY", help="a new or empty directory")
    with run_command():
        args = parser.parse_args(argv)
        if args.out.exists() and any(args.out.iterdir()):
            raise UserError(f"--out {args.out} is not empty: choose a new directory")
        results = read_results(args.run)
        domain = find_domain(results.finished_domains, args.domain)
        export_model(load_model(results), domain, results.settings["backbone"], args.out)
        print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
