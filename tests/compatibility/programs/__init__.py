"""Programs that run in either environment, and so use nothing that the release lacks."""

import json


def run(main):
    """Call `main` with the request on standard input, and print its answer."""
    print(json.dumps(main(**json.loads(input()))), flush=True)
