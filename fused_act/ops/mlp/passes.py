"""What all MLP ops share, and the ops that run one pass of a training step."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fused_act.backends.program import Program, Run
from fused_act.internals import pytorch
from fused_act.ops.checks import ORDINARY, needs_gradient
from fused_act.ops.family import LibraryOp, Redispatch
from fused_act.ops.mlp import composite, programs, token_tiles
from fused_act.ops.mlp.call import MlpCall
from fused_act.ops.mlp.checks import checked_call
from fused_act.ops.mlp.operands import (
    BACKWARD_INPUTS,
    INTERMEDIATES,
    OPERANDS,
    learnable_name,
    source_of,
)
from fused_act.ops.mlp.workspace import Settings
from fused_act.ops.plans import Arguments, Options, Plan, PlanCache, plan_key

ACTIVATION = (
    '*, str activation, float[]? scalars=None, str layout="gate_up", str precision="accurate", '
    "str? backend=None"
)
ANY_FORM = (
    f"{ACTIVATION}, float[]? lora_scales=None, ScalarType? lora_dtype=None, bool presorted=False, "
    "int[]? fp8_blocks=None, int[]? fp8_recipe=None"
)
LINEAR_ACT_TENSORS = (
    "Tensor x, Tensor weight, Tensor? bias=None, Tensor? up_weight=None, Tensor? up_bias=None"
)
STACKS = "Tensor w_in, Tensor w_out, Tensor? b_in, Tensor? b_out, Tensor? w_up, Tensor? b_up"
# Some schemas have names of their own for an operand.
_OPERAND_OF = {
    **{"weight": "w_in", "bias": "b_in", "up_weight": "w_up", "up_bias": "b_up"},
    **{"expert_ids": "routing", "offsets": "routing"},
    **{"expert_weights": "scale", "row_scale": "scale"},
}

_programs = PlanCache[tuple[Program, bool]]()


def optional_tensors(names: Sequence[str]) -> str:
    return "".join(f"Tensor? {name}, " for name in names) + "Tensor[] learnable"


class MlpOp(LibraryOp[MlpCall[Tensor]]):
    """Its flat tensors are the schema's, and then the activation's, which travel in a list."""

    has_matmul = True
    is_whole = False  # whether it is a whole MLP, which autograd records, or one pass of it

    def __init__(self, schema: str, presorted: bool = False) -> None:
        arguments = schema.partition("(")[2].partition("*")[0].split(",")[:-1]
        names = [each.split()[1].partition("=")[0] for each in arguments]
        self.takes_learnable, self._presorted = "learnable" in names, presorted
        self.schema_names = [name for name in names if name != "learnable"]
        self.fields = tuple(_OPERAND_OF.get(name, name) for name in self.schema_names)
        self.register("fused_act", schema)
        self.keywords = pytorch.keyword_names(self.overloads[0])

    def wanted(self, tensors: Mapping[str, Any], options: Options) -> Sequence[str]:
        """The names of its outputs."""
        return str(options["wanted"]).split(",")

    def presorted(self, options: Options) -> bool:
        return bool(options.get("presorted", self._presorted))

    def input_names(self, tensors: Sequence[object]) -> list[str]:
        return [*self.fields, *map(learnable_name, range(len(tensors) - len(self.fields)))]

    def named(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Those that are given. ``after`` only orders a call in a compiled graph."""
        pairs = zip(self.input_names(tensors), tensors)
        return {name: each for name, each in pairs if each is not None and name != "after"}

    def flatten(self, arguments: Sequence[Any]) -> Arguments:
        count = len(self.fields)
        if len(arguments) > count:
            return (*arguments[:count], *arguments[count])
        return (*arguments, *[None] * (count - len(arguments)))

    def dispatch(self, tensors: Arguments, options: Options) -> list[Tensor]:
        count, op = len(self.fields), self.overloads[0]
        learnable = [list(tensors[count:])] if self.takes_learnable else []
        result = op(*tensors[:count], *learnable, **options)
        return list(result) if isinstance(result, (list, tuple)) else [result]

    def invoke(self, tensors: Mapping[str, Tensor], options: Options) -> list[Tensor]:
        """Calls it with what it takes of these. It skips the dispatcher if nothing would notice."""
        flat = [tensors.get(name) for name in self.fields]
        flat += [each for name, each in tensors.items() if name.startswith("learnable")]
        own = {name: options[name] for name in self.keywords if name in options}
        if torch.compiler.is_dynamo_compiling() or needs_gradient(flat) or not is_unwatched(flat):
            return self.dispatch(flat, own)
        return self.run(flat, own)

    def describe(self, tensors: Arguments, options: Options) -> MlpCall[Tensor]:
        named = self.named(tensors)
        wanted, is_pass = self.wanted(named, options), "wanted" in self.keywords
        with pytorch.untraced():
            call = checked_call(
                named, wanted, options, self.presorted(options), self.name if is_pass else None
            )
        known = *named, *BACKWARD_INPUTS, *["y"] * ("w_out" in named)
        for name in wanted if is_pass else ():
            if name in named or source_of(name) not in known:
                raise ValueError(f"{self.name}: it cannot compute {name!r} from these tensors.")
        return call

    def composite(self, tensors: Arguments, options: Options) -> list[Tensor]:
        return composite.outputs(self.describe(tensors, options))

    def watched(self, tensors: Arguments, options: Options, redispatch: Redispatch) -> list[Tensor]:
        """A plain matmul stays ATen's own op, which compilers and checkpoints know."""
        named = self.named(tensors)
        is_plain = not any(name.startswith(("routing", "lora", "fp8")) for name in named)
        is_plain = is_plain and not options.get("fp8_recipe")
        if "wanted" in options:
            if (call := self.describe(tensors, options)).is_self_contained:  # and may take tiles
                return redispatch()
            if plain := composite.plain_matmuls(call):
                return self._with_plain_matmuls(tensors, options, plain)
        if is_plain and self is not BACKWARD:
            count = len(self.fields)
            arguments = *tensors[:count], *[list(tensors[count:])] * self.takes_learnable
            if pytorch.checkpoint_policy_skips(self.overloads[0], *arguments, **options):
                return self.composite(tensors, options)
        return redispatch()

    def _with_plain_matmuls(
        self, tensors: Arguments, options: Options, plain: Sequence[str]
    ) -> list[Tensor]:
        call = self.describe(tensors, options)
        others = [name for name in call.wanted if name not in plain]
        if "w_out" in map(source_of, plain) and "value" not in call.tensors:
            others.append("value")
        results = self.dispatch(tensors, {**options, "wanted": ",".join(others)}) if others else []
        found = dict(zip(others, results))
        known = {**call.tensors, **({"value": found["value"]} if "value" in found else {})}
        found |= zip(
            plain, composite.outputs(dataclasses.replace(call, tensors=known, wanted=plain))
        )
        # Detached, as F.linear may give a view, which callers could then not update in place.
        return [found[name].detach() if name == "y" else found[name] for name in call.wanted]

    def run(self, tensors: Arguments, options: Options) -> list[Tensor]:
        first = next((each for each in tensors if each is not None), None)
        settings = programs.settings_on(first.device) if first is not None else Settings()
        key, cache = (plan_key(tensors, options), settings), self._plans
        with pytorch.without_autocast():
            return (cache.get(key) or cache.add(key, self.make_plan(tensors, options)))(tensors)

    def program_for(
        self, checked: MlpCall[Tensor], names: Sequence[str], options: Options
    ) -> tuple[Program, bool]:
        """See ``programs.write``. ``names`` are those of the flat tensors."""
        call, settings = programs.in_one_dimension(checked), programs.settings_on(checked.device)
        facts = *call.tensors.values(), *call.parameter_roles, call.device, call.is_tile, settings
        key = self, plan_key((), options), facts
        return _programs.get(key) or _programs.add(
            key, programs.write(call, names, settings, self.is_whole)
        )

    def make_plan(self, tensors: Arguments, options: Options) -> Plan:
        call, names = self.describe(tensors, options), self.input_names(tensors)

        def plan_of(call: MlpCall[Tensor]) -> Run:
            program = self.program_for(call, names, options)[0]
            return programs.with_any_inputs(program.bind(call.sizes.leading), call, names)

        return token_tiles.plan(call, names, plan_of) or plan_of(call)


