"""The command: what it prints, and its exit status."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from fxhooks.cli import main
from fxhooks.cli.models import load_model
from fxhooks.cli.subject import make_inputs, parse_input
from fxhooks.cli.usage import UsageError

MODELS = """
import itertools

import torch
from torch import nn

calls = itertools.count()


def blocks():
    print("building")
    return nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 2))


def digits():
    return nn.Sequential(nn.Conv2d(1, 1, 5), nn.Flatten(), nn.Linear(24 * 24, 2))


def sized(width, *, depth=1):
    return nn.LazyLinear(width)


def broken():
    raise RuntimeError("two\\nlines")


class Tokens(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 4)

    def forward(self, ids, scale=None, *, mask=None):
        x = self.table(ids)
        if mask is not None:
            x = x * mask[..., None] * scale
        return x if x.shape[1] > 2 else -x


class Branches(nn.Module):
    def forward(self, x):
        return x if "e" in str(x) else -x


def unrepeatable():
    model = nn.Sequential(nn.Linear(4, 4))
    model[0].register_forward_hook(lambda _, args, output: output + next(calls))
    return model
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "cli_models.py").write_text(MODELS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(command):
        status = main(command.split())
        return status, *capsys.readouterr()

    yield run
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


def test_check_shows_both_tracers_side_by_side(run):
    status, out, _ = run("check cli_models:blocks --train --backward")
    assert status == 0
    assert out.splitlines() == [
        "cli_models:blocks on 2x4",
        "",
        "                              stock FX  fxhooks",
        "----------------------------  --------  -------",
        "Traces                        yes       yes",
        "Module calls that fire hooks  4 of 5    5 of 5",
        "Mismatches                    1         0",
        "Parity with eager             no        yes",
        "",
        "Module  stock FX   fxhooks",
        "------  ---------  -------",
        "0       lost hook  ok",
    ]


def test_json_is_all_that_goes_to_stdout(run):
    status, out, err = run("check cli_models:blocks --json --input 5x4")
    result = json.loads(out)
    assert (status, result["ok"], result["inputs"], err) == (0, True, ["5x4"], "building\n")
    assert result["fxhooks"]["mismatches"] == [] and not result["stock"]["ok"]
    assert [(m["path"], m["kind"]) for m in result["stock"]["mismatches"]] == [("0", "lost hook")]


@pytest.mark.parametrize("inputs", ["", "--input 2x5:long --input 1 --input mask=2x5:bool"])
def test_inputs_are_the_tracers_examples(run, inputs):
    status, out, _ = run(f"check cli_models:Tokens {inputs}")
    assert status == 0 and "stock FX cannot trace it: TraceError" in out


def test_a_mismatch_or_a_failed_trace_is_status_1(run):
    status, out, _ = run("check cli_models:unrepeatable")
    assert status == 1 and "output differs in 8 of 8 values" in out
    assert run("check cli_models:unrepeatable --atol 100")[0] == 0
    status, out, _ = run("check cli_models:Branches --input 3")
    assert status == 1 and "fxhooks cannot trace it" in out
    status, _, err = run("draw cli_models:Branches --input 3 -o model.dot")
    assert status == 1 and "cli_models.py" in err and err.count("\n") == 1


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("", "required: command"),
        ("inspect", "invalid choice"),
        ("check", "required: MODEL"),
        ("check resnet50", "MODEL must be torchvision:NAME"),
        ("check no_such_package:model", "No module named 'no_such_package'"),
        ("check cli_models:missing", "has no attribute 'missing'"),
        ("check cli_models:broken", "RuntimeError: two lines"),
        ("check cli_models:calls", "gives a count, not an nn.Module"),
        ("check cli_models:Tokens --pretrained", "a factory loads its own"),
        ("check missing.py", "There is no file 'missing.py'"),
        ("check cli_models.py", "several models: Branches, Tokens. Name a class"),
        ("check cli_models.py:Token", "The nearest are 'Tokens'"),
        ("check cli_models.py:sized", "'cli_models.py:sized(width=...)'"),
        ("check cli_models.py:sized(2,height=1)", "unexpected keyword argument 'height'"),
        ("check cli_models.py:sized(2)", "Give a shape"),
        ("check cli_models.py:sized(print(1))", "literal arguments"),
        ("check cli_models.py:sized(2", "literal arguments"),
        ("check cli_models.py:calls(2)", "takes no arguments"),
        ("check cli_models:Tokens --weights none.pt", "Cannot read --weights none.pt: No such"),
        ("check timm:resnet18 --pretrained --weights w.pt", "not allowed with"),
        ("check cli_models:Branches", "Give a shape"),
        ("check cli_models:Tokens --input 2x1,024", "--input must look like"),
        ("check cli_models:Tokens --input 0x3", "at least 1"),
        ("check cli_models:Tokens --input 2x3:nn", "'nn' is not a dtype"),
        ("check cli_models:Tokens --input 2x3", "does not run on 2x3; give another --input"),
        ("check cli_models:Tokens --input ids=2 --input ids=3", "gives ids twice"),
        ("check cli_models:Tokens --atol nan", "must be at least 0"),
        ("summary cli_models:Tokens --json", "unrecognized arguments"),
        ("draw cli_models:Tokens -o model.txt", "must end in .svg"),
        ("draw cli_models:Tokens -o missing/model.dot", "Cannot write missing/model.dot"),
        ("draw cli_models:Tokens --depth deep", "invalid int value"),
    ],
)
def test_a_bad_argument_is_status_2_and_one_line(run, command, message):
    status, out, err = run(command)
    assert (status, out) == (2, "")
    assert err.startswith("fxhooks: ") and err.count("\n") == 1 and message in err


