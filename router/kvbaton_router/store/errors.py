"""Why the store did not do what was asked. A client may see these messages."""


class StoreError(Exception):
    """Its `__cause__` is for the log alone."""

    kind = ""  # a label of kvbaton_store_errors_total


class UnavailableError(StoreError):
    """The database is down, slow or too busy. A write may have been committed all the same."""

    kind = "unavailable"


class FullError(StoreError):
    kind = "full"


class TooNewError(StoreError):
    """A later release has changed the database in a way that this one cannot follow."""

    kind = "too_new"


class TooLargeError(StoreError):
    """It concerns one response or one conversation, and says nothing about the database."""


class OverQuotaError(StoreError):
    """The tenant has used up its share."""


DATABASE_ERRORS = (UnavailableError, FullError, TooNewError)
ERROR_KINDS = tuple(error.kind for error in DATABASE_ERRORS)
