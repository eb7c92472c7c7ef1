"""Telling the launcher what `torch.hub` downloaded: by its name alone, it could be a checkpoint."""

import functools
import os
from typing import Any

import torch

from gputwin._files.caches import note_download
from gputwin._runtime.record import FOLDER_VARIABLE


def record() -> None:
    download = torch.hub.download_url_to_file

    @functools.wraps(download)
    def download_and_note(url: str, dst: str, *args: Any, **kwargs: Any) -> None:
        download(url, dst, *args, **kwargs)
        if os.path.isdir(records := os.environ.get(FOLDER_VARIABLE, "")):
            note_download(records, os.path.expanduser(dst))

    torch.hub.download_url_to_file = download_and_note
