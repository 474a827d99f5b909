"""Control characters in class names and file names are printed as text."""

import logging
import os
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sppcls.errors import UserError, format_truncated_list
from sppcls.reporting.terminal import format_table
from sppcls.runtime.console import EscapingFormatter, escape_line
from tests.commands.test_after_training import TIMM
from tests.helpers import TINY_RESNET, load_metrics, make_classes, run_command

NAME, ESCAPED_NAME = "a\x1b[2J\x07\r\x9b\u202e", r"a\x1b[2J\x07\r\x9b\u202e"


def find_control_characters(text):
    return {character for character in text if unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")}


@given(st.text(st.characters(categories=["Cc", "Cs", "Zl", "Zp", "Ll"])))
def test_escaping_is_complete_and_idempotent(text):
    escaped = escape_line(text)
    assert not find_control_characters(escaped) and escape_line(escaped) == escaped


@pytest.mark.parametrize("name", ["café au lait", "照片", "می\u200cخو", "👩\u200d🔬", r"C:\new\table", "a\u00a0b"])
def test_printable_names_are_unchanged(name):
    assert escape_line(name) == name


def test_a_name_cannot_add_a_line_to_a_list_or_misalign_a_table():
    assert format_truncated_list(["a\nb", "c"]) == r"a\nb, c"
    assert format_table([["a\n", "1"], ["bcd", "2"]]).splitlines() == [r"a\n   1", "bcd   2"]
    assert str(UserError("first", NAME)) == f"first\n{ESCAPED_NAME}"


def test_a_name_cannot_add_a_line_to_an_error_or_a_log_message():
    assert str(UserError("Cannot read a\nb.")) == r"Cannot read a\nb."
    assert EscapingFormatter().format(logging.makeLogRecord({"msg": "Skipping a\nb."})) == r"Skipping a\nb."


@pytest.mark.skipif(os.name != "posix", reason="Windows forbids these characters in paths")
def test_commands_print_control_characters_as_text_and_files_keep_them(tmp_path):
    root = make_classes(tmp_path / NAME, {NAME: 8, f"{NAME}2": 8}, shapes=[(40, 40)])
    (root / NAME / f"{NAME}.png").touch()
    run_directory = tmp_path / f"{NAME}-run"
    data, checkpoint = f"data.root={root}", f"checkpoint={run_directory}/best.ckpt"
    outputs = [
        run_command("train", *TINY_RESNET, data, f"output_dir={run_directory}"),
        run_command("eval", checkpoint, data, "logger=csv"),
        run_command("predict", checkpoint, f"input={root}"),
        run_command("predict", checkpoint, f"input={root}/missing", status=2),
        run_command("audit", *TIMM, "short_side=32", data),
    ]
    for output in outputs:
        assert ESCAPED_NAME in output and find_control_characters(output) == {"\n"}
    assert load_metrics(run_directory)["classes"] == [NAME, f"{NAME}2"]
