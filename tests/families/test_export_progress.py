"""What an export shows of its progress."""

from kvrelay.cli.terminal.export_progress import export_progress


def show_all(total):
    with export_progress("Exporting [b]:smile:") as show:
        for done in (0, *range(total + 1)):
            show("text.0.out", done, total)


def test_a_log_gets_a_few_plain_lines(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "0")
    show_all(103)
    heading, *lines = capsys.readouterr().err.splitlines()
    assert heading == "Exporting [b]:smile:"
    assert [line.partition(" parts in ")[0] for line in lines] == [
        f"Exported {done} of 103" for done in (21, 42, 62, 83, 103)
    ]


def test_a_terminal_gets_a_bar(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    show_all(7)
    shown = capsys.readouterr().err
    assert "7/7" in shown and "Exported" not in shown
