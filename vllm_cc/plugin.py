def register() -> None:
    pass


def cpu_preview_platform() -> None:
    pass
