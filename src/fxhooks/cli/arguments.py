"""Reading the command line, and running the subcommand that it names."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Sequence
from typing import NoReturn

from fxhooks.cli.check import as_json, as_text, check, has_parity
from fxhooks.cli.models import FORMS
from fxhooks.cli.subject import Subject, prepare
from fxhooks.cli.usage import UsageError
from fxhooks.deploy.locations import cmake_dir
from fxhooks.display.picture import draw, picture_format
from fxhooks.display.summary import summary
from fxhooks.errors import FxHooksError, UnknownNameError

Result = tuple[int, str]


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command. The status is 0, 1 on a mismatch or a failed trace, or 2 on bad usage."""
    try:
        options = _parser().parse_args(argv)
        with contextlib.redirect_stdout(sys.stderr):  # what a model prints must not spoil --json
            status, text = options.run(options)
    except FxHooksError as error:
        print("fxhooks:", *str(error).split(), file=sys.stderr)
        return 2 if isinstance(error, UsageError | UnknownNameError) else 1
    encoding = sys.stdout.encoding or "utf-8"  # a name may have letters that the terminal lacks
    print(text.encode(encoding, "backslashreplace").decode(encoding))
    return status


def _subject(options: argparse.Namespace) -> Subject:
    return prepare(
        options.model,
        options.input,
        pretrained=options.pretrained,
        weights=options.weights,
        train=options.train,
    )


def _check(options: argparse.Namespace) -> Result:
    subject = _subject(options)
    stock, ours = check(subject, backward=options.backward, rtol=options.rtol, atol=options.atol)
    status = 0 if has_parity(ours) else 1
    if options.json:
        return status, json.dumps(as_json(subject, stock, ours), indent=2)
    return status, as_text(subject, stock, ours)


def _summary(options: argparse.Namespace) -> Result:
    subject = _subject(options)
    return 0, str(summary(subject.model, subject.args, subject.kwargs, where=options.where))


def _draw(options: argparse.Namespace) -> Result:
    try:
        picture_format(options.output)
    except (FxHooksError, ValueError, OSError) as error:
        raise UsageError(str(error)) from error
    subject = _subject(options)
    try:
        return 0, str(
            draw(subject.trace(), options.output, depth=options.depth, where=options.where)
        )
    except OSError as error:
        raise UsageError(f"Cannot write {options.output}: {error.strerror}.") from error


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")


def _at_least(minimum: int, convert: Callable[[str], float]) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not convert(text) >= minimum:
            raise argparse.ArgumentTypeError(f"must be at least {minimum}, not {text}")
        return convert(text)

    return number


def _parser() -> argparse.ArgumentParser:
    model = _Parser(add_help=False)
    model.add_argument("model", metavar="MODEL", help=FORMS)
    weights = model.add_mutually_exclusive_group()
    weights.add_argument("--pretrained", action="store_true", help="load a library's weights")
    weights.add_argument("--weights", metavar="FILE", help="load a state dict or a checkpoint")
    model.add_argument("--train", action="store_true", help="use train mode, not eval mode")
    model.add_argument(
        "--input",
        action="append",
        default=[],
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="a random input, such as 2x3x224x224 or input_ids=2x8:int64; repeat it for each "
        "argument (default: what the model is made for)",
    )

    parser = _Parser(prog="fxhooks", description="Trace a PyTorch model and keep its hooks alive.")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, run: Callable[[argparse.Namespace], Result], text: str, *parents: _Parser
    ) -> argparse.ArgumentParser:
        added = commands.add_parser(name, parents=parents, help=text, description=text)
        added.set_defaults(run=run)
        return added

    checker = command("check", _check, "compare stock FX and fxhooks with the eager model", model)
    checker.add_argument("--backward", action="store_true", help="compare gradients too")
    checker.add_argument("--rtol", type=_at_least(0, float), help="relative tolerance")
    checker.add_argument("--atol", type=_at_least(0, float), help="absolute tolerance")
    checker.add_argument("--json", action="store_true", help="print both reports as JSON")
    part = _Parser(add_help=False, parents=[model])
    part.add_argument(
        "--where",
        action="append",
        metavar="GLOB",
        help="show only what matches, such as 'layer1.**'; may be repeated",
    )
    command("summary", _summary, "list values with their names, shapes and source", part)
    drawer = command("draw", _draw, "draw the traced graph", part)
    drawer.add_argument(
        "-o", "--output", default="model.svg", help="an .svg, .png or .dot file (%(default)s)"
    )
    drawer.add_argument("--depth", type=_at_least(0, int), help="collapse modules at this depth")
    command("cmake-dir", lambda _: (0, str(cmake_dir())), "print where the CMake package is")
    return parser
