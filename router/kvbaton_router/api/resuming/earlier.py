"""Finds out where each choice of a resumed stream can go on from."""

from kvbaton.protocol.fingerprint import Fingerprint
from kvbaton_router.api.errors import ApiError, unavailable
from kvbaton_router.api.resuming.cursor import Position
from kvbaton_router.api.spec.types import GenerationSpec
from kvbaton_router.supervision.fleet import Fleet
from kvbaton_router.supervision.recalls import EarlierOutput, Recall


def pinned_fingerprints(position: Position, fleet: Fleet) -> list[Fingerprint]:
    """Returns those that the position names. Raises ApiError if no ready worker has one of them."""
    available = {fingerprint.short: fingerprint for fingerprint in fleet.ready_fingerprints()}
    for short in position.fingerprints:
        if short in available:
            continue
        cause = f"this stream began on workers with the fingerprint {short}"
        if fleet.expects_back(short):
            raise unavailable(f"{cause}, and none of them is ready just now")
        advice = "others would give other tokens, so send the request anew"
        raise ApiError(410, f"{cause}, and none is left; {advice}", code="fingerprint_gone")
    return [available[short] for short in position.fingerprints]


def recalled_outputs(
    spec: GenerationSpec, position: Position, fingerprints: list[Fingerprint], recall: Recall
) -> dict[int, EarlierOutput]:
    """Covers the choices of which the client has a part, by their index. The others start anew."""
    return {
        index: recall.earlier_output(
            index,
            fingerprints[choice.fingerprint],
            choice.cached_tokens,
            prompt_len=len(spec.prompt_of(index).token_ids),
            limit=_num_usable_tokens(spec, index, choice.num_pieces),
        )
        for index, choice in enumerate(position.choices)
        if choice.num_pieces
    }


def _num_usable_tokens(spec: GenerationSpec, index: int, num_delivered: int) -> int:
    """Workers keep no logprobs, so a token whose logprobs are still to be sent is computed anew."""
    if spec.logprobs.num_top is None:
        return spec.prompt_of(index).max_tokens
    if spec.logprobs.scores_prompt or spec.reply.repeats_at_end:
        return 0
    return num_delivered
