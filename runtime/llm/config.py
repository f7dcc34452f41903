"""An export's merged configuration, and the files that it names."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mnnjax.frontend.errors import FormatError, UnsupportedError
from mnnjax.frontend.io.files import check_is_downloaded, read_file

CONFIG_NAME = "config.json"


@dataclass(frozen=True)
class Config:
    path: Path  # of config.json
    values: dict[str, Any]

    def get[V](self, key: str, default: V) -> V:
        """Return the value of `key`, which must have the type of `default`."""
        value: Any = self.values.get(key)
        if value is None:
            return default
        if type(value) is not type(default) and (type(value), type(default)) != (int, float):
            raise FormatError(f"expected a {type(default).__name__} for {key!r} in the config, got {value!r}")
        return value

    def get_section(self, key: str) -> Config:
        return Config(self.path, self.get(key, {}))

    def resolve_file(self, key: str, default: str) -> Path:
        """Return the real path of the file that `key` names, which must be in the export's directory."""
        name, directory = self.get(key, default), self.path.parent
        if "\0" not in name and not os.path.isabs(name) and ".." not in Path(name).parts:
            path = Path(os.path.realpath(directory / name))
            # A download cache links every file into one store.
            store = Path(os.path.realpath(self.path)).parent
            if path.is_relative_to(os.path.realpath(directory)) or path.parent == store:
                return path
        raise FormatError(f"expected a file inside {str(directory)!r} for {key!r}, got {name!r}")


def read_json(path: Path) -> dict[str, Any]:
    data = read_file(path)
    check_is_downloaded(data, repr(str(path)))
    try:
        values = json.loads(bytes(data))
    except (ValueError, RecursionError) as error:
        raise FormatError(f"{str(path)!r} is not valid JSON: {error}") from None
    if not isinstance(values, dict):
        raise FormatError(f"expected a JSON object in {str(path)!r}, got a {type(values).__name__}")
    return values


def read_config(source: str | os.PathLike[str]) -> Config:
    """Read a directory's config.json, and merge llm_config.json over it."""
    path = Path(source) / CONFIG_NAME if os.path.isdir(source) else Path(source)
    config = Config(path, read_json(path))
    model_config = config.resolve_file("llm_config", "llm_config.json")
    if not model_config.exists() and "architectures" in config.values:
        raise FormatError(f"{str(path)!r} belongs to a Hugging Face model; export it with MNN's llmexport.py")
    if model_config.exists() or "hidden_size" not in config.values:
        config = Config(path, config.values | read_json(model_config))
    _check_layout(config)
    return config


def _check_layout(config: Config) -> None:
    if not config.get("is_single", True):
        raise UnsupportedError("the export has one file per block (is_single is false); export it again")
    if (mask := config.get("attention_mask", "int")) not in ("float", "int"):
        raise UnsupportedError(f"expected the attention_mask 'float' or 'int', got {mask!r}")
    if (kind := config.get("attention_type", "full")) not in ("full", "sliding", "mix"):
        raise UnsupportedError(f"expected the attention_type 'full', 'sliding' or 'mix', got {kind!r}")
