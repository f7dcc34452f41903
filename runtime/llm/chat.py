"""Turns chat messages into the prompt that the model was trained on."""

import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mnnjax.frontend.errors import InputError, LimitError
from mnnjax.runtime.llm.config import Config, read_json

_TIMEOUT_SECONDS = 60
_ROLES = ("system", "user", "assistant")

type Message = Mapping[str, Any]


@dataclass(frozen=True)
class ChatFormat:
    template: str  # Jinja; if empty, `role_templates` apply
    variables: dict[str, Any]
    role_templates: dict[str, str]  # of exports up to MNN 3.3, where %s is the content
    system_prompt: str

    @staticmethod
    def from_config(config: Config, template: str, bos_token: str, eos_token: str) -> ChatFormat:
        """The arguments after `config` are the tokenizer file's, which the config overrides."""
        jinja, context_path = config.get_section("jinja"), config.resolve_file("context_file", "context.json")
        variables = {
            "bos_token": bos_token or jinja.get("bos", config.get("bos", "")),
            "eos_token": jinja.get("eos", eos_token),
            **jinja.get("context", {}),
            **(read_json(context_path) if context_path.exists() else {}),
        }
        role_templates = {role: config.get(f"{role}_prompt_template", "%s") for role in _ROLES}
        if role_templates["user"] == "%s":
            role_templates["user"] = config.get("prompt_template", "%s")
        template = jinja.get("chat_template", template)
        return ChatFormat(template, variables, role_templates, config.get("system_prompt", ""))

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        for message in messages:
            if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
                raise InputError(f"expected a dict with 'role' and 'content' for a message, got {message!r}")
        if self.system_prompt and not any(message["role"] == "system" for message in messages):
            messages = [{"role": "system", "content": self.system_prompt}, *messages]
        if self.template:
            given = {"messages": list(map(dict, messages)), "add_generation_prompt": True}
            return _render_in_subprocess(self.template, {**self.variables, **given, **variables})
        templates = self.role_templates
        turns = (templates.get(m["role"], "%s").replace("%s", str(m.get("content", "")), 1) for m in messages)
        return "".join([self.variables["bos_token"], *turns, templates["assistant"].partition("%s")[0]])


def _render_in_subprocess(template: str, variables: Mapping[str, Any]) -> str:
    try:
        request = json.dumps({"template": template, "variables": variables})
    except (TypeError, ValueError) as error:
        raise InputError(f"expected messages and template variables of JSON types: {error}") from None
    command = [sys.executable, "-P", str(Path(__file__).with_name("render_template.py"))]
    try:
        process = subprocess.run(
            command, input=request, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, check=True
        )
    except subprocess.SubprocessError as error:
        cause = str(getattr(error, "stderr", "") or "it exceeded its time or memory limit")
        raise LimitError(f"the chat template didn't finish: {cause.strip().splitlines()[-1]}") from None
    reply = json.loads(process.stdout.splitlines()[-1])
    if "error" in reply:
        raise InputError(f"the chat template failed on these messages: {reply['error']}")
    return reply["text"]
