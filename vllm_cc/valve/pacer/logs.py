"""Logging that can't hold a prompt or a reply."""

import logging


class _Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        if record.name.startswith("vllm_cc."):
            message = record.getMessage()
        else:
            # Libraries quote the bytes that they choked on, so keep only the place and the type.
            message = f"{record.name} reported a problem at {record.filename}:{record.lineno}"
            if record.exc_info and record.exc_info[0]:
                message += f" ({record.exc_info[0].__name__})"
        return f"{self.formatTime(record)} {record.levelname} {message}"


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler], force=True)
    logging.getLogger("vllm_cc").setLevel(logging.INFO)
    logging.captureWarnings(True)
