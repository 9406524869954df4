"""The grouped GEMMs of one call. Each is a fused kernel, or a plain one and a pointwise op."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fused_act.backends import aten_grouped, select
from fused_act.backends.grouping import GroupedGemmProblem, Router, Routing
from fused_act.backends.problems import Operand, PointwiseProblem, Segment, Tensors
from fused_act.formula.variants import Math
from fused_act.ops.checks import given
from fused_act.ops.definition import find_op
from fused_act.ops.encoding import DecodedActivation
from fused_act.ops.gemm.call import Named, operands_of

_NONE: Named = {}
_ROWS_FOR_A_COPY = 32  # of each expert


class GroupedGemm(NamedTuple):
    """The tensors of one GEMM over groups of rows, in the names by which its kernel finds them."""

    a: Named  # (R, K), one for each segment
    b: Sequence[Named]  # for each segment: one or two (E, N, K), or a packed one
    outputs: Named
    biases: Named = _NONE  # (E, N)
    saved: Named = _NONE
    parameters: Named = _NONE
    scales: Named = _NONE  # (R,)

    @property
    def tensors(self) -> dict[str, Tensor]:
        parts = self.a, *self.b, *self[2:]
        return {name: tensor for part in parts for name, tensor in part.items()}

    def problem(self, epilogue: PointwiseProblem, gathered: bool = False) -> GroupedGemmProblem:
        def stacked(tensors: Named) -> tuple[Operand, ...]:
            return operands_of(epilogue, {key: t.movedim(0, -1) for key, t in tensors.items()}, 0)

        segments = tuple(
            Segment(Operand(name, 0, (a.shape[1], 1), True, a.dtype), stacked(b), a.shape[1])
            for (name, a), b in zip(self.a.items(), self.b)
        )
        n, whole = epilogue.shape[1], dataclasses.replace(epilogue, layout=None)
        vectors = {name: t.reshape(-1).expand(n) for name, t in self.parameters.items()}
        return GroupedGemmProblem(
            epilogue,
            segments,
            biases=stacked(self.biases),
            saved=operands_of(epilogue, self.saved, -1),
            parameters=operands_of(epilogue, vectors, 0),
            outputs=operands_of(epilogue, self.outputs, -1),
            groups=len(next(iter(self.b[0].values()))),
            gathered=segments[0].a.name if gathered else None,
            scales=next(iter(operands_of(whole, self.scales, 0)), None),
            tf32=_allows_tf32(epilogue.dtype),
        )


def plain_epilogue(like: Tensor, m: int, n: int, scaled: bool = False) -> PointwiseProblem:
    variant, _ = find_op("fused_act", "_identity")._signature.formula.select({})
    math, shape = Math(variant, scaled=scaled), torch.Size((m, n))
    return PointwiseProblem(math, (), None, "accurate", shape, like.dtype, like.device)


def numbered(role: str, tensors: Tensors) -> dict[str, Tensor]:
    return {f"{role}[{i}]": tensor for i, tensor in enumerate(tensors)}


def _allows_tf32(dtype: torch.dtype) -> bool:
    return dtype == torch.float32 and torch.backends.cuda.matmul.fp32_precision == "tf32"


class ActivationGradients(NamedTuple):
    """All but the sums have a row for each sorted row. The sums are not rounded yet."""

    preactivations: Tensors
    value: Tensor | None  # times the row's scale
    scales: Tensor | None
    biases: Tensors  # (E, width), one for each pre-activation, or none
    parameters: Tensors  # those that require grad


class _Runner(NamedTuple):
    run: Callable[[Any], None]
    partials: Mapping[str, tuple[int, ...]]


# Kernels for a bucket of row counts, each found at its first use. None stands for the unfused way.
Runners = dict[Hashable, _Runner | None]


def bucket_of(rows: int) -> int:
    """At most a quarter more. Kernels read the real count from the routing."""
    return rows + -rows % (1 << max(rows.bit_length() - 3, 0))


@dataclasses.dataclass
class GroupedGemms:
    backend: str
    router: Router
    routing: Routing
    rows: int
    runners: Runners

    def _launch(
        self, label: Hashable, tensors: Named, problem: Callable[[], GroupedGemmProblem]
    ) -> dict[str, Tensor] | None:
        """Returns the kernel's partial sums, or None if there is no kernel."""
        if self.routing.tiles is None:
            return None
        first = next(iter(tensors.values()))
        key = label, _allows_tf32(first.dtype)
        if key not in self.runners:
            self.runners[key] = self._prepare(tensors, problem())
        if (runner := self.runners[key]) is None:
            return None
        partials = {
            name: first.new_empty(shape, dtype=torch.float32)
            for name, shape in runner.partials.items()
        }
        runner.run((*self.routing, *tensors.values(), *partials.values()))
        return partials

    def _prepare(self, tensors: Named, problem: GroupedGemmProblem) -> _Runner | None:
        if not problem.along_k:
            shape = torch.Size((bucket_of(self.rows), problem.pointwise.shape[1]))
            problem = dataclasses.replace(
                problem, pointwise=dataclasses.replace(problem.pointwise, shape=shape)
            )
        matrices = [tensors[each.name] for a, b, _ in problem.segments for each in (a, *b)]
        in_aten = len(problem.segments) == 1 and not problem.biases
        in_aten = in_aten and aten_grouped.grouped_mm_serves(problem.groups, *matrices)
        if (kernel := select.choose_grouped(self.backend, problem, in_aten)) is None:
            return None
        names = [*Routing._fields, *tensors, *kernel.partials]
        return _Runner(kernel.prepare().bind(names, problem.pointwise.device), kernel.partials)

    def _laid_out(self, weight: Tensor) -> Tensor:
        """Without tensor cores, a K-major B is three times slower. Many rows repay a copy."""
        copies = (
            self.routing.tiles is not None
            and weight.dtype == torch.float32
            and not _allows_tf32(weight.dtype)
            and bucket_of(self.rows) >= _ROWS_FOR_A_COPY * len(weight)
        )
        return weight.mT.contiguous().mT if copies else weight

    def _tokens(self, gathered: bool) -> Tensor | None:
        return self.routing.tokens if gathered else None

    def _new_rows(self, like: Tensor, width: int) -> Tensor:
        return like.new_empty((self.rows, width))

    def matmul(
        self,
        label: str,
        rows: Tensors,
        weights: Tensors,
        bias: Tensor | None = None,
        *,
        gathered: bool = False,
        scaled: bool = False,
    ) -> Tensor:
        """``Σ rows @ weights[e].T + bias[e]``, and then times each row's scale."""
        tokens, scales = self._tokens(gathered), self.routing.scales if scaled else None
        result = self._new_rows(rows[0], weights[0].shape[1])
        gemm = GroupedGemm(
            numbered("a", rows),
            [dict([pair]) for pair in numbered("b", list(map(self._laid_out, weights))).items()],
            {"result": result},
            numbered("bias", given(bias)),
            scales=numbered("scale", given(scales)),
        )

        def problem() -> GroupedGemmProblem:
            epilogue = plain_epilogue(result, self.rows, result.shape[1], scaled=scales is not None)
            return gemm.problem(epilogue, tokens is not None)

        if self._launch(label, gemm.tensors, problem) is not None:
            return result
        rows = [aten_grouped.gathered(matrix, tokens) for matrix in rows]
        product = aten_grouped.matmul(rows, weights, bias, self.routing.bounds)
        return product if scales is None else torch.mul(product, scales[:, None], out=result)

    def project(
        self,
        x: Tensor,
        weights: Tensors,
        biases: Tensors,
        activation: DecodedActivation,
        epilogue: PointwiseProblem,
        saves: bool,
    ) -> tuple[Tensors, Tensor]:
        """Returns the sorted pre-activations if it ``saves`` them, and the activation's value."""
        saved = [self._new_rows(x, weight.shape[1]) for weight in weights if saves]
        value = self._new_rows(x, epilogue.shape[1])
        gemm = GroupedGemm(
            {"x": x},
            [numbered("weight", list(map(self._laid_out, weights)))],
            numbered("output", [*saved, value]),
            numbered("bias", biases),
            parameters=numbered("parameter", given(*activation.learnable)),
        )
        gathered = self.routing.tokens is not None
        if self._launch("project", gemm.tensors, lambda: gemm.problem(epilogue, gathered)) is None:
            del saved, value, gemm
            saved = [
                self.matmul(f"project {i}", [x], [weight], bias, gathered=True)
                for i, (weight, bias) in enumerate(itertools.zip_longest(weights, biases))
            ]
            value = activation.forward(saved)
        return saved if saves else [], value

    def weight_gradient(
        self, label: str, grad: Tensor, rows: Tensor, gathered: Tensor, transposed: bool
    ) -> Tensor:
        """``grad.T @ rows`` for each group. ``gathered`` is the one of them that holds tokens."""
        if transposed:
            return self.weight_gradient(label, rows, grad, gathered, False).mT
        (m, n), tokens = (grad.shape[1], rows.shape[1]), self.routing.tokens
        result = grad.new_empty(shape := (len(self.routing.bounds) - 1, m, n))

        def problem() -> GroupedGemmProblem:
            a, b = (
                Operand(name, 0, (1, size), True, grad.dtype) for name, size in zip("ab", (m, n))
            )
            return GroupedGemmProblem(
                plain_epilogue(grad, m, n),
                (Segment(a, (b,), self.rows),),
                biases=(),
                saved=(),
                parameters=(),
                outputs=(Operand("result", 0, (n, 1, m * n), True, grad.dtype),),
                groups=shape[0],
                along_k=True,
                gathered=None if tokens is None else "a" if gathered is grad else "b",
                tf32=_allows_tf32(grad.dtype),
            )

        if self._launch(label, {"a": grad, "b": rows, "result": result}, problem) is not None:
            return result
        del result
        a, b = (aten_grouped.gathered(t, self._tokens(t is gathered)) for t in (grad, rows))
        return aten_grouped.outer_products(a, b, self.routing.bounds)

    def through_activation(
        self,
        grad: Tensor,
        w_out: Tensor,
        saved: Tensors,
        activation: DecodedActivation,
        epilogue: PointwiseProblem,
        biased: bool,
    ) -> ActivationGradients:
        """The activation's backward, with ``grad @ w_out[e]`` as its incoming gradient.

        The epilogue's mask is set for the inputs. It chooses among the tensor parameters, the
        row's scale and the value.
        """
        found = self._fused_backward(grad, w_out, saved, activation, epilogue, biased)
        if found is not None:
            return found
        arity, (bounds, scales, *_) = epilogue.math.variant.formula.arity, self.routing
        *trainable, needs_scales, needs_value = (epilogue.math.output_mask or ())[arity:]
        inner = self.matmul("inner", [grad], [w_out.mT], gathered=True)
        if any(trainable):
            # The op sums over all rows. So the tail gets no gradient, and an input that is valid.
            self.router.clear_tail(inner, bounds)
            row = torch.arange(self.rows, device=grad.device)
            scales, *saved = (
                t[torch.where(row < bounds[-1], row, 0)] for t in given(scales, *saved)
            )
        results = activation.backward(
            inner,
            saved,
            trainable,
            row_scale=scales,
            needs_scale=needs_scales,
            return_value=needs_value,
        )
        value, scale_grad = (
            results.pop() if need else None for need in (needs_value, needs_scales)
        )
        gradients = results[: len(saved)]
        biases = [self.router.group_sums(t, Routing(bounds)) for t in gradients if biased]
        parameters = [torch.where(bounds[-1] > 0, t, 0) for t in results[len(saved) :]]
        return ActivationGradients(gradients, value, scale_grad, biases, parameters)

    def _fused_backward(
        self,
        grad: Tensor,
        w_out: Tensor,
        saved: Tensors,
        activation: DecodedActivation,
        epilogue: PointwiseProblem,
        biased: bool,
    ) -> ActivationGradients | None:
        (n,), arity = epilogue.shape[1:], epilogue.math.variant.formula.arity
        *trainable, needs_scales, needs_value = (epilogue.math.output_mask or ())[arity:]
        parameters = given(*activation.learnable)
        gradients = list(map(torch.empty_like, saved))
        value = self._new_rows(grad, n) if needs_value else None
        gemm = GroupedGemm(
            {"grad": grad},
            [{"w_out": self._laid_out(w_out.mT)}],
            numbered("output", given(*gradients, value)),
            saved=numbered("saved", saved),
            parameters=numbered("parameter", parameters),
            scales=numbered("scale", given(self.routing.scales)),
        )
        widths = [t.shape[1] for t in saved if biased] + [n] * sum(trainable)

        def problem() -> GroupedGemmProblem:
            buffers = [
                torch.empty(2, width, dtype=torch.float32, device="meta") for width in widths
            ]
            sums = operands_of(epilogue, numbered("sums", buffers), -1)
            by_row = Operand("row sums", 0, (bucket_of(self.rows), 1), True, torch.float32)
            return dataclasses.replace(
                gemm.problem(epilogue, self.routing.tokens is not None),
                column_sums=tuple(enumerate(sums, 0 if biased else arity)),
                row_sums=((arity + sum(trainable), by_row),) * needs_scales,
            )

        if (partials := self._launch("backward", gemm.tensors, problem)) is None:
            return None
        scale_grad = partials.pop("row sums")[:, : self.rows].sum(0) if needs_scales else None
        sums = [self._tile_sums(each) for each in partials.values()]
        count = len(saved) * biased
        shares = zip(itertools.compress(parameters, trainable), sums[count:])
        totals = [share.sum_to_size(parameter.numel()) for parameter, share in shares]
        return ActivationGradients(gradients, value, scale_grad, sums[:count], totals)

    def _tile_sums(self, partials: Tensor) -> Tensor:
        """(tiles, rows of each, N) -> (E, N)"""
        assert self.routing.tile_bounds is not None
        bounds = self.routing.tile_bounds * partials.shape[1]
        return self.router.group_sums(partials.flatten(0, 1), Routing(bounds))
