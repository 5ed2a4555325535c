"""Write a run's latest encoder and one domain's head as a checkpoint for transformers.

python -m extras.export RUN --domain vizwiz --out DIRECTORY

ViltForQuestionAnswering and ViltProcessor load DIRECTORY, and `config.id2label` has the answers.
"""

import copy
from collections.abc import Sequence
from pathlib import Path

import transformers

from model import VQAModel
from support.answers import normalize_answer
from support.config import build_parser
from support.errors import UserError, exit_on_error
from support.run_files import get_domain_index, load_checkpoint, read_results, report_write_errors


def export_model(model: VQAModel, domain: str, output_directory: Path) -> None:
    answers = [normalize_answer(answer) for answer in model.answers_by_domain[domain]]
    config = copy.deepcopy(model.processor.config)
    config.id2label = dict(enumerate(answers))
    config.label2id = {answer: label for label, answer in enumerate(answers)}
    config.max_image_length = -1  # use every patch, as training did
    exported_model = transformers.ViltForQuestionAnswering(config)
    exported_model.vilt.load_state_dict(model.vilt.state_dict())
    exported_model.classifier.load_state_dict(model.get_head(domain).state_dict())

    tokenizer = model.processor.tokenizer
    tokenizer.model_max_length = config.max_position_embeddings  # for truncation=True
    tokenizer.split_special_tokens = tokenizer.init_kwargs["split_special_tokens"] = True
    with report_write_errors(output_directory):
        exported_model.save_pretrained(output_directory)
        transformers.ViltProcessor(model.processor.image_processor, tokenizer).save_pretrained(output_directory)
        model.processor.image_processor.save_pretrained(output_directory)  # so that it is also a --backbone


def main(argv: Sequence[str] | None = None) -> None:
    parser = build_parser(__doc__)
    parser.add_argument("run", type=Path, metavar="RUN")
    parser.add_argument("--domain", required=True, help="the domain whose head to export")
    parser.add_argument("--out", type=Path, required=True, metavar="DIRECTORY", help="a new or empty directory")
    with exit_on_error():
        args = parser.parse_args(argv)
        if args.out.exists() and any(args.out.iterdir()):
            raise UserError(f"--out {args.out} is not empty: choose a new directory")
        results = read_results(args.run)
        domain = results["order"][get_domain_index(results, args.domain)]
        model, _ = load_checkpoint(args.run, results)
        export_model(model, domain, args.out)
        print(f"wrote {args.out}")


if __name__ == "__main__":
    main()
