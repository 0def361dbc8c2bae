"""The ``fxhooks`` command: reading the command line, and running the subcommand that it names."""

import argparse
import contextlib
import sys
from collections.abc import Sequence
from typing import NoReturn

from fxhooks.cli.check import check
from fxhooks.cli.models import FORMS
from fxhooks.cli.subject import Subject
from fxhooks.cli.usage import UsageError
from fxhooks.deploy.locations import cmake_dir
from fxhooks.display.picture import draw, picture_format
from fxhooks.display.summary import summary
from fxhooks.errors import FxHooksError, UnknownNameError


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0, 1 on a mismatch or a failed trace, or 2 on bad usage."""
    try:
        options = _parser().parse_args(argv)
        with contextlib.redirect_stdout(sys.stderr):  # what a model prints must not spoil --json
            status, result = _run(options)
    except FxHooksError as error:
        print("fxhooks:", *str(error).split(), file=sys.stderr)
        return 2 if isinstance(error, UsageError | UnknownNameError) else 1
    encoding = sys.stdout.encoding or "utf-8"  # a name may have letters that the terminal lacks
    print(str(result).encode(encoding, "backslashreplace").decode(encoding))
    return status


def _run(options: argparse.Namespace) -> tuple[int, object]:
    """The exit status, and what to print."""
    if options.command == "cmake-dir":
        return 0, cmake_dir()
    for name in ("rtol", "atol", "depth"):
        if not (value := vars(options).get(name) or 0) >= 0:
            raise UsageError(f"--{name} must be at least 0, not {value}.")
    if options.command == "draw":
        try:
            picture_format(options.output)  # before the model, which may take long
        except (FxHooksError, ValueError, OSError) as error:
            raise UsageError(str(error)) from error
    subject = Subject(options)
    if options.command == "check":
        return check(subject, options)
    if options.command == "summary":
        return 0, summary(subject.model, *subject.inputs, where=options.where)
    try:
        return 0, draw(subject.trace(), options.output, depth=options.depth, where=options.where)
    except OSError as error:
        raise UsageError(f"Cannot write {options.output}: {error.strerror}.") from error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="fxhooks", description="Trace a PyTorch model and keep its hooks alive.")
    commands = parser.add_subparsers(dest="command", required=True)
    checker, lister, drawer, _ = (
        commands.add_parser(name, help=text, description=text)
        for name, text in (
            ("check", "compare stock FX and fxhooks with the eager model"),
            ("summary", "list values with their names, shapes and source"),
            ("draw", "draw the traced graph"),
            ("cmake-dir", "print where the CMake package is"),
        )
    )
    for each in (checker, lister, drawer):
        each.add_argument("model", metavar="MODEL", help=FORMS)
        weights = each.add_mutually_exclusive_group()
        weights.add_argument("--pretrained", action="store_true", help="load a library's weights")
        weights.add_argument("--weights", metavar="FILE", help="load a state dict or a checkpoint")
        each.add_argument("--train", action="store_true", help="use train mode, not eval mode")
        text = (
            "a random input, such as 2x3x224x224 or input_ids=2x8:int64; repeat it for each "
            "argument (default: what the model is made for)"
        )
        each.add_argument("--input", action="append", metavar="[NAME=]SHAPE[:DTYPE]", help=text)
    for each in (lister, drawer):
        text = "show only what matches, such as 'layer1.**'; may be repeated"
        each.add_argument("--where", action="append", metavar="GLOB", help=text)
    checker.add_argument("--backward", action="store_true", help="compare gradients too")
    checker.add_argument("--rtol", type=float, help="relative tolerance")
    checker.add_argument("--atol", type=float, help="absolute tolerance")
    checker.add_argument("--json", action="store_true", help="print both reports as JSON")
    drawer.add_argument("-o", "--output", default="model.svg", help="an .svg, .png or .dot file")
    drawer.add_argument("--depth", type=int, help="collapse modules at this depth")
    return parser
