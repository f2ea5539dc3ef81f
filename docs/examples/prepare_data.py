"""Make a data root from real text: this Python's own library and licence texts.

    python docs/examples/prepare_data.py data

It needs torch, and downloads a tokenizer and a small teacher model from the Hugging Face hub.
"""

import argparse
import ast
import random
import sysconfig
import textwrap
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

TOKENIZER = "EleutherAI/pythia-70m"
TEACHER = "sentence-transformers/all-MiniLM-L6-v2"
LIBRARY = Path(sysconfig.get_path("stdlib"))


def read_sources() -> dict[str, list[str]]:
    """Documents by source: code, its docstrings, and paragraphs of licences."""
    paths = sorted([*LIBRARY.glob("*.py"), *LIBRARY.glob("[a-h]*/*.py")])
    modules = [path.read_text(errors="replace") for path in paths]
    kinds = (ast.FunctionDef, ast.ClassDef)
    nodes = [
        node for text in modules for node in ast.walk(ast.parse(text)) if isinstance(node, kinds)
    ]
    licences = [LIBRARY / "LICENSE.txt", *sorted(Path("/usr/share/common-licenses").glob("*"))]
    texts = [path.read_text(errors="replace") for path in licences if path.is_file()]
    sources = {
        "code": [ast.unparse(node) for node in nodes if isinstance(node, ast.FunctionDef)],
        "docstrings": [ast.get_docstring(node) or "" for node in nodes],
        "licences": [textwrap.dedent(part) for text in texts for part in text.split("\n\n")],
    }
    return {
        name: [doc for doc in dict.fromkeys(docs) if len(doc) > 60]
        for name, docs in sources.items()
    }


def embed(texts: list[str], prefix: str) -> np.ndarray:
    """The teacher's embeddings: the mean of its last layer, as its model card prescribes."""
    tokenizer, model = AutoTokenizer.from_pretrained(TEACHER), AutoModel.from_pretrained(TEACHER)
    order = np.argsort([len(text) for text in texts])
    result = np.empty((len(texts), model.config.hidden_size), np.float32)
    for rows in np.array_split(order, max(1, len(texts) // 64)):
        inputs = tokenizer(
            [prefix + texts[row] for row in rows],
            padding=True,
            truncation=True,
            return_tensors="pt",
        )
        with torch.inference_mode():
            hidden = model(**inputs).last_hidden_state
        mask = inputs["attention_mask"][..., None]
        result[rows] = ((hidden * mask).sum(1) / mask.sum(1)).numpy()
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("--samples", type=int, default=4000, help="in the calibration set")
    parser.add_argument("--seed", type=int, default=0, help="chooses those samples")
    options = parser.parse_args()
    root, sources = options.root, read_sources()

    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.add_tokens(["<query>", "<document>"], special_tokens=True)
    tokenizer.save_pretrained(root / "tokenizer")
    end, pad, query, document = tokenizer.convert_tokens_to_ids(
        ["<|endoftext|>", "<|padding|>", "<query>", "<document>"]
    )
    (root / "shardfeed.toml").write_text(
        f"[shards]\nseparator = {end}\n\n"
        '[val]\ngroup_by = "^(.+?)__"\ndocs_per_source = 20\n\n'
        f"[calibration]\nbos = {end}\neos = {end}\npad = {pad}\n"
        f"query_prefix = [{end}, {query}]\ndoc_prefix = [{end}, {document}]\n"
    )

    def encode(texts: list[str]) -> list[list[int]]:
        return tokenizer(texts, add_special_tokens=False, split_special_tokens=True)["input_ids"]

    (root / "tokenized").mkdir(exist_ok=True)
    for name, docs in sources.items():
        for number, part in enumerate(filter(None, (docs[::2], docs[1::2]))):
            tokens = [token for ids in encode(part) for token in (*ids, end)]
            np.array(tokens, "<u2").tofile(root / "tokenized" / f"{name}__{number:03}.bin")
            print(f"{name}__{number:03}.bin: {len(part):,} documents, {len(tokens):,} tokens")

    prose = [" ".join(text.split())[:400] for text in sources["docstrings"] + sources["licences"]]
    texts = random.Random(options.seed).sample(prose, min(options.samples, len(prose)))
    # Both are computed before any file is written, so that the three land together.
    queries, documents = embed(texts, "query: "), embed(texts, "")
    lines = [" ".join(map(str, [end, *ids])) + "\n" for ids in encode(texts)]
    (root / "v6_tokenize.txt").write_text("".join(lines))
    np.savez(root / "cal_v6_q.npz", embeddings=queries)
    np.savez(root / "cal_v6_d.npz", embeddings=documents)
    print(f"Set v6: {len(texts):,} samples, {queries.shape[1]} wide")


if __name__ == "__main__":
    main()
