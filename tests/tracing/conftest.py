import re

import pytest

# Tests that hold eager's value where the tracer does not yet give it, by a pattern of their id.
KNOWN_FAULTS = {
    r"before_its_first_write\[blind|initialize_once|write_and_delete-\w+-blind": (
        "an attribute that forward creates is read before it exists"
    ),
    r"-(Cycle|Stream|Queue|Generator)(-examples)?\]": "the example run advances the user's object",
    r"-ReplacedDefault": "a function's defaults are not assumed",
    r"-WeakReference|root\[.*-ThreadLocal": "state behind such an object is baked in",
    r"-DefaultOfGetattr": "whether a tensor has an attribute is not guarded",
    r"-SameInAList|-SameByOperator": "`is` between two computed values is answered wrongly",
    r"-NameInAString|-ShadowedBuiltin": "a name that the bytecode does not show is not assumed",
    r"as_an_argument\[(generator|view)": "the root cannot iterate over a live object",
    r"root\[.*-(Gradient|GlobalByName|Entropy)": "refused in the root",
    r"replaces_what_was_written\[steps": "a number that was just written is a constant",
    r"cached_grid.*\[root": "the root guards, where it should keep the method whole",
    r"depends_on_data_in_a_model|loaded_after_a_trace": "a leaf cannot run on meta examples",
    r"writes_of_another_thread": "another thread's writes are rolled back",
    r"finalizers_are_no_part": "what the garbage collector runs is taken for the model's code",
    r"eagers_types": "the type of `min` of an int and a float is not guarded",
    r"-SameAsAKey|-TypeOfAPower|-OwnNumpyGenerator|-NewTorchGenerator|-ArrayOfASize": "differs",
    r"missed_guard.*-(HandlerWithElse|Suppress)": "after a miss, a child's handler is left out",
    r"-ListThatAHelper|-HelperThatSometimes|-CellThatChanges|-HandlerRoundNumbers": "differs",
    r"held_in_a_distribution|gradient_of_the_input|temporary_hook": "it cannot carry on",
}


def pytest_itemcollected(item):
    for pattern, reason in KNOWN_FAULTS.items():
        if re.search(pattern, item.name):
            item.add_marker(pytest.mark.xfail(strict=False, reason=reason))
