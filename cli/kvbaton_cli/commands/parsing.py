"""Typer's classes for the commands, with kvbaton's own command line and help."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

from kvbaton_cli.commands.command_line import CommandLine, Takes
from kvbaton_cli.commands.help.text import command_help, root_help, usage_pieces
from kvbaton_cli.commands.model_argument import check_models, find_use_ending_in_model
from kvbaton_cli.commands.vllm.translation import Translator

_ONE_MODEL = (
    "This command takes one MODEL. For several, use `kvbaton serve`, or name the others in "
    "`kvbaton router --extra-models`."
)


class RootCommand(TyperGroup):
    """`kvbaton` itself, whose help lists the commands."""

    def get_help(self, ctx: Any) -> str:
        return root_help(self)


class Command(TyperCommand):
    """Rewrites its command line into one that Typer understands, and then lets Typer parse that.

    A list flag takes all the words up to the next flag. MODEL may follow the flags, as in
    `serve --api-key K MODEL`, so if the command has no other argument, the last word after a list
    flag may be the model. A command that runs or plans a model also takes vLLM's flags.
    """

    def get_help(self, ctx: Any) -> str:
        return command_help(self)

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return usage_pieces(self)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        params: list[Any] = self.get_params(ctx)
        arguments = [each.name for each in params if each.param_type_name == "argument"]
        options = {
            flag: each
            for each in params
            if each.param_type_name == "option"
            for flag in (*each.opts, *each.secondary_opts)
        }

        def takes(flag: str) -> Takes:
            return Takes.of(options[flag]) if flag in options else Takes.NOTHING

        translator = Translator(options, ctx) if "--max-model-len" in options else None
        line = CommandLine.split(args, translator.takes if translator else takes)
        if any(use.flag in ctx.help_option_names for use in line.uses):  # also vLLM's --help=all
            return super().parse_args(ctx, ["--help"])
        if translator:
            line = translator.translate(line)
        if unknown := [use.flag for use in line.uses if use.flag not in options]:
            return super().parse_args(ctx, unknown[:1])  # or its value would be taken for a model
        lists = [use for use in line.uses if takes(use.flag) is Takes.SEVERAL]
        if "model" in arguments and line.arguments:
            check_models(line.arguments, args, lists)
        if arguments == ["model"] and len(line.arguments) > 1:
            ctx.fail(_ONE_MODEL)
        lacks_model = "model" in arguments and not line.arguments
        if lacks_model and (use := find_use_ending_in_model(lists)):
            line.arguments.append(use.values.pop())
        return super().parse_args(ctx, line.join(takes))
