"""Write some real text to try shardfeed on, from this Python's own library.

    python docs/examples/sample_text.py data code prose chat

It writes the sources that you name below data/text.
"""

import argparse
import ast
import json
import sysconfig
from pathlib import Path

LIBRARY = Path(sysconfig.get_path("stdlib"))
FILES = {"code": "functions.jsonl", "prose": "docstrings.jsonl", "chat": "questions.jsonl"}


def documented_functions() -> list[tuple[str, str, str]]:
    """Return the name, the docstring and the code of each function that has a docstring."""
    paths = sorted([*LIBRARY.glob("*.py"), *LIBRARY.glob("[a-h]*/*.py")])
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_bytes())))
    found = {}
    for node in nodes:
        if isinstance(node, ast.FunctionDef) and len(text := ast.get_docstring(node) or "") > 40:
            node.body = node.body[1:] or [ast.Pass()]
            found[text] = node.name, " ".join(text.split()), ast.unparse(node)
    return list(found.values())


def conversation(name: str, docstring: str) -> dict:
    question = {"role": "user", "content": f"What does Python's {name} do?"}
    return {"messages": [question, {"role": "assistant", "content": docstring[:300]}]}


def write(path: Path, records: list[dict]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    print(f"{path}: {len(records):,} records")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    parser.add_argument("sources", nargs="+", choices=FILES)
    options, functions = parser.parse_args(), documented_functions()
    records = {
        "code": [{"text": code} for _, _, code in functions],
        "prose": [{"text": text} for _, text, _ in functions],
        "chat": [conversation(name, text) for name, text, _ in functions],
    }
    for source in options.sources:
        write(options.root / "text" / source / FILES[source], records[source])


if __name__ == "__main__":
    main()
