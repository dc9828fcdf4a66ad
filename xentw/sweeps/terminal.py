"""Show text from logs and settings without letting it steer the terminal."""


def printable(text: str) -> str:
    r"""`text` with each control code spelt out.

    >>> print(printable("\x1b[2J日本語"))
    \x1b[2J日本語
    """
    return "".join(character if character.isprintable() else ascii(character).strip("'") for character in text)


def aligned(rows: list[list[str]]) -> list[str]:
    """A printable line for each of `rows`, with its cells in columns.

    >>> aligned([["rank", "run"], ["1", "a"]])
    ['rank  run', '1     a']
    """
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
