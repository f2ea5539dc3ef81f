"""The keys of shardfeed.toml, with their defaults and ranges.

docs/4-reference/configuration.md explains them.
"""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from shardfeed.protocol.endpoint import DEFAULT_STATE_DIR, SOCKET_NAME, Address, parse_tcp

CONFIG_NAME = "shardfeed.toml"
ENCODER_NAME = "tokenizer.enc.bin"
HUB_PREFIX = "hf:"
T = TypeVar("T")


def parse_bind(text: str) -> Address:
    """Parse an entry of `server.bind`, such as `tcp://*:5555`. Raise ValueError if it is malformed."""
    return _parse_listening_address(text, example="tcp://127.0.0.1:5555")


def parse_host_and_port(text: str) -> Address:
    """Parse `server.metrics`, which has no scheme. Raise ValueError if it is malformed."""
    return _parse_listening_address(f"tcp://{text}", example="127.0.0.1:9464")


def _parse_listening_address(endpoint: str, example: str) -> Address:
    if (address := parse_tcp(endpoint)) is None:
        raise ValueError(f'it must look like "{example}", with a port from 1 to 65535')
    return address._replace(host="0.0.0.0") if address.host == "*" else address


def _as_list(value: object) -> object:
    return value if isinstance(value, list) else [value]


def _check_text(value: str) -> str:
    if not value or "\0" in value:
        raise ValueError("it must not be empty or hold a NUL")
    return value


def _check_path_or_false(value: object) -> object:
    if isinstance(value, str):
        return _check_text(value)
    if value is not False and value is not None:
        raise ValueError("it must be a path in quotes, or false")
    return value


def _check_source(value: object) -> object:
    """Check `bpe.source`. False becomes the empty string, which a user cannot give as a path."""
    if value is False:
        return ""
    if not isinstance(value, str):
        raise ValueError('it must be a path or "hf:NAME" in quotes, or false')
    return _check_text(value)


def _check_folder_or_false(value: object) -> object:
    """Check `text.dir`. False becomes the empty string, as for `bpe.source`."""
    return _check_path_or_false(value) or ""


def _check_bind(value: str) -> str:
    parse_bind(value)
    return value


def _check_host_and_port(value: str) -> str:
    parse_host_and_port(value)
    return value


def _check_mode(value: object) -> object:
    if not isinstance(value, str) or not re.fullmatch(r"(0o?)?[0-7]{3}", value):
        raise ValueError('it must be an octal mode in quotes, such as "0660"')
    return value


def _check_pattern(value: str) -> str:
    try:
        re.compile(value)
    except re.error as failure:
        raise ValueError(f"it is not a regular expression ({failure})") from None
    return value


List = Annotated[list[T], BeforeValidator(_as_list)]
"""A list, for which a single value may also stand."""
Text = Annotated[str, AfterValidator(_check_text)]
TokenId = Annotated[int, Field(ge=0, lt=1 << 31)]
Seconds = Annotated[float, Field(ge=0, le=86_400)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)

    def is_set(self, key: str) -> bool:
        """Return whether the file gives this key. The daemon may overrule a default, but not that."""
        return key in self.model_fields_set


class Server(Section):
    bind: List[Annotated[str, AfterValidator(_check_bind)]] = []
    state_dir: Text = DEFAULT_STATE_DIR
    retention_days: float = Field(default=14, ge=0)
    socket: Text | None = None
    socket_mode: Annotated[str, BeforeValidator(_check_mode)] = "0660"
    socket_group: Text | None = None
    metrics: Annotated[str, AfterValidator(_check_host_and_port)] | None = None
    secret_key: Text | None = None
    allowed_keys: Text | None = None
    insecure: bool = False
    feeders: int = Field(default=min(4, max(2, (os.cpu_count() or 1) // 2)), ge=1, le=64)
    hang_seconds: float = Field(default=20, ge=2, le=86_400)

    @property
    def hung_volume_seconds(self) -> float:
        """The time that a user's file may take to answer before `status` reports a hung volume."""
        return self.hang_seconds / 2


class Watch(Section):
    settle_seconds: Seconds = 0.5
    rescan_seconds: float = Field(default=10, gt=0, le=86_400)


class Shards(Section):
    dir: Text = "tokenized"
    dtype: Literal["uint16", "uint32"] = "uint16"
    separator: TokenId = 4
    separator_position: Literal["after", "before"] = "after"
    allow_zero_tail: bool = False
    index: bool = True
    exclude: List[Text] = []
    include: List[Text] = []


class TextFiles(Section):
    dir: Annotated[str, BeforeValidator(_check_folder_or_false)] = "text"
    column: Text | None = None


class Val(Section):
    path: Text = "val.bin"
    sources: List[Text] = ["*"]
    exclude: List[Text] = []
    reserved: List[Text] = []
    docs_per_source: int = Field(default=100, ge=1, le=10_000_000)
    group_by: Annotated[str, AfterValidator(_check_pattern)] | None = None
    format: Literal["raw", "llmc"] = "raw"


class Bpe(Section):
    source: Annotated[str, BeforeValidator(_check_source)] = "tokenizer"
    path: Text = "tokenizer.bpe.bin"
    encoder_path: Annotated[str | Literal[False] | None, BeforeValidator(_check_path_or_false)] = (
        None
    )
    special_tokens: List[Text] = []
    entries: Literal["text", "bytes"] = "text"
    matches_shards: bool = True

    @property
    def is_off(self) -> bool:
        """Whether `bpe.source` is false. There is then no table and no encoder file."""
        return not self.source


class Calibration(Section):
    dir: Text = "."
    dim: int = Field(default=640, ge=1, le=65_536)
    query_prefix: List[TokenId] = [2, 6]
    doc_prefix: List[TokenId] = [2, 7]
    bos: TokenId = 2
    eos: TokenId = 1
    pad: TokenId = 0
    partial_wait_seconds: Seconds = 60
    text_column: Text | None = None
    embedding_column: Text | None = None


class Sections(Section):
    server: Server = Field(default_factory=Server)
    watch: Watch = Field(default_factory=Watch)
    shards: Shards = Field(default_factory=Shards)
    text: TextFiles = Field(default_factory=TextFiles)
    val: Val = Field(default_factory=Val)
    bpe: Bpe = Field(default_factory=Bpe)
    calibration: Calibration = Field(default_factory=Calibration)


class Config(Sections):
    """The sections, and the root at which their relative paths start."""

    root: Path

    def resolve(self, path: str) -> Path:
        """Return a configured path as an absolute one. Links are not followed, so no file is touched."""
        return Path(os.path.normpath(self.root / os.path.expanduser(path)))

    @property
    def file(self) -> Path:
        return self.root / CONFIG_NAME

    @property
    def encoder_file(self) -> Path | None:
        """The path of the encoder file, or None if `bpe.encoder_path` turns it off."""
        if (path := self.bpe.encoder_path) is False:
            return None
        return self.resolve(path) if path else self.default_encoder_file

    @property
    def default_encoder_file(self) -> Path:
        return self.resolve(self.bpe.path).parent / ENCODER_NAME

    @property
    def state_dir(self) -> Path:
        return self.resolve(self.server.state_dir)

    @property
    def socket(self) -> Path:
        return (
            self.resolve(self.server.socket) if self.server.socket else self.state_dir / SOCKET_NAME
        )
