"""A rule that does not match its operator is an error or a caveat, and never a wrong figure."""

import dataclasses
import itertools

import pytest
import torch
from torch import Tensor

from gputwin._pytorch.bridge import BRIDGE
from gputwin._pytorch.catalog import Entry
from gputwin._pytorch.compat import MismatchError
from gputwin._pytorch.native import bridge as native
from gputwin._pytorch.ops import registration
from gputwin._pytorch.ops.registry import Registry
from gputwin._pytorch.ops.rules import Family, Outs, Scratch, Target
from gputwin._pytorch.ops.rules.binding import Schema, Unbound
from gputwin._runtime.runtime import RUNTIME

MIB = 2**20
NUMBERS = itertools.count()
LIBRARY = torch.library.Library("gputwin_rules", "DEF")


def schema(signature):
    name = f"op{next(NUMBERS)}"
    LIBRARY.define(f"{name}{signature}")
    return Schema(f"gputwin_rules::{name}")


def operator_with_scratch(signature, rule, kernel=lambda self, *rest: self.clone()):
    """A new operator, registered as one of PyTorch's own with this scratch rule would be."""
    own = schema(signature)
    LIBRARY.impl(own.name.partition("::")[2], kernel, "CPU")
    spec = native.Spec(own.name, "CUDA", native.Route.HOST)
    spec.scratch = registration.scratch_planner(own, Unbound(rule).bind(own))
    native.register_operators([spec])
    return own.operator()


def temporary_mib(call, *arguments):
    x = torch.ones(2, 3, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call(x, *arguments)
    return (torch.cuda.max_memory_allocated() - before) // MIB


def caveats():
    return [text for text, _ in RUNTIME.record._caveats]


def mib_for_each_row(scratch: Scratch, rows: int):
    scratch.alloc(rows * MIB)


def test_a_rule_follows_an_argument_that_moves():
    before = operator_with_scratch("(Tensor self, int rows, int step) -> Tensor", mib_for_each_row)
    after = operator_with_scratch("(Tensor self, int step, int rows) -> Tensor", mib_for_each_row)
    assert temporary_mib(before, 4, 2) == temporary_mib(after, 2, 4) == 4


@pytest.mark.parametrize("changed", ["int count", "int[] rows", "int? rows"])
def test_an_argument_that_is_renamed_or_retyped_fails_at_registration(changed):
    with pytest.raises(MismatchError, match=r"a rule needs .*`rows`"):
        operator_with_scratch(f"(Tensor self, {changed}) -> Tensor", mib_for_each_row)


@pytest.mark.parametrize("rule", [lambda self, *rest: None, lambda self, rows=1: None])
def test_a_rule_cannot_take_arguments_by_position_or_do_without_them(rule):
    with pytest.raises(TypeError, match="could hide a change"):
        Unbound(rule).bind(schema("(Tensor self, int rows) -> Tensor"))


def test_a_kernel_must_account_for_a_new_required_argument():
    own = schema("(Tensor self, int shift) -> Tensor")
    with pytest.raises(MismatchError, match="ignores `shift`"):
        Unbound(lambda self: self, unused=()).bind(own)
    assert Unbound(lambda self: self, unused=["shift"]).bind(own)(("x", 1), None) == "x"


def test_a_kernel_refuses_a_new_optional_argument_only_when_it_is_used():
    own = schema("(Tensor self, Tensor? mask=None, int shift=0) -> Tensor")
    kernel = Unbound(lambda self: self, unused=()).bind(own)
    assert kernel(("x", None, 0), None) == "x"
    for arguments, name in (("x", torch.ones(2), 0), "mask"), (("x", None, 1), "shift"):
        with pytest.raises(NotImplementedError, match=f"the argument `{name}`"):
            kernel(arguments, None)


def test_annotations_tell_the_target_and_the_outs_from_arguments():
    def rule(gpu: Target, target: Tensor, outs: Outs, **others):
        return gpu, target, outs, others

    own = schema("(Tensor self, Tensor target, *, Tensor(a!) out) -> Tensor(a!)")
    assert Unbound(rule).bind(own)(("x", "y", "z"), "card") == ("card", "y", ("z",), {"self": "x"})


def reads_a_third_dimension(scratch: Scratch, self: Tensor):
    scratch.alloc(self.shape[2])


def test_a_rule_that_fails_on_a_valid_call_is_a_caveat():
    operator = operator_with_scratch("(Tensor self) -> Tensor", reads_a_third_dimension)
    assert temporary_mib(operator) == 0
    (caveat,) = caveats()
    assert operator.name() in caveat and "IndexError" in caveat and "too low" in caveat


def test_a_wrong_call_gets_its_kernels_error_and_no_caveat():
    operator = operator_with_scratch(
        "(Tensor self) -> Tensor", reads_a_third_dimension, lambda self: self.sum(2)
    )
    with pytest.raises(IndexError, match="Dimension out of range"):
        temporary_mib(operator)
    assert not caveats()


@pytest.mark.parametrize(
    "call",
    [
        lambda x: x.sum().sort(),
        lambda x: x.sum().topk(1),
        lambda x: x[:, :0].topk(0),
        lambda x: x[:0].index_put_((x[0, :0].long(),), x[:0], accumulate=True),
        lambda x: torch.layer_norm(x[:, :0].requires_grad_(), (0,)).sum().backward(),
    ],
)
def test_rules_cope_with_scalars_and_empty_tensors(call):
    call(torch.ones(2, 3, device="cuda"))
    assert not caveats()


def test_a_rule_is_asked_once_for_each_target(capability):
    asked = []

    def rule(scratch: Scratch):
        asked.append((scratch.target.card.capability, scratch.target.flags.cudnn))

    operator = operator_with_scratch("(Tensor self) -> Tensor", rule)
    for cudnn in True, True, False, True:
        with torch.backends.cudnn.flags(enabled=cudnn):
            temporary_mib(operator)
    capability(7, 5)
    temporary_mib(operator)
    assert asked == [((9, 0), True), ((9, 0), False), ((7, 5), True)]


def registry_of(declare, absent=()):
    family = Family()
    declare(family)
    entries = [
        Entry(name, ["CUDA"], True, False, "", "", False, False) for name in ("mm", "mm.out")
    ]
    profile = dataclasses.replace(BRIDGE.profile, absent_operators=frozenset(absent))
    return Registry([family], entries, profile)


@pytest.mark.parametrize("name", ["matrix_product", "mm.inplace", "_product_*"])
def test_a_rule_for_a_missing_operator_fails_unless_the_profile_expects_that(name):
    with pytest.raises(MismatchError, match="which it lacks"):
        registry_of(lambda family: family.widen(name))
    assert not registry_of(lambda family: family.widen(name), absent=[name]).rules


def test_a_rule_for_one_overload_overrides_that_for_all():
    def declare(family):
        family.widen("mm.out", dtypes=[])
        family.widen("mm", dtypes=[torch.half])

    registry = registry_of(declare)
    assert (registry.rule("mm").widened, registry.rule("mm.out").widened) == ((torch.half,), ())


def test_two_rules_for_one_fact_are_refused():
    with pytest.raises(ValueError, match="two rules"):
        registry_of(lambda family: family.widen("mm", "mm"))