@pytest.mark.parametrize("library", ["torchvision", "timm"])
def test_models_of_a_library(run, library):
    pytest.importorskip(library)
    status, out, _ = run(f"check {library}:resnet18 --input 1x3x32x32 --json")
    assert status == 0
    assert "layer1" in [each["path"] for each in json.loads(out)["stock"]["mismatches"]]
    assert "[2, 3, 224, 224]" in run(f"summary {library}:resnet18")[1]
    status, _, err = run(f"check {library}:resnt18")
    assert status == 2 and "'resnet18'" in err


def test_a_missing_library_is_named(run, monkeypatch):
    monkeypatch.setitem(sys.modules, "timm", None)
    assert run("check timm:resnet18") == (
        2,
        "",
        "fxhooks: This model needs timm: pip install timm\n",
    )


@pytest.mark.parametrize("flags", ["", "--pretrained"])
def test_a_transformers_model(run, flags):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=16)
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    status, out, _ = run(f"check hf:./tiny --json {flags}")
    assert status == 0 and json.loads(out)["inputs"] == ["input_ids=2x8:int64"]


STUDENT = """
from torch import nn
from torch.nn import Linear


class Student(nn.Module):
    def __init__(self, width=3, sizes=(2,)):
        super().__init__()
        self.fc = Linear(width, sizes[0])

    def forward(self, x):
        print(self.fc.bias.tolist())
        return self.fc(x)


Alias = Student

if __name__ == "__main__":
    raise SystemExit("trains for a week")
"""


@pytest.mark.parametrize(
    ("model", "shapes"),
    [
        ("student.py", "[2, 3]  [2, 2]"),
        ("./student.py:Student", "[2, 3]  [2, 2]"),
        ("student.py:Student(width=7)", "[2, 7]  [2, 2]"),
        ("student.py:Student(5,sizes=[4])", "[2, 5]  [2, 4]"),
        ("my-runs/types.py", "[2, 3]  [2, 2]"),
    ],
)
def test_a_file_is_a_model(run, model, shapes):
    Path("my-runs").mkdir()
    for path in ("student.py", "my-runs/types.py"):
        Path(path).write_text(STUDENT)
    status, out, _ = run(f"summary {model}")
    assert status == 0 and shapes in out
    assert hasattr(sys.modules["types"], "ModuleType")


@pytest.mark.parametrize("line", ["from cli_parts import WIDTH", "from .cli_parts import WIDTH"])
def test_a_file_finds_its_neighbours(run, line):
    Path("cli_package").mkdir()
    Path("cli_package/__init__.py").touch()
    Path("cli_package/cli_parts.py").write_text("WIDTH = 6")
    Path("cli_package/net.py").write_text(f"import torch\n{line}\nnet = torch.nn.Linear(WIDTH, 1)")
    assert "[2, 6]" in run("summary cli_package/net.py")[1]


@pytest.mark.parametrize("model", ["cli_zoo/net.py", "cli_zoo/__init__.py:Student"])
def test_a_file_that_its_package_imports_runs_once(run, model):
    Path("cli_zoo").mkdir()
    Path("cli_zoo/__init__.py").write_text("from .net import Student")
    Path("cli_zoo/net.py").write_text(f"import cli_zoo\nprint('imported')\n{STUDENT}")
    status, _, err = run(f"summary {model}")
    assert status == 0 and err.count("imported") == 1


