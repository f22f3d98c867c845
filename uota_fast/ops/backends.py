"""Which backends work here."""


def backend_status() -> dict[str, str | None]:
    """For each backend, None if it works here, and otherwise the reason why not."""
    return {"reference": None}
