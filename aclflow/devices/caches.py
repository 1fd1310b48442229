"""Where aclflow keeps what it can make again."""

from __future__ import annotations

from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return platformdirs.user_cache_path("aclflow")
