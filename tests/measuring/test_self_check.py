"""That python -m fused_act notices what is wrong. test_install.py runs it whole."""

import multiprocessing
import os
import time
from functools import partial

import pytest
import torch

import fused_act as fa
from fused_act.measuring import self_check, trials
from fused_act.measuring.self_check import Finding, judge
from fused_act.measuring.turns import Timing

ALL = trials.TRIALS | trials.FP8_TRIALS | trials.FP8_TRAINING_TRIALS
ALL["pointwise"] = partial(trials.pointwise, "auto")


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    monkeypatch.setattr(self_check, "take_turns", lambda *_: Timing(0.002, 0.5, 0.0, 3))


@pytest.fixture
def _quick_processes(monkeypatch):
    """A new one would import torch, which these rows do not need."""
    context = multiprocessing.get_context("fork")
    monkeypatch.setattr(multiprocessing, "get_context", lambda method: context)


def with_a_wrong_row(tensor):
    if isinstance(tensor, tuple):  # FP8 data and its scales
        return tensor[0], with_a_wrong_row(tensor[1])
    return torch.cat([tensor[:-1], tensor[-2:-1]])


@pytest.mark.parametrize("name", ALL)
def test_the_recipe_passes_and_one_wrong_row_fails(name, device):
    """This backend rounds to FP8 wherever a kernel may."""
    trial = ALL[name](device)
    wrong = trial._replace(ours=lambda *inputs: with_a_wrong_row(trial.ours(*inputs)))
    with fa.backend("torch"):
        right, wrong = (judge(name, lambda _, t=each: t, device) for each in (trial, wrong))
    assert right.passed, right.text
    assert "1.000    2.000" in right.text
    assert not wrong.passed
    assert "FAILED" in wrong.text


@pytest.mark.parametrize("factor", [1.1, torch.nan])
def test_a_wrong_gradient_fails(factor, device):
    trial = trials.TRIALS["MLP, training"](device)

    def ours(*inputs):
        (last := inputs[-1].clone()).register_hook(lambda grad: grad * factor)
        return trial.ours(*inputs[:-1], last)

    assert not judge("", lambda _: trial._replace(ours=ours), device).passed


def test_a_neighbouring_blocks_scale_fails(device, monkeypatch):
    def mlp(x, w_in, w_out, **options):
        return fa.mlp(x, w_in, w_out._replace(scale=w_out.scale.roll(1, -1)), **options)

    monkeypatch.setattr(trials.functional, "mlp", mlp)
    assert not judge("", trials.FP8_TRIALS["FP8 weights, decode"], device).passed


def test_fp8_training_is_not_passed_where_it_cannot_run():
    finding = self_check.rows_for(torch.device("cpu"))["FP8 training"]()
    assert finding.text.endswith("skipped, since it needs a Hopper GPU")


@pytest.mark.usefixtures("on_triton")
def test_tritons_kernels_pass_and_are_named(device):
    finding = judge("", partial(trials.mlp, trials.MlpSizes(3, 128, 256, 4, 2)), device)
    assert finding.passed
    assert finding.text.endswith("triton: GroupedGemm")


@pytest.mark.usefixtures("_quick_processes")
def test_a_crash_or_an_error_hides_no_other_row(monkeypatch, capsys):
    rows = {
        "crash": partial(os._exit, 3),
        "wrong": partial(Finding, "a wrong one", passed=False),
        "right": partial(Finding, "a right one"),
        "error": partial(int, "x"),
    }
    monkeypatch.setattr(self_check, "rows_for", lambda device: rows)
    assert not self_check.check_everything("1.0")
    printed = capsys.readouterr().out
    assert "FAILED its process died with status 3\na wrong one\na right one\nerror " in printed
    assert "ValueError: invalid literal" in printed
    assert printed.endswith("\nFAILED: crash; wrong; error\n")


@pytest.mark.usefixtures("_quick_processes")
def test_a_row_that_hangs_is_given_up(monkeypatch):
    monkeypatch.setattr(self_check, "_PATIENCE", 0.01)
    ((_, finding),) = self_check.findings({"slow": partial(time.sleep, 60)})
    assert "FAILED it had not ended after 0.01 s" in finding.text


@pytest.mark.usefixtures("_quick_processes")
def test_a_rehearsal_runs_every_row_whatever_fails(tmp_path):
    def row(name):
        (tmp_path / name).touch()
        return Finding(str(1 / int(name)))

    self_check.rehearse({name: partial(row, name) for name in "01234"}, jobs=2)
    assert sorted(os.listdir(tmp_path)) == list("01234")
