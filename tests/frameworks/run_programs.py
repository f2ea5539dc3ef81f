"""Run the train.py of each folder that is named, all in one interpreter, to import the frameworks once.

Each program runs in its own folder as `__main__`, and what it prints is left there in RANK.txt, or in
alone.txt if there is no torchrun.
"""

import os
import runpy
import sys
from contextlib import chdir, redirect_stdout

if __name__ == "__main__":
    for folder in sys.argv[1:]:
        with (
            chdir(folder),
            open(f"{os.environ.get('RANK', 'alone')}.txt", "w") as output,
            redirect_stdout(output),
        ):
            runpy.run_path("train.py", run_name="__main__")
