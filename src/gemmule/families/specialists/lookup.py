"""Every specialist, and the way to find a model's."""

from gemmule.core.capabilities import Capabilities
from gemmule.families.family import Family
from gemmule.families.specialists.codegemma import CODEGEMMA
from gemmule.families.specialists.functiongemma import FUNCTIONGEMMA
from gemmule.families.specialists.shieldgemma import SHIELDGEMMA
from gemmule.families.specialists.shieldgemma2 import SHIELDGEMMA2
from gemmule.families.specialists.specialist import Evidence, Specialist
from gemmule.families.specialists.translategemma import TRANSLATEGEMMA

# Of two that recognise a model, the first gets it.
SPECIALISTS = (CODEGEMMA, SHIELDGEMMA, SHIELDGEMMA2, TRANSLATEGEMMA, FUNCTIONGEMMA)


def find(family: Family, evidence: Evidence) -> Specialist | None:
    return next((each for each in _candidates(family) if each.recognises(evidence)), None)


def capabilities(family: Family, evidence: Evidence, usual: Capabilities) -> Capabilities:
    """One that changes none is not looked for, which spares most models the building of their tokenizer."""
    for each in _candidates(family):
        if (each.gains or each.loses) and each.recognises(evidence):
            return (usual | each.gains) - each.loses
    return usual


def _candidates(family: Family) -> list[Specialist]:
    return [each for each in SPECIALISTS if each.decoder is family.decoder and "chat" in family.capabilities]
