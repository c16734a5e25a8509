"""The command line on .onnx files, external data, and working without torch."""

import contextlib
import json
import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from onnx_models import assert_close, feed_for, ops, parsed, session
from processes import python
from typer.testing import CliRunner

from rewrite_engine import ModelError, optimize
from rewrite_engine.cli.commands import app
from rewrite_engine.cli.model_files import read_model

GRAPH = """(float[n,40,30] x) => (float[n,20,30] y) {
    t = Transpose<perm=[0,2,1]>(x) m = Mul(t, scale)
    u = Transpose<perm=[0,2,1]>(m) y = MatMul(w, u) }"""


def model():
    return parsed(GRAPH, scale=(30, 40), w=(20, 40))


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_is_the_model(path):
    feed = feed_for(model(), n=2)
    assert_close(session(path).run(None, feed), session(model()).run(None, feed))
    assert "Transpose" not in ops(onnx.load(path))


@pytest.fixture
def apart(tmp_path):
    """A model whose weights are in a file beside it."""
    (tmp_path / "in").mkdir()
    path = tmp_path / "in" / "m.onnx"
    onnx.save(model(), path, save_as_external_data=True, location="m.onnx.data")
    return path


WITHOUT_TORCH = """
import sys
from rewrite_engine.cli.commands import app

if sys.argv[1] == "absent":
    sys.modules["torch"] = None
for line in sys.argv[2:]:
    print("status", app(line.split(), standalone_mode=False) or 0)
assert not sys.modules.get("torch")
"""


