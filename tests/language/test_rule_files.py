"""Loading rule files: what they may look like, and what is said about those that are wrong."""

import codecs
import contextlib
import math
import os
import re
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from rule_helpers import run, write

from rewrite_engine import OpPattern, Rule, RuleError, Var, register
from rewrite_engine.api.rule_sets import rule_set
from rewrite_engine.frontends.pytorch.ops.dialect import TorchDialect
from rewrite_engine.language import registry
from rewrite_engine.language.loader import Loader
from rewrite_engine.language.query import compile_rule
from rewrite_engine.language.rule import RuleSet
from rewrite_engine.language.source import Source
from rewrite_engine.rules import FOLDER, PRELUDE, SETS
from rewrite_engine.writing.formatting import formatted

VERSION_1 = Path(__file__).parents[1] / "rules_v1"
CLEAN = "# Two signs.\nversion 1\n\nrule twice:\n    neg(neg(x)) => x  if rank(x) in [1, 2]\n"


def refusal(path):
    with pytest.raises(RuleError) as caught:
        for rule in rule_set(path).rules:
            compile_rule(rule)
    return caught.value


@pytest.mark.parametrize(
    "data",
    [
        codecs.BOM_UTF8 + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace("    ", "\t").replace(" => ", "\t=>\t"),
        CLEAN.replace("(x))", "(x,),)").replace("2]", "2,]").replace("=> x", "=> x,"),
        CLEAN.replace("Two signs", "−(−x) = x, 两个符号 🙂\u2028still a comment"),
        CLEAN.replace("    ", "\u00a0"),
        CLEAN.replace("x", "ξ"),
        CLEAN.replace("neg", "aten::neg"),
        CLEAN.rstrip() + " # No line end",
        CLEAN.replace("version 1", ""),
    ],
)
def test_untidy_files_load_as_clean_ones(tmp_path, data):
    assert run(write(tmp_path, data), lambda x: x.neg().neg().sin()).graph == "sin(x)"


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_other_encodings_are_refused_with_advice(tmp_path, encoding):
    error = refusal(write(tmp_path, f"{CLEAN}# café".encode(encoding)))
    assert "encod" in error.message and "save it as UTF-8" in error.message


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
def test_a_stray_byte_is_located(tmp_path, end, mark):
    data = mark + f"{CLEAN}# café".replace("\n", end).encode("latin-1")
    where = refusal(write(tmp_path, data)).location
    assert (where.line, where.column) == (6, 6)


