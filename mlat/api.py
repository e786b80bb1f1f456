"""The Python API: `attack_images` for tensors, and the stages that the commands call."""

from mlat.attacks.attack import Attack, AttackResult, attack_images
from mlat.attacks.config import AttackConfig
from mlat.attacks.context import AttackContext
from mlat.attacks.methods.pgd import compute_bce_weights
from mlat.attacks.registry import AttackSpec, get_attack, list_attacks, register_attack
from mlat.data.source import DataSource
from mlat.errors import MlatError
from mlat.models.base import Model
from mlat.models.loaders.registry import ModelSource, load_model
from mlat.pipeline.attack import attack
from mlat.pipeline.audit import audit
from mlat.pipeline.build_graph import build_graph
from mlat.pipeline.evaluate import evaluate
from mlat.pipeline.export import export
from mlat.pipeline.extend import extend
from mlat.pipeline.harden import harden
from mlat.pipeline.import_model import import_model
from mlat.pipeline.targets import draw_targets
from mlat.pipeline.train import train
from mlat.pipeline.transfer import transfer
from mlat.pipeline.verify import verify
from mlat.progress import Watcher
from mlat.report.gates.common import GateViolationError
from mlat.report.gates.runs import RateExceededError, check_gate
from mlat.report.summary import summarise
from mlat.report.writer import Report, write_report
from mlat.runtime.distributed import initialize_process_group

__all__ = [
    "Attack",
    "AttackConfig",
    "AttackContext",
    "AttackResult",
    "AttackSpec",
    "DataSource",
    "GateViolationError",
    "MlatError",
    "Model",
    "ModelSource",
    "RateExceededError",
    "Report",
    "Watcher",
    "attack",
    "attack_images",
    "audit",
    "build_graph",
    "check_gate",
    "compute_bce_weights",
    "draw_targets",
    "evaluate",
    "export",
    "extend",
    "get_attack",
    "harden",
    "import_model",
    "initialize_process_group",
    "list_attacks",
    "load_model",
    "register_attack",
    "summarise",
    "train",
    "transfer",
    "verify",
    "write_report",
]