def is_unwatched(tensors: Sequence[Any]) -> bool:
    """Whether each tensor is what its memory holds, and only autograd would notice an op's call."""
    if pytorch.ops_are_watched() or pytorch.has_tangent(tensors):
        return False
    try:
        for t in tensors:
            if t is not None and not (
                type(t) in ORDINARY and (t.is_cuda or t.is_cpu) and t.data_ptr() and not t.is_neg()
            ):
                return False
            if t is not None and t.is_nested:
                return False
    except RuntimeError:  # a sparse tensor has no address
        return False
    return True


class _ForBackward(MlpOp):
    """The forward of a dense MLP's first half, or of experts, with the pre-activations.

    Users name these two in a selective checkpoint's policy.
    """

    def wanted(self, tensors: Mapping[str, Any], options: Options) -> Sequence[str]:
        saved = ["pre_in", "pre_up"][: 1 + ("w_up" in tensors)]
        return (
            ["y", *saved * (not options["recompute"])]
            if "routing" in tensors
            else [*saved, "value"]
        )


LINEAR_ACT_FOR_BACKWARD = _ForBackward(
    f"_linear_act_for_backward({LINEAR_ACT_TENSORS}, Tensor? after=None, {ACTIVATION}) -> Tensor[]"
)
EXPERTS_FOR_BACKWARD = _ForBackward(
    f"_experts_for_backward(Tensor x, Tensor routing, Tensor? scale, {STACKS}, Tensor[] learnable, "
    f"{ACTIVATION}, bool presorted, bool recompute) -> Tensor[]"
)
# Each computes the quantities that ``wanted`` lists, from those that it is given.
_TENSORS = (*OPERANDS, *INTERMEDIATES)
FORWARD = MlpOp(
    f"_mlp_forward_pass({optional_tensors(_TENSORS)}, {ANY_FORM}, str wanted) -> Tensor[]"
)
BACKWARD = MlpOp(
    f"_mlp_backward_pass({optional_tensors(BACKWARD_INPUTS)}, {ANY_FORM}, str wanted) -> Tensor[]"
)
