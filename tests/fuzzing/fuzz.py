"""Write random models, and compare each with its trace: python tests/fuzzing/fuzz.py --count 1000

Anything other than eager's behaviour or an error of fxhooks is a failure. Failures are shrunk and
grouped by the templates that are left. The exit status is 1 if there is any.
"""

import argparse
import ast
import dataclasses
import sys
import time
from collections import Counter
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

from fuzzing import programs, twins


@dataclasses.dataclass
class Kind:
    """Failures with one symptom, whose source holds the templates of one shrunk program."""

    outcome: twins.Outcome
    program: programs.Program
    seeds: list[int]

    def covers(self, outcome, program):
        has_templates = programs.templates(self.program) <= programs.templates(program)
        return outcome.symptom == self.outcome.symptom and has_templates

    def headline(self):
        templates = sorted(each.replace("\n", " ") for each in programs.templates(self.program))
        seeds = ", ".join(map(str, self.seeds[:5]))
        return f"{len(self.seeds)} x {self.outcome.symptom} (seed {seeds}): {' | '.join(templates)}"

    def __str__(self):
        return f"{self.headline()}\n\n{readable(self.program)}\n\n{self.outcome.detail}\n"


def readable(program):
    return ast.unparse(ast.parse(programs.source(program)))


def shrink(program, outcome, compare=twins.compare):
    """The simplest program that was found to have the same symptom, and its outcome."""
    tried = set()
    while True:
        for candidate in programs.simpler(program):
            source = programs.source(candidate)
            if source not in tried:
                tried.add(source)
                found = compare(source)
                if found.symptom == outcome.symptom:
                    program, outcome = candidate, found
                    break
        else:
            return program, outcome


def fuzz(seeds, *, without=None, max_kinds=30, compare=twins.compare):
    """The outcome for each seed, and the kinds of failure, the most frequent first."""
    outcomes, kinds = {}, []
    for seed in seeds:
        program = programs.generate(seed, without)
        outcome = outcomes[seed] = compare(programs.source(program))
        if outcome.verdict != twins.FAILED:
            continue
        kind = next((each for each in kinds if each.covers(outcome, program)), None)
        if kind:
            kind.seeds.append(seed)
        elif len(kinds) < max_kinds:
            program, outcome = shrink(program, outcome, compare)
            kinds.append(Kind(outcome, program, [seed]))
    return outcomes, sorted(kinds, key=lambda kind: -len(kind.seeds))


def report(outcomes, kinds, brief):
    for kind in kinds:
        print(kind.headline() if brief else f"{'=' * 100}\n{kind}")
    grouped = {seed for kind in kinds for seed in kind.seeds}
    rest = {}
    for seed, outcome in outcomes.items():
        if outcome.verdict == twins.FAILED and seed not in grouped:
            rest.setdefault(outcome.symptom, []).append(seed)
    for symptom, seeds in rest.items():
        print(f"{len(seeds)} x {symptom} (seed {', '.join(map(str, seeds[:5]))}): not shrunk")
    verdicts = Counter(each.verdict for each in outcomes.values())
    print()
    for verdict, count in verdicts.most_common():
        print(f"{count:6} {count / len(outcomes):6.1%}  {verdict}")
    refused = verdicts[twins.REFUSED_TRACE] + verdicts[twins.REFUSED_CALL]
    print(f"Share of refusals: {refused / len(outcomes):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--start", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=500, help="how many examples to run")
    parser.add_argument("--kinds", type=int, default=30, help="how many failures to shrink")
    parser.add_argument("--brief", action="store_true", help="one line for each kind of failure")
    parser.add_argument("--show", action="store_true", help="print each source and its outcome")
    parser.add_argument(
        "--without",
        metavar="REGEX",
        help="leave out the templates that match; a seed then gives another program",
    )
    options = parser.parse_args()
    if options.count < 1:
        parser.error("--count must be at least 1")
    torch.set_num_threads(1)
    began, seeds = time.process_time(), range(options.start, options.start + options.count)
    outcomes, kinds = fuzz(seeds, without=options.without, max_kinds=options.kinds)
    for seed, outcome in outcomes.items() if options.show else ():
        source = readable(programs.generate(seed, options.without))
        print(f"# Seed {seed}\n{source}\n\n{outcome.verdict}. {outcome.detail}\n")
    report(outcomes, kinds, options.brief)
    print(f"{(time.process_time() - began) / options.count * 1000:.1f} ms of CPU for each example")
    return int(any(each.verdict == twins.FAILED for each in outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
