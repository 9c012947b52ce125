"""The errors that pass between packages."""


class SpecMismatch(ValueError):
    """A model does not do what its spec says."""


class NotApplicable(Exception):
    """A plan or an optimization does not apply to this run, for the reason given."""


class InvalidLayout(ValueError):
    """A model can't be spread over ranks in this layout."""


class ExchangeError(RuntimeError):
    """A collective failed, usually because another rank did."""


class CannotSend(ValueError):
    """Some work can't go to the ranks, for the reason given. The host may still do it itself."""


class RankError(RuntimeError):
    """A rank failed to start, ended, or raised an error in a job."""

    def __init__(self, message: str, kind: str = "", what: str = "") -> None:
        super().__init__(message)
        self.what = what or message
        """What happened, without the advice that the message adds."""
        self.kind = kind
        """The name of the exception's class on the rank, if there was one."""


class NoCollectives(CannotSend):
    """The ranks work, but failed the test of talking to each other."""


class SpecMismatchOnRanks(CannotSend):
    """A job on the ranks found that the model does not do what its spec says."""


class RanksDisagreed(CannotSend):
    """The ranks did not compute alike, or a patch failed on them."""


class ReplanRequired(CannotSend):
    """A call has shown that the run must be placed anew. Users never see this error."""


class CannotBake(Exception):
    """A model must stay as it is. The message is a clause that says why."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(reason)
        self.code = code
