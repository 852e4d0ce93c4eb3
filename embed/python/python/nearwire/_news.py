"""What an endpoint tells of its peers and its traffic."""

from typing import Literal, NamedTuple


class PeerEvent(NamedTuple):
    """A change among an endpoint's peers. After "missed", `peers()` says who is connected."""

    kind: Literal["joined", "left", "missed"]
    peer: int | None
    """None for "missed"."""
    reason: str
    """Why the peer left, or how many events were missed."""


class Counters(NamedTuple):
    """The messages that an endpoint has completed, in all and by rung, and its refusals."""

    sent: int
    received: int
    sent_by: dict[str, int]
    received_by: dict[str, int]
    refused: int
    refusals: list[str]
