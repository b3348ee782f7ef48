"""One column of numbers from a CSV file, or an error that says why it cannot be read."""

import csv
import io
import re
import sys
from pathlib import Path

MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none"}
TOTAL = re.compile(r"(grand |sub)?(totals?|sum|mean|average):?", re.IGNORECASE)


def read_column(path, name, decimal=None, encoding="utf-8-sig"):
    """Titles above the header, empty rows and missing values are skipped."""
    try:
        text = Path(path).read_text(encoding)
    except UnicodeError:
        raise ValueError(
            f"this is not {encoding} text. Save it as CSV UTF-8, or give --encoding "
            "(such as cp1252 or utf-16)."
        ) from None
    if text.count('"') % 2:  # or the rows after it would vanish into one field
        raise ValueError(
            'a double quote is left open. Close it, or write "" inside a quoted field.'
        )
    delimiter, header, rows = find_table(text, name)
    column, cells = header.index(fold(name)), {}
    for line, row in rows:
        if not any(row) or list(map(fold, row)) == header:
            continue
        if len(row) <= column or any(row[len(header) :]):
            raise ValueError(
                f"line {line} has {len(row)} field(s), and the header has {len(header)}: {row}. "
                "Remove the line, or quote a field that holds a comma."
            )
        if TOTAL.fullmatch(row[0]):
            raise ValueError(f"line {line} looks like a total, not an observation. Remove it.")
        cells[line] = row[column]
    present = {line: cell for line, cell in cells.items() if fold(cell) not in MISSING}
    if len(present) < len(cells):
        print(f"Skipped {len(cells) - len(present)} missing value(s).", file=sys.stderr)
    if decimal is None and delimiter != ",":
        dotted = {line: cell for line, cell in present.items() if "." in cell}
        if dotted and all(re.fullmatch(r"-?[1-9]\d{0,2}\.\d{3}", c) for c in dotted.values()):
            line = min(dotted)
            raise ValueError(
                f"line {line}: the point in {dotted[line]!r} may mark decimals or thousands. "
                "Give --decimal . or save the numbers without thousands separators."
            )
    return [to_number(cell, line, decimal or ".") for line, cell in present.items()]


def find_table(text, name):
    """The delimiter, the header and the numbered rows below it.

    The header is the widest row that has a field called `name`; a title may have one too.
    """
    tables = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        try:
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
        except csv.Error as error:
            raise ValueError(f"line {reader.line_num}: {error}. Is a quote left open?") from None
        headers = [i for i, (_, row) in enumerate(rows) if fold(name) in map(fold, row)]
        if headers:
            first = max(headers, key=lambda i: sum(map(bool, rows[i][1])))
            tables.append((delimiter, list(map(fold, rows[first][1])), rows[first + 1 :]))
    if not tables:
        raise ValueError(f"no column is called {name!r}. The file begins {text[:80]!r}.")
    table = max(tables, key=lambda table: len(table[1]))
    if table[1].count(fold(name)) > 1:
        raise ValueError(f"more than one column is called {name!r}. Rename the others.")
    return table


def to_number(cell, line, decimal):
    text = cell.replace("\N{MINUS SIGN}", "-")
    if not re.fullmatch(rf"[-+]?(\d+[{decimal}]?\d*|[{decimal}]\d+)([eE][-+]?\d{{1,2}})?", text):
        raise ValueError(
            f"line {line}: {cell!r} is not a plain number with the decimal mark {decimal!r}. "
            "Remove units and thousands separators; for decimal commas, give --decimal ,"
        )
    return float(text.replace(decimal, "."))


def fold(text):
    return text.strip().casefold()
