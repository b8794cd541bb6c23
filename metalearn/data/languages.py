"""Language codes."""


def base_language(code: str | None) -> str | None:
    """A code without its region or script: `fa` for `fa-IR`, and `zh` for `ZH_Hans`."""
    return code.lower().replace("_", "-").partition("-")[0] if code else None
