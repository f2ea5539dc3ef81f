"""Documents from Python's own library, as the hub's tokenizers encode them."""

import ast
import functools
import sysconfig
from pathlib import Path
from pydoc_data.topics import topics

from tests.support.tokenizers import require_hub

SEPARATORS = {
    "openai-community/gpt2": 50256,
    "EleutherAI/pythia-70m": 0,
    "FacebookAI/roberta-base": 2,
    "HuggingFaceTB/SmolLM2-135M-Instruct": 2,
}
KINDS = "modules", "functions", "prose"


@functools.cache
def texts(kind):
    if kind == "prose":
        return [text for _, text in sorted(topics.items()) if len(text) < 9000]
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    modules = [path.read_text("utf-8") for path in paths if path.stat().st_size < 12_000][:25]
    if kind == "modules":
        return modules
    nodes = (node for module in modules for node in ast.walk(ast.parse(module)))
    return [ast.unparse(node) for node in nodes if isinstance(node, ast.FunctionDef)]


@functools.cache
def tokenizer_file(name):
    from huggingface_hub import hf_hub_download

    require_hub(name)
    return Path(hf_hub_download(name, "tokenizer.json"))


@functools.cache
def encoded(name, kind):
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(tokenizer_file(name)))
    return [one.ids for one in tokenizer.encode_batch(texts(kind), add_special_tokens=False)]
