"""Runs the `mnnjax` command in this process."""

import json

from typer.testing import CliRunner

from mnnjax.runtime.cli.commands import app


def cli(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def report(*arguments, status=0):
    result = cli(*arguments, "--json", status=status)
    assert result.stderr == ""
    return json.loads(result.stdout)
