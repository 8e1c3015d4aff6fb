"""What the scripted tests of audits share."""

from collections import Counter

from kvbaton.protocol.record import BLOCK_TOKENS as B
from tests.sim.scenes import prompt, scene

LONG = prompt(10 * B + 5)
SPLIT = ("prefill", "decode")


def audited(*roles, audit_rate=1, **options):
    world, router = scene(*roles, audit_rate=audit_rate, **{"blocks": 200} | options)
    world.run_for(1)  # for the known answers
    return world, router


def results(router):
    return Counter(finding.result for finding in router.findings)
