"""What the state knows of its own history: the starts of its last terms, and a part of it that was lost."""

from hasched.model import commands
from hasched.model.commands import Done
from hasched.model.watermarks import MAX_TERM_STARTS, Lineage, Loss, TermStart
from hasched.state import revocations
from hasched.state.handlers import handler
from hasched.state.store import State
from hasched.state.txn import Refused, Txn


def lineage_of(state: State) -> Lineage:
    header = state.header
    version = header.controllers.version if header.controllers else 0
    return Lineage(header.epoch, header.generation, header.entries, header.next_id, header.term_starts, version)


def has_begun(state: State, term: int) -> bool:
    starts = state.header.term_starts
    return bool(starts) and starts[-1].term >= term


@handler()
def begin_term(txn: Txn, command: commands.BeginTerm) -> Done:
    header = txn.state.header
    if not has_begun(txn.state, command.term):
        start = TermStart(command.term, command.nonce, header.entries, header.next_id)
        txn.head(term_starts=(*header.term_starts[1 - MAX_TERM_STARTS :], start))
    return Done()


def next_generation(txn: Txn) -> None:
    """By the clock, so that of two histories that have parted, the one that an operator chose last wins."""
    txn.head(generation=max(txn.state.header.generation + 1, int(txn.now)), loss=None)


@handler()
def note_loss(txn: Txn, command: commands.NoteLoss) -> Done:
    header = txn.state.header
    if header.loss is None and header.generation == command.generation:
        txn.head(loss=Loss(command.witness, txn.now, command.first_id, command.next_id))
        txn.audit("log_lost", f"{command.witness} has seen log entries that the cluster lacks")
    return Done()


@handler()
def accept_loss(txn: Txn, command: commands.AcceptLoss) -> Done:
    if revocations.paused_below(txn.state):
        return revocations.resume_access(txn, commands.ResumeAccess())
    if (loss := txn.state.header.loss) is None:
        raise Refused("conflict", "the cluster knows of no lost log entries, so there is nothing to accept")
    next_generation(txn)
    txn.audit("accept_loss", f"the log entries that {loss.witness} had seen are given up")
    return Done(name=loss.witness)
