"""Lists the commands, flags and config keys. It reads the release's insides, so it runs only there."""

from typer.main import get_command

from shardfeed.daemon.cli.main import app
from shardfeed.daemon.config.schema import Sections
from tests.compatibility.programs import run


def flags(command):
    return [flag for option in command.params for flag in option.opts if flag.startswith("-")]


def main():
    group = get_command(app)
    commands = {name: flags(command) for name, command in group.commands.items()}
    return {"flags": flags(group), "commands": commands, "config": Sections().model_dump()}


if __name__ == "__main__":
    run(main)
