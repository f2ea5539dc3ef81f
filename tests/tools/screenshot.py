"""Draw the manual's picture of `shardfeed status`, from a daemon that is serving a run.

python -m tests.tools.screenshot ROOT docs/images/status.svg
"""

import io
import os
import re
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.text import Text

from tests.support.daemon import COMMAND

root, picture = sys.argv[1:]
terminal = {**os.environ, "COLUMNS": "80", "FORCE_COLOR": "1", "TERM": "xterm"}
output = subprocess.check_output([*COMMAND, "status", root], env=terminal, text=True)
console = Console(record=True, width=80, file=io.StringIO())
console.print(Text.from_ansi(output.rstrip()))
svg = console.export_svg(title=f"shardfeed status {root}")
# With no addresses in it, the picture downloads no font.
Path(picture).write_text(re.sub(r"@font-face \{.*?\}|<!--.*?-->", "", svg, flags=re.DOTALL))
