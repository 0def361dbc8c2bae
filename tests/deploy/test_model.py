"""fxhooks::Model, against the eager model. See cpp/model_cases.cpp."""

import copy
import json
import zipfile

import pytest
import torch
from deploy.cpp_programs import Events, attempt, case_names, run, set_weights, wave
from deploy.exported_models import Trainee, Zoo, register_flat_hook, replace_all

from fxhooks.deploy.export import export
from fxhooks.objects.nesting import tensors_in

ZOO_POINTS = ["", "stem", "act", "branch", "other_name", "same", "split", "append", "unused"]
ZOO_POINTS += ["layers.0"]


def zoo_arguments(batch):
    return wave(batch, 4), {"bias": wave(batch, 4, phase=1)}


@pytest.fixture(scope="module")
def zoo(built, tmp_path_factory):
    model, path = set_weights(Zoo()), tmp_path_factory.mktemp("zoo") / "zoo.pt2"
    export(model, zoo_arguments(1), path, where=["", "**"])
    return model, path


@pytest.fixture(scope="module")
def trainee(built, tmp_path_factory):
    model, path = set_weights(Trainee()), tmp_path_factory.mktemp("trainee") / "any name"
    export(model, wave(4, 2, 3), path, where="*")
    return model, path


@pytest.fixture
def compare(built, tmp_path):
    def compare(exported, args, hooks):
        model, path = copy.deepcopy(exported[0]), exported[1]
        torch.save(tensors_in(args), tmp_path / "inputs.pt")
        words = [word for hook in hooks for word in hook]
        printed = run(built / "cases", "run_with_hooks", path, tmp_path / "inputs.pt", *words)

        event = Events()
        for action, side, point in hooks:
            hook = {
                "read": lambda tensors, name=f"{side} {point}": event(name, tensors),
                "change": lambda tensors: [tensors[0].mul_(2), *tensors[1:]],
                "replace": replace_all,
            }[action]
            register_flat_hook(model.get_submodule(point), side, hook)
        torch.manual_seed(0)
        with torch.no_grad():
            for _ in range(2):
                event("outputs", tensors_in(model(*args)))
                event("inputs", tensors_in(args))
        event.assert_printed(printed)

    return compare


def read_all(points):
    return [("read", side, point) for point in points for side in ("pre", "post")]


@pytest.mark.parametrize("case", case_names("model_cases.cpp", "check_"))
def test_case(built, zoo, case):
    run(built / "cases", case, zoo[1])


def test_hook_points_are_the_modules_that_run(built, zoo):
    printed = run(built / "cases", "list_hook_points", zoo[1])
    assert [json.loads(line)[0] for line in printed.splitlines()] == ZOO_POINTS


def test_without_hooks(zoo, compare):
    compare(zoo, zoo_arguments(3), [])


@pytest.mark.parametrize("batch", [1, 2, 37])
def test_reading_everything(zoo, compare, batch):
    compare(zoo, zoo_arguments(batch), read_all(ZOO_POINTS))


@pytest.mark.parametrize(
    "hooks",
    [
        [("replace", "pre", ""), ("replace", "post", "")],
        [("replace", "pre", "act")],
        [("replace", "pre", "branch"), ("replace", "post", "other_name")],
        [("replace", "post", "same")],
        [("replace", "pre", "split"), ("replace", "post", "split")],
        [("change", "post", "stem"), ("change", "post", "branch"), ("change", "post", "")],
    ],
    ids=lambda hooks: " ".join(hooks[0]),
)
def test_replacing(zoo, compare, hooks):
    compare(zoo, zoo_arguments(3), hooks + read_all(ZOO_POINTS))


@pytest.mark.parametrize("batch", [1, 5])
def test_train_mode_with_state_randomness_and_a_squeeze(trainee, compare, batch):
    compare(trainee, (wave(batch, 2, 3),), [("replace", "post", "norm"), *read_all(["drop"])])


def test_a_batch_of_one_shares_its_state_with_the_other_sizes(built, trainee):
    model, sizes, event = copy.deepcopy(trainee[0]), (3, 1, 1, 4, 1), Events()
    torch.manual_seed(0)
    for size in sizes:
        event("outputs", model(wave(size, 2, 3)))
    event.assert_printed(run(built / "cases", "run_batches", trainee[1], *sizes))


def edit_manifest(source, target, changes):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            if name.endswith("_metadata.json"):
                entries = json.loads(data) | changes
                data = json.dumps({key: value for key, value in entries.items() if value})
            new.writestr(name, data)


def loading_error(built, path):
    result = attempt(built / "cases", "list_hook_points", path)
    assert result.returncode == 1
    assert "Sanitizer" not in result.stderr
    assert str(path) in result.stderr
    return result.stderr


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"fxhooks.format": "2"}, "is in format 2, and these headers read formats up to 1"),
        ({"fxhooks.format": None}, "fxhooks.export did not write it"),
        ({"fxhooks.inputs": "many"}, "is damaged: its entry 'inputs'"),
    ],
)
def test_a_file_of_another_kind(built, zoo, tmp_path, changes, message):
    edit_manifest(zoo[1], tmp_path / "other.pt2", changes)
    assert message in loading_error(built, tmp_path / "other.pt2")


def test_a_missing_or_cut_file(built, zoo, tmp_path):
    path = tmp_path / "model.pt2"
    assert "There is no file" in loading_error(built, path)
    path.write_bytes(zoo[1].read_bytes()[:1000])
    assert "Cannot load" in loading_error(built, path)
