"""Makes sure that the workers can enforce a request's grammar, or tells the client why not."""

from dataclasses import replace

import msgspec

from kvbaton_router.api.constraints import Constraints
from kvbaton_router.api.errors import ApiError, bad_request, overloaded
from kvbaton_router.api.prepare import Prepared
from kvbaton_router.text import grammars
from kvbaton_router.text.checker import CheckerFailed, GrammarChecker
from kvbaton_router.text.trial import Verdict

_MAX_REWRITTEN_BYTES = 16 << 20  # over all choices, since each record holds the grammar


async def with_checked_grammar(prepared: Prepared, checker: GrammarChecker) -> Prepared:
    """The grammar stays as it is if it compiles. Otherwise its JSON schemas are rewritten."""
    constraints = prepared.constraints
    try:
        if not (fault := await checker.fault_in(constraints.grammar)):
            return prepared
        verdict = Verdict(fault)
        if constraints.schemas:
            has_loose = any(not each.strict for each in constraints.schemas)
            verdict = await checker.rewrite(constraints.grammar, has_loose_schema=has_loose)
    except TimeoutError:
        raise overloaded("too many schemas wait to be compiled") from None
    except CheckerFailed as error:
        raise ApiError(503, f"the schema checker has failed: {error}") from None
    if verdict.fault:
        raise _refusal(constraints, verdict)
    return _with_grammar(prepared, verdict.rewritten)


def _with_grammar(prepared: Prepared, grammar: str) -> Prepared:
    if len(grammar.encode()) * len(prepared.records) > _MAX_REWRITTEN_BYTES:
        param = prepared.constraints.param
        raise bad_request("n", f"{param} times the number of choices exceeds 16 MiB")
    for record in prepared.records:
        record.sampling = msgspec.structs.replace(record.sampling, grammar=grammar)
    return replace(prepared, constraints=replace(prepared.constraints, grammar=grammar))


def _refusal(constraints: Constraints, verdict: Verdict) -> ApiError:
    suspects = [each for each in constraints.schemas if each.strict]
    if verdict.culprit is not None:
        expression = grammars.json_values(constraints.grammar)[verdict.culprit]
        suspects = [each for each in suspects if each.expression == expression]
    if not suspects:
        param = constraints.param
        return bad_request(param, f"{param} cannot be enforced: {verdict.fault}")
    param, tool = suspects[0].param, suspects[0].tool
    cause = verdict.fault
    if tool and verdict.culprit is not None:
        cause = f"in the parameters of {tool!r}, {cause}"
    if param in ("response_format", "tools"):
        advice = "With strict: false"
    else:  # the other fields have no such setting
        advice = "In a format of the type json_schema with strict: false"
    advice += ", a schema is enforced as far as it can be"
    return bad_request(param, f"{param} cannot be enforced: {cause}. {advice}")