@pytest.mark.parametrize("torch", ["installed", "absent"])
def test_the_onnx_route_never_imports_torch(tmp_path, torch):
    onnx.save(model(), tmp_path / "m.onnx")
    (tmp_path / "own.rules").write_text("rule undo: Neg(Neg(x)) => x")
    lines = ["optimize m.onnx -o out.onnx --verify --report r.html", "rules own.rules", "targets"]
    lines += ["explain m.onnx --rule undo --rules own.rules"]
    lines += ["check own.rules"] if torch == "installed" else ["rules", "demo"]
    done = python("-c", WITHOUT_TORCH, torch, *lines, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("status 0") == 5 and "both models agree" in done.stdout
    assert ("need torch" in done.stderr) == (torch == "absent")
    assert_is_the_model(tmp_path / "out.onnx")


def test_external_data_is_written_beside_the_output(apart, tmp_path):
    before = files_in(tmp_path)
    done = command("optimize", apart, "-o", tmp_path / "out.onnx", "--verify", "--json")
    assert json.loads(done.stdout)["after"]["permutes"] == 0
    assert files_in(apart.parent) == before
    apart.with_suffix(".onnx.data").unlink()
    assert_is_the_model(tmp_path / "out.onnx")
    assert (tmp_path / "out.onnx.data").stat().st_size == 4 * (1200 + 800)


def test_in_place_the_old_data_is_not_written_over(apart):
    data = apart.with_suffix(".onnx.data").read_bytes()
    assert command("optimize", apart, "-o", apart).exit_code == 0
    assert apart.with_suffix(".onnx.data").read_bytes() == data
    assert_is_the_model(apart)


def test_no_output_may_be_the_external_data(apart):
    before = files_in(apart.parent)
    done = command("optimize", apart, "-o", apart.with_suffix(".onnx.data"))
    assert done.exit_code == 1 and "also uses it" in done.output
    assert files_in(apart.parent) == before


def test_a_proto_without_its_data_keeps_its_references(apart):
    result = optimize(onnx.load(apart, load_external_data=False))
    assert result.report.after.permutes == 0
    feed = feed_for(model(), n=2)
    onnx.save(result.model, new := apart.with_name("new.onnx"))
    assert_close(session(new).run(None, feed), session(apart).run(None, feed))
    with pytest.raises(ModelError, match="does not say where its external data is"):
        optimize(result.model, verify=True)


def test_a_weight_is_read_only_if_it_is_folded(apart):
    loaded = ir.load(apart)
    result = optimize(loaded)
    tensors = {name: value.const_value for name, value in loaded.graph.initializers.items()}
    assert tensors["w"].raw is None and tensors["scale"].raw is not None
    assert result.model.graph.initializers["w"].const_value is tensors["w"]


def over_2_gb(folder):
    """Its table is a hole in its file, and so takes no room."""
    large = parsed(
        """(int64[n,3] ids) => (float[n,3,1024] y) {
        e = Gather(table, ids) t = Transpose(e) r = Cos(t) y = Transpose(r) }"""
    )
    table = large.graph.initializer.add(name="table", data_type=1, dims=[600_000, 1024])
    table.data_location = onnx.TensorProto.EXTERNAL
    table.external_data.add(key="location", value="table")
    with (folder / "table").open("wb") as file:
        file.truncate(600_000 * 4096)
    onnx.save(large, folder / "large.onnx")
    return folder / "large.onnx"


@pytest.mark.fuzz
def test_a_model_over_2_gb(tmp_path):
    path = over_2_gb(tmp_path)
    result = optimize(ir.load(path))
    assert [node.op_type for node in result.model.graph] == ["Gather", "Cos"]
    assert result.model.graph.initializers["table"].const_value.raw is None
    if "FUZZ_EXAMPLES" in os.environ:
        done = command("optimize", path, "-o", tmp_path / "out.onnx", "--verify")
        assert "both models agree" in done.output
        assert (tmp_path / "out.onnx.data").stat().st_size == 600_000 * 4096
        (tmp_path / "out.onnx.data").unlink()


def relocate(path, location):
    proto = onnx.load(path, load_external_data=False)
    for weight in proto.graph.initializer:
        next(entry for entry in weight.external_data if entry.key == "location").value = location
    path.write_bytes(proto.SerializeToString())


def moved_out(path):
    return path.with_suffix(".onnx.data").rename(path.parent.parent / "secret")


def cut_weight(path):
    whole = model()
    whole.graph.initializer[0].raw_data = bytes(100)
    onnx.save(whole, path)


DAMAGE = {
    "no ONNX model, or is cut short": lambda p: p.write_bytes(model().SerializeToString()[:3000]),
    "lacks a graph": lambda path: path.write_bytes(b""),
    "it is no ONNX model": lambda path: path.write_text("version https://example/lfs\n"),
    "cannot read it": lambda path: path.unlink(),
    "has 100 bytes, but needs 4,800": cut_weight,
    "is missing": lambda path: path.with_suffix(".onnx.data").unlink(),
    "is cut short: m.onnx.data": lambda path: os.truncate(path.with_suffix(".onnx.data"), 5000),
    "outside the model's folder: ../secret": lambda p: moved_out(p) and relocate(p, "../secret"),
    "outside the model's folder: /": lambda path: relocate(path, str(moved_out(path))),
    "outside the model's folder: m": lambda p: p.with_suffix(".onnx.data").symlink_to(moved_out(p)),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_file_gets_a_clear_error_and_nothing_is_written(apart, tmp_path, message):
    DAMAGE[message](apart)
    (output := tmp_path / "out.onnx").write_bytes(b"precious")
    before = files_in(tmp_path)
    done = command("optimize", apart, "-o", output)
    assert done.exit_code == 1 and done.output.startswith(f"error: {apart}: ")
    assert message in done.output and done.output.count("\n") == 1
    assert files_in(tmp_path) == before


@pytest.mark.fuzz
def test_a_file_with_any_byte_changed_is_refused_or_taken(tmp_path):
    small = parsed(GRAPH.replace("0,30", ",3"), scale=(3, 4), w=(2, 4)).SerializeToString()
    random, taken = np.random.default_rng(0), 0
    for _ in range(count := int(os.environ.get("FUZZ_EXAMPLES", "100"))):
        data = bytearray(small)
        data[random.integers(len(data))] = random.choice(
            [0, 1, 2, 7, 127, 255, random.integers(256)]
        )
        (tmp_path / "m.onnx").write_bytes(data)
        with contextlib.suppress(ModelError):
            source = read_model(tmp_path / "m.onnx")
            taken += len(source.files(optimize(source.model).model, tmp_path / "out.onnx"))
    assert 0 < taken < count


def test_a_failed_verification_writes_nothing(apart, tmp_path):
    (rules := tmp_path / "wrong.rules").write_text("replace sum: Mul(a, b) => Add(a, b)")
    before = files_in(tmp_path)
    done = command("optimize", apart, "-o", tmp_path / "out.onnx", "--verify", "--rules", rules)
    assert done.exit_code == 1 and "output `y` is" in done.output
    assert files_in(tmp_path) == before
