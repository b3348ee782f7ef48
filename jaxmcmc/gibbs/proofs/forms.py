"""Proving that a density is a linear combination of a few functions of a block's elements."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxmcmc.core.arrays import is_float
from jaxmcmc.gibbs.proofs.owners import Owned, Owners
from jaxmcmc.tracing.graph import Node, is_linear, upstream

Term = float | str
"""A power of one element x, or one of these names."""

LOG, COMPLEMENT, LOG_COMPLEMENT, CROSS = "log x", "1 - x", "log(1 - x)", "x y"

_EXPONENTS = {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}


class Form(NamedTuple):
    terms: frozenset[Term]
    pure: bool = False
    """Whether each element of the array is a multiple of just one term in one element."""
    line: tuple[float, float] | None = None
    """(a, b), if each element is a + b x for some element x."""


_CONSTANT = Form(frozenset({0}), pure=True)


def find_terms(
    output: Node, leaves: Sequence[Node], owners: Owners, fixed: dict[Node, float], positive: bool
) -> frozenset[Term] | None:
    """The terms whose span holds the output, or None if there is no proof of any."""
    forms: dict[Node, Form | None] = dict.fromkeys(leaves, _line(0, 1))
    for node in upstream([output]):
        if node in owners and node.inputs:
            inputs = [forms.get(each, _CONSTANT) for each in node.inputs]
            known = [form for form in inputs if form]
            plain = len(known) == len(inputs) and is_float(node.dtype)
            forms[node] = _form(node, known, owners, fixed, positive) if plain else None
    form = forms.get(output, _CONSTANT)
    return _expand(form.terms) if form else None


def _form(
    node: Node, inputs: list[Form], owners: Owners, fixed: dict[Node, float], positive: bool
) -> Form | None:
    name, first, last = node.name, inputs[0], inputs[-1]
    if is_linear(node, [each in owners for each in node.inputs]):
        return _linear(node, inputs, isinstance(owners[node], Owned), fixed)
    aligned = isinstance(owners[node], Owned)
    if name in ("mul", "dot_general"):
        return _product(first, last, aligned, pure=name == "mul")
    if name == "div":
        inverse = _power(last, -1, aligned, positive)
        return inverse and _product(first, inverse, aligned or node.inputs[0] not in owners)
    if name in ("log", "log1p"):
        if name == "log1p":
            first = _line(first.line[0] + 1, first.line[1]) if first.line else Form(first.terms)
        logs: dict[Term, Term] = {0: 0, COMPLEMENT: LOG_COMPLEMENT}
        if positive and first.pure and _are_powers(first.terms - {COMPLEMENT}):
            return Form(frozenset({0, *(logs.get(term, LOG) for term in first.terms)}))
        return None
    if name == "abs":
        return (
            Form(first.terms, True)
            if positive and first.pure and _are_powers(first.terms)
            else None
        )
    exponent = fixed.get(node.inputs[-1]) if name == "pow" else _EXPONENTS.get(name)
    exponent = node.params["y"] if name == "integer_pow" else exponent
    return None if exponent is None else _power(first, exponent, aligned, positive)


def _linear(node: Node, inputs: list[Form], owned: bool, fixed: dict[Node, float]) -> Form:
    name = node.name
    if node.sources or name == "convert_element_type":
        copied = [inputs[place] for place in node.sources] or inputs
        if len(set(copied)) == 1:
            return copied[0]
        return Form(_union(copied), all(form.pure for form in copied))
    moving = [form for form in inputs if form is not _CONSTANT]
    number = next((fixed[each] for each in node.inputs if each in fixed), None)
    if len(moving) == 1 and moving[0].line and (number is not None or name == "neg"):
        (a, b), c = moving[0].line, number or 0
        sign = 1 if inputs[0] is moving[0] else -1
        lines = {"neg": (-a, -b), "add": (a + c, b), "sub": (sign * (a - c), sign * b)}
        lines |= {"mul": (a * c, b * c)} | ({"div": (a / c, b / c)} if c else {})
        if name in lines:
            return _line(*lines[name])
    if name in ("mul", "div", "neg") or (name in ("add", "sub") and number == 0):
        return Form(moving[0].terms, moving[0].pure)
    terms = _union(moving if name in ("dot_general", "triangular_solve") else inputs)
    return Form(terms, owned and len(terms) == 1)


def _line(a: float, b: float) -> Form:
    terms: set[Term] = {1} if a == 0 else {COMPLEMENT} if a == -b else {0, 1}
    return Form(frozenset(terms), len(terms) == 1, (a, b))


def _power(form: Form, exponent: float, aligned: bool, positive: bool) -> Form | None:
    # Only for a positive x is the square root of x² equal to x, and 1 / x finite.
    if form.pure and _are_powers(form.terms) and (positive or exponent in (1, 2)):
        return Form(frozenset(float(term) * exponent for term in form.terms), pure=True)
    return _product(form, form, aligned) if exponent == 2 else None


def _product(one: Form, other: Form, aligned: bool, pure: bool = True) -> Form | None:
    """`aligned` says that the two factors of each product read the same element."""
    terms: set[Term] = set()
    for a in _expand(one.terms):
        for b in _expand(other.terms):
            if a == 0 or b == 0:
                terms.add(a or b)
            elif aligned and _are_powers([a, b]):
                terms.add(float(a) + float(b))
            elif a == b == 1:
                terms |= {2, CROSS}
            else:
                return None
    pure &= aligned and one.pure and other.pure and _are_powers(one.terms | other.terms)
    return Form(frozenset(terms), pure)


def _union(forms: Iterable[Form]) -> frozenset[Term]:
    return frozenset().union(*(form.terms for form in forms))


def _expand(terms: frozenset[Term]) -> frozenset[Term]:
    return terms - {COMPLEMENT} | {0, 1} if COMPLEMENT in terms else terms


def _are_powers(terms: Iterable[Term]) -> bool:
    return not any(isinstance(term, str) for term in terms)
