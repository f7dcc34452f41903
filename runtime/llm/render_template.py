"""A script that renders one chat template: a JSON request on standard input, a JSON reply on standard output.

Templates come from strangers. Jinja's sandbox keeps them from Python's objects, and this process's limits
bound their time and memory.
"""

import json
import re
import sys
from contextlib import suppress
from datetime import datetime
from typing import Any, NoReturn

from jinja2.sandbox import ImmutableSandboxedEnvironment

_CPU_SECONDS, _MEMORY_BYTES, _MAX_LENGTH = 3, 1 << 30, 1 << 24


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def render_template(template: str, variables: dict[str, Any]) -> str:
    """The environment is that of Hugging Face transformers, which the templates are written for."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": lambda f: datetime.now().strftime(f),
    }
    template = re.sub(r"(\{%-?\s*)generation(\s*-?%\})", r"\1if true\2", template)  # marks text for training
    template = re.sub(r"(\{%-?\s*)endgeneration(\s*-?%\})", r"\1endif\2", template)
    text = environment.from_string(template).render(variables)
    if len(text) > _MAX_LENGTH:
        raise ValueError(f"expected at most {_MAX_LENGTH} characters, got {len(text)}")
    return text


if __name__ == "__main__":
    with suppress(ImportError, ValueError, OSError):  # the caller's timeout remains
        import resource

        resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    try:
        reply = {"text": render_template(**json.load(sys.stdin))}
    except Exception as error:
        reply = {"error": f"{type(error).__name__}: {error}"[:500]}
    print(json.dumps(reply))