# A `^` stands before the place at fault.
FAULTS = {
    "^rlue r: neg(x) => x": "found `rlue`; did you mean `rule`?",
    "rule r ^neg(x) => x": "expected `:`, found `neg`",
    "rule r: neg(x ^=> x": "`)`",
    "rule r: neg(x) =>^": "found the end of the file",
    "rule r: neg(x) => x ^$": "unexpected character '$'",
    "rule r: neg(x) -^> x": "arrow is `=>`",
    "rule r: neg(x) => x if rank(x) ^= 4": "compare with `==`",
    "rule r: neg(x) => x if is_float(x) ^&& rank(x) == 4": "write `and`",
    "rule r: neg(x) => x if ^!is_float(x)": "write `not`",
    "rule r: permute(x, (1^, 0)) => x": "a list is written `[a, b]`",
    "^// A comment.": "a comment starts with `#`",
    "rule r: neg(x) => x if ^rnak(x) == 4": "unknown function `rnak`; did you mean `rank`?",
    "cost neg(x) = ^qqqqq(x)": "unknown function `qqqqq`; import the module",
    "rule r: ^flip(x, along=[0]) => x": "no argument `along`; it takes (self, dims)",
    "^op neg(x: tensor)": "no argument `x`; it takes (self)",
    "rule r: ^aten.neg(x) => x": "write an op as `add`",
    'include ^"layout': "a string must end on its line",
    "include ^“layout”": "straight quotes",
    "^version 2": "reads version 1, not 2",
    '^include "layuot"': "did you mean `layout`?",
    '^include "mine.rule"': "did you mean `mine.rules`?",
    '^include "."': "not a plain file",
    '^include "mine.rules"': "in a cycle: mine.rules -> mine.rules",
    "rule r: ^sigmiod(x) => x": "unknown op `sigmiod`; did you mean `sigmoid`?",
    "rule r: ^pointwize(x) => x": "did you mean `pointwise`?",
    "rule r: ^nowhere::qqqqq(x) => x": "import the module that registers it",
    "rule r: ^transpose(x, 0, 1) => x": "rules see `transpose` as `permute`",
    "rule r: neg(x) => x if ^is_identiy(x)": "did you mean `is_identity`?",
    "rule r: ^cumsum(x, dimm=0) => x": "no argument `dimm`; did you mean `dim`?",
    "rule r: neg(x) => ^add(x, x, alpah=2)": "did you mean `alpha`?",
    'rule r: neg(x) => x if ^dtype(x) == "flaot32"': "dtype `flaot32`; did you mean `float32`?",
    'rule r: neg(x) => x if "torch.int8" != ^dtype(x)': "did you mean `int8`?",
    'forbid neg(x) if ^dtype(x) in ["int8", "half"]': "did you mean `float16`?",
    'fixed neg if ^dtype(self) == "long"': "did you mean `int64`?",
    'rule r: ^_to_copy(x, "float") => x': "did you mean `float32`?",
    'rule r: neg(x) => ^_to_copy(x, dtype="bf16")': "unknown dtype `bf16`",
    "rule r: ^neg(x, compose=1) => x": "no argument `compose`",
    "rule r: ^neg(x, y) => x": "takes (self), but is given 2",
    "rule r: ^cumsum(x) => x": "needs its argument `dim`; bind it",
    "rule r: ^cumsum(x, 0, dim=0) => x": "given twice",
    "rule r: cumsum(x, dim=0, ^dim=0) => x": "given twice",
    "rule r: cumsum(self=x, ^0) => x": "follows a keyword",
    "rule r: cumsum(..., ^0) => x": "`...` must come last",
    "rule r: neg(input) => ^inptu": "`inptu` is not bound by the pattern; did you mean `input`?",
    "rule r: neg(x) => x if ^y > 0": "`y` is not bound",
    "rule r: neg(x) => add(x, ^_)": "`_` has no value",
    "rule r: neg(x) => x ^rule r: abs(x) => x": "already a rule `r` at",
    "rule r: add(x, ^1 + 1) => x": "a pattern cannot compute",
    "rule r: neg(x) => ^neg?(x)": "belong in a pattern",
    "rule r: add(x, c) => add(x, ^c*(c + 1))": "put a space after `*`",
    "rule r: neg(^x as y) => x": "`as` names an op",
    "rule r: neg(x) as ^None => x": "cannot be a name",
    "rule r: neg(x) => x if ^rank(x, x)": "too many positional arguments",
    "rule r: cat(xs) => cat(xs) if ^rand(xs) > 1": "`rand` is an op.*did you mean `ran",
    "rule r: neg(x) => x if ^isnan(x)": "`isnan` is an op",
    "rule r: neg(x) => x where ^rank(x)": "`name = value`, or a relation",
    "rule r: permute(x, p) => x if not ^inverses(p, p)": "a `where` of its own",
    "^rule r: neg(x) => x where abs(y) = x": "use `given`",
    "^rule r: neg(x) => 0": "must be a tensor",
    "^rule r: x => neg(x)": "must be an op",
    "^rule r: neg(x), abs(y) => x, y": "shares no variable",
    "^rule r: neg(x), abs(x) => x": "needs 2 outputs",
    "^rule r: add(neg(x) as a, abs(x) as a) => x": "one name",
    "rule r: cat([*^neg(x)]) => x": "gives one tensor, where a list is needed",
    "^rule r: neg*(abs*(sin*(x))) => x": "over 256 patterns",
    "rule r: neg(^add?(1, x)) => x": "a variable or an op as its first argument",
    "rule r: neg(add?(x, ^abs?(y))) => x": "through their first arguments only",
    "^rule r: neg(x) => x given abs(add?(y, x))": "steps that may be skipped aside",
    "rule r: ^x => y given abs(add?(y, x))": "`x` is not bound",
    "rule r: neg(add?(x, abs(y) as f)) => ^f(x)": "`f` may be skipped",
    "^replace r: neg(x) <=> abs(x)": "cannot be two-way",
    "^rule r: neg(neg(x)) <=> x": "from right to left",
    "rule r: add(x, ^y) <=> neg(x)": "`y` is not bound.*from right to left",
    "^rule r: neg?(abs(x)) <=> abs(x)": "cannot have optional",
    "^rule r: permute(x, p) <=> permute(x, inverse(p))": "use a relation",
    f"rule r: add(x, ^{'9' * 5000}) => x": "too long",
    "commutative add, ^mull": "did you mean `mul`?",
    "commutative ^pointwise": "is a family",
    "^family relu = neg": "is an op",
    "^family described = neg": "`op` line",
    "family a = neg family b = a ^family a = b": "cannot hold `a`",
    "^op cumsum(self: tensor, dim: axsi)": "unknown role `axsi`; did you mean `axis`?",
    "^op cumsum(self: tensor, dimm: axis)": "did you mean `dim`?",
    "^op cumsum(self: tensor)": "give `dim` of `cumsum` a role",
    "^op cumsum(self: tensor, dim: rows)": "is no tensor: it cannot be `rows`",
    "op neg(self: tensor, ^self: fixed)": "two roles",
    "^op mean(self: fixed, dim: reduced)": "write `fixed mean`",
    "^fixed cumsum if dimm == 0": "did you mean `dim`?",
    "fixed cumsum ^where a = 1": "only `if`",
    "^op neg()": "at least one role",
    "^cost neg(abs(x)) = 1": "for one op",
    "^cost neg(x) = -1": "0 or more",
    "cost neg(x) = ^abs(x)": "`abs` is an op",
}


