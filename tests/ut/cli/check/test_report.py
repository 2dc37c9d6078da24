import pytest

from vllm_ascend.cli.check import command as check
from vllm_ascend.cli.check.drafts import Acceptance, judge
from vllm_ascend.cli.check.report import Finding, Report


def test_secrets_and_terminal_codes_stay_out(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "open-sesame")
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")
    monkeypatch.setenv("HOME", "/home/operator")
    detail = (
        "\x1b[31mfalse open-sesame https://me:p@ss@hub.invalid/m?sig=abc\r\n"
        f"hf_{'x' * 34} Bearer abc.def /home/operator/model"
    )
    lines = Report({"Chip": "A2"}, [Finding("FAIL", "Engine", detail)]).text().splitlines()
    assert [line.strip() for line in lines[3:5]] == [
        "false *** https://***@hub.invalid/m?***",
        "*** Bearer *** ~/model",
    ]


@pytest.mark.parametrize(
    ("eager", "graphs", "status", "verdict"),
    [
        ((200, [170, 140]), (204, [168, 135]), "ok", "Healthy"),
        ((500, [150, 40]), (490, [155, 45]), "ok", "Weak, not broken"),
        ((500, [150, 40]), (650, [30, 2]), "FAIL", "Broken under graphs"),
        ((200, [170, 140]), (280, [240, 20]), "FAIL", "Broken under graphs"),
        ((700, [6, 0]), (700, [6, 0]), "FAIL", "Broken in both modes"),
        ((0, [0, 0]), (0, [0, 0]), "FAIL", "too short"),
    ],
)
def test_verdict_on_a_draft(eager, graphs, status, verdict):
    finding = judge(Acceptance(*eager), Acceptance(*graphs))
    assert finding.status == status and verdict in finding.detail


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        (["--model", "m"], "go together"),
        (["--tensor-parallel-size", "2"], "unrecognized"),
        (["--timeout", "0"], "not a positive"),
    ],
)
def test_bad_arguments_are_refused(argv, message, capsys):
    with pytest.raises(SystemExit):
        check.main(argv)
    assert message in capsys.readouterr().err
