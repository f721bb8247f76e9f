"""bench/campaigns.py at a tiny size. Its figures come from running it as a script."""

from bench import campaigns


def test_the_simulation_prints_a_row_for_each_method_and_kind(capsys):
    campaigns.main(["--campaigns", "2", "--ideas", "10"])
    out = capsys.readouterr().out
    assert all(f"| {kind} | {method} |" in out for kind in campaigns.KINDS for method in campaigns.METHODS)
