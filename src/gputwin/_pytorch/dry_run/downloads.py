"""Telling the launcher what `torch.hub` downloaded: by its name alone, it could be a checkpoint."""

import os
from typing import Any

import torch

from gputwin._files.caches import note_download
from gputwin._pytorch.patcher import wrap
from gputwin._system import FOLDER_VARIABLE


def record() -> None:
    @wrap(torch.hub, "download_url_to_file")
    def download(usual: Any, url: str, dst: str, *args: Any, **kwargs: Any) -> None:
        usual(url, dst, *args, **kwargs)
        if os.path.isdir(records := os.environ.get(FOLDER_VARIABLE, "")):
            note_download(records, os.path.expanduser(dst))
