"""The errors that pass between packages."""


class SpecMismatch(ValueError):
    """A model does not do what its record says."""


class NotApplicable(Exception):
    """A plan or a technique does not apply to this run, for the reason given."""


class InvalidLayout(ValueError):
    """A model can't take a layout."""


class ExchangeError(RuntimeError):
    """A collective failed, usually because another rank did."""


class CannotSend(ValueError):
    pass


class RankError(RuntimeError):
    def __init__(self, message: str, kind: str = "", what: str = "") -> None:
        super().__init__(message)
        self.what = what or message
        """What happened, without the advice."""
        self.kind = kind
        """The name of the exception's class on the rank, if there was one."""


class NoCollectives(CannotSend):
    """Ranks work, but failed the test of talking to each other."""


class SpecMismatchOnRanks(CannotSend):
    """A job found that the model does not do what its record says."""


class RanksDisagreed(CannotSend):
    """The ranks did not compute alike, or a patch failed on them."""


class ReplanRequired(CannotSend):
    """A call has shown that the run must be placed anew. It is never what the user is told."""
