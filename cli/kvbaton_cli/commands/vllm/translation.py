"""Rewrites a command line in vLLM's terms into one in the command's own."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NoReturn

import typer

from kvbaton_cli.commands.command_line import CommandLine, Takes, Use
from kvbaton_cli.commands.vllm.config_file import read_config
from kvbaton_cli.commands.vllm.foreign_flags import FOREIGN_FLAGS, ForeignFlag, Verdict
from kvbaton_cli.commands.vllm.spelling import json_or_text, usual_flag, usual_values

# The Hugging Face client reads these at its first use, and the children of `serve` inherit them.
HUB_VARIABLES = {"--download-dir": "HF_HUB_CACHE", "--hf-token": "HF_TOKEN"}
_TRANSLATED = ("--config", "--model", "--speculative-config", *HUB_VARIABLES)
_OPTIMIZATION_LEVEL = re.compile(r"-O[0-9]")
_LOOKUP_METHODS = ("ngram", "ngram_gpu", "[ngram]")
_PLACES = {
    "router": "`kvbaton router`, and in router.args of the chart",
    "decode": "`kvbaton prefill` and `kvbaton decode`, and in workers.args of the chart",
    "serve": "`kvbaton serve`",
}


class Translator:
    """Translates for one command, whose own flags always keep their meaning.

    Each of vLLM's other flags is rewritten, or dropped if replies are the same without it, or
    refused with a usage error that says what to use instead. A flag that neither program has is
    left for Typer to refuse. No message quotes a value, since any word may be a key.
    """

    def __init__(self, options: Mapping[str, Any], ctx: typer.Context) -> None:
        """`options` has the command's parameters, under each of their spellings."""
        self._options = options
        self._ctx = ctx

    def takes(self, written: str) -> Takes:
        flag = usual_flag(written)
        if flag in self._options:
            return Takes.of(self._options[flag])
        if "." in flag or flag in _TRANSLATED:
            return Takes.ONE_UNLESS_FLAG
        return FOREIGN_FLAGS[flag].takes if flag in FOREIGN_FLAGS else Takes.NOTHING

    def translate(self, line: CommandLine) -> CommandLine:
        """It also prints a note for each flag that has no effect, and sets `HUB_VARIABLES`."""
        uses = [Use(usual_flag(use.flag), use.values) for use in line.uses]
        for use in uses:
            needs_value = self.takes(use.flag) is not Takes.NOTHING and use.flag != "--hf-token"
            if needs_value and not use.values:
                self._ctx.fail(f"Option {use.flag!r} requires an argument.")
        translated = CommandLine(list(line.arguments))
        for use in _with_dotted_flags_joined(self._with_config(uses, line)):
            if use.flag in self._options:
                translated.uses.append(Use(use.flag, usual_values(use.flag, use.values)))
            elif use.flag == "--model":
                translated.arguments += use.values
            else:
                translated.uses += self._replacements(use)
        return translated

    def _with_config(self, uses: list[Use], line: CommandLine) -> list[Use]:
        """A flag on the command line replaces the same flag in the file, as a model there does."""
        given = [use for use in uses if use.flag != "--config"]
        paths = [Path(use.values[0]).expanduser() for use in uses if use.flag == "--config"]
        replaced = {use.flag for use in given} | ({"--model"} if line.arguments else set())
        from_files = [use for path in paths for use in read_config(path, self.takes)]
        return [use for use in from_files if use.flag not in replaced] + given

    def _replacements(self, use: Use) -> list[Use]:
        """Returns the command's own flags that stand for one that it does not have."""
        if use.flag == "--hf-token" and "".join(use.values).lower() in ("", "true", "false"):
            return []  # the stored login is used anyway
        if use.flag in HUB_VARIABLES:
            os.environ[HUB_VARIABLES[use.flag]] = use.values[0]
            return []
        if use.flag == "--speculative-config":
            own = Use("--speculative-tokens", [self._num_draft_tokens(use.values[0])])
            return [own] if own.flag in self._options else self._replacements(own)
        if _OPTIMIZATION_LEVEL.fullmatch(use.flag):
            use = Use("--optimization-level", [use.flag[2:]])
        if foreign := FOREIGN_FLAGS.get(use.flag):
            self._judge(use, foreign)
            return []
        self._refuse_if_another_commands(use.flag)
        foreign = FOREIGN_FLAGS.get(use.flag.replace("--no-", "--", 1))
        if foreign is None or foreign.takes is not Takes.NOTHING:
            return [use]
        if foreign.verdict is Verdict.ALWAYS_ON:
            _note(use.flag, "that is always on")
        return []

    def _judge(self, use: Use, foreign: ForeignFlag) -> None:
        if use.values and use.values[0] in foreign.honoured_values:
            return
        if foreign.verdict is Verdict.NO_EFFECT:
            _note(use.flag, foreign.explanation)
        elif foreign.verdict is Verdict.REFUSED:
            what = f"this value of {use.flag}" if foreign.honoured_values else use.flag
            self._refuse(what, foreign.explanation)

    def _num_draft_tokens(self, value: str) -> str:
        given = json_or_text(value)
        items = given.items() if isinstance(given, dict) else ()
        config = {key.replace("-", "_"): inner for key, inner in items}
        if "num_speculative_tokens" not in config:
            self._ctx.fail("--speculative-config needs a JSON object with num_speculative_tokens.")
        if config.get("method", config.get("model")) not in _LOOKUP_METHODS:
            advice = 'use "method": "ngram", or leave the flag out; the tokens are the same'
            self._refuse("this method of --speculative-config", advice)
        return str(config["num_speculative_tokens"])

    def _refuse_if_another_commands(self, flag: str) -> None:
        """One process of vLLM takes the flags that are divided here among routers and workers."""
        commands: Mapping[str, Any] = getattr(self._ctx.find_root().command, "commands", {})
        for name, place in _PLACES.items():
            params = commands[name].params if name in commands else []
            if any(flag in (*each.opts, *each.secondary_opts) for each in params):
                self._ctx.fail(f"This command has no {flag}. It belongs after {place}.")

    def _refuse(self, what: str, advice: str) -> NoReturn:
        self._ctx.fail(f"kvbaton cannot honour {what}: {advice}. See docs/vllm.md.")


def _note(flag: str, reason: str) -> None:
    typer.echo(f"note: {flag} has no effect: {reason}", err=True)


def _with_dotted_flags_joined(uses: list[Use]) -> list[Use]:
    """Turns `--a.b.c 1` into `--a '{"b": {"c": 1}}'`, which adds to a JSON object given as --a."""
    objects: dict[str, dict[str, Any]] = {
        use.flag.split(".")[0]: {} for use in uses if "." in use.flag
    }
    others = []
    for use in uses:
        flag, *keys = use.flag.removesuffix("+").split(".")
        if flag not in objects or not use.values:
            others.append(use)
            continue
        is_list = use.flag.endswith("+")
        value = use.values[0].split(",") if is_list else json_or_text(use.values[0])
        for key in reversed(keys):
            value = {key: value}
        if not isinstance(value, dict):
            raise typer.BadParameter("it needs a JSON object", param_hint=flag)
        objects[flag] = _merged(objects[flag], value)
    return others + [Use(flag, [json.dumps(value)]) for flag, value in objects.items()]


def _merged(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, list) and isinstance(later, list):
        return earlier + later
    if not (isinstance(earlier, dict) and isinstance(later, dict)):
        return later
    return earlier | {key: _merged(earlier.get(key), value) for key, value in later.items()}
