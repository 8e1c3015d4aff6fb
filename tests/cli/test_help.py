"""`--help`, as a terminal of each usual width shows it."""

import re
import shlex

import pytest
import typer
from typer.testing import CliRunner

from kvbaton_cli.commands.help.pages import PAGES
from kvbaton_cli.main import build_app

APP = build_app()
ROOT = typer.main.get_command(APP)
COMMANDS = {name: command for name, command in ROOT.commands.items() if not command.hidden}
MAX_FLAGS_WITHOUT_GROUPS = 12


def flags_of(name):
    return [each for each in COMMANDS[name].params if each.param_type_name == "option"]


def help_of(*words, columns=80):
    done = CliRunner().invoke(APP, list(words), env={"COLUMNS": str(columns)})
    assert done.exit_code == 0, done.output
    return done.output


@pytest.mark.parametrize("columns", [80, 120])
@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_whole_and_every_line_fits(name, columns):
    text = help_of(name, "--help", columns=columns)
    assert max(map(len, text.splitlines())) <= columns
    assert not re.search(r"\w-$", text, re.MULTILINE)
    rows = re.findall(r"^  (--\S+(?: --\S+)*)", text, re.MULTILINE)
    shown = {word.rstrip(",") for row in rows for word in row.split()}
    assert shown >= {spelling for flag in flags_of(name) for spelling in flag.opts}


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_a_sentence_a_group_and_the_variable_that_the_help_promises(name):
    flags = flags_of(name)
    for flag in flags:
        assert re.fullmatch(r"[A-Z].*\.", flag.help), flag.opts
        assert flag.envvar == "KVBATON_" + flag.opts[0][2:].upper().replace("-", "_")
        assert bool(flag.secondary_opts) == flag.is_flag
    assert PAGES[name].groups or len(flags) <= MAX_FLAGS_WITHOUT_GROUPS
    assert "Other flags:" not in help_of(name, "--help")


def test_no_group_names_a_flag_that_no_command_has():
    known = {flag.opts[0][2:] for name in COMMANDS for flag in flags_of(name)}
    groups = [names for page in PAGES.values() for names in page.groups.values()]
    assert set(" ".join(groups).split()) <= known


def test_the_first_page_has_every_command_with_its_whole_sentence():
    text = " ".join(help_of("--help").split())
    for name, command in COMMANDS.items():
        assert f"{name} {command.help.splitlines()[0]}" in text
    assert "Other commands:" not in text


def test_a_flag_shows_its_unit_its_choices_and_its_default():
    text = " ".join(help_of("serve", "--help").split())
    assert re.search(r"--drain-timeout SECONDS [^.]+\. Default: 600\.", text)
    assert re.search(r"--placement \{split,adaptive\} [^.]+\. Default: adaptive\.", text)
    assert re.search(r"--prefix-fetch, --no-prefix-fetch [^.]+\. Default: on\.", text)
    assert text.index("--port PORT") < text.index("--api-key KEY...") < text.index("--prefill N")


@pytest.mark.parametrize("words", [["-h"], ["--help=all"], ["m", "--no-such-flag", "--help"]])
def test_other_ways_to_ask_give_the_same_help(words):
    assert help_of("serve", *words) == help_of("serve", "--help")


@pytest.mark.parametrize("name", COMMANDS)
def test_the_examples_parse(name):
    assert PAGES[name].examples
    for example in PAGES[name].examples:
        assert shlex.split(example)[:2] == ["kvbaton", name]
        COMMANDS[name].make_context(name, shlex.split(example)[2:])
