"""Run a teacher over some texts, and save its embeddings as a part of a calibration set.

    python docs/examples/prepare_data.py texts.jsonl data/sets/teacher/part-0.parquet

It needs torch, and downloads a small teacher model from the Hugging Face hub.
"""

import argparse
import json
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from pyarrow import parquet
from transformers import AutoModel, AutoTokenizer

TEACHER = "sentence-transformers/all-MiniLM-L6-v2"


def embed(texts: list[str]) -> np.ndarray:
    """Return the teacher's embeddings: the mean of its last layer, as its model card prescribes."""
    tokenizer, model = AutoTokenizer.from_pretrained(TEACHER), AutoModel.from_pretrained(TEACHER)
    order = np.argsort([len(text) for text in texts])
    result = np.empty((len(texts), model.config.hidden_size), np.float32)
    for rows in np.array_split(order, max(1, len(texts) // 64)):
        batch = [texts[row] for row in rows]
        inputs = tokenizer(batch, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            hidden = model(**inputs).last_hidden_state
        mask = inputs["attention_mask"][..., None]
        result[rows] = ((hidden * mask).sum(1) / mask.sum(1)).numpy()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("texts", type=Path, help="a JSONL file with a column `text`")
    parser.add_argument("part", type=Path, help="the Parquet file to write")
    parser.add_argument("--samples", type=int, default=2000, help="how many texts to take")
    options = parser.parse_args()
    with open(options.texts, encoding="utf-8") as lines:
        texts = [json.loads(line)["text"][:400] for line in islice(lines, options.samples)]
    vectors = embed(texts)
    options.part.parent.mkdir(parents=True, exist_ok=True)
    parquet.write_table(pa.table({"text": texts, "embedding": list(vectors)}), options.part)
    print(f"{options.part}: {len(texts):,} samples, {vectors.shape[1]} wide")


if __name__ == "__main__":
    main()
