"""What a rollback or a snapshot could not bring back."""

from typing import Literal, NamedTuple


class Loss(NamedTuple):
    """Something that is gone, or is back but not as it was."""

    name: str
    """The variable that holds it where there is one, else a path or a description."""

    reason: str

    outcome: Literal["lost", "changed", "unloadable"] = "lost"
    """`unloadable` is whole in a snapshot, but does not load in this environment."""
