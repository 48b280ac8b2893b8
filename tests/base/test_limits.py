"""The stated limits, and fuzzing of the two readers of text."""

import itertools
import json
import re
from functools import partial, reduce
from operator import getitem

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tensorops as to
from tensorops.ir.notation import resolve

VECTOR = np.ones(2)


def spec(*shape):
    return to.TensorSpec(shape, "float64")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to.einsum("i," * 100_000 + "i", VECTOR), "expression has more than 100,000 operands"),
        (lambda: to.einsum(*[VECTOR, [0]] * 100_001), "expression has more than 100,000 operands"),
        (lambda: to.Contraction("i", *[VECTOR] * 100_001), "operation has more than 100,000 operands"),
        (lambda: to.einsum("i" + " " * 2_000_000, VECTOR), "more than 2,000,000 characters"),
        (lambda: to.linalg.qr("ij->ix,xj" + " " * 2_000_000, VECTOR), "more than 2,000,000 characters"),
        (lambda: to.einsum("i" * 257, VECTOR), "term of the expression has more than 256 modes"),
        (lambda: to.einsum(VECTOR, itertools.count()), "list of labels has more than 256 modes"),
        (lambda: to.Contraction("...", spec(*[1] * 257)), "operand 0 has more than 256 modes"),
        (lambda: to.Contraction("i", spec(2**63)), "operand 0 has more than .* elements"),
        (lambda: to.Contraction("i,j", spec(2**50), spec(2**50)), "result has more than .* elements"),
        (lambda: to.einsum("i", VECTOR, workspace="9" * 400), "nor a limit such as"),
    ],
    ids=range(11),
)
def test_beyond_a_limit(call, message):
    with pytest.raises(ValueError, match=message) as caught:
        call()
    assert isinstance(caught.value, to.TensorOpsError)


def test_at_the_limits():
    assert len(resolve("i," * 99_999 + "i", [(2,)] * 100_000).inputs) == 100_000
    assert to.einsum("i->".ljust(2_000_000), VECTOR) == 2
    assert to.Contraction(spec(*[1] * 250, *[2] * 6), range(256), [255]).explain().flops == 64


def test_a_plan_file_beyond_its_limit(tmp_path):
    with (tmp_path / "plan.json").open("wb") as sparse:
        sparse.truncate(2**26 + 1)
    with pytest.raises(ValueError, match=r"plan\.json has more than 67,108,864 bytes"):
        to.Contraction("i", VECTOR).load_plan(tmp_path / "plan.json")


pieces = st.sampled_from([*"iijjkkIé,,, .->…\0$", "...", "->", "->"]) | st.characters()


@settings(max_examples=500)
@given(st.lists(pieces, max_size=9).map("".join), st.integers(0, 2))
def test_any_text_gives_numpys_result_or_our_error(text, broadcast):
    terms = text.partition("->")[0].split(",")
    ranks = [len(re.sub(r"[\s.]", "", term)) + broadcast * ("..." in term) for term in terms]
    operands = [np.arange(2**rank).reshape([2] * rank) for rank in ranks]
    # NumPy knows only 52 letters. These stand-ins sort as the labels do.
    labels = sorted({c for c in text if not c.isspace() and (c.isalpha() or not c.isascii()) and c not in "…→"})
    plain = re.sub(r"\s", " ", text).translate(dict(zip(map(ord, labels), "abcdefghi", strict=False)))
    try:
        expected = np.einsum(plain.replace("\0", "?"), *operands)
    except ValueError:
        with pytest.raises(to.TensorOpsError):
            to.einsum(text, *operands)
    else:
        np.testing.assert_array_equal(to.einsum(text, *operands), expected, strict=True)


