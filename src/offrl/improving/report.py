"""One page for someone who must decide whether to use the policy."""

from offrl.evaluation.estimation.estimating import Assessment
from offrl.improving import figures
from offrl.improving.choosing import ALLOWED_VIOLATIONS, breakers, leads
from offrl.improving.contrasts import Contrast
from offrl.improving.selection import Selection
from offrl.pages import render
from offrl.policy.trained import Policy
from offrl.runs.records import Record


def report_page(
    policy: Policy, selection: Selection, assessment: Assessment, played: Record | None
) -> str:
    return render(
        "improvement.html",
        title=policy.about.layout.origin.name,
        found=assessment.estimate,
        selection=selection,
        leads=leads(selection.merits),
        breakers=breakers(selection.merits),
        allowed=ALLOWED_VIOLATIONS,
        memory=policy.about.spec.memory,
        contrast=Contrast(assessment),
        played=played,
        figures=figures,
    )
