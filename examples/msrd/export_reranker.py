"""Downloads a cross-encoder, exports it as the second phase, and scores what that phase will see with its own library.

python export_reranker.py OUT
"""

import argparse
from pathlib import Path

import torch
from second_phase import MAX_LENGTH, copy_settings, write_expected
from transformers import AutoModelForSequenceClassification, AutoTokenizer, PreTrainedTokenizerFast

INPUTS = ("input_ids", "attention_mask", "token_type_ids")


def export(model: torch.nn.Module, tokenizer: PreTrainedTokenizerFast, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    example = tokenizer(["a query", "another"], ["a document of some length", "one"], padding=True, return_tensors="pt")
    axes = {0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}
    torch.onnx.export(
        model,
        kwargs={name: example[name] for name in INPUTS},
        f=folder / "model.onnx",
        output_names=["logits"],
        dynamic_shapes=dict.fromkeys(INPUTS, axes),
        verbose=False,
    )
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path, help="the folder that train.py wrote")
    parser.add_argument("--model", default="cross-encoder/ms-marco-MiniLM-L6-v2", help="a name on the hub, or a folder")
    parser.add_argument("--queries", type=int, default=100, help="how many held-out queries to score, evenly spread")
    arguments = parser.parse_args()
    out = arguments.out
    if not (out / "held-out.jsonl").is_file():
        parser.error(f"{out} has no held-out.jsonl. Run train.py first.")
    if arguments.queries < 1:
        parser.error("--queries must be at least 1")

    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    model = AutoModelForSequenceClassification.from_pretrained(arguments.model).eval()
    export(model, tokenizer, out / "reranker")
    copy_settings(out)

    @torch.inference_mode()
    def score(query: str, document: str) -> float:
        encoded = tokenizer([query], [document], truncation=True, max_length=MAX_LENGTH, return_tensors="pt")
        return float(model(**encoded).logits.item())

    print(f"Exported {arguments.model}, and scored {write_expected(out, arguments.queries, score)} queries with it.")


if __name__ == "__main__":
    main()
