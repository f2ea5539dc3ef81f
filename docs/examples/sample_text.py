"""Write some real text to try shardfeed on, from this Python's own library.

    python docs/examples/sample_text.py data

It writes three sources below data/text: code, prose, and chat.
"""

import argparse
import ast
import json
import sysconfig
from pathlib import Path

LIBRARY = Path(sysconfig.get_path("stdlib"))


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


def write(path: Path, records: list[dict]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    print(f"{path}: {len(records):,} records")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("root", type=Path)
    folder, functions = parser.parse_args().root / "text", documented_functions()
    write(folder / "code/functions.jsonl", [{"text": code} for _, _, code in functions])
    write(folder / "prose/docstrings.jsonl", [{"text": text} for _, text, _ in functions])
    conversations = [
        [
            {"role": "user", "content": f"What does Python's {name} do?"},
            {"role": "assistant", "content": text[:300]},
        ]
        for name, text, _ in functions
    ]
    write(folder / "chat/questions.jsonl", [{"messages": one} for one in conversations])


if __name__ == "__main__":
    main()
