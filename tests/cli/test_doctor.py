"""`fastvideo doctor`."""

import torch

from tests.support.ranks import command, on_ranks


def test_doctor_reports_backends_and_an_exchange():
    report, other = on_ranks(2, command, ["doctor", "--device", "cpu"])
    assert "sdpa       usable" in report and "st-attn    not usable" in report and torch.__version__ in report
    assert "passed on 2 ranks over gloo" in report and not other