EXPR, OPERANDS = "ij,jk,kl->li", [np.arange(9.0).reshape(3, 3) + n for n in range(3)]
leaves = st.none() | st.booleans() | st.integers() | st.integers(-1, 3) | st.floats() | st.text(max_size=4)
names = st.sampled_from(["cpu", "gemm", "kernels", "batch", "engine", "candidate", "device"])
junk = st.recursive(leaves | names, lambda inner: st.lists(inner) | st.dictionaries(names, inner), max_leaves=6)
reusing_the_file = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def whole(tmp_path):
    to.Contraction(EXPR, *OPERANDS).save_plan(tmp_path / "whole.json")
    return (tmp_path / "whole.json").read_bytes()


def check_refused_or_harmless(path, content):
    path.write_bytes(content)
    with to.Contraction(EXPR, *OPERANDS) as operation:
        try:
            operation.load_plan(path)
        except to.TensorOpsError as error:
            refusal = error
        else:
            refusal = None
        assert refusal is None or (isinstance(refusal, ValueError) and path.name in str(refusal))
        np.testing.assert_array_equal(operation.execute(*OPERANDS), np.einsum(EXPR, *OPERANDS))


def places_in(value):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [(key, *rest) for key, child in children for rest in [(), *places_in(child)]]


@reusing_the_file
@given(data=st.data())
def test_a_plan_file_with_any_value_changed_or_removed(whole, tmp_path, data):
    fields = json.loads(whole)
    section = data.draw(st.sampled_from(list(fields)))
    *parents, key = data.draw(st.sampled_from([place for place in places_in(fields) if place[0] == section]))
    if data.draw(st.integers(0, 4)):
        reduce(getitem, parents, fields)[key] = data.draw(junk)
    else:
        del reduce(getitem, parents, fields)[key]
    check_refused_or_harmless(tmp_path / "plan.json", json.dumps(fields).encode())


@reusing_the_file
@given(data=st.data())
def test_a_plan_file_with_any_bytes_spliced_in(whole, tmp_path, data):
    start, length = data.draw(st.integers(0, len(whole))), data.draw(st.sampled_from([0, 1, 2, 30, len(whole)]))
    inserted = data.draw(st.binary(max_size=3) | st.sampled_from([b"0", b"2", b"[" * 100_000, b"9" * 5000]))
    check_refused_or_harmless(tmp_path / "plan.json", whole[:start] + inserted + whole[start + length :])


def nested(container):
    return reduce(lambda inner, _: container(inner), range(5000), 0)


DEEP = {
    "list": nested(lambda inner: [inner]),
    "tuple": nested(lambda inner: (inner,)),
    "dict": nested(lambda inner: {0: inner}),
}


@pytest.mark.parametrize("container", DEEP)
@pytest.mark.parametrize(
    ("call", "keywords"),
    [
        (partial(to.einsum, "i", VECTOR), "optimize order casting memory_limit workspace engine tune_seconds device"),
        (partial(to.contract, "i", VECTOR), "optimize semiring conj constants dtype"),
        (partial(to.Contraction, "i", VECTOR), "optimize semiring memory_limit autotune jit"),
        (partial(to.Reduction, "i->", VECTOR), "op op_a"),
        (partial(to.elementwise_binary, "i,i", VECTOR, VECTOR), "on_zero op_ac"),
        (partial(to.ElementwiseBinary, "i,i", VECTOR, VECTOR, op_ac="safe_div"), "on_zero"),
        (partial(to.Map, "i->", np.sin, VECTOR), "reduce"),
        (to.defaults, "precision blocking"),
    ],
    ids=range(8),
)
def test_a_deeply_nested_keyword_is_named(call, keywords, container):
    for keyword in keywords.split():
        with pytest.raises(to.TensorOpsError, match=f"{keyword} has more than 32 levels of nesting"):
            call(**{keyword: DEEP[container]})


@pytest.mark.parametrize("keyword", ["conj", "constants", "dtype"])
def test_other_deeply_nested_arguments(keyword):
    with pytest.raises(to.TensorOpsError, match="levels of nesting"):
        to.Contraction("i", VECTOR, **{keyword: DEEP["list"]})


def test_a_path_that_holds_itself():
    path = []
    path += [path, path]
    with pytest.raises(ValueError, match="optimize has more than 32 levels of nesting"):
        to.einsum("i", VECTOR, optimize=path)
