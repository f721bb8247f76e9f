import pytest

from stagebench import compare


@pytest.fixture
def command(tmp_path, capsys, monkeypatch):
    """Takes the text of one file or of several by name, and gives the status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def command(files, flags=""):
        files = files if isinstance(files, dict) else {"runs.csv": files}
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text, encoding="utf-8")
        return compare.main([*files, *flags.split()]), *capsys.readouterr()

    return command