@pytest.mark.parametrize("model", ["NET.PY", "TorchVision:ResNet18", "TIMM:ResNet18"])
def test_letter_case_does_not_matter(run, model):
    if ":" in model:
        pytest.importorskip(model.partition(":")[0].lower())
    Path("NET.PY").write_text(STUDENT)
    assert load_model(model, False)[1][0] in (["2x3"], ["2x3x224x224"])


@pytest.mark.parametrize(
    "text",
    ["2X13", " 2 x 13 ", "2\u00d713", "2*13", "2,13", "(2, 13,)", "torch.Size([2, 13])", "[2,13]"],
)
def test_spellings_of_a_shape(text):
    assert parse_input(text) == (None, [2, 13], None)
    assert parse_input(f"Ids = {text} : torch.Int64") == ("Ids", [2, 13], torch.int64)


@pytest.mark.parametrize("text", ["2 13", "1,024", "2x3,4", "2.5", "-1x3", "2x", "()"])
def test_a_shape_that_could_be_misread_is_refused(text):
    with pytest.raises(UsageError, match="must look like"):
        parse_input(text)


def test_tokens_cover_the_table_that_they_index():
    class Embeds(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.kinds, self.words = (nn.Embedding(n, 2) for n in (1, 3, 5000))

        def forward(self, ids, *, kinds):
            return self.one(ids * 0) + self.kinds(kinds) + self.words(ids.view(2, -1))

    (ids,), kwargs = make_inputs(["2x100:long", "kinds=2x100:long"], Embeds())
    assert 2500 < ids.max() < 5000 and kwargs["kinds"].unique().tolist() == [0, 1, 2]


def test_a_terminal_that_lacks_a_letter(run, monkeypatch):
    Path("greek.py").write_text(STUDENT.replace("fc", "\u03c6"), encoding="utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(["summary", "greek.py"]) == 0 and rb"\u03c6" in sys.stdout.buffer.getvalue()


def test_a_script_that_exits_when_it_is_imported(run):
    Path("script.py").write_text("raise SystemExit('needs --data')")
    assert run("check script.py") == (
        2,
        "",
        "fxhooks: Cannot build script.py: SystemExit: needs --data\n",
    )


def test_a_default_image_is_of_a_size_that_the_model_takes(run):
    assert "[2, 1, 28, 28]" in run("summary cli_models:digits")[1]


def test_torchvisions_default_input_follows_the_model_and_not_its_weights():
    pytest.importorskip("torchvision")
    with torch.device("meta"):
        assert load_model("torchvision:vit_h_14", False)[1] == [["2x3x224x224"]]


@pytest.mark.parametrize(
    ("family", "sizes", "expected"),
    [
        ("AST", {"max_length": 36, "num_mel_bins": 26}, "input_values=2x36x26"),
        ("VideoMAE", {"image_size": 32, "num_frames": 4}, "pixel_values=2x4x3x32x32"),
    ],
)
def test_default_inputs_of_audio_and_video_models(run, family, sizes, expected):
    transformers = pytest.importorskip("transformers")
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    getattr(transformers, f"{family}Config")(**small, **sizes).save_pretrained("tiny")
    assert json.loads(run("check hf:./tiny --json")[1])["inputs"] == [expected]


def test_summary_and_draw(run):
    status, out, _ = run("summary cli_models:blocks")
    assert status == 0 and "\n  0.1 " in out and "BatchNorm1d" in out and "38 parameters" in out
    out = run("summary cli_models:Tokens --where table --where neg --input 2x2:long")[1]
    assert [line.split()[0] for line in out.splitlines()[2:4]] == ["table", "neg"]
    assert "cli_models.py:" in out and "(root)" not in out
    status, _, err = run("summary cli_models:Tokens --where tabel")
    assert status == 2 and "The nearest are 'table'" in err
    assert run("draw cli_models:blocks -o model.dot --depth 1")[:2] == (0, "model.dot\n")
    picture = Path("model.dot").read_text()
    assert "0: Sequential  [2, 4]" in picture and "BatchNorm1d" not in picture
    assert run("draw cli_models:blocks -o model.dot --where 0.1")[0] == 0
    assert "Linear" not in Path("model.dot").read_text()


def test_python_dash_m_prints_the_cmake_directory(tmp_path):
    command = [sys.executable, "-m", "fxhooks", "cmake-dir"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert list(Path(printed.stdout.strip()).glob("fxhooks*.cmake"))