@pytest.mark.parametrize("marked", FAULTS, ids=lambda marked: marked[:50])
def test_a_fault_is_located_and_explained(tmp_path, marked):
    line = marked.replace("^", "")
    path = write(tmp_path, f"# A comment.\r\n\r\n{line}\r\n")
    error = refusal(path)
    assert re.search(".*".join(map(re.escape, FAULTS[marked].split(".*"))), error.message)
    assert str(error).startswith(f"{path}:3:{marked.index('^') + 1}: ")
    assert str(error).endswith(f"\n    {line}\n    {' ' * marked.index('^')}^")


def test_every_dtype_and_type_of_literal_may_be_named(tmp_path):
    dtypes = {str(d) for d in vars(torch).values() if isinstance(d, torch.dtype)}
    names = [*(name.removeprefix("torch.") for name in dtypes), "int", "float"]
    assert rule_set(write(tmp_path, f"rule r: add(x, c) => x if dtype(c) in {names}")).rules


def test_a_variable_with_a_misspelt_dtype():
    x = Var("x", dtype="flaot32")
    assert "did you mean `float32`?" in refusal(Rule("r", OpPattern("neg", x), x)).message


def test_the_caret_follows_tabs(tmp_path):
    assert str(refusal(write(tmp_path, "rule r:\n\tneg(x) =>\ty"))).endswith("\t         \t^")


def test_the_built_in_declarations_pass_the_checks_that_a_users_meet(tmp_path):
    pytest.importorskip("torchao.quantization.quant_primitives")  # The groups name its ops.
    pytest.importorskip("executorch.backends.arm.tosa.dialect")
    # These need their back ends' ops, and are checked in tests/targets.
    elsewhere = {FOLDER / "aten" / f"{name}.rules" for name in ("cadence", "cortex_m")}
    elsewhere |= {*FOLDER.glob("onnx/*"), FOLDER / "targets" / "onnxruntime.rules"}
    loaded = []
    for built_in in (FOLDER, tmp_path):
        loader = Loader(rules := RuleSet(), TorchDialect(rules), SETS, built_in)
        for path in [*PRELUDE, *sorted({*FOLDER.rglob("*.rules")} - elsewhere)]:
            loader.add_file(path)
        loaded.append((rules.families, [*rules.descriptions], rules.commutative, rules.conversions))
    assert loaded[0] == loaded[1]


def test_a_missing_file(tmp_path):
    assert "gone.rules: No such file" in str(refusal(tmp_path / "gone.rules"))


def test_includes_are_relative_and_read_once(tmp_path):
    (tmp_path / "parts").mkdir()
    write(tmp_path, CLEAN, "parts/twice.rules")
    write(tmp_path, 'include "twice.rules"', "parts/all.rules")
    path = write(tmp_path, 'include "parts/all.rules" include "parts/twice.rules" include "layout"')
    assert run([path, "layout"], lambda x: x.t().neg().neg().t().sin()).graph == "sin(x)"


def test_a_fault_in_an_included_file_names_that_file(tmp_path):
    inner = write(tmp_path, '\ninclude "mine.rules"', "other.rules")
    error = refusal(write(tmp_path, 'include "other.rules"'))
    assert str(error).startswith(f"{inner}:2:1: ")
    assert error.message.endswith("mine.rules -> other.rules -> mine.rules")


