"""`python -m tests.compatibility.test_page` rewrites the manual's tables from the rules."""

from pathlib import Path

from tests.compatibility import rules
from tests.compatibility.covering import covering_cases, pairs_in
from tests.compatibility.rules import NAMES

PAGE = Path(__file__).parents[2] / "docs/reference/compatibility.md"
MARK = "<!-- The rest is written by `python -m tests.compatibility.test_page`. -->\n"
GROUPS = {
    "Kinds of model": rules.MODELS,
    "Quantization, adapters, grammars and drafts": rules.OPTIONS,
    "Parallelism": rules.PARALLELISM,
    "Tiers": rules.TIERS,
}


def table(title, heads, rows):
    lines = (f"| {' | '.join(row)} |\n" for row in (heads, ["---"] * len(heads), *rows))
    return f"\n## {title}\n\n{''.join(lines)}"


def grid(title, columns, names):
    rows = (
        [NAMES[name].title, *("" if name == c else rules.outcome(name, c) for c in columns)]
        for name in names
    )
    return table(title, ["", *(NAMES[column].title for column in columns)], rows)


def advice(rule):
    others = ", ".join(NAMES[name].title for name in rule.others.split())
    return NAMES[rule.first].title, others, rule.outcome, rule.advice


def tables():
    """A pair is under the group of its earlier feature."""
    refusals = (advice(rule) for rule in rules.RULES if rule.advice)
    text = table("What does not work together", ["Feature", "With", "Result", "Advice"], refusals)
    names = [name for name in NAMES if name not in rules.DEVICES]
    text += grid("Devices", rules.DEVICES, names)
    for title, group in GROUPS.items():
        text += grid(title, group, names)
        names = names[len(group) :]
    return text + table("The features", ["Feature", "Tested as"], (f[:2] for f in NAMES.values()))


def page():
    return PAGE.read_text().partition(MARK)[0] + MARK + tables()


def test_the_page_says_what_the_full_suite_expects():
    assert PAGE.read_text() == page()


def test_every_pair_that_is_said_to_work_is_in_a_case():
    covered = set().union(*(pairs_in(case.features) for case in covering_cases(0)))
    assert covered == set(rules.pairs(rules.WORKS))


if __name__ == "__main__":
    PAGE.write_text(page())
