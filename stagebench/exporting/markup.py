"""A table as LaTeX or Markdown, in which users' text stays text."""

import re
import unicodedata

from stagebench.command import print_note, printable

from .results_table import Figures, Row, Table

_MATH = zip(
    "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΥΦΨΩ±×≤≥≠≈∞∇∂√ℓ·↑↓→←",
    re.findall(
        r"\w+",
        "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau "
        "upsilon varphi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Upsilon Phi Psi Omega pm times "
        "leq geq neq approx infty nabla partial surd ell cdot uparrow downarrow rightarrow leftarrow",
    ),
    strict=True,
)
_LATEX = {
    **{character: rf"\ensuremath{{\{name}}}" for character, name in _MATH},
    **{digit: rf"\textsubscript{{{i}}}" for i, digit in enumerate("₀₁₂₃₄₅₆₇₈₉")},
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # after \\ they would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    '"': r"\texttt{\char34}",
    "−": r"\ensuremath{-}",
}
# What pdfLaTeX sets without any package: most Latin letters with one accent, and a few signs.
_PLAIN = re.compile(r"[ -~ßæÆœŒøØłŁıµ°²³–—…‘’“”€£]|[À-ž](?<![ÐðÞþ÷ĐđĦħĸĿŀŉŊŋŦŧĄąĘęĮįŲų])")
_LIGATURE = re.compile(r"([-',])(?=\1)")
_MARKDOWN = re.compile(r"[\\`*\[\]|~$@#]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def latex(table: Table) -> str:
    foreign: dict[str, None] = {}

    def character(own: str) -> str:
        if own in _LATEX or _PLAIN.match(own):
            return _LATEX.get(own, own)
        foreign[own] = None
        return rf"{{\ifdefined\Umathchar{{}}{own}\else[U+{ord(own):04X}]\fi}}"

    def text(cell: str) -> str:
        if isinstance(cell, Figures):
            powers = re.sub(r"e\+?(-?)0*(\d+)", r"\\times10^{\1\2}", cell)
            return "$" + powers.replace("±", r"\pm").replace("%", r"\%") + "$"
        return _LIGATURE.sub(r"\1{}", "".join(map(character, unicodedata.normalize("NFC", one_line(cell)))))

    def line(row: Row) -> str:
        return " & ".join(map(text, row)) + r" \\"

    width, body = len(table.header), []
    for heading, rows in table.groups:
        body += [
            r"\midrule",
            *[rf"\multicolumn{{{width}}}{{l}}{{\emph{{{text(heading)}}}}} \\"] * bool(heading),
        ]
        body += map(line, rows)
    lines = [
        r"% Needs \usepackage{booktabs}",
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{text(table.caption)}}}",
        rf"\label{{tab:{re.sub('[^A-Za-z0-9]+', '-', table.name)}}}",
        r"\smallskip\footnotesize\setlength{\tabcolsep}{4pt}",
        rf"\begin{{tabular}}{{l{'r' * (width - 2)}l}}",
        r"\toprule",
        line(table.header),
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    if foreign:
        print_note(
            f"pdfLaTeX will print {' '.join(foreign)} as codes; use LuaLaTeX, with a font that has them"
        )
    return "\n".join(lines) + "\n"


def markdown(table: Table) -> str:
    def text(cell: str) -> str:
        if isinstance(cell, Figures):
            return cell
        escaped = _MARKDOWN.sub(r"\\\g<0>", one_line(cell))
        return escaped.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")

    width = len(table.header)
    rows = [list(map(text, table.header)), ["---", *["--:"] * (width - 2), "---"]]
    for heading, own in table.groups:
        rows += [[f"**{text(heading)}**", *[""] * (width - 1)]] * bool(heading)
        rows += [list(map(text, row)) for row in own]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows) + f"\n{text(table.caption)}\n"