def test_an_edited_include_is_read_again(tmp_path):
    path = write(tmp_path, 'include "other.rules"')
    for text, graph in [("", "sin(neg(neg(x)))"), (CLEAN, "sin(x)")]:
        write(tmp_path, text, "other.rules")
        assert run(path, lambda x: x.neg().neg().sin()).graph == graph


def test_limits_of_size_and_nesting(tmp_path):
    assert not rule_set(write(tmp_path, "#" * 2**20)).rules
    assert "1,048,576 bytes" in refusal(write(tmp_path, "#" * (2**20 + 1))).message

    def nested(depth):
        return write(tmp_path, f"rule r: {'neg(' * depth}x{')' * depth} => x")

    assert run(nested(60), lambda x: x.neg()).graph == "neg(x)"
    assert "64 deep" in refusal(nested(65)).message
    assert "64 deep" in refusal(nested(5000)).message
    for number in range(40):
        write(tmp_path, f'include "{number + 1}.rules"', f"{number}.rules")
    assert "32 deep" in refusal(tmp_path / "0.rules").message


def test_a_file_reaches_only_registered_functions(tmp_path):
    for name in ("eval", "__import__", "getattr"):
        path = write(tmp_path, f"rule r: neg(x) => x if {name}('1')")
        assert f"unknown function `{name}`" in refusal(path).message


def test_registering_again_takes_effect(tmp_path, own_registry):
    path = write(tmp_path, "rule r: neg(neg(x)) => x if is_wanted(x)")
    for answer, graph in [(False, "sin(neg(neg(x)))"), (True, "sin(x)")]:
        register(name="is_wanted")(lambda x, answer=answer: answer)
        assert run(path, lambda x: x.neg().neg().sin()).graph == graph


def test_a_function_cannot_take_a_name_that_means_something(tmp_path, own_registry):
    register(name="mine")(math.sqrt)
    with pytest.raises(RuleError, match="`mine` is already registered by math"):
        register(name="mine")(lambda x: 0)
    with pytest.raises(RuleError, match="pass `register` a `name`"):
        register(lambda x: 0)
    with pytest.raises(RuleError, match=r"register\(name='mine'\)"):
        register("mine")
    register(name="sinh")(lambda x: x)
    assert "another name" in refusal(write(tmp_path, "rule r: neg(x) => sinh(x)")).message


VERSION_1_CASES = {
    "even_function": (lambda x: (-x).cosh(), "cosh(x)"),
    "either_order": (lambda x: (-x).fmax(x), "abs(x)"),
    "both_ways": (lambda x: x.sigmoid() * x, "silu(x)"),
    "lowered": (torch.expm1, "sub(exp(x), 1)"),
    "without_sinc": (torch.sinc, "where(eq(x, 0), ones_like(x), div("),
    "nested_cat": (lambda x: torch.cat([x, torch.cat([x, -x])]), "cat([x, x, neg(x)])"),
    "each_part": (lambda x: torch.cat([x, -x]).sign(), "cat([sign(x), sign(neg(x))])"),
    "two_roots": (lambda x: x.amax(0) * x.amin(0), "mul(getitem(aminmax(x, dim=0), 1), "),
    "from_sibling": (lambda x: x.erf() + x.erfc(), "add(erf(x), rsub(erf(x), 1))"),
    "solved": (lambda x: x.t().argmax(0), "argmax(x, 1)"),
    "open_ended": (lambda x: x.nan_to_num().isnan(), "zeros_like(x, dtype=torch.bool)"),
    "by_property": (lambda x: x.t().trace(), "trace(x)"),
}


@pytest.mark.parametrize("name", VERSION_1_CASES)
def test_version_1_rules_keep_their_meaning(name):
    function, expected = VERSION_1_CASES[name]
    graph, report = run(VERSION_1 / "rules.rules", lambda x: function(x))
    assert graph.startswith(expected)
    assert report.rules[name].matches


def test_version_1_declarations_keep_their_meaning():
    rules = VERSION_1 / "rules.rules"
    assert run(rules, lambda x: x.t().renorm(2, 0, 1.5).t()).graph == "renorm(x, 2, 1, 1.5)"
    assert run(rules, lambda x: x.t().tanh().t()).report.after.permutes == 2
    assert run(rules, lambda x: x.t().cumsum(0).t()).report.after.permutes == 2
    assert run(rules, lambda x: x.t().cumsum(1).t()).graph == "cumsum(x, 0)"
    assert run(rules, lambda x: x.erf()).report.after.cost == 6002.5


