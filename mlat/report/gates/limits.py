"""Parse the gate parameters of `write_report`, and apply both gates."""

from dataclasses import dataclass
from typing import Any

from mlat.errors import MlatError
from mlat.report.gates.audits import AuditLimits, check_audit_gate, parse_audit_limits
from mlat.report.gates.common import GateViolationError, parse_rate_limit
from mlat.report.gates.runs import check_gate
from mlat.report.schema import Summary


@dataclass(frozen=True)
class Limits:
    """The limits on runs and on audits. None disables a gate."""

    fail_above: float | None
    audits: AuditLimits | None


def parse_limits(fail_above: float | str | None, **audit_options: Any) -> Limits:
    """Validate `fail_above`, and the `audit_options` of `parse_audit_limits`."""
    rate = None if fail_above is None else parse_rate_limit(fail_above)
    return Limits(rate, parse_audit_limits(**audit_options))


def check_limits(summary: Summary, limits: Limits) -> None:
    """Apply the gates on runs and on audits. A violation takes precedence over other errors."""
    errors = []
    try:
        if limits.fail_above is not None:
            check_gate(summary, limits.fail_above)
    except MlatError as error:
        errors.append(error)
    try:
        if limits.audits is not None:
            check_audit_gate(summary, limits.audits)
    except MlatError as error:
        errors.append(error)
    if errors:
        raise max(errors, key=lambda error: isinstance(error, GateViolationError))
