"""The `tp-layers` command line. Its commands are the interface; these modules are private."""

__all__: list[str] = []
