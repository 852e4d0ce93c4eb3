"""The exceptions that are nearwire's own."""

from ._native import Status


class Error(Exception):
    """An operation failed. Other messages are not affected."""

    __module__ = "nearwire"

    peer: int | None = None
    """The peer that it concerns, if it concerns one."""
    status: Status | None = None
    """The message that a failed receive had matched, with its true length."""


class PeerLost(Error):
    """The peer exited or closed its endpoint."""

    __module__ = "nearwire"


class Truncated(Error):
    """The buffer was too short, and has what fits."""

    __module__ = "nearwire"


class Cancelled(Error):
    """The request was cancelled, and no message was lost."""

    __module__ = "nearwire"


class Withdrawn(Error):
    """The sender gave up on the message while it was being received."""

    __module__ = "nearwire"


class NameTaken(Error):
    """A live endpoint has the name."""

    __module__ = "nearwire"