def test_the_version_1_files_use_every_statement():
    grammar = Path(registry.__file__).with_name("grammar.lark").read_text()
    text = "".join(path.read_text() for path in VERSION_1.iterdir())
    # The files are as they were released. These two came later, and other tests have them.
    words = set(re.findall(r'"([a-z]+)"', grammar)) - {"else", "is"}
    assert len(words) > 15 and words <= set(re.findall(r"\w+", re.sub("#.*", "", text)))


_TOKEN = re.compile(r"""\w+|"[^"]*"|<=>|=>|->|[=!<>]=|\.\.\.|[?*]\(|\S""")
_STATEMENTS = [
    _TOKEN.findall(re.sub(r"(?<=\d)\.\d+", "", statement))
    for path in sorted(VERSION_1.iterdir())
    for statement in re.split(r"\n(?=\w)", re.sub("#.*", "", path.read_text()))
    if statement.strip() and "include" not in statement
]
_WORDS = sorted({token for statement in _STATEMENTS for token in statement})


@st.composite
def damaged_statements(draw):
    """Random bytes seldom get past the parser; these often do."""
    tokens = list(draw(st.sampled_from(_STATEMENTS)))
    for _ in range(draw(st.integers(1, 3))):
        start = draw(st.integers(0, len(tokens)))
        other = draw(st.sampled_from(_STATEMENTS))
        begin = draw(st.integers(0, len(other)))
        piece = draw(
            st.sampled_from([[], other[begin : begin + 4], [draw(st.sampled_from(_WORDS))]])
        )
        tokens[start : start + draw(st.sampled_from([0, 1, 1, 4]))] = piece
    return " ".join(tokens).encode()


_VALUES = st.recursive(
    st.sampled_from(["x", "x", "y", "f", "_", "0", "-1", "None", "'a'", "[]", "*x", "..."]),
    lambda inner: st.builds(
        str.format,
        st.sampled_from(
            [
                *("neg({})", "add({}, {})", "neg?({})", "neg*({}) as y", "cat([{}, {}])"),
                *("(neg | abs)({}) as f", "f({})", "pointwise({})", "sum({}, dim={})", "[{}]"),
                *("rank({})", "inverses({}, {})", "{} + {}", "{}[{}]", "[{} for y in {}]"),
                *("({} if {} else x)", "({} or {})", "{}[{}:]", "{} ** {}", "{} not in {}"),
                *("[{} for y, f in zip(x, y) if {}]", "sum({} for y in {})", "neg.default({})"),
                *("weight(rank={}) as y", "twice({})", "split({}, {})", "range({})", "0 < {} < {}"),
            ]
        ),
        inner,
        inner,
    ),
    max_leaves=4,
)
_GRAMMATICAL = st.builds(
    lambda form, *values: form.format(*values).encode(),
    st.sampled_from(
        [
            *("rule r: {} => {}", "rule r: {} <=> {}", "replace r: add(x, {}) => {}"),
            *("rule r: neg(x), {} => x, {}", "rule r: {} => x given {}", "cost {} = {}"),
            *("rule r: add(x, y) => {} if {}", "rule r: neg(x) => x where {} = {}"),
            *("forbid {} if {}", "op neg(self: tensor) if {}", "rule r: neg(x) => x where {}"),
            *("rule r: neg(x) => {} given not {}", "phase 2 replace r: [{} for x in y] => {}"),
            *("pattern twice(x) = {} rule r: twice(y) => {}", "rule r: cat({}) => {}"),
            "pattern twice(x) = neg(neg(x)) or abs?(x) rule r: {} => x if {}",
        ]
    ),
    _VALUES,
    _VALUES,
)


@pytest.mark.fuzz
@settings(
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", 300)),
    derandomize="FUZZ_EXAMPLES" not in os.environ,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
@given(data=st.one_of(st.binary(), st.text().map(str.encode), damaged_statements(), _GRAMMATICAL))
def test_any_bytes_give_rules_or_a_located_error(tmp_path, data):
    path = write(tmp_path, data)
    try:
        loaded = rule_set(path)
        for rule in loaded.rules + loaded.costs:
            compile_rule(rule)
    except RuleError as error:
        where = error.location
        assert where.file == str(path)
        assert where.line >= 1 and 1 <= where.column <= len(where.text) + 1
        assert where.text in str(error)
    with contextlib.suppress(RuleError):
        source = Source("", data)
        again = Source("", formatted(source).encode())
        assert again.parse() == source.parse() and formatted(again) == again.text
